"""The geometry of one pair of boxes, written once for every backend.

When imported directly, this module operates on tensors. The compiled backends rebind the constants,
and the names imported from ``torch``, to their versions (see ``backends/rebind.py``). A function
here must therefore use only what both Numba and Triton compile: arithmetic, those names, tuples, a
single ``return``, and ``if`` on options, never on coordinates. Floats are named constants because
in Numba a literal would promote float32 to float64.
"""

import math
from typing import Any

from torch import atan2, detach, divide, maximum, minimum, where, zeros_like
from torch import pow as power

Value = Any  # a scalar in Numba, a block in Triton, otherwise a tensor
Box = tuple[Value, ...]  # x1, y1, x2, y2

ZERO = 0.0
HALF = 0.5
ONE = 1.0
ASPECT_SCALE = 4 / math.pi**2
# With larger coordinates, a squared diagonal could overflow float32.
MAX_COORDINATE = 1e18

# Values of overlap_type
IOU = 0
GIOU = 1
DIOU = 2
CIOU = 3

# Values of rule_type
GREEDY_RULE = 0
DIOU_RULE = 1
ADAPTIVE_RULE = 2
FEATURE_RULE = 3


def clamp_nonnegative(x: Value) -> Value:
    """Compute ``max(x, 0)``."""
    return maximum(x, zeros_like(x))


def divide_or_zero(numerator: Value, denominator: Value) -> Value:
    """Divide, or return 0 where ``denominator`` is 0.

    Adding an epsilon instead would make the result depend on the scale of the boxes.
    """
    is_zero = denominator == ZERO
    return where(is_zero, ZERO, divide(numerator, where(is_zero, ONE, denominator)))


def compute_box_size(box: Box) -> tuple[Value, Value]:
    """Compute the width and height of ``box``. An inverted side has length 0."""
    return clamp_nonnegative(box[2] - box[0]), clamp_nonnegative(box[3] - box[1])


def compute_area(box: Box) -> Value:
    """Compute the area of ``box``, which is 0 if it is inverted."""
    width, height = compute_box_size(box)
    return width * height


def compute_squared_diagonal(box: Box) -> Value:
    """Compute ``width² + height²`` of ``box``."""
    width, height = compute_box_size(box)
    return width * width + height * height


def compute_intersection_box(a: Box, b: Box) -> Box:
    """Compute the intersection of two boxes, which is inverted if they are disjoint."""
    return maximum(a[0], b[0]), maximum(a[1], b[1]), minimum(a[2], b[2]), minimum(a[3], b[3])


def compute_enclosing_box(a: Box, b: Box) -> Box:
    """Compute the smallest box that encloses both boxes."""
    return minimum(a[0], b[0]), minimum(a[1], b[1]), maximum(a[2], b[2]), maximum(a[3], b[3])


def compute_iou_and_union(a: Box, b: Box) -> tuple[Value, Value]:
    """Compute the IoU of two boxes and the area of their union. An empty union gives IoU 0."""
    intersection = compute_area(compute_intersection_box(a, b))
    union = compute_area(a) + compute_area(b) - intersection
    return divide_or_zero(intersection, union), union


def compute_center_offset(a: Box, b: Box) -> tuple[Value, Value]:
    """Compute the center of ``a`` minus the center of ``b``, as ``(dx, dy)``."""
    # Subtracting before adding preserves precision for boxes far from the origin.
    return ((a[0] - b[0]) + (a[2] - b[2])) * HALF, ((a[1] - b[1]) + (a[3] - b[3])) * HALF


def compute_distance_penalty(a: Box, b: Box) -> Value:
    """Compute ``ρ²/c²``, Eq. 6 of the Distance-IoU paper."""
    dx, dy = compute_center_offset(a, b)
    return divide_or_zero(dx * dx + dy * dy, compute_squared_diagonal(compute_enclosing_box(a, b)))


def compute_aspect_angle(box: Box, paper_gradient: Value) -> Value:
    """Compute ``arctan(width / height)`` of ``box``, or 0 if it is a point."""
    width, height = compute_box_size(box)
    squared_diagonal = compute_squared_diagonal(box)
    is_point = squared_diagonal == ZERO
    angle = atan2(where(is_point, ZERO, width), where(is_point, ONE, height))
    if paper_gradient:
        # The value is unchanged, but its gradient is multiplied by w² + h², which cancels the
        # 1 / (w² + h²) of Eq. 12.
        angle = detach(angle) + (angle - detach(angle)) * detach(squared_diagonal)
    return angle


def compute_aspect_terms(
    a: Box, b: Box, iou: Value, ciou_options: Value
) -> tuple[Value, Value, Value]:
    """Compute the factors of CIoU's aspect-ratio penalty, ``αv``.

    Args:
        a: The first box.
        b: The second box.
        iou: Their IoU.
        ciou_options: ``(alpha_gate, paper_gradient)``, as in ``OverlapSpec``.

    Returns:
        ``α`` (Eq. 11 of the Distance-IoU paper), detached; ``v`` (Eq. 9); and the aspect angle of
        ``a`` minus that of ``b``.
    """
    alpha_gate, paper_gradient = ciou_options
    angle_difference = compute_aspect_angle(a, paper_gradient) - compute_aspect_angle(
        b, paper_gradient
    )
    v = ASPECT_SCALE * angle_difference * angle_difference
    return (
        detach(where(iou > alpha_gate, divide_or_zero(v, clamp_nonnegative(ONE - iou) + v), ZERO)),
        v,
        angle_difference,
    )


def sum_coordinates(a: Box, b: Box) -> Value:
    """Sum the eight coordinates of two boxes."""
    return a[0] + a[1] + a[2] + a[3] + b[0] + b[1] + b[2] + b[3]


def propagate_nonfinite(a: Box, b: Box) -> Value:
    """Return 0 if every coordinate is finite, else NaN.

    Adding this to a result exposes a NaN or infinity that ``minimum`` and ``maximum`` would drop.
    """
    return detach(sum_coordinates(a, b)) * ZERO


def compute_overlap(overlap_type: int, a: Box, b: Box, ciou_options: Value) -> Value:
    """Compute the IoU, GIoU, DIoU or CIoU of two boxes.

    Args:
        overlap_type: ``IOU``, ``GIOU``, ``DIOU`` or ``CIOU``.
        a: The first box.
        b: The second box.
        ciou_options: ``(alpha_gate, paper_gradient)``, as in ``OverlapSpec``.

    Returns:
        The overlap, or NaN if a coordinate is not finite. The loss is 1 minus this value.
    """
    iou, union = compute_iou_and_union(a, b)
    # The product is 0 for finite boxes. Otherwise it also makes autograd's gradient NaN, which is
    # how AMP detects an overflow.
    overlap = iou + sum_coordinates(a, b) * propagate_nonfinite(a, b)
    if overlap_type == GIOU:
        enclosing_area = compute_area(compute_enclosing_box(a, b))
        overlap = overlap - divide_or_zero(enclosing_area - union, enclosing_area)
    if overlap_type >= DIOU:
        overlap = overlap - compute_distance_penalty(a, b)
    if overlap_type == CIOU:
        alpha, v, _angle_difference = compute_aspect_terms(a, b, iou, ciou_options)
        overlap = overlap - alpha * v
    return overlap


def is_suppressed(
    rule_type: int,
    kept_box: Box,
    candidate_box: Box,
    density: Value,
    distance: Value,
    thresholds: Value,
) -> Value:
    """Test whether ``kept_box`` suppresses ``candidate_box``.

    Args:
        rule_type: ``GREEDY_RULE``, ``DIOU_RULE``, ``ADAPTIVE_RULE`` or ``FEATURE_RULE``.
        kept_box: A box that NMS has kept.
        candidate_box: A box that comes later in the score order.
        density: The density of ``kept_box``. Only ``ADAPTIVE_RULE`` reads it.
        distance: The distance between the two embeddings. Only ``FEATURE_RULE`` reads it.
        thresholds: ``(iou_threshold, beta, iou_high, distance_threshold)``, as in
            ``SuppressionRule``.

    Returns:
        True where ``candidate_box`` is suppressed.
    """
    iou_threshold, beta, iou_high, distance_threshold = thresholds
    iou, _union = compute_iou_and_union(kept_box, candidate_box)
    if rule_type == DIOU_RULE:
        suppressed = (
            iou - power(compute_distance_penalty(kept_box, candidate_box), beta) >= iou_threshold
        )
    elif rule_type == ADAPTIVE_RULE:
        suppressed = iou > maximum(iou_threshold, density)
    elif rule_type == FEATURE_RULE:
        suppressed = (iou > iou_high) | ((iou > iou_threshold) & (distance < distance_threshold))
    else:
        suppressed = iou > iou_threshold
    return suppressed
