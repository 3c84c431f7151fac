"""Exact soft suppression, which lowers the scores of overlapping boxes instead of removing them."""

from __future__ import annotations

from torch import Tensor

from . import rules
from .execution import run_soft_nms
from .nms_input import RuleInput
from .recording import is_recording, record_soft_nms


def soft_iou_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    *,
    method: str = 'gaussian',
    sigma: float = 0.5,
    min_score: float = 1e-3,
    labels: Tensor | None = None,
    max_num: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Perform Soft-NMS (Bodla et al., 2017), with the two decays of mmcv's ``soft_nms``.

    The box with the highest remaining score is kept, and the score of each remaining box that
    overlaps it is multiplied by a decay. This repeats while a score is at least ``min_score``.

    A pair with an empty union has IoU 0, and an inverted box has no area. Decays are computed in
    float64 if ``boxes`` is float64, and in float32 otherwise.

    Args:
        boxes: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``, with coordinates less than
            1e18 in magnitude and ``N`` at most 1e9.
        scores: The score of each box, shape ``(N,)``: probabilities, not logits.
        iou_threshold: The IoU at or above which the linear decay applies, in ``[0, 1]``. The
            Gaussian decay ignores it.
        method: ``'gaussian'`` for the decay ``exp(-IoU² / sigma)``, or ``'linear'`` for
            ``1 - IoU``.
        sigma: The width of the Gaussian decay, greater than 0.
        min_score: The score below which a box is dropped, at least 0.
        labels: The integer class label of each box, shape ``(N,)``. Boxes with different labels
            never lower each other's scores. ``None`` treats all boxes as one class.
        max_num: The maximum number of boxes to keep, at least 0. ``None`` sets no maximum.

    Returns:
        The int64 indices of the kept boxes and their decayed scores, each of shape ``(K,)``. They
        are sorted by descending decayed score, and among equal scores by ascending index. The
        scores are detached, and have the dtype of ``scores`` if that is floating-point.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a tensor has the wrong shape, is not on the device of ``boxes`` or contains
            NaN or infinity, if ``labels`` has a fractional value, or if a coordinate, ``N`` or an
            option is out of range.
        RuntimeError: If called under ``torch.jit.trace``, other than for an ONNX export.
    """
    rule = rules.build_soft_iou_rule(iou_threshold, method, sigma, min_score)
    run = record_soft_nms if is_recording() else run_soft_nms
    return run(rule, boxes, scores, labels, None, max_num)


def soft_feature_nms(
    boxes: Tensor,
    scores: Tensor,
    embeddings: Tensor | None,
    *,
    midpoint: float = 0.67,
    slope: float = 10.0,
    embedding_weight: float = 0.1,
    min_score: float = 1e-3,
    labels: Tensor | None = None,
    max_num: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Perform soft suppression with a logistic decay, which embeddings shift if there are any.

    The box with the highest remaining score is kept, and the score of each remaining box that
    overlaps it is multiplied by
    ``sigmoid(slope * (midpoint + embedding_weight * (distance - 1) - IoU))``, where ``distance`` is
    the Euclidean distance between their embeddings. This repeats while a score is at least
    ``min_score``. Unlike in ``feature_nms``, a wrong embedding cannot overrule the IoU.

    A pair with an empty union has IoU 0, and an inverted box has no area. Decays are computed in
    float64 if ``boxes`` is float64, and in float32 otherwise.

    Args:
        boxes: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``, with coordinates less than
            1e18 in magnitude and ``N`` at most 1e9.
        scores: The score of each box, shape ``(N,)``: probabilities, not logits.
        embeddings: The embedding of each box, shape ``(N, D)``. They are not normalized here. With
            ``None``, every distance is 1.
        midpoint: The IoU at which a score is halved, at distance 1. Any finite value.
        slope: How steeply the decay falls around ``midpoint``, greater than 0.
        embedding_weight: How far a unit of distance shifts ``midpoint``, at least 0. With 0, the
            values of ``embeddings`` are not read.
        min_score: The score below which a box is dropped, at least 0.
        labels: The integer class label of each box, shape ``(N,)``. Boxes with different labels
            never lower each other's scores. ``None`` treats all boxes as one class.
        max_num: The maximum number of boxes to keep, at least 0. ``None`` sets no maximum.

    Returns:
        The int64 indices of the kept boxes and their decayed scores, each of shape ``(K,)``. They
        are sorted by descending decayed score, and among equal scores by ascending index. The
        scores are detached, and have the dtype of ``scores`` if that is floating-point.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a tensor has the wrong shape, is not on the device of ``boxes`` or contains
            NaN or infinity, if ``labels`` has a fractional value, or if a coordinate, ``N`` or an
            option is out of range.
        RuntimeError: If called under ``torch.jit.trace``, other than for an ONNX export.
    """
    rule = rules.build_soft_feature_rule(midpoint, slope, embedding_weight, min_score)
    rule_input = None if embeddings is None else RuleInput('embeddings', embeddings, 2)
    run = record_soft_nms if is_recording() else run_soft_nms
    return run(rule, boxes, scores, labels, rule_input, max_num)
