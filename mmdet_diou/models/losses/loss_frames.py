"""The coordinate frame of a head's box loss. DIoU and CIoU depend on the scale of each axis."""

from __future__ import annotations

from torch import Tensor


def normalize_boxes(boxes: Tensor, reference_boxes: Tensor) -> Tensor:
    """Express boxes in the coordinates in which their reference box is the unit square.

    Args:
        boxes: xyxy boxes of shape ``(..., 4)``.
        reference_boxes: xyxy boxes that broadcast to ``boxes``.

    Returns:
        xyxy boxes of the shape of ``boxes``.
    """
    origin = reference_boxes[..., :2]
    size = reference_boxes[..., 2:] - origin
    return ((boxes.unflatten(-1, (2, 2)) - origin.unsqueeze(-2)) / size.unsqueeze(-2)).flatten(-2)


def get_reference_boxes(loss_frame: str, batch_img_metas: list[dict], like: Tensor) -> Tensor:
    """Get the reference box of each image for ``normalize_boxes``.

    Args:
        loss_frame: ``'image'`` for the whole image, or ``'pixel'`` for one pixel.
        batch_img_metas: The meta information of each image.
        like: A tensor with the dtype and device of the result.

    Returns:
        xyxy boxes of shape ``(B, 4)``.
    """
    shapes = [
        meta['img_shape'][:2] if loss_frame == 'image' else (1, 1) for meta in batch_img_metas
    ]
    return like.new_tensor([(0, 0, width, height) for height, width in shapes])
