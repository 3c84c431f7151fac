"""Loads a generated config before it is written, and checks its values."""

from __future__ import annotations

import tempfile
from pathlib import Path

from mmengine.config import Config

from mmdet_diou.tools.errors import Reason, UsageError

from .overrides import Overrides


def verify_source(source: str, overrides: Overrides, directory: Path | None) -> Config:
    """Check that the source of a config loads, and has the values that it was rendered from.

    Args:
        source: The Python source of the config.
        overrides: The values that it must have.
        directory: The directory to which its ``_base_`` is relative, if any. It is created.

    Returns:
        The loaded config.

    Raises:
        UsageError: If the directory is not writable, the config fails to load, or a value differs.
    """
    try:
        if directory is not None:
            directory.mkdir(parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp('.py', '.adapt-', directory)
    except OSError as error:
        raise UsageError(Reason.INVALID_OUTPUT, f'cannot write the new config: {error}') from error
    try:
        with open(descriptor, 'w', encoding='utf-8') as file:
            file.write(source)
        cfg = _load_generated_config(path)
    finally:
        Path(path).unlink()
    if key := overrides.find_mismatched_key(cfg):
        raise UsageError(
            Reason.INVALID_OUTPUT,
            f'the new config would load with an unintended value of {key}; write it by hand',
        )
    return cfg


def _load_generated_config(path: str) -> Config:
    try:
        return Config.fromfile(path)
    except Exception as error:  # loading executes the config, which can raise any exception
        raise UsageError(
            Reason.INVALID_OUTPUT,
            f'the new config would not load: {type(error).__name__}: {error}; write it by hand',
        ) from error
