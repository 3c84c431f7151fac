"""Box voting on the CPU. A spatial hash (see ``layout.py``) finds the boxes near each kept one."""

from __future__ import annotations

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from mmdet_diou.ops.backends.interface import NMSInput
from mmdet_diou.utils.jit import compile_kernel

from .arrays import convert_to_arrays, is_input_finite
from .bindings import load_box
from .layout import (
    BLOCK_SIZE,
    build_layout,
    compute_neighbor_bits,
    find_nearby_blocks,
)


def vote_boxes(nms_input: NMSInput, keep: Tensor, iou_threshold: float) -> Tensor | None:
    """Run box voting in one Numba kernel.

    Args:
        nms_input: The validated tensors of ``N`` boxes.
        keep: The int64 indices of the boxes to refine, shape ``(K,)``.
        iou_threshold: The IoU above which a box takes part in a kept box's mean.

    Returns:
        The refined boxes, shape ``(K, 4)``, or ``None`` if an input value is not finite, a
        coordinate reaches ``MAX_COORDINATE`` in magnitude, or an index is out of range.
    """
    arrays = convert_to_arrays(nms_input)
    voted_boxes = np.empty((keep.shape[0], 4), arrays[0].dtype)
    is_valid = _voting_kernel(iou_threshold, *arrays, keep.numpy(), voted_boxes)
    return torch.from_numpy(voted_boxes) if is_valid else None


@compile_kernel
def _voting_kernel(
    iou_threshold: float,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    features: np.ndarray,
    keep: np.ndarray,
    voted_boxes: np.ndarray,
) -> bool:
    """Write ``voted_boxes``, and return whether the input is valid."""
    if not is_input_finite(boxes, scores, features):
        return False
    threshold = boxes.dtype.type(iou_threshold)
    layout = build_layout(boxes, labels, np.arange(len(boxes), dtype=np.uint32), threshold)
    slot_boxes, slot_labels, slot_box_inds, _, active_bits = layout[:5]
    nearby_blocks = np.empty(len(active_bits) + 1, np.uint32)
    last_visits = np.full(len(active_bits), -1)  # the last row of keep that read each block
    ious = np.empty(BLOCK_SIZE, boxes.dtype)
    offset_sums = np.empty(4, np.float64)
    for row in range(len(keep)):
        if not 0 <= keep[row] < len(boxes):
            return False
        kept_box = load_box(boxes, keep[row])
        label = labels[keep[row]] if len(labels) else 0
        weight_sum = 0.0
        offset_sums[:] = 0
        for i in range(find_nearby_blocks(layout, kept_box, label, threshold, nearby_blocks)):
            block = nearby_blocks[i]
            if last_visits[block] == row:
                continue
            last_visits[block] = row
            pending_bits = active_bits[block] & compute_neighbor_bits(
                slot_boxes, slot_labels, block, kept_box, label, threshold, ious
            )
            while pending_bits:
                box_index = slot_box_inds[block, trailing_zeros(pending_bits)]
                weight = np.float64(scores[box_index]) ** 2
                weight_sum += weight
                for edge in range(4):
                    offset_sums[edge] += weight * (boxes[box_index, edge] - kept_box[edge])
                pending_bits &= pending_bits - 1
        for edge in range(4):
            mean_offset = offset_sums[edge] / weight_sum if weight_sum > 0 else 0.0
            voted_boxes[row, edge] = kept_box[edge] + mean_offset
    return True
