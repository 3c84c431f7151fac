"""Generated annotations and candidates that resemble a dense detector's on COCO."""

from __future__ import annotations

import numpy as np

WIDTH, HEIGHT = 640, 480
NUM_CLASSES = 80

_MEAN_OBJECT_COUNT = 7.3  # as in COCO's validation set
_MEAN_BACKGROUND_CLUSTER_COUNT = 25
_SCORE_THRESHOLD = 0.05
# The most frequent class has 30 % of the objects, as "person" does.
_CLASS_WEIGHTS = np.append(0.3, 0.7 * np.diff(np.log(np.arange(5, NUM_CLASSES + 5))) / np.log(16.8))


def make_objects(image_id: int) -> tuple[np.ndarray, np.ndarray]:
    """Make the annotations of an image, in which some objects overlap others of their class.

    Args:
        image_id: The seed.

    Returns:
        The boxes as center and size, shape ``(G, 4)``, and their labels, shape ``(G,)``.
    """
    rng = np.random.default_rng([image_id, 0])
    count = rng.geometric(1 / _MEAN_OBJECT_COUNT)
    boxes = _make_boxes(rng, count)
    labels = rng.choice(rng.choice(NUM_CLASSES, 4, p=_CLASS_WEIGHTS), count)
    for index in np.flatnonzero(rng.random(count - 1) < 0.2):
        boxes[index + 1] = _jitter_boxes(boxes[index], rng.normal(0, 0.3, 4))
        labels[index + 1] = labels[index]
    return boxes, labels


def make_candidates(image_id: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Make clusters of boxes around the objects of an image and in its background.

    A score falls with the box's distance from the center of its cluster. Some boxes have another
    class than their cluster, and a lower score.

    Args:
        image_id: The argument of ``make_objects``.
        count: The number of candidates.

    Returns:
        xyxy boxes of shape ``(count, 4)``, and scores and labels of shape ``(count,)``.
    """
    rng = np.random.default_rng([image_id, 1])
    boxes, labels = make_objects(image_id)
    background_count = 1 + rng.poisson(_MEAN_BACKGROUND_CLUSTER_COUNT)
    peak_scores = np.append(rng.beta(1.5, 1.5, len(boxes)), rng.beta(1, 6, background_count))
    boxes = _jitter_boxes(boxes, rng.normal(0, 0.07, boxes.shape))
    boxes = np.vstack([boxes, _make_boxes(rng, background_count)])
    labels = np.append(labels, rng.choice(labels, background_count))

    cluster_inds = rng.choice(len(boxes), count, p=peak_scores / peak_scores.sum())
    offsets = rng.normal(0, 1, (count, 4)) * rng.uniform(0.03, 0.25, (count, 1))
    scores = peak_scores[cluster_inds] * np.exp(-4 * np.linalg.norm(offsets, axis=1))
    is_confused = rng.random(count) < 0.3
    scores *= rng.uniform(0.3, 1, count) * np.where(is_confused, 0.25, 1)
    return (
        convert_to_corners(_jitter_boxes(boxes[cluster_inds], offsets)),
        _SCORE_THRESHOLD + (1 - _SCORE_THRESHOLD) * scores,
        (labels[cluster_inds] + is_confused * rng.integers(1, 4, count)) % NUM_CLASSES,
    )


def convert_to_corners(boxes: np.ndarray) -> np.ndarray:
    """Convert ``(N, 4)`` boxes from center and size to xyxy, clipped to the image."""
    centers, sizes = boxes[:, :2], boxes[:, 2:]
    return np.hstack([centers - sizes / 2, centers + sizes / 2]).clip(0, [WIDTH, HEIGHT] * 2)


def _make_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    sizes = 12 * 25 ** rng.random((count, 1)) * 2 ** rng.uniform(-0.6, 0.6, (count, 2))
    return np.hstack([rng.uniform(0.1, 0.9, (count, 2)) * (WIDTH, HEIGHT), sizes])


def _jitter_boxes(boxes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Move the centers by fractions of the sizes, and scale the sizes by ``exp(offsets)``."""
    centers, sizes = boxes[..., :2], boxes[..., 2:]
    return np.hstack([centers + sizes * offsets[..., :2], sizes * np.exp(offsets[..., 2:])])
