"""File locks that keep two runs out of one output directory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout
from rich.console import Console

LOCK_FILE_NAME = '.mmdet-diou.lock'


def acquire_directory_lock(directory: Path, console: Console) -> BaseFileLock:
    """Wait until no other process holds the lock of a directory, and take it.

    Args:
        directory: An existing directory.
        console: Where to report that the run is waiting.

    Returns:
        The lock, for the caller to release. The operating system releases it if the process dies.
    """
    try:
        return _acquire_lock(FileLock(directory / LOCK_FILE_NAME), console)
    except NotImplementedError:  # the file system has no `flock`
        return _acquire_lock(SoftFileLock(directory / f'{LOCK_FILE_NAME}.soft'), console)


@contextmanager
def lock_directory(directory: Path, console: Console) -> Iterator[None]:
    """Hold the lock of ``acquire_directory_lock`` within the block."""
    lock = acquire_directory_lock(directory, console)
    try:
        yield
    finally:
        lock.release()


def _acquire_lock(lock: BaseFileLock, console: Console) -> BaseFileLock:
    try:
        lock.acquire(timeout=0)
    except Timeout:
        console.print(f'Waiting for another run to release {lock.lock_file}', soft_wrap=True)
        lock.acquire()
    return lock
