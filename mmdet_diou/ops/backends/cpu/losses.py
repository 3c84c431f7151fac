"""Box losses and pairwise overlaps on the CPU.

Each overlap type has separate kernels. The type is then a compile-time constant, so the inner loops
have no branches and LLVM can vectorize them.
"""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from numba.core.dispatcher import Dispatcher
from torch import Tensor

from mmdet_diou.ops.backends.interface import OverlapSpec
from mmdet_diou.utils.jit import compile_kernel, jit_inline

from .bindings import formulas, load_box, load_box_from_columns

_CHUNK_SIZE = 128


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
    preds = _to_numpy(pred)
    num_pairs = len(preds)
    dtype = preds.dtype
    weights = np.empty((num_pairs, 0), dtype) if weight is None else _to_numpy(weight)
    loss = np.zeros(num_pairs, dtype)
    gradient = np.zeros((num_pairs if with_gradient else 0, 4), dtype)
    build_loss_kernel(overlap_spec.overlap_type)(
        *overlap_spec[1:], preds, _to_numpy(target), weights, loss, gradient
    )
    return torch.from_numpy(loss), torch.from_numpy(gradient)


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
    build_pairwise_kernel(overlap_spec.overlap_type)(
        overlap_spec.alpha_gate, _to_numpy(a), _to_numpy(b.T), overlaps.numpy()
    )
    return overlaps


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


@cache
def build_loss_kernel(overlap_type: int) -> Dispatcher:
    """Build the kernel that computes the loss and its gradient for one overlap type.

    Args:
        overlap_type: ``IOU``, ``GIOU``, ``DIOU`` or ``CIOU``.

    Returns:
        A kernel that writes the rows of nonzero weight into zero-filled ``loss`` and ``gradient``
        arrays. ``weights`` with no columns means weight 1; ``gradient`` with no rows is skipped.
    """

    def loss_kernel(
        alpha_gate: float,
        paper_gradient: bool,
        preds: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        loss: np.ndarray,
        gradient: np.ndarray,
    ) -> None:
        ciou_options = loss.dtype.type(alpha_gate), paper_gradient
        # For each chunk, gather the rows of nonzero weight into the columns of pair_columns, run
        # the formulas over those in a loop that vectorizes, and scatter the results back.
        row_inds = np.empty(_CHUNK_SIZE, np.uint64)
        row_weights = np.empty(_CHUNK_SIZE, loss.dtype)
        pair_columns = np.empty((8, _CHUNK_SIZE), loss.dtype)  # pred, then target
        results = np.empty((5, _CHUNK_SIZE), loss.dtype)  # the gradient, then the loss
        for start in range(0, len(preds), _CHUNK_SIZE):
            num_rows = _collect_weighted_rows(
                weights[start : start + _CHUNK_SIZE], start, row_inds, row_weights
            )
            for i in range(num_rows):
                for edge in range(4):
                    pair_columns[edge, i] = preds[row_inds[i], edge]
                    pair_columns[4 + edge, i] = targets[row_inds[i], edge]
            for i in range(num_rows):
                pred = load_box_from_columns(pair_columns, 0, i)
                target = load_box_from_columns(pair_columns, 4, i)
                overlap = formulas.compute_overlap(overlap_type, pred, target, ciou_options)
                pred_gradient = formulas.compute_loss_gradient(
                    overlap_type, pred, target, ciou_options
                )
                results[0, i], results[1, i], results[2, i], results[3, i] = pred_gradient
                results[4, i] = 1 - overlap
            for i in range(num_rows):
                loss[row_inds[i]] = row_weights[i] * results[4, i]
                if len(gradient):
                    for edge in range(4):
                        gradient[row_inds[i], edge] = row_weights[i] * results[edge, i]

    return compile_kernel(loss_kernel, variant=overlap_type)


@jit_inline
def _collect_weighted_rows(
    weights: np.ndarray, start: int, row_inds: np.ndarray, row_weights: np.ndarray
) -> int:
    """Store the index and mean weight of each row of nonzero weight, and return their count.

    ``weights`` is the chunk that begins at row ``start``. If it has no columns, every weight is 1.
    """
    # Dense heads give most rows weight 0, so first test the whole chunk in one pass.
    flat_weights = weights.reshape(-1)
    has_nonzero_weight = weights.shape[1] == 0
    for i in range(len(flat_weights)):
        has_nonzero_weight |= flat_weights[i] != 0
    num_rows = 0
    for i in range(len(weights) if has_nonzero_weight else 0):
        weight = 1.0
        if weights.shape[1] == 1:
            weight = weights[i, 0]
        elif weights.shape[1] == 4:
            weight = (weights[i, 0] + weights[i, 1] + weights[i, 2] + weights[i, 3]) / 4
        row_inds[num_rows] = start + i
        row_weights[num_rows] = weight
        num_rows += weight != 0
    return num_rows


@cache
def build_pairwise_kernel(overlap_type: int) -> Dispatcher:
    """Build the kernel that computes the pairwise overlaps for one overlap type.

    Args:
        overlap_type: ``IOU``, ``GIOU``, ``DIOU`` or ``CIOU``.

    Returns:
        A kernel that fills ``overlaps``, shape ``(N, M)``, from ``a``, shape ``(N, 4)``, and the
        transposed boxes ``b_columns``, shape ``(4, M)``.
    """

    def pairwise_kernel(
        alpha_gate: float, a: np.ndarray, b_columns: np.ndarray, overlaps: np.ndarray
    ) -> None:
        ciou_options = overlaps.dtype.type(alpha_gate), False
        for row in range(len(a)):
            box = load_box(a, row)
            for i in range(b_columns.shape[1]):
                overlaps[row, i] = formulas.compute_overlap(
                    overlap_type, box, load_box_from_columns(b_columns, 0, i), ciou_options
                )

    return compile_kernel(pairwise_kernel, variant=overlap_type)
