"""Top-k selection from millions of values in one vectorized pass."""

from __future__ import annotations

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from mmdet_diou.utils.jit import compile_kernel, jit_inline, to_unsigned

_BLOCK_SIZE = 32
_BUFFER_FACTOR = 4  # the size of the index buffer, as a multiple of max_num


def find_topk_above_threshold(values: np.ndarray, threshold: float, max_num: int) -> np.ndarray:
    """Find the largest values that exceed a threshold.

    The scan collects indices in a buffer. When the buffer fills, only the best ``max_num`` stay,
    and the smallest of their values becomes the threshold for the rest of the scan.

    Args:
        values: Floating-point values, shape ``(N,)``. A NaN is never selected.
        threshold: The value that a result must exceed.
        max_num: The maximum number of results, at least 1.

    Returns:
        The int64 indices of at most ``max_num`` values, sorted by descending value. The order and
        choice among equal values are unspecified.
    """
    indices = np.empty(_BUFFER_FACTOR * min(max_num, len(values)) + _BLOCK_SIZE, np.int64)
    start = count = 0
    while start < len(values):
        start, count = _scan_kernel(values, values.dtype.type(threshold), start, indices, count)
        if count > max_num:
            num_dropped = count - max_num
            top_positions = np.argpartition(values[indices[:count]], num_dropped)[num_dropped:]
            indices[:max_num] = indices[top_positions]
            count = max_num
            threshold = values[indices[0]]  # argpartition puts the smallest of these first
    return indices[(-values[indices[:count]]).argsort()]


@compile_kernel
def _scan_kernel(
    values: np.ndarray, threshold: float, start: int, indices: np.ndarray, count: int
) -> tuple[int, int]:
    """Append to ``indices[:count]`` the indices of values above ``threshold``, from ``start`` on.

    Stops at the end of ``values``, or when another block could overflow ``indices``. Returns the
    new ``start`` and ``count``.
    """
    while start < len(values) and count + _BLOCK_SIZE <= len(indices):
        stop = min(start + _BLOCK_SIZE, len(values))
        # Both branches run the same loop, which vectorizes only if its length is a constant.
        if stop - start == _BLOCK_SIZE:
            pending_bits = _compute_threshold_bits(values, threshold, start, _BLOCK_SIZE)
        else:
            pending_bits = _compute_threshold_bits(values, threshold, start, stop - start)
        while pending_bits:
            indices[count] = start + trailing_zeros(pending_bits)
            count += 1
            pending_bits &= pending_bits - 1
        start = stop
    return start, count


@jit_inline
def _compute_threshold_bits(
    values: np.ndarray, threshold: float, start: int, length: int
) -> np.int64:
    """Return a bit for each of ``values[start : start + length]``, set if above ``threshold``."""
    bits = np.uint32(0)
    for lane in range(length):
        bits = np.uint32(
            bits | np.uint32(values[to_unsigned(start + lane)] > threshold) << np.uint32(lane)
        )
    return np.int64(bits)
