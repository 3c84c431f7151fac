"""Renders a complete config that differs from the user's only in its NMS."""

from __future__ import annotations

import copy
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmdet_diou.tools.config.base_reference import get_base_reference
from mmdet_diou.tools.config.inspection import KeyPath, find_detector, find_nms_test_cfg
from mmdet_diou.tools.config.literals import render_literal
from mmdet_diou.tools.config.loading import list_custom_imports
from mmdet_diou.tools.config.overrides import Overrides
from mmdet_diou.tools.config.verification import verify_source
from mmdet_diou.tools.errors import Reason, UsageError

from .schema import Setting
from .work_directory import RECOMMENDED_FILE_HEADER

_CODE_PATTERN = re.compile(r'^\s*(class|def|import|from) \w', re.MULTILINE)
# In a `repr`, it differs between two loads of one config.
_ADDRESS_PATTERN = re.compile(' at 0x[0-9a-fA-F]+')


def render_config_lines(cfg: Config, setting: Setting) -> str:
    """Render the lines with which a config that extends ``cfg`` uses the NMS ``setting``."""
    overrides = Overrides(cfg)
    key_path = (*find_nms_test_cfg(find_detector(cfg)).key_path, 'nms')
    overrides.set_value(key_path, dict(_delete_=True, **setting))
    return overrides.render_import_line() + overrides.render_source()


def render_recommended_config(cfg: Config, setting: Setting, path: Path) -> str:
    """Render every value of a config, so that ``--cfg-options`` and the environment are included.

    If the config has imports or definitions, which may register classes, the result also names its
    file as ``_base_``.

    Args:
        cfg: The config of the detector.
        setting: The new ``nms`` dict.
        path: The absolute path of the new config. Without its suffix, it is the new ``work_dir``.

    Returns:
        Python source that loads from any working directory.

    Raises:
        UsageError: If a value has no Python source and cannot be inherited either.
    """
    new_cfg = Config(copy.deepcopy(cfg.to_dict()))
    find_nms_test_cfg(find_detector(new_cfg)).cfg['nms'] = dict(setting)
    imports = list(dict.fromkeys([*list_custom_imports(cfg), 'mmdet_diou']))
    new_cfg.custom_imports = dict(cfg.get('custom_imports') or {}, imports=imports)
    # `mim test` writes a copy of its config to `work_dir`, which must not replace the original.
    new_cfg.work_dir = str(path.with_suffix(''))

    source = RECOMMENDED_FILE_HEADER
    base_cfg = Config()
    if cfg.filename and _CODE_PATTERN.search(cfg.text) and not cfg._is_lazy_import(cfg.filename):
        base_cfg = Config.fromfile(cfg.filename)
        source += f'_base_ = {render_literal(get_base_reference(Path(cfg.filename), None))}\n'
    overrides = Overrides(base_cfg)
    base_values = base_cfg.to_dict()
    for key, value in new_cfg.to_dict().items():
        _set_or_inherit_value(overrides, (key,), value, base_values.get(key))
    source += overrides.render_source()
    verify_source(source, overrides, None)
    return source


def format_test_command(config_path: Path, checkpoint: str) -> str:
    """Format the ``mim test`` command for a config, with an absolute path to a local checkpoint."""
    if os.path.isfile(local_path := os.path.expanduser(checkpoint)):
        checkpoint = os.path.abspath(local_path)
    return shlex.join(['mim', 'test', 'mmdet', str(config_path), '--checkpoint', checkpoint])


def _set_or_inherit_value(
    overrides: Overrides, key_path: KeyPath, value: Any, base_value: Any
) -> None:
    """Override ``value``, apart from the unchanged parts that have no source, such as classes."""
    is_merged = isinstance(value, Mapping) and isinstance(base_value, Mapping)
    if _is_literal(value):
        overrides.set_value(key_path, dict(value, _delete_=True) if is_merged else value)
    elif is_merged:
        for key, item in value.items():
            _set_or_inherit_value(overrides, (*key_path, key), item, base_value.get(key))
    elif _ADDRESS_PATTERN.sub('', repr(value)) != _ADDRESS_PATTERN.sub('', repr(base_value)):
        raise UsageError(
            Reason.INVALID_OUTPUT,
            f'cannot write {".".join(map(str, key_path))}={value!r} to the recommended config; '
            'set that value in the config file, or use only literals in it',
        )


def _is_literal(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_literal, value.items()))
    if isinstance(value, (list, tuple, set)):
        return all(map(_is_literal, value))
    return isinstance(value, float) or type(value) in (bool, bytes, int, range, str, type(None))
