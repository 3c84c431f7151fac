"""Hashes the files outside a config on which its results depend."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_DATA_ROOT_KEYS = ('ann_file', 'proposal_file')  # paths relative to `data_root`
_FILE_KEYS = (*_DATA_ROOT_KEYS, 'checkpoint', 'load_from', 'pretrained', 'split_file')
_CHUNK_SIZE = 2**20


def hash_input_files(values: Mapping[str, Any]) -> list[str]:
    """Hash the local annotation and split files, initial weights and custom modules of a config.

    Modification times are ignored, so that copying a dataset does not repeat any training. So is
    the code of installed packages and of this one, so that an upgrade does not either.

    Args:
        values: A config whose ``custom_imports`` have been imported.

    Returns:
        The sorted hashes of the contents.
    """
    paths = {*_iterate_named_files(values), *_iterate_custom_sources(values)}
    return sorted(map(_hash_file, paths))


def _iterate_named_files(value: Any) -> Iterator[Path]:
    if isinstance(value, Mapping):
        for key in _FILE_KEYS:
            if isinstance(value.get(key), str):
                root = value.get('data_root') if key in _DATA_ROOT_KEYS else None
                path = os.path.join(root or '', os.path.expanduser(value[key]))
                if os.path.isfile(path):
                    yield Path(path).resolve()
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _iterate_named_files(item)


def _iterate_custom_sources(values: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the loaded modules of each top-level package that ``custom_imports`` names."""
    packages = {name.partition('.')[0] for name in values['custom_imports']['imports']}
    packages -= {'mmdet', 'mmdet_diou', 'mmengine'}
    for name, module in list(sys.modules.items()):
        if name.partition('.')[0] in packages and getattr(module, '__file__', None):
            path = Path(str(module.__file__))
            if path.is_file() and not {'site-packages', 'dist-packages'} & set(path.parts):
                yield path


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open('rb') as file:
        while chunk := file.read(_CHUNK_SIZE):
            digest.update(chunk)
    return digest.hexdigest()
