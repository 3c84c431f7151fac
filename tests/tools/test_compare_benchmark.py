"""`benchmarks.compare`. Speed is not tested."""

import sys

import pytest

from benchmarks.compare import measure_command, write_inputs
from mmdet_diou.tools import cli
from tests.tools.compare_runs import read_results

FORKING_SOURCE = """
import os, time
shared = b'x' * 200_000_000
is_parent = os.fork()
private = b'y' * 100_000_000
time.sleep(2)
if is_parent:
    os.wait()
"""


def test_compare_agrees_with_coco_metric_on_generated_scenes(tmp_path, disable_report):
    paths = write_inputs(tmp_path, image_count=12, candidate_count=300)
    cli.main(['compare', *map(str, paths), '--work-dir', str(tmp_path), '--device', 'cpu'])
    check = read_results(tmp_path)['evaluator_check']
    assert check['status'] == 'verified' and 0.2 < check['mim_test']['AP50'] < 1
    (rows_path,) = tmp_path.glob('cache/*/rows.float32')
    assert rows_path.stat().st_size == 12 * 300 * 24


@pytest.mark.skipif(sys.platform != 'linux', reason='reads /proc')
def test_measure_command_counts_shared_memory_once():
    usage = measure_command([sys.executable, '-c', FORKING_SOURCE])
    assert usage.peak_bytes == pytest.approx(200e6 + 2 * 100e6, abs=50e6)
