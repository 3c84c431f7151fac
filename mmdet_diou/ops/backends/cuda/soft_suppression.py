"""Soft suppression on CUDA, with one kernel launch and one host synchronization.

Each kept box depends on the previous one, so a single program runs the whole loop. One pass over
the boxes applies the decay of the last kept box, and finds the next box to keep.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmdet_diou.ops.backends.interface import DecayRule, NMSInput

from .bindings import compute_sqrt, formulas, launch_kernel, load_box
from .checks import is_input_finite, reduce_any

MAX_BLOCK_SIZE = 2048
MIN_BLOCK_SIZE = 512


def run_soft_nms(
    rule: DecayRule, nms_input: NMSInput, max_num: int
) -> tuple[Tensor, Tensor] | None:
    """Run soft suppression in one Triton kernel.

    Args:
        rule: How a kept box lowers the score of another.
        nms_input: The validated tensors, with ``N >= 1`` boxes.
        max_num: The maximum number of boxes to keep, from 0 to ``N``.

    Returns:
        The int64 indices of the kept boxes and their descending scores, or ``None`` if an input
        value is not finite or a coordinate reaches ``MAX_COORDINATE`` in magnitude.
    """
    boxes, scores, labels, features = nms_input
    num_boxes = boxes.shape[0]
    keep = boxes.new_empty(max_num + 1, dtype=torch.int64)  # the last entry receives the count
    kept_scores = scores.new_empty(max_num + 1)
    block_size = MIN_BLOCK_SIZE if num_boxes <= MIN_BLOCK_SIZE else MAX_BLOCK_SIZE
    launch_kernel(
        soft_nms_kernel,
        (1,),
        boxes,
        scores,
        labels,
        features,
        _get_rule_tensor(rule, boxes.device),
        torch.empty_like(scores),
        keep,
        kept_scores,
        num_boxes,
        max_num,
        rule.decay_type,
        0 if features is None else features.shape[1],
        block_size,
        num_warps=4 if block_size == MIN_BLOCK_SIZE else 16,
    )
    num_kept = int(keep[max_num])
    return None if num_kept < 0 else (keep[:num_kept], kept_scores[:num_kept])


@lru_cache(maxsize=256)
def _get_rule_tensor(rule: DecayRule, device: torch.device) -> Tensor:
    # Passed as scalar arguments, float64 parameters would be rounded to float32.
    return torch.tensor([rule.min_score, *rule.parameters], dtype=torch.float64, device=device)


@triton.jit
def _find_best(lane_scores: tl.tensor, lane_inds: tl.tensor) -> tl.tensor:
    """Return the highest score and its box index, the lowest among ties."""
    best_score = tl.max(lane_scores, 0)
    return best_score, tl.min(tl.where(lane_scores == best_score, lane_inds, 2**31 - 1), 0)


@triton.jit(do_not_specialize=['num_boxes', 'max_num'])
def soft_nms_kernel(
    boxes: tl.tensor,
    scores: tl.tensor,
    labels: tl.tensor,
    features: tl.tensor,
    rule: tl.tensor,
    current_scores: tl.tensor,
    keep: tl.tensor,
    kept_scores: tl.tensor,
    num_boxes: tl.tensor,
    max_num: tl.tensor,
    DECAY_TYPE: tl.constexpr,
    FEATURE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write ``keep`` and ``kept_scores``, and to ``keep[max_num]`` their count or -1.

    ``rule`` holds ``min_score`` and the parameters of the decay. ``current_scores`` is scratch
    memory for the decayed scores, in which a kept box has -1. The count is -1 for non-finite input.
    """
    box_dtype = boxes.dtype.element_ty
    score_dtype = scores.dtype.element_ty
    min_score = tl.load(rule).to(score_dtype)
    parameters = (
        tl.load(rule + 1).to(box_dtype),
        tl.load(rule + 2).to(box_dtype),
        tl.load(rule + 3).to(box_dtype),
        tl.load(rule + 4).to(box_dtype),
        tl.load(rule + 5).to(box_dtype),
    )
    lane = tl.arange(0, BLOCK_SIZE)

    # The best box so far among those that each lane has read
    lane_scores = tl.full((BLOCK_SIZE,), -1, score_dtype)
    lane_inds = lane
    is_finite = lane >= 0
    start = tl.zeros_like(num_boxes)
    while start < num_boxes:
        row = tl.where(start + lane < num_boxes, start + lane, -1).to(tl.int64)
        is_finite &= is_input_finite(boxes, scores, features, row, FEATURE_DIM, 1)
        row_scores = tl.load(scores + row, row >= 0, -1)
        tl.store(current_scores + row, row_scores, row >= 0)
        lane_inds = tl.where(row_scores > lane_scores, start + lane, lane_inds)
        lane_scores = tl.where(row_scores > lane_scores, row_scores, lane_scores)
        start += BLOCK_SIZE
    has_nonfinite = reduce_any(~is_finite, 0)
    best_score, best_index = _find_best(lane_scores, lane_inds)

    num_kept = tl.zeros_like(max_num)
    while (num_kept < max_num) & (best_score >= min_score) & ~has_nonfinite:
        tl.debug_barrier()  # makes the previous pass's scores visible to every thread
        kept_index = best_index.to(tl.int64)
        tl.store(keep + num_kept, kept_index)
        tl.store(kept_scores + num_kept, best_score)
        num_kept += 1
        kept_box = load_box(boxes, kept_index, kept_index >= 0)
        lane_scores = tl.full((BLOCK_SIZE,), -1, score_dtype)
        start = tl.zeros_like(num_boxes)
        while start < num_boxes:
            row = (start + lane).to(tl.int64)
            row_scores = tl.load(current_scores + row, row < num_boxes, -1)
            is_neighbor = row_scores >= min_score
            if labels is not None:
                row_labels = tl.load(labels + row, row < num_boxes, 0)
                is_neighbor &= row_labels == tl.load(labels + kept_index)
            iou, _union = formulas.compute_iou_and_union(
                kept_box, load_box(boxes, row, row < num_boxes)
            )
            is_neighbor &= iou > 0
            distance = tl.zeros_like(iou) + 1
            if features is not None:
                squared_distance = tl.zeros_like(iou)
                for dim in range(FEATURE_DIM):
                    row_feature = tl.load(features + row * FEATURE_DIM + dim, is_neighbor, 0.0)
                    difference = row_feature - tl.load(features + kept_index * FEATURE_DIM + dim)
                    squared_distance += difference * difference
                distance = compute_sqrt(squared_distance)
            decay = formulas.compute_decay(DECAY_TYPE, iou, distance, parameters)
            row_scores = tl.where(is_neighbor, (row_scores * decay).to(score_dtype), row_scores)
            row_scores = tl.where(row == kept_index, -1, row_scores)
            tl.store(current_scores + row, row_scores, is_neighbor | (row == kept_index))
            lane_inds = tl.where(row_scores > lane_scores, start + lane, lane_inds)
            lane_scores = tl.where(row_scores > lane_scores, row_scores, lane_scores)
            start += BLOCK_SIZE
        best_score, best_index = _find_best(lane_scores, lane_inds)
    tl.store(keep + max_num, tl.where(has_nonfinite, -1, num_kept))
