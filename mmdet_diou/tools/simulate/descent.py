"""The Distance-IoU paper's simulation (Algorithm 1): gradient descent from anchors to a target.

The boxes that are optimized are in ``(center_x, center_y, width, height)`` format. The target is
centered on the origin. A case is one combination of anchor center, anchor size and target size.
"""

from __future__ import annotations

import itertools
import math
from functools import cache

import numpy as np
from numba.core.dispatcher import Dispatcher

from mmdet_diou.ops.backends.cpu.bindings import formulas
from mmdet_diou.ops.formulas.geometry import ASPECT_SCALE, CIOU, DIOU, GIOU, IOU, Box
from mmdet_diou.utils.jit import compile_kernel, jit_inline

OVERLAP_TYPE_BY_LOSS = {'iou': IOU, 'giou': GIOU, 'diou': DIOU, 'ciou': CIOU}
DISK_RADIUS = 3
ANCHOR_AREAS = (0.5, 0.67, 0.75, 1, 1.33, 1.5, 2)
UNIT_AREA_SIZES = [(r**0.5, r**-0.5) for r in (1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4)]
CASES_PER_POINT = len(ANCHOR_AREAS) * len(UNIT_AREA_SIZES) ** 2
LEARNING_RATES = np.repeat([0.1, 0.01, 0.001], [160, 20, 20])

_CIOU_OPTIONS = (-1.0, False)  # no alpha gate, exact aspect-ratio gradient


def generate_anchor_centers(num_points: int) -> np.ndarray:
    """Generate points that cover the disk of radius ``DISK_RADIUS`` evenly, on a Fermat spiral.

    Args:
        num_points: The number of points.

    Returns:
        The x and y coordinates, shape ``(2, num_points)``.
    """
    index = np.arange(num_points)
    radius = DISK_RADIUS * np.sqrt((index + 0.5) / num_points)
    angle = index * math.pi * (3 - 5**0.5)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)])


def compute_errors(points: np.ndarray, loss_type: str, update_rule: str) -> np.ndarray:
    """Run every case at the given anchor centers, and compute the paper's ``E(t, n)``.

    Args:
        points: The anchor centers, shape ``(2, N)``.
        loss_type: ``'iou'``, ``'giou'``, ``'diou'`` or ``'ciou'``.
        update_rule: ``'exact'`` for the gradient of the loss, or ``'published'`` for the update in
            the authors' code.

    Returns:
        The L1 error after each iteration, summed over the cases of each point, shape
        ``(len(LEARNING_RATES), N)``.
    """
    errors = np.zeros((len(LEARNING_RATES), points.shape[1]))
    for area, (width, height), target_size in itertools.product(
        ANCHOR_AREAS, UNIT_AREA_SIZES, UNIT_AREA_SIZES
    ):
        boxes = np.empty((4, points.shape[1]))
        boxes[:2] = points
        boxes[2] = width * area**0.5
        boxes[3] = height * area**0.5
        build_descent_kernel(loss_type, update_rule)(boxes, *target_size, LEARNING_RATES, errors)
    return errors


@cache
def build_descent_kernel(loss_type: str, update_rule: str) -> Dispatcher:
    """Build the gradient descent kernel for one loss and update rule.

    Args:
        loss_type: ``'iou'``, ``'giou'``, ``'diou'`` or ``'ciou'``.
        update_rule: ``'exact'`` for the gradient of the loss, or ``'published'`` for the update in
            the authors' code.

    Returns:
        A kernel ``(boxes, target_w, target_h, learning_rates, errors)``. It updates ``boxes``,
        shape ``(4, N)``, in place, once for each of ``T`` learning rates, and adds the L1 error
        after each iteration to ``errors``, shape ``(T, N)``.
    """
    overlap_type = OVERLAP_TYPE_BY_LOSS[loss_type]
    is_published = update_rule == 'published'

    def descent_kernel(
        boxes: np.ndarray,
        target_w: float,
        target_h: float,
        learning_rates: np.ndarray,
        errors: np.ndarray,
    ) -> None:
        target = -target_w / 2, -target_h / 2, target_w / 2, target_h / 2
        xs, ys, ws, hs = boxes[0], boxes[1], boxes[2], boxes[3]
        for iteration in range(len(learning_rates)):
            learning_rate = learning_rates[iteration]
            iteration_errors = errors[iteration]
            for i in range(len(xs)):
                x, y, w, h = xs[i], ys[i], ws[i], hs[i]
                pred = x - w / 2, y - h / 2, x + w / 2, y + h / 2
                if is_published:
                    dx, dy, dw, dh = _compute_published_gradient(overlap_type, pred, target)
                else:
                    dx, dy, dw, dh = _compute_exact_gradient(overlap_type, pred, target)
                step_size = learning_rate * (2 - formulas.compute_iou_and_union(pred, target)[0])
                x, y = x - step_size * dx, y - step_size * dy
                w, h = w - step_size * dw, h - step_size * dh
                xs[i], ys[i], ws[i], hs[i] = x, y, w, h
                iteration_errors[i] += abs(x) + abs(y) + abs(w - target_w) + abs(h - target_h)

    return compile_kernel(descent_kernel, variant=f'_{loss_type}_{update_rule}')


@jit_inline
def _compute_exact_gradient(overlap_type: int, pred: Box, target: Box) -> Box:
    """Compute the gradient of the loss with respect to the center, width and height of ``pred``."""
    d_x1, d_y1, d_x2, d_y2 = formulas.compute_loss_gradient(
        overlap_type, pred, target, _CIOU_OPTIONS
    )
    return d_x1 + d_x2, d_y1 + d_y2, (d_x2 - d_x1) / 2, (d_y2 - d_y1) / 2


@jit_inline
def _compute_published_gradient(overlap_type: int, pred: Box, target: Box) -> Box:
    """Compute what the authors' code uses as the gradient.

    docs/simulation.md lists how it differs from the exact gradient.
    """
    dx, dy, dw, dh = _compute_exact_gradient(IOU, pred, target)
    dw, dh = 2 * dw, 2 * dh
    if overlap_type != IOU:
        penalty_dx, penalty_dw = _compute_published_penalty_gradient(overlap_type, 0, pred, target)
        penalty_dy, penalty_dh = _compute_published_penalty_gradient(overlap_type, 1, pred, target)
        dx, dy, dw, dh = dx + penalty_dx, dy + penalty_dy, dw + penalty_dw, dh + penalty_dh
    if overlap_type == CIOU:
        iou, _union = formulas.compute_iou_and_union(pred, target)
        alpha, _v, angle_difference = formulas.compute_aspect_terms(
            pred, target, iou, _CIOU_OPTIONS
        )
        width, height = formulas.compute_box_size(pred)
        d_angle = 2 * ASPECT_SCALE * alpha * angle_difference
        dw, dh = dw + d_angle * height, dh - d_angle * width
    return dx, dy, dw, dh


@jit_inline
def _compute_published_penalty_gradient(
    overlap_type: int, axis: int, pred: Box, target: Box
) -> tuple[float, float]:
    """Compute the authors' derivatives of the penalty for the center and the size on one axis."""
    other_axis = 1 - axis
    min_outside = 1.0 * (pred[axis] < target[axis])
    max_outside = 1.0 * (pred[axis + 2] > target[axis + 2])
    enclosing_size = formulas.compute_box_size(formulas.compute_enclosing_box(pred, target))
    if overlap_type == GIOU:
        x1, y1, x2, y2 = formulas.compute_intersection_box(pred, target)
        intersection_size = x2 - x1, y2 - y1  # negative for disjoint boxes
        union = (
            formulas.compute_area(pred)
            + formulas.compute_area(target)
            - intersection_size[0] * intersection_size[1]
        )
        inverse_area = 1 / (enclosing_size[0] * enclosing_size[1])
        d_enclosing = union * inverse_area * enclosing_size[other_axis]
        d_union = (
            2 * formulas.compute_box_size(pred)[other_axis]
            - (2 - min_outside - max_outside) * intersection_size[other_axis]
        )
        d_center = (max_outside - min_outside) * (d_enclosing - intersection_size[other_axis])
        d_size = (min_outside + max_outside) * d_enclosing - d_union
        return d_center * inverse_area, d_size * inverse_area

    scale = 2 / (enclosing_size[0] ** 2 + enclosing_size[1] ** 2)
    penalty = formulas.compute_distance_penalty(pred, target)
    mean_outside = (min_outside + max_outside) / 2
    offset = formulas.compute_center_offset(pred, target)[axis]
    # -1 where both edges of pred lie outside the target
    axis_factor = mean_outside - 2 * min_outside * max_outside
    half_perimeter = enclosing_size[0] + enclosing_size[1]
    d_center = offset + half_perimeter * (max_outside - min_outside) * penalty
    d_size = enclosing_size[axis] * axis_factor + enclosing_size[other_axis] * mean_outside
    return scale * d_center, -scale * d_size * penalty
