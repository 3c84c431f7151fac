"""A spatial hash of box centers, with which NMS finds the boxes that can overlap a given box.

The plane is divided into equal cells, and each box belongs to the cell that contains its center.
Cell ``(column, row)`` maps to entry ``(column + hash(row, label)) % table_size`` of a hash table.
Adjacent cells of a row therefore have adjacent entries, and can be scanned as one range. The size
of the table depends only on the number of boxes, however far apart they are. A hash collision adds
boxes to test, which costs time but never changes the result.
"""

from __future__ import annotations

import math

import numpy as np

from mmdet_diou.ops.formulas.geometry import Box
from mmdet_diou.utils.jit import jit_inline, jit_internal

from .bindings import formulas, load_box

XYPair = tuple[float, float]

_MAX_SAMPLE_SIZE = 32
_MAX_CELL_INDEX = 2.0**40  # clamping to this prevents integer overflow


@jit_internal
def compute_cell_scales(boxes: np.ndarray, candidate_inds: np.ndarray) -> XYPair:
    """Choose cells that are half as wide as a typical box, and equally tall.

    The typical size is the geometric mean over at most ``_MAX_SAMPLE_SIZE`` boxes.

    Args:
        boxes: All boxes, shape ``(N, 4)``.
        candidate_inds: The indices of the boxes in the grid.

    Returns:
        The number of cells per unit of x and per unit of y.
    """
    log_width_sum = log_height_sum = sample_size = 0.0
    for i in range(0, len(candidate_inds), len(candidate_inds) // _MAX_SAMPLE_SIZE + 1):
        width, height = formulas.compute_box_size(load_box(boxes, candidate_inds[i]))
        if width > 0 and height > 0:
            log_width_sum += math.log(width)
            log_height_sum += math.log(height)
            sample_size += 1
    sample_size = max(sample_size, 1)
    scale_x = min(2 * math.exp(-log_width_sum / sample_size), 1e30)
    scale_y = min(math.exp(-log_height_sum / sample_size), 1e30)
    return scale_x, scale_y


@jit_inline
def hash_box(box: Box, label: int, cell_scales: XYPair, table_size: int) -> int:
    """Find the hash table entry of the cell that contains the center of ``box``.

    Args:
        box: ``(x1, y1, x2, y2)``.
        label: The class label of the box.
        cell_scales: The number of cells per unit of x and per unit of y.
        table_size: The number of entries, a power of two.

    Returns:
        The index of the entry.
    """
    column = _compute_cell_index(_compute_center(box, 0), cell_scales[0])
    row = _compute_cell_index(_compute_center(box, 1), cell_scales[1])
    return hash_cell(column, row, label, table_size)


@jit_inline
def hash_cell(column: int, row: int, label: int, table_size: int) -> int:
    """Find the hash table entry of a cell.

    Args:
        column: The index of the cell along x.
        row: The index of the cell along y.
        label: The class label. Each label has a separate grid in the same table.
        table_size: The number of entries, a power of two.

    Returns:
        The index of the entry.
    """
    # A multiplicative hash: the products overflow int64 on purpose.
    row_offset = ((row + label * 0x1F3D_5B79) * 0x61C8_8646_80B5_83EB) >> 32
    return (column + row_offset) & (table_size - 1)


@jit_inline
def compute_cell_range(
    box: Box, axis: int, prefilter_iou: float, max_side: float, cell_scales: XYPair
) -> tuple[int, int]:
    """Find the cells on one axis whose boxes can overlap ``box`` by more than ``prefilter_iou``.

    Args:
        box: ``(x1, y1, x2, y2)``.
        axis: 0 for x, 1 for y.
        prefilter_iou: The IoU that a pair must exceed. A negative value is treated as 0.
        max_side: The greatest length along ``axis`` of any box in the grid.
        cell_scales: The number of cells per unit of x and per unit of y.

    Returns:
        The indices of the first and the last cell, inclusive.
    """
    side = max(np.float64(box[axis + 2]) - box[axis], 0.0)
    center = _compute_center(box, axis)
    # The IoU of two boxes is at most the 1-D IoU of their intervals on one axis. For that to exceed
    # t, the neighbor's side must be less than side / t, and the distance between the centers less
    # than (side + neighbor_side) / 2 * (1 - t) / (1 + t). The constants add a margin for rounding.
    min_iou = 0.999 * max(prefilter_iou, 0.0)
    max_neighbor_side = min(max_side, side / min_iou) if min_iou > 0 else max_side
    max_distance = 1.001 * (side + max_neighbor_side) / 2 * (1 - min_iou) / (1 + min_iou)
    search_radius = max_distance + 1e-15 * abs(center)
    first_cell = _compute_cell_index(center - search_radius, cell_scales[axis])
    last_cell = _compute_cell_index(center + search_radius, cell_scales[axis])
    return first_cell, last_cell


@jit_inline
def _compute_center(box: Box, axis: int) -> float:
    return (np.float64(box[axis]) + box[axis + 2]) / 2


@jit_inline
def _compute_cell_index(coordinate: float, scale: float) -> int:
    return math.floor(
        formulas.minimum(formulas.maximum(coordinate * scale, -_MAX_CELL_INDEX), _MAX_CELL_INDEX)
    )
