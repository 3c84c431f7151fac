"""Tells encoded regression values from the xyxy boxes that an IoU-family loss needs."""

from __future__ import annotations

import torch
from torch import Tensor

# Encoded predictions are within a few units of 0, whereas target boxes extend over many pixels.
_MAX_ENCODED_MAGNITUDE_RATIO = 0.25


@torch.no_grad()
def count_encoded_pairs(pred: Tensor, target: Tensor, weight: Tensor | None) -> tuple[int, int]:
    """Count the pairs in the input of a box loss that are implausible as xyxy boxes.

    A pair counts if its target has no area, or if its prediction is close to the origin and outside
    the target. That holds for most pairs of encoded values and for almost no pair of boxes, at any
    scale, so only the fraction over several pairs is meaningful.

    Args:
        pred: Predictions of shape ``(..., 4)``.
        target: Targets of the same shape.
        weight: One weight per pair or per coordinate, or ``None``. Pairs of weight 0 are skipped.

    Returns:
        The number of implausible pairs, and the number of all pairs.
    """
    pred, target = pred.reshape(-1, 4).float(), target.reshape(-1, 4).float()
    if weight is None:
        # A target of zeros may be padding, which the head masks later. Then the prediction decides.
        boxes = torch.where(target.any(dim=1, keepdim=True), target, pred)
    else:
        is_weighted = weight.reshape(-1, 4 if weight.numel() > len(pred) else 1).any(dim=1)
        pred, target = pred[is_weighted], target[is_weighted]
        boxes = target
    has_no_area = (boxes[:, 2:] <= boxes[:, :2]).any(dim=1)
    pred_centers = (pred[:, :2] + pred[:, 2:]) / 2
    is_outside = ((pred_centers < target[:, :2]) | (pred_centers > target[:, 2:])).any(dim=1)
    max_magnitudes = _MAX_ENCODED_MAGNITUDE_RATIO * target.abs().amax(dim=1)
    is_near_origin = pred.abs().amax(dim=1) < max_magnitudes
    return int((has_no_area | (is_outside & is_near_origin)).sum()), len(pred)
