"""Merges FeatureNMS's results on several views of one image: flips, scales or tiles.

A second NMS would remove the overlapping objects that FeatureNMS has kept. Embeddings cannot decide
either, since they are trained to be compared only within one view.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, combinations

import torch
from mmdet.structures.bbox import bbox_overlaps
from mmdet.utils import ConfigType
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou.utils.validation import validate_number

from .nms_config import get_nms_traits
from .voting import apply_box_voting


def merge_views(views: Sequence[InstanceData], nms_cfg: ConfigType) -> InstanceData:
    """Remove the duplicates between views, and no box because of another in its own view.

    Boxes are visited by descending score. Each kept box removes its best match in every other view.
    A match has the same label and an IoU above ``iou_threshold``, and the best one has the highest
    product of IoU and score. By IoU alone, a low-scoring duplicate could win, and leave the other
    view's confident box as a false positive.

    Args:
        views: The detections of each view, all in the same coordinates.
        nms_cfg: The ``nms`` dict of the merge, whose ``iou_threshold``, ``class_agnostic``,
            ``max_num``, ``score_threshold`` and ``vote_iou_threshold`` apply.

    Returns:
        The kept detections by descending score.

    Raises:
        ValueError: If the type of ``nms_cfg`` is not a plain IoU threshold.
    """
    if not get_nms_traits(nms_cfg).supports_view_merging:
        raise ValueError(
            f"merging with {nms_cfg['type']!r} would undo FeatureNMS; use type='nms', whose "
            'iou_threshold then matches the boxes of different views'
        )
    iou_threshold = validate_number('iou_threshold', nms_cfg.get('iou_threshold', 0.5), 0, 1)
    merged = InstanceData.cat(list(views))
    box_counts = list(map(len, views))
    labels = merged.labels.cpu() * (not nms_cfg.get('class_agnostic', False))
    order = merged.scores.cpu().argsort(descending=True, stable=True)
    view_inds = torch.repeat_interleave(torch.tensor(box_counts)).tolist()

    matches = _find_matches(merged.bboxes.float().cpu(), labels, box_counts, iou_threshold)
    scores = merged.scores.tolist()
    is_pending = [True] * len(merged)
    keep = []
    for index in order.tolist():
        if is_pending[index]:
            keep.append(index)
            is_pending[index] = False
            matched_views = set()
            ranked_matches = sorted((-iou * scores[i], i) for iou, i in matches[index])
            for _, match_index in ranked_matches:
                if is_pending[match_index] and view_inds[match_index] not in matched_views:
                    is_pending[match_index] = False
                    matched_views.add(view_inds[match_index])
    max_num = nms_cfg.get('max_num') or -1
    kept_inds = merged.labels.new_tensor(keep[:max_num] if max_num > 0 else keep, dtype=torch.long)
    kept = merged[kept_inds]
    if (vote_iou_threshold := nms_cfg.get('vote_iou_threshold')) is not None:
        apply_box_voting(kept, merged, kept_inds, labels.to(kept_inds.device), vote_iou_threshold)
    score_threshold = nms_cfg.get('score_threshold', 0)
    return kept[kept.scores > score_threshold] if score_threshold > 0 else kept


def _find_matches(
    boxes: Tensor, labels: Tensor, box_counts: list[int], iou_threshold: float
) -> list[list[tuple[float, int]]]:
    """List for each box the IoU and the index of its matches in other views."""
    views = [
        slice(end - count, end) for count, end in zip(box_counts, accumulate(box_counts)) if count
    ]
    extents = [
        (*boxes[view, :2].amin(0).tolist(), *boxes[view, 2:].amax(0).tolist()) for view in views
    ]
    matches: list[list[tuple[float, int]]] = [[] for _ in range(len(boxes))]
    for (first, a), (second, b) in combinations(zip(views, extents), 2):
        if a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]:  # most tiles are disjoint
            ious = bbox_overlaps(boxes[first], boxes[second])
            is_match = (ious > iou_threshold) & (labels[first, None] == labels[second])
            for (i, j), iou in zip(is_match.nonzero().tolist(), ious[is_match].tolist()):
                matches[first.start + i].append((iou, second.start + j))
                matches[second.start + j].append((iou, first.start + i))
    return matches
