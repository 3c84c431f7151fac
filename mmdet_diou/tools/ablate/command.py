"""Train a detector with each box loss and several seeds, and tabulate AP and AP75."""

from __future__ import annotations

import argparse
import math
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from mmdet_diou.tools.adapt.loss import LOSS_TYPES
from mmdet_diou.tools.config.loading import add_cfg_options, load_config
from mmdet_diou.tools.errors import Reason, UsageError
from mmdet_diou.tools.locking import lock_directory

from .cells import Cell, plan_cells
from .execution import run_cell
from .launcher import Launcher, add_launcher_arguments
from .report import print_summary, write_report
from .results import collect_results
from .schema import Results
from .variants import BASELINE, build_base_values, build_variants

_LOSS_NAMES = (BASELINE, *LOSS_TYPES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments and the handler of ``mmdet-diou ablate`` to its parser."""
    parser.add_argument('config', help='a path, or a built-in config such as mmdet::atss/....py')
    parser.add_argument(
        '--losses',
        nargs='+',
        choices=_LOSS_NAMES,
        default=_LOSS_NAMES,
        help="baseline is the config's own loss; the others are compared with the first "
        '(default: all)',
    )
    parser.add_argument(
        '--seeds', type=int, default=3, metavar='N', help='use seeds 0 to N - 1 (default: 3)'
    )
    parser.add_argument(
        '--loss-weights',
        nargs='+',
        type=float,
        default=(),
        metavar='WEIGHT',
        help='train each loss except baseline with each weight (default: the weight from adapt)',
    )
    parser.add_argument(
        '--metrics',
        nargs='+',
        default=(),
        metavar='NAME',
        help='the columns: AP, AP50, AP75, MR, or keys of the evaluator (default: AP AP75)',
    )
    parser.add_argument(
        '--work-dir',
        type=Path,
        help='output directory for cells and report (default: work_dirs/ablate/CONFIG_NAME)',
    )
    parser.add_argument(
        '--report-only',
        action='store_true',
        help='train nothing; report the finished cells and list the others',
    )
    add_cfg_options(parser, 'train_cfg.max_epochs=3')
    add_launcher_arguments(parser)
    parser.set_defaults(run=_run_command)


def _run_command(args: argparse.Namespace) -> None:
    _check_arguments(args)
    initial_paths = set(sys.path)
    cfg = load_config(args.config, args.cfg_options)
    # The cells' configs are plain values, so they do not repeat a config's changes to `sys.path`.
    launcher = Launcher.from_arguments(
        args, [path for path in sys.path if path not in initial_paths]
    )
    base_values = build_base_values(cfg, keeps_load_from='load_from' in args.cfg_options)
    variants = build_variants(
        base_values, list(dict.fromkeys(args.losses)), list(dict.fromkeys(args.loss_weights))
    )
    work_dir = (args.work_dir or Path('work_dirs/ablate', Path(cfg.filename).stem)).expanduser()
    cells = plan_cells(variants, args.seeds, launcher.world_size, work_dir.absolute())
    console = Console(markup=False, highlight=False, emoji=False)

    def update_report() -> Results:
        results = collect_results(cells, args.config, args.cfg_options, args.metrics)
        write_report(results, work_dir)
        return results

    if not args.report_only:
        launcher.check_executables()
    work_dir.mkdir(parents=True, exist_ok=True)
    if not args.report_only:
        with lock_directory(work_dir, console), _interrupt_on_sigterm():
            _run_unfinished_cells(cells, launcher, console, update_report)
    results = update_report()
    print_summary(results, work_dir, console)
    if not args.report_only and not all(cell.is_finished() for cell in cells):
        sys.exit(1)


def _check_arguments(args: argparse.Namespace) -> None:
    if args.seeds < 1:
        raise UsageError(Reason.INVALID_ARGUMENT, f'--seeds {args.seeds} must be at least 1')
    for loss_weight in args.loss_weights:
        if not 0 < loss_weight < math.inf:
            raise UsageError(
                Reason.INVALID_ARGUMENT, f'--loss-weights {loss_weight} must be positive and finite'
            )
    if args.loss_weights and set(args.losses) == {BASELINE}:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            "--loss-weights does not apply to baseline, which keeps the config's weight; "
            'add another loss to --losses',
        )


def _run_unfinished_cells(
    cells: Sequence[Cell], launcher: Launcher, console: Console, on_cell_end: Callable[[], object]
) -> None:
    unfinished_cells = [cell for cell in cells if not cell.is_finished()]
    num_finished = len(cells) - len(unfinished_cells)
    console.print(f'Finished cells: {num_finished} of {len(cells)}', soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        task_id = progress.add_task('Cells', total=len(cells), completed=num_finished)
        for cell in unfinished_cells:
            if not cell.directory.exists() and cell.has_outdated_directory():
                console.print(
                    f'{cell.label}: its config, its input files or --gpus changed, so it starts '
                    'anew; the earlier files are kept',
                    soft_wrap=True,
                )
            run_cell(cell, launcher, progress)
            progress.advance(task_id)
            on_cell_end()


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM like Ctrl+C, so that the running cell's process is terminated too."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
