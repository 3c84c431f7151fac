import inspect
import math
from pathlib import Path

import pytest
import torch
from mmdet.models import AnchorHead
from mmdet.registry import MODELS
from mmengine.logging import MessageHub

from mmdet_diou import CIoULoss
from mmdet_diou.patches import loss_guard
from tests.models import custom_heads
from tests.utils import models
from tests.utils.processes import run_python


def make_ciou_override(key, **options):
    return {key: dict(_delete_=True, type='mmdet_diou.CIoULoss', **options)}


def run_train_step_checking_targets(model):
    """Run a step, and check that each weighted target of ``CIoULoss`` is a ground-truth box."""
    weighted_targets = []

    def record_targets(loss, args, kwargs):
        arguments = inspect.signature(loss.forward).bind(*args, **kwargs).arguments
        target = arguments['target']
        weight = arguments.get('weight')
        if weight is not None:
            target = target[weight.any(dim=1) if weight.ndim > 1 else weight != 0]
        weighted_targets.append(target)

    for module in model.modules():
        if isinstance(module, CIoULoss):
            module.register_forward_pre_hook(record_targets, with_kwargs=True)
    losses = models.run_train_step(model)

    targets = torch.cat(weighted_targets)
    # Some heads compute the loss in units of the level's stride.
    strides = torch.tensor([1, 8, 16, 32, 64, 128])
    gt_boxes = (torch.tensor(models.GT_BOXES) / strides[:, None, None]).flatten(0, 1)
    assert len(targets) > 0
    assert torch.isclose(targets[:, None], gt_boxes, atol=1e-4).all(dim=2).any(dim=1).all()
    return losses


@pytest.fixture(autouse=True)
def _set_first_epoch():
    MessageHub.get_current_instance().update_info('epoch', 0)  # TOOD reads it


@pytest.mark.parametrize(
    ('config', 'head_key'),
    [
        (models.RETINANET, 'bbox_head'),
        (models.FASTER_RCNN, 'rpn_head'),
        (models.FASTER_RCNN, 'roi_head.bbox_head'),
        ('cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py', 'roi_head.bbox_head.2'),
        ('atss/atss_r50_fpn_1x_coco.py', 'bbox_head'),
        ('paa/paa_r50_fpn_1x_coco.py', 'bbox_head'),
        ('tood/tood_r50_fpn_1x_coco.py', 'bbox_head'),
        ('vfnet/vfnet_r50_fpn_1x_coco.py', 'bbox_head'),
    ],
)
def test_loss_guard_requires_reg_decoded_bbox(config, head_key):
    def build_model(reg_decoded_bbox):
        overrides = {
            **make_ciou_override(f'{head_key}.loss_bbox'),
            f'{head_key}.reg_decoded_bbox': reg_decoded_bbox,
        }
        return models.build_detector(config, overrides)

    with pytest.raises(ValueError, match='set reg_decoded_bbox=True'):
        models.run_train_step(build_model(False))
    if config.startswith('paa'):
        pytest.importorskip('sklearn')
    assert math.isfinite(run_train_step_checking_targets(build_model(True))['loss'])


@pytest.mark.parametrize(
    ('config', 'overrides'),
    [
        ('fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py', make_ciou_override('bbox_head.loss_bbox')),
        ('gfl/gfl_r50_fpn_1x_coco.py', make_ciou_override('bbox_head.loss_bbox')),
        (
            'fsaf/fsaf_r50_fpn_1x_coco.py',
            make_ciou_override('bbox_head.loss_bbox', reduction='none'),
        ),
        (models.YOLOX, make_ciou_override('bbox_head.loss_bbox', reduction='sum')),
    ],
)
def test_loss_guard_accepts_heads_that_always_decode(config, overrides):
    losses = run_train_step_checking_targets(models.build_detector(config, overrides))
    assert 0 < losses['loss_bbox'] < math.inf


@pytest.mark.parametrize(
    ('config', 'head_key'),
    [
        ('foveabox/fovea_r50_fpn_4xb4-1x_coco.py', 'bbox_head'),
        ('free_anchor/freeanchor_r50_fpn_1x_coco.py', 'bbox_head'),
        ('pisa/retinanet-r50_fpn_pisa_1x_coco.py', 'bbox_head'),
        ('pisa/faster-rcnn_r50_fpn_pisa_1x_coco.py', 'roi_head.bbox_head'),
        ('crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman.py', 'roi_head.bbox_head'),
    ],
)
def test_loss_guard_rejects_heads_with_encoded_targets(config, head_key):
    model = models.build_detector(config, make_ciou_override(f'{head_key}.loss_bbox'))
    model.get_submodule(head_key).reg_decoded_bbox = True
    with pytest.raises(ValueError, match='Head cannot take CIoULoss as loss_bbox'):
        models.run_train_step(model, [models.make_data_sample()])


def test_loss_guard_accepts_only_loss_iou_in_detr():
    config = 'detr/detr_r50_8xb2-150e_coco.py'
    size_overrides = {'neck.out_channels': 256, 'encoder.num_layers': 1, 'decoder.num_layers': 1}

    def build_model(loss_name):
        loss_override = make_ciou_override(f'bbox_head.{loss_name}')
        return models.build_detector(config, {**size_overrides, **loss_override})

    with pytest.raises(ValueError, match='set loss_iou instead'):
        models.run_train_step(build_model('loss_bbox'))
    losses = run_train_step_checking_targets(build_model('loss_iou'))
    assert 0 < losses['loss_iou'] < 3


@pytest.mark.parametrize(
    ('config', 'head_key'),
    [(models.RETINANET, 'bbox_head'), (models.FASTER_RCNN, 'roi_head.bbox_head')],
)
def test_diou_loss_equals_mmdet_loss_in_head(config, head_key):
    def compute_loss_bbox(loss_type):
        overrides = {f'{head_key}.loss_bbox.type': loss_type, f'{head_key}.reg_decoded_bbox': True}
        return models.run_train_step(models.build_detector(config, overrides))['loss_bbox']

    assert compute_loss_bbox('mmdet_diou.DIoULoss') == pytest.approx(
        compute_loss_bbox('DIoULoss'), rel=1e-5
    )


def test_loss_guard_ignores_mmdet_losses(monkeypatch):
    model = models.build_detector(models.RETINANET, {'bbox_head.loss_bbox.type': 'GIoULoss'})
    assert not model.bbox_head.reg_decoded_bbox
    actual = models.run_train_step(model)
    original_method = AnchorHead.loss_by_feat_single.__wrapped__
    monkeypatch.setattr(AnchorHead, 'loss_by_feat_single', original_method)
    assert actual == models.run_train_step(model)
    assert actual['loss_bbox'] != 0


def build_with_custom_head(head_type, reg_decoded_bbox=None, config=models.RETINANET):
    head_key = 'roi_head.bbox_head' if config == models.FASTER_RCNN else 'bbox_head'
    overrides = {f'{head_key}.type': head_type, **make_ciou_override(f'{head_key}.loss_bbox')}
    if reg_decoded_bbox is not None:
        overrides[f'{head_key}.reg_decoded_bbox'] = reg_decoded_bbox
    return models.build_detector(config, overrides)


@pytest.mark.parametrize(
    ('head_type', 'reg_decoded_bbox', 'config', 'remedy'),
    [
        ('SuperCallingHead', False, models.RETINANET, 'set reg_decoded_bbox=True'),
        ('ConditionallyDecodingHead', False, models.RETINANET, 'set reg_decoded_bbox=True'),
        ('ConditionallyDecodingBBoxHead', False, models.FASTER_RCNN, 'set reg_decoded_bbox=True'),
        ('NeverDecodingHead', False, models.RETINANET, 'set reg_decoded_bbox=True'),
        ('NeverDecodingHead', True, models.RETINANET, 'decode the predictions and the targets'),
        ('CustomFoveaHead', None, 'foveabox/fovea_r50_fpn_4xb4-1x_coco.py', 'decode the'),
    ],
)
def test_loss_guard_rejects_encoded_values_in_custom_head(
    head_type, reg_decoded_bbox, config, remedy
):
    model = build_with_custom_head(head_type, reg_decoded_bbox, config)
    for _ in range(2):
        with pytest.raises(ValueError, match=f'^{head_type} .*CIoULoss.*{remedy}'):
            models.run_train_step(model)


@pytest.mark.parametrize(
    ('head_type', 'reg_decoded_bbox', 'config'),
    [
        ('SuperCallingHead', True, models.RETINANET),
        ('ConditionallyDecodingHead', True, models.RETINANET),
        ('ConditionallyDecodingBBoxHead', True, models.FASTER_RCNN),
        ('AlwaysDecodingHead', False, models.RETINANET),
        ('DeclaredSuperCallingHead', False, models.RETINANET),
        ('CustomGFLHead', None, 'gfl/gfl_r50_fpn_1x_coco.py'),
    ],
)
def test_loss_guard_accepts_boxes_in_custom_head(head_type, reg_decoded_bbox, config):
    model = build_with_custom_head(head_type, reg_decoded_bbox, config)
    assert 0 < run_train_step_checking_targets(model)['loss_bbox'] < math.inf


def test_loss_guard_accepts_zero_targets_without_weights():
    assert models.run_train_step(build_with_custom_head('UnweightedHead', True))['loss_bbox'] > 0


def test_loss_guard_skips_head_that_declares_boxes(monkeypatch):
    with pytest.raises(ValueError, match='passes_boxes_to_loss = True'):
        models.run_train_step(build_with_custom_head('NeverDecodingHead'))
    monkeypatch.setattr(custom_heads.NeverDecodingHead, 'passes_boxes_to_loss', True, raising=False)
    assert models.run_train_step(build_with_custom_head('NeverDecodingHead'))['loss_bbox'] > 0


def test_loss_guard_rejects_encoded_values_after_batch_without_objects():
    model = build_with_custom_head('NeverDecodingHead', True)
    models.run_train_step(model, [models.make_data_sample([])] * 2)
    with pytest.raises(ValueError, match='passes encoded values'):
        models.run_train_step(model)


def test_loss_guard_stops_reading_values_after_enough_pairs(monkeypatch):
    monkeypatch.setattr(loss_guard, '_MAX_CHECKED_PAIR_COUNT', 1)
    model = build_with_custom_head('AlwaysDecodingHead')
    expected = models.run_train_step(model)
    monkeypatch.delattr(loss_guard, 'count_encoded_pairs')
    assert models.run_train_step(model) == expected


def test_loss_guard_rejects_encoded_values_in_tracker():
    overrides = {'bbox_head.type': 'NeverDecodingHead', **make_ciou_override('bbox_head.loss_bbox')}
    detector_cfg = models.make_model_config(models.RETINANET, overrides)
    tracker = MODELS.build(dict(type='ByteTrack', detector=detector_cfg, _scope_='mmdet'))
    with pytest.raises(ValueError, match='passes encoded values'):
        models.run_train_step(tracker)


def test_loss_guard_rejects_encoded_values_if_building_imports_package():
    script = """
import sys
from tests.models import custom_heads
from tests.utils import models

assert 'mmdet_diou' not in sys.modules
overrides = {
    'bbox_head.type': 'ConditionallyDecodingHead',
    'bbox_head.loss_bbox.type': 'mmdet_diou.CIoULoss',
}
try:
    models.run_train_step(models.build_detector(models.RETINANET, overrides))
except ValueError as error:
    print(error)
"""
    assert 'set reg_decoded_bbox=True' in run_python('-c', script, cwd=Path(__file__).parents[2])
