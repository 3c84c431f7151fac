"""Validates the tensors that every NMS function takes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mmdet_diou.utils.validation import (
    cast_to_dtype,
    check_boxes,
    check_row_count,
    check_tensor,
    get_compute_dtype,
    validate_int64_ids,
    validate_integer,
)

from .backends.interface import NMSInput
from .formulas import geometry

MAX_BOXES = 1_000_000_000  # the kernels use 32-bit indices


class RuleInput(NamedTuple):
    """The per-box argument that a rule needs besides boxes and scores.

    Attributes:
        name: The name of the argument, ``density`` or ``embeddings``.
        values: The argument.
        ndim: The number of dimensions that it must have.
    """

    name: str
    values: Tensor
    ndim: int


def validate_nms_input(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, rule_input: RuleInput | None = None
) -> NMSInput:
    """Check the types, shapes and devices of the tensors, and convert them for a backend.

    The backend checks for NaN and infinity, because there it needs no extra pass over the tensors
    and no extra synchronization.

    Args:
        boxes: Shape ``(N, 4)``.
        scores: Shape ``(N,)``.
        labels: Shape ``(N,)``, or ``None``.
        rule_input: The densities or embeddings, if the rule has any.

    Returns:
        The contiguous, detached tensors in their compute dtypes.

    Raises:
        TypeError: If an argument is not a real tensor.
        ValueError: If a shape or device is wrong, or a label has a fractional part.
    """
    check_boxes('boxes', boxes)
    reference = ('boxes', boxes)
    dtype = get_compute_dtype(boxes)
    if boxes.shape[0] > MAX_BOXES:
        raise ValueError(f'boxes must have at most {MAX_BOXES:,} rows, not {boxes.shape[0]:,}')
    check_row_count('scores', scores, reference)
    if labels is not None:
        labels = validate_int64_ids('labels', labels, reference).contiguous()
    features = None
    if rule_input is not None:
        name, values, ndim = rule_input
        check_row_count(name, values, reference, ndim)
        features = _to_contiguous_detached(values if ndim == 2 else values.unsqueeze(1), dtype)
    return NMSInput(
        _to_contiguous_detached(boxes, dtype),
        _to_contiguous_detached(scores, get_score_dtype(scores)),
        labels,
        features,
    )


def get_score_dtype(scores: Tensor) -> torch.dtype:
    """Return the compute dtype of ``scores``. Distinct integers could become equal in float32."""
    return get_compute_dtype(scores) if scores.is_floating_point() else torch.float64


def check_nms_shapes(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, rule_input: RuleInput | None = None
) -> None:
    """Run those checks of ``validate_nms_input`` that need no values and allow symbolic sizes."""
    check_boxes('boxes', boxes)
    reference = ('boxes', boxes)
    check_row_count('scores', scores, reference)
    if labels is not None:
        check_row_count('labels', labels, reference)
    if rule_input is not None:
        check_row_count(rule_input.name, rule_input.values, reference, rule_input.ndim)


def check_keep(keep: Tensor, boxes: Tensor) -> None:
    """Check that ``keep`` is an integer tensor of shape ``(K,)`` on the device of ``boxes``."""
    check_tensor('keep', keep, ('boxes', boxes))
    if keep.is_floating_point() or keep.dtype == torch.bool:
        raise TypeError(f'keep must hold integer indices, not {keep.dtype}')
    if keep.ndim != 1:
        raise ValueError(f'keep must have shape (K,), not {tuple(keep.shape)}')


def validate_max_num(max_num: int | None) -> int | None:
    """Check that ``max_num`` is ``None`` or an integer of at least 0, and convert it."""
    return None if max_num is None else validate_integer('max_num', max_num, low=0)


def count_max_kept(max_num: int | None, num_boxes: int) -> int:
    """Validate ``max_num``, and return the most boxes that can be kept of ``num_boxes``."""
    max_num = validate_max_num(max_num)
    return num_boxes if max_num is None else min(max_num, num_boxes)


def make_nonfinite_error(nms_input: NMSInput, features_name: str = 'embeddings') -> ValueError:
    """Make the error that names the argument for which a backend has rejected ``nms_input``."""
    if not (nms_input.boxes.abs() < geometry.MAX_COORDINATE).all():
        return ValueError(f'boxes must be finite and within ±{geometry.MAX_COORDINATE:g}')
    argument_name = features_name if nms_input.scores.isfinite().all() else 'scores'
    return ValueError(f'{argument_name} must be finite, not NaN or infinity')


def _to_contiguous_detached(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return cast_to_dtype(tensor.detach() if tensor.requires_grad else tensor, dtype).contiguous()
