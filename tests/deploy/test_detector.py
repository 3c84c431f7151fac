"""The exportable post-processing, against each detector's own prediction."""

import pytest
import torch

from mmdet_diou.deploy.detector import ExportableDetector, export_to_onnx, uses_torchscript_exporter
from tests.utils.deploy_cases import SHAPE, assert_matches_prediction, build_case, make_images
from tests.utils.models import EMBEDDING_HEADS, build_detector
from tests.utils.onnx_models import list_operators, load_session, onnx

DENSE_HEADS = [name for name in EMBEDDING_HEADS if 'RoI' not in name]
SOFT_NMS = dict(type='soft_feature_nms', embedding_weight=0.3, midpoint=0.4, vote_iou_threshold=0.6)
DIOU_NMS = dict(type='diou_nms', iou_threshold=0.2)
HEAD_CASES = [(name, nms) for name in DENSE_HEADS for nms in (DIOU_NMS, SOFT_NMS)]


def mark_export_case(name, nms):
    """Mark most cases as slow. Without TorchScript, one export takes ten seconds."""
    is_fast = uses_torchscript_exporter() and nms is SOFT_NMS and name == 'GFLHead'
    marks = [] if is_fast else [pytest.mark.slow]
    return pytest.param(name, nms, id=f'{name}-{nms["type"]}', marks=marks)


@torch.no_grad()
def run_exportable_detector(detector, images):
    return ExportableDetector(detector, SHAPE)(images)


@pytest.mark.parametrize(('name', 'nms'), HEAD_CASES)
def test_exportable_detector_matches_prediction(name, nms):
    detector = build_case(name, nms, with_embeddings=nms is SOFT_NMS)
    images = make_images(2)
    assert_matches_prediction(run_exportable_detector(detector, images), detector, images)


@pytest.mark.parametrize(('name', 'nms'), [mark_export_case(*case) for case in HEAD_CASES])
def test_onnx_runtime_matches_prediction_for_any_batch_size(name, nms):
    detector = build_case(name, nms, with_embeddings=nms is SOFT_NMS)
    model = export_to_onnx(ExportableDetector(detector, SHAPE), make_images(1))
    assert all(map(onnx.defs.has, list_operators(model)))
    run_session = load_session(model)
    for images in (make_images(1), make_images(3)):
        assert_matches_prediction(run_session(images), detector, images)


@pytest.mark.parametrize(
    ('nms', 'with_embeddings', 'overrides'),
    [
        (dict(type='nms', iou_threshold=0.1), True, {'test_cfg.min_bbox_size': 30}),
        (dict(type='soft_nms', iou_threshold=0.1), False, {'test_cfg.nms_pre': -1}),
        (dict(type='feature_nms', distance_threshold=1.3), True, {'test_cfg.nms_pre': 3}),
        (dict(SOFT_NMS, class_agnostic=True, score_threshold=0.55), False, {}),
        (DIOU_NMS, False, {'test_cfg.score_thr': 0.6, 'bbox_head.bbox_coder.clip_border': False}),
    ],
)
def test_exportable_detector_applies_options(nms, with_embeddings, overrides):
    detector = build_case('RetinaHead', nms, with_embeddings, overrides)
    images = make_images(2)
    assert_matches_prediction(run_exportable_detector(detector, images), detector, images)


@pytest.mark.parametrize(
    ('nms', 'overrides', 'message'),
    [
        (dict(type='keep_all'), {}, "'keep_all' cannot be exported"),
        (dict(type='nms_match'), {}, "'nms_match' cannot be exported"),
        (dict(type='nms', offset=1), {}, "no option 'offset'"),
        (dict(type='feature_nms'), {}, 'feature_nms needs embeddings'),
        (dict(type='adaptive_nms'), {}, 'adaptive_nms needs density'),
        (dict(type='diou_nms', beta=0), {}, 'beta must be greater than 0'),
        (DIOU_NMS, {'bbox_head.loss_cls': dict(type='CrossEntropyLoss', _delete_=True)}, 'sigmoid'),
    ],
)
def test_exportable_detector_rejects_unsupported_option(nms, overrides, message):
    with pytest.raises(ValueError, match=message):
        ExportableDetector(build_case('RetinaHead', nms, False, overrides), SHAPE)


@pytest.mark.parametrize(
    ('config', 'message'),
    [
        ('paa/paa_r50_fpn_1x_coco.py', r'PAAHead overrides ATSSHead\.predict_by_feat'),
        ('foveabox/fovea_r50_fpn_4xb4-1x_coco.py', 'FoveaHead; supported types'),
    ],
)
def test_exportable_detector_rejects_head_with_other_prediction(config, message):
    with pytest.raises(ValueError, match=message):
        ExportableDetector(build_detector(config), SHAPE)
