"""Gives the common options to an ``NMSEntry`` subclass whose rule is in ``__call__``."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Any

import torch
from mmengine.structures import InstanceData

from mmdet_diou.utils.options import check_unknown_options
from mmdet_diou.utils.validation import check_choice, validate_integer, validate_number

from .voting import apply_box_voting, validate_vote_iou_threshold

_COMMON_OPTION_NAMES = (
    'class_agnostic',
    'max_num',
    'score_threshold',
    'split_thr',
    'vote_iou_threshold',
    'iou_threshold',
)
# The field that identifies the kept candidates, for restoring their labels and for box voting
_INDEX_FIELD = 'candidate_inds'


def wrap_constructor(constructor: Callable[..., None]) -> Callable[..., None]:
    """Make an entry's ``__init__`` accept and store the common options that it does not declare.

    Args:
        constructor: The ``__init__`` to wrap.

    Returns:
        The new ``__init__``.
    """
    parameters = list(signature(constructor).parameters.values())[1:]
    variadic_kinds = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    declared_names = [item.name for item in parameters if item.kind not in variadic_kinds]
    undeclared_names = [name for name in _COMMON_OPTION_NAMES if name not in declared_names]
    takes_any_keyword = any(item.kind is Parameter.VAR_KEYWORD for item in parameters)

    @wraps(constructor)
    def init_with_options(entry: Any, /, *args: Any, **options: Any) -> None:
        common_options = {name: options[name] for name in undeclared_names if name in options}
        if not takes_any_keyword:
            check_unknown_options(type(entry).__name__, options, declared_names + undeclared_names)
            options = {name: options[name] for name in declared_names if name in options}
        constructor(entry, *args, **options)
        _store_options(entry, common_options)

    return init_with_options


def wrap_call(method: Callable[..., InstanceData]) -> Callable[..., InstanceData]:
    """Apply an entry's common options around its rule.

    Args:
        method: The ``__call__`` to wrap.

    Returns:
        The new ``__call__``.
    """

    @wraps(method)
    def call_with_options(
        entry: Any, candidates: InstanceData, *args: Any, **kwargs: Any
    ) -> InstanceData:
        # In a call through `super()`, the outermost call applies the options.
        if type(entry).__call__ is not call_with_options:
            return method(entry, candidates, *args, **kwargs)
        if entry.required_field is not None and entry.required_field not in candidates:
            raise make_missing_field_error(entry, type(entry).__name__)
        if entry.score_threshold is not None and entry.score_threshold > 0:
            candidates = candidates[~(candidates.scores <= entry.score_threshold)]
        hides_labels = entry.class_agnostic and 'labels' in candidates
        needs_indices = hides_labels or entry.vote_iou_threshold is not None
        rule_input = candidates
        if needs_indices:
            rule_input = candidates[:]  # a shallow copy
            rule_input[_INDEX_FIELD] = torch.arange(
                len(candidates), device=candidates.scores.device
            )
        if hides_labels:
            rule_input.labels = torch.zeros_like(candidates.labels)
        kept = method(entry, rule_input, *args, **kwargs)
        if not isinstance(kept, InstanceData) or (needs_indices and _INDEX_FIELD not in kept):
            raise TypeError(
                f'{type(entry).__name__}.__call__ must return candidates[keep], an InstanceData '
                'with every field of its argument'
            )
        kept = kept[: normalize_max_num(entry.max_num)]
        if not needs_indices:
            return kept
        keep = kept.pop(_INDEX_FIELD)
        if hides_labels:
            kept.labels = candidates.labels[keep]
        if entry.vote_iou_threshold is not None:
            labels = None if hides_labels else candidates.get('labels')
            apply_box_voting(kept, candidates, keep, labels, entry.vote_iou_threshold)
        return kept

    return call_with_options


def normalize_max_num(max_num: int | None) -> int | None:
    """Convert mmcv's ``max_num``, where 0 or less sets no limit, to a positive int or ``None``."""
    is_limited = max_num is not None and validate_integer('max_num', max_num, low=-math.inf) > 0
    return max_num if is_limited else None


def make_missing_field_error(entry: Any, name: str) -> ValueError:
    """Make the error of the rule ``name`` for candidates that lack ``entry.required_field``."""
    return ValueError(
        f'{name} needs {entry.required_field} for each box, and these predictions have none: '
        f'{entry.missing_field_hint}, or choose another nms type'
    )


def _store_options(entry: Any, options: dict[str, Any]) -> None:
    if 'class_agnostic' in options:
        check_choice('class_agnostic', options['class_agnostic'], (False, True))
        entry.class_agnostic = options['class_agnostic']
    if 'max_num' in options:
        entry.max_num = normalize_max_num(options['max_num'])
    if 'score_threshold' in options:
        entry.score_threshold = validate_number('score_threshold', options['score_threshold'], 0, 1)
    if 'vote_iou_threshold' in options:
        entry.vote_iou_threshold = validate_vote_iou_threshold(options['vote_iou_threshold'])
    if 'iou_threshold' in options:
        entry.options = {**entry.options, 'iou_threshold': options['iou_threshold']}
