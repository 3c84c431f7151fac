"""Measures what an embedding adds to the same NMS rule without it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou.evaluation.functional.curves import Ranking
from mmdet_diou.evaluation.functional.matching import GroundTruth, match_detections
from mmdet_diou.postprocess import apply_nms
from mmdet_diou.tools.compare.bootstrap import BlockBootstrap
from mmdet_diou.tools.compare.pair_auc import compute_pair_auc
from mmdet_diou.tools.compare.schema import DifferenceRecord, PairAUC, Setting

from .views import View

_MIDPOINTS = (0.52, 0.57, 0.62, 0.67, 0.72)
_EMBEDDING_WEIGHTS = (0.05, 0.1, 0.2, 0.4)

_Image = tuple[InstanceData, GroundTruth]


class EmbeddingResult(NamedTuple):
    """The quality of one embedding on the held-out images.

    Attributes:
        pair_auc: How well its distance and the IoU tell two people apart.
        paper_ap50: The AP50 of ``feature_nms`` with the paper's thresholds.
        soft_ap50: The AP50 of tuned ``soft_feature_nms``.
        gain: That AP50 minus the one of the tuned rule without an embedding.
    """

    pair_auc: PairAUC
    paper_ap50: float
    soft_ap50: float
    gain: DifferenceRecord


class EmbeddingEvaluator:
    """Tunes NMS settings on the first test views, and scores them on the rest.

    Args:
        views: The test views.
        num_tuning_images: How many of them choose the settings.
        max_per_img: The maximum number of detections per image.

    Attributes:
        greedy_ap50: The held-out AP50 of greedy NMS at 0.5.
        baseline_ap50: The same of tuned ``soft_feature_nms`` without an embedding.
    """

    def __init__(self, views: Sequence[View], num_tuning_images: int, max_per_img: int) -> None:
        self._views = views
        self._num_tuning_images = num_tuning_images
        self._max_per_img = max_per_img
        self._bootstrap = BlockBootstrap([view.ground_truth for view in views[num_tuning_images:]])
        images = self._build_images([view.boxes[:, :1] for view in views])
        self.greedy_ap50, _ = self._tune_and_score(images, [dict(type='greedy_nms')])
        self.baseline_ap50, self._baseline_samples = self._tune_and_score(
            images, _build_soft_settings([0])
        )

    def evaluate_embeddings(self, embeddings: Sequence[Tensor]) -> EmbeddingResult:
        """Evaluate the embeddings of each view's candidates, each of shape ``(N, D)``."""
        images = self._build_images(embeddings)
        paper_ap50, _ = self._tune_and_score(images, [dict(type='feature_nms')])
        soft_ap50, samples = self._tune_and_score(images, _build_soft_settings(_EMBEDDING_WEIGHTS))
        gain = self._bootstrap.add_interval(
            soft_ap50 - self.baseline_ap50, samples - self._baseline_samples
        )
        pair_auc = compute_pair_auc(images[self._num_tuning_images :])
        return EmbeddingResult(pair_auc, paper_ap50, soft_ap50, gain)

    def _build_images(self, embeddings: Sequence[Tensor]) -> list[_Image]:
        return [
            (
                InstanceData(
                    bboxes=view.original_boxes,
                    scores=view.scores,
                    labels=torch.zeros(len(view.scores), dtype=torch.long),
                    embeddings=view_embeddings.float(),
                ),
                view.ground_truth,
            )
            for view, view_embeddings in zip(self._views, embeddings, strict=True)
        ]

    def _tune_and_score(
        self, images: Sequence[_Image], settings: Sequence[Setting]
    ) -> tuple[float, np.ndarray]:
        """Return the held-out AP50 of the best setting, and that of each bootstrap sample."""

        def compute_tuning_ap50(setting: Setting) -> float:
            ranking = self._rank_detections(images[: self._num_tuning_images], setting)
            return ranking.compute_metric('area', 0).item()

        best_setting = max(settings, key=compute_tuning_ap50)
        held_out_images = images[self._num_tuning_images :]
        ranking = self._rank_detections(held_out_images, best_setting, self._bootstrap.block_inds)
        samples = ranking.compute_metric('area', 0, self._bootstrap.weights)
        return ranking.compute_metric('area', 0).item(), samples

    def _rank_detections(
        self, images: Sequence[_Image], setting: Setting, groups: np.ndarray | None = None
    ) -> Ranking:
        matches = []
        for candidates, ground_truth in images:
            kept = apply_nms(candidates, setting, self._max_per_img)
            matches.append(
                match_detections(ground_truth, kept.bboxes, kept.scores, kept.labels, [0.5])
            )
        return Ranking(matches, groups)


def build_oracle_embeddings(views: Sequence[View]) -> list[Tensor]:
    """Embed each candidate as the one-hot index of its person, or of the background."""
    return [torch.eye(len(view.head_centers) + 1)[view.object_ids] for view in views]


def _build_soft_settings(embedding_weights: Sequence[float]) -> list[Setting]:
    return [
        dict(type='soft_feature_nms', midpoint=midpoint, embedding_weight=weight)
        for midpoint, weight in product(_MIDPOINTS, embedding_weights)
    ]
