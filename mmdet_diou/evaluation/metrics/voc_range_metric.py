"""PASCAL VOC's AP over a range of thresholds: the columns of the Distance-IoU paper's tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.evaluation.functional import average_precision
from mmdet.structures.bbox import get_box_tensor
from mmengine.evaluator import BaseMetric
from torch import Tensor

from mmdet_diou.evaluation.functional.match_codes import FALSE_POSITIVE, IGNORED
from mmdet_diou.ops.backends.interface import OverlapSpec
from mmdet_diou.ops.box_losses import compute_pairwise_overlaps
from mmdet_diou.ops.formulas import geometry
from mmdet_diou.registry import METRICS, register_class
from mmdet_diou.utils.validation import check_choice

_THRESHOLD_PERCENTS = range(50, 100, 5)
_OVERLAP_SPECS = {'iou': OverlapSpec(geometry.IOU), 'giou': OverlapSpec(geometry.GIOU)}
_METRIC_PREFIXES = {'iou': '', 'giou': 'GIoU_'}


class _ImageResult(NamedTuple):
    gt_labels: np.ndarray  # without the difficult objects
    labels: np.ndarray
    scores: np.ndarray
    matched_gt_inds: dict[str, np.ndarray]  # (thresholds, detections) for each overlap name


@register_class(METRICS)
class VOCRangeMetric(BaseMetric):
    """PASCAL VOC's ``AP``, the mean over thresholds 0.50:0.95, with ``AP50`` and ``AP75``.

    A detection is assigned to the object of its class that it overlaps most. It is ignored if that
    object is ``difficult``, and a false positive if a higher-scoring detection has matched it. The
    metrics are fractions. With the defaults, ``AP50`` is the ``mAP`` of MMDetection's
    ``VOCMetric``.

    Args:
        match: ``'iou'``, ``'giou'`` or a list of both. The metrics that match by GIoU are named
            ``GIoU_AP``, ``GIoU_AP50`` and ``GIoU_AP75``.
        eval_mode: ``'11points'`` or ``'area'``, VOC's interpolation before and since 2010.
        plus_one: A box includes its last pixel, as in VOC's own code.
        **kwargs: The options of mmengine's ``BaseMetric``, such as ``prefix``.

    Raises:
        ValueError: If an option has an unknown value.
    """

    default_prefix = 'pascal_voc'

    def __init__(
        self,
        match: str | Sequence[str] = 'iou',
        eval_mode: str = '11points',
        plus_one: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.match = [match] if isinstance(match, str) else list(match)
        for overlap_name in self.match or ['']:
            check_choice('match', overlap_name, tuple(_OVERLAP_SPECS))
        check_choice('eval_mode', eval_mode, ('11points', 'area'))
        check_choice('plus_one', plus_one, (False, True))
        self.eval_mode = eval_mode
        self.plus_one = plus_one

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        """Match the detections of a batch, and append the matches to ``self.results``.

        Args:
            data_batch: Unused.
            data_samples: For each image, its ``pred_instances``, ``gt_instances`` and
                ``ignored_instances``.
        """
        for sample in data_samples:
            pred_instances = sample['pred_instances']
            scores, order = (
                pred_instances['scores'].float().cpu().sort(descending=True, stable=True)
            )
            boxes = self._get_boxes(pred_instances)[order]
            labels = pred_instances['labels'].cpu()[order]

            annotations = sample['gt_instances'], sample['ignored_instances']
            gt_boxes = torch.cat([self._get_boxes(instances) for instances in annotations])
            gt_labels, difficult_labels = (instances['labels'].cpu() for instances in annotations)
            same_class = labels[:, None] == torch.cat([gt_labels, difficult_labels])

            matched_gt_inds = {}
            for overlap_name in self.match:
                overlaps = compute_pairwise_overlaps(_OVERLAP_SPECS[overlap_name], boxes, gt_boxes)
                matched_gt_inds[overlap_name] = _match_voc_detections(
                    overlaps.where(same_class, -1.0).numpy(), len(gt_labels)
                )
            self.results.append(
                _ImageResult(gt_labels.numpy(), labels.numpy(), scores.numpy(), matched_gt_inds)
            )

    def compute_metrics(self, results: list[_ImageResult]) -> dict[str, float]:
        """Compute the metrics of all images.

        Args:
            results: What ``process`` has appended, from all ranks.

        Returns:
            ``AP``, ``AP50`` and ``AP75`` for each overlap in ``match``.
        """
        gt_labels, labels, scores, matched_gt_inds = zip(*results)
        classes, gt_counts = np.unique(np.concatenate(gt_labels), return_counts=True)
        order = np.argsort(-np.concatenate(scores), kind='stable')
        ranked_labels = np.concatenate(labels)[order]
        metrics = {}
        for overlap_name in self.match:
            ranked = np.concatenate([inds[overlap_name] for inds in matched_gt_inds], 1)[:, order]
            class_aps = [
                [self._compute_ap(row, gt_count) for row in ranked[:, ranked_labels == label]]
                for label, gt_count in zip(classes, gt_counts)
            ]
            mean_aps = np.mean(class_aps or [[0.0] * len(_THRESHOLD_PERCENTS)], axis=0)
            key = f'{_METRIC_PREFIXES[overlap_name]}AP'
            metrics[key] = float(mean_aps.mean())
            for percent in (50, 75):
                metrics[f'{key}{percent}'] = float(mean_aps[_THRESHOLD_PERCENTS.index(percent)])
        return metrics

    def _get_boxes(self, instances: dict) -> Tensor:
        boxes = get_box_tensor(instances['bboxes']).cpu().double().reshape(-1, 4)
        return boxes + boxes.new_tensor([0, 0, 1, 1]) * self.plus_one

    def _compute_ap(self, matched_gt_inds: np.ndarray, gt_count: int) -> float:
        # Only a true positive can be a corner of the precision envelope.
        true_positive_ranks = np.flatnonzero(matched_gt_inds[matched_gt_inds != IGNORED] >= 0) + 1
        true_positive_counts = np.arange(1, len(true_positive_ranks) + 1)
        recalls = true_positive_counts / gt_count
        precisions = true_positive_counts / true_positive_ranks
        return float(average_precision(recalls, precisions, self.eval_mode))


def _match_voc_detections(overlaps: np.ndarray, gt_count: int) -> np.ndarray:
    """Match by VOC's rules.

    Args:
        overlaps: ``(detections, objects)``, with the detections by descending score.
        gt_count: The number of ordinary objects, which come before the difficult ones.

    Returns:
        The matched object index or a match code, shape ``(thresholds, detections)``.
    """
    matched_gt_inds = np.full((len(_THRESHOLD_PERCENTS), len(overlaps)), FALSE_POSITIVE, np.int32)
    if overlaps.size:
        best_gt_inds = overlaps.argmax(axis=1)
        best_overlaps = overlaps.max(axis=1)
        for row, percent in zip(matched_gt_inds, _THRESHOLD_PERCENTS):
            above_threshold = np.flatnonzero(best_overlaps >= percent / 100)
            gt_inds, first_inds = np.unique(best_gt_inds[above_threshold], return_index=True)
            row[above_threshold[first_inds]] = gt_inds
            row[above_threshold[best_gt_inds[above_threshold] >= gt_count]] = IGNORED
    return matched_gt_inds
