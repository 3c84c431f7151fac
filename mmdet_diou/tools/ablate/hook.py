"""The hook through which a training or test process reports to ``ablate``."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from filelock import FileLock
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.hooks.hook import DATA_BATCH
from mmengine.runner import EpochBasedTrainLoop, Runner

from mmdet_diou.tools.locking import LOCK_FILE_NAME
from mmdet_diou.utils.files import write_atomically

PROGRESS_FILE_NAME = 'progress.json'
VALIDATION_FILE_NAME = 'validation.json'
METRICS_FILE_NAME = 'metrics.json'
_PROGRESS_INTERVAL_SECONDS = 1.0


def read_record(path: Path) -> Any:
    """Read a JSON file of a cell, or return ``None`` if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


class RecordingHook(Hook):
    """Write the progress, the validation history and the test metrics to the work directory.

    The files do not depend on the config's logger or visualization backends. Only rank 0 writes.
    """

    priority = 'LOWEST'

    def __init__(self) -> None:
        self._validation_points: list[dict[str, Any]] = []
        self._last_progress_time = -math.inf

    @master_only
    def before_run(self, runner: Runner) -> None:
        """Lock the work directory, so that ``ablate`` waits for a process that outlived its run."""
        self._lock = FileLock(Path(runner.work_dir, LOCK_FILE_NAME))
        with suppress(NotImplementedError):  # the file system has no `flock`
            self._lock.acquire()

    @master_only
    def before_train(self, runner: Runner) -> None:
        """Keep the validation history up to the iteration from which training starts."""
        points = read_record(Path(runner.work_dir, VALIDATION_FILE_NAME)) or []
        self._validation_points = [point for point in points if point['iteration'] <= runner.iter]
        _write_record(runner, VALIDATION_FILE_NAME, self._validation_points)

    @master_only
    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: DATA_BATCH = None, outputs: Any = None
    ) -> None:
        """Record the number of completed iterations."""
        self._write_progress(runner, runner.iter + 1, runner.max_iters)

    @master_only
    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: DATA_BATCH = None, outputs: Any = None
    ) -> None:
        """Record the number of tested batches."""
        self._write_progress(runner, batch_idx + 1, len(runner.test_dataloader))

    @master_only
    def after_val_epoch(self, runner: Runner, metrics: Mapping[str, Any] | None = None) -> None:
        """Append ``metrics`` to the validation history."""
        epoch = runner.epoch if isinstance(runner.train_loop, EpochBasedTrainLoop) else None
        point = dict(iteration=runner.iter, epoch=epoch, metrics=_select_numbers(metrics))
        self._validation_points.append(point)
        _write_record(runner, VALIDATION_FILE_NAME, self._validation_points)

    @master_only
    def after_test_epoch(self, runner: Runner, metrics: Mapping[str, Any] | None = None) -> None:
        """Record ``metrics``."""
        _write_record(runner, METRICS_FILE_NAME, _select_numbers(metrics))

    def _write_progress(self, runner: Runner, completed: int, total: int) -> None:
        now = time.monotonic()
        if completed == total or now - self._last_progress_time >= _PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = now
            _write_record(runner, PROGRESS_FILE_NAME, dict(completed=completed, total=total))


def _write_record(runner: Runner, file_name: str, content: Any) -> None:
    write_atomically(Path(runner.work_dir, file_name), json.dumps(content))


def _select_numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Keep the evaluator's finite metrics. The test loop's own keys are timings."""
    return {
        key: float(value)
        for key, value in (metrics or {}).items()
        if isinstance(value, Real) and math.isfinite(value) and key not in ('time', 'data_time')
    }
