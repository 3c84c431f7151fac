"""Train a small FeatureNMS RetinaNet on synthetic crowds, then find the best NMS for it."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from mmdet_diou.tools.compare.command import run_comparison
from mmdet_diou.tools.config.loading import add_cfg_options, load_config, load_config_with_data_root
from mmdet_diou.utils.paths import config_path

from .progress import ProgressHook
from .runner import AtomicOutputRunner
from .scenes import write_scenes

NUM_SCENES_BY_SPLIT = dict(train=2000, val=450)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments and the handler of ``mmdet-diou demo`` to its parser."""
    parser.add_argument(
        '--work-dir',
        type=Path,
        default='work_dirs/demo',
        help='output directory for the dataset, checkpoint and report (default: %(default)s)',
    )
    add_cfg_options(parser, 'train_cfg.max_iters=2000')
    parser.set_defaults(run=lambda args: run_demo(args.work_dir, args.cfg_options))


def run_demo(work_dir: Path, cfg_options: dict[str, Any]) -> None:
    """Generate a synthetic dataset, train a detector on it, and run ``compare``.

    Args:
        work_dir: The output directory for the dataset, the checkpoint and the report.
        cfg_options: Values to merge into ``configs/small/demo.py``, by dotted key.
    """
    console = Console(markup=False, highlight=False)
    data_root = work_dir.absolute() / 'scenes'
    total_scenes = sum(NUM_SCENES_BY_SPLIT.values())
    console.print(f'Generating {total_scenes} crowded scenes in {data_root}', soft_wrap=True)
    for seed, (split, num_scenes) in enumerate(NUM_SCENES_BY_SPLIT.items()):
        write_scenes(data_root, split, num_scenes, seed)

    cfg = load_config_with_data_root(config_path('small/demo.py'), data_root)
    cfg.merge_from_dict({'work_dir': str(work_dir), 'log_level': 'ERROR', **cfg_options})
    runner = AtomicOutputRunner.from_cfg(cfg)
    with Progress(console=console) as progress:
        runner.register_hook(ProgressHook(progress))
        runner.train()

    # The runner's copy of the config does not depend on DATA_ROOT, so recommended.py will not.
    cfg = load_config(str(Path(runner.work_dir, 'demo.py')))
    run_comparison(cfg, str(work_dir / f'iter_{runner.iter}.pth'), work_dir)
