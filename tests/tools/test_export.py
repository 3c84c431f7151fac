"""``mmdet-diou export``. The heads are tested in tests/deploy."""

import sys

import cv2
import numpy as np
import pytest
import torch
from mmengine.config import Config

from mmdet_diou.tools.cli import main
from mmdet_diou.tools.export import command
from mmdet_diou.tools.export.inputs import infer_image_shape
from mmdet_diou.tools.export.verification import Detections, match_detections
from tests.utils.deploy_cases import assert_matches_prediction, build_case, make_images
from tests.utils.models import FASTER_RCNN, MMDET_CONFIG_DIRECTORY, RETINANET, make_model_config
from tests.utils.onnx_models import load_session

NMS = dict(type='soft_feature_nms', vote_iou_threshold=0.6)
RETROFIT = dict(type='mmdet_diou.Retrofit', detector='RetinaNet')


@pytest.fixture(scope='module')
def detector():
    return build_case('RetinaHead', NMS, True, RETROFIT)


@pytest.fixture(scope='module')
def directory(detector, tmp_path_factory):
    """Return a directory with the config and checkpoint of ``detector``, and an image."""
    directory = tmp_path_factory.mktemp('export')
    head = dict(type='mmdet_diou.FeatureNMSRetinaHead', stacked_convs=1)
    overrides = dict(RETROFIT, bbox_head=head, test_cfg=detector.test_cfg)
    pipeline = [dict(type='Resize', scale=(90, 60))]
    model = make_model_config(RETINANET, overrides)
    Config(dict(model=model, test_pipeline=pipeline)).dump(directory / 'config.py')
    torch.save(detector.state_dict(), directory / 'model.pth')
    weights = {key: value for key, value in detector.state_dict().items() if 'embedding' not in key}
    torch.save(weights, directory / 'no_embedding.pth')
    image = np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8)
    cv2.imwrite(str(directory / 'image.png'), image)
    return directory


@pytest.fixture(autouse=True)
def _enter_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


@pytest.fixture(scope='module')
def exported_path(directory):
    path = directory / 'output/model.onnx'
    paths = [str(directory / name) for name in ('config.py', 'model.pth', 'image.png')]
    main(['export', *paths[:2], '-o', str(path), '--image', paths[2]])
    return path


@pytest.fixture
def reuse_exported_model(exported_path, monkeypatch):
    """Make the command check the model that it exported before, whatever its config is now."""
    monkeypatch.setattr(command, 'export_to_onnx', lambda *args: exported_path.read_bytes())


def test_export_writes_model_that_matches_prediction(exported_path, detector):
    run_session = load_session(exported_path.read_bytes())
    for images in (make_images(1), make_images(3)):
        assert_matches_prediction(run_session(images), detector, images)


def test_export_reports_shapes_and_detection_count(reuse_exported_model, tmp_path, capsys):
    main(['export', 'config.py', 'model.pth', '-o', str(tmp_path / 'model.onnx')])
    output = capsys.readouterr().out
    assert 'input (batch, 3, 64, 96), dets (batch, 20, 5), labels (batch, 20)' in output
    assert 'matches PyTorch in 20 detections on random noise' in output


@pytest.mark.parametrize('option', ['vote_iou_threshold=None', 'midpoint=0.2'])
def test_export_writes_nothing_if_runtimes_differ(reuse_exported_model, tmp_path, option):
    arguments = ['config.py', 'model.pth', '-o', str(tmp_path / 'model.onnx')]
    with pytest.raises(SystemExit, match=r'ONNX Runtime and PyTorch differ in \d+ detections'):
        main(['export', *arguments, '--cfg-options', f'model.test_cfg.nms.{option}'])
    assert not list(tmp_path.iterdir())


def assert_usage_error(arguments, message, output_directory, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(['export', '-o', str(output_directory / 'model.onnx'), *arguments])
    error = capsys.readouterr().err
    assert exit_info.value.code == 2 and message in error and error.count('\n') == 1
    assert not list(output_directory.iterdir())


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (f'mmdet::{FASTER_RCNN} model.pth', 'only single-stage detectors'),
        ('mmdet::detr/detr_r18_8xb2-500e_coco.py model.pth', 'runs no NMS'),
        ('config.py no_embedding.pth', 'such as bbox_head.embedding.'),
        ('config.py model.pth --shape 0 64', '--shape must be positive'),
        ('config.py model.pth --image config.py', 'is not an image'),
        ('config.py model.pth --image missing.png', 'missing.png'),
        ('config.py model.pth -o model.pth', 'would overwrite an input'),
        ('config.py model.pth -o .', 'is a directory'),
        ('config.py model.pth --cfg-options model.test_cfg.nms.slop=3', "Did you mean 'slope'"),
    ],
)
def test_export_reports_usage_error_on_one_line(arguments, message, tmp_path, capsys):
    assert_usage_error(arguments.split(), message, tmp_path, capsys)


def test_export_names_extra_if_package_is_missing(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, 'onnxruntime', None)
    message = 'requires onnxruntime: pip install onnxruntime'
    assert_usage_error(['config.py', 'model.pth'], message, tmp_path, capsys)


def test_infer_image_shape_rounds_resize_scale_up():
    assert infer_image_shape(Config.fromfile(MMDET_CONFIG_DIRECTORY / RETINANET)) == (800, 1344)


@pytest.mark.parametrize(
    ('rows', 'max_num', 'expected'),
    [
        ([(10, 0.5, 1), (0, 0.9, 0)], 9, (2, 0)),  # another order
        ([(0, 0.9, 0), (10.2, 0.5, 1)], 9, (1, 2)),
        ([(0, 0.9, 0), (10, 0.51, 1)], 9, (1, 2)),
        ([(0, 0.9, 0), (10, 0.5, 0)], 9, (1, 2)),
        ([(0, 0.9, 0), (0, 0.9, 0), (10, 0.5, 1)], 9, (2, 1)),  # a duplicate
        ([(0, 0.9, 0), (50, 0.5, 1)], 2, (1, 0)),  # a tie for the last row
        ([(50, 0.9, 0), (10, 0.5, 1)], 2, (1, 2)),
    ],
)
def test_match_detections_counts_differences(rows, max_num, expected):
    def make_detections(rows):
        dets = torch.tensor([[x, 0, x + 9, 9, score] for x, score, _ in rows])
        return Detections(dets, torch.tensor([label for *_, label in rows]))

    baseline = make_detections([(0, 0.9, 0), (10, 0.5, 1)])
    assert match_detections(make_detections(rows), baseline, max_num) == expected
