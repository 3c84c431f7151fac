"""The launchers of `ablate`, and the processes that they start."""

import os
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

from mmdet_diou.tools.ablate.launcher import MMDET_TOOL_DIRECTORY, Launcher
from mmdet_diou.tools.ablate.process import StageError, describe_failure, run_process
from tests.tools.ablate_runs import read_results, run_ablate, write_config

ONE_CELL = '--losses', 'ciou', '--seeds', '1'
# MMEngine's distributed launchers assume GPUs. With this module they run on CPUs.
CPU_DISTRIBUTED_MODULE = """
from functools import wraps
import torch
from torch.nn.parallel import DistributedDataParallel

initialize = DistributedDataParallel.__init__
DistributedDataParallel.__init__ = wraps(initialize)(
    lambda self, *args, device_ids, **options: initialize(self, *args, **options)
)
torch.cuda.set_device = lambda device: None
"""
# It starts the tasks on this machine, with the variables that MMEngine reads.
FAKE_SRUN = """
import os, subprocess, sys

(num_tasks,) = [item.partition('=')[2] for item in sys.argv if item.startswith('--ntasks=')]
command = sys.argv[sys.argv.index('-u') - 1 :]
shared = dict(os.environ, SLURM_NTASKS=num_tasks, SLURM_NODELIST='node', MASTER_ADDR='127.0.0.1')
tasks = [
    subprocess.Popen(command, env=dict(shared, SLURM_PROCID=rank, SLURM_LOCALID=rank))
    for rank in map(str, range(int(num_tasks)))
]
sys.exit(any([task.wait() for task in tasks]))
"""
# It holds the first training process after its third iteration.
PAUSING_MODULE = """
import os, pathlib, time
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

@HOOKS.register_module(force=True)
class PausingHook(Hook):
    def before_train_iter(self, runner, **_):
        marker = pathlib.Path(__file__).with_name('paused')
        if runner.iter == 3 and not marker.exists():
            marker.write_text(str(os.getpid()))
            while not marker.with_name('continue').exists():
                time.sleep(0.1)
"""


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def write_config_with_module(tmp_path_factory, directory, module_name, module_source, source):
    """Write a config that finds its custom module through `sys.path`."""
    (directory / f'{module_name}.py').write_text(module_source)
    source += f"""
__import__('sys').path.insert(0, {str(directory)!r})
custom_imports = dict(imports=[{module_name!r}])
"""
    return write_config(tmp_path_factory, directory / 'detector.py', source)


def start_ablate(config, work_dir, *options, **environment):
    script = 'from mmdet_diou.tools.cli import main; main()'
    command = [sys.executable, '-c', script, 'ablate', config, '--work-dir', work_dir, *options]
    environment = {**os.environ, 'OMP_NUM_THREADS': '1', 'PYTHONUNBUFFERED': '1', **environment}
    with (config.parent / 'output.log').open('w') as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)


@pytest.mark.parametrize(
    'options',
    [
        dict(launcher='none', gpus=1),
        dict(launcher='pytorch', gpus=4),
        dict(launcher='slurm', gpus=16, gpus_per_node=8, partition='a', cpus_per_task=5),
        dict(launcher='slurm', gpus=1, gpus_per_node=1, partition='a', srun_args='-J b --qos=c'),
    ],
)
def test_build_command_matches_mim_train(tmp_path, monkeypatch, options):
    monkeypatch.setenv('HOME', str(tmp_path))  # importing mim creates its cache directory
    pytest.importorskip('mim')
    mim_train = import_module('mim.commands.train')
    config = tmp_path / 'cell.py'
    config.touch()
    monkeypatch.setattr(mim_train, 'is_installed', lambda _: True)
    monkeypatch.setattr(mim_train, 'get_installed_path', lambda _: MMDET_TOOL_DIRECTORY.parents[1])
    monkeypatch.setattr(mim_train, 'subprocess', mock.Mock(check_output=lambda _: b''))
    mim_train.train('mmdet', str(config), port=23456, **options)
    (expected,), keywords = mim_train.subprocess.check_call.call_args
    # `torch.distributed.launch` is a deprecated wrapper of `torch.distributed.run`.
    expected = [item.replace('distributed.launch', 'distributed.run') for item in expected]
    launcher = Launcher(port=23456, **options)
    command, environment = launcher.build_command('train.py', [config], 'cell_train')
    assert command == expected and environment['MASTER_PORT'] == keywords['env']['MASTER_PORT']


def test_build_command_hides_gpus_for_zero_gpus():
    assert Launcher(gpus=0).build_command('train.py', [], '')[1]['CUDA_VISIBLE_DEVICES'] == '-1'


def test_run_process_reports_cause_of_current_attempt(tmp_path):
    log_path = tmp_path / 'train.log'
    expected_by_script = {'{}["a"]': "KeyError: 'a'", 'exit("no node")': 'exit status 1: no node'}
    for script, expected in expected_by_script.items():
        with pytest.raises(StageError) as exc_info:
            run_process([sys.executable, '-c', script], os.environ, log_path, lambda: None)
        assert str(exc_info.value) == expected
    assert 'KeyError' in log_path.read_text()


def test_describe_failure_skips_summary_of_torchrun():
    output = '[rank1]: torch.OutOfMemoryError: CUDA\ntorch.errors.ChildFailedError: \n====\n'
    assert describe_failure(1, output) == 'torch.OutOfMemoryError: CUDA'
    assert describe_failure(-9, output) == 'killed by signal 9'


def test_ablate_runs_cell_in_subprocesses(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, 'path', list(sys.path))
    monkeypatch.setenv('OMP_NUM_THREADS', '1')
    config = write_config_with_module(tmp_path_factory, tmp_path, 'ablate_empty_module', '', '')
    work_dir = tmp_path / "Jo's runs"
    (cell,) = run_ablate(config, work_dir, *ONE_CELL)['cells']
    assert (work_dir / 'ablation.html').read_text('utf-8').count('data:image/png') == 2
    assert '(ablation_AP75.png)' in (work_dir / 'ablation.md').read_text('utf-8')
    assert (work_dir / 'ablation_AP75.png').read_bytes().startswith(b'\x89PNG')
    assert cell['status'] == 'finished' and cell['metrics']['diou']['coco/bbox_mAP_50'] > 0
    assert 'Saving checkpoint at 8 iterations' in Path(cell['directory'], 'train.log').read_text()


@pytest.mark.slow
@pytest.mark.parametrize('options', ['--launcher pytorch', '--launcher slurm -p gpu -g 2'])
def test_ablate_runs_two_ranks(tmp_path_factory, tmp_path, options):
    source = "env_cfg = dict(dist_cfg=dict(backend='gloo'))"
    config = write_config_with_module(
        tmp_path_factory, tmp_path, 'cpu_distributed', CPU_DISTRIBUTED_MODULE, source
    )
    (tmp_path / 'srun').write_text(f'#!{sys.executable}{FAKE_SRUN}')
    (tmp_path / 'scontrol').write_text('#!/bin/sh\necho 127.0.0.1\n')
    for name in ('srun', 'scontrol'):
        (tmp_path / name).chmod(0o755)
    environment = dict(
        PATH=f'{tmp_path}{os.pathsep}{os.environ["PATH"]}', CUDA_VISIBLE_DEVICES='-1'
    )
    arguments = *ONE_CELL, '--gpus', '2', *options.split()
    process = start_ablate(config, tmp_path / 'work', *arguments, **environment)
    assert process.wait() == 0, (tmp_path / 'output.log').read_text()
    (cell,) = read_results(tmp_path / 'work')['cells']
    assert [point['iteration'] for point in cell['validation']] == [2, 4, 6, 8]
    for stage in ('train', 'test_greedy_nms', 'test_diou_nms'):
        assert 'GPU number: 2' in Path(cell['directory'], f'{stage}.log').read_text()


@pytest.mark.slow
@pytest.mark.parametrize('signal_name', ['SIGTERM', 'SIGKILL'])
def test_ablate_continues_after_signal(tmp_path_factory, tmp_path, signal_name):
    source = "custom_hooks = [dict(type='PausingHook')]"
    config = write_config_with_module(tmp_path_factory, tmp_path, 'pausing', PAUSING_MODULE, source)
    work_dir, marker, log_path = tmp_path / 'work', tmp_path / 'paused', tmp_path / 'output.log'
    try:
        process = start_ablate(config, work_dir, *ONE_CELL)
        wait_until(lambda: marker.exists() and marker.read_text())
        process.send_signal(getattr(signal, signal_name))
        exit_status = process.wait()
        process = start_ablate(config, work_dir, *ONE_CELL)
        if signal_name == 'SIGTERM':
            assert exit_status == 130
            with pytest.raises(ProcessLookupError):
                os.kill(int(marker.read_text()), 0)
        else:  # the training process is still alive
            wait_until(lambda: 'Waiting for another run' in log_path.read_text())
    finally:
        (tmp_path / 'continue').touch()
    assert process.wait() == 0
    iteration = 2 if signal_name == 'SIGTERM' else 8
    assert f'resuming from iter_{iteration}.pth' in log_path.read_text()
