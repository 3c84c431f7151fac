import math

import pytest
import torch
from mmdet.registry import HOOKS, MODELS
from mmengine.config import Config
from mmengine.hooks import EMAHook
from mmengine.runner import Runner

from mmdet_diou import config_path
from mmdet_diou.tools.config.loading import load_config
from mmdet_diou.tools.demo.scenes import write_scenes
from mmdet_diou.tools.errors import Reason
from tests.tools.adapt_runs import load_adapt_output, run_rejected_adapt, write_config
from tests.utils import models

YOLOX = 'mmdet::yolox/yolox_nano_8xb8-300e_coco.py'


@pytest.fixture
def write_trained_detector(tmp_path, monkeypatch):
    """Return a function that writes a config, and returns the arguments to retrofit it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('DATA_ROOT', str(tmp_path / 'data'))
    for seed, split in enumerate(('train', 'val')):
        write_scenes(tmp_path / 'data', split, 2, seed)
    detector_path = write_config(
        tmp_path / 'detector.py',
        "model = dict(bbox_head=dict(type='RetinaHead'), test_cfg=dict(nms=dict(type='nms')))\n"
        "train_dataloader = dict(batch_size=2); log_level = 'ERROR'",
        config_path('small/demo.py'),
    )
    torch.save(MODELS.build(load_config(str(detector_path)).model).state_dict(), 'detector.pth')

    def write(source=''):
        base_path = write_config(tmp_path / 'base.py', source, detector_path)
        return base_path, '--nms', 'feature', '--retrofit', 'detector.pth'

    return write


def test_retrofit_rejects_checkpoint_of_different_detector(tmp_path, capsys):
    torch.save(models.build_detector(models.RETINANET).state_dict(), tmp_path / 'small.pth')
    args = YOLOX, '--nms', 'feature', '--retrofit', tmp_path / 'small.pth'
    assert 'the checkpoint is missing' in run_rejected_adapt(
        capsys, Reason.INVALID_CHECKPOINT, *args
    )


def test_retrofit_learns_after_resuming_with_larger_max_iters(write_trained_detector):
    load_adapt_output(*write_trained_detector())

    def train(**options):
        cfg = Config.fromfile('adapted.py')
        cfg.merge_from_dict(dict(options, work_dir='run'))
        runner = Runner.from_cfg(cfg)
        weight = runner.train().bbox_head.embedding.output.weight
        return weight, runner.optim_wrapper.get_lr()['lr'][0]

    first_weight, _ = train(train_cfg=dict(max_iters=12))
    weight, lr = train(train_cfg=dict(max_iters=14), resume=True, load_from=None)
    assert lr >= 1e-4
    assert (weight - first_weight).abs().max() > 1e-4


def test_retrofit_keeps_values_of_compatible_hooks(write_trained_detector, monkeypatch):
    monkeypatch.setitem(HOOKS.module_dict, 'CustomEMAHook', type('CustomEMAHook', (EMAHook,), {}))
    source = """custom_hooks = [
    dict(type='CustomEMAHook'),
    dict(type='MyHook', limits={'layer1.0': float('inf'), 1: 2, 'class': 3}, fill=float('nan')),
]"""
    (hook,) = load_adapt_output(*write_trained_detector(source)).custom_hooks
    assert hook.limits == {'layer1.0': math.inf, 1: 2, 'class': 3} and math.isnan(hook.fill)


def test_retrofit_replaces_load_from_and_missing_values_of_saved_config(write_trained_detector):
    source = "load_from = 'other.pth'; resume = True; log_processor = None"
    cfg = load_adapt_output(*write_trained_detector(source))
    assert cfg.load_from.endswith('/detector.pth') and cfg.resume is False
    assert cfg.log_processor == dict(by_epoch=False)


@pytest.mark.parametrize(
    ('source', 'reason', 'message'),
    [
        (
            "custom_hooks = [dict(type='EMAHook'), dict(type='MyHook', callback=lambda: 0)]",
            Reason.INVALID_OUTPUT,
            'custom_hooks',
        ),
        ("model = dict(neck=dict(type='MyNeck'))", Reason.UNKNOWN_TYPE, 'custom_imports'),
    ],
)
def test_retrofit_reports_usage_error(write_trained_detector, capsys, source, reason, message):
    args = write_trained_detector(source)
    assert message in run_rejected_adapt(capsys, reason, *args)
