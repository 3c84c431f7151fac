"""Resolves and runs the ``nms`` dict of a config, whether it names a registry entry or mmcv's."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from mmcv.ops import batched_nms
from mmdet.structures.bbox import get_box_tensor
from mmdet.utils import ConfigType, OptConfigType
from mmengine.structures import InstanceData

from mmdet_diou.registry import NMS, SCOPE

from .common_options import normalize_max_num
from .entry import NMSTraits
from .nms import SoftFeatureNMS

# As an attribute of `mmcv.ops`, this name is a function.
MMCV_NMS_MODULE = import_module('mmcv.ops.nms')
_MMCV_NMS_GLOBALS = vars(MMCV_NMS_MODULE)
_BUILT_IN_TYPES = frozenset(NMS.module_dict)
_DEFAULT_TRAITS = NMSTraits()


def get_nms_class(nms_cfg: object) -> Any:
    """Look up the registry entry that an ``nms`` dict names.

    Args:
        nms_cfg: The value of an ``nms`` key. Its ``type`` may be a registered name, with or without
            the package's prefix, an entry class, an entry's function, or the import path of either.

    Returns:
        The entry class, or ``None`` if ``nms_cfg`` names none. A function that the user has added
        to ``mmcv.ops.nms`` takes precedence over a built-in entry named without the prefix.
    """
    nms_type = nms_cfg.get('type') if isinstance(nms_cfg, Mapping) else None
    if isinstance(nms_type, str) and nms_type.startswith(f'{SCOPE}.'):
        nms_type = NMS.get(nms_type)
    if isinstance(nms_type, str):
        if nms_type in _MMCV_NMS_GLOBALS and nms_type in _BUILT_IN_TYPES:
            return None
        return NMS.module_dict.get(nms_type)
    if nms_type is not None:
        for entry in NMS.module_dict.values():
            if nms_type is entry or nms_type is getattr(entry, 'function', None):
                return entry
    return None


def uses_plugin_nms(cfg: object) -> bool:
    """Return whether ``cfg`` is a config node whose ``nms`` names a registry entry."""
    return isinstance(cfg, Mapping) and get_nms_class(cfg.get('nms')) is not None


def get_nms_traits(nms_cfg: OptConfigType) -> NMSTraits:
    """Look up what may be assumed about the type that an ``nms`` dict names.

    Args:
        nms_cfg: The value of an ``nms`` key.

    Returns:
        The traits that the entry class itself declares, or those of mmcv's type.
    """
    entry = get_nms_class(nms_cfg)
    if entry is SoftFeatureNMS and nms_cfg.get('embedding_weight') == 0:
        return entry.traits._replace(may_read_embeddings=False)
    if entry is not None:
        return vars(entry).get('traits', _DEFAULT_TRAITS)
    is_greedy = isinstance(nms_cfg, Mapping) and nms_cfg.get('type', 'nms') == 'nms'
    return NMSTraits(supports_view_merging=is_greedy, may_read_embeddings=False)


def uses_embeddings(nms_cfg: OptConfigType) -> bool:
    """Return whether the type that an ``nms`` dict names is known to read ``embeddings``."""
    entry = get_nms_class(nms_cfg)
    fields = getattr(entry, 'required_field', None), getattr(entry, 'optional_field', None)
    return 'embeddings' in fields and get_nms_traits(nms_cfg).may_read_embeddings


def build_nms(nms_cfg: ConfigType) -> Callable[[InstanceData], InstanceData]:
    """Build the registry entry that an ``nms`` dict names.

    Args:
        nms_cfg: A dict for which ``get_nms_class`` finds an entry.

    Returns:
        The entry, constructed from the other keys.
    """
    # This runs for every image, and `NMS.build` would take longer than a small NMS.
    options = {key: value for key, value in nms_cfg.items() if key not in ('type', '_scope_')}
    return get_nms_class(nms_cfg)(**options)


def apply_nms(
    candidates: InstanceData, nms_cfg: OptConfigType, max_num: int | None = None
) -> InstanceData:
    """Run a registry entry or one of mmcv's NMS types on one image.

    Args:
        candidates: ``bboxes`` of shape ``(N, 4)``, ``scores`` and ``labels`` of shape ``(N,)``, and
            any other per-box fields.
        nms_cfg: The value of an ``nms`` key.
        max_num: The maximum number of boxes to return.

    Returns:
        The kept boxes by descending score, with all their fields.

    Raises:
        ValueError: If the type is unknown.
    """
    if get_nms_class(nms_cfg) is not None:
        return build_nms(limit_max_num(nms_cfg, max_num))(candidates)[:max_num]
    if len(candidates) == 0:  # mmcv raises on empty input
        return candidates
    check_mmcv_nms_type(nms_cfg)
    boxes = get_box_tensor(candidates.bboxes)
    dets, keep = batched_nms(boxes, candidates.scores, candidates.labels, nms_cfg)
    kept = candidates[keep[:max_num]]
    kept.scores = dets[:max_num, -1]  # Soft-NMS lowers the scores
    return kept


def limit_max_num(nms_cfg: OptConfigType, max_num: int | None) -> OptConfigType:
    """Let the NMS stop early, for a caller that keeps only the first ``max_num`` boxes.

    Args:
        nms_cfg: The value of an ``nms`` key.
        max_num: The caller's limit. ``None``, 0 or less sets none.

    Returns:
        A copy with the lower of the two limits, or ``nms_cfg`` if its type cannot stop early.
    """
    if not max_num or max_num < 0 or not get_nms_traits(nms_cfg).supports_early_stop:
        return nms_cfg
    return dict(nms_cfg, max_num=min(normalize_max_num(nms_cfg.get('max_num')) or max_num, max_num))


def check_mmcv_nms_type(nms_cfg: OptConfigType) -> None:
    """Reject a type that mmcv would pass to ``eval``, only to fail with a ``NameError``.

    Args:
        nms_cfg: The value of an ``nms`` key that names no registry entry.

    Raises:
        TypeError: If ``nms_cfg`` is a string.
        ValueError: If mmcv does not have the type either, or ``nms_cfg`` asks for box voting.
    """
    if isinstance(nms_cfg, str):
        raise TypeError(f'nms must be a dict, such as dict(type={nms_cfg!r})')
    nms_type = nms_cfg.get('type') if nms_cfg else None
    is_name = isinstance(nms_type, str) and re.fullmatch(r'[\w.-]+', nms_type)
    if is_name and not hasattr(MMCV_NMS_MODULE, str(nms_type).partition('.')[0]):
        known_types = ', '.join([*NMS.module_dict, 'nms', 'soft_nms'])
        raise ValueError(f'nms type {nms_type!r} is unknown; choose from {known_types}')
    if nms_cfg and 'vote_iou_threshold' in nms_cfg:
        raise ValueError(
            f"mmcv's nms type {nms_type or 'nms'!r} has no option 'vote_iou_threshold'; use "
            "type='greedy_nms' or type='soft_iou_nms'"
        )
