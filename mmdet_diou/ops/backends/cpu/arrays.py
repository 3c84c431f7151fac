"""The input arrays of the NMS kernels, and the checks and distances that are computed on them."""

from __future__ import annotations

import numpy as np

from mmdet_diou.ops.backends.interface import NMSInput
from mmdet_diou.ops.formulas.geometry import MAX_COORDINATE
from mmdet_diou.utils.jit import jit_inline_reassoc, jit_internal

# Empty arrays replace None, so that one compiled signature serves every rule.
_NO_LABELS = np.empty(0, np.int64)
_NO_FEATURES: dict[int, np.ndarray] = {  # by itemsize
    4: np.empty((0, 0), np.float32),
    8: np.empty((0, 0), np.float64),
}

InputArrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def convert_to_arrays(nms_input: NMSInput) -> InputArrays:
    """View the boxes, scores, labels and features as arrays. An absent one is empty."""
    boxes, scores, labels, features = nms_input
    boxes_array = boxes.numpy()
    return (
        boxes_array,
        scores.numpy(),
        _NO_LABELS if labels is None else labels.numpy(),
        _NO_FEATURES[boxes_array.itemsize] if features is None else features.numpy(),
    )


@jit_internal
def is_input_finite(boxes: np.ndarray, scores: np.ndarray, features: np.ndarray) -> bool:
    """Return whether all values are finite and all coordinates are in range."""
    return (
        _is_bounded(boxes.reshape(-1), boxes.dtype.type(MAX_COORDINATE))
        and _is_bounded(scores, scores.dtype.type(np.inf))
        and _is_bounded(features.reshape(-1), features.dtype.type(np.inf))
    )


@jit_internal
def _is_bounded(values: np.ndarray, bound: float) -> bool:
    """Return whether every magnitude is less than ``bound``. A NaN fails the test."""
    all_in_range = True
    for i in range(len(values)):
        all_in_range &= abs(values[i]) < bound
    return all_in_range


@jit_inline_reassoc
def compute_squared_distance(features: np.ndarray, index_a: int, index_b: int) -> float:
    """Compute the squared Euclidean distance between two rows of ``features``."""
    total = features.dtype.type(0)
    dim = features.shape[1]
    # Special case for the default embedding size: with a constant bound, the loop compiles to a few
    # vector instructions.
    if dim == 32:
        for i in range(32):
            total += (features[index_a, i] - features[index_b, i]) ** 2
        return total
    for i in range(dim):
        total += (features[index_a, i] - features[index_b, i]) ** 2
    return total
