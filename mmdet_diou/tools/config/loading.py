"""Locates and loads the config argument of a command."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import mmdet
from mmengine.config import Config, DictAction
from mmengine.registry import init_default_scope

from mmdet_diou.tools.errors import Reason, UsageError

MMDET_PREFIX = 'mmdet::'
MMDET_CONFIG_DIRECTORY = Path(mmdet.__file__).parent / '.mim' / 'configs'


def add_cfg_options(parser: argparse.ArgumentParser, example: str) -> None:
    """Add MMDetection's ``--cfg-options KEY=VALUE ...`` option to a parser.

    Args:
        parser: The parser of a subcommand.
        example: A ``KEY=VALUE`` pair to show in the help text.
    """
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=DictAction,
        default={},
        metavar='KEY=VALUE',
        help=f'override the config, for example {example}',
    )


def locate_config(name: str) -> Path:
    """Resolve the name of a config to its file.

    Args:
        name: A file path, or ``mmdet::`` followed by a path in MMDetection's config directory.

    Returns:
        The path of the file.

    Raises:
        UsageError: If the file does not exist. The message suggests a built-in config with the
            same file name, if there is one.
    """
    if name.startswith(MMDET_PREFIX):
        path = MMDET_CONFIG_DIRECTORY / name.removeprefix(MMDET_PREFIX)
    else:
        path = Path(name).expanduser()
    if not path.is_file():
        stem = Path(name.rpartition(':')[2]).stem
        matches = sorted(MMDET_CONFIG_DIRECTORY.rglob(f'{stem}.py'))
        hint = f'; did you mean {get_mmdet_config_name(matches[0])}?' if matches else ''
        raise UsageError(Reason.UNREADABLE_CONFIG, f'config {name} does not exist{hint}')
    return path


def get_mmdet_config_name(path: Path) -> str:
    """Return the ``mmdet::`` name of a file in MMDetection's config directory."""
    return MMDET_PREFIX + path.resolve().relative_to(MMDET_CONFIG_DIRECTORY.resolve()).as_posix()


def load_config(name: str, cfg_options: Mapping[str, Any] | None = None) -> Config:
    """Load a model's config, and activate its default registry scope.

    Args:
        name: A file path, or ``mmdet::`` followed by a path in MMDetection's config directory.
        cfg_options: Values to merge into the config, by dotted key.

    Returns:
        The config. A top-level ``data_preprocessor`` becomes the model's default, as in ``Runner``.

    Raises:
        UsageError: If the file does not exist, fails to load, or has no ``model.type``.
    """
    path = locate_config(name)
    try:
        cfg = Config.fromfile(path)
        cfg.merge_from_dict(dict(cfg_options or {}))
    except Exception as error:  # loading executes the config, which can raise any exception
        raise UsageError(
            Reason.UNREADABLE_CONFIG, f'cannot load config {name}: {type(error).__name__}: {error}'
        ) from error
    if not isinstance(cfg.get('model'), Mapping) or 'type' not in cfg.model:
        raise UsageError(Reason.NO_DETECTOR, f'config {name} does not set model.type')
    if cfg.get('data_preprocessor'):
        cfg.model.setdefault('data_preprocessor', cfg.data_preprocessor)
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    return cfg


@contextmanager
def record_config_files() -> Iterator[list[Path]]:
    """Record the files that MMEngine reads as configs within the block.

    Yields:
        A list that gains the path of each loaded config and of all its ancestors.
    """
    paths = []
    read_file = Config._file2dict

    def record_file(filename: str, *args: Any, **kwargs: Any) -> Any:
        paths.append(Path(os.path.abspath(os.path.expanduser(filename))))  # as MMEngine opens it
        return read_file(filename, *args, **kwargs)

    with mock.patch.object(Config, '_file2dict', staticmethod(record_file)):
        yield paths


def list_custom_imports(cfg: Config) -> list[str]:
    """Return the names of the modules in the ``custom_imports`` of a config."""
    imports = (cfg.get('custom_imports') or {}).get('imports') or []
    return [imports] if isinstance(imports, str) else list(imports)


def load_config_with_data_root(path: str | Path, data_root: Path) -> Config:
    """Load a config that reads the ``DATA_ROOT`` environment variable, then restore the variable.

    Args:
        path: The path of the config.
        data_root: The value of ``DATA_ROOT``.

    Returns:
        The config.
    """
    with mock.patch.dict(os.environ, DATA_ROOT=str(data_root)):
        return Config.fromfile(path)
