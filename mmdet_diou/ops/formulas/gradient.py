"""The analytic gradient of the box losses, for the compiled backends.

The eager backend gets the same values from autograd. The restrictions listed in ``geometry.py``
apply here too. A variable ``d_x`` is the derivative of the loss with respect to ``x``.
"""

from torch import where, zeros_like

from .geometry import (
    ASPECT_SCALE,
    CIOU,
    DIOU,
    GIOU,
    HALF,
    ONE,
    ZERO,
    Box,
    Value,
    compute_area,
    compute_aspect_terms,
    compute_box_size,
    compute_center_offset,
    compute_distance_penalty,
    compute_enclosing_box,
    compute_intersection_box,
    compute_iou_and_union,
    compute_squared_diagonal,
    divide_or_zero,
    propagate_nonfinite,
)


def compute_max_subgradient(x: Value, other: Value) -> Value:
    """Differentiate ``max(x, other)`` with respect to ``x``. A tie gives 0.5, as in PyTorch."""
    return where(x > other, ONE, where(x == other, HALF, ZERO))


def compute_edge_gradients(
    axis: int, pred: Box, target: Box, length_gradients: Value
) -> tuple[Value, Value]:
    """Apply the chain rule from the lengths along one axis to the two edges of ``pred``.

    Args:
        axis: 0 for x, 1 for y.
        pred: The predicted box.
        target: The target box.
        length_gradients: The derivatives of the loss with respect to the side of ``pred``, the side
            of the intersection, the side of the enclosing box and the center of ``pred``.

    Returns:
        The derivatives with respect to ``pred[axis]`` and ``pred[axis + 2]``.
    """
    d_side, d_intersection_side, d_enclosing_side, d_center = length_gradients
    intersection = compute_intersection_box(pred, target)
    enclosing = compute_enclosing_box(pred, target)
    # Each side is clamped at 0, so an inverted one passes no gradient.
    via_pred = d_side * compute_max_subgradient(pred[axis + 2], pred[axis])
    via_intersection = d_intersection_side * compute_max_subgradient(
        intersection[axis + 2], intersection[axis]
    )
    via_enclosing = d_enclosing_side * compute_max_subgradient(enclosing[axis + 2], enclosing[axis])
    # An edge inside the target's bounds the intersection; one outside bounds the enclosing box.
    min_edge_inside = compute_max_subgradient(pred[axis], target[axis])
    max_edge_inside = compute_max_subgradient(target[axis + 2], pred[axis + 2])
    via_center = d_center * HALF + propagate_nonfinite(pred, target)
    d_min_edge = via_center - (
        via_pred + via_intersection * min_edge_inside + via_enclosing * (ONE - min_edge_inside)
    )
    d_max_edge = via_center + (
        via_pred + via_intersection * max_edge_inside + via_enclosing * (ONE - max_edge_inside)
    )
    return d_min_edge, d_max_edge


def compute_loss_gradient(overlap_type: int, pred: Box, target: Box, ciou_options: Value) -> Box:
    """Compute the gradient of ``1 - overlap`` with respect to ``pred``, with ``α`` held constant.

    Args:
        overlap_type: ``IOU``, ``GIOU``, ``DIOU`` or ``CIOU``.
        pred: The predicted box.
        target: The target box.
        ciou_options: ``(alpha_gate, paper_gradient)``, as in ``OverlapSpec``.

    Returns:
        The derivatives with respect to ``(x1, y1, x2, y2)``, NaN if a coordinate is not finite.
    """
    enclosing = compute_enclosing_box(pred, target)
    w, h = compute_box_size(pred)
    intersection_w, intersection_h = compute_box_size(compute_intersection_box(pred, target))
    enclosing_w, enclosing_h = compute_box_size(enclosing)
    iou, union = compute_iou_and_union(pred, target)

    zero = zeros_like(iou)
    d_enclosing_w, d_enclosing_h = zero, zero
    d_center_x, d_center_y = zero, zero
    d_union = divide_or_zero(iou, union)
    if overlap_type == GIOU:
        inverse_area = divide_or_zero(ONE, compute_area(enclosing))
        d_union = d_union - inverse_area
        d_enclosing_w = (union * inverse_area) * (inverse_area * enclosing_h)
        d_enclosing_h = (union * inverse_area) * (inverse_area * enclosing_w)
    if overlap_type >= DIOU:
        scale = divide_or_zero(ONE, compute_squared_diagonal(enclosing) * HALF)
        dx, dy = compute_center_offset(pred, target)
        d_center_x, d_center_y = scale * dx, scale * dy
        d_enclosing_w = -compute_distance_penalty(pred, target) * (scale * enclosing_w)
        d_enclosing_h = -compute_distance_penalty(pred, target) * (scale * enclosing_h)

    d_intersection = -divide_or_zero(ONE, union) - d_union
    d_w, d_h = d_union * h, d_union * w
    if overlap_type == CIOU:
        _alpha_gate, paper_gradient = ciou_options
        alpha, _v, angle_difference = compute_aspect_terms(pred, target, iou, ciou_options)
        d_angle = alpha * ASPECT_SCALE * (angle_difference + angle_difference)
        if not paper_gradient:
            d_angle = divide_or_zero(d_angle, compute_squared_diagonal(pred))
        d_w, d_h = d_w + d_angle * h, d_h - d_angle * w

    d_x1, d_x2 = compute_edge_gradients(
        0, pred, target, (d_w, d_intersection * intersection_h, d_enclosing_w, d_center_x)
    )
    d_y1, d_y2 = compute_edge_gradients(
        1, pred, target, (d_h, d_intersection * intersection_w, d_enclosing_h, d_center_y)
    )
    return d_x1, d_y1, d_x2, d_y2
