"""Converts COCO's annotation and result files to arrays, one set per image."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from itertools import starmap
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmdet_diou.utils.coco import (
    CocoAnnotation,
    CocoDetection,
    is_normalized,
    iterate_coco_detections,
    read_coco_file,
)
from mmdet_diou.utils.ids import Id, IdIndex, get_id_sort_key

from .matching import GroundTruth, list_slices

_pack_box = struct.Struct('4d').pack


class Annotations(NamedTuple):
    """An annotation file, prepared for matching.

    Attributes:
        ground_truth: By ascending image id, the order in which pycocotools ranks equal scores.
        labels: The label of each category id, numbered in the order of the file.
        names: The category name of each label.
    """

    ground_truth: dict[Id, GroundTruth]
    labels: dict[Id, int]
    names: list[str | None]


def read_annotations(
    path: str | Path, *, clip_to_image: bool = False, use_ignore_key: bool = True
) -> Annotations:
    """Read the ground truth from a COCO annotation file.

    Args:
        path: The path of the file.
        clip_to_image: Have matching clip all boxes to the annotated size of their image.
        use_ignore_key: A box with ``ignore`` set is an ignore region. pycocotools reads only
            ``iscrowd``.

    Returns:
        The ground truth of every listed image, and the categories.

    Raises:
        ValueError: If the file is invalid, or ``clip_to_image`` is set and an image has no size.
    """
    content = read_coco_file(path, CocoAnnotation)
    annotations = content.annotations
    names = {category.id: category.name for category in content.categories or []}
    labels = {category_id: label for label, category_id in enumerate(names)}
    images = sorted(content.images, key=lambda image: get_id_sort_key(image.id))
    image_inds = {image.id: index for index, image in enumerate(images)}
    get_ignore_flag = attrgetter('is_ignore_region' if use_ignore_key else 'iscrowd')
    gt_boxes, gt_labels, ignored, counts = _sort_by_image(
        len(images),
        np.array([image_inds[annotation.image_id] for annotation in annotations], np.int64),
        _stack_xyxy_boxes(annotations),
        np.array([labels[annotation.category_id] for annotation in annotations], np.int64),
        np.array(list(map(get_ignore_flag, annotations)), bool),
    )
    ground_truth = {}
    for image, rows in zip(images, list_slices(counts)):
        if clip_to_image and image.size is None:
            raise ValueError(f'{path}, image {image.id!r}: clip_to_image needs width and height')
        clip_size = image.size if clip_to_image else None
        ground_truth[image.id] = GroundTruth(
            gt_boxes[rows], gt_labels[rows], ignored[rows], clip_size
        )
    return Annotations(ground_truth, labels, list(names.values()))


def read_results(path: str | Path, annotations: Annotations) -> tuple[np.ndarray, ...]:
    """Read the detections from a COCO results file.

    Args:
        path: The path of the file.
        annotations: The annotations that define the images and the labels.

    Returns:
        The xyxy boxes of shape ``(N, 4)`` and the scores and labels of shape ``(N,)``, in the order
        of the images of ``annotations``, and the number of detections in each image.

    Raises:
        ValueError: If the file is not in COCO format, has an id that the annotations lack, or has
            normalized boxes for annotations in pixels.
    """
    image_inds = IdIndex(annotations.ground_truth)
    labels = IdIndex(annotations.labels)

    def map_ids(detections: list[CocoDetection], key: str, inds: IdIndex) -> np.ndarray:
        values = map(inds.__getitem__, map(attrgetter(key), detections))
        try:
            return np.fromiter(values, np.int32, len(detections))
        except KeyError as error:
            raise ValueError(f'{path} has {key} {error}, which the annotations lack') from None

    chunks = [
        (
            map_ids(detections, 'image_id', image_inds),
            _stack_xyxy_boxes(detections),
            np.fromiter([detection.score for detection in detections], np.float64, len(detections)),
            map_ids(detections, 'category_id', labels),
        )
        for detections in iterate_coco_detections(path)
    ]
    fields = list(map(np.concatenate, zip(*chunks)))
    gt_boxes = (image.boxes for image in annotations.ground_truth.values())
    if is_normalized([fields[1]]) and not is_normalized(gt_boxes):
        raise ValueError(
            f'{path}: every bbox is normalized to 0..1, but the annotations are in pixels; convert '
            'the results to x, y, width, height in pixels'
        )
    return _sort_by_image(len(image_inds), *fields)


def _sort_by_image(
    image_count: int, image_inds: np.ndarray, *fields: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return ``fields`` sorted stably by ``image_inds``, and then the row count of each image."""
    if (image_inds[1:] < image_inds[:-1]).any():
        order = np.argsort(image_inds, kind='stable')
        fields = tuple(field.take(order, axis=0) for field in fields)
    return *fields, np.bincount(image_inds, minlength=image_count)


def _stack_xyxy_boxes(entries: Iterable[CocoAnnotation | CocoDetection]) -> np.ndarray:
    # Packing is twice as fast as NumPy's conversion of tuples.
    packed = bytearray().join(starmap(_pack_box, [entry.bbox for entry in entries]))
    boxes = np.frombuffer(packed, np.float64).reshape(-1, 4)
    boxes[:, 2] += boxes[:, 0]
    boxes[:, 3] += boxes[:, 1]
    return boxes
