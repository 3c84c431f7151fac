"""Plots that reproduce Figures 1, 3(b) and 4 of the Distance-IoU paper."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from .descent import CASES_PER_POINT, build_descent_kernel

_DISPLAY_NAMES = {'iou': 'IoU', 'giou': 'GIoU', 'diou': 'DIoU', 'ciou': 'CIoU'}
_COLORS = {'iou': 'tab:gray', 'giou': 'tab:blue', 'diou': 'tab:red', 'ciou': 'tab:orange'}
# (center_x, center_y, width, height). The paper gives no coordinates for Figure 1, so these only
# approximate it.
_ANCHOR = (2.4, 3.2, 1.0, 0.7)
_TARGET = (0.0, 0.0, 1.0, 1.0)
_SNAPSHOT_ITERATIONS = {'giou': (40, 100, 400), 'diou': (20, 40, 120)}


def plot_regression_snapshots(update_rule: str) -> Figure:
    """Plot one box at three iterations of its regression with GIoU and with DIoU (Figure 1).

    Args:
        update_rule: ``'exact'`` or ``'published'``.

    Returns:
        The Matplotlib figure.
    """
    figure = Figure(figsize=(8, 5.8), layout='constrained')
    figure.suptitle(f'From the black anchor to the green target ({update_rule} step, rate 0.1)')
    axes_grid = figure.subplots(2, 3, sharex=True, sharey=True)
    for (loss_type, iteration_counts), axes_row in zip(_SNAPSHOT_ITERATIONS.items(), axes_grid):
        for num_iterations, axes in zip(iteration_counts, axes_row):
            box = np.array(_ANCHOR).reshape(4, 1)
            build_descent_kernel(loss_type, update_rule)(
                box, *_TARGET[2:], np.full(num_iterations, 0.1), np.zeros((num_iterations, 1))
            )
            outlines = (
                (_TARGET, 'tab:green', 4),
                (_ANCHOR, 'black', 2),
                (box[:, 0], _COLORS[loss_type], 2),
            )
            for (x, y, w, h), color, line_width in outlines:
                corner = x - w / 2, y - h / 2
                axes.add_patch(Rectangle(corner, w, h, fill=False, color=color, lw=line_width))
            title = f'{_DISPLAY_NAMES[loss_type]}, step {num_iterations}'
            axes.set(title=title, xlim=(-1.5, 4), ylim=(-1, 4.5), aspect='equal')
    return figure


def plot_error_curves(errors: Mapping[str, np.ndarray], update_rule: str) -> Figure:
    """Plot the total error of each loss against the iteration (Figure 3(b)).

    Args:
        errors: For each loss type, the L1 errors by iteration and anchor center, shape ``(T, N)``.
        update_rule: The name of the update rule, for the title.

    Returns:
        The Matplotlib figure.
    """
    figure = Figure(figsize=(6, 4.2), layout='constrained')
    axes = figure.subplots()
    for loss_type, error_matrix in errors.items():
        iterations = np.arange(1, len(error_matrix) + 1)
        axes.plot(
            iterations,
            error_matrix.sum(axis=1),
            label=_DISPLAY_NAMES[loss_type],
            color=_COLORS[loss_type],
        )
    title = f'{error_matrix.shape[1] * CASES_PER_POINT:,} cases ({update_rule} step)'
    axes.set(title=title, xlabel='Step', ylabel='Summed L1 error', xlim=(0, len(error_matrix)))
    axes.set_ylim(bottom=0)
    axes.legend()
    return figure


def plot_final_errors(
    points: np.ndarray, errors: Mapping[str, np.ndarray], update_rule: str
) -> Figure:
    """Plot the final error of each loss at each anchor center (Figure 4).

    Args:
        points: The anchor centers, shape ``(2, N)``.
        errors: For each loss type, the L1 errors by iteration and anchor center, shape ``(T, N)``.
        update_rule: The name of the update rule, for the title.

    Returns:
        The Matplotlib figure.
    """
    figure = Figure(figsize=(12, 3.4), layout='constrained')
    figure.suptitle(f"Final error by the anchors' offset from the target ({update_rule} step)")
    axes_row = figure.subplots(1, len(errors), sharex=True, sharey=True)
    final_errors = np.array([error_matrix[-1] for error_matrix in errors.values()])
    color_norm = LogNorm(final_errors.min(), final_errors.max())
    marker_size = min(30_000 / points.shape[1], 200)
    for loss_type, point_errors, axes in zip(errors, final_errors, axes_row):
        markers = axes.scatter(
            *points, c=point_errors, s=marker_size, norm=color_norm, linewidths=0
        )
        axes.set(title=_DISPLAY_NAMES[loss_type], aspect='equal')
    figure.colorbar(markers, ax=axes_row, label=f'L1 error of {CASES_PER_POINT} cases')
    return figure
