"""Draws the detections of the main methods side by side."""

from __future__ import annotations

from typing import Any

import mmcv
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from mmdet_diou.evaluation.functional.match_codes import FALSE_POSITIVE
from mmdet_diou.evaluation.functional.matching import match_detections

from .comparison import Comparison, MethodResult
from .formatting import CURRENT_LABEL, SELECTION_LABEL
from .methods import FEATURE_NMS_NAME, GREEDY_NMS_NAME, SOFT_NMS_NAME
from .plots import list_charted_results

_COLUMN_LABELS = CURRENT_LABEL, GREEDY_NMS_NAME, SOFT_NMS_NAME, FEATURE_NMS_NAME, SELECTION_LABEL
_MAX_IMAGES = 4
_OUTCOME_NAMES = dict(TP='true positive', FP='false positive', FN='false negative (missed object)')
_OUTCOME_STYLES: dict[str, dict[str, Any]] = {
    'TP': dict(edgecolor='black', linewidth=1),
    'FP': dict(edgecolor='red', linewidth=1.5),
    'FN': dict(edgecolor='blue', linewidth=1.5, linestyle='--'),
}

BoxesByOutcome = dict[str, np.ndarray]  # shape (N, 4) for each key of _OUTCOME_STYLES


def draw_comparison(comparison: Comparison) -> Figure:
    """Draw the held-out images on which the error counts of the main methods differ most.

    Args:
        comparison: The results to draw.

    Returns:
        A grid with a column per method and a row per image, for at most four images. Each row is
        cropped to the errors on which the methods disagree.
    """
    charted_results = list_charted_results(comparison)
    labels = [label for label in _COLUMN_LABELS if label in charted_results]
    results = [charted_results[label] for label in labels]
    error_counts = [comparison.diagnose_errors(result).error_counts for result in results]
    order = np.argsort(-np.std(error_counts, axis=0), kind='stable')
    image_inds = [comparison.splits.held_out_inds[i] for i in order[:_MAX_IMAGES]]

    figure = Figure(figsize=(3 * len(results), 3.1 * len(image_inds) + 0.4), layout='constrained')
    legend_handles = [
        Patch(fill=False, label=f'{outcome}: {_OUTCOME_NAMES[outcome]}', **style)
        for outcome, style in _OUTCOME_STYLES.items()
    ]
    figure.legend(handles=legend_handles, loc='outside lower center', ncols=len(legend_handles))
    axes_grid = figure.subplots(len(image_inds), len(results), squeeze=False)
    for image_index, axes_row in zip(image_inds, axes_grid):
        image_path = comparison.evaluator.evaluation_set.image_paths[image_index]
        image = mmcv.imread(image_path, channel_order='rgb')
        height, width = image.shape[:2]
        method_boxes = [_classify_detections(comparison, result, image_index) for result in results]
        left, top, crop_size = _compute_square_crop(method_boxes, width, height)
        for label, boxes_by_outcome, axes in zip(labels, method_boxes, axes_row):
            axes.imshow(image, alpha=0.65, extent=(0, width, height, 0))
            axes.set(xlim=(left, left + crop_size), ylim=(top + crop_size, top))
            counts = [f'{len(boxes)} {outcome}' for outcome, boxes in boxes_by_outcome.items()]
            axes.set_title(f'{label}\n{", ".join(counts)}', fontsize=10)
            axes.set_axis_off()
            for outcome, boxes in boxes_by_outcome.items():
                style = _OUTCOME_STYLES[outcome]
                for x1, y1, x2, y2 in boxes:
                    axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, **style))
    return figure


def _classify_detections(
    comparison: Comparison, result: MethodResult, image_index: int
) -> BoxesByOutcome:
    ground_truth = comparison.evaluator.evaluation_set.ground_truth[image_index]
    folds = zip(result.fold_trials, comparison.splits.folds)
    trial = next(trial for trial, fold in folds if image_index in fold)
    ((detections, _),) = comparison.evaluator.run_nms(trial.method, trial.setting, [image_index])
    detections = detections[detections.scores > comparison.diagnose_errors(result).score_threshold]
    detections = detections[detections.scores.argsort(descending=True, stable=True)]
    matched_gt_inds = match_detections(
        ground_truth, detections.bboxes, detections.scores, detections.labels, [0.5]
    ).matched_gt_inds[:, 0]
    is_false_negative = ~ground_truth.ignored
    is_false_negative[matched_gt_inds[matched_gt_inds >= 0]] = False
    boxes = detections.bboxes.numpy()
    return dict(
        TP=boxes[matched_gt_inds >= 0],
        FP=boxes[matched_gt_inds == FALSE_POSITIVE],
        FN=ground_truth.boxes[is_false_negative],
    )


def _compute_square_crop(
    method_boxes: list[BoxesByOutcome], width: int, height: int
) -> tuple[float, ...]:
    """Return ``(left, top, size)`` of a square around the errors that only some methods make."""
    errors = [{*map(tuple, boxes['FP']), *map(tuple, boxes['FN'])} for boxes in method_boxes]
    differing_boxes = np.array(
        [*set.union(*errors) - set.intersection(*errors)] or [(0, 0, width, height)]
    )
    top_left = differing_boxes[:, :2].min(axis=0)
    bottom_right = differing_boxes[:, 2:].max(axis=0)
    size = min(1.3 * (bottom_right - top_left).max() + 8, width, height)
    if (bottom_right - top_left <= size).all():
        center = (top_left + bottom_right) / 2
    else:
        center = np.median(differing_boxes[:, :2] + differing_boxes[:, 2:], axis=0) / 2
    return *np.clip(center - size / 2, 0, np.array([width, height]) - size), size
