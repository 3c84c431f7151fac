"""Trains an embedding on cached views, and saves its embeddings of the test candidates."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from mmdet.models import AnchorHead
from rich.progress import track
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from .embedders import (
    CandidatePairEmbedder,
    Embedder,
    HeadOffsetEmbedder,
    PaperEmbedder,
    RoIEmbedder,
)
from .views import View

VIEWS_PER_STEP = 2


class TrainingRun(NamedTuple):
    """One training, whose embedding is evaluated after each of ``step_counts``."""

    embedder_class: type[Embedder]
    step_counts: tuple[int, ...]


RUNS = {
    'paper': TrainingRun(PaperEmbedder, (50, 500, 5000)),
    'candidate-pairs': TrainingRun(CandidatePairEmbedder, (50, 500, 5000)),
    'roi': TrainingRun(RoIEmbedder, (1500,)),
    'head-offset': TrainingRun(HeadOffsetEmbedder, (1500,)),
}


def get_embedding_path(work_dir: Path, run_name: str, step_count: int) -> Path:
    """Return the file that holds the embeddings of each test view after ``step_count`` steps."""
    return work_dir / f'{run_name}_{step_count}.pt'


def train_run(
    run_name: str,
    head: AnchorHead,
    train_views: Sequence[View],
    test_views: Sequence[View],
    work_dir: Path,
) -> None:
    """Train one of ``RUNS``, and write a file of embeddings after each of its step counts.

    The learning rate is constant and the weights are averaged over about 50 steps, so the state
    after ``n`` steps is the result of a run of that length.

    Args:
        run_name: A key of ``RUNS``.
        head: The detector's head.
        train_views: The views to train on.
        test_views: The views to embed.
        work_dir: The output directory.
    """
    embedder_class, step_counts = RUNS[run_name]
    torch.manual_seed(0)
    embedder = embedder_class(head)
    averaged = AveragedModel(embedder, multi_avg_fn=get_ema_multi_avg_fn(0.98))
    optimizer = torch.optim.AdamW(embedder.parameters(), lr=1e-3, weight_decay=0.05, foreach=True)
    for step in track(range(1, max(step_counts) + 1), f'Training {run_name}'):
        optimizer.zero_grad()
        for index in torch.randint(len(train_views), (VIEWS_PER_STEP,)).tolist():
            (embedder.compute_loss(train_views[index]) / VIEWS_PER_STEP).backward()
        optimizer.step()
        averaged.update_parameters(embedder)
        if step in step_counts:
            assert isinstance(averaged.module, Embedder)
            embeddings = _embed_views(averaged.module, test_views)
            torch.save(embeddings, get_embedding_path(work_dir, run_name, step))


@torch.no_grad()
def _embed_views(embedder: Embedder, views: Sequence[View]) -> list[Tensor]:
    return [embedder.eval().embed(view, torch.arange(len(view.boxes))).half() for view in views]
