"""Runs many settings of the built-in NMS types on one image, and shares the work among them.

A voted box depends on its candidate and on ``vote_iou_threshold``, but not on the NMS that kept it.
So each NMS runs once for all voting thresholds, and each threshold votes once for all NMS.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou import ops, postprocess
from mmdet_diou.postprocess import NMSEntry, build_nms, get_nms_class, limit_max_num
from mmdet_diou.postprocess.common_options import make_missing_field_error

from .inference import clip_boxes
from .methods import VOTING_KEY
from .schema import Setting

# The entries that only call their `function`, and select its result from each field
_PLAIN_ENTRIES = (
    postprocess.AdaptiveNMS,
    postprocess.DIoUNMS,
    postprocess.FeatureNMS,
    postprocess.GreedyNMS,
    postprocess.SoftFeatureNMS,
    postprocess.SoftIoUNMS,
)


class Detections(NamedTuple):
    """The result of an NMS: ``(N, 4)`` boxes, and ``(N,)`` scores and labels."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


class _Voting(NamedTuple):
    iou_threshold: float
    class_agnostic: bool


def can_share_nms(setting: Setting) -> bool:
    """Check whether ``SharedNMS`` supports an ``nms`` dict."""
    return get_nms_class(setting) in _PLAIN_ENTRIES and not setting.get('score_threshold')


def get_nms_key(setting: Setting) -> str:
    """Get a value that is equal for the settings that differ only in ``vote_iou_threshold``."""
    return repr(sorted(item for item in setting.items() if item[0] != VOTING_KEY))


class SharedNMS:
    """Gives the detections of ``apply_nms`` for several settings.

    Args:
        settings: ``nms`` dicts that ``can_share_nms`` accepts.
        max_per_img: The maximum number of detections per image, if there is one.
    """

    def __init__(self, settings: Sequence[Setting], max_per_img: int | None) -> None:
        self._entries: dict[str, NMSEntry] = {}
        self._steps: list[tuple[str, _Voting | None]] = []
        self._keys_by_voting: dict[_Voting, list[str]] = {}
        for setting in settings:
            entry = build_nms(limit_max_num(setting, max_per_img))
            assert isinstance(entry, NMSEntry)
            key, voting = get_nms_key(setting), None
            if entry.vote_iou_threshold is not None:
                voting = _Voting(entry.vote_iou_threshold, entry.class_agnostic)
                self._keys_by_voting.setdefault(voting, []).append(key)
            self._entries[key] = entry
            self._steps.append((key, voting))

    def detect_objects(
        self, candidates: InstanceData, clip_shape: Sequence[int] | None
    ) -> list[Detections]:
        """Run every setting on one image.

        Args:
            candidates: ``bboxes``, ``scores``, ``labels`` and the fields that the settings require.
            clip_shape: The height and width to clip the boxes to after NMS and voting, if any.

        Returns:
            The detections of each setting. They share arrays.

        Raises:
            ValueError: If ``candidates`` lacks a required field, or a value is not finite.
        """
        boxes, scores, labels = candidates.bboxes, candidates.scores, candidates.labels
        score_array, label_array = scores.numpy(), labels.numpy()
        kept = {}
        for key, entry in self._entries.items():
            keep_inds, new_scores = _run_entry(entry, candidates)
            keep = keep_inds.numpy()
            kept_scores = score_array[keep] if new_scores is None else new_scores.numpy()
            kept[key] = keep, kept_scores, label_array[keep]

        boxes_by_voting: dict[_Voting | None, np.ndarray] = {}
        boxes_by_voting[None] = clip_boxes(boxes, clip_shape).numpy()
        for voting, keys in self._keys_by_voting.items():
            is_kept = np.zeros(len(score_array), bool)
            is_kept[np.concatenate([kept[key][0] for key in keys])] = True
            inds = np.flatnonzero(is_kept)
            voted_boxes = ops.vote_boxes(
                boxes,
                scores,
                torch.from_numpy(inds),
                voting.iou_threshold,
                labels=None if voting.class_agnostic else labels,
            )
            boxes_by_voting[voting] = np.empty_like(boxes_by_voting[None])
            boxes_by_voting[voting][inds] = clip_boxes(voted_boxes, clip_shape).numpy()
        return [
            Detections(boxes_by_voting[voting].take(kept[key][0], axis=0), *kept[key][1:])
            for key, voting in self._steps
        ]


def _run_entry(entry: NMSEntry, candidates: InstanceData) -> tuple[Tensor, Tensor | None]:
    """Skip ``entry.__call__``, whose indexing of ``InstanceData`` takes longer than the NMS."""
    if entry.required_field is not None and not hasattr(candidates, entry.required_field):
        raise make_missing_field_error(entry, entry.function.__name__)
    field = entry.required_field or entry.optional_field
    labels = None if entry.class_agnostic else candidates.labels
    values = None if field is None else getattr(candidates, field, None)
    return entry.call_function(candidates.bboxes, candidates.scores, labels, values)
