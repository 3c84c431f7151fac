"""Confidence intervals for the difference between two methods, from a paired block bootstrap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mmdet_diou.evaluation.functional.matching import GroundTruth

from .schema import DifferenceRecord

NUM_BOOTSTRAP_SAMPLES = 1000
_MAX_BLOCKS = 100
_MAX_THREADS = 8  # each thread visits every detection, whatever its share of the samples
# The number of blocks with objects that a confidence interval requires. 10 images form 5 blocks.
_MIN_BLOCKS = 5


class BlockBootstrap:
    """Resamples blocks of consecutive images, which may be correlated frames of one video.

    Args:
        ground_truth: The annotations of the ``N`` images.

    Attributes:
        block_inds: The block of each image, shape ``(N,)``.
        weights: How often each sample contains each block, shape ``(samples, blocks)``.
        has_intervals: Whether enough blocks have objects to estimate a confidence interval.
    """

    def __init__(self, ground_truth: Sequence[GroundTruth]) -> None:
        num_images = len(ground_truth)
        num_blocks = min(_MAX_BLOCKS, round(num_images ** (2 / 3)))
        self.block_inds = np.arange(num_images) * num_blocks // num_images
        self.weights = np.random.default_rng(0).multinomial(
            num_blocks, [1 / num_blocks] * num_blocks, NUM_BOOTSTRAP_SAMPLES
        )
        has_objects = [not image.ignored.all() for image in ground_truth]
        self.has_intervals = len(set(self.block_inds[has_objects])) >= _MIN_BLOCKS

    def compute_samples(
        self, compute_metric: Callable[[np.ndarray], np.ndarray], num_threads: int
    ) -> np.ndarray:
        """Compute a metric on each sample.

        Args:
            compute_metric: Returns one value for each of the given rows of ``weights``.
            num_threads: The maximum number of concurrent calls.

        Returns:
            The values, shape ``(samples,)``.
        """
        parts = np.array_split(self.weights, min(num_threads, _MAX_THREADS))
        with ThreadPoolExecutor(len(parts)) as executor:
            return np.concatenate(list(executor.map(compute_metric, parts)))

    def add_interval(self, value: float, samples: np.ndarray) -> DifferenceRecord:
        """Add the 95 % confidence interval to a difference between two metric values.

        Args:
            value: The difference on all images.
            samples: The difference on each sample of ``weights``, or NaN if it has no objects.

        Returns:
            The difference, with bounds of ``None`` unless ``has_intervals``.
        """
        if not self.has_intervals:
            return DifferenceRecord(value=value, low=None, high=None)
        ci_lower, ci_upper = np.nanpercentile(samples, [2.5, 97.5]).tolist()
        return DifferenceRecord(value=value, low=ci_lower, high=ci_upper)
