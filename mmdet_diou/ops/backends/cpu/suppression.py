"""Greedy NMS on the CPU.

Boxes are visited by descending score (see ``sorting.py``). A box that is still active, meaning
neither kept nor suppressed, is kept and immediately deactivates the boxes that it suppresses:

1. A spatial hash gives the blocks of 16 boxes that can hold such boxes (see ``layout.py``, which
   also defines positions and slots).
2. A vectorized prefilter tests one block at a time, and returns a bit for each box.
3. For rules that do not vectorize, the exact rule is applied to the boxes that pass the prefilter.
"""

from __future__ import annotations

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from mmdet_diou.ops.backends.interface import NMSInput, SuppressionRule
from mmdet_diou.ops.formulas.geometry import (
    ADAPTIVE_RULE,
    DIOU_RULE,
    FEATURE_RULE,
    GREEDY_RULE,
    Box,
)
from mmdet_diou.utils.jit import compile_kernel, jit_inline, jit_internal, to_unsigned

from .arrays import InputArrays, compute_squared_distance, convert_to_arrays, is_input_finite
from .bindings import formulas, load_box
from .layout import (
    BLOCK_SIZE,
    build_layout,
    compute_label_match_bits,
    find_nearby_blocks,
    load_slot_box,
)
from .sorting import bucket_by_score, compute_next_prefix_size, count_prefix_buckets, sort_bucket

_Thresholds = tuple[float, float, float, float]  # the argument of geometry.is_suppressed


def run_nms(rule: SuppressionRule, nms_input: NMSInput, max_num: int) -> Tensor | None:
    """Run greedy NMS in one Numba kernel.

    Args:
        rule: When a kept box suppresses another.
        nms_input: The validated tensors, with ``N >= 1`` boxes.
        max_num: The maximum number of boxes to keep, from 0 to ``N``.

    Returns:
        The int64 indices of the kept boxes by descending score, or ``None`` if an input value is
        not finite or a coordinate reaches ``MAX_COORDINATE`` in magnitude.
    """
    keep = np.empty(max_num, np.int64)
    num_kept = _nms_kernel(rule.rule_type, *rule.thresholds, *convert_to_arrays(nms_input), keep)
    return None if num_kept < 0 else torch.from_numpy(keep[:num_kept])


@compile_kernel
def _nms_kernel(
    rule_type: int,
    iou_threshold: float,
    beta: float,
    iou_high: float,
    distance_threshold: float,
    prefilter_iou: float,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    features: np.ndarray,
    keep: np.ndarray,
) -> int:
    """Write the kept indices to ``keep`` and return their count, or -1 for non-finite input.

    The length of ``keep`` is ``max_num``. ``labels`` and ``features`` are empty if not used.
    """
    to_box_dtype = boxes.dtype.type
    if not is_input_finite(boxes, scores, features):
        return -1
    if len(keep) == 0:
        return 0
    thresholds = (
        to_box_dtype(iou_threshold),
        to_box_dtype(beta),
        to_box_dtype(iou_high),
        to_box_dtype(distance_threshold),
    )
    order, bucket_starts = bucket_by_score(scores)

    # A box can only be suppressed by one earlier in the score order, so NMS on the first buckets
    # gives the first entries of the full result. Start with enough buckets for 3 * max_num boxes,
    # and retry with more until keep is full.
    prefix_size = 3 * len(keep)
    while True:
        num_buckets = count_prefix_buckets(bucket_starts, prefix_size)
        candidate_inds = order[: bucket_starts[num_buckets]]
        num_kept = _run_greedy_nms(
            (rule_type, thresholds, to_box_dtype(prefilter_iou)),
            (boxes, scores, labels, features),
            candidate_inds,
            bucket_starts[: num_buckets + 1],
            keep,
        )
        if num_kept == len(keep) or len(candidate_inds) == len(boxes):
            return num_kept
        prefix_size = compute_next_prefix_size(len(candidate_inds), num_kept, len(keep))


@jit_internal
def _run_greedy_nms(
    rule_args: tuple[int, _Thresholds, float],
    input_arrays: InputArrays,
    candidate_inds: np.ndarray,
    bucket_starts: np.ndarray,
    keep: np.ndarray,
) -> int:
    """Run NMS on the boxes in ``candidate_inds``, until ``keep`` is full.

    Args:
        rule_args: The rule type, its thresholds and the prefilter IoU.
        input_arrays: The boxes, scores, labels and features of all boxes.
        candidate_inds: The indices of the boxes to process, grouped by score bucket.
        bucket_starts: The position at which each bucket starts, then ``len(candidate_inds)``.
        keep: Receives the indices of the kept boxes.

    Returns:
        The number of kept boxes.
    """
    rule_type, thresholds, prefilter_iou = rule_args
    boxes, scores, labels, features = input_arrays
    layout = build_layout(boxes, labels, candidate_inds, prefilter_iou)
    slot_boxes, slot_labels, slot_box_inds, slot_by_position, active_bits = layout[:5]
    nearby_blocks = np.empty(len(active_bits) + 1, np.uint32)

    # The prefilter evaluates the full rule, unless that needs an embedding distance or a power
    # (beta != 1). In those cases it only tests IoU > prefilter_iou.
    prefilter_is_exact = rule_type != FEATURE_RULE and thresholds[1] == 1
    prefilter_rule_type = rule_type if prefilter_is_exact else GREEDY_RULE
    one = boxes.dtype.type(1)
    prefilter_thresholds = thresholds[0] if prefilter_is_exact else prefilter_iou, one, one, one

    num_kept = 0
    positions = np.empty(len(candidate_inds), np.uint32)
    for bucket in range(len(bucket_starts) - 1):
        # Collect the active boxes of this bucket without branching, and sort only those.
        num_active = 0
        for position in range(bucket_starts[bucket], bucket_starts[bucket + 1]):
            positions[num_active] = position
            num_active += _get_slot_bit(active_bits, slot_by_position[position])
        sort_bucket(positions, num_active, candidate_inds, scores)

        for i in range(num_active):
            slot = slot_by_position[positions[i]]
            kept_index = candidate_inds[positions[i]]
            if not _get_slot_bit(active_bits, slot):
                continue
            keep[num_kept] = kept_index
            num_kept += 1
            if num_kept == len(keep):
                return num_kept
            active_bits[slot // BLOCK_SIZE] ^= 1 << (slot % BLOCK_SIZE)
            kept_box = load_box(boxes, kept_index)
            label = labels[kept_index] if len(labels) else 0
            density = features[kept_index, 0] if rule_type == ADAPTIVE_RULE else one
            num_nearby = find_nearby_blocks(layout, kept_box, label, prefilter_iou, nearby_blocks)
            for nearby_index in range(num_nearby):
                block = nearby_blocks[nearby_index]
                suppressed_bits = active_bits[block] & _prefilter_block(
                    prefilter_rule_type, prefilter_thresholds, kept_box, density, slot_boxes, block
                )
                if len(labels):
                    suppressed_bits &= compute_label_match_bits(slot_labels, block, label)
                if not prefilter_is_exact:
                    suppressed_bits = _apply_exact_rule(
                        rule_type,
                        thresholds,
                        boxes,
                        features,
                        kept_index,
                        slot_box_inds,
                        block,
                        suppressed_bits,
                    )
                active_bits[block] ^= suppressed_bits
    return num_kept


@jit_inline
def _get_slot_bit(active_bits: np.ndarray, slot: int) -> int:
    """Return 1 if the box in ``slot`` is active, else 0."""
    block = to_unsigned(slot) // to_unsigned(BLOCK_SIZE)
    return (active_bits[block] >> (slot & (BLOCK_SIZE - 1))) & 1


@jit_inline
def _prefilter_block(
    rule_type: int,
    thresholds: _Thresholds,
    kept_box: Box,
    density: float,
    slot_boxes: np.ndarray,
    block: int,
) -> int:
    """Call ``_compute_suppression_bits`` with a constant rule type, so that its loop vectorizes."""
    if rule_type == DIOU_RULE:
        return _compute_suppression_bits(
            DIOU_RULE, thresholds, kept_box, density, slot_boxes, block
        )
    if rule_type == ADAPTIVE_RULE:
        return _compute_suppression_bits(
            ADAPTIVE_RULE, thresholds, kept_box, density, slot_boxes, block
        )
    return _compute_suppression_bits(GREEDY_RULE, thresholds, kept_box, density, slot_boxes, block)


@jit_inline
def _compute_suppression_bits(
    rule_type: int,
    thresholds: _Thresholds,
    kept_box: Box,
    density: float,
    slot_boxes: np.ndarray,
    block: int,
) -> np.int64:
    """Return a bit for each lane of ``block``, set if ``kept_box`` suppresses its box."""
    bits = np.uint32(0)
    for lane in range(BLOCK_SIZE):
        box = load_slot_box(slot_boxes, block, lane)
        # These rules ignore the distance argument, so density fills it.
        suppressed = formulas.is_suppressed(rule_type, kept_box, box, density, density, thresholds)
        bits = np.uint32(bits | (np.uint32(suppressed) << np.uint32(lane)))
    return np.int64(bits)


@jit_inline
def _apply_exact_rule(
    rule_type: int,
    thresholds: _Thresholds,
    boxes: np.ndarray,
    features: np.ndarray,
    kept_index: int,
    slot_box_inds: np.ndarray,
    block: int,
    suppressed_bits: int,
) -> int:
    """Clear the bits of boxes that passed the prefilter but that the full rule does not suppress.

    AdaptiveNMS never needs this step, so no density is read.
    """
    pending_bits = suppressed_bits
    density = boxes.dtype.type(0)
    while pending_bits:
        lane = trailing_zeros(pending_bits)
        candidate_index = slot_box_inds[block, lane]
        kept_box = load_box(boxes, kept_index)
        candidate_box = load_box(boxes, candidate_index)
        distance = np.sqrt(compute_squared_distance(features, kept_index, candidate_index))
        is_unsuppressed = not formulas.is_suppressed(
            rule_type, kept_box, candidate_box, density, distance, thresholds
        )
        suppressed_bits ^= is_unsuppressed << lane
        pending_bits &= pending_bits - 1
    return suppressed_bits
