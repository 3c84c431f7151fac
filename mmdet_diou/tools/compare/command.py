"""Run a trained detector once, then find out whether another NMS would improve it."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from mmengine.config import Config
from rich.console import Console
from rich.progress import Progress

from mmdet_diou.tools.checkpoint import read_weights
from mmdet_diou.tools.config.inspection import find_box_heads, find_detector, find_nms_test_cfg
from mmdet_diou.tools.config.loading import add_cfg_options, load_config, record_config_files
from mmdet_diou.tools.errors import Reason, UsageError
from mmdet_diou.utils.files import write_atomically

from . import report
from .candidate_cache import load_or_build_cache, run_worker_rank
from .comparison import Comparison
from .evaluation_set import EvaluationSet
from .evaluator_check import check_against_evaluator
from .image_loader import ImageLoader, build_test_dataset
from .inference import get_max_per_img, parse_device
from .label_check import check_label_order
from .methods import build_standard_methods, find_configured_method
from .nms_evaluator import NMSEvaluator
from .pair_auc import compute_mean_distance
from .parallel import count_available_cores
from .rank_group import LAUNCHERS, RankGroup
from .recommended_config import render_recommended_config
from .results import collect_results
from .schema import METRIC_NAMES, MetricName
from .splits import build_splits
from .summary import print_summary
from .work_directory import (
    CACHE_DIRECTORY_NAME,
    RECOMMENDED_FILE_NAME,
    check_no_foreign_files,
    lock_work_directory,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments and the handler of ``mmdet-diou compare`` to its parser."""
    parser.add_argument('config', help='a path, or a built-in config such as mmdet::atss/....py')
    parser.add_argument('checkpoint', help='a path or a URL')
    parser.add_argument(
        '--work-dir',
        type=Path,
        help='output directory for the report and cache (default: work_dirs/compare/CONFIG_NAME)',
    )
    parser.add_argument(
        '--metric',
        choices=METRIC_NAMES,
        default='AP50',
        help='the metric that tuning optimizes (default: %(default)s)',
    )
    parser.add_argument(
        '--tuning-images',
        type=int,
        metavar='N',
        help='tune on the first N test images and evaluate on the rest (default: cross-validate)',
    )
    parser.add_argument('--device', help='the inference device (default: a GPU if there is one)')
    parser.add_argument(
        '--workers',
        type=int,
        metavar='N',
        help='the number of processes that run NMS (default: one per core)',
    )
    parser.add_argument(
        '--launcher',
        choices=LAUNCHERS,
        default='none',
        help='the job launcher whose ranks share the inference (default: %(default)s)',
    )
    # `torch.distributed.launch` passes it, and also sets LOCAL_RANK.
    parser.add_argument('--local-rank', '--local_rank', help=argparse.SUPPRESS)
    add_cfg_options(parser, 'test_dataloader.dataset.indices=500')
    parser.set_defaults(run=_run_command)


def _run_command(args: argparse.Namespace) -> None:
    with record_config_files() as config_paths:
        cfg = load_config(args.config, args.cfg_options)
    work_dir = args.work_dir or Path('work_dirs', 'compare', Path(cfg.filename).stem)
    output_path = work_dir / RECOMMENDED_FILE_NAME
    if output_path.exists() and any(map(output_path.samefile, [cfg.filename, *config_paths])):
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'this run would replace or delete {output_path}, which config {args.config} needs; '
            'choose another --work-dir',
        )
    run_comparison(
        cfg,
        args.checkpoint,
        work_dir,
        args.metric,
        args.tuning_images,
        args.device,
        num_workers=args.workers,
        launcher=args.launcher,
    )


def run_comparison(
    cfg: Config,
    checkpoint: str,
    work_dir: Path,
    objective: MetricName = 'AP50',
    num_tuning_images: int | None = None,
    device: str | None = None,
    num_workers: int | None = None,
    launcher: str = 'none',
) -> Comparison | None:
    """Compare NMS methods on a detector's test set, write the report, and print a summary.

    Args:
        cfg: The config of the detector, with a ``test_dataloader``.
        checkpoint: The path or URL of the detector's weights.
        work_dir: The output directory for ``report.html``, ``results.json``, ``comparison.png``,
            ``recommended.py`` and the candidate cache. If another run is using it, this one waits.
        objective: The metric that tuning optimizes.
        num_tuning_images: How many of the first test images to tune on. By default, all
            images are cross-validated.
        device: The inference device. Defaults to a GPU if there is one.
        num_workers: The maximum number of processes that run NMS. Defaults to one per core.
        launcher: The one of ``LAUNCHERS`` that started this process. Its ranks share the inference.

    Returns:
        The results of every method, or ``None`` on a rank other than 0.

    Raises:
        UsageError: If the detector or the device is unsupported, the checkpoint or the test set is
            invalid, or the test set cannot be split into tuning and held-out images, or another
            rank fails.
        OSError: If a file cannot be read or written.
        ValueError: If the config's NMS or the evaluator's ``ann_file`` is invalid.
    """
    if num_workers is not None and num_workers < 1:
        raise UsageError(Reason.INVALID_ARGUMENT, f'--workers {num_workers} must be at least 1')
    inference_device = parse_device(device)
    with RankGroup(launcher, cfg, inference_device) as ranks, ExitStack() as stack:
        check_no_foreign_files(work_dir)
        detector = find_detector(cfg)
        configured_nms = find_nms_test_cfg(detector).cfg['nms']
        box_heads = find_box_heads(detector)
        num_classes = box_heads[-1].get_option('num_classes') if box_heads else None
        weights = read_weights(checkpoint)
        dataset = build_test_dataset(cfg)
        if len(dataset) < 2:
            raise UsageError(
                Reason.INVALID_DATASET,
                f'the test set has too few images, {len(dataset)}; '
                'tuning and evaluation need one each',
            )
        evaluation_set = EvaluationSet(cfg, dataset, num_classes)
        splits = build_splits(evaluation_set.ground_truth, num_tuning_images)
        loader = ImageLoader(cfg, dataset)
        if launcher != 'none':
            len(loader)  # plans the batches of a single process, before the sampler is sharded
        ranks.connect()
        if ranks.rank != 0:
            run_worker_rank(cfg, weights, loader, inference_device, ranks)
            return None

        # With a fixed file, the progress stays visible while the evaluator's output is hidden.
        console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False)
        cache_root = work_dir / CACHE_DIRECTORY_NAME
        stack.enter_context(lock_work_directory(work_dir, console))
        progress = stack.enter_context(Progress(console=console, transient=True))
        cache = load_or_build_cache(
            cfg,
            weights,
            loader,
            evaluation_set.image_digest,
            cache_root,
            inference_device,
            ranks,
            progress,
        )
        ranks.disconnect()
        if num_classes != 1:
            check_label_order(evaluation_set, cache)
        evaluator = NMSEvaluator(evaluation_set, cache, get_max_per_img(cfg))
        methods = build_standard_methods(
            configured_nms, cache.has_embeddings, compute_mean_distance(cache)
        )
        configured_method = find_configured_method(methods, configured_nms)
        comparison = Comparison(
            evaluator,
            methods,
            configured_method,
            objective,
            splits,
            num_workers or count_available_cores(),
            progress,
        )
        evaluator_check = check_against_evaluator(
            cfg, loader, evaluator, configured_nms, comparison.current_result, progress
        )
        config_path = Path(os.path.abspath(work_dir / RECOMMENDED_FILE_NAME))
        results = collect_results(comparison, cfg, checkpoint, evaluator_check, config_path)
        if recommendation := results['recommendation']:
            source = render_recommended_config(cfg, recommendation['nms'], config_path)
            write_atomically(config_path, source)
        else:
            config_path.unlink(missing_ok=True)
        report.write_report(comparison, results, work_dir)
    print_summary(results, work_dir, console)
    return comparison
