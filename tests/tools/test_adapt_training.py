"""Trains the configs of `adapt --data --epochs --load-from` with MMEngine's `Runner`."""

import shutil

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.runner import Runner
from safetensors.torch import save_file

from mmdet_diou.tools.config.inspection import ConfigNode
from mmdet_diou.tools.config.loading import load_config
from mmdet_diou.tools.errors import Reason
from tests.tools.adapt_runs import load_adapt_output, run_rejected_adapt
from tests.tools.user_datasets import get_builtin_path, write_dataset

YOLOX = 'yolox_nano_8xb8-300e_coco'


def make_coco_weights(name):
    """Make the state dict of a built-in detector with 80 classes, without its downloads."""
    return MODELS.build(load_config(str(get_builtin_path(name))).model).state_dict()


def adapt_with_checkpoint(directory, name, checkpoint, epochs):
    args = '--data', write_dataset(directory / 'data', train_count=2), '--epochs', epochs
    return load_adapt_output(
        get_builtin_path(name), *args, '--load-from', checkpoint, output_path=directory / 'my.py'
    )


def build_runner(cfg, work_dir):
    """Build a runner with 64 x 64 images and no worker processes."""
    for node in ConfigNode((), cfg._cfg_dict).iterate_nodes():
        if 'num_workers' in node.cfg:
            node.cfg.update(num_workers=0, persistent_workers=False, pin_memory=False)
        for key in node.cfg.keys() & {'scale', 'img_scale', 'crop_size', 'size'}:
            node.cfg[key] = (64, 64)
        if 'border' in node.cfg:
            node.cfg['border'] = (-32, -32)
        if 'score_thr' in node.cfg:
            node.cfg['score_thr'] = 0
    cfg.work_dir = str(work_dir)
    cfg.experiment_name = cfg.visualizer.name = work_dir.name
    return Runner.from_cfg(cfg)


@pytest.mark.parametrize(
    ('name', 'log_message'),
    [
        (YOLOX, 'No mosaic and mixup aug now!'),
        pytest.param('rtmdet_tiny_8xb32-300e_coco', 'Switch pipeline now!', marks=pytest.mark.slow),
        pytest.param('faster-rcnn_r50_fpn_1x_coco', 'original LR by 0.125', marks=pytest.mark.slow),
    ],
)
def test_runner_fine_tunes_and_validates(tmp_path, capsys, name, log_message):
    weights = make_coco_weights(name)
    torch.save(dict(state_dict=weights), tmp_path / 'coco.pth')
    cfg = adapt_with_checkpoint(tmp_path, name, tmp_path / 'coco.pth', epochs=3)
    assert 'are missing or have another shape' in capsys.readouterr().err
    assert not cfg.model.backbone.get('init_cfg')
    cfg.optim_wrapper.optimizer.lr = 0
    for scheduler in cfg.param_scheduler:
        scheduler.pop('eta_min', None)
    runner = build_runner(cfg, tmp_path)
    key, parameter = next(runner.train().named_parameters())
    torch.testing.assert_close(parameter, weights[key])
    log = next(tmp_path.glob('*/*.log')).read_text()
    assert log_message in log and 'Epoch(val) [3][1/1]' in log and 'coco/bbox_mAP' in log


@pytest.mark.parametrize('suffix', [pytest.param('.pth', marks=pytest.mark.slow), '.safetensors'])
def test_runner_with_ema_loads_bare_state_dict(tmp_path, monkeypatch, suffix):
    weights = make_coco_weights(YOLOX)
    path = checkpoint = tmp_path / f'coco{suffix}'
    (torch.save if suffix == '.pth' else save_file)(weights, path)
    if suffix == '.safetensors':
        checkpoint = 'https://example.invalid/coco.safetensors'
        monkeypatch.setattr(torch.hub, 'get_dir', lambda: tmp_path / 'hub')
        monkeypatch.setattr(torch.hub, 'download_url_to_file', lambda _, to: shutil.copy(path, to))
    cfg = adapt_with_checkpoint(tmp_path, YOLOX, checkpoint, epochs=1)
    cfg.optim_wrapper.optimizer.lr = 0
    model = build_runner(cfg, tmp_path).train()
    key, parameter = next(model.named_parameters())
    torch.testing.assert_close(parameter, weights[key])
    assert model.bbox_head.multi_level_conv_cls[0].out_channels == 2


def test_checkpoint_of_other_model_is_rejected(tmp_path, capsys):
    torch.save(make_coco_weights(YOLOX), tmp_path / 'nano.pth')
    args = get_builtin_path('yolox_tiny_8xb8-300e_coco'), '--load-from', tmp_path / 'nano.pth'
    message = run_rejected_adapt(capsys, Reason.INVALID_CHECKPOINT, *args)
    assert 'belongs to another model' in message and 'backbone.stem' in message


def test_retrofit_does_not_inherit_lr_scaling(tmp_path):
    args = '--data', write_dataset(tmp_path / 'data')
    cfg = load_adapt_output(get_builtin_path(YOLOX), *args, output_path=tmp_path / 'my.py')
    torch.save(MODELS.build(cfg.model).state_dict(), tmp_path / 'my.pth')
    args = '--nms', 'feature', '--retrofit', tmp_path / 'my.pth'
    assert cfg.auto_scale_lr.enable
    assert not load_adapt_output(tmp_path / 'my.py', *args).auto_scale_lr.enable
