"""Breaks down the errors of a method by recall, by object density and by image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmdet_diou.evaluation.functional.curves import Ranking
from mmdet_diou.evaluation.functional.match_codes import FALSE_POSITIVE
from mmdet_diou.evaluation.functional.matching import GroundTruth, Matches

RECALL_POINTS = np.linspace(0, 1, 201)
DENSITY_BIN_EDGES = (0.0, 0.1, 0.3, 0.5, 0.7, 1.0)


class Diagnosis(NamedTuple):
    """The errors of a method at IoU 0.5. The counts use the detections above ``score_threshold``.

    Attributes:
        precision: The precision at each of ``RECALL_POINTS``, averaged over the classes.
        score_threshold: The score above which there is one false positive per image on average.
        gt_counts: The number of objects in each bin of ``DENSITY_BIN_EDGES``.
        true_positive_counts: The number of detected objects in each of those bins.
        error_counts: The number of false negatives and false positives in each image.
    """

    precision: list[float]
    score_threshold: float
    gt_counts: list[int]
    true_positive_counts: list[int]
    error_counts: list[int]


def compute_diagnosis(
    ranking: Ranking,
    matches: Sequence[Matches],
    ground_truth: Sequence[GroundTruth],
    densities: Sequence[np.ndarray],
) -> Diagnosis:
    """Break down the errors of one method on a set of images.

    Args:
        ranking: The ranked detections of all those images.
        matches: The matches of each image. The first IoU threshold must be 0.5.
        ground_truth: The annotations of each image, in the order of ``matches``.
        densities: The output of ``compute_gt_density`` for each of them.

    Returns:
        The precision-recall curve, and the counts by object density and by image.
    """
    class_precisions = list(ranking.compute_precisions(0, RECALL_POINTS))
    # Each method needs a separate threshold: Soft-NMS lowers scores and keeps nearly every box.
    false_positive_scores = np.concatenate(
        [match.scores[match.matched_gt_inds[:, 0] == FALSE_POSITIVE] for match in matches]
    )
    num_images = len(matches)
    score_threshold = -math.inf
    if len(false_positive_scores) > num_images:
        score_threshold = float(np.sort(false_positive_scores)[::-1][num_images])

    gt_densities = []
    true_positive_densities = []
    error_counts = []
    for image_matches, image_ground_truth, density in zip(matches, ground_truth, densities):
        matched_gt_inds = image_matches.matched_gt_inds[image_matches.scores > score_threshold, 0]
        gt_densities.append(density[~image_ground_truth.ignored])
        true_positive_densities.append(density[matched_gt_inds[matched_gt_inds >= 0]])
        num_false_negatives = len(gt_densities[-1]) - len(true_positive_densities[-1])
        num_false_positives = int((matched_gt_inds == FALSE_POSITIVE).sum())
        error_counts.append(num_false_negatives + num_false_positives)
    return Diagnosis(
        np.mean(class_precisions, axis=0).tolist(),
        score_threshold,
        _count_by_density(gt_densities),
        _count_by_density(true_positive_densities),
        error_counts,
    )


def _count_by_density(densities: Sequence[np.ndarray]) -> list[int]:
    return np.histogram(np.concatenate(densities), DENSITY_BIN_EDGES)[0].tolist()
