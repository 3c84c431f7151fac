"""Hashes the inputs of a cached result, and detects changes to the code that computed it."""

from __future__ import annotations

import hashlib
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config

DIGEST_LENGTH = 24
_DEFINITION_PATTERN = re.compile(r'^\s*(class|def) \w', re.MULTILINE)
_LIBRARY_DIRECTORIES = tuple(
    os.path.join(directory, '')
    for directory in (
        sysconfig.get_path('stdlib'),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)

SourceSnapshot = dict[str, list[str]]  # by module name, its file and the signature of that file


def compute_digest(*inputs: Any) -> str:
    """Hash config values, arrays and CPU tensors.

    Args:
        *inputs: Nested lists and dicts. An object of any other type is hashed by its ``repr``.

    Returns:
        ``DIGEST_LENGTH`` hexadecimal digits.
    """
    text = json.dumps(inputs, default=_encode_value)
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def get_file_signature(path: str | Path) -> tuple[str, int, int]:
    """Get the absolute path, the size and the modification time of a file.

    Raises:
        OSError: If the file does not exist.
    """
    stat = os.stat(path)
    return os.path.abspath(path), stat.st_size, stat.st_mtime_ns


def describe_config_code(cfg: Config) -> list:
    """List the code that a config adds to the process, as an input for ``compute_digest``.

    Args:
        cfg: A loaded config.

    Returns:
        The default scope, the file of each of the ``custom_imports``, and the text of the config
        if it defines a class or a function.
    """
    names = (cfg.get('custom_imports') or {}).get('imports') or []
    names = [names] if isinstance(names, str) else names
    return [
        cfg.get('default_scope'),
        [(name, _get_module_path(name)) for name in names],
        cfg.text if _DEFINITION_PATTERN.search(cfg.text) else None,
    ]


def snapshot_sources(excluded_names: Container[str] = ()) -> SourceSnapshot:
    """Record the file of every imported module, so that indirect imports are covered too.

    Args:
        excluded_names: The modules to leave out.

    Returns:
        The input of ``find_changed_source``, which can be stored as JSON.
    """
    return {
        name: [path, signature]
        for name in list(sys.modules)
        if name not in excluded_names
        and (path := _get_module_path(name))
        and (signature := _compute_source_signature(path))
    }


def find_changed_source(snapshot: Mapping[str, list[str]]) -> str | None:
    """Find a module that differs from a snapshot, which another process may have taken.

    Args:
        snapshot: The output of ``snapshot_sources``.

    Returns:
        The file of the first such module, or ``None``.
    """
    for name, (recorded_path, signature) in snapshot.items():
        path = _get_module_path(name) or recorded_path  # the module may be imported later
        if _compute_source_signature(path) != signature:
            return path
    return None


def _get_module_path(name: str) -> str | None:
    try:
        # `getattr` would make a lazy module import its content.
        path = object.__getattribute__(sys.modules[name], '__dict__')['__file__']
    except (AttributeError, KeyError):
        return None
    if not isinstance(path, str):
        return None
    return path if os.path.isabs(path) else os.path.abspath(path)


def _compute_source_signature(path: str) -> str | None:
    try:
        # Installed libraries have thousands of modules, which would take too long to read.
        if path.startswith(_LIBRARY_DIRECTORIES):
            stat = os.stat(path)
            return f'{stat.st_size}:{stat.st_mtime_ns}'
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:DIGEST_LENGTH]
    except OSError:
        return None


def _encode_value(value: Any) -> Any:
    content: Any
    if isinstance(value, torch.Tensor):
        content = value.detach().contiguous().flatten().view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        content = value.tobytes()
    elif isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    else:
        return repr(value)
    return str(value.dtype), list(value.shape), hashlib.sha256(content).hexdigest()
