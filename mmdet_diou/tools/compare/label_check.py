"""Detects, from its predictions, a detector that numbers the classes differently."""

from __future__ import annotations

import numpy as np
import torch
from mmdet.structures.bbox import bbox_overlaps
from scipy.optimize import linear_sum_assignment

from mmdet_diou.tools.errors import Reason, UsageError

from .candidate_cache import CandidateCache
from .evaluation_set import EvaluationSet

_MAX_IMAGES = 100
_MAX_CANDIDATES = 300
# A permutation of the labels is evident if it corrects at least this many objects, at least this
# fraction of all detected objects, and at least this many times the objects that it makes wrong.
_MIN_CORRECTED_COUNT = 10
_MIN_CORRECTED_FRACTION = 0.25
_MIN_CORRECTED_RATIO = 5


def check_label_order(evaluation_set: EvaluationSet, cache: CandidateCache) -> None:
    """Reject a detector whose labels are evidently a permutation of the expected ones.

    No config shows this if the training annotations are missing, or have changed since training.

    Args:
        evaluation_set: The ground truth, with the labels that the detector is expected to predict.
        cache: The candidates of the same images.

    Raises:
        UsageError: If permuting the predicted labels would correct many more objects than it
            would make wrong.
    """
    confusion = _compute_confusion_matrix(evaluation_set, cache)
    gt_labels, pred_labels = linear_sum_assignment(confusion, maximize=True)
    is_moved = gt_labels != pred_labels
    gt_labels, pred_labels = gt_labels[is_moved], pred_labels[is_moved]
    corrected_counts = confusion[gt_labels, pred_labels]
    required_count = max(
        _MIN_CORRECTED_COUNT,
        _MIN_CORRECTED_FRACTION * confusion.sum(),
        _MIN_CORRECTED_RATIO * confusion[gt_labels, gt_labels].sum(),
    )
    if corrected_counts.sum() < required_count:
        return
    index = corrected_counts.argmax()
    gt_label, pred_label = gt_labels[index], pred_labels[index]
    class_name = dict(enumerate(evaluation_set.class_names)).get(gt_label, gt_label.item())
    raise UsageError(
        Reason.INVALID_DATASET,
        f'the detector was trained with another class order: it predicts label {pred_label} for '
        f'{corrected_counts[index]} of {confusion[gt_label].sum()} objects of the class '
        f'{class_name!r}, whose label is {gt_label}; list metainfo.classes and the categories of '
        'the annotation files in the order of training',
    )


def _compute_confusion_matrix(evaluation_set: EvaluationSet, cache: CandidateCache) -> np.ndarray:
    """Count objects by their label, and by that of their highest-scoring candidate at IoU 0.5."""
    num_images = len(evaluation_set.ground_truth)
    image_inds = np.linspace(0, num_images - 1, min(num_images, _MAX_IMAGES)).astype(int).tolist()
    label_pairs = [np.zeros((2, 0), np.int64)]
    for image_index, candidates in zip(image_inds, cache.read_candidates(image_inds, False)):
        boxes, labels, ignored, _ = evaluation_set.ground_truth[image_index]
        if len(candidates) and not ignored.all():
            top_inds = candidates.scores.topk(min(len(candidates), _MAX_CANDIDATES)).indices
            iou = bbox_overlaps(torch.from_numpy(boxes).float(), candidates.bboxes[top_inds])
            is_match = iou.numpy() >= 0.5
            pred_labels = candidates.labels[top_inds].numpy()[is_match.argmax(axis=1)]
            label_pairs.append(np.stack([labels, pred_labels])[:, is_match.any(axis=1) & ~ignored])
    gt_labels, pred_labels = pairs = np.hstack(label_pairs)
    confusion = np.zeros((pairs.max(initial=0) + 1,) * 2, np.int64)
    np.add.at(confusion, (gt_labels, pred_labels), 1)
    return confusion
