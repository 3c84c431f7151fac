"""Trains embeddings on a frozen CrowdHuman detector, for docs/feature-nms-study.md."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from mmdet_diou.tools.compare.formatting import format_difference, format_percent
from mmdet_diou.tools.config.loading import load_config

from .evaluation import EmbeddingEvaluator, EmbeddingResult, build_oracle_embeddings
from .training import RUNS, get_embedding_path, train_run
from .views import build_detector, load_views


def main() -> None:
    """Train the runs that have no result yet, and print a Markdown table of all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('config', help='a one-class RetinaNet with an OdgtDataset')
    parser.add_argument('checkpoint', help='its trained weights')
    parser.add_argument('--runs', nargs='+', choices=RUNS, default=list(RUNS))
    parser.add_argument('--tuning-images', type=int, default=300)
    parser.add_argument(
        '--work-dir',
        type=Path,
        default='work_dirs/feature_nms_study',
        help='the cache of features and embeddings; use one for each checkpoint',
    )
    args = parser.parse_args()
    work_dir = args.work_dir
    work_dir.mkdir(parents=True, exist_ok=True)
    cfg = load_config(args.config)
    detector = build_detector(cfg, args.checkpoint)
    test_views = load_views(cfg, detector, 'test', work_dir)
    pending_runs = [
        name
        for name in args.runs
        if not get_embedding_path(work_dir, name, max(RUNS[name].step_counts)).exists()
    ]
    if pending_runs:
        splits = [load_views(cfg, detector, split, work_dir) for split in ('train', 'flipped')]
        for name in pending_runs:
            train_run(name, detector.bbox_head, splits[0] + splits[1], test_views, work_dir)

    evaluator = EmbeddingEvaluator(test_views, args.tuning_images, cfg.model.test_cfg.max_per_img)
    oracle_result = evaluator.evaluate_embeddings(build_oracle_embeddings(test_views))
    print(f'Pair AUC of the IoU: {oracle_result.pair_auc["iou"]:.2f}')
    print(f'AP50 of greedy NMS: {format_percent(evaluator.greedy_ap50)}')
    print(
        f'AP50 of the soft rule without an embedding: {format_percent(evaluator.baseline_ap50)}\n'
    )
    print("| Run | Steps | Pair AUC | Paper's rule | Soft rule | Gain from the embedding |")
    print('|---|--:|--:|--:|--:|--:|')
    for name in args.runs:
        for step_count in RUNS[name].step_counts:
            embeddings = torch.load(get_embedding_path(work_dir, name, step_count))
            _print_row(f'`{name}`', f'{step_count:,}', evaluator.evaluate_embeddings(embeddings))
    _print_row('Oracle', '', oracle_result)


def _print_row(name: str, step_count: str, result: EmbeddingResult) -> None:
    cells = [
        name,
        step_count,
        f'{result.pair_auc["embedding"]:.2f}',
        format_percent(result.paper_ap50),
        format_percent(result.soft_ap50),
        format_difference(result.gain),
    ]
    print(f'| {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
