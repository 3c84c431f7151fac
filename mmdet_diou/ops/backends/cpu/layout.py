"""Copies boxes in the order of the spatial hash, and finds the parts of that copy near a box.

A row of cells (see ``grid.py``) is a contiguous range of the copy. The copy is divided into blocks
of ``BLOCK_SIZE`` boxes, which vectorized code tests at once.

A box has three indices. Its box index is its row in ``boxes``. Its position is its index in
``candidate_inds``. Its slot is its index in the copy, and equals ``block * BLOCK_SIZE + lane``.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmdet_diou.ops.formulas.geometry import Box
from mmdet_diou.utils.jit import jit_inline, jit_internal, to_unsigned

from . import grid
from .bindings import formulas, load_box
from .sorting import counting_sort

BLOCK_SIZE = 16


class BlockLayout(NamedTuple):
    """The copy of the candidates, and its index.

    Attributes:
        slot_boxes: The coordinates, shape ``(num_blocks, 4, BLOCK_SIZE)``, so that one vector load
            reads the same coordinate of adjacent boxes.
        slot_labels: The labels, shape ``(num_blocks, BLOCK_SIZE)``, or empty if there are none.
        slot_box_inds: The box index in each slot, shape ``(num_blocks, BLOCK_SIZE)``.
        slot_by_position: The slot of each entry of ``candidate_inds``.
        active_bits: One word per block and one bit per slot, initially set if the slot has a box.
        cell_starts: The first slot of each hash table entry, then the number of candidates.
        cell_scales: The number of cells per unit of x and per unit of y.
        max_sides: The greatest width and the greatest height of a candidate.
    """

    slot_boxes: np.ndarray
    slot_labels: np.ndarray
    slot_box_inds: np.ndarray
    slot_by_position: np.ndarray
    active_bits: np.ndarray
    cell_starts: np.ndarray
    cell_scales: grid.XYPair
    max_sides: grid.XYPair


@jit_internal
def build_layout(
    boxes: np.ndarray, labels: np.ndarray, candidate_inds: np.ndarray, prefilter_iou: float
) -> BlockLayout:
    """Copy the candidates into slots, in the order of their hash table entries.

    Args:
        boxes: All boxes, shape ``(N, 4)``.
        labels: Their labels, shape ``(N,)``, or empty.
        candidate_inds: The indices of the boxes to copy.
        prefilter_iou: The IoU that a pair must exceed to matter. If it is negative, disjoint boxes
            matter, and a table of one entry makes every search exhaustive.

    Returns:
        The layout.
    """
    num_candidates = len(candidate_inds)
    table_size = 1
    while prefilter_iou >= 0 and table_size < num_candidates:
        table_size *= 2
    cell_scales = grid.compute_cell_scales(boxes, candidate_inds)
    table_inds = np.empty(num_candidates, np.uint32)
    for position in range(num_candidates):
        label = labels[candidate_inds[position]] if len(labels) else 0
        table_inds[position] = grid.hash_box(
            load_box(boxes, candidate_inds[position]), label, cell_scales, table_size
        )
    position_by_slot, cell_starts = counting_sort(table_inds, table_size)

    num_blocks = (num_candidates + BLOCK_SIZE - 1) // BLOCK_SIZE
    slot_boxes = np.zeros((num_blocks, 4, BLOCK_SIZE), boxes.dtype)
    slot_labels = np.zeros((num_blocks if len(labels) else 0, BLOCK_SIZE), np.int64)
    slot_by_position = table_inds  # reuses the array
    slot_box_inds = np.empty((num_blocks, BLOCK_SIZE), np.uint32)
    max_width = max_height = boxes.dtype.type(0)
    for slot in range(num_candidates):
        block, lane = split_slot(slot)
        box_index = candidate_inds[position_by_slot[slot]]
        box = load_box(boxes, box_index)
        slot_by_position[position_by_slot[slot]] = slot
        slot_box_inds[block, lane] = box_index
        for edge in range(4):
            slot_boxes[block, edge, lane] = box[edge]
        if len(labels):
            slot_labels[block, lane] = labels[box_index]
        max_width = formulas.maximum(max_width, box[2] - box[0])
        max_height = formulas.maximum(max_height, box[3] - box[1])
    active_bits = np.empty(num_blocks, np.uint16)
    for block in range(num_blocks):
        active_bits[block] = (1 << min(num_candidates - block * BLOCK_SIZE, BLOCK_SIZE)) - 1
    return BlockLayout(
        slot_boxes,
        slot_labels,
        slot_box_inds,
        slot_by_position,
        active_bits,
        cell_starts,
        cell_scales,
        (max_width, max_height),
    )


@jit_inline
def find_nearby_blocks(
    layout: BlockLayout, box: Box, label: int, prefilter_iou: float, nearby_blocks: np.ndarray
) -> int:
    """List the blocks that can hold an active box whose IoU with ``box`` exceeds a threshold.

    Args:
        layout: The candidates.
        box: ``(x1, y1, x2, y2)``.
        label: The label of ``box``, or 0 if there are no labels.
        prefilter_iou: The threshold.
        nearby_blocks: Receives the block indices. It needs one entry more than there are blocks.

    Returns:
        The number of blocks listed. A block is listed twice if two rows of cells share it.
    """
    active_bits = layout.active_bits
    cell_starts = layout.cell_starts
    num_blocks = len(active_bits)
    table_size = len(cell_starts) - 1
    # An empty box has IoU 0 with every box. Clipping leaves many at the image border.
    if prefilter_iou >= 0 and formulas.compute_area(box) == 0:
        return 0
    max_width, max_height = layout.max_sides
    left, right = grid.compute_cell_range(box, 0, prefilter_iou, max_width, layout.cell_scales)
    top, bottom = grid.compute_cell_range(box, 1, prefilter_iou, max_height, layout.cell_scales)
    count = 0
    # One pass over all blocks is cheaper if the rows would cover as much as the table.
    scan_all_blocks = (bottom - top + 1.0) * (right - left + BLOCK_SIZE) >= table_size
    row = top
    while row <= bottom and not scan_all_blocks:
        first_cell = grid.hash_cell(left, row, label, table_size)
        first_block, stop_block = _compute_block_range(
            cell_starts, first_cell, right - left + 1, num_blocks
        )
        scan_all_blocks = count + stop_block - first_block > num_blocks
        for block in range(first_block, first_block if scan_all_blocks else stop_block):
            wrapped_block = to_unsigned(block - num_blocks if block >= num_blocks else block)
            nearby_blocks[to_unsigned(count)] = wrapped_block
            count += active_bits[wrapped_block] != 0
        row += 1
    if scan_all_blocks:
        count = 0
        for block in range(num_blocks):
            nearby_blocks[to_unsigned(count)] = block
            count += active_bits[block] != 0
    return count


@jit_inline
def split_slot(slot: int) -> tuple[int, int]:
    """Return the block and the lane of ``slot``."""
    return to_unsigned(slot) // to_unsigned(BLOCK_SIZE), to_unsigned(slot) % to_unsigned(BLOCK_SIZE)


@jit_inline
def load_slot_box(slot_boxes: np.ndarray, block: int, lane: int) -> Box:
    """Load the box in one slot as a tuple."""
    return (
        slot_boxes[block, 0, lane],
        slot_boxes[block, 1, lane],
        slot_boxes[block, 2, lane],
        slot_boxes[block, 3, lane],
    )


@jit_inline
def compute_neighbor_bits(
    slot_boxes: np.ndarray,
    slot_labels: np.ndarray,
    block: int,
    box: Box,
    label: int,
    iou_threshold: float,
    ious: np.ndarray,
) -> int:
    """Return a bit for each lane of ``block`` with ``label`` and an IoU above ``iou_threshold``.

    ``ious`` receives the IoU of ``box`` with every lane.
    """
    bits = np.uint32(0)
    for lane in range(BLOCK_SIZE):
        iou, _ = formulas.compute_iou_and_union(box, load_slot_box(slot_boxes, block, lane))
        ious[lane] = iou
        bits = np.uint32(bits | (np.uint32(iou > iou_threshold) << np.uint32(lane)))
    if len(slot_labels):
        return int(np.int64(bits)) & compute_label_match_bits(slot_labels, block, label)
    return int(np.int64(bits))


@jit_inline
def compute_label_match_bits(slot_labels: np.ndarray, block: int, label: int) -> int:
    """Return a bit for each lane of ``block``, set if its box has ``label``."""
    bits = 0
    for lane in range(BLOCK_SIZE):
        bits |= (slot_labels[block, lane] == label) << lane
    return bits


@jit_inline
def _compute_block_range(
    cell_starts: np.ndarray, first_cell: int, num_cells: int, num_blocks: int
) -> tuple[int, int]:
    """Return the half-open range of blocks that covers ``num_cells`` consecutive table entries.

    If the entries wrap around the end of the table, the range extends past ``num_blocks``, and the
    caller must wrap the block indices.
    """
    table_size = len(cell_starts) - 1
    first_block = cell_starts[first_cell] // BLOCK_SIZE
    stop_cell = first_cell + num_cells
    if stop_cell > table_size:
        stop_slot = cell_starts[stop_cell - table_size]
        return first_block, num_blocks + (stop_slot + BLOCK_SIZE - 1) // BLOCK_SIZE
    return first_block, (cell_starts[stop_cell] + BLOCK_SIZE - 1) // BLOCK_SIZE
