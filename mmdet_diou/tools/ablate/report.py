"""Writes the results as JSON, Markdown and a self-contained HTML page, and prints them."""

from __future__ import annotations

import json
import re
from pathlib import Path

from rich import table as rich_table
from rich.console import Console

from mmdet_diou.tools.reporting import create_template_environment, encode_data_uri, render_png
from mmdet_diou.utils.files import write_atomically

from .formatting import build_tables, format_conclusions, format_legend, format_unfinished_cells
from .plots import plot_validation_curves
from .schema import Results

REPORT_STEM = 'ablation'
# An underscore between two letters or digits has no meaning in Markdown.
_MARKDOWN_SYMBOL_PATTERN = re.compile(r'[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])')


def write_report(results: Results, work_dir: Path) -> None:
    """Write ``ablation.json``, ``.md`` and ``.html``, and the charts that the Markdown links to.

    Args:
        results: The output of ``collect_results``.
        work_dir: The output directory, which must exist.

    Raises:
        OSError: If a file cannot be written. That file keeps its previous content.
    """
    write_atomically(work_dir / f'{REPORT_STEM}.json', json.dumps(results, indent=1, default=repr))
    charts = []
    for name in results['metric_keys']:
        if figure := plot_validation_curves(results['cells'], name):
            png = render_png(figure)
            file_name = f'{REPORT_STEM}_{re.sub(r"[^A-Za-z0-9]", "_", name)}.png'
            write_atomically(work_dir / file_name, png)
            charts.append(dict(name=name, file_name=file_name, uri=encode_data_uri(png)))
    environment = create_template_environment(__package__)
    environment.filters['escape_markdown'] = _escape_markdown
    for suffix, template_name in dict(md='report.md.jinja', html='report.html').items():
        text = environment.get_template(template_name).render(
            results,
            tables=build_tables(results),
            legend=format_legend(results),
            conclusions=format_conclusions(results),
            unfinished_lines=format_unfinished_cells(results),
            charts=charts,
        )
        write_atomically(work_dir / f'{REPORT_STEM}.{suffix}', text.encode(errors='replace'))


def print_summary(results: Results, work_dir: Path, console: Console) -> None:
    """Print the tables, the conclusions, and the cells that are not finished.

    Args:
        results: The output of ``collect_results``.
        work_dir: The directory that contains the report.
        console: The console to print to.
    """
    tables = build_tables(results)
    for table in tables:
        label, *headers = table.headers
        columns = [rich_table.Column(header, justify='right', no_wrap=True) for header in headers]
        terminal_table = rich_table.Table(label, *columns, box=None, pad_edge=False)
        for row in table.rows:
            terminal_table.add_row(*row)
        console.print('', table.title, terminal_table, sep='\n')
    paragraphs = [
        format_legend(results) if tables else '',
        '\n'.join(format_conclusions(results)),
        '\n'.join(format_unfinished_cells(results)),
        f'Report: {work_dir / REPORT_STEM}.html, .md and .json',
    ]
    console.print('\n' + '\n\n'.join(filter(None, paragraphs)), soft_wrap=True)


def _escape_markdown(text: object) -> str:
    return _MARKDOWN_SYMBOL_PATTERN.sub(r'\\\g<0>', ' '.join(str(text).split()))
