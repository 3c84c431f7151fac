"""Rejects a model that would ignore a registered NMS type, or fail on it only in validation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from mmdet.models import BaseDetector, CenterNetHead
from mmdet.utils import ConfigType
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmdet_diou.models.head_capabilities import get_head_capabilities
from mmdet_diou.postprocess import build_nms, get_nms_class, uses_plugin_nms

from .patching import add_precondition

# The entry class and the text of each `nms` dict that has passed `_validate_nms_cfg`
_validated_nms_cfgs: set[tuple[type, str]] = set()


def check_detector_nms(
    original: Callable,
    detector: BaseDetector,
    inputs: Tensor,
    data_samples: Any = None,
    mode: str = 'tensor',
) -> Any:
    """Check the detector's ``nms`` dicts before ``forward`` computes losses or predictions.

    Raises:
        ValueError: If a registered type is at a key that no head reads. In training, also the error
            of an ``nms`` dict that would otherwise stop the first validation, an epoch later.
    """
    if mode != 'tensor':
        _reject_unread_nms_cfg(detector)
    if mode == 'loss':
        for head in detector.children():
            # Another package's head may add the fields that an entry requires.
            if type(head).__module__.startswith('mmdet.'):
                _validate_nms_cfg(getattr(head, 'test_cfg', None))
    return original(detector, inputs, data_samples, mode)


@add_precondition
def check_nms_key_paths(detector: BaseDetector, *args: Any, **kwargs: Any) -> None:
    """Raise a ``ValueError`` if a registered type is at a key that no head reads."""
    _reject_unread_nms_cfg(detector)


@add_precondition
def validate_nms_arguments(
    head: nn.Module, *args: Any, with_nms: bool = True, **kwargs: Any
) -> None:
    """Raise the error that the NMS of a config among the arguments would raise with candidates."""
    if with_nms:
        for argument in (*args, *kwargs.values()):
            _validate_nms_cfg(argument)


@add_precondition
def reject_ignored_nms_type(head: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Raise a ``ValueError`` if ``head.test_cfg`` or an argument names a registered NMS type."""
    # Only a direct call of `predict_by_feat` can enable the NMS of this head.
    if isinstance(head, CenterNetHead) and kwargs.get('with_nms'):
        return
    head_class = type(head)
    cfgs: list[Any] = [getattr(head, 'test_cfg', None), *args, *kwargs.values()]
    for cfg in filter(uses_plugin_nms, cfgs):
        raise ValueError(
            f'{head_class.__name__} would ignore nms type {cfg["nms"]["type"]!r}: it '
            f'{get_head_capabilities(head_class).nms_ignore_reason}; '
            "set the type back to 'nms', or remove `nms` if the base config has none"
        )


def _validate_nms_cfg(cfg: Any) -> None:
    """Run the registered NMS of ``cfg``, if any, on zero boxes; once for each distinct dict."""
    if not uses_plugin_nms(cfg):
        return
    key = get_nms_class(cfg['nms']), repr(cfg['nms'])
    if key not in _validated_nms_cfgs:
        empty_candidates = InstanceData(
            bboxes=torch.empty(0, 4), scores=torch.empty(0), labels=torch.empty(0).long()
        )
        build_nms(cfg['nms'])(empty_candidates)
        _validated_nms_cfgs.add(key)


def _reject_unread_nms_cfg(detector: BaseDetector) -> None:
    cfg_by_key_path = _flatten_cfg(detector, 'test_cfg') | _flatten_cfg(detector, 'train_cfg')
    plugin_key_paths = [path for path, cfg in cfg_by_key_path.items() if uses_plugin_nms(cfg)]
    if not plugin_key_paths:
        return
    head_cfgs = [getattr(head, 'test_cfg', None) for head in detector.children()]
    read_key_paths = [
        path
        for path, cfg in cfg_by_key_path.items()
        if path == 'train_cfg.rpn_proposal'
        or any(_is_same_test_cfg(cfg, head_cfg) for head_cfg in head_cfgs)
    ]
    for path in plugin_key_paths:
        if path not in read_key_paths:
            alternatives = ' or '.join(f'{read_path}.nms' for read_path in read_key_paths)
            hint = f'move it to {alternatives}' if alternatives else 'remove it'
            raise ValueError(f'{type(detector).__name__} would ignore {path}.nms; {hint}')


def _flatten_cfg(detector: BaseDetector, name: str) -> dict[str, ConfigType]:
    """Map dotted key paths to the detector's config ``name`` and to the dicts directly in it."""
    cfg = getattr(detector, name, None)
    if not isinstance(cfg, Mapping):
        return {}
    children = {f'{name}.{key}': value for key, value in cfg.items() if isinstance(value, Mapping)}
    return {name: cfg, **children}


def _is_same_test_cfg(cfg: ConfigType, head_cfg: object) -> bool:
    """Compare by content, because a head gets a copy of its node of ``test_cfg``."""
    return (
        isinstance(head_cfg, Mapping)
        and cfg.keys() == head_cfg.keys()
        and cfg.get('nms') == head_cfg.get('nms')
    )
