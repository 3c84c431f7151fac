"""Locks a work directory, and deletes the files of earlier runs that are no longer valid.

A directory may also contain the user's files, so only known names are deleted.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from mmdet_diou.tools.errors import Reason, UsageError
from mmdet_diou.tools.locking import acquire_directory_lock

from .fingerprint import DIGEST_LENGTH

REPORT_FILE_NAME = 'report.html'
RESULTS_FILE_NAME = 'results.json'
IMAGE_FILE_NAME = 'comparison.png'
RECOMMENDED_FILE_NAME = 'recommended.py'
RECOMMENDED_FILE_HEADER = (
    '# The next `mmdet-diou compare` in this directory replaces or deletes this file.\n'
)
CACHE_DIRECTORY_NAME = 'cache'
# The content of a cache entry, which is a subdirectory of the cache that is named by a digest
INDEX_FILE_NAME = 'index.json'
ROWS_FILE_NAME = 'rows.float32'
EVALUATOR_FILE_NAME = 'evaluator.json'
_SCRATCH_DIRECTORY_NAME = 'evaluator.tmp'

# The index comes first: an entry is complete only while it has one.
_ENTRY_FILE_NAMES = (INDEX_FILE_NAME, ROWS_FILE_NAME, EVALUATOR_FILE_NAME)
_ENTRY_NAME_PATTERN = re.compile(f'[0-9a-f]{{{DIGEST_LENGTH}}}')
# Version 1 of the cache format wrote its rows to a `tempfile` directory.
_LEGACY_NAME_PATTERN = re.compile(r'tmp[a-z0-9_]{8}')


def check_no_foreign_files(work_dir: Path) -> None:
    """Reject a work directory in which an output would replace a file of the user's.

    Args:
        work_dir: The output directory, which need not exist.

    Raises:
        UsageError: If it has a ``results.json`` or ``recommended.py`` that no run has written.
    """
    markers = {RESULTS_FILE_NAME: '"defaults"', RECOMMENDED_FILE_NAME: RECOMMENDED_FILE_HEADER}
    for file_name, marker in markers.items():
        path = work_dir / file_name
        if path.is_file() and marker.strip().encode() not in path.read_bytes():
            raise UsageError(
                Reason.INVALID_OUTPUT,
                f'{path} was not written by compare, which would replace it; move it, or choose '
                'another --work-dir',
            )


@contextmanager
def lock_work_directory(work_dir: Path, console: Console) -> Iterator[None]:
    """Wait until no other run uses a work directory, and delete what a killed run left in it.

    Args:
        work_dir: The output directory. It and its cache directory are created if necessary.
        console: Where to report that the run is waiting.

    Yields:
        Once, with the lock held. The operating system releases it if the process is killed.
    """
    cache_root = work_dir / CACHE_DIRECTORY_NAME
    cache_root.mkdir(parents=True, exist_ok=True)
    lock = acquire_directory_lock(cache_root, console)
    try:
        for file_name in (
            REPORT_FILE_NAME,
            RESULTS_FILE_NAME,
            IMAGE_FILE_NAME,
            RECOMMENDED_FILE_NAME,
        ):
            _delete_partial_writes(work_dir / file_name)
        for entry in _list_entries(cache_root):
            if _ENTRY_NAME_PATTERN.fullmatch(entry.name) and (entry / INDEX_FILE_NAME).exists():
                _delete_temporary_files(entry)
            else:
                delete_entry(entry)
        yield
    finally:
        lock.release()


@contextmanager
def create_scratch_directory(entry: Path) -> Iterator[Path]:
    """Create a temporary directory that the next run deletes if this one is killed.

    Args:
        entry: A cache entry in a locked work directory.

    Yields:
        The empty directory.
    """
    directory = entry / _SCRATCH_DIRECTORY_NAME
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def delete_entry(entry: Path) -> None:
    """Delete the files of a cache entry, and its directory unless that has other files."""
    for file_name in _ENTRY_FILE_NAMES:
        (entry / file_name).unlink(missing_ok=True)
    _delete_temporary_files(entry)
    with suppress(OSError):
        entry.rmdir()


def delete_other_entries(current_entry: Path) -> None:
    """Delete every entry of a locked cache except ``current_entry``."""
    for entry in _list_entries(current_entry.parent):
        if entry != current_entry:
            delete_entry(entry)


def _list_entries(cache_root: Path) -> list[Path]:
    return [
        path
        for path in cache_root.iterdir()
        if path.is_dir()
        and not path.is_symlink()
        and (
            _ENTRY_NAME_PATTERN.fullmatch(path.name)
            or (_LEGACY_NAME_PATTERN.fullmatch(path.name) and (path / ROWS_FILE_NAME).exists())
        )
    ]


def _delete_temporary_files(entry: Path) -> None:
    shutil.rmtree(entry / _SCRATCH_DIRECTORY_NAME, ignore_errors=True)
    for file_name in _ENTRY_FILE_NAMES:
        _delete_partial_writes(entry / file_name)


def _delete_partial_writes(path: Path) -> None:
    """Delete the temporary files of killed ``write_atomically(path, ...)`` calls."""
    for candidate in path.parent.glob(f'.{path.name}.*.tmp'):
        process_id = candidate.suffixes[-2][1:]
        if process_id.isdecimal() and candidate.name == f'.{path.name}.{process_id}.tmp':
            candidate.unlink(missing_ok=True)
