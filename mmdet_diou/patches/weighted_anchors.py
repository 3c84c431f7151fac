"""Keeps ``AnchorHead`` from decoding the anchors that its box loss would ignore."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from mmdet.models import AnchorHead
from torch import Tensor

from mmdet_diou.models import IoUFamilyLoss
from mmdet_diou.ops.recording import is_recording
from mmdet_diou.postprocess.priors import index_priors
from mmdet_diou.postprocess.stock_methods import is_stock_function


def decode_only_weighted_anchors(
    original: Callable,
    head: AnchorHead,
    cls_score: Tensor,
    bbox_pred: Tensor,
    anchors: Tensor,
    labels: Tensor,
    label_weights: Tensor,
    bbox_targets: Tensor,
    bbox_weights: Tensor,
    avg_factor: Any,
) -> tuple[Tensor, Tensor]:
    """Run ``loss_by_feat_single``, passing it only the box rows that have a nonzero weight.

    The method flattens its box arguments independently of the class arguments.

    Returns:
        The classification loss and the box loss of one level.
    """
    if (
        _ignores_unweighted_rows(head.loss_bbox, avg_factor)
        and is_stock_function(original, AnchorHead)
        and isinstance(anchors, Tensor)
        and anchors.shape == bbox_targets.shape == bbox_weights.shape
        and anchors.shape[::2] == (len(bbox_pred), 4)
        and not is_recording()
    ):
        # As one integer, the four flags of a row are tested far faster than by `any`.
        has_weight = bbox_weights.bool().contiguous().view(torch.int32).flatten(1)
        rows = has_weight.nonzero(as_tuple=True)
        deltas = bbox_pred.flatten(2).unflatten(1, (-1, head.bbox_coder.encode_size))
        bbox_pred = index_priors(deltas, *rows)[..., None, None]
        anchors, bbox_targets, bbox_weights = anchors[rows], bbox_targets[rows], bbox_weights[rows]
    arguments = cls_score, bbox_pred, anchors, labels, label_weights, bbox_targets, bbox_weights
    return original(head, *arguments, avg_factor)


def _ignores_unweighted_rows(loss: object, avg_factor: object) -> bool:
    return (
        isinstance(loss, IoUFamilyLoss)
        and type(loss).forward is IoUFamilyLoss.forward
        and loss.reduction == 'mean'
        and avg_factor is not None
    )
