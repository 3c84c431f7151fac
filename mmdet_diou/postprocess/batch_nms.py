"""Runs a built-in NMS entry on all images of a batch, with one host synchronization.

The host has to learn each image's number of detections anyway. That one transfer brings it the
candidates instead, and the CPU kernels process them without any further launch on the device.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import pairwise

import numpy as np
import torch
from mmdet.utils import InstanceList
from torch import Tensor

from mmdet_diou import ops
from mmdet_diou.ops.transfer import copy_to_device, copy_to_host

from .candidates import split_fields
from .entry import NMSEntry
from .nms import (
    DIoUNMS,
    FeatureNMS,
    GreedyNMS,
    SoftFeatureNMS,
    SoftIoUNMS,
)

# The supported entries, each with the `__call__` that `run_batch_nms` reproduces
_CALL_BY_ENTRY: dict[type, object] = {
    entry_class: entry_class.__call__
    for entry_class in (DIoUNMS, FeatureNMS, GreedyNMS, SoftFeatureNMS, SoftIoUNMS)
}


def supports_batch_nms(entry_class: type[NMSEntry] | None, field_names: Collection[str]) -> bool:
    """Return whether ``run_batch_nms`` can run an entry on candidates with these fields."""
    return (
        entry_class is not None
        and _CALL_BY_ENTRY.get(entry_class) is entry_class.__call__
        and entry_class.required_field in (None, *field_names)
    )


def run_batch_nms(
    entry: NMSEntry,
    fields: dict[str, Tensor],
    labels: Tensor,
    image_inds: Tensor,
    is_valid: Tensor,
    batch_size: int,
) -> InstanceList:
    """Compute the fields that ``entry`` returns for the valid rows of each image.

    Args:
        entry: An entry for which ``supports_batch_nms`` is true.
        fields: ``bboxes``, ``scores`` and any other fields of the result, each with ``N`` rows.
        labels: The groups within which boxes suppress each other, shape ``(N,)``.
        image_inds: The ascending image index of each row, shape ``(N,)``.
        is_valid: Whether each row is a candidate, shape ``(N,)``.
        batch_size: The number of images.

    Returns:
        The detections of each image, on the device of the input.
    """
    if entry.score_threshold > 0:
        is_valid = is_valid & ~(fields['scores'] <= entry.score_threshold)
    inputs = [labels, fields['bboxes'], fields['scores']]
    if (field_name := entry.required_field or entry.optional_field) in fields:
        inputs.append(fields[field_name])
    is_valid, image_inds, *inputs = copy_to_host([is_valid, image_inds, *inputs])
    rows = np.flatnonzero(is_valid.numpy())
    if len(rows) < is_valid.numel():
        inputs = [values.index_select(0, torch.from_numpy(rows)) for values in inputs]
    starts = image_inds.numpy()[rows].searchsorted(range(batch_size + 1)).tolist()

    kept_rows = []
    new_fields: dict[str, list[Tensor]] = {}
    for start, stop in pairwise(starts):
        image_labels, boxes, scores, *features = (values[start:stop] for values in inputs)
        nms_labels = None if entry.class_agnostic else image_labels
        keep, new_scores = entry.call_function(boxes, scores, nms_labels, *features)
        kept_rows.append(rows[start:stop][keep.numpy()])
        if new_scores is not None:
            new_fields.setdefault('scores', []).append(new_scores)
        if entry.vote_iou_threshold is not None:
            boxes = ops.vote_boxes(boxes, scores, keep, entry.vote_iou_threshold, labels=nms_labels)
            new_fields.setdefault('bboxes', []).append(boxes)

    keep = copy_to_device(np.concatenate(kept_rows), torch.int64, labels.device)
    kept_fields = {
        name: copy_to_device(torch.cat(new_fields[name]), values.dtype, values.device)
        if name in new_fields
        else values.index_select(0, keep)
        for name, values in fields.items()
    }
    return split_fields(kept_fields, list(map(len, kept_rows)))
