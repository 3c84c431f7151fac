"""Greedy NMS on CUDA, with memory linear in the number of boxes and one host synchronization.

The boxes are sorted by descending score and split into chunks of ``CHUNK_SIZE``, and each chunk
into tiles of ``TILE_SIZE``. Two kernels run for each chunk:

1. ``compare_kernel`` runs all pair tests in parallel: between the boxes of the chunk, and between
   those and the boxes kept from earlier chunks.
2. ``resolve_keep_kernel``, a single program, reads only those results, decides tile by tile which
   boxes are kept, and appends them to ``keep``.

The kernels communicate through these int64 tensors, which stay on the GPU until the last chunk:

- ``state[0]`` is the number of boxes kept so far.
- ``state[1]`` is 1 if an input value is not finite.
- ``state[2 + r]`` is 1 if a box kept from an earlier chunk suppresses the box of rank ``r``.
- Bit ``k`` of ``words[t, c]`` is set if box ``k`` of tile ``t``, if kept, suppresses box ``c`` of
  the current chunk.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmdet_diou.ops.backends.interface import NMSInput, SuppressionRule

from .bindings import compute_sqrt, formulas, launch_kernel, load_box
from .checks import is_input_finite, reduce_any
from .sorting import argsort_descending

TILE_SIZE = 64  # one bit of an int64 word per box
CHUNK_SIZE = 4096
MAX_KEPT_PROGRAMS_PER_TILE = 64  # programs that test one tile against the boxes kept so far
COMPARE_NUM_WARPS = 8
RESOLVE_NUM_WARPS = 8


def run_nms(rule: SuppressionRule, nms_input: NMSInput, max_num: int) -> Tensor | None:
    """Run greedy NMS with two kernel launches per chunk of boxes.

    Args:
        rule: When a kept box suppresses another.
        nms_input: The validated tensors, with ``N >= 1`` boxes.
        max_num: The maximum number of boxes to keep, from 0 to ``N``.

    Returns:
        The int64 indices of the kept boxes by descending score, or ``None`` if an input value is
        not finite or a coordinate reaches ``MAX_COORDINATE`` in magnitude.
    """
    boxes, scores, labels, features = nms_input
    num_boxes = boxes.shape[0]
    order = argsort_descending(scores)
    thresholds = _get_threshold_tensor(rule, boxes.dtype, boxes.device)
    keep = order.new_empty(max(max_num, 1))
    state = order.new_zeros(2 + num_boxes)
    words = order.new_empty(CHUNK_SIZE // TILE_SIZE, CHUNK_SIZE)
    feature_dim = 0 if features is None else features.shape[1]

    for start in range(0, num_boxes, CHUNK_SIZE):
        stop = min(start + CHUNK_SIZE, num_boxes)
        num_tiles = -((start - stop) // TILE_SIZE)
        # The host does not know the number kept so far, only this upper bound on it.
        num_kept_programs = min(-(-min(start, max_num) // TILE_SIZE), MAX_KEPT_PROGRAMS_PER_TILE)
        chunk_args = order, words, keep, state, start, stop, max_num, TILE_SIZE, CHUNK_SIZE
        input_args = boxes, scores, labels, features, thresholds, rule.rule_type, feature_dim
        launch_kernel(
            compare_kernel,
            (num_tiles, num_tiles + num_kept_programs),
            *chunk_args,
            *input_args,
            num_warps=COMPARE_NUM_WARPS,
        )
        launch_kernel(resolve_keep_kernel, (1,), *chunk_args, num_warps=RESOLVE_NUM_WARPS)

    num_kept, has_nonfinite = state[:2].tolist()
    return None if has_nonfinite else keep[:num_kept]


@lru_cache(maxsize=256)
def _get_threshold_tensor(
    rule: SuppressionRule, dtype: torch.dtype, device: torch.device
) -> Tensor:
    # Passed as scalar arguments, float64 thresholds would be rounded to float32.
    return torch.tensor(rule.thresholds, dtype=dtype, device=device)


@triton.jit
def _compute_suppression_matrix(
    pointers: tl.tensor,
    suppressor_inds: tl.tensor,
    candidate_inds: tl.tensor,
    RULE_TYPE: tl.constexpr,
    FEATURE_DIM: tl.constexpr,
) -> tl.tensor:
    """Return a matrix, true at ``[i, j]`` if suppressor ``i`` would suppress candidate ``j``.

    An index of -1 is padding. The full rule is evaluated only if some pair has the same label and
    an IoU above the prefilter IoU, which is ``thresholds[4]``.
    """
    boxes, labels, features, thresholds = pointers
    row = suppressor_inds[:, None]
    column = candidate_inds[None, :]
    row_box = load_box(boxes, row, row >= 0)
    column_box = load_box(boxes, column, column >= 0)
    iou, _union = formulas.compute_iou_and_union(row_box, column_box)
    matrix = (row >= 0) & (column >= 0) & (iou > tl.load(thresholds + 4))
    if labels is not None:
        matrix &= tl.load(labels + row, row >= 0, 0) == tl.load(labels + column, column >= 0, 0)

    if reduce_any(matrix):
        density = tl.zeros_like(row_box[0])
        squared_distance = tl.zeros_like(iou)
        if RULE_TYPE == formulas.ADAPTIVE_RULE:
            density = tl.load(features + row, row >= 0, 0.0)
        elif RULE_TYPE == formulas.FEATURE_RULE:
            for dim in range(FEATURE_DIM):
                row_feature = tl.load(features + row * FEATURE_DIM + dim, row >= 0, 0.0)
                column_feature = tl.load(features + column * FEATURE_DIM + dim, column >= 0, 0.0)
                squared_distance += (row_feature - column_feature) * (row_feature - column_feature)
        rule_thresholds = (
            tl.load(thresholds),
            tl.load(thresholds + 1),
            tl.load(thresholds + 2),
            tl.load(thresholds + 3),
        )
        matrix &= formulas.is_suppressed(
            RULE_TYPE, row_box, column_box, density, compute_sqrt(squared_distance), rule_thresholds
        )
    return matrix


@triton.jit
def _pack_bits(flags: tl.tensor, bit_index: tl.tensor) -> tl.tensor:
    """Pack ``flags`` along axis 0 into int64 words, each flag at its ``bit_index``."""
    return tl.sum(flags.to(tl.int64) << bit_index.to(tl.int64), axis=0)


@triton.jit(do_not_specialize=['start', 'stop', 'max_num'])
def compare_kernel(
    order: tl.tensor,
    words: tl.tensor,
    keep: tl.tensor,
    state: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    max_num: tl.tensor,
    TILE_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    boxes: tl.tensor,
    scores: tl.tensor,
    labels: tl.tensor,
    features: tl.tensor,
    thresholds: tl.tensor,
    RULE_TYPE: tl.constexpr,
    FEATURE_DIM: tl.constexpr,
) -> None:
    """Run the pair tests of the chunk ``order[start:stop]``.

    Program ``(i, j)`` tests whether the boxes of tile ``i`` are suppressed:

    - If ``j <= i``, by the boxes of tile ``j``. It writes the result to ``words``. Program
      ``(i, i)`` also checks that the tile's input values are finite.
    - If ``j >= num_tiles``, by boxes kept from earlier chunks. These programs divide ``keep`` among
      them, ``TILE_SIZE`` entries at a time, and write the result to ``state``.

    The other programs do nothing, and all skip the pair tests once ``max_num`` boxes are kept.
    """
    tile_index = tl.program_id(0)
    other_index = tl.program_id(1)
    num_tiles = tl.num_programs(0)
    lane = tl.arange(0, TILE_SIZE)
    chunk_index = tile_index * TILE_SIZE + lane
    box_inds = tl.load(order + start + chunk_index, start + chunk_index < stop, -1)
    # Programs may write the same entry of state concurrently, which is safe because all write 1.
    if other_index == tile_index:
        tl.store(
            state + 1,
            1,
            reduce_any(~is_input_finite(boxes, scores, features, box_inds, FEATURE_DIM, 32)),
        )

    num_kept = tl.load(state)
    if (num_kept < max_num) & (other_index <= tile_index):
        other_chunk_index = other_index * TILE_SIZE + lane
        other_box_inds = tl.load(
            order + start + other_chunk_index, start + other_chunk_index < stop, -1
        )
        matrix = _compute_suppression_matrix(
            (boxes, labels, features, thresholds), other_box_inds, box_inds, RULE_TYPE, FEATURE_DIM
        )
        matrix &= other_chunk_index[:, None] < chunk_index[None, :]
        tl.store(words + other_index * CHUNK_SIZE + chunk_index, _pack_bits(matrix, lane[:, None]))
    if (num_kept < max_num) & (other_index >= num_tiles):
        keep_offset = (other_index - num_tiles) * TILE_SIZE
        while keep_offset < num_kept:
            kept_inds = tl.load(keep + keep_offset + lane, keep_offset + lane < num_kept, -1)
            suppressed = reduce_any(
                _compute_suppression_matrix(
                    (boxes, labels, features, thresholds),
                    kept_inds,
                    box_inds,
                    RULE_TYPE,
                    FEATURE_DIM,
                ),
                0,
            )
            tl.store(state + 2 + start + chunk_index, 1, suppressed)
            keep_offset += (tl.num_programs(1) - num_tiles) * TILE_SIZE


@triton.jit(do_not_specialize=['start', 'stop', 'max_num'])
def resolve_keep_kernel(
    order: tl.tensor,
    words: tl.tensor,
    keep: tl.tensor,
    state: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    max_num: tl.tensor,
    TILE_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Decide which boxes of the chunk ``order[start:stop]`` are kept, and append them to ``keep``.

    One program visits the tiles in order. A box is active if no box kept from an earlier chunk or
    tile suppresses it. It is kept if it is active and no kept box of its tile suppresses it.
    """
    lane = tl.arange(0, TILE_SIZE)
    all_tiles = tl.arange(0, CHUNK_SIZE // TILE_SIZE)[:, None]
    kept_words = tl.zeros((CHUNK_SIZE // TILE_SIZE, 1), tl.int64)  # the kept boxes of each tile
    num_kept = tl.load(state)
    tile_index = tl.zeros_like(start)
    while (start + tile_index * TILE_SIZE < stop) & (num_kept < max_num):
        chunk_index = tile_index * TILE_SIZE + lane
        in_bounds = start + chunk_index < stop
        box_inds = tl.load(order + start + chunk_index, in_bounds)
        suppressed = tl.load(state + 2 + start + chunk_index, in_bounds, 1)
        suppressor_mask = tl.load(words + tile_index * CHUNK_SIZE + chunk_index)
        earlier_words = tl.load(
            words + all_tiles * CHUNK_SIZE + chunk_index, all_tiles < tile_index, 0
        )
        is_active = (suppressed == 0) & ~reduce_any((earlier_words & kept_words) != 0, 0)

        # Iterate to the fixed point. After k iterations the first k bits are final, so the loop
        # ends within TILE_SIZE iterations on any input.
        keep_mask = is_active
        keep_word = _pack_bits(is_active, lane)
        previous_word = ~keep_word
        while keep_word != previous_word:
            keep_mask = is_active & ((suppressor_mask & keep_word) == 0)
            previous_word = keep_word
            keep_word = _pack_bits(keep_mask, lane)

        output_index = num_kept + tl.cumsum(keep_mask.to(tl.int32), axis=0) - 1
        tl.store(keep + output_index, box_inds, keep_mask & (output_index < max_num))
        num_kept = tl.minimum(num_kept + tl.sum(keep_mask.to(tl.int32)), max_num)
        kept_words = tl.where(all_tiles == tile_index, keep_word, kept_words)
        tile_index += 1
    tl.debug_barrier()  # wait until every thread has read the previous state[0]
    tl.store(state, num_kept)
