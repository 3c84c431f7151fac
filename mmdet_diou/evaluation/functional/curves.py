"""Average precision and log-average miss rate, from the matches of many images."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from .match_codes import IGNORED
from .matching import Matches, PackedMatches
from .sorting import argsort_descending

_SIDES: tuple[Literal['left', 'right'], ...] = ('left', 'right')
INTERPOLATIONS = ('area', 'coco')
# By metric type, the recalls at which the precision is read, or the false positives per image at
# which the miss rate is. Not np.logspace, whose 0.1 can be one ulp too small, and then excludes
# 1 false positive in 10 images.
_REFERENCES = dict(
    area=np.empty(0),
    coco=np.linspace(0, 1, 101),
    MR=np.array([10.0 ** (quarter / 4) for quarter in range(-8, 1)]),
)


class Ranking:
    """The detections of many images, sorted by class and then by descending score.

    Args:
        images: The matches of each image. Among equal scores, the earlier image ranks first.
        groups: The group index of each image, from 0. A sample gives each group an integer weight.
            By default all images form one group.
    """

    def __init__(
        self, images: PackedMatches | Sequence[Matches], groups: np.ndarray | None = None
    ) -> None:
        if not isinstance(images, PackedMatches):
            images = PackedMatches.from_images(images)
        (gt_labels, labels, scores, ranks, matched_gt_inds), counts, gt_counts = images
        groups = np.zeros(len(counts), np.int32) if groups is None else groups.astype(np.int32)
        order = argsort_descending(scores)
        if labels.any():
            order = order[np.argsort(labels[order], kind='stable')]
            labels = labels[order]
        self._ranks = ranks[order]
        # Every ground-truth index becomes 0, so that the match codes fit in one byte.
        self._match_codes = matched_gt_inds.clip(max=0).astype(np.int8, copy=False).take(order, 0)
        self._groups = np.repeat(groups, counts)[order]
        self._image_counts = np.bincount(groups)
        classes, class_inds = np.unique(gt_labels, return_inverse=True)
        object_counts = np.zeros((len(classes), len(self._image_counts)))
        np.add.at(object_counts, (class_inds, np.repeat(groups, gt_counts)), 1)
        starts, stops = (labels.searchsorted(classes, side).tolist() for side in _SIDES)
        # For each class with objects, the rows of its detections and its objects in each group
        self._classes = list(zip(map(slice, starts, stops), object_counts))

    def compute_precisions(self, threshold_index: int, recalls: np.ndarray) -> Iterator[np.ndarray]:
        """Compute the precision-recall curves at one IoU threshold.

        Args:
            threshold_index: The index among the thresholds that the images were matched at.
            recalls: The recalls at which to read each curve, shape ``(R,)``.

        Yields:
            For each class that has objects, the highest precision at each recall or above, or 0.
        """
        for rows, gt_counts in self._classes:
            match_codes = self._match_codes[rows, threshold_index]
            true_ranks = np.flatnonzero(match_codes[match_codes != IGNORED] >= 0) + 1
            true_counts = np.arange(1, len(true_ranks) + 1)
            envelope = np.maximum.accumulate(np.append(true_counts / true_ranks, 0)[::-1])[::-1]
            yield envelope[np.searchsorted(true_counts / gt_counts.sum(), recalls)]

    def compute_metric(
        self,
        metric_type: str,
        threshold_index: int,
        weights: np.ndarray | None = None,
        max_detections: float = math.inf,
    ) -> np.ndarray:
        """Compute one metric at one IoU threshold.

        Args:
            metric_type: ``'MR'``, or the interpolation of an AP.
            threshold_index: The index among the thresholds that the images were matched at.
            weights: ``(S, groups)``; by default one sample that has every image once.
            max_detections: Only this many detections count in each image and class.

        Returns:
            ``(S,)``, the mean over the classes that a sample has objects of, or NaN for none.
        """
        from .curve_kernel import summarize_curve_kernel  # loads Numba

        weights = np.ones((1, len(self._image_counts))) if weights is None else weights
        sample_count = len(weights)
        group_weights = np.ascontiguousarray(weights.T, np.float64)
        num_images = self._image_counts @ group_weights
        is_counted = self._ranks < max_detections
        match_codes = np.where(is_counted, self._match_codes[:, threshold_index], np.int8(IGNORED))
        references = _REFERENCES[metric_type]
        totals = np.zeros(sample_count)
        class_counts = np.zeros(sample_count)
        for rows, gt_counts in self._classes:
            num_objects = gt_counts @ group_weights
            values = np.zeros(sample_count)
            summarize_curve_kernel(
                match_codes[rows],
                self._groups[rows],
                group_weights,
                np.maximum(num_objects, 1),
                num_images,
                references,
                metric_type == 'MR',
                np.zeros((4, sample_count)),
                np.zeros((3, len(group_weights)), np.int64),
                np.full(sample_count, len(references) - 1),
                values,
            )
            totals += values * (num_objects > 0)
            class_counts += num_objects > 0
        return totals / np.where(class_counts > 0, class_counts, np.nan)
