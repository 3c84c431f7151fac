"""Tests whether a difference between two rows exceeds the noise between seeds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from scipy import stats

SIGNIFICANCE_LEVEL = 0.05
# CocoMetric rounds to 0.001, so equal values do not show that there is no noise. This is the
# standard deviation of that rounding.
MIN_STANDARD_DEVIATION = 0.001 / math.sqrt(12)


def compute_welch_p_value(values: Sequence[float], others: Sequence[float]) -> float | None:
    """Run Welch's two-sided t-test on the metrics of separately trained detectors.

    Returns:
        The p-value, or ``None`` if either sample has fewer than two values.
    """
    if min(len(values), len(others)) < 2:
        return None
    summaries = [
        (
            statistics.mean(sample),
            max(statistics.stdev(sample), MIN_STANDARD_DEVIATION),
            len(sample),
        )
        for sample in (values, others)
    ]
    return float(stats.ttest_ind_from_stats(*summaries[0], *summaries[1], equal_var=False).pvalue)


def compute_paired_p_value(differences: Sequence[float]) -> float | None:
    """Run a two-sided paired t-test on the differences between two tests of each checkpoint.

    Returns:
        The p-value, or ``None`` if there are fewer than two differences.
    """
    count = len(differences)
    if count < 2:
        return None
    deviation = max(statistics.stdev(differences), math.sqrt(2) * MIN_STANDARD_DEVIATION)
    t_statistic = statistics.mean(differences) / deviation * math.sqrt(count)
    return float(2 * stats.t.sf(abs(t_statistic), count - 1))


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction, so that the significance level holds for all tests together.

    Returns:
        The adjusted p-values, in the order of ``p_values``.
    """
    adjusted = [0.0] * len(p_values)
    running_max = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(running_max, 1.0)
    return adjusted
