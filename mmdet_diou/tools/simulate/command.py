"""Run the Distance-IoU paper's box regression simulation, and draw its Figures 1, 3(b) and 4."""

from __future__ import annotations

import argparse
import io
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

from mmdet_diou.utils.files import write_atomically

MAX_POINTS = 100_000
_POINTS_PER_JOB = 128
_REPORTED_ITERATIONS = (40, 80, 160, 200)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of ``mmdet-diou simulate``, and the function that runs it.

    Args:
        parser: The parser of the subcommand.
    """
    parser.add_argument(
        '--step',
        choices=['exact', 'published'],
        default='published',
        help="this package's gradients, or the step of the authors' code (default: %(default)s)",
    )
    parser.add_argument(
        '--points',
        type=_parse_point_count,
        default=5000,
        metavar='N',
        help='anchor positions, of 343 cases each (default: %(default)s)',
    )
    parser.add_argument(
        '--work-dir',
        type=Path,
        default='work_dirs/simulate',
        help='where errors.json and the figures go (default: %(default)s)',
    )
    parser.set_defaults(run=lambda args: run_simulation(args.step, args.points, args.work_dir))


def _parse_point_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_POINTS:
        raise argparse.ArgumentTypeError(f'must be an integer from 1 to {MAX_POINTS}, not {text!r}')
    return int(text)


def run_simulation(update_rule: str, num_points: int, work_dir: Path) -> None:
    """Simulate each loss, write the results and print a table of the errors.

    Args:
        update_rule: ``'exact'`` for the gradient of the loss, or ``'published'`` for the update in
            the authors' code.
        num_points: The number of anchor centers.
        work_dir: The directory for ``errors.json``, ``figure_1.png``, ``figure_3b.png`` and
            ``figure_4.png``. It is created if necessary.
    """
    # Imported here because they load Numba, which `--help` does not need.
    from . import descent, plots

    work_dir.mkdir(parents=True, exist_ok=True)
    console = Console(markup=False, highlight=False)
    points = descent.generate_anchor_centers(num_points)
    point_chunks = [
        points[:, i : i + _POINTS_PER_JOB] for i in range(0, num_points, _POINTS_PER_JOB)
    ]
    errors = {}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for loss_type in descent.OVERLAP_TYPE_BY_LOSS:
            # Build the kernel before the threads start, so that they all get the same one.
            descent.build_descent_kernel(loss_type, update_rule)
            job = partial(descent.compute_errors, loss_type=loss_type, update_rule=update_rule)
            chunk_errors = track(
                pool.map(job, point_chunks), f'{loss_type:>4}', len(point_chunks), console=console
            )
            errors[loss_type] = np.hstack(list(chunk_errors))

    error_curves = {loss_type: matrix.sum(axis=1).tolist() for loss_type, matrix in errors.items()}
    write_atomically(work_dir / 'errors.json', json.dumps(error_curves))
    figures = {
        'figure_1.png': plots.plot_regression_snapshots(update_rule),
        'figure_3b.png': plots.plot_error_curves(errors, update_rule),
        'figure_4.png': plots.plot_final_errors(points, errors, update_rule),
    }
    for file_name, figure in figures.items():
        buffer = io.BytesIO()
        figure.savefig(buffer, format='png')
        write_atomically(work_dir / file_name, buffer.getvalue())

    title = f'Summed L1 error of {num_points * descent.CASES_PER_POINT:,} cases, {update_rule} step'
    table = Table('Loss', *(f'Step {iteration}' for iteration in _REPORTED_ITERATIONS), title=title)
    for loss_type, curve in error_curves.items():
        table.add_row(
            loss_type, *(f'{curve[iteration - 1]:,.0f}' for iteration in _REPORTED_ITERATIONS)
        )
    console.print(table)
    console.print(f'errors.json and the figures are in {work_dir}', soft_wrap=True)
