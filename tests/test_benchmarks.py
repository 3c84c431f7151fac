"""The benchmark harness. Speed is not tested."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks import harness
from benchmarks.harness import (
    BenchmarkCase,
    BenchmarkOptions,
    BenchmarkResult,
    measure_case,
    skip_output_check,
)
from benchmarks.inputs import make_clustered_boxes
from benchmarks.nms import build_nms_case

OPTIONS = BenchmarkOptions(torch.device('cpu'), seed=0, min_seconds=0, checkpoints=[])


def test_measure_case_accepts_only_baselines_with_matching_output():
    case = build_nms_case('200 boxes', make_clustered_boxes(200, 3), 10)
    assert measure_case(case, OPTIONS).baseline_name in case.baselines
    case.baselines['keep_all'] = lambda: torch.arange(200)
    with pytest.raises(AssertionError, match='the output of keep_all differs'):
        measure_case(case, OPTIONS)


def test_measure_case_reports_median_of_fastest_baseline(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(harness, 'time', SimpleNamespace(perf_counter=lambda: clock.seconds))

    def make_workload(*durations):
        remaining_durations = iter(durations)

        def advance_clock():
            clock.seconds += next(remaining_durations)

        return advance_clock

    # The first call of each workload is the output check, which is not timed.
    baselines = dict(
        fastest_in_first_round=make_workload(100, 2, 8, 8),
        fastest=make_workload(100, 7, 3, 4),
        timed_once=make_workload(100, 10),
    )
    case = BenchmarkCase('case', make_workload(100, 9, 1, 2), baselines, skip_output_check)
    assert measure_case(case, OPTIONS) == BenchmarkResult(2, 4, 'fastest')
