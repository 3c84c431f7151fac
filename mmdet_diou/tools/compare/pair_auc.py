"""Measures how well the embedding and the IoU tell overlapping objects apart."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional

from mmdet_diou import ops
from mmdet_diou.evaluation.functional.matching import GroundTruth

from .candidate_cache import CandidateCache
from .methods import compute_gt_overlaps, compute_iou_matrix
from .schema import PairAUC

_MIN_SCORE = 0.2
_NMS_IOU_THRESHOLD = 0.5
_MAX_PAIR_IOU = 0.9
_MIN_GT_IOU = 0.5
_MAX_MEAN_DISTANCE_IMAGES = 100


def compute_pair_auc(images: Iterable[tuple[InstanceData, GroundTruth]]) -> PairAUC:
    """Compute the area under the ROC curve for "these boxes show two different objects".

    A pair is a box that greedy NMS at 0.5 keeps, and a lower-scoring box of its class with a score
    above 0.2 and an IoU in ``(0.5, 0.9]``. Each must have an IoU of at least 0.5 with an annotated
    object, and shows the one that it overlaps most. An AUC of 0.5 is chance, and 1 is perfect.

    Args:
        images: The candidates and the ground truth of at least one image.

    Returns:
        The AUC of a low IoU and of a large embedding distance, and the number of pairs.
    """
    pairs = [_list_matched_pairs(candidates, ground_truth) for candidates, ground_truth in images]
    is_different, iou, distance = (torch.cat(field).numpy() for field in zip(*pairs))
    return PairAUC(
        iou=_compute_auc(-iou, is_different),
        embedding=_compute_auc(distance, is_different) if not np.isnan(distance).any() else None,
        different_pairs=int(is_different.sum()),
        same_pairs=int((~is_different).sum()),
    )


def compute_mean_distance(cache: CandidateCache) -> float:
    """Estimate the mean embedding distance of overlapping boxes, without the annotations.

    Args:
        cache: The candidates. At most 100 evenly spaced images are read.

    Returns:
        The mean over the pairs of ``compute_pair_auc``, whether or not they show an object, or over
        those of any score if there are none. Without pairs or embeddings it is 1.
    """
    image_inds = cache.sample_image_inds(_MAX_MEAN_DISTANCE_IMAGES)
    for min_score in (_MIN_SCORE, 0) if cache.has_embeddings else ():
        distances = [
            _list_pairs(candidates[candidates.scores > min_score])[-1]
            for candidates in cache.read_candidates(image_inds)
        ]
        if any(map(len, distances)):
            return torch.cat(distances).mean().item()
    return 1.0


def _list_pairs(candidates: InstanceData) -> tuple[Tensor, ...]:
    """Return both candidate indices, the IoU and the embedding distance or NaN of each pair."""
    boxes, scores, labels = candidates.bboxes, candidates.scores, candidates.labels
    keep = ops.greedy_nms(boxes, scores, _NMS_IOU_THRESHOLD, labels=labels)
    iou = compute_iou_matrix(boxes[keep], boxes)
    is_pair = (iou > _NMS_IOU_THRESHOLD) & (iou <= _MAX_PAIR_IOU)
    is_pair &= (labels[keep, None] == labels) & (scores[keep, None] > scores)
    rows, second_inds = is_pair.nonzero(as_tuple=True)
    first_inds = keep[rows]
    embeddings = candidates.get('embeddings', boxes.new_full((len(boxes), 1), math.nan))
    distance = (embeddings[first_inds] - embeddings[second_inds]).norm(dim=1)
    return first_inds, second_inds, iou[rows, second_inds], distance


def _list_matched_pairs(candidates: InstanceData, ground_truth: GroundTruth) -> tuple[Tensor, ...]:
    """Return whether the objects differ, the IoU and the distance of each pair that shows any."""
    candidates = candidates[candidates.scores > _MIN_SCORE]
    first_inds, second_inds, iou, distance = _list_pairs(candidates)
    gt_iou = compute_gt_overlaps(candidates.bboxes, candidates.labels, ground_truth)
    # The extra column gives an image without annotations a maximum.
    max_gt_iou, object_ids = functional.pad(gt_iou, (1, 0)).max(dim=1)
    is_matched = max_gt_iou[first_inds].minimum(max_gt_iou[second_inds]) >= _MIN_GT_IOU
    is_different = object_ids[first_inds] != object_ids[second_inds]
    return is_different[is_matched], iou[is_matched], distance[is_matched]


def _compute_auc(values: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Compute the probability that a positive exceeds a negative, where a tie counts half."""
    positives, negatives = values[is_positive], np.sort(values[~is_positive])
    if not len(positives) or not len(negatives):
        return None
    counts = [np.searchsorted(negatives, positives, side) for side in ('left', 'right')]
    return float(np.mean(counts) / len(negatives))
