"""`compare --launcher pytorch`, with two ranks on the CPU."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.tools.compare_runs import capture_error, read_results, run_compare

# Runs a command for each port, so that several cases share the imports of one process.
RANK_SOURCE = """
import contextlib, io, json, os, signal, sys
from mmdet_diou.tools import cli
from mmdet_diou.tools.compare import command, distributed_inference, inference, report

distributed_inference._BATCHES_PER_ROUND = 2
report.write_report = lambda _, results, work_dir: (work_dir / 'results.json').write_text(
    json.dumps(results)
)
build_methods = command.build_standard_methods
command.build_standard_methods = lambda *args: build_methods(*args)[:1]
predict_batch = inference.CandidatePredictor.predict_batch

def predict_and_count(predictor, batch):
    outcome['images'] += len(batch['inputs'])
    if case.get('fault') == 'kill':
        signal.raise_signal(signal.SIGKILL)
    if case.get('fault') == 'raise' and outcome['images'] > 4:
        raise ValueError('injected')
    return predict_batch(predictor, batch)

inference.CandidatePredictor.predict_batch = predict_and_count
for case in json.loads(sys.argv[1]):
    os.environ['MASTER_PORT'] = str(case['port'])
    outcome = dict(status=0, images=0)
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            cli.main(case['args'])
        except SystemExit as error:
            outcome['status'] = error.code
    print('OUTCOME', json.dumps(dict(outcome, stderr=stderr.getvalue())), flush=True)
"""


def list_free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(('127.0.0.1', 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def run_ranks(cases, directory):
    """Run each pair of cases on two ranks. Return their exit statuses and lists of outcomes."""
    ports = list_free_ports(len(cases))
    env = dict(os.environ, MASTER_ADDR='127.0.0.1', GLOO_SOCKET_IFNAME='lo', WORLD_SIZE='2')
    env['PYTHONPATH'] = os.pathsep.join(sys.path)
    env['OMP_NUM_THREADS'] = str(torch.get_num_threads())  # it may affect the rounding
    log_paths = [directory / f'{rank}.log' for rank in range(2)]
    with ExitStack() as stack:
        processes = []
        for rank, log_path in enumerate(log_paths):
            rank_cases = [dict(pair[rank], port=port) for pair, port in zip(cases, ports)]
            process = subprocess.Popen(
                [sys.executable, '-c', RANK_SOURCE, json.dumps(rank_cases)],
                env=dict(env, RANK=str(rank), LOCAL_RANK=str(rank)),
                stdout=stack.enter_context(log_path.open('w')),
            )
            stack.callback(process.kill)
            processes.append(process)
        statuses = [process.wait(timeout=600) for process in processes]
    return statuses, [
        [json.loads(text.splitlines()[0]) for text in path.read_text().split('OUTCOME')[1:]]
        for path in log_paths
    ]


def read_cache(work_dir):
    (entry,) = work_dir.glob('cache/[!.]*')
    index = json.loads((entry / 'index.json').read_text())
    return entry.name, index['row_ranges'], (entry / 'rows.float32').read_bytes()


@pytest.mark.skipif(
    sys.platform != 'linux' or torch.cuda.is_available(),
    reason='uses the interface "lo", and compares with a single process on the default device',
)
def test_ranks_write_cache_of_single_process_and_report_failures(
    demo_cfg, demo_checkpoint, compare_config, tmp_path
):
    demo_cfg.test_dataloader.update(batch_size=2, sampler=dict(shuffle=True))
    demo_cfg.test_dataloader.dataset.indices = 13
    demo_cfg.test_evaluator.ann_file = None  # the evaluator needs the samples of both ranks
    expected = compare_config(demo_cfg)

    def make_case(name, *options, checkpoint=demo_checkpoint, fault=None):
        args = 'compare', expected['config'], checkpoint, '--work-dir', tmp_path / name
        args += '--launcher', 'pytorch', '--device', 'cpu', *options
        return dict(args=list(map(str, args)), fault=fault)

    one_batch = '--cfg-options', 'test_dataloader.batch_size=13'
    cases = [
        (make_case('ranks'), make_case('unused')),
        (make_case('ranks'), make_case('unused')),
        (make_case('one_batch', *one_batch), make_case('unused', *one_batch)),
        (make_case('failed'), make_case('unused', fault='raise')),
        (make_case('failed', fault='raise'), make_case('unused')),
        (make_case('failed'), make_case('unused', checkpoint=tmp_path / 'missing.pth')),
        (make_case('failed'), make_case('unused', fault='kill')),
    ]
    statuses, (outcomes, rank1_outcomes) = run_ranks(cases, tmp_path)
    assert statuses == [0, -signal.SIGKILL]
    assert [outcome['status'] for outcome in outcomes] == [0, 0, 0, 2, 2, 2, 2]
    assert [outcome['status'] for outcome in rank1_outcomes] == [0, 0, 0, 2, 2, 2]
    assert [outcome['images'] for outcome in outcomes[:3]] == [7, 0, 13]
    assert [outcome['images'] for outcome in rank1_outcomes[:3]] == [6, 0, 0]

    assert read_cache(tmp_path / 'ranks') == read_cache(tmp_path / 'compare')
    check = read_results(tmp_path / 'ranks')['evaluator_check']
    assert check == expected['evaluator_check'] and check['mim_test']['AP50'] > 0.2
    assert not (tmp_path / 'unused').exists()

    assert 'rank 1 failed with ValueError: injected' in outcomes[3]['stderr']
    assert 'rank 0 failed with ValueError: injected' in rank1_outcomes[4]['stderr']
    assert 'rank 1 failed with UsageError: cannot read checkpoint' in outcomes[5]['stderr']
    assert 'cannot reach the other ranks' in outcomes[6]['stderr']
    assert not list(tmp_path.glob('failed/cache/[!.]*'))


@pytest.mark.parametrize(('launcher', 'expected'), [('pytorch', 'torchrun'), ('slurm', 'a GPU')])
def test_compare_rejects_unusable_launcher(
    demo_directory, tmp_path, monkeypatch, capsys, launcher, expected
):
    monkeypatch.delenv('RANK', raising=False)
    options = '--launcher', launcher, '--device', 'cpu'
    assert expected in capture_error(capsys, run_compare, demo_directory, tmp_path, *options)
