"""Box voting as one matrix of weights for each image."""

from __future__ import annotations

import math

from torch import Tensor

from mmdet_diou.ops.backends.interface import NMSInput

from .bindings import formulas, make_constant, where


def vote_batched_boxes(nms_input: NMSInput, keep: Tensor, iou_threshold: float) -> Tensor:
    """Run box voting on a batch, with memory proportional to ``B * K * N``.

    Args:
        nms_input: Tensors with the leading dimensions ``(B, N)``. A box whose score is minus
            infinity or NaN takes no part.
        keep: The int64 indices of the boxes to refine, shape ``(B, K)``.
        iou_threshold: The IoU above which a box takes part in a kept box's mean.

    Returns:
        The refined boxes, shape ``(B, K, 4)``.
    """
    boxes, scores, labels, _ = nms_input
    kept_boxes = boxes.gather(1, keep.unsqueeze(2).expand(-1, -1, 4))
    iou, _ = formulas.compute_iou_and_union(
        kept_boxes.unsqueeze(2).unbind(3), boxes.unsqueeze(1).unbind(3)
    )
    is_voter = iou > make_constant([iou_threshold], iou)
    if labels is not None:
        is_voter = is_voter & (labels.gather(1, keep).unsqueeze(2) == labels.unsqueeze(1))
    squared_scores = where(scores > -math.inf, scores * scores, 0.0).to(boxes.dtype)
    weights = is_voter.to(boxes.dtype) * squared_scores.unsqueeze(1)
    total_weights = weights.sum(dim=2, keepdim=True)
    mean_boxes = formulas.divide_or_zero(weights @ boxes, total_weights)
    return where(total_weights > 0, mean_boxes, kept_boxes)
