"""Formats the results as the tables and sentences that the terminal and both reports show."""

from __future__ import annotations

from typing import NamedTuple

from mmdet_diou.tools.compare.formatting import format_percent

from .schema import Difference, MetricSummary, Results, Row
from .variants import UNCHANGED_NMS

_NMS_LABELS = {'greedy': 'greedy NMS', 'diou': 'DIoU-NMS', UNCHANGED_NMS: "the config's own output"}
_MISSING = '–'


class Table(NamedTuple):
    """A table of text, whose first column is a label and whose others are numbers."""

    title: str
    headers: list[str]
    rows: list[list[str]]


def build_tables(results: Results) -> list[Table]:
    """Build a table of the losses for each NMS, and one of DIoU-NMS against greedy NMS."""
    names = list(results['metric_keys'])
    if not names:
        return []
    tables = []
    for nms_name in dict.fromkeys(row['nms'] for row in results['rows']):
        headers = [header for name in names for header in (name, 'Rel. improv.')]
        rows = [_format_loss_row(row, names) for row in results['rows'] if row['nms'] == nms_name]
        title = f'Tested with {_NMS_LABELS[nms_name]}'
        tables.append(Table(title, ['Loss', 'Seeds', *headers], rows))
    if diou_rows := [row for row in results['rows'] if row['nms'] == 'diou']:
        rows = [_format_nms_row(row, names) for row in diou_rows]
        title = 'DIoU-NMS minus greedy NMS, on the same checkpoints'
        tables.append(Table(title, ['Loss', *names], rows))
    return tables


def format_legend(results: Results) -> str:
    """Explain the columns of ``build_tables``."""
    reference = results['rows'][0]
    return (
        'Metrics are in percent: the mean ± the standard deviation over the seeds, of the last '
        f'checkpoint. The relative improvement is over {reference["variant"]} with '
        f'{_NMS_LABELS[reference["nms"]]}. * marks a difference that exceeds the noise between '
        f"seeds (t-test with Holm's correction, p < {results['significance_level']:g})."
    )


def format_conclusions(results: Results) -> list[str]:
    """State which differences exceed the noise between seeds."""
    rows = results['rows']
    if not results['metric_keys']:
        return ['No cell has finished.']
    sentences = []
    if loss_rows := [row for row in rows[1:] if row['nms'] == rows[0]['nms']]:
        sentences.append(
            _format_conclusion(f'Against {rows[0]["variant"]}', loss_rows, is_paired=False)
        )
    if diou_rows := [row for row in rows if row['nms'] == 'diou']:
        sentences.append(
            _format_conclusion('DIoU-NMS against greedy NMS', diou_rows, is_paired=True)
        )
    return sentences


def format_unfinished_cells(results: Results) -> list[str]:
    """Describe each failed cell, and list the pending ones."""
    lines = []
    pending_seeds: dict[str, list[str]] = {}
    for cell in results['cells']:
        if failure := cell['failure']:
            lines.append(
                f'Failed: {cell["variant"]}, seed {cell["seed"]}, in {failure["stage"]}: '
                f'{failure["message"]} (log: {failure["log"]})'
            )
        elif cell['status'] == 'pending':
            pending_seeds.setdefault(cell['variant'], []).append(str(cell['seed']))
    if pending_seeds:
        items = [f'{variant} (seed {", ".join(seeds)})' for variant, seeds in pending_seeds.items()]
        lines.append(f'Pending: {"; ".join(items)}')
    return lines


def _format_conclusion(subject: str, rows: list[Row], is_paired: bool) -> str:
    tested = [
        (row, name, difference)
        for row in rows
        for name, summary in row['metrics'].items()
        if (difference := summary['vs_greedy'] if is_paired else summary['vs_reference'])
        and difference['exceeds_noise'] is not None
    ]
    if not tested:
        return f'{subject}: the noise is unknown with fewer than two finished seeds.'
    findings = [
        f'{row["variant"]} {_format_signed(difference["value"])} {name}'
        for row, name, difference in tested
        if difference['exceeds_noise']
    ]
    if not findings:
        return f'{subject}: no difference exceeds the noise between seeds.'
    return f'{subject}, these differences exceed the noise between seeds: {", ".join(findings)}.'


def _format_loss_row(row: Row, names: list[str]) -> list[str]:
    cells = [f'{row["variant"]} ({row["description"]})', str(len(row['seeds']))]
    for name in names:
        summary = row['metrics'].get(name)
        cells += [_format_mean(summary), _format_improvement(summary and summary['vs_reference'])]
    return cells


def _format_nms_row(row: Row, names: list[str]) -> list[str]:
    differences = [row['metrics'][name]['vs_greedy'] if row['metrics'] else None for name in names]
    return [
        row['variant'],
        *(
            _format_signed(item['value']) + _format_significance(item) if item else _MISSING
            for item in differences
        ),
    ]


def _format_mean(summary: MetricSummary | None) -> str:
    if summary is None:
        return _MISSING
    deviation = '' if summary['std'] is None else f' ± {format_percent(summary["std"])}'
    return format_percent(summary['mean']) + deviation


def _format_improvement(difference: Difference | None) -> str:
    if difference is None or difference['relative_improvement'] is None:
        return _MISSING
    return (
        f'{_format_signed(difference["relative_improvement"])} %{_format_significance(difference)}'
    )


def _format_signed(fraction: float) -> str:
    return f'{round(100 * fraction, 1) + 0.0:+.1f}'  # the sum turns -0.0 into 0.0


def _format_significance(difference: Difference) -> str:
    return ' *' if difference['exceeds_noise'] else ''
