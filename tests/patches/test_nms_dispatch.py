import mmcv.ops
import pytest
import torch
from mmengine.config import ConfigDict
from torch.testing import assert_close

from mmdet_diou import ops
from mmdet_diou.models import DIoUNMS, GreedyNMS, SoftIoUNMS
from mmdet_diou.ops.backends.cpu import suppression
from mmdet_diou.postprocess.nms_config import MMCV_NMS_MODULE
from mmdet_diou.registry import NMS
from tests.utils import models, oracle

CONFIGS_AND_NMS_KEYS = [
    (models.RETINANET, 'nms'),
    (models.FASTER_RCNN, 'rpn.nms'),
    (models.FASTER_RCNN, 'rcnn.nms'),
    ('cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py', 'rcnn.nms'),
    ('rpn/rpn_r50_fpn_1x_coco.py', 'rpn.nms'),
    ('fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py', 'nms'),
    ('gfl/gfl_r50_fpn_1x_coco.py', 'nms'),
    ('paa/paa_r50_fpn_1x_coco.py', 'nms'),
    (models.YOLOX, 'nms'),
]
BOXES = torch.tensor([[0, 0, 10, 10], [3.2, 0, 13.2, 10]])
SCORES = torch.tensor([0.9, 0.8])
LABELS = torch.zeros(2, dtype=torch.long)


@pytest.mark.parametrize(('config', 'nms_key'), CONFIGS_AND_NMS_KEYS)
def test_dispatch_runs_registered_type_in_each_head(monkeypatch, config, nms_key):
    """The detections equal those of an entry that runs the oracle's DIoU-NMS."""

    class OracleNMS(GreedyNMS):
        @staticmethod
        def function(boxes, scores, **options):
            candidate_counts.append(len(boxes))
            return torch.tensor(oracle.run_nms('diou', boxes, scores, **options), dtype=torch.long)

    candidate_counts = []
    monkeypatch.setitem(NMS.module_dict, 'oracle_nms', OracleNMS)
    monkeypatch.setattr(oracle, '_exceeds_threshold', lambda value, threshold: value > threshold)
    actual, expected = (
        models.run_prediction(models.build_detector(config, {f'test_cfg.{nms_key}.type': nms_type}))
        for nms_type in ('diou_nms', 'oracle_nms')
    )
    assert sum(count > 0 for count in candidate_counts) == 2 and len(actual[0]) > 0
    assert_close(
        [image.to_dict() for image in actual],
        [image.to_dict() for image in expected],
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize(('config', 'nms_key'), [CONFIGS_AND_NMS_KEYS[0], CONFIGS_AND_NMS_KEYS[2]])
def test_dispatch_of_greedy_nms_equals_mmcv_nms(config, nms_key):
    actual, expected = (
        models.run_prediction(
            models.build_detector(config, {f'test_cfg.{nms_key}.type': nms_type})
        )[0]
        for nms_type in ('greedy_nms', 'nms')
    )
    assert_close(actual.scores, expected.scores, rtol=0, atol=0)
    assert sorted(actual.bboxes.tolist()) == sorted(expected.bboxes.tolist())


@pytest.mark.parametrize(
    'nms_type',
    ['diou_nms', 'mmdet_diou.diou_nms', DIoUNMS, ops.diou_nms, 'mmdet_diou.ops.nms.diou_nms'],
)
def test_batched_nms_accepts_each_form_of_type(nms_type):
    dets, keep = mmcv.ops.batched_nms(BOXES, SCORES, LABELS, dict(type=nms_type, iou_threshold=0.5))
    assert keep.tolist() == [0, 1]
    assert_close(dets, torch.cat([BOXES, SCORES[:, None]], dim=1))


def test_batched_nms_follows_mmcv_conventions():
    cfg = dict(type='greedy_nms')
    labels = torch.tensor([0, 1])
    assert mmcv.ops.batched_nms(BOXES, SCORES, labels, cfg)[1].tolist() == [0, 1]
    assert mmcv.ops.batched_nms(BOXES, SCORES, labels, cfg, True)[1].tolist() == [0]
    assert mmcv.ops.batched_nms(BOXES, SCORES, None, cfg, True)[1].tolist() == [0]
    assert mmcv.ops.batched_nms(BOXES, -SCORES, labels, None)[1].tolist() == [1, 0]
    assert mmcv.ops.batched_nms(BOXES[:0], SCORES[:0], labels[:0], cfg)[0].shape == (0, 5)
    with pytest.raises(ValueError, match=r'^idxs must have shape'):
        mmcv.ops.batched_nms(BOXES, SCORES, labels[:1], cfg)


def test_batched_nms_returns_scores_of_custom_entry(monkeypatch):
    class HalveScores:
        def __call__(self, candidates):
            kept = candidates[1:]
            kept.scores = kept.scores / 2
            return kept

    monkeypatch.setitem(NMS.module_dict, 'halve_scores', HalveScores)
    dets, keep = mmcv.ops.batched_nms(BOXES, SCORES, LABELS, dict(type='halve_scores'))
    assert keep.tolist() == [1] and dets[0, 4] == SCORES[1] / 2


@pytest.mark.parametrize('nms_type', ['diou_nsm', 'diou-nms', 'mmdet_diou.diou'])
def test_batched_nms_rejects_unknown_type(nms_type):
    with pytest.raises(ValueError, match=f'{nms_type!r} is unknown; choose from .*diou_nms'):
        mmcv.ops.batched_nms(BOXES, SCORES, LABELS, dict(type=nms_type))


def test_dispatch_passes_labels_to_custom_entry_in_roi_head(monkeypatch):
    def keep_label_one(candidates):
        return candidates[candidates.labels == 1]

    monkeypatch.setitem(NMS.module_dict, 'keep_label_one', lambda **_: keep_label_one)
    predictions = models.run_prediction(
        models.build_detector(models.FASTER_RCNN, {'test_cfg.rcnn.nms.type': 'keep_label_one'})
    )
    assert predictions[0].labels.unique().tolist() == [1]


def test_dispatch_uses_registered_type_for_rpn_training_proposals():
    overrides = {'train_cfg.rpn_proposal.nms': ConfigDict(type='diou_nms', beta=-1)}
    with pytest.raises(ValueError, match=r'^beta must'):
        models.run_train_step(models.build_detector(models.FASTER_RCNN, overrides))


@pytest.mark.parametrize(
    ('config', 'key_prefix', 'max_num', 'expected_max_num'),
    [
        (models.RETINANET, '', -1, 5),
        (models.RETINANET, '', 3, 3),
        (models.FASTER_RCNN, 'rpn.', 9, 5),
        (models.FASTER_RCNN, 'rcnn.', None, 5),
        (models.YOLOX, '', None, 336),  # YOLOX ignores max_per_img
    ],
)
def test_dispatch_passes_max_per_img_as_max_num(
    monkeypatch, config, key_prefix, max_num, expected_max_num
):
    def record_max_num(rule, candidates, backend_max_num):
        backend_max_nums.append(backend_max_num)
        return suppression.run_nms(rule, candidates, backend_max_num)

    backend_max_nums = []
    monkeypatch.setattr('mmdet_diou.ops.backends.cpu.run_nms', record_max_num)
    nms = dict(type='diou_nms', max_num=max_num)
    overrides = {f'test_cfg.{key_prefix}nms': nms, f'test_cfg.{key_prefix}max_per_img': 5}
    models.run_prediction(models.build_detector(config, overrides))
    assert backend_max_nums == [expected_max_num, expected_max_num]


@pytest.mark.parametrize(
    ('config', 'key_prefix'),
    [(models.RETINANET, ''), (models.FASTER_RCNN, 'rpn.'), (models.FASTER_RCNN, 'rcnn.')],
)
def test_dispatch_does_not_pass_max_per_img_to_subclass_without_traits(
    monkeypatch, config, key_prefix
):
    max_nums = []

    class RecordingNMS(GreedyNMS):
        def __call__(self, candidates):
            if len(candidates) > 0:  # not the guard's validation
                max_nums.append(self.max_num)
            return super().__call__(candidates)

    monkeypatch.setitem(NMS.module_dict, 'recording_nms', RecordingNMS)

    def predict_with(nms_type):
        overrides = {
            f'test_cfg.{key_prefix}nms.type': nms_type,
            f'test_cfg.{key_prefix}max_per_img': 5,
        }
        predictions = models.run_prediction(models.build_detector(config, overrides))
        return [image.to_dict() for image in predictions]

    assert_close(predict_with('recording_nms'), predict_with('greedy_nms'), rtol=0, atol=0)
    assert max_nums == [None, None]


def record_global_calls(monkeypatch, method, name):
    """Replace the function ``name`` in the globals of ``method``, and return its results."""
    function = method.__globals__[name]
    results = []

    def record_result(*args, **kwargs):
        results.append(function(*args, **kwargs))
        return results[-1]

    monkeypatch.setitem(method.__globals__, name, record_result)
    return results


@pytest.mark.parametrize('config', [models.RETINANET, models.YOLOX])
@pytest.mark.parametrize('nms_type', ['nms', 'diou_nms'])
def test_head_calls_batched_nms_replaced_in_its_globals(monkeypatch, config, nms_type):
    model = models.build_detector(config, {'test_cfg.nms.type': nms_type})
    expected = models.run_prediction(model)
    results = record_global_calls(monkeypatch, model.bbox_head._bbox_post_process, 'batched_nms')
    actual = models.run_prediction(model)
    for (dets, _), actual_image, expected_image in zip(results, actual, expected, strict=True):
        assert_close(actual_image.scores, expected_image.scores, rtol=0, atol=0)
        assert_close(dets[: len(actual_image), :4], actual_image.bboxes, rtol=0, atol=0)


@pytest.mark.parametrize('nms_type', ['nms', 'diou_nms'])
def test_head_calls_topk_filter_replaced_in_its_globals(monkeypatch, nms_type):
    model = models.build_detector(models.RETINANET, {'test_cfg.nms.type': nms_type})
    method = model.bbox_head.predict_by_feat
    results = record_global_calls(monkeypatch, method, 'filter_scores_and_topk')
    models.run_prediction(model, count=1)
    assert len(results) == model.bbox_head.prior_generator.num_levels


def test_feature_nms_keeps_embeddings_when_batched_nms_is_replaced(monkeypatch):
    model = models.build_with_embedding_head('RetinaHead')
    record_global_calls(monkeypatch, model.bbox_head._bbox_post_process, 'batched_nms')
    assert 'embeddings' in models.run_prediction(model)[0]


def test_batched_nms_prefers_user_function_in_mmcv_module(monkeypatch):
    def keep_last(boxes, scores):
        return torch.cat([boxes, scores[:, None]], dim=1)[1:], torch.tensor([1])

    monkeypatch.setattr(MMCV_NMS_MODULE, 'diou_nms', keep_last, raising=False)
    for nms_type, expected in ('diou_nms', [1]), ('mmdet_diou.diou_nms', [0, 1]):
        _, keep = mmcv.ops.batched_nms(BOXES, SCORES, LABELS, dict(type=nms_type))
        assert keep.tolist() == expected


RTMDET_INS = 'rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py'


@pytest.mark.parametrize(
    ('config', 'nms_key'),
    [
        *(
            item
            for item in CONFIGS_AND_NMS_KEYS
            if 'paa' not in item[0] and item != (models.FASTER_RCNN, 'rpn.nms')
        ),
        (models.MASK_RCNN, 'rcnn.nms'),
        (RTMDET_INS, 'nms'),
    ],
)
def test_head_returns_decayed_scores_and_voted_boxes(monkeypatch, config, nms_key):
    def record_result(entry, candidates):
        calls.append((candidates, original_call(entry, candidates)))
        return calls[-1][1]

    calls = []
    original_call = SoftIoUNMS.__call__
    monkeypatch.setattr(SoftIoUNMS, '__call__', record_result)
    overrides = {f'test_cfg.{nms_key}': dict(type='soft_iou_nms', vote_iou_threshold=0.2)}
    if config == RTMDET_INS:
        overrides |= {f'{name}.norm_cfg.type': 'BN' for name in ('backbone', 'neck', 'bbox_head')}
    model = models.build_detector(config, overrides)
    # The untrained boxes of the anchor-free heads would be too small to overlap.
    for name, bias in dict(conv_reg=3, multi_level_conv_reg=1, rtm_reg=2).items():
        for key, parameter in model.named_parameters():
            if key.startswith(f'bbox_head.{name}.') and key.endswith('bias'):
                torch.nn.init.constant_(parameter, bias)
    [actual] = models.run_prediction(model, count=1)
    candidates, kept = calls[-1]
    boxes, scores, labels = candidates.bboxes, candidates.scores, candidates.labels
    keep, expected_scores = ops.soft_iou_nms(boxes, scores, labels=labels, max_num=len(actual))
    expected_boxes = ops.vote_boxes(boxes, scores, keep, 0.2, labels=labels)
    assert len(actual) == len(kept) and (expected_boxes != boxes[keep]).any()
    assert_close((actual.bboxes, actual.scores), (expected_boxes, expected_scores), rtol=0, atol=0)
    assert ('masks' in actual) == (config in (models.MASK_RCNN, RTMDET_INS))


def test_batched_nms_rejects_box_voting_for_mmcv_type():
    nms_cfg = dict(type='nms', iou_threshold=0.5, vote_iou_threshold=0.6)
    with pytest.raises(ValueError, match="no option 'vote_iou_threshold'; use type='greedy_nms'"):
        mmcv.ops.batched_nms(BOXES, SCORES, LABELS, nms_cfg)
