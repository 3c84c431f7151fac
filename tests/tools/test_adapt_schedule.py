"""`adapt --epochs`, and the schedule that `--data` implies."""

import pytest

from mmdet_diou.tools.errors import Reason
from tests.tools.adapt_runs import load_adapt_output, run_rejected_adapt, write_config
from tests.tools.user_datasets import adapt_builtin, get_builtin_path, write_dataset

RETINANET = 'retinanet_r18_fpn_1x_coco'
RETINANET_90K = 'retinanet_r50_fpn_90k_coco'


@pytest.fixture(scope='module')
def data_args(tmp_path_factory):
    """The arguments for 40 training images, which are 20 batches of MMDetection's default size."""
    return '--data', write_dataset(tmp_path_factory.mktemp('data'), train_count=40)


def list_spans(cfg):
    return [(item.get('begin'), item.get('end')) for item in cfg.param_scheduler]


@pytest.mark.parametrize(('epochs', 'milestones'), [(1, []), (2, [1]), (6, [4, 5]), (36, [24, 33])])
def test_milestones_scale_and_stay_inside_run(tmp_path, data_args, epochs, milestones):
    cfg = adapt_builtin(tmp_path, RETINANET, *data_args, '--epochs', epochs)
    assert (cfg.train_cfg.max_epochs, cfg.train_cfg.val_interval) == (epochs, 1)
    assert cfg.param_scheduler[1].milestones == milestones
    assert list_spans(cfg) == [(0, 20 * epochs // 10), (0, epochs)]


def test_data_alone_shortens_warmup_of_repeated_dataset(tmp_path, data_args):
    cfg = adapt_builtin(tmp_path, 'ssd300_coco', *data_args)
    assert list_spans(cfg) == [(0, 24 * (5 * 40 // 8) // 10), (0, 24)]


def test_yolox_switch_and_schedulers_scale(tmp_path, data_args):
    cfg = adapt_builtin(tmp_path, 'yolox_nano_8xb8-300e_coco', *data_args, '--epochs', 60)
    assert list_spans(cfg) == [(0, 1), (1, 57), (57, 60)]
    assert cfg.param_scheduler[1].T_max == 57 and cfg.custom_hooks[0].num_last_epochs == 3
    assert cfg.train_cfg.val_interval == cfg.default_hooks.checkpoint.interval == 2
    assert [hook.type for hook in cfg.custom_hooks[1:]] == ['SyncNormHook', 'EMAHook']


def test_rtmdet_switch_and_dynamic_intervals_scale(tmp_path, data_args):
    cfg = adapt_builtin(tmp_path, 'rtmdet_tiny_8xb32-300e_coco', *data_args, '--epochs', 30)
    assert list_spans(cfg) == [(0, 30 * 2 // 10), (15, 30)]
    assert cfg.param_scheduler[1].T_max == 15
    assert cfg.custom_hooks[1].switch_epoch == 28 and cfg.train_cfg.dynamic_intervals == [(28, 1)]
    assert cfg.custom_hooks[1].switch_pipeline[-1].type == 'PackDetInputs'


def test_iteration_based_schedule_scales(tmp_path, data_args):
    cfg = adapt_builtin(tmp_path, RETINANET_90K, *data_args, '--epochs', 18)
    assert cfg.train_cfg.max_iters == 360
    assert cfg.param_scheduler[1].milestones == [240, 320] and cfg.param_scheduler[0].end == 36
    assert cfg.train_cfg.val_interval == cfg.default_hooks.checkpoint.interval == 40


def test_epochs_alone_reads_training_set_of_config(tmp_path, data_args):
    adapt_builtin(tmp_path, RETINANET_90K, *data_args)
    cfg = load_adapt_output(tmp_path / 'adapted.py', '--epochs', 9, output_path=tmp_path / 'b.py')
    assert cfg.train_cfg.max_iters == 180


def test_epochs_without_training_set_keeps_warmup_or_fails(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list_spans(adapt_builtin(tmp_path, RETINANET, '--epochs', 3)) == [(0, 500), (0, 3)]
    assert 'a warmup in iterations keeps its length' in capsys.readouterr().err
    args = get_builtin_path(RETINANET_90K), '--epochs', 3
    assert 'instances_train2017.json' in run_rejected_adapt(capsys, Reason.INVALID_DATASET, *args)


def test_model_options_scale(tmp_path, data_args):
    cfg = adapt_builtin(tmp_path, 'tood_r50_fpn_1x_coco', *data_args, '--epochs', 6)
    assert cfg.model.train_cfg.initial_epoch == 2


def test_scheduler_in_iterations_follows_warmup_in_epoch_based_loop(tmp_path, data_args):
    source = """param_scheduler = [
        dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=500),
        dict(type='CosineAnnealingLR', by_epoch=False, begin=500, end=9000, T_max=8500)]"""
    cfg = adapt_builtin(tmp_path, RETINANET, *data_args, '--epochs', 5, source=source)
    assert list_spans(cfg) == [(None, 10), (10, 100)] and cfg.param_scheduler[1].T_max == 90


def test_scheduler_in_other_unit_without_end_is_rejected(tmp_path, capsys, data_args):
    source = (
        "param_scheduler = dict(_delete_=True, type='MultiStepLR', by_epoch=False, milestones=[9])"
    )
    path = write_config(tmp_path / 'base.py', source, get_builtin_path(RETINANET))
    args = path, *data_args, '--epochs', 2
    assert 'cannot rescale MultiStepLR' in run_rejected_adapt(
        capsys, Reason.INVALID_ARGUMENT, *args
    )


def test_lr_scaling_is_enabled_only_for_builtin_config(tmp_path, data_args):
    name = 'faster-rcnn_r50_fpn_1x_coco'
    cfg = load_adapt_output(get_builtin_path(name), *data_args, output_path=tmp_path / 'a.py')
    assert cfg.auto_scale_lr == dict(enable=True, base_batch_size=16)
    assert not adapt_builtin(tmp_path, name, *data_args).auto_scale_lr.enable
