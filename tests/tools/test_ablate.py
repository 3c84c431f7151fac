"""`ablate` with the real train.py and test.py, run in this process to save their imports."""

import runpy
import shutil
import sys
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmengine.config import Config
from mmengine.runner import CheckpointLoader, IterBasedTrainLoop, Runner

from mmdet_diou.tools.ablate import execution, hook, report
from mmdet_diou.tools.ablate.process import StageError
from tests.tools.ablate_runs import (
    NUM_ITERS,
    load_cell_config,
    read_results,
    run_ablate,
    write_config,
)
from tests.tools.compare_runs import capture_error, run_test_loop

ONE_CELL = '--losses', 'ciou', '--seeds', '1'


@pytest.fixture
def config(tmp_path_factory, tmp_path):
    return write_config(tmp_path_factory, tmp_path / 'detector.py')


@pytest.fixture
def work_dir(tmp_path):
    return tmp_path / 'work'


@pytest.fixture
def stages(monkeypatch):
    """Run the scripts in this process, and return the list of the stages that have started."""
    stages = []

    def run_script(command, environment, log_path, on_poll):
        stages.append(log_path.stem)
        with mock.patch.object(sys, 'argv', command[1:]):
            try:
                runpy.run_path(command[1], run_name='__main__')
            except Exception as error:
                raise StageError(repr(error)) from error
        on_poll()

    monkeypatch.setenv('LOCAL_RANK', '0')  # which the scripts would set
    monkeypatch.setattr(execution, 'run_process', run_script)
    monkeypatch.setattr(hook, 'FileLock', mock.Mock())  # only the end of a process releases it
    # Formatting the config and drawing the charts take longer than the training.
    monkeypatch.setattr(Config, 'pretty_text', '')
    monkeypatch.setattr(Runner, '_log_env', mock.Mock())
    monkeypatch.setattr(report, 'plot_validation_curves', lambda *args: None)
    return stages


def read_checkpoint(cell, iteration=NUM_ITERS):
    return CheckpointLoader.load_checkpoint(f'{cell["directory"]}/train/iter_{iteration}.pth')


def interrupt_at(iteration, config, work_dir, *options):
    run_iter = IterBasedTrainLoop.run_iter

    def run_or_interrupt(loop, data_batch):
        if loop.iter == iteration:
            raise KeyboardInterrupt
        run_iter(loop, data_batch)

    patch = mock.patch.object(IterBasedTrainLoop, 'run_iter', run_or_interrupt)
    with patch, pytest.raises(SystemExit) as exc_info:
        run_ablate(config, work_dir, *options)
    assert exc_info.value.code == 130


def test_ablate_trains_each_cell_and_tests_both_nms(config, work_dir, stages, tmp_path, capsys):
    results = run_ablate(config, work_dir, '--losses', 'baseline', 'ciou', '--seeds', 2)
    assert stages == ['train', 'test_greedy_nms', 'test_diou_nms'] * 4
    assert 'ciou, seed 1: train 8/8' in capsys.readouterr().out
    weights = []
    for cell in results['cells']:
        checkpoint = read_checkpoint(cell)
        expected_loss = dict(baseline='L1Loss', ciou='mmdet_diou.CIoULoss')[cell['variant']]
        assert load_cell_config(cell).model.bbox_head.loss_bbox.type == expected_loss
        assert checkpoint['meta']['seed'] == cell['seed']
        assert [point['iteration'] for point in cell['validation']] == [2, 4, 6, 8]
        weights.append(checkpoint['state_dict']['bbox_head.retina_reg.weight'])
    assert len(torch.stack(weights).unique(dim=0)) == 4

    # The user's config gives the same metrics in MMDetection's test loop.
    cell = results['cells'][-1]
    assert cell['metrics']['greedy'] != cell['metrics']['diou']
    for nms_name, nms_type in dict(greedy='nms', diou='diou_nms').items():
        cfg = Config.fromfile(config)
        cfg.merge_from_dict({'model.test_cfg.nms.type': nms_type, 'work_dir': str(tmp_path)})
        expected = run_test_loop(cfg, f'{cell["directory"]}/train/iter_8.pth')
        assert cell['metrics'][nms_name].items() <= expected.items()


def test_ablate_runs_only_missing_stages(config, work_dir, stages, tmp_path):
    (cell,) = run_ablate(config, work_dir, *ONE_CELL)['cells']
    directory = Path(cell['directory'])
    stages.clear()
    shutil.rmtree(directory / 'test_diou_nms')
    assert run_ablate(config, work_dir, *ONE_CELL)['cells'] == [cell]
    assert stages == ['test_diou_nms']

    # Neither deleting the checkpoints nor moving the directory loses a finished cell.
    stages.clear()
    for path in directory.glob('train/*.pth'):
        path.unlink()
    moved_directory = work_dir.rename(tmp_path / 'moved')
    results = run_ablate(config, moved_directory, '--losses', 'ciou', '--seeds', 2)
    assert stages == ['train', 'test_greedy_nms', 'test_diou_nms']
    assert results['cells'][0]['metrics'] == cell['metrics']


@pytest.mark.parametrize('is_truncated', [False, True])
def test_ablate_resumes_from_latest_intact_checkpoint(
    config, work_dir, stages, capsys, is_truncated
):
    interrupt_at(5, config, work_dir, *ONE_CELL)
    (path,) = work_dir.glob('cells/*/train/iter_4.pth')
    if is_truncated:
        path.write_bytes(path.read_bytes()[:1000])
    spy = mock.patch.object(
        IterBasedTrainLoop, 'run_iter', autospec=True, side_effect=IterBasedTrainLoop.run_iter
    )
    with spy as run_iter:
        (cell,) = run_ablate(config, work_dir, *ONE_CELL)['cells']
    start = 2 if is_truncated else 4
    assert f'resuming from iter_{start}.pth' in capsys.readouterr().out
    assert run_iter.call_count == NUM_ITERS - start
    assert [point['iteration'] for point in cell['validation']] == [2, 4, 6, 8]


def test_ablate_keeps_load_from_after_interrupt_without_checkpoint(
    config, work_dir, stages, tmp_path
):
    key, initial_path = 'bbox_head.retina_reg.bias', tmp_path / 'initial.pth'
    torch.save({key: torch.full((8,), 0.25)}, initial_path)
    options = *ONE_CELL, '--cfg-options', f'load_from={initial_path}'
    interrupt_at(1, config, work_dir, *options)
    (cell,) = run_ablate(config, work_dir, *options)['cells']
    # The bias is otherwise initialized to 0, and 8 steps of AdamW move it by about 8 * 0.001.
    assert read_checkpoint(cell)['state_dict'][key].tolist() == pytest.approx([0.25] * 8, abs=0.02)


def test_ablate_reports_failed_cell_and_retries_it(config, work_dir, stages, capsys):
    options = '--losses', 'ciou', 'baseline', '--seeds', 1
    patch = mock.patch('mmdet_diou.CIoULoss.forward', side_effect=RuntimeError('out of memory'))
    with patch, pytest.raises(SystemExit) as exc_info:
        run_ablate(config, work_dir, *options)
    assert exc_info.value.code == 1
    results = read_results(work_dir)
    assert [cell['status'] for cell in results['cells']] == ['failed', 'finished']
    assert [row['seeds'] for row in results['rows']] == [[], [0], [], [0]]
    reports = [(work_dir / f'ablation.{suffix}').read_text('utf-8') for suffix in ('md', 'html')]
    for text in (capsys.readouterr().out, *reports):
        assert 'Failed: ciou, seed 0, in train' in text and 'out of memory' in text

    stages.clear()
    results = run_ablate(config, work_dir, *options)
    assert len(stages) == 3 and [cell['failure'] for cell in results['cells']] == [None, None]


def test_ablate_fails_cell_without_detections(config, work_dir, stages):
    with pytest.raises(SystemExit):
        run_ablate(config, work_dir, *ONE_CELL, '--cfg-options', 'model.test_cfg.score_thr=0.999')
    assert 'no detections' in read_results(work_dir)['cells'][0]['failure']['message']


def test_ablate_trains_anew_and_keeps_old_cell_if_config_changes(config, work_dir, stages, capsys):
    (old_cell,) = run_ablate(config, work_dir, *ONE_CELL)['cells']
    source = config.read_text()
    config.write_text(f'{source}optim_wrapper = dict(optimizer=dict(lr=0.01))\n')
    (new_cell,) = run_ablate(config, work_dir, *ONE_CELL)['cells']
    assert stages.count('train') == 2 and 'so it starts anew' in capsys.readouterr().out
    assert read_checkpoint(new_cell)['optimizer']['param_groups'][-1]['lr'] == 0.01
    config.write_text(f'{source}# A comment changes nothing.\n')
    assert run_ablate(config, work_dir, *ONE_CELL)['cells'] == [old_cell]
    assert stages.count('train') == 2


def test_ablate_trains_by_epoch_without_logger_or_checkpoint_hook(
    config, work_dir, stages, monkeypatch
):
    # VOCMetric would fork this process, which has ablate's handler of SIGTERM.
    monkeypatch.setattr('mmdet.evaluation.functional.mean_ap.Pool', ThreadPool)
    with config.open('a') as file:
        file.write("""
train_cfg = dict(_delete_=True, type='EpochBasedTrainLoop', max_epochs=3)
train_dataloader = dict(sampler=dict(type='DefaultSampler'))
default_hooks = dict(checkpoint=None, logger=None)
steps = _base_.test_dataloader.dataset.pipeline
val_dataloader = test_dataloader = dict(
    dataset=dict(pipeline=[*steps[:-1], dict(type='LoadAnnotations'), steps[-1]])
)
val_evaluator = test_evaluator = dict(_delete_=True, type='VOCMetric', eval_mode='area')
""")
    results = run_ablate(config, work_dir, *ONE_CELL)
    (cell,) = results['cells']
    assert results['metric_keys'] == dict(AP='pascal_voc/mAP', AP75='pascal_voc/AP75')
    metrics = cell['metrics']['greedy']
    expected = sum(metrics[f'pascal_voc/AP{percent}'] for percent in range(50, 100, 5)) / 10
    assert metrics['pascal_voc/mAP'] == pytest.approx(expected, abs=5e-4) and expected > 0
    assert [point['epoch'] for point in cell['validation']] == [1, 2, 3]
    checkpoint_names = {path.name for path in Path(cell['directory']).glob('train/*.pth')}
    assert checkpoint_names == {'epoch_2.pth', 'epoch_3.pth'}


@pytest.mark.parametrize(
    'options, message',
    [
        ('--seeds 0', '--seeds 0 must be at least 1'),
        ('--loss-weights 1 nan', '--loss-weights nan must be positive'),
        ('--losses baseline --loss-weights 2', 'does not apply to baseline'),
        ('--gpus 2', '--gpus 2 requires --launcher'),
        ('--gpus 0 --launcher pytorch', '--gpus 0 must be at least 1'),
        ('--launcher slurm -p a', 'requires --partition and --gpus-per-node'),
        ('--launcher slurm -p a -g 1', 'requires srun on PATH'),
        ('--launcher slurm -p a -g 1 --srun-args="', 'cannot parse --srun-args'),
        ('--partition a', 'require --launcher slurm'),
        ('--cfg-options test_dataloader=None', 'does not set test_dataloader'),
        ('--cfg-options test_evaluator.format_only=True', 'format_only=True'),
        ('--cfg-options model.bbox_head.type=FoveaHead', "type='FoveaHead'"),
    ],
)
def test_ablate_rejects_input_before_writing(
    config, work_dir, capsys, monkeypatch, options, message
):
    monkeypatch.setenv('PATH', '')
    assert message in capture_error(capsys, run_ablate, config, work_dir, *options.split())
    assert not work_dir.exists()
