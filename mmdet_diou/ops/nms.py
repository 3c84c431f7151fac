"""Exact greedy non-maximum suppression (NMS) with four suppression rules."""

from __future__ import annotations

from torch import Tensor

from . import rules
from .execution import run_nms
from .nms_input import RuleInput
from .recording import is_recording, record_nms


def greedy_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.5,
    *,
    labels: Tensor | None = None,
    max_num: int | None = None,
) -> Tensor:
    """Perform classical non-maximum suppression (NMS).

    Boxes are visited by descending score, and each is kept unless a kept box suppresses it.
    A kept box suppresses another when ``IoU > iou_threshold``.

    A pair with an empty union has IoU 0, and an inverted box has no area. Overlaps are computed,
    and thresholds compared, in float64 if ``boxes`` is float64, and in float32 otherwise.

    Args:
        boxes: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``, with coordinates less than
            1e18 in magnitude and ``N`` at most 1e9.
        scores: The score of each box, shape ``(N,)``.
        iou_threshold: The IoU above which a box is suppressed, in ``[0, 1]``.
        labels: The integer class label of each box, shape ``(N,)``. Boxes with different labels
            never suppress each other. ``None`` treats all boxes as one class.
        max_num: The maximum number of boxes to keep, at least 0. ``None`` sets no maximum.

    Returns:
        The int64 indices of the kept boxes, shape ``(K,)``, on the device of ``boxes``. They are
        sorted by descending score, and among equal scores by ascending index.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a tensor has the wrong shape, is not on the device of ``boxes`` or contains
            NaN or infinity, if ``labels`` has a fractional value, or if a coordinate, ``N`` or an
            option is out of range.
        RuntimeError: If called under ``torch.jit.trace``, other than for an ONNX export.
    """
    rule = rules.build_greedy_rule(iou_threshold)
    run = record_nms if is_recording() else run_nms
    return run(rule, boxes, scores, labels, None, max_num)


def diou_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.5,
    *,
    beta: float = 1.0,
    labels: Tensor | None = None,
    max_num: int | None = None,
) -> Tensor:
    """Perform DIoU-NMS, which is less likely to suppress a box whose center is far away.

    Boxes are visited by descending score, and each is kept unless a kept box suppresses it.
    A kept box suppresses another when ``IoU - (ρ²/c²)^beta >= iou_threshold``.
    ``ρ`` is the distance between the centers of the two boxes, and ``c`` is the diagonal of the
    smallest box that encloses both.

    A pair with an empty union has IoU 0, and an inverted box has no area. Overlaps are computed,
    and thresholds compared, in float64 if ``boxes`` is float64, and in float32 otherwise.

    Args:
        boxes: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``, with coordinates less than
            1e18 in magnitude and ``N`` at most 1e9.
        scores: The score of each box, shape ``(N,)``.
        iou_threshold: The penalized IoU at or above which a box is suppressed, in ``[0, 1]``.
        beta: The exponent of the distance penalty, greater than 0. With 1 the rule is Eq. 13 of the
            Distance-IoU paper. A smaller value keeps more boxes whose centers differ.
        labels: The integer class label of each box, shape ``(N,)``. Boxes with different labels
            never suppress each other. ``None`` treats all boxes as one class.
        max_num: The maximum number of boxes to keep, at least 0. ``None`` sets no maximum.

    Returns:
        The int64 indices of the kept boxes, shape ``(K,)``, on the device of ``boxes``. They are
        sorted by descending score, and among equal scores by ascending index.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a tensor has the wrong shape, is not on the device of ``boxes`` or contains
            NaN or infinity, if ``labels`` has a fractional value, or if a coordinate, ``N`` or an
            option is out of range.
        RuntimeError: If called under ``torch.jit.trace``, other than for an ONNX export.
    """
    rule = rules.build_diou_rule(iou_threshold, beta)
    run = record_nms if is_recording() else run_nms
    return run(rule, boxes, scores, labels, None, max_num)


def adaptive_nms(
    boxes: Tensor,
    scores: Tensor,
    density: Tensor,
    iou_threshold: float = 0.5,
    *,
    labels: Tensor | None = None,
    max_num: int | None = None,
) -> Tensor:
    """Perform AdaptiveNMS, which raises the IoU threshold for boxes in a crowd.

    Boxes are visited by descending score, and each is kept unless a kept box suppresses it.
    A kept box ``i`` suppresses another when ``IoU > max(iou_threshold, density[i])``.

    A pair with an empty union has IoU 0, and an inverted box has no area. Overlaps are computed,
    and thresholds compared, in float64 if ``boxes`` is float64, and in float32 otherwise.

    Args:
        boxes: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``, with coordinates less than
            1e18 in magnitude and ``N`` at most 1e9.
        scores: The score of each box, shape ``(N,)``.
        density: The crowd density of each box, shape ``(N,)``: an estimate of the highest IoU
            between its object and any other object.
        iou_threshold: The threshold for kept boxes whose density is lower, in ``[0, 1]``.
        labels: The integer class label of each box, shape ``(N,)``. Boxes with different labels
            never suppress each other. ``None`` treats all boxes as one class.
        max_num: The maximum number of boxes to keep, at least 0. ``None`` sets no maximum.

    Returns:
        The int64 indices of the kept boxes, shape ``(K,)``, on the device of ``boxes``. They are
        sorted by descending score, and among equal scores by ascending index.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a tensor has the wrong shape, is not on the device of ``boxes`` or contains
            NaN or infinity, if ``labels`` has a fractional value, or if a coordinate, ``N`` or an
            option is out of range.
        RuntimeError: If called under ``torch.jit.trace``, other than for an ONNX export.
    """
    rule = rules.build_adaptive_rule(iou_threshold)
    run = record_nms if is_recording() else run_nms
    return run(rule, boxes, scores, labels, RuleInput('density', density, 1), max_num)


def feature_nms(
    boxes: Tensor,
    scores: Tensor,
    embeddings: Tensor,
    *,
    iou_low: float = 0.1,
    iou_high: float = 0.9,
    distance_threshold: float = 1.0,
    labels: Tensor | None = None,
    max_num: int | None = None,
) -> Tensor:
    """Perform FeatureNMS (Algorithm 2 of its paper), which uses embeddings where IoU is ambiguous.

    Boxes are visited by descending score, and each is kept unless a kept box suppresses it.
    A kept box suppresses another when ``IoU > iou_high``, or when ``IoU > iou_low`` and the
    Euclidean distance between their embeddings is less than ``distance_threshold``.

    A pair with an empty union has IoU 0, and an inverted box has no area. Overlaps are computed,
    and thresholds compared, in float64 if ``boxes`` is float64, and in float32 otherwise.

    Args:
        boxes: Boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``, with coordinates less than
            1e18 in magnitude and ``N`` at most 1e9.
        scores: The score of each box, shape ``(N,)``.
        embeddings: The embedding of each box, shape ``(N, D)``. They are not normalized here.
        iou_low: The IoU at or below which a box is never suppressed, at most ``iou_high``. With a
            negative value, the embeddings of disjoint boxes are compared too.
        iou_high: The IoU above which a box is always suppressed, in ``[0, 1]``.
        distance_threshold: The embedding distance below which two boxes are taken to show the same
            object, at least 0.
        labels: The integer class label of each box, shape ``(N,)``. Boxes with different labels
            never suppress each other. ``None`` treats all boxes as one class.
        max_num: The maximum number of boxes to keep, at least 0. ``None`` sets no maximum.

    Returns:
        The int64 indices of the kept boxes, shape ``(K,)``, on the device of ``boxes``. They are
        sorted by descending score, and among equal scores by ascending index.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a tensor has the wrong shape, is not on the device of ``boxes`` or contains
            NaN or infinity, if ``labels`` has a fractional value, or if a coordinate, ``N`` or an
            option is out of range.
        RuntimeError: If called under ``torch.jit.trace``, other than for an ONNX export.
    """
    rule = rules.build_feature_rule(iou_low, iou_high, distance_threshold)
    run = record_nms if is_recording() else run_nms
    return run(rule, boxes, scores, labels, RuleInput('embeddings', embeddings, 2), max_num)
