"""Generated boxes. They come from PyTorch's global generator, which is seeded for each suite."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize


class Candidates(NamedTuple):
    """The inputs of all NMS types for one image.

    Attributes:
        boxes: ``(N, 4)``, in xyxy format.
        scores: ``(N,)``.
        labels: ``(N,)``.
        embeddings: ``(N, 32)``, of unit norm.
        density: ``(N,)``.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    embeddings: Tensor
    density: Tensor

    def to(self, device: torch.device) -> Candidates:
        """Move every field to a device.

        Args:
            device: The target device.

        Returns:
            The candidates on that device.
        """
        return Candidates(*(field.to(device) for field in self))


def make_clustered_boxes(box_count: int, class_count: int = 1) -> Candidates:
    """Make about ten jittered boxes for each object.

    Beyond 5,000 boxes the image grows, so that the number of boxes per area stays constant.

    Args:
        box_count: The number of boxes.
        class_count: The number of classes from which each object draws its label.

    Returns:
        Candidates with distinct scores, because each baseline breaks ties differently.
    """
    object_count = max(box_count // 10, 1)
    object_ids = torch.randint(object_count, (box_count,))
    image_size = 1000 * max(box_count / 5000, 1) ** 0.5
    object_scales = 16 * 8 ** torch.rand(object_count, 1)
    sizes = (object_scales * 2 ** (torch.rand(object_count, 2) - 0.5))[object_ids]
    object_centers = torch.rand(object_count, 2) * image_size + 200
    centers = object_centers[object_ids] + torch.randn(box_count, 2) * sizes * 0.08
    sizes = sizes * torch.exp(torch.randn(box_count, 2) * 0.1)
    return Candidates(
        boxes=torch.cat([centers - sizes / 2, centers + sizes / 2], dim=1),
        scores=(torch.randperm(box_count) + 1) / box_count,
        labels=torch.randint(class_count, (object_count,))[object_ids],
        embeddings=normalize(
            torch.randn(object_count, 32)[object_ids] + 0.3 * torch.randn(box_count, 32)
        ),
        density=(torch.rand(object_count) ** 3 * 0.8)[object_ids],
    )


def make_disjoint_boxes(box_count: int) -> Candidates:
    """Make a square grid of boxes, of which NMS keeps all.

    Args:
        box_count: The number of boxes.

    Returns:
        Candidates of one class.
    """
    indices = torch.arange(box_count)
    column_count = int(box_count**0.5) + 1
    top_left = torch.stack([indices % column_count, indices // column_count], dim=1) * 20.0
    boxes = torch.cat([top_left, top_left + 10], dim=1)
    return make_clustered_boxes(box_count)._replace(boxes=boxes)


def make_identical_boxes(box_count: int) -> Candidates:
    """Make copies of one box, of which NMS keeps one.

    Args:
        box_count: The number of boxes.

    Returns:
        Candidates of one class.
    """
    boxes = torch.tensor([10.0, 10, 60, 90]).repeat(box_count, 1)
    return make_clustered_boxes(box_count)._replace(boxes=boxes)


def make_boxes_with_outlier(box_count: int) -> Candidates:
    """Make clustered boxes, and enlarge the highest-scoring one until it contains all others.

    Args:
        box_count: The number of boxes.

    Returns:
        Candidates of one class.
    """
    candidates = make_clustered_boxes(box_count)
    candidates.boxes[candidates.scores.argmax()] = torch.tensor([0, 0, 1e5, 1e5])
    return candidates


def make_box_pairs(pair_count: int) -> tuple[Tensor, Tensor]:
    """Make predicted boxes that overlap their targets, as in training.

    Args:
        pair_count: The number of pairs.

    Returns:
        The predictions and the targets, each of shape ``(pair_count, 4)`` in xyxy format.
    """
    target = make_clustered_boxes(pair_count).boxes
    sizes = (target[:, 2:] - target[:, :2]).repeat(1, 2)
    return target + (torch.rand(pair_count, 4) - 0.5) * 0.4 * sizes, target
