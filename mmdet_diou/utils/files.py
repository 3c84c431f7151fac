"""Atomic file output."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file, so that a failure or an interrupt leaves either the old or the new content.

    Args:
        path: The file to create or replace. A symbolic link is followed, and an existing file keeps
            its permissions.
        content: The bytes, or text to encode as UTF-8.

    Raises:
        OSError: If the file cannot be written, for example on a full disk. It names ``path``.
    """
    target = path.resolve()
    temporary_path = target.with_name(f'.{target.name}.{os.getpid()}.tmp')
    try:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)
