"""A stable sort by descending score that uses NumPy's vectorized, unstable sort."""

from __future__ import annotations

import numpy as np

_MIN_VECTORIZED_SIZE = 256


def argsort_descending(scores: np.ndarray) -> np.ndarray:
    """Return ``np.argsort(-scores, kind='stable')`` for ``scores`` of shape ``(N,)``."""
    negated = 0 - scores  # unlike `-scores`, it has no -0.0
    if scores.dtype.kind != 'f' or not _MIN_VECTORIZED_SIZE <= len(scores) < 2**32:
        return np.argsort(negated, kind='stable')
    with np.errstate(over='ignore'):
        rounded = negated.astype(np.float32) + np.float32(0)
    if np.isnan(rounded).any():
        return np.argsort(negated, kind='stable')
    # Each key is distinct. Its upper half orders the scores, and its lower half is the index.
    bits = rounded.view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFF_FFFF)).astype(np.int64)
    keys <<= 32
    keys |= np.arange(len(keys))
    keys.sort()
    order = keys & 0xFFFF_FFFF
    if scores.itemsize > 4:
        # Only scores that rounding has made equal are out of order, which a merge sort fixes fast.
        order = order[np.argsort(negated[order], kind='stable')]
    return order
