"""Soft suppression on the CPU.

Each kept box immediately decays the active boxes that overlap it, which a spatial hash finds (see
``layout.py``). A max-heap with one entry per block finds the next box to keep. An entry is not
updated when a score in its block decays: scores only decrease, so it remains an upper bound, and is
corrected when it reaches the top of the heap.
"""

from __future__ import annotations

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from mmdet_diou.ops.backends.interface import DecayRule, NMSInput
from mmdet_diou.utils.jit import compile_kernel, jit_inline, jit_internal, to_unsigned

from .arrays import InputArrays, compute_squared_distance, convert_to_arrays, is_input_finite
from .bindings import formulas, load_box
from .layout import (
    BLOCK_SIZE,
    build_layout,
    compute_neighbor_bits,
    find_nearby_blocks,
    split_slot,
)
from .sorting import bucket_by_score, compute_next_prefix_size, count_prefix_buckets

_Parameters = tuple[float, float, float, float, float]  # the argument of decay.compute_decay
_Heap = tuple[np.ndarray, np.ndarray]  # the score and the slot of each entry

_INACTIVE_SCORE = -1  # below every valid min_score


def run_soft_nms(
    rule: DecayRule, nms_input: NMSInput, max_num: int
) -> tuple[Tensor, Tensor] | None:
    """Run soft suppression in one Numba kernel.

    Args:
        rule: How a kept box lowers the score of another.
        nms_input: The validated tensors, with ``N >= 1`` boxes.
        max_num: The maximum number of boxes to keep, from 0 to ``N``.

    Returns:
        The int64 indices of the kept boxes and their descending scores, or ``None`` if an input
        value is not finite or a coordinate reaches ``MAX_COORDINATE`` in magnitude.
    """
    arrays = convert_to_arrays(nms_input)
    keep = np.empty(max_num, np.int64)
    kept_scores = np.empty(max_num, arrays[1].dtype)
    num_kept = _soft_nms_kernel(*rule, *arrays, keep, kept_scores)
    if num_kept < 0:
        return None
    return torch.from_numpy(keep[:num_kept]), torch.from_numpy(kept_scores[:num_kept])


@compile_kernel
def _soft_nms_kernel(
    decay_type: int,
    min_score: float,
    iou_threshold: float,
    sigma: float,
    midpoint: float,
    slope: float,
    embedding_weight: float,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    features: np.ndarray,
    keep: np.ndarray,
    kept_scores: np.ndarray,
) -> int:
    """Write ``keep`` and ``kept_scores``, and return their count, or -1 for non-finite input.

    The length of ``keep`` is ``max_num``. ``labels`` and ``features`` are empty if not used.
    """
    if not is_input_finite(boxes, scores, features):
        return -1
    if len(keep) == 0:
        return 0
    to_box_dtype = boxes.dtype.type
    parameters = (
        to_box_dtype(iou_threshold),
        to_box_dtype(sigma),
        to_box_dtype(midpoint),
        to_box_dtype(slope),
        to_box_dtype(embedding_weight),
    )
    lowest_score = scores.dtype.type(min_score)
    order, bucket_starts = bucket_by_score(scores)

    # A box has no effect until it is kept. So the result for the first buckets is also the full
    # result if its last score exceeds every score in the other buckets. Otherwise retry with more.
    prefix_size = 4 * len(keep)
    while True:
        num_buckets = count_prefix_buckets(bucket_starts, prefix_size)
        num_candidates = bucket_starts[num_buckets]
        cutoff_score = lowest_score
        if num_candidates < len(boxes):
            # The lowest score of the first buckets exceeds every score in the others.
            cutoff_score = max(lowest_score, scores[order[:num_candidates]].min())
        num_kept = _run_soft_suppression(
            (decay_type, parameters, cutoff_score),
            (boxes, scores, labels, features),
            order[:num_candidates],
            keep,
            kept_scores,
        )
        if num_kept == len(keep) or cutoff_score == lowest_score:
            return num_kept
        prefix_size = compute_next_prefix_size(num_candidates, num_kept, len(keep))


@jit_internal
def _run_soft_suppression(
    rule_args: tuple[int, _Parameters, float],
    input_arrays: InputArrays,
    candidate_inds: np.ndarray,
    keep: np.ndarray,
    kept_scores: np.ndarray,
) -> int:
    """Run soft suppression on the boxes in ``candidate_inds``, until ``keep`` is full.

    Args:
        rule_args: The decay type, its parameters, and the score below which a box is dropped.
        input_arrays: The boxes, scores, labels and features of all boxes.
        candidate_inds: The indices of the boxes to process.
        keep: Receives the indices of the kept boxes.
        kept_scores: Receives their decayed scores.

    Returns:
        The number of kept boxes.
    """
    decay_type, parameters, min_score = rule_args
    boxes, scores, labels, features = input_arrays
    zero = boxes.dtype.type(0)
    layout = build_layout(boxes, labels, candidate_inds, zero)
    slot_boxes, slot_labels, slot_box_inds, slot_by_position, active_bits = layout[:5]
    num_blocks = len(active_bits)
    slot_scores = np.full((num_blocks, BLOCK_SIZE), _INACTIVE_SCORE, scores.dtype)
    for position in range(len(candidate_inds)):
        block, lane = split_slot(slot_by_position[position])
        slot_scores[block, lane] = scores[candidate_inds[position]]
        active_bits[block] ^= (slot_scores[block, lane] < min_score) << np.int64(lane)

    heap_scores = np.empty(num_blocks, scores.dtype)
    heap_slots = np.empty(num_blocks, np.int64)
    heap = heap_scores, heap_slots
    box_ind_by_slot = slot_box_inds.reshape(-1)
    for node in range(num_blocks - 1, -1, -1):
        score, slot = _find_best_slot(slot_scores, slot_box_inds, node)
        _sift_down(heap, box_ind_by_slot, node, score, slot)

    nearby_blocks = np.empty(num_blocks + 1, np.uint32)
    last_visits = np.zeros(num_blocks, np.uint32)  # the value of num_kept at a block's last decay
    ious = np.empty(BLOCK_SIZE, boxes.dtype)
    distance = boxes.dtype.type(1)
    num_kept = 0
    while heap_scores[0] >= min_score:
        top_block, top_lane = split_slot(heap_slots[0])
        if slot_scores[top_block, top_lane] == heap_scores[0]:
            kept_index = slot_box_inds[top_block, top_lane]
            keep[num_kept] = kept_index
            kept_scores[num_kept] = heap_scores[0]
            num_kept += 1
            if num_kept == len(keep):
                break
            slot_scores[top_block, top_lane] = _INACTIVE_SCORE
            active_bits[top_block] &= ~(1 << np.int64(top_lane))
            kept_box = load_box(boxes, kept_index)
            label = labels[kept_index] if len(labels) else 0
            for i in range(find_nearby_blocks(layout, kept_box, label, zero, nearby_blocks)):
                block = nearby_blocks[i]
                if last_visits[block] == num_kept:
                    continue
                last_visits[block] = num_kept
                pending_bits = active_bits[block] & compute_neighbor_bits(
                    slot_boxes, slot_labels, block, kept_box, label, zero, ious
                )
                while pending_bits:
                    lane = to_unsigned(trailing_zeros(pending_bits))
                    if len(features):
                        box_index = slot_box_inds[block, lane]
                        distance = np.sqrt(
                            compute_squared_distance(features, kept_index, box_index)
                        )
                    slot_scores[block, lane] *= formulas.compute_decay(
                        decay_type, ious[lane], distance, parameters
                    )
                    is_dropped = slot_scores[block, lane] < min_score
                    active_bits[block] ^= is_dropped << np.int64(lane)
                    pending_bits &= pending_bits - 1
        score, slot = _find_best_slot(slot_scores, slot_box_inds, np.int64(top_block))
        _sift_down(heap, box_ind_by_slot, 0, score, slot)
    return num_kept


@jit_inline
def _find_best_slot(
    slot_scores: np.ndarray, slot_box_inds: np.ndarray, block: int
) -> tuple[float, int]:
    """Return the highest score of ``block`` and its slot, with the lowest box index among ties."""
    best_score = slot_scores[block, 0]
    for lane in range(1, BLOCK_SIZE):
        best_score = formulas.maximum(best_score, slot_scores[block, lane])
    best_key = 2**62
    for lane in range(BLOCK_SIZE):
        key = slot_box_inds[block, lane] * BLOCK_SIZE + lane
        best_key = min(best_key, key if slot_scores[block, lane] == best_score else 2**62)
    return best_score, block * BLOCK_SIZE + best_key % BLOCK_SIZE


@jit_inline
def _sift_down(
    heap: _Heap, box_ind_by_slot: np.ndarray, node: int, score: float, slot: int
) -> None:
    """Replace the entry at ``node`` of the heap, and restore the order of its subtree."""
    heap_scores, heap_slots = heap
    while 2 * node + 1 < len(heap_scores):
        child = 2 * node + 1
        sibling = min(child + 1, len(heap_scores) - 1)
        child += _precedes(
            heap_scores[sibling],
            heap_slots[sibling],
            heap_scores[child],
            heap_slots[child],
            box_ind_by_slot,
        )
        if not _precedes(heap_scores[child], heap_slots[child], score, slot, box_ind_by_slot):
            break
        heap_scores[node] = heap_scores[child]
        heap_slots[node] = heap_slots[child]
        node = child
    heap_scores[node] = score
    heap_slots[node] = slot


@jit_inline
def _precedes(
    score: float, slot: int, other_score: float, other_slot: int, box_ind_by_slot: np.ndarray
) -> bool:
    """Return whether an entry has the higher score, or an equal one and the lower box index."""
    if score == other_score:
        return box_ind_by_slot[slot] < box_ind_by_slot[other_slot]
    return score > other_score
