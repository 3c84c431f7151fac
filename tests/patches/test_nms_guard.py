import pytest
import torch
from torch.testing import assert_close

from mmdet_diou.models import GreedyNMS
from mmdet_diou.registry import NMS
from tests.utils import models


@torch.no_grad()
def run_predict_directly(model):
    """Call ``predict`` without ``forward``, as trackers do."""
    return model.eval().predict(models.make_images(1), [models.make_data_sample()])


@pytest.mark.parametrize('score_thr', [0.0, 1.0])
@pytest.mark.parametrize(
    ('config', 'key_prefix'),
    [(models.RETINANET, ''), (models.FASTER_RCNN, 'rcnn.'), (models.YOLOX, '')],
)
def test_nms_guard_rejects_feature_nms_without_embeddings(config, key_prefix, score_thr):
    overrides = {
        f'test_cfg.{key_prefix}nms.type': 'feature_nms',
        f'test_cfg.{key_prefix}score_thr': score_thr,
    }
    with pytest.raises(ValueError, match=r'needs embeddings.*adapt CONFIG --nms feature'):
        models.run_prediction(models.build_detector(config, overrides))


def test_nms_guard_rejects_adaptive_nms_without_density():
    with pytest.raises(ValueError, match='needs density'):
        models.run_prediction(
            models.build_detector(models.RETINANET, {'test_cfg.nms.type': 'adaptive_nms'})
        )


@pytest.mark.parametrize(
    ('config', 'nms_key', 'shrink'),
    [
        ('crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman.py', 'rcnn.nms', True),
        ('centernet/centernet_r18_8xb16-crop512-140e_coco.py', 'nms', False),
        ('yolact/yolact_r50_1xb8-55e_coco.py', 'nms', True),
        ('solov2/solov2-light_r18_fpn_ms-3x_coco.py', 'nms', False),
        ('detr/detr_r18_8xb2-500e_coco.py', 'nms', False),
    ],
)
def test_nms_guard_rejects_heads_that_ignore_type(config, nms_key, shrink):
    model = models.build_detector(config, {f'test_cfg.{nms_key}.type': 'diou_nms'}, shrink)
    with pytest.raises(ValueError, match="Head would ignore nms type 'diou_nms'"):
        models.run_prediction(model, count=1)


@pytest.mark.parametrize(
    'run_model', [models.run_train_step, models.run_prediction, run_predict_directly]
)
@pytest.mark.parametrize(
    ('config', 'nms_key', 'suggested_key'),
    [
        (models.FASTER_RCNN, 'test_cfg.nms', 'test_cfg.rcnn.nms'),
        (models.FASTER_RCNN, 'test_cfg.rpn_proposal.nms', 'test_cfg.rpn.nms'),
        (models.FASTER_RCNN, 'train_cfg.rpn.nms', 'train_cfg.rpn_proposal.nms'),
        (models.RETINANET, 'test_cfg.rcnn.nms', 'test_cfg.nms'),
    ],
)
def test_nms_guard_rejects_type_at_unread_key(config, nms_key, suggested_key, run_model):
    with pytest.raises(ValueError, match=f'would ignore {nms_key}; move it to .*{suggested_key}'):
        run_model(models.build_detector(config, {f'{nms_key}.type': 'diou_nms'}))


def test_nms_guard_rejects_invalid_cfg_at_first_train_step():
    with pytest.raises(ValueError, match='needs embeddings'):
        models.run_train_step(
            models.build_detector(models.RETINANET, {'test_cfg.nms.type': 'feature_nms'})
        )


def test_nms_guard_rejects_type_in_ga_rpn():
    overrides = {'test_cfg.rpn.nms.type': 'diou_nms'}
    head = models.build_detector('guided_anchoring/ga-rpn_r50_fpn_1x_coco.py', overrides).bbox_head
    # The head stays in training mode, because its masked convolution in eval mode needs CUDA.
    features = [torch.randn(1, 64, side, side) for side in (32, 16, 8, 4, 2)]
    with pytest.raises(ValueError, match="GARPNHead would ignore nms type 'diou_nms'"):
        head.predict(features, [models.make_data_sample()])


def test_nms_guard_validates_each_distinct_cfg_once(monkeypatch):
    calls = []

    class RecordingNMS(GreedyNMS):
        def __call__(self, candidates):
            calls.append((self.options['iou_threshold'], len(candidates)))
            return super().__call__(candidates)

    monkeypatch.setitem(NMS.module_dict, 'recording_nms', RecordingNMS)
    overrides = {'test_cfg.nms': dict(type='recording_nms', iou_threshold=0.5)}
    model = models.build_detector(models.RETINANET, overrides)
    models.run_train_step(model)
    models.run_train_step(model)
    models.run_train_step(models.build_detector(models.RETINANET, overrides))
    assert calls == [(0.5, 0)]

    model.bbox_head.test_cfg.nms.iou_threshold = 0.6
    models.run_train_step(model)
    models.run_train_step(model)
    assert calls == [(0.5, 0), (0.6, 0)]


def test_nms_guard_rejects_cfg_that_becomes_invalid_at_each_step():
    model = models.build_detector(models.RETINANET, {'test_cfg.nms.type': 'diou_nms'})
    models.run_train_step(model)
    model.bbox_head.test_cfg.nms.beta = -1
    for _ in range(2):
        with pytest.raises(ValueError, match=r'^beta must'):
            models.run_train_step(model)


@pytest.mark.parametrize('nms_key', ['test_cfg.rcnn.nms', 'test_cfg.nms'])
@torch.no_grad()
def test_nms_guard_skips_tensor_mode(nms_key):
    """RetinaNet does not read the first key, and has no embeddings for the second."""
    model = models.build_detector(models.RETINANET, {f'{nms_key}.type': 'feature_nms'}).eval()
    images = models.make_images()
    expected = model.bbox_head(model.extract_feat(images))
    assert_close(model(images), expected, rtol=0, atol=0)
    assert_close(model(images, mode='tensor'), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r'would ignore|needs embeddings'):
        model(images, [models.make_data_sample()] * 2, mode='loss')
