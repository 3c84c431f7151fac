"""Checks the outputs of a benchmark case, then times its workloads in interleaved rounds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch

OutputT = TypeVar('OutputT')
BaselineOutputT = TypeVar('BaselineOutputT')

# A function with its arguments bound
Workload = Callable[[], OutputT]

_MIN_ROUND_COUNT = 3
_MIN_SAMPLE_SECONDS = 0.02  # a fast workload is repeated for this long in each round
_MAX_SLOWDOWN_FACTOR = 5  # a baseline this much slower than the fastest is timed only once


@dataclass(frozen=True)
class BenchmarkOptions:
    """The command-line options that the suites and the harness read.

    Attributes:
        device: The device of the input tensors.
        seed: The random seed, which is set before each suite.
        min_seconds: The minimum duration of the timing rounds of one case.
        checkpoints: The trained RetinaNets of the ``trained`` suite.
    """

    device: torch.device
    seed: int
    min_seconds: float
    checkpoints: list[Path]


@dataclass
class BenchmarkCase(Generic[OutputT, BaselineOutputT]):
    """One row of the table.

    Attributes:
        name: The text of the Work column, which ``--match`` searches.
        workload: The call of this package.
        baselines: The calls to compare it with, by name.
        check_outputs: Called with the outputs of ``workload`` and of a baseline. It raises an
            ``AssertionError`` if they disagree.
    """

    name: str
    workload: Workload[OutputT]
    baselines: Mapping[str, Workload[BaselineOutputT]]
    check_outputs: Callable[[OutputT, BaselineOutputT], None]


@dataclass
class BenchmarkResult:
    """The median times of one case.

    Attributes:
        seconds: The time per call of this package.
        baseline_seconds: The time per call of the fastest baseline.
        baseline_name: The name of that baseline.
    """

    seconds: float
    baseline_seconds: float
    baseline_name: str


def measure_case(case: BenchmarkCase, options: BenchmarkOptions) -> BenchmarkResult:
    """Check the output of each baseline, then time the workload and the baselines alternately.

    Args:
        case: A case with at least one baseline.
        options: Provides the device to synchronize and the minimum duration.

    Returns:
        The median time per call of the workload and of the fastest baseline.

    Raises:
        AssertionError: If the output of a baseline fails ``case.check_outputs``.
    """
    output = case.workload()
    for name, baseline in case.baselines.items():
        try:
            case.check_outputs(output, baseline())
        except AssertionError as error:
            raise AssertionError(f'{case.name}: the output of {name} differs. {error}') from None

    samples = [_time_call(case.workload, options.device)]
    first_samples = {
        name: _time_call(baseline, options.device) for name, baseline in case.baselines.items()
    }
    max_seconds = _MAX_SLOWDOWN_FACTOR * min(first_samples.values())
    samples_by_baseline = {
        name: [seconds] for name, seconds in first_samples.items() if seconds < max_seconds
    }
    deadline = time.perf_counter() + options.min_seconds
    while len(samples) < _MIN_ROUND_COUNT or time.perf_counter() < deadline:
        samples.append(_time_call(case.workload, options.device))
        for name, baseline_samples in samples_by_baseline.items():
            baseline_samples.append(_time_call(case.baselines[name], options.device))
    medians = {name: statistics.median(values) for name, values in samples_by_baseline.items()}
    fastest_name = min(medians, key=medians.__getitem__)
    return BenchmarkResult(statistics.median(samples), medians[fastest_name], fastest_name)


def skip_output_check(output: object, baseline_output: object) -> None:
    """Accept any outputs, for a case whose baseline computes something else.

    Args:
        output: Unused.
        baseline_output: Unused.
    """


def _time_call(workload: Workload[object], device: torch.device) -> float:
    """Return the mean seconds per call over at least ``_MIN_SAMPLE_SECONDS``."""
    call_count = 0
    start = time.perf_counter()
    while not call_count or time.perf_counter() - start < _MIN_SAMPLE_SECONDS:
        workload()
        if device.type == 'cuda':
            torch.cuda.synchronize(device)
        call_count += 1
    return (time.perf_counter() - start) / call_count
