"""A stable sort by descending score on CUDA."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmdet_diou.ops.backends import eager

from .bindings import launch_kernel

# Up to this many scores, comparing every pair in one launch is faster than PyTorch's sort.
MAX_PAIRWISE_SORT_SIZE = 16_384
BLOCK_ROWS = 16
BLOCK_COLUMNS = 512


def argsort_descending(scores: Tensor) -> Tensor:
    """Sort scores in descending order, with the lower index first among ties.

    Args:
        scores: Floating-point scores, shape ``(N,)``.

    Returns:
        The int64 indices that sort ``scores``, shape ``(N,)``.
    """
    num_scores = scores.shape[0]
    if num_scores > MAX_PAIRWISE_SORT_SIZE:
        return eager.argsort_descending(scores)
    order = scores.new_empty(num_scores, dtype=torch.int64)
    launch_kernel(
        rank_kernel,
        (-(-num_scores // BLOCK_ROWS),),
        scores,
        order,
        num_scores,
        BLOCK_ROWS,
        BLOCK_COLUMNS,
    )
    return order


@triton.jit
def _load_scores(scores: tl.tensor, index: tl.tensor, num_scores: tl.tensor) -> tl.tensor:
    """Load ``scores[index]``, with -inf for an index past the end."""
    values = tl.load(scores + index, index < num_scores, -float('inf'))
    # Replace NaN, so that the ranks are distinct and every entry of order is written.
    return tl.where(values == values, values, 0.0)


@triton.jit(do_not_specialize=['num_scores'])
def rank_kernel(
    scores: tl.tensor,
    order: tl.tensor,
    num_scores: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Write the indices that sort ``scores`` to ``order``, by comparing every pair.

    The rank of a score is the number of scores that are greater, or equal and at a lower index.
    Each program ranks ``BLOCK_ROWS`` scores, against ``BLOCK_COLUMNS`` scores per iteration.
    """
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_scores = _load_scores(scores, row, num_scores)[:, None]
    num_preceding = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.int32)
    column_start = tl.zeros_like(num_scores)
    while column_start < num_scores:
        column = column_start + tl.arange(0, BLOCK_COLUMNS)[None, :]
        column_scores = _load_scores(scores, column, num_scores)
        num_preceding += tl.where(
            column < row[:, None], column_scores >= row_scores, column_scores > row_scores
        ).to(tl.int32)
        column_start += BLOCK_COLUMNS
    tl.store(order + tl.sum(num_preceding, axis=1), row, row < num_scores)
