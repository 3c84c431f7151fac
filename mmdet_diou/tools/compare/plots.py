"""The report's charts, all of which show the held-out images."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mmdet_diou.tools.reporting import create_chart

from .comparison import Comparison, MethodResult
from .diagnosis import DENSITY_BIN_EDGES, RECALL_POINTS
from .formatting import CURRENT_LABEL, SELECTION_LABEL
from .methods import NMS_IOU_THRESHOLDS, VOTING_KEY


def list_charted_results(comparison: Comparison) -> dict[str, MethodResult]:
    """List by label the current NMS, the tuned methods without box voting, and the best of all."""
    tuned_results = {
        name: result
        for name, result in comparison.tuned_results.items()
        if VOTING_KEY not in result.setting
    }
    return {
        CURRENT_LABEL: comparison.current_result,
        **tuned_results,
        SELECTION_LABEL: comparison.selected_result,
    }


def plot_threshold_sweep(comparison: Comparison) -> Figure:
    """Plot the objective of each tunable method against the IoU threshold of its NMS.

    Args:
        comparison: The results to plot.

    Returns:
        A line chart. A method without an ``iou_threshold`` is a horizontal line at its tuned value.
    """
    figure, axes = create_chart('IoU threshold', comparison.objective)
    for name, result in list_charted_results(comparison).items():
        if name in comparison.threshold_sweeps:
            style = _get_method_style(comparison, name)
            axes.plot(NMS_IOU_THRESHOLDS, comparison.threshold_sweeps[name], marker='.', **style)
        else:
            style = _get_method_style(comparison, name) | {'linestyle': ':'}
            axes.axhline(result.metrics_held_out[comparison.objective], **style)
    axes.legend(fontsize='small')
    return figure


def plot_precision_recall(comparison: Comparison) -> Figure:
    """Plot the precision-recall curve of each tuned method at IoU 0.5.

    Args:
        comparison: The results to plot.

    Returns:
        A line chart, averaged over the classes.
    """
    figure, axes = create_chart('Recall', 'Precision at IoU 0.5')
    for name, result in list_charted_results(comparison).items():
        axes.plot(
            RECALL_POINTS,
            comparison.diagnose_errors(result).precision,
            **_get_method_style(comparison, name),
        )
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.legend(fontsize='small', loc='lower left')
    return figure


def plot_recall_by_density(comparison: Comparison) -> Figure:
    """Plot the recall of each tuned method by how much the objects overlap each other.

    Args:
        comparison: The results to plot.

    Returns:
        A bar chart with a group of bars for each bin of ``DENSITY_BIN_EDGES``.
    """
    figure, axes = create_chart('Largest IoU with another object (number of objects)', 'Recall')
    gt_counts = np.array(comparison.diagnose_errors(comparison.current_result).gt_counts)
    bin_inds = np.arange(len(gt_counts))
    bar_width = 0.8 / len(list_charted_results(comparison))
    for method_index, (name, result) in enumerate(list_charted_results(comparison).items()):
        style = _get_method_style(comparison, name)
        recall = np.array(comparison.diagnose_errors(result).true_positive_counts) / np.maximum(
            gt_counts, 1
        )
        left = bin_inds - 0.4 + method_index * bar_width
        axes.bar(left, recall, bar_width, align='edge', color=style['color'], label=style['label'])
    bins = zip(DENSITY_BIN_EDGES, DENSITY_BIN_EDGES[1:], gt_counts)
    axes.set_xticks(bin_inds, [f'{lower:g}–{upper:g}\n({count})' for lower, upper, count in bins])
    axes.set_ylim(0, 1.45)
    axes.set_yticks(np.linspace(0, 1, 6))
    axes.legend(fontsize='small', ncols=2, loc='upper right')
    return figure


def _get_method_style(comparison: Comparison, name: str) -> dict[str, Any]:
    results = list_charted_results(comparison)
    uses_ground_truth = results[name].method.uses_ground_truth
    return dict(
        label=name + (' (ground truth)' if uses_ground_truth else ''),
        color=f'C{list(results).index(name)}',
        linestyle='--' if uses_ground_truth else '-',
    )
