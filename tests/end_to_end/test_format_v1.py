"""Checkpoints of format version 1, and the configs saved in them, load whole.

Commit 373798b trained the two tiny detectors in tests/data/format_v1 for three iterations on
generated scenes, with torch 2.1, and recorded their predictions. Never regenerate these files.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.registry import DATASETS, LOOPS, METRICS, MODELS, OPTIMIZERS
from mmengine.config import Config
from mmengine.runner import CheckpointLoader, Runner

import mmdet_diou
from mmdet_diou.postprocess import get_nms_class
from mmdet_diou.tools.demo.scenes import write_scenes

DATA_DIRECTORY = Path(__file__).parents[1] / 'data/format_v1'
for_each_detector = pytest.mark.parametrize('name', ['retinanet', 'faster_rcnn_retrofit'])


def load_saved_run(name):
    path = str(DATA_DIRECTORY / f'{name}.pth')
    checkpoint = CheckpointLoader.load_checkpoint(path)
    return path, checkpoint, Config.fromstring(checkpoint['meta']['cfg'], '.py')


@for_each_detector
def test_checkpoint_loads_whole_and_gives_recorded_predictions(name):
    path, checkpoint, cfg = load_saved_run(name)
    model = init_detector(cfg, path, palette='random', device='cpu')
    torch.testing.assert_close(model.state_dict(), checkpoint['state_dict'], rtol=0, atol=0)

    image = np.random.RandomState(0).randint(0, 256, (128, 128, 3), np.uint8)
    pred_instances = inference_detector(model, image).pred_instances
    expected = json.loads((DATA_DIRECTORY / 'predictions.json').read_bytes())[name]
    for field, values in expected.items():
        np.testing.assert_allclose(pred_instances[field], values, rtol=1e-4, atol=1e-5)


@for_each_detector
def test_training_resumes_with_saved_optimizer_state(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scenes(Path('data'), 'train', 4, 0)
    path, checkpoint, cfg = load_saved_run(name)
    cfg.merge_from_dict({'load_from': path, 'resume': True, 'train_cfg.max_iters': 4})
    runner = Runner.from_cfg(cfg)
    runner.train()

    saved_states = checkpoint['optimizer']['state']
    states = runner.optim_wrapper.state_dict()['state']
    assert saved_states and states.keys() == saved_states.keys()
    for index, state in states.items():
        assert state.keys() == saved_states[index].keys() == {'step', 'mean', 'square'}
        assert state['step'] == saved_states[index]['step'] + 1


@pytest.mark.parametrize(
    ('registry', 'path', 'expected'),
    [
        (MODELS, 'CIoULoss', mmdet_diou.CIoULoss),
        (MODELS, 'models.losses.iou_family.CIoULoss', mmdet_diou.CIoULoss),
        (MODELS, 'models.feature_nms.FeatureNMSRetinaHead', mmdet_diou.FeatureNMSRetinaHead),
        (MODELS, 'models.heads.ssd.IoUSSDHead', mmdet_diou.IoUSSDHead),
        (METRICS, 'evaluation.CrowdMetric', mmdet_diou.CrowdMetric),
        (METRICS, 'evaluation.voc.VOCRangeMetric', mmdet_diou.VOCRangeMetric),
        (DATASETS, 'datasets.odgt.OdgtDataset', mmdet_diou.datasets.OdgtDataset),
        (OPTIMIZERS, 'engine.Lamb', mmdet_diou.engine.Lamb),
        (LOOPS, 'engine.loops.TwoStageTrainLoop', mmdet_diou.engine.TwoStageTrainLoop),
    ],
)
def test_saved_import_path_resolves(registry, path, expected):
    assert registry.get(f'mmdet_diou.{path}') is expected


@pytest.mark.parametrize(
    'path', ['ops.diou_nms', 'ops.nms.diou_nms', 'models.DIoUNMS', 'models.postprocess.nms.DIoUNMS']
)
def test_saved_nms_import_path_resolves(path):
    assert get_nms_class(dict(type=f'mmdet_diou.{path}')) is mmdet_diou.models.DIoUNMS
