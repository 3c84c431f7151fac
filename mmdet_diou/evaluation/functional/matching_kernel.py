"""The Numba loop of ``Matcher``."""

from __future__ import annotations

import numpy as np

from mmdet_diou.ops.backends.cpu.bindings import formulas, load_box
from mmdet_diou.ops.formulas.geometry import Box
from mmdet_diou.utils.jit import compile_kernel, jit_inline, to_unsigned

from .match_codes import FALSE_POSITIVE, IGNORED


@compile_kernel
def match_detections_kernel(
    boxes: np.ndarray,
    order: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    gt_boxes: np.ndarray,
    gt_labels: np.ndarray,
    gt_ignored: np.ndarray,
    gt_bounds: np.ndarray,
    clip_boxes: np.ndarray,
    thresholds: np.ndarray,
    clipped_gt_boxes: np.ndarray,
    gt_matched: np.ndarray,
    label_counts: np.ndarray,
    best_ious: np.ndarray,
    matched_gt_inds: np.ndarray,
    ranks: np.ndarray,
) -> None:
    """Match the concatenated detections of ``I`` images at every IoU threshold.

    The caller allocates all arrays, which halves the compilation time.

    Args:
        boxes: ``(N, 4)``.
        order: ``(N,)``, the rows of ``boxes`` by image, and then by descending score.
        labels: ``(N,)``, in that order, as the outputs are.
        counts: ``(I,)``, the number of detections in each image.
        gt_boxes: ``(G, 4)``.
        gt_labels: ``(G,)``. An ignore region with a negative label applies to every class.
        gt_ignored: ``(G,)``, whether a box is an ignore region.
        gt_bounds: ``(I + 1,)``, the first annotation of each image, and then ``G``.
        clip_boxes: ``(I, 4)``, the box to which all boxes of each image are clipped.
        thresholds: ``(T,)``.
        clipped_gt_boxes: A workspace of shape ``(G, 4)``.
        gt_matched: A workspace of shape ``(G, T)``, initially false.
        label_counts: A workspace with a zero for each label.
        best_ious: A workspace of shape ``(T,)``.
        matched_gt_inds: The output of shape ``(N, T)``, initially ``FALSE_POSITIVE``. Its indices
            start at 0 in each image.
        ranks: The output of shape ``(N,)``: each detection's rank within its image and class.
    """
    stop = 0
    for image in range(len(counts)):
        start, stop = stop, stop + counts[image]
        gt_start, gt_stop = gt_bounds[image], gt_bounds[image + 1]
        clip_box = load_box(clip_boxes, image)
        for j in range(gt_start, gt_stop):
            gt_box = _clip_box(load_box(gt_boxes, j), clip_box)
            for edge in range(4):
                clipped_gt_boxes[j, edge] = gt_box[edge]

        for i in range(start, stop):
            box = _clip_box(load_box(boxes, order[i]), clip_box)
            label = labels[i]
            ignored_fraction = 0.0
            ranks[i] = label_counts[label]
            label_counts[label] += 1
            for t in range(len(thresholds)):
                best_ious[t] = thresholds[t]

            for j in range(to_unsigned(gt_start), to_unsigned(gt_stop)):
                gt_box = load_box(clipped_gt_boxes, j)
                intersection = formulas.compute_area(formulas.compute_intersection_box(box, gt_box))
                if intersection == 0 or 0 <= gt_labels[j] != label:
                    continue
                if gt_ignored[j]:
                    fraction = intersection / formulas.compute_area(box)
                    ignored_fraction = max(ignored_fraction, fraction)
                    continue
                iou, _union = formulas.compute_iou_and_union(box, gt_box)
                for t in range(len(thresholds)):
                    # As in pycocotools, the last ground-truth box wins a tie.
                    if iou >= best_ious[t] and not gt_matched[j, t]:
                        best_ious[t] = iou
                        matched_gt_inds[i, t] = np.int64(j) - gt_start

            for t in range(len(thresholds)):
                if matched_gt_inds[i, t] != FALSE_POSITIVE:
                    gt_matched[gt_start + matched_gt_inds[i, t], t] = True
                elif ignored_fraction >= thresholds[t]:
                    matched_gt_inds[i, t] = IGNORED
        for i in range(start, stop):
            label_counts[labels[i]] = 0


@jit_inline
def _clip_box(box: Box, clip_box: Box) -> Box:
    left, top, right, bottom = clip_box
    return (
        formulas.minimum(right, formulas.maximum(left, box[0])),
        formulas.minimum(bottom, formulas.maximum(top, box[1])),
        formulas.minimum(right, formulas.maximum(left, box[2])),
        formulas.minimum(bottom, formulas.maximum(top, box[3])),
    )
