"""Box voting, which refines each box that NMS keeps with the candidates around it."""

from __future__ import annotations

from torch import Tensor

from mmdet_diou.utils.validation import validate_number

from .execution import run_voting
from .recording import is_recording, record_voting


def vote_boxes(
    boxes: Tensor,
    scores: Tensor,
    keep: Tensor,
    iou_threshold: float = 0.6,
    *,
    labels: Tensor | None = None,
) -> Tensor:
    """Move each kept box to the weighted mean of the boxes that overlap it.

    The mean is over the boxes whose IoU with the kept box is above ``iou_threshold``, which include
    the kept box itself. Their weights are their squared scores. If those sum to 0, as for a box
    without area, the kept box is unchanged.

    Args:
        boxes: All boxes before NMS, in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``, with
            coordinates less than 1e18 in magnitude and ``N`` at most 1e9.
        scores: Their scores before NMS, shape ``(N,)``: probabilities, not logits.
        keep: The integer indices of the kept boxes, shape ``(K,)``, each in ``[0, N)``.
        iou_threshold: The IoU above which a box takes part in the mean, in ``[0, 1]``.
        labels: The integer class label of each box, shape ``(N,)``. Only boxes with the label of
            the kept box take part. ``None`` treats all boxes as one class.

    Returns:
        The refined boxes in the order of ``keep``, shape ``(K, 4)``. They are detached, and have
        the dtype of ``boxes`` if that is floating-point.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a tensor has the wrong shape, is not on the device of ``boxes`` or contains
            NaN or infinity, if ``labels`` has a fractional value, or if a coordinate, ``N``, an
            index or ``iou_threshold`` is out of range.
        RuntimeError: If called under ``torch.jit.trace``, other than for an ONNX export.
    """
    iou_threshold = validate_number('iou_threshold', iou_threshold, 0, 1)
    run = record_voting if is_recording() else run_voting
    return run(boxes, scores, labels, keep, iou_threshold)
