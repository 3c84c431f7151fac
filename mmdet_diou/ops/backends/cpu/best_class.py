"""The maximum and the argmax over the classes of a dense head's maps, in one vectorized pass."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmdet_diou.utils.jit import compile_kernel


def find_best_classes(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Compute ``max(dim=1)`` of each map, and concatenate the positions of all maps.

    Args:
        maps: One detached float32 map of shape ``(B, C, H, W)`` per level.

    Returns:
        The maxima, which are NaN if any class is, and the int64 index of the first class that has
        the maximum. Each has the shape ``(B, sum of H * W)``.
    """
    results = [
        _best_class_kernel(np.ascontiguousarray(level.numpy()).reshape(*level.shape[:2], -1))
        for level in maps
    ]
    maxima, labels = (torch.from_numpy(np.concatenate(field, axis=1)) for field in zip(*results))
    return maxima, labels.long()


@compile_kernel
def _best_class_kernel(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    batch_size, num_classes, position_count = logits.shape
    maxima = np.full((batch_size, position_count), -np.inf, np.float32)
    labels = np.zeros((batch_size, position_count), np.int32)  # as wide as a logit, to vectorize
    for image in range(batch_size):
        for label in range(num_classes):
            for position in range(position_count):
                logit = logits[image, label, position]
                is_better = (logit > maxima[image, position]) | (logit != logit)
                maxima[image, position] = logit if is_better else maxima[image, position]
                labels[image, position] = np.int32(label) if is_better else labels[image, position]
    return maxima, labels
