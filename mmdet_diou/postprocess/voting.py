"""The ``vote_iou_threshold`` option of the NMS entries."""

from __future__ import annotations

from mmdet.structures.bbox import BaseBoxes, get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou import ops
from mmdet_diou.utils.validation import validate_number


def validate_vote_iou_threshold(value: object) -> float | None:
    """Check that ``vote_iou_threshold`` is ``None`` or a number in ``[0, 1]``, and convert it."""
    return None if value is None else validate_number('vote_iou_threshold', value, 0, 1)


def apply_box_voting(
    kept: InstanceData,
    candidates: InstanceData,
    keep: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
) -> None:
    """Replace the boxes of ``kept`` with the result of ``ops.vote_boxes``, in place.

    Args:
        kept: The result of an NMS.
        candidates: Its input, with the scores before any decay.
        keep: The index of each of ``kept`` in ``candidates``, shape ``(K,)``.
        labels: The label of each candidate, or ``None`` to vote across labels.
        iou_threshold: The IoU above which a candidate takes part in a kept box's mean.
    """
    boxes = get_box_tensor(candidates.bboxes)
    set_boxes(kept, ops.vote_boxes(boxes, candidates.scores, keep, iou_threshold, labels=labels))


def set_boxes(instances: InstanceData, boxes: Tensor) -> None:
    """Set ``instances.bboxes`` to ``boxes`` of shape ``(N, 4)``, preserving its box type."""
    has_box_type = isinstance(instances.bboxes, BaseBoxes)
    instances.bboxes = type(instances.bboxes)(boxes) if has_box_type else boxes
