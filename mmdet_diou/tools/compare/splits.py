"""Divides the test images so that none is evaluated with a setting that was tuned on it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mmdet_diou.evaluation.functional.matching import GroundTruth
from mmdet_diou.tools.errors import Reason, UsageError

NUM_FOLDS = 5


class Splits(NamedTuple):
    """The folds of a test set. Each is evaluated with the setting that is best outside it.

    Attributes:
        folds: The image indices of each of the ``K`` folds. They are consecutive, and end at the
            last image. With ``--tuning-images`` there is one fold, which starts after those.
        tuning_inds: The images that select the final setting: all of them for cross-validation.
    """

    folds: Sequence[range]
    tuning_inds: range

    @property
    def image_inds(self) -> range:
        """The indices of all test images."""
        return range(self.folds[-1].stop)

    @property
    def held_out_inds(self) -> range:
        """The indices of the images in any fold."""
        return range(self.folds[0].start, self.folds[-1].stop)

    def get_group_inds(self) -> np.ndarray:
        """Get the fold index of each test image, or ``K`` for an image that is in no fold."""
        group_inds = np.full(len(self.image_inds), len(self.folds))
        for fold_index, fold in enumerate(self.folds):
            group_inds[fold] = fold_index
        return group_inds

    def get_tuning_weights(self) -> np.ndarray:
        """Get the ``K + 1`` tuning sets: that of each fold, and then that of the final setting.

        Returns:
            1 where a tuning set contains a group of ``get_group_inds``, shape ``(K + 1, groups)``.
        """
        group_inds = self.get_group_inds()
        weights = 1 - np.eye(len(self.folds) + 1, group_inds.max() + 1)
        weights[-1] = np.isin(np.arange(weights.shape[1]), group_inds[self.tuning_inds])
        return weights


def build_splits(ground_truth: Sequence[GroundTruth], num_tuning_images: int | None) -> Splits:
    """Divide a test set of at least two images.

    Args:
        ground_truth: The annotations of each test image.
        num_tuning_images: The value of ``--tuning-images``, or ``None`` to cross-validate.

    Returns:
        ``NUM_FOLDS`` folds of nearly equal size, or one per image if there are fewer images. With
        ``num_tuning_images``, one fold of the remaining images.

    Raises:
        UsageError: If the tuning or the held-out images would be none, or have no annotated object.
    """
    num_images = len(ground_truth)
    has_objects = [not image.ignored.all() for image in ground_truth]
    if num_tuning_images is None:
        if not any(has_objects):
            raise UsageError(Reason.INVALID_DATASET, 'the test images have no annotated objects')
        num_folds = min(NUM_FOLDS, num_images)
        bounds = (index * num_images // num_folds for index in range(num_folds + 1))
        return Splits([range(*pair) for pair in pairwise(bounds)], range(num_images))
    count = num_tuning_images
    if not 0 < count < num_images:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'--tuning-images {count} must be at least 1 and less than the number of test images, '
            f'{num_images}',
        )
    for split_name, split in {'tuning': slice(count), 'held-out': slice(count, None)}.items():
        if not any(has_objects[split]):
            raise UsageError(
                Reason.INVALID_DATASET,
                f'with --tuning-images {count}, the {split_name} images have no annotated objects',
            )
    return Splits([range(count, num_images)], range(count))
