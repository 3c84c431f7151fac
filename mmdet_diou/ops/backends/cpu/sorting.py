"""A two-stage sort by descending score, which never fully sorts the boxes that NMS suppresses.

First, ``bucket_by_score`` distributes all boxes into buckets of equal score range, in linear time.
Second, when NMS reaches a bucket, ``sort_bucket`` sorts only those of its boxes that are not yet
suppressed. Both stages are stable, so the lower index comes first among equal scores.
"""

from __future__ import annotations

import numpy as np

from mmdet_diou.utils.jit import jit_inline, jit_internal, to_unsigned

_BOXES_PER_BUCKET = 8
_MAX_INSERTION_SORT_SIZE = 48
_DIGIT_BITS = 8
_DIGIT_MASK = (1 << _DIGIT_BITS) - 1


@jit_internal
def counting_sort(keys: np.ndarray, num_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort small unsigned integers stably, in linear time.

    Args:
        keys: Values in ``range(num_keys)``, shape ``(N,)``.
        num_keys: The number of possible values.

    Returns:
        ``order``, shape ``(N,)``, and ``key_starts``, shape ``(num_keys + 1,)``. The indices whose
        key is ``k`` are ``order[key_starts[k] : key_starts[k + 1]]``.
    """
    key_starts = np.zeros(num_keys + 1, np.uint32)
    for i in range(len(keys)):
        key_starts[keys[i]] += 1
    total = 0
    for key in range(num_keys + 1):
        total += key_starts[key]
        key_starts[key] = total
    order = np.empty(len(keys), np.uint32)
    for i in range(len(keys) - 1, -1, -1):
        key = keys[to_unsigned(i)]
        key_starts[key] -= 1
        order[key_starts[key]] = i
    return order, key_starts


@jit_internal
def bucket_by_score(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group scores into buckets of equal range, starting with the highest scores.

    Args:
        scores: Finite scores, shape ``(N,)`` with ``N >= 1``.

    Returns:
        ``order`` and ``bucket_starts``. The indices in bucket ``k``, in ascending order, are
        ``order[bucket_starts[k] : bucket_starts[k + 1]]``.
    """
    # Compare the scores as integers, because LLVM does not vectorize a floating-point minimum.
    min_bits = max_bits = _to_ordered_bits(scores[0])
    for i in range(len(scores)):
        bits = _to_ordered_bits(scores[i])
        min_bits = min(min_bits, bits)
        max_bits = max(max_bits, bits)
    # Halving keeps the difference of two scores from overflowing.
    half_max = _from_ordered_bits(max_bits) / 2
    half_min = _from_ordered_bits(min_bits) / 2
    last_bucket = len(scores) // _BOXES_PER_BUCKET
    scale = last_bucket / max(half_max - half_min, 1e-200)
    bucket_inds = np.empty(len(scores), np.uint32)
    for i in range(len(scores)):
        bucket_inds[i] = min(int((half_max - np.float64(scores[i]) / 2) * scale), last_bucket)
    return counting_sort(bucket_inds, last_bucket + 1)


@jit_inline
def count_prefix_buckets(bucket_starts: np.ndarray, prefix_size: int) -> int:
    """Count the first buckets that hold ``prefix_size`` boxes, or all if that is half or more."""
    num_boxes = bucket_starts[-1]
    min_candidates = prefix_size if 2 * prefix_size < num_boxes else num_boxes
    num_buckets = 0
    while bucket_starts[num_buckets] < min_candidates:
        num_buckets += 1
    return num_buckets


@jit_inline
def compute_next_prefix_size(num_candidates: int, num_kept: int, max_num: int) -> int:
    """Extrapolate from the fraction kept so far, with a 50% margin, and at least double."""
    return max(2 * num_candidates, 3 * num_candidates * max_num // (2 * num_kept))


@jit_inline
def sort_bucket(
    positions: np.ndarray, count: int, candidate_inds: np.ndarray, scores: np.ndarray
) -> None:
    """Sort ``positions[:count]`` in place, stably, by descending score.

    A small bucket uses insertion sort, and a large one radix sort.

    Args:
        positions: Indices into ``candidate_inds``.
        count: The number of entries to sort.
        candidate_inds: Indices into ``scores``.
        scores: The scores of all boxes, shape ``(N,)``.
    """
    if count > _MAX_INSERTION_SORT_SIZE:
        _radix_sort(positions, count, candidate_inds, scores)
        return
    for i in range(1, count):
        position = positions[i]
        index = i
        while (
            index
            and scores[candidate_inds[positions[index - 1]]] < scores[candidate_inds[position]]
        ):
            positions[index] = positions[index - 1]
            index -= 1
        positions[index] = position


@jit_internal
def _radix_sort(
    positions: np.ndarray, count: int, candidate_inds: np.ndarray, scores: np.ndarray
) -> None:
    """Sort ``positions[:count]`` by descending score, least significant digit first."""
    varying_bits = 0  # bits that are equal in all keys need no sorting pass
    for i in range(count):
        key = _compute_descending_key(scores[candidate_inds[positions[i]]])
        varying_bits |= key ^ _compute_descending_key(scores[candidate_inds[positions[0]]])
    digits = np.empty(count, np.uint32)
    previous_positions = np.empty(count, np.uint32)
    shift = 0
    while shift < 64:
        if not (varying_bits >> shift) & 1:
            shift += 1
            continue
        for i in range(count):
            previous_positions[i] = positions[i]
            key = _compute_descending_key(scores[candidate_inds[positions[i]]])
            digits[i] = (key >> shift) & _DIGIT_MASK
        permutation, _ = counting_sort(digits, np.int64(1 << _DIGIT_BITS))
        for i in range(count):
            positions[i] = previous_positions[permutation[i]]
        shift += _DIGIT_BITS


@jit_inline
def _compute_descending_key(score: float) -> int:
    """Map a score to a key that, read as unsigned, decreases as the score increases."""
    return _to_ordered_bits(score) ^ 0x7FFF_FFFF_FFFF_FFFF


@jit_inline
def _to_ordered_bits(value: float) -> int:
    """Map a float to an int64, preserving order."""
    # Adding 0.0 turns -0.0 into 0.0.
    return _flip_if_negative(np.float64(value + 0.0).view(np.int64))


@jit_inline
def _from_ordered_bits(bits: int) -> float:
    """Invert ``_to_ordered_bits``."""
    return np.int64(_flip_if_negative(bits)).view(np.float64)


@jit_inline
def _flip_if_negative(bits: int) -> int:
    """Invert all bits but the sign of a negative value, since floats store sign and magnitude."""
    return bits ^ ((bits >> 63) & 0x7FFF_FFFF_FFFF_FFFF)
