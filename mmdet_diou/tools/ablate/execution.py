"""Runs the stages that a cell has not finished, and shows their progress."""

from __future__ import annotations

import json
from pathlib import Path

from rich.progress import Progress

from mmdet_diou.tools.locking import acquire_directory_lock
from mmdet_diou.utils.files import write_atomically

from .cells import TRAIN_STAGE, Cell, get_test_stage
from .hook import PROGRESS_FILE_NAME, read_record
from .launcher import Launcher
from .process import StageError, run_process

_NUM_PROGRESS_LINES = 5


def run_cell(cell: Cell, launcher: Launcher, progress: Progress) -> None:
    """Train or resume a cell, and run its missing tests.

    A failure is printed and saved in ``cell.failure_path``, and is not raised.

    Args:
        cell: An unfinished cell.
        launcher: The launcher of its processes.
        progress: The display to which each stage adds a bar while it runs.
    """
    cell.write_configs()
    cell.failure_path.unlink(missing_ok=True)
    # If an earlier run was killed, a process that it started may still be working on this cell.
    for stage in (TRAIN_STAGE, *map(get_test_stage, cell.variant.test_values)):
        acquire_directory_lock(cell.directory / stage, progress.console).release()
    stage = TRAIN_STAGE
    try:
        checkpoint = cell.find_final_checkpoint() or _train_cell(cell, launcher, progress)
        for nms_name in cell.variant.test_values:
            stage = get_test_stage(nms_name)
            if nms_name not in cell.read_metrics():
                _run_stage(cell, stage, [checkpoint], launcher, progress)
            if nms_name not in cell.read_metrics():
                raise StageError(
                    'the evaluator returned no metrics, as CocoMetric does if there are no '
                    'detections; training may have diverged or been too short'
                )
    except StageError as error:
        write_atomically(cell.failure_path, json.dumps([stage, str(error)]))
        message = f'{cell.label}: {stage} failed: {error}\n  Log: {cell.get_log_path(stage)}'
        progress.console.print(message, soft_wrap=True)


def _train_cell(cell: Cell, launcher: Launcher, progress: Progress) -> Path:
    """Train from the latest checkpoint, if any, and return the final one."""
    cell.completion_path.unlink(missing_ok=True)
    for nms_name in cell.variant.test_values:  # all tests must be of the same weights
        cell.get_metrics_path(nms_name).unlink(missing_ok=True)
    # Without a path, `--resume` would discard the config's `load_from`.
    arguments: list[str | Path] = []
    if checkpoint := cell.find_latest_checkpoint():
        progress.console.print(f'{cell.label}: resuming from {checkpoint.name}', soft_wrap=True)
        arguments = ['--resume', checkpoint]
    _run_stage(cell, TRAIN_STAGE, arguments, launcher, progress)
    checkpoint = cell.find_latest_checkpoint()
    if checkpoint is None:
        raise StageError('training saved no checkpoint')
    write_atomically(cell.completion_path, json.dumps(checkpoint.name))
    return checkpoint


def _run_stage(
    cell: Cell, stage: str, arguments: list[str | Path], launcher: Launcher, progress: Progress
) -> None:
    stage_directory = cell.directory / stage
    progress_path = stage_directory / PROGRESS_FILE_NAME
    progress_path.unlink(missing_ok=True)
    command, environment = launcher.build_command(
        'train.py' if stage == TRAIN_STAGE else 'test.py',
        [cell.get_config_path(stage), *arguments, '--work-dir', stage_directory],
        job_name=f'{cell.variant.name}_seed{cell.seed}_{stage}',
    )
    description = f'{cell.label}: {stage}'
    task_id = progress.add_task(description, total=None)
    # Rich draws no live bar in a file or a pipe, so print a few lines there.
    prints_lines = not progress.console.is_terminal
    num_printed_lines = 0

    def update_progress() -> None:
        nonlocal num_printed_lines
        if record := read_record(progress_path):
            completed, total = record['completed'], record['total']
            progress.update(task_id, completed=completed, total=total)
            num_due_lines = _NUM_PROGRESS_LINES * completed // total
            if prints_lines and stage == TRAIN_STAGE and num_due_lines > num_printed_lines:
                num_printed_lines = num_due_lines
                progress.console.print(f'{description} {completed}/{total}', soft_wrap=True)

    if prints_lines:
        progress.console.print(description, soft_wrap=True)
    try:
        run_process(command, environment, cell.get_log_path(stage), update_progress)
    finally:
        progress.remove_task(task_id)
