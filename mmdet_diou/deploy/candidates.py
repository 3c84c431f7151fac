"""The steps of candidate selection on batched tensors.

A candidate is never removed, which would make shapes depend on values. Its score becomes minus
infinity instead. MMDeploy replaces ``select_topk`` and ``run_bbox_coder``; see ``mmdeploy.py``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from mmdet.models.task_modules import BaseBBoxCoder
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from mmdet_diou.ops.backends import onnx

# The height and width of the input: integers, or scalar tensors if they are dynamic
ImageShape = Sequence[int] | Tensor


def flatten_level(level: Tensor, dim: int) -> Tensor:
    """Reshape a ``(B, A * dim, H, W)`` map to ``(B, H * W * A, dim)``, the order of the priors."""
    return level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, dim)


def gather_rows(values: Tensor, inds: Tensor) -> Tensor:
    """Select ``(B, K, D)`` rows of ``(B, N, D)`` values by their ``(B, K)`` indices."""
    return values.gather(1, inds.unsqueeze(2).expand(-1, -1, int(values.shape[2])))


def mask_scores(scores: Tensor, is_valid: Tensor) -> Tensor:
    """Set ``scores`` to minus infinity where ``is_valid`` is false."""
    return onnx.where(is_valid, scores, -math.inf)


def select_topk(values: Tensor, max_num: int) -> tuple[Tensor, Tensor]:
    """Return the up to ``max_num`` largest of ``(B, N)`` values, and their indices."""
    return values.topk(min(max_num, int(values.shape[1])), dim=1)


def select_class_scores(scores: Tensor, max_num: int) -> tuple[Tensor, Tensor, Tensor]:
    """Select the highest scores of each image, over all rows and classes.

    Args:
        scores: Scores or logits, shape ``(B, N, C)``.
        max_num: The maximum number to select. With 0 or less, all are selected.

    Returns:
        The descending scores, their row indices and their labels, each of shape ``(B, K)``.
    """
    num_classes = int(scores.shape[2])
    scores, inds = select_topk(scores.flatten(1), max_num if max_num > 0 else 2**31 - 1)
    row_inds = inds // num_classes  # `torch.div` would be exported as a float32 division
    return scores, row_inds, inds - row_inds * num_classes


def run_bbox_coder(coder: BaseBBoxCoder, priors: Tensor, deltas: Tensor) -> Tensor:
    """Decode ``(B, N, 4)`` deltas without clipping. MMDetection's coders take no batch."""
    boxes = coder.decode(priors.flatten(0, 1), deltas.flatten(0, 1))
    return get_box_tensor(boxes).reshape(deltas.shape)


def decode_boxes(
    coder: BaseBBoxCoder, priors: Tensor, deltas: Tensor, image_shape: ImageShape
) -> Tensor:
    """Decode boxes, and clip them to the image if the coder has ``clip_border``.

    Args:
        coder: The head's ``bbox_coder``.
        priors: Anchors of shape ``(B, N, 4)``, or points of shape ``(B, N, 2)``.
        deltas: The encoded boxes, shape ``(B, N, 4)``.
        image_shape: The height and width of the input.

    Returns:
        The boxes, shape ``(B, N, 4)``.
    """
    boxes = run_bbox_coder(coder, priors, deltas)
    if not getattr(coder, 'clip_border', True):
        return boxes
    # The clipping of MMDetection's coders fails during an ONNX export.
    height, width = image_shape[0], image_shape[1]
    if isinstance(height, Tensor) and isinstance(width, Tensor):
        upper_bounds = torch.stack([width, height, width, height]).to(boxes)
    else:
        upper_bounds = boxes.new_tensor([width, height, width, height])
    return torch.min(boxes.clamp(min=0), upper_bounds)
