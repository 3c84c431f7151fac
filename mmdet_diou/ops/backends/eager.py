"""The eager backend: plain PyTorch operations.

It runs on any device, and PyTorch can differentiate, trace and compile its losses and overlaps.
"""

from __future__ import annotations

from typing import Final

import torch
from torch import Tensor

from mmdet_diou.ops.formulas import decay, geometry

from .interface import DecayRule, NMSInput, OverlapSpec, SuppressionRule

IS_COMPILED: Final = False

# NMS compares TILE_SIZE × TILE_SIZE pairs at a time, which bounds its memory use.
TILE_SIZE = 1024


def compute_loss(
    overlap_spec: OverlapSpec, pred: Tensor, target: Tensor, weight: Tensor | None
) -> Tensor:
    """Compute ``weight * (1 - overlap)`` of each pair of boxes with differentiable operations.

    Args:
        overlap_spec: Which overlap to compute.
        pred: Predicted boxes, shape ``(N, 4)``, float32 or float64.
        target: Target boxes, with the shape and dtype of ``pred``.
        weight: Weights of the same dtype, shape ``(N, 1)`` or ``(N, 4)``, or ``None``. Each row is
            averaged. A pair of weight 0 has loss 0 even if it is not finite.

    Returns:
        The loss, shape ``(N,)``.
    """
    if weight is not None:
        weight = weight.mean(dim=1)
        # The compiled kernels skip rows of weight 0. To match them, zero the coordinates of such
        # rows that are NaN or out of range, because 0 * NaN is NaN.
        has_weight = (weight != 0).unsqueeze(1)
        pred = torch.where(has_weight | (pred.abs() < geometry.MAX_COORDINATE), pred, 0.0)
        target = torch.where(has_weight | (target.abs() < geometry.MAX_COORDINATE), target, 0.0)
    loss = 1 - geometry.compute_overlap(
        overlap_spec.overlap_type, pred.unbind(1), target.unbind(1), overlap_spec[1:]
    )
    return loss if weight is None else loss * weight


def compute_pairwise_overlaps(overlap_spec: OverlapSpec, a: Tensor, b: Tensor) -> Tensor:
    """Compute the overlap of every pair of boxes from two sets.

    Args:
        overlap_spec: Which overlap to compute.
        a: Boxes, shape ``(N, 4)``, float32 or float64.
        b: Boxes of the same dtype, shape ``(M, 4)``.

    Returns:
        The overlaps, shape ``(N, M)``.
    """
    return geometry.compute_overlap(
        overlap_spec.overlap_type, a[:, None].unbind(2), b.unbind(1), overlap_spec[1:]
    )


def _is_input_finite(nms_input: NMSInput) -> Tensor:
    """Return a boolean scalar: all values are finite and all coordinates are in range."""
    boxes, scores, _, features = nms_input
    is_finite = (boxes.abs() < geometry.MAX_COORDINATE).all() & scores.isfinite().all()
    return is_finite if features is None else is_finite & features.isfinite().all()


def argsort_descending(scores: Tensor) -> Tensor:
    """Sort scores in descending order, with the lower index first among ties.

    Args:
        scores: Floating-point scores, shape ``(N,)``.

    Returns:
        The int64 indices that sort ``scores``, shape ``(N,)``.
    """
    # Adding 0.0 turns -0.0 into 0.0. A radix sort could otherwise treat the two as different.
    return torch.sort(scores + 0.0, descending=True, stable=True).indices


def run_nms(rule: SuppressionRule, nms_input: NMSInput, max_num: int) -> Tensor | None:
    """Run greedy NMS on one tile of ``TILE_SIZE`` boxes at a time, in score order.

    Each tile first loses the boxes that a box kept from an earlier tile suppresses. The suppression
    among its remaining boxes is then resolved.

    Args:
        rule: When a kept box suppresses another.
        nms_input: The validated tensors, with ``N >= 1`` boxes.
        max_num: The maximum number of boxes to keep, from 0 to ``N``.

    Returns:
        The int64 indices of the kept boxes by descending score, or ``None`` if an input value is
        not finite or a coordinate reaches ``MAX_COORDINATE`` in magnitude.
    """
    if not _is_input_finite(nms_input):
        return None
    rule_type = rule.rule_type
    thresholds = nms_input.boxes.new_tensor(rule.thresholds)
    order = argsort_descending(nms_input.scores)
    keep = order[:0]
    for tile in order.split(TILE_SIZE):
        if len(keep) >= max_num:
            break
        for kept_tile in keep.split(TILE_SIZE):
            matrix = _compute_suppression_matrix(rule_type, thresholds, nms_input, kept_tile, tile)
            tile = tile[~matrix.any(dim=0)]
        matrix = _compute_suppression_matrix(rule_type, thresholds, nms_input, tile, tile)
        keep = torch.cat([keep, tile[_resolve_keep_mask(matrix.triu(diagonal=1))]])
    return keep[:max_num]


def _compute_suppression_matrix(
    rule_type: int,
    thresholds: Tensor,
    nms_input: NMSInput,
    suppressor_inds: Tensor,
    candidate_inds: Tensor,
) -> Tensor:
    """Return a matrix, true at ``[i, j]`` if suppressor ``i`` would suppress candidate ``j``.

    The full rule is evaluated only for pairs with the same label and an IoU above the prefilter
    IoU, which is ``thresholds[-1]``.
    """
    boxes, _, labels, features = nms_input
    coordinates = boxes.T
    iou, _ = geometry.compute_iou_and_union(
        coordinates[:, suppressor_inds, None].unbind(), coordinates[:, candidate_inds].unbind()
    )
    matrix = iou > thresholds[-1]
    if labels is not None:
        matrix &= labels[suppressor_inds, None] == labels[candidate_inds]
    rows, columns = matrix.nonzero(as_tuple=True)
    row_box_inds = suppressor_inds[rows]
    column_box_inds = candidate_inds[columns]
    density = distance = None
    if features is not None and rule_type == geometry.ADAPTIVE_RULE:
        density = features[row_box_inds, 0]
    elif features is not None:
        distance = torch.linalg.vector_norm(
            features[row_box_inds] - features[column_box_inds], dim=1
        )
    matrix[rows, columns] = geometry.is_suppressed(
        rule_type,
        boxes[row_box_inds].unbind(1),
        boxes[column_box_inds].unbind(1),
        density,
        distance,
        thresholds[:-1],
    )
    return matrix


def _resolve_keep_mask(suppression_matrix: Tensor) -> Tensor:
    """Find the boxes that greedy NMS keeps, given a strictly upper triangular matrix.

    A box is kept if no kept box suppresses it. This iterates that definition to its fixed point.
    After ``k`` iterations the first ``k`` entries are final, so the loop terminates.
    """
    keep_mask = suppression_matrix.new_ones(len(suppression_matrix))
    while True:
        previous_mask = keep_mask
        keep_mask = ~(suppression_matrix & keep_mask[:, None]).any(dim=0)
        if torch.equal(keep_mask, previous_mask):
            return keep_mask


def run_soft_nms(
    rule: DecayRule, nms_input: NMSInput, max_num: int
) -> tuple[Tensor, Tensor] | None:
    """Run soft suppression, with one pass over all boxes for each kept one.

    Args:
        rule: How a kept box lowers the score of another.
        nms_input: The validated tensors, with ``N >= 1`` boxes.
        max_num: The maximum number of boxes to keep, from 0 to ``N``.

    Returns:
        The int64 indices of the kept boxes and their descending scores, or ``None`` if an input
        value is not finite or a coordinate reaches ``MAX_COORDINATE`` in magnitude.
    """
    if not _is_input_finite(nms_input):
        return None
    boxes, scores, labels, features = nms_input
    parameters = boxes.new_tensor(rule.parameters)
    coordinates = boxes.T.contiguous().unbind()
    final_scores = scores.clone()
    is_active = scores >= rule.min_score
    keep: list[int] = []
    while len(keep) < max_num and is_active.any():
        index = int(final_scores.where(is_active, -1).argmax())  # the first of equal values
        keep.append(index)
        is_active[index] = False
        iou, _ = geometry.compute_iou_and_union(boxes[index].unbind(), coordinates)
        distance = 1.0 if features is None else (features - features[index]).norm(dim=1)
        factors = decay.compute_decay(rule.decay_type, iou, distance, parameters)
        is_decayed = is_active if labels is None else is_active & (labels == labels[index])
        final_scores *= factors.where(is_decayed, 1)
        is_active &= final_scores >= rule.min_score
    kept_inds = torch.tensor(keep, dtype=torch.int64, device=boxes.device)
    return kept_inds, final_scores[kept_inds]


def vote_boxes(nms_input: NMSInput, keep: Tensor, iou_threshold: float) -> Tensor | None:
    """Run box voting on about ``TILE_SIZE²`` pairs at a time.

    Args:
        nms_input: The validated tensors of ``N`` boxes.
        keep: The int64 indices of the boxes to refine, shape ``(K,)``.
        iou_threshold: The IoU above which a box takes part in a kept box's mean.

    Returns:
        The refined boxes, shape ``(K, 4)``, or ``None`` if an input value is not finite, a
        coordinate reaches ``MAX_COORDINATE`` in magnitude, or an index is out of range.
    """
    boxes, scores, labels, _ = nms_input
    if not _is_input_finite(nms_input) & ((keep >= 0) & (keep < len(boxes))).all():
        return None
    voted_boxes = []
    for kept_inds in keep.split(TILE_SIZE**2 // max(len(boxes), 1) + 1):
        kept_boxes = boxes[kept_inds]
        iou, _ = geometry.compute_iou_and_union(kept_boxes[:, None].unbind(2), boxes.unbind(1))
        is_voter = iou > iou_threshold
        if labels is not None:
            is_voter &= labels[kept_inds, None] == labels
        weights = is_voter * scores.square()
        weights = geometry.divide_or_zero(weights, weights.sum(dim=1, keepdim=True))
        # Averaging offsets preserves precision for boxes far from the origin.
        mean_offsets = (weights[..., None] * (boxes - kept_boxes[:, None])).sum(dim=1)
        voted_boxes.append(kept_boxes + mean_offsets.to(boxes.dtype))
    return torch.cat(voted_boxes)
