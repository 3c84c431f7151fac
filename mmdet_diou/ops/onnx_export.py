"""Adapts one image's arguments of the public functions to the batched ONNX backend."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from mmdet_diou.utils.validation import cast_to_dtype, get_compute_dtype, get_result_dtype

from .backends import onnx
from .backends.interface import DecayRule, NMSInput, SuppressionRule
from .nms_input import get_score_dtype


def export_nms(
    rule: SuppressionRule | DecayRule,
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    features: Tensor | None,
    max_num: int | None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Record the loop of ``rule``, and return what the public function does."""
    is_soft = isinstance(rule, DecayRule)
    if isinstance(rule, DecayRule) and rule.embedding_weight == 0:
        features = None
    nms_input = _make_padded_batch(boxes, scores, labels, features)
    keep, kept_scores = (item[0] for item in onnx.run_batched_nms(rule, nms_input, max_num))
    kept_ranks = (kept_scores > -math.inf).nonzero()[:, 0]
    keep = keep.index_select(0, kept_ranks)
    if not is_soft:
        return keep
    kept_scores = kept_scores.index_select(0, kept_ranks)
    return keep, cast_to_dtype(kept_scores, get_result_dtype(scores, torch.float64))


def export_voting(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, keep: Tensor, iou_threshold: float
) -> Tensor:
    """Record box voting, and return what ``vote_boxes`` does."""
    nms_input = _make_padded_batch(boxes, scores, labels, None)
    keep = _append_row(cast_to_dtype(keep, torch.int64), 0)
    voted_boxes = onnx.vote_batched_boxes(nms_input, keep, iou_threshold)[0, :-1]
    return cast_to_dtype(voted_boxes, get_result_dtype(boxes, torch.float32))


def _make_padded_batch(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, features: Tensor | None
) -> NMSInput:
    """Cast to the compute dtypes, and add one row of padding, so that no reduction is empty."""
    dtype = get_compute_dtype(boxes)
    if features is not None:
        features = features.unsqueeze(1) if features.ndim == 1 else features
        features = _append_row(cast_to_dtype(features, dtype), 0)
    return NMSInput(
        _append_row(cast_to_dtype(boxes, dtype), 0),
        _append_row(cast_to_dtype(scores, get_score_dtype(scores)), -math.inf),
        None if labels is None else _append_row(cast_to_dtype(labels, torch.int64), 0),
        features,
    )


def _append_row(tensor: Tensor, value: float) -> Tensor:
    """Append a row of ``value``, and add a batch dimension."""
    row = tensor.new_full((1, 1, *tensor.shape[1:]), value)
    return torch.cat([tensor.detach().unsqueeze(0), row], dim=1)
