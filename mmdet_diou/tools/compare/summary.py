"""Prints the outcome of a comparison in the terminal."""

from __future__ import annotations

from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from .evaluator_check import format_evaluator_check
from .formatting import (
    CURRENT_LABEL,
    SELECTION_LABEL,
    format_difference,
    format_percent,
    format_setting,
    format_splits,
)
from .recommendation import format_embedding_assessment, format_recommendation
from .schema import METRIC_NAMES, HeldOutRecord, MethodRecord, Results
from .work_directory import REPORT_FILE_NAME


def print_summary(results: Results, work_dir: Path, console: Console) -> None:
    """Print the metrics at the default and tuned settings, and end with the recommendation.

    Args:
        results: The content of ``results.json``.
        work_dir: The directory that contains ``report.html``.
        console: The console to print to.
    """
    default_table = _create_table('Default settings, all images', 'ms')
    for record in results['defaults']:
        default_table.add_row(*_format_cells(record), f'{record["ms_per_image"]:.2f}')
    tuned_table = _create_table(format_splits(results), f'{results["objective"]} minus current')
    rows: list[tuple[HeldOutRecord, str | None]] = [
        (results['current'], CURRENT_LABEL),
        *((record, None) for record in results['held_out'] if record['tuned']),
        (results['selection'], SELECTION_LABEL),
    ]
    for record, label in rows:
        tuned_table.add_row(*_format_cells(record, label), format_difference(record['gain']))
    footnote = f'* uses the ground truth. Metrics are in percent, computed {results["rules"]}.'
    console.print(default_table, tuned_table, footnote, sep='\n')
    paragraphs = [
        format_evaluator_check(results['evaluator_check']),
        format_embedding_assessment(results),
        f'Report: {work_dir / REPORT_FILE_NAME}',
        format_recommendation(results),
    ]
    if recommendation := results['recommendation']:
        metrics = [
            f'{key} {format_percent(recommendation["metrics"][key])}' for key in METRIC_NAMES
        ]
        paragraphs.append(
            f'Setting: {format_setting(recommendation["nms"])}\n'
            f'On all images it has {", ".join(metrics)}. To check the new config:\n'
            f'{recommendation["command"]}'
        )
    console.print('\n\n'.join(filter(None, paragraphs)), soft_wrap=True)


def _create_table(title: str, last_header: str) -> Table:
    columns = [Column(header, justify='right') for header in (*METRIC_NAMES, last_header)]
    return Table('Method', *columns, title=title, box=None, pad_edge=False, caption=' ')


def _format_cells(record: MethodRecord, label: str | None = None) -> list[str]:
    label = label or record['method'] + ('*' if record['uses_ground_truth'] else '')
    return [label, *(format_percent(record[name]) for name in METRIC_NAMES)]
