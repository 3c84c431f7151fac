"""Runs a function in forked worker processes, which inherit its closure without pickling."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import torch
from rich.progress import Progress

from mmdet_diou.tools.errors import Reason, UsageError

_Output = TypeVar('_Output')
# It takes the index of a task, and a function to call after each of the task's steps.
TaskFunction = Callable[[int, Callable[[], None]], _Output]

_PROGRESS_INTERVAL_SECONDS = 0.1
# How far the workers may be ahead of the consumer. It bounds the memory of their outputs.
_MIN_PENDING_TASKS = 32
_PENDING_TASKS_PER_WORKER = 2
_worker_state: dict[str, Any] = {}


def count_available_cores() -> int:
    """Count the cores that workers may use. It is 1 on systems other than Linux.

    Windows has no ``fork``, and on macOS it is unsafe once system libraries have started threads.
    """
    return len(os.sched_getaffinity(0)) if sys.platform == 'linux' else 1


def run_tasks(
    function: TaskFunction[_Output],
    num_tasks: int,
    num_steps: int,
    num_workers: int,
    progress: Progress,
) -> Generator[_Output, None, None]:
    """Run tasks in parallel, and show their progress.

    Args:
        function: Runs one task. Its output must be picklable.
        num_tasks: The number of tasks.
        num_steps: How often all tasks together call the second argument of ``function``.
        num_workers: The maximum number of processes. With 1, the tasks run in this process.
        progress: The progress display.

    Yields:
        The output of each task, by ascending index.

    Raises:
        UsageError: If a worker is killed. An exception of ``function`` propagates unchanged.
    """
    bar = progress.add_task('Comparing NMS settings', total=num_steps)
    num_workers = min(num_workers, num_tasks, count_available_cores())
    if num_workers == 1:
        for index in range(num_tasks):
            yield function(index, lambda: progress.advance(bar))
        return

    context = multiprocessing.get_context('fork')
    step_counts = context.RawArray('q', num_tasks)
    executor = ProcessPoolExecutor(num_workers, context, _start_worker, (function, step_counts))
    max_pending = max(_MIN_PENDING_TASKS, _PENDING_TASKS_PER_WORKER * num_workers)
    pending: deque[Future] = deque()
    try:
        # The first `submit` forks, and a worker must not inherit a lock of the display's thread.
        was_started = progress.live.is_started
        progress.stop()
        pending.append(executor.submit(_run_task, 0))
        if was_started:
            progress.start()
        for index in range(num_tasks):
            stop = min(index + max_pending, num_tasks)
            pending += [executor.submit(_run_task, i) for i in range(index + len(pending), stop)]
            is_done = False
            while not is_done:
                is_done = bool(wait([pending[0]], _PROGRESS_INTERVAL_SECONDS).done)
                progress.update(bar, completed=sum(step_counts))
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'one of {num_workers} worker processes was killed, possibly for lack of memory; '
            'use fewer with --workers',
        ) from error
    finally:
        executor.shutdown(cancel_futures=True)


def _start_worker(function: TaskFunction, step_counts: Any) -> None:
    _worker_state.update(function=function, step_counts=step_counts)
    gc.freeze()  # a collection would write to, and so copy, the pages of inherited objects
    torch.set_num_threads(1)  # OpenMP's thread pool does not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # exit without a traceback
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End an orphaned worker, which would otherwise hold the lock of the work directory."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_task(index: int) -> Any:
    def count_step() -> None:
        _worker_state['step_counts'][index] += 1

    return _worker_state['function'](index, count_step)
