"""Aggregates the cells' metrics over the seeds, and compares the rows."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .cells import Cell
from .metrics import is_lower_better, select_metrics
from .schema import CellRecord, Difference, Failure, MetricSummary, Results, Row
from .significance import (
    SIGNIFICANCE_LEVEL,
    adjust_p_values,
    compute_paired_p_value,
    compute_welch_p_value,
)
from .variants import Variant


def collect_results(
    cells: Sequence[Cell], config: str, cfg_options: Mapping[str, Any], metric_names: Sequence[str]
) -> Results:
    """Read what the cells have finished.

    Args:
        cells: The cells of a run, in any state. The variant of the first is the reference.
        config: The name of the user's config.
        cfg_options: The value of ``--cfg-options``.
        metric_names: The value of ``--metrics``.

    Returns:
        The content of ``ablation.json``, with the rows of greedy NMS first.

    Raises:
        UsageError: If the evaluator does not have a metric of ``metric_names``.
    """
    records = list(map(_read_cell, cells))
    tests = [metrics for record in records for metrics in record['metrics'].values()]
    common_keys = [key for key in next(iter(tests), ()) if all(key in test for test in tests)]
    metric_keys = select_metrics(metric_names, common_keys)
    variants = list({cell.variant.name: cell.variant for cell in cells}.values())
    rows_by_nms = [
        [_build_row(variant, nms_name, records, metric_keys) for variant in variants]
        for nms_name in variants[0].test_values
    ]
    for name, key in metric_keys.items():
        _add_differences(rows_by_nms, name, -1 if is_lower_better(key) else 1)
    return Results(
        config=config,
        cfg_options=dict(cfg_options),
        significance_level=SIGNIFICANCE_LEVEL,
        metric_keys=metric_keys,
        rows=[row for rows in rows_by_nms for row in rows],
        cells=records,
    )


def _read_cell(cell: Cell) -> CellRecord:
    is_finished = cell.is_finished()
    failure = None
    if not is_finished and (saved_failure := cell.read_failure()):
        stage, message = saved_failure
        failure = Failure(stage=stage, message=message, log=str(cell.get_log_path(stage)))
    return CellRecord(
        variant=cell.variant.name,
        seed=cell.seed,
        status='finished' if is_finished else 'failed' if failure else 'pending',
        directory=str(cell.directory),
        failure=failure,
        metrics=cell.read_metrics(),
        validation=cell.read_validation(),
    )


def _build_row(
    variant: Variant, nms_name: str, records: Sequence[CellRecord], metric_keys: Mapping[str, str]
) -> Row:
    metrics_by_seed = {
        record['seed']: record['metrics'][nms_name]
        for record in records
        if record['variant'] == variant.name and nms_name in record['metrics']
    }
    summaries = {}
    for name, key in metric_keys.items():
        if values := [metrics[key] for metrics in metrics_by_seed.values()]:
            summaries[name] = MetricSummary(
                values=values,
                mean=statistics.mean(values),
                std=statistics.stdev(values) if len(values) > 1 else None,
                vs_reference=None,
                vs_greedy=None,
            )
    return Row(
        variant=variant.name,
        description=variant.description,
        nms=nms_name,
        seeds=list(metrics_by_seed),
        metrics=summaries,
    )


def _add_differences(rows_by_nms: Sequence[Sequence[Row]], name: str, sign: int) -> None:
    """Set ``vs_reference`` and ``vs_greedy`` of one metric; ``sign`` is -1 for a miss rate."""
    greedy_rows = rows_by_nms[0]
    reference = greedy_rows[0]['metrics'].get(name)
    for rows in rows_by_nms:
        summaries = [row['metrics'][name] for row in rows[1:] if name in row['metrics']]
        if reference is not None:
            for summary in summaries:
                p_value = compute_welch_p_value(summary['values'], reference['values'])
                summary['vs_reference'] = _build_difference(
                    summary['values'], reference['values'], p_value, sign
                )
            _add_significance(summary['vs_reference'] for summary in summaries)
        if rows is greedy_rows:
            continue
        for row, greedy_row in zip(rows, greedy_rows):
            if name in row['metrics']:
                row['metrics'][name]['vs_greedy'] = _compare_paired(row, greedy_row, name, sign)
        _add_significance(row['metrics'][name]['vs_greedy'] for row in rows if row['metrics'])
        if summary_of_reference := rows[0]['metrics'].get(name):  # the same checkpoints
            summary_of_reference['vs_reference'] = summary_of_reference['vs_greedy']


def _compare_paired(row: Row, other_row: Row, name: str, sign: int) -> Difference | None:
    seeds = [seed for seed in row['seeds'] if seed in other_row['seeds']]
    if not seeds:
        return None
    values, others = (
        [item['metrics'][name]['values'][item['seeds'].index(seed)] for seed in seeds]
        for item in (row, other_row)
    )
    p_value = compute_paired_p_value([value - other for value, other in zip(values, others)])
    return _build_difference(values, others, p_value, sign)


def _build_difference(
    values: Sequence[float], others: Sequence[float], p_value: float | None, sign: int
) -> Difference:
    other_mean = statistics.mean(others)
    value = statistics.mean(values) - other_mean
    return Difference(
        value=value,
        relative_improvement=sign * value / abs(other_mean) if other_mean else None,
        p_value=p_value,
        adjusted_p_value=None,
        exceeds_noise=None,
    )


def _add_significance(differences: Iterable[Difference | None]) -> None:
    """Correct the p-values of differences that are read together, and apply the level."""
    tested = [
        (item, item['p_value']) for item in differences if item and item['p_value'] is not None
    ]
    adjusted_p_values = adjust_p_values([p_value for _, p_value in tested])
    for (difference, _), adjusted_p_value in zip(tested, adjusted_p_values):
        difference['adjusted_p_value'] = adjusted_p_value
        difference['exceeds_noise'] = adjusted_p_value < SIGNIFICANCE_LEVEL
