"""Exports through the real MMDeploy, and runs the result in ONNX Runtime."""

import copy
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config

from tests.utils.deploy_cases import SHAPE, assert_matches_prediction, build_case, make_images
from tests.utils.models import (
    MASK_RCNN,
    MMDET_CONFIG_DIRECTORY,
    RETINANET,
    build_detector,
    make_model_config,
)
from tests.utils.onnx_models import list_operators, load_session, onnx
from tests.utils.processes import run_python

pytest.importorskip('mmdeploy')

SOFT_NMS = dict(type='soft_feature_nms', embedding_weight=0.3, midpoint=0.4, vote_iou_threshold=0.6)
DIOU_NMS = dict(type='diou_nms', iou_threshold=0.2)
MMCV_NMS = dict(type='nms', iou_threshold=0.5)
# MMDeploy's own RPN suppresses across levels, so its proposals differ from PyTorch's.
PLUGIN_RPN = {'test_cfg.rpn.nms.type': 'greedy_nms'}


def make_deploy_config(backend='onnxruntime', output_names=('dets', 'labels'), opset_version=11):
    dynamic_axes = {name: {0: 'batch'} for name in output_names}
    return Config(
        dict(
            onnx_config=dict(
                type='onnx',
                opset_version=opset_version,
                keep_initializers_as_inputs=False,
                input_names=['input'],
                output_names=list(output_names),
                input_shape=None,
                dynamic_axes=dict(dynamic_axes, input={0: 'batch', 2: 'height', 3: 'width'}),
            ),
            backend_config=dict(type=backend),
            codebase_config=dict(
                type='mmdet',
                task='ObjectDetection',
                module=['mmdet_diou.deploy.mmdeploy'],
                post_processing=dict(
                    score_threshold=0.05,
                    iou_threshold=0.5,
                    max_output_boxes_per_class=200,
                    pre_top_k=5000,
                    keep_top_k=100,
                    export_postprocess_mask=False,
                ),
            ),
        )
    )


def export_with_mmdeploy(detector, deploy_cfg, output_directory):
    """Export a built detector as ``torch2onnx`` does, and return the serialized model."""
    from mmdeploy.apis.onnx import export
    from mmdeploy.codebase import import_codebase
    from mmdeploy.utils import Codebase

    import_codebase(Codebase.MMDET, deploy_cfg.codebase_config.module)
    onnx_cfg = deploy_cfg.onnx_config
    export(
        copy.deepcopy(detector),  # MMDeploy replaces its `forward`
        make_images(1),
        f'{output_directory}/model',
        deploy_cfg.backend_config.type,
        input_metas=dict(data_samples=[DetDataSample()], mode='predict'),
        context_info=dict(deploy_cfg=deploy_cfg),
        input_names=onnx_cfg.input_names,
        output_names=onnx_cfg.output_names,
        opset_version=onnx_cfg.opset_version,
        dynamic_axes=onnx_cfg.dynamic_axes,
        keep_initializers_as_inputs=False,
    )
    return Path(output_directory, 'model.onnx').read_bytes()


@pytest.fixture
def export_detector(tmp_path):
    return lambda detector, **options: export_with_mmdeploy(
        detector, make_deploy_config(**options), tmp_path
    )


def build_rtmdet_ins():
    config = 'rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py'
    return build_detector(config, {'test_cfg.nms.type': 'diou_nms'}).eval()


def test_torch2onnx_exports_retrofitted_config(tmp_path):
    from mmdeploy.apis import torch2onnx

    overrides = {'type': 'mmdet_diou.Retrofit', 'detector': 'RetinaNet'}
    detector = build_case('RetinaHead', SOFT_NMS, True, overrides)
    cfg = Config.fromfile(MMDET_CONFIG_DIRECTORY / RETINANET)
    overrides |= {
        'bbox_head.type': 'mmdet_diou.FeatureNMSRetinaHead',
        'bbox_head.stacked_convs': 1,
        'test_cfg': detector.test_cfg,
    }
    cfg.model = make_model_config(RETINANET, overrides)
    cfg.test_pipeline[1].scale = SHAPE[::-1]
    checkpoint, image = str(tmp_path / 'model.pth'), str(tmp_path / 'image.png')
    torch.save(dict(state_dict=detector.state_dict()), checkpoint)
    cv2.imwrite(image, np.zeros((*SHAPE, 3), np.uint8))
    torch2onnx(image, str(tmp_path), 'model.onnx', make_deploy_config(), cfg, checkpoint, 'cpu')
    images = make_images(2, (96, 128))
    outputs = load_session((tmp_path / 'model.onnx').read_bytes())(images)
    assert_matches_prediction(outputs, detector, images)


@pytest.mark.parametrize(
    ('name', 'nms', 'overrides'),
    [
        ('FCOSHead', DIOU_NMS, {}),
        ('StandardRoIHead', SOFT_NMS, PLUGIN_RPN),
        *(
            pytest.param(name, nms, overrides, marks=pytest.mark.slow)
            for name, nms, overrides in [
                ('ATSSHead', SOFT_NMS, {}),
                ('GFLHead', SOFT_NMS, {}),
                ('RTMDetSepBNHead', SOFT_NMS, {}),
                ('YOLOXHead', SOFT_NMS, {}),
                ('StandardRoIHead', DIOU_NMS, PLUGIN_RPN),
            ]
        ),
    ],
)
def test_export_matches_prediction_for_any_input_shape(export_detector, name, nms, overrides):
    detector = build_case(name, nms, nms is SOFT_NMS, overrides)
    # Before opset 16, RoiAlign enlarges a proposal to at least one cell of the feature map.
    model = export_detector(detector, opset_version=16 if 'RoI' in name else 11)
    assert all(map(onnx.defs.has, list_operators(model)))
    run_session = load_session(model)
    for images in (make_images(1), make_images(2, (96, 128))):
        assert_matches_prediction(run_session(images), detector, images)


@pytest.mark.parametrize(
    'name', ['ATSSHead', pytest.param('StandardRoIHead', marks=pytest.mark.slow)]
)
def test_export_of_embedding_head_with_mmcv_nms_equals_that_of_mmdet_head(export_detector, name):
    detector = build_case(name, MMCV_NMS, with_embeddings=True)
    baseline = build_case(name, MMCV_NMS)
    baseline.load_state_dict(detector.state_dict(), strict=False)
    actual, expected = (export_detector(item) for item in (detector, baseline))
    assert 'NonMaxSuppression' in list_operators(actual) and 'Loop' not in list_operators(actual)
    images = make_images(1)
    torch.testing.assert_close(load_session(actual)(images), load_session(expected)(images))


@pytest.mark.slow
def test_export_of_mask_rcnn_has_one_mask_for_each_detection(export_detector):
    overrides = {'test_cfg.rcnn.nms': DIOU_NMS, 'test_cfg.rcnn.max_per_img': 20}
    detector = build_detector(MASK_RCNN, overrides).eval()
    model = export_detector(detector, output_names=('dets', 'labels', 'masks'))
    assert list_operators(model).count('Loop') == 1
    outputs = load_session(model)(make_images(1))
    assert [output.shape for output in outputs] == [(1, 20, 5), (1, 20), (1, 20, 28, 28)]


def test_export_rejects_head_that_would_get_plain_nms(export_detector, tmp_path):
    with pytest.raises(ValueError, match=r'^cannot export the NMS of RTMDetInsSepBNHead'):
        export_detector(build_rtmdet_ins())
    assert not list(tmp_path.iterdir())


def test_export_without_rewriters_names_missing_config_line(tmp_path):
    script = """
import mmdet_diou, pytest, sys
from tests.deploy.test_mmdeploy import build_rtmdet_ins, export_with_mmdeploy, make_deploy_config
deploy_cfg = make_deploy_config()
deploy_cfg.codebase_config.module = []
with pytest.raises(ValueError, match=r"add module=..mmdet_diou.deploy.mmdeploy"):
    export_with_mmdeploy(build_rtmdet_ins(), deploy_cfg, sys.argv[1])
"""
    run_python('-c', script, str(tmp_path), cwd=Path(__file__).parents[2])  # no rewriters yet
    assert not list(tmp_path.iterdir())


def test_export_rejects_backend_without_loop(export_detector):
    with pytest.raises(ValueError, match=r"needs ONNX's Loop.*not 'ncnn'"):
        export_detector(build_case('RetinaHead', DIOU_NMS), backend='ncnn')
