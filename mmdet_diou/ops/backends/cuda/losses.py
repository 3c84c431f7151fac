"""Box losses and pairwise overlaps on CUDA. Neither synchronizes with the host."""

import triton
import triton.language as tl
from torch import Tensor

from mmdet_diou.ops.backends.interface import OverlapSpec

from .bindings import formulas, launch_kernel, load_box

BLOCK_SIZE = 256


def compute_loss_and_gradient(
    overlap_spec: OverlapSpec,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    with_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """Compute ``weight * (1 - overlap)`` of each pair of boxes, and its gradient, in one kernel.

    Args:
        overlap_spec: Which overlap to compute.
        pred: Predicted boxes, shape ``(N, 4)``, float32 or float64.
        target: Target boxes, with the shape and dtype of ``pred``.
        weight: Weights of the same dtype, shape ``(N, 1)`` or ``(N, 4)``, or ``None``. Each row is
            averaged. A pair of weight 0 has loss 0 even if it is not finite.
        with_gradient: Whether to return the gradient.

    Returns:
        The loss, shape ``(N,)``, and its gradient with respect to ``pred``, shape ``(N, 4)``, or
        ``(0, 4)`` if ``with_gradient`` is false.
    """
    num_pairs = len(pred)
    loss = pred.new_empty(num_pairs)
    gradient = pred.new_empty(num_pairs if with_gradient else 0, 4)
    if num_pairs:
        launch_kernel(
            loss_kernel,
            (triton.cdiv(num_pairs, BLOCK_SIZE),),
            pred.contiguous(),
            target.contiguous(),
            None if weight is None else weight.contiguous(),
            loss,
            gradient if with_gradient else None,
            num_pairs,
            *overlap_spec,
            0 if weight is None else weight.shape[1],
            BLOCK_SIZE,
        )
    return loss, gradient


def compute_pairwise_overlaps(overlap_spec: OverlapSpec, a: Tensor, b: Tensor) -> Tensor:
    """Compute the overlap of every pair of boxes from two sets.

    Args:
        overlap_spec: Which overlap to compute.
        a: Boxes, shape ``(N, 4)``, float32 or float64.
        b: Boxes of the same dtype, shape ``(M, 4)``.

    Returns:
        The overlaps, shape ``(N, M)``.
    """
    overlaps = a.new_empty(len(a), len(b))
    if overlaps.numel():
        grid = (triton.cdiv(overlaps.numel(), BLOCK_SIZE),)
        a = a.contiguous()
        b = b.contiguous()
        launch_kernel(
            pairwise_kernel,
            grid,
            a,
            b,
            overlaps,
            overlaps.numel(),
            len(b),
            *overlap_spec,
            BLOCK_SIZE,
        )
    return overlaps


@triton.jit(do_not_specialize=['num_pairs'])
def loss_kernel(
    preds: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    loss: tl.tensor,
    gradient: tl.tensor,
    num_pairs: tl.tensor,
    OVERLAP_TYPE: tl.constexpr,
    ALPHA_GATE: tl.constexpr,
    PAPER_GRADIENT: tl.constexpr,
    WEIGHTS_PER_ROW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute the weighted loss of ``BLOCK_SIZE`` pairs per program, and its gradient.

    ``WEIGHTS_PER_ROW`` is 0 (``weights`` is ``None``), 1 or 4. ``gradient`` may be ``None``.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    in_bounds = row < num_pairs
    if WEIGHTS_PER_ROW == 0:
        weight = in_bounds.to(loss.dtype.element_ty)
    elif WEIGHTS_PER_ROW == 1:
        weight = tl.load(weights + row, in_bounds, 0.0)
    else:
        edge_weights = load_box(weights, row, in_bounds)
        weight = (edge_weights[0] + edge_weights[1] + edge_weights[2] + edge_weights[3]) * 0.25
    # Rows of weight 0 load as zeros. Their loss is then finite, and 0 after weighting.
    pred = load_box(preds, row, weight != 0)
    target = load_box(targets, row, weight != 0)
    overlap = formulas.compute_overlap(OVERLAP_TYPE, pred, target, (ALPHA_GATE, PAPER_GRADIENT))
    tl.store(loss + row, weight * (1 - overlap), in_bounds)
    if gradient is not None:
        pred_gradient = formulas.compute_loss_gradient(
            OVERLAP_TYPE, pred, target, (ALPHA_GATE, PAPER_GRADIENT)
        )
        for edge in tl.static_range(4):
            tl.store(gradient + row * 4 + edge, weight * pred_gradient[edge], in_bounds)


@triton.jit(do_not_specialize=['num_pairs', 'num_columns'])
def pairwise_kernel(
    a: tl.tensor,
    b: tl.tensor,
    overlaps: tl.tensor,
    num_pairs: tl.tensor,
    num_columns: tl.tensor,
    OVERLAP_TYPE: tl.constexpr,
    ALPHA_GATE: tl.constexpr,
    PAPER_GRADIENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute ``BLOCK_SIZE`` elements of the row-major matrix ``overlaps`` per program."""
    pair_index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    in_bounds = pair_index < num_pairs
    box_a = load_box(a, pair_index // num_columns, in_bounds)
    box_b = load_box(b, pair_index % num_columns, in_bounds)
    overlap = formulas.compute_overlap(OVERLAP_TYPE, box_a, box_b, (ALPHA_GATE, PAPER_GRADIENT))
    tl.store(overlaps + pair_index, overlap, in_bounds)
