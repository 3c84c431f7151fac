"""Matches the detections of each image to its ground truth, by COCO's rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .match_codes import FALSE_POSITIVE
from .sorting import argsort_descending

_UNBOUNDED_BOX = -np.inf, -np.inf, np.inf, np.inf


class GroundTruth(NamedTuple):
    """The annotations of one image.

    Attributes:
        boxes: xyxy boxes, float64 of shape ``(G, 4)``.
        labels: ``(G,)``. An ignore region with a negative label applies to every class.
        ignored: ``(G,)``, whether a box is an ignore region.
        clip_size: The width and height to which matching clips these boxes and the detections, or
            ``None`` for no clipping.
    """

    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
    clip_size: tuple[float, float] | None = None

    @classmethod
    def from_arrays(cls, boxes: ArrayLike, labels: ArrayLike, ignored: ArrayLike) -> GroundTruth:
        """Convert array-likes with the shapes of the first three attributes."""
        return cls(
            np.asarray(boxes, np.float64).reshape(-1, 4),
            np.asarray(labels, np.int64),
            np.asarray(ignored, bool),
        )

    @classmethod
    def from_instances(cls, instances: Sequence[Mapping[str, Any]]) -> GroundTruth:
        """Convert the ``instances`` of one image of an MMDetection dataset."""
        return cls.from_arrays(
            [instance['bbox'] for instance in instances],
            [instance['bbox_label'] for instance in instances],
            [instance.get('ignore_flag', 0) for instance in instances],
        )


class Matches(NamedTuple):
    """The matched detections of one image, by descending score.

    Attributes:
        gt_labels: The labels of the objects, without the ignore regions.
        labels: ``(N,)``.
        scores: ``(N,)``.
        ranks: ``(N,)``, the rank of each detection within its class.
        matched_gt_inds: ``(N, T)``. At each IoU threshold, the index into the ground truth,
            ``FALSE_POSITIVE`` or ``IGNORED``.
    """

    gt_labels: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    ranks: np.ndarray
    matched_gt_inds: np.ndarray


class PackedMatches(NamedTuple):
    """The matches of ``I`` images in one set of arrays, so that no operation loops over images.

    Attributes:
        fields: The concatenated matches of the images.
        counts: ``(I,)``, the number of detections in each image.
        gt_counts: ``(I,)``, the length of each image's ``gt_labels``.
    """

    fields: Matches
    counts: np.ndarray
    gt_counts: np.ndarray

    @classmethod
    def from_images(cls, images: Sequence[Matches]) -> PackedMatches:
        """Pack the matches of at least one image."""
        return cls(
            Matches(*map(np.concatenate, zip(*images))),
            np.array([len(image.labels) for image in images]),
            np.array([len(image.gt_labels) for image in images]),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[PackedMatches]) -> PackedMatches:
        """Join the images of at least one part, in order."""
        fields, counts, gt_counts = zip(*parts)
        joined_fields = Matches(*map(np.concatenate, zip(*fields)))
        return cls(joined_fields, np.concatenate(counts), np.concatenate(gt_counts))

    def narrow_integers(self) -> PackedMatches:
        """Convert to the smallest integer types, which are cheap to keep and to pickle."""
        return self._replace(fields=Matches(*map(_narrow_integers, self.fields)))

    def select_images(self, image_inds: ArrayLike) -> PackedMatches:
        """Get the matches of the images with the given indices, in that order."""
        inds = np.asarray(image_inds)
        if np.array_equal(inds, np.arange(len(self.counts))):
            return self
        gt_labels, *detection_fields = self.fields
        rows = _list_rows(self.counts, inds)
        fields = Matches(
            gt_labels[_list_rows(self.gt_counts, inds)],
            *(field.take(rows, axis=0) for field in detection_fields),
        )
        return PackedMatches(fields, self.counts[inds], self.gt_counts[inds])

    def unpack(self) -> list[Matches]:
        """Get the matches of each image, as views."""
        gt_labels, labels, scores, ranks, matched_gt_inds = self.fields
        return [
            Matches(gt_labels[gt], labels[rows], scores[rows], ranks[rows], matched_gt_inds[rows])
            for gt, rows in zip(list_slices(self.gt_counts), list_slices(self.counts))
        ]


def list_slices(counts: np.ndarray) -> list[slice]:
    """List the rows of each image in a concatenation, given the number of rows of each."""
    stops = np.cumsum(counts).tolist()
    return list(map(slice, [0, *stops], stops))


def _list_rows(counts: np.ndarray, image_inds: np.ndarray) -> np.ndarray:
    """List the row indices of the given images in a concatenation."""
    selected_counts = counts[image_inds]
    offsets = np.cumsum(counts)[image_inds] - np.cumsum(selected_counts)
    return np.repeat(offsets, selected_counts) + np.arange(selected_counts.sum())


def _narrow_integers(array: np.ndarray) -> np.ndarray:
    """Convert integers to the smallest signed type that also holds their maximum plus 1."""
    if array.dtype.kind != 'i':
        return array
    bound = max(int(array.max(initial=0)), -int(array.min(initial=0)))
    return array.astype(np.min_scalar_type(-bound - 2))


class Matcher:
    """Matches each detection, by descending score, to the unmatched object that it overlaps most.

    Only objects of the detection's class count. An unmatched detection is ignored if the fraction
    of its area within one ignore region reaches the threshold.

    Args:
        ground_truth: The annotations of each of ``I`` images, with ``I >= 1``.
        thresholds: The ``T`` IoU thresholds.
    """

    def __init__(
        self, ground_truth: Sequence[GroundTruth], thresholds: Sequence[float] | np.ndarray
    ) -> None:
        *fields, clip_sizes = zip(*ground_truth)
        self._gt_boxes, self._gt_labels, self._gt_ignored = map(np.concatenate, fields)
        self._gt_bounds = np.cumsum([0, *map(len, fields[0])])
        self._clip_boxes = np.array(
            [_UNBOUNDED_BOX if size is None else (0, 0, *size) for size in clip_sizes], np.float64
        )
        self._thresholds = np.asarray(thresholds, np.float64)
        self._object_labels = self._gt_labels[~self._gt_ignored]
        self._object_counts = np.diff(
            np.flatnonzero(~self._gt_ignored).searchsorted(self._gt_bounds)
        )

    def match_detections(
        self, boxes: ArrayLike, scores: ArrayLike, labels: ArrayLike, counts: ArrayLike
    ) -> PackedMatches:
        """Match the concatenated detections of all images.

        Args:
            boxes: xyxy boxes of shape ``(N, 4)``, in any order within an image.
            scores: ``(N,)``.
            labels: ``(N,)``.
            counts: ``(I,)``, the number of detections in each image.

        Returns:
            The sorted detections and their matches.
        """
        from .matching_kernel import match_detections_kernel  # loads Numba

        scores, counts = np.asarray(scores), np.asarray(counts, np.int64)
        order = _sort_within_images(scores, counts)
        labels = np.asarray(labels, np.int64)[order]
        threshold_count = len(self._thresholds)
        matched_gt_inds = np.full((len(order), threshold_count), FALSE_POSITIVE, np.int32)
        ranks = np.empty(len(order), np.int32)
        match_detections_kernel(
            np.ascontiguousarray(boxes, np.float64).reshape(-1, 4),
            order,
            labels,
            counts,
            self._gt_boxes,
            self._gt_labels,
            self._gt_ignored,
            self._gt_bounds,
            self._clip_boxes,
            self._thresholds,
            np.empty_like(self._gt_boxes),
            np.zeros((len(self._gt_labels), threshold_count), bool),
            np.zeros(labels.max(initial=0) + 1, np.int32),
            np.empty(threshold_count),
            matched_gt_inds,
            ranks,
        )
        fields = Matches(self._object_labels, labels, scores[order], ranks, matched_gt_inds)
        return PackedMatches(fields, counts, self._object_counts)


def match_detections(
    ground_truth: GroundTruth,
    boxes: ArrayLike,
    scores: ArrayLike,
    labels: ArrayLike,
    thresholds: Sequence[float] | np.ndarray,
) -> Matches:
    """Match the detections of one image, as ``Matcher`` does.

    Args:
        ground_truth: The annotations of the image.
        boxes: xyxy boxes of shape ``(N, 4)``, in any order.
        scores: ``(N,)``.
        labels: ``(N,)``.
        thresholds: The ``T`` IoU thresholds.

    Returns:
        The sorted detections and their matches.
    """
    scores = np.asarray(scores)
    matcher = Matcher([ground_truth], thresholds)
    return matcher.match_detections(boxes, scores, labels, [len(scores)]).fields


def _sort_within_images(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the order that sorts each image stably by descending score. NMS outputs have it."""
    order = np.arange(len(scores))
    stops = np.cumsum(counts)
    is_unsorted = np.zeros(len(scores) + 1, bool)
    is_unsorted[1:-1] = ~(scores[1:] <= scores[:-1])
    is_unsorted[stops] = False  # the first row of the next image
    if is_unsorted.any():
        for rows in list_slices(counts):
            order[rows] = rows.start + argsort_descending(scores[rows])
    return order
