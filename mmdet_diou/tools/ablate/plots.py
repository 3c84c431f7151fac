"""Plots the validation metrics during training."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mmdet_diou.tools.reporting import create_chart

from .metrics import find_key
from .schema import CellRecord

_NUM_COLORS = 10
_LINE_STYLES = ('-', '--', ':', '-.')


def plot_validation_curves(cells: Sequence[CellRecord], metric_name: str) -> Figure | None:
    """Plot one validation metric of each variant against the epoch or the iteration.

    Args:
        cells: The cells, of which only the finished ones are plotted.
        metric_name: A column of the report.

    Returns:
        A chart of the mean over the seeds, with a band of one standard deviation. ``None`` if no
        validation has the metric.
    """
    curves: dict[str, dict[int, list[float]]] = {
        cell['variant']: defaultdict(list) for cell in cells
    }
    unit = None
    for cell in cells:
        for point in cell['validation'] if cell['status'] == 'finished' else ():
            if key := find_key(metric_name, list(point['metrics'])):
                unit = 'iteration' if point['epoch'] is None else 'epoch'
                curves[cell['variant']][point[unit]].append(100 * point['metrics'][key])
    if unit is None:
        return None
    # An unescaped $ would start a formula.
    figure, axes = create_chart(unit.title(), f'Validation {metric_name}'.replace('$', r'\$'))
    for index, (variant, values_by_step) in enumerate(curves.items()):
        if steps := sorted(values_by_step):
            samples = [values_by_step[step] for step in steps]
            means = np.array([np.mean(values) for values in samples])
            deviations = [np.std(values, ddof=1) if len(values) > 1 else 0 for values in samples]
            color = f'C{index % _NUM_COLORS}'
            line_style = _LINE_STYLES[index // _NUM_COLORS % len(_LINE_STYLES)]
            axes.plot(steps, means, marker='.', color=color, linestyle=line_style, label=variant)
            axes.fill_between(
                steps, means - deviations, means + deviations, color=color, alpha=0.12, linewidth=0
            )
    axes.xaxis.set_major_locator(MaxNLocator('auto', integer=True, steps=[1, 2, 5, 10]))
    axes.legend(fontsize='small')
    return figure
