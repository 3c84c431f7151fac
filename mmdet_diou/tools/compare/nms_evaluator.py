"""Applies NMS settings to the cached candidates, and evaluates the detections."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from mmengine.structures import InstanceData

from mmdet_diou.evaluation.functional.curves import Ranking
from mmdet_diou.evaluation.functional.matching import GroundTruth, Matcher, PackedMatches
from mmdet_diou.postprocess import apply_nms, get_nms_traits
from mmdet_diou.utils.ids import get_id_sort_key

from .candidate_cache import CandidateCache
from .evaluation_set import MATCH_IOU_THRESHOLDS, EvaluationSet
from .inference import clip_boxes
from .methods import Method
from .schema import Setting
from .shared_nms import Detections, SharedNMS, can_share_nms

_MAX_TIMED_IMAGES = 100


class NMSEvaluator(NamedTuple):
    """Evaluates NMS settings on one detector's cached candidates.

    Attributes:
        evaluation_set: The test images and their ground truth.
        cache: The candidates of each of those images.
        max_per_img: The maximum number of detections per image, if there is one.
    """

    evaluation_set: EvaluationSet
    cache: CandidateCache
    max_per_img: int | None

    def run_nms(
        self, method: Method, setting: Setting, image_inds: Sequence[int]
    ) -> Iterator[tuple[InstanceData, float]]:
        """Run NMS on the cached candidates of the given images.

        Args:
            method: The method, which may add oracle fields to the candidates.
            setting: The ``nms`` dict to run.
            image_inds: Indices into the dataset.

        Yields:
            Per image, the detections and the duration of the NMS in seconds.
        """
        for image_index, candidates in self._read_candidates(method, [setting], image_inds):
            start_time = time.perf_counter()
            detections = apply_nms(candidates, setting, self.max_per_img)
            duration = time.perf_counter() - start_time
            detections.bboxes = clip_boxes(detections.bboxes, self.cache.clip_shapes[image_index])
            yield detections, duration

    def measure_nms_ms(self, method: Method, setting: Setting) -> float:
        """Measure the median duration of an NMS in ms, on at most 100 evenly spaced images."""
        image_inds = self.cache.sample_image_inds(_MAX_TIMED_IMAGES)
        # The median excludes the JIT compilation that the first call may trigger.
        durations = [duration for _, duration in self.run_nms(method, setting, image_inds)]
        return 1000 * float(np.median(durations))

    def match_images(
        self,
        trials: Sequence[tuple[Method, Setting]],
        image_inds: Sequence[int],
        count_image: Callable[[], None] = lambda: None,
    ) -> list[PackedMatches]:
        """Run NMS on the given images, and match the detections at ``MATCH_IOU_THRESHOLDS``.

        Args:
            trials: The settings, each with its method. All methods must have the same
                ``add_oracle_fields``.
            image_inds: Indices into the dataset. Their detections are in memory together.
            count_image: Called after each image.

        Returns:
            The matches of each setting.
        """
        method = trials[0][0]
        settings = [setting for _, setting in trials]
        is_shared = list(map(can_share_nms, settings))
        shared_settings = [setting for setting, flag in zip(settings, is_shared) if flag]
        shared_nms = SharedNMS(shared_settings, self.max_per_img)
        # Any other NMS gets its own copy of the candidates, which it may modify.
        other_outputs = [
            None if flag else self.run_nms(method, setting, image_inds)
            for setting, flag in zip(settings, is_shared)
        ]
        image_detections = []
        for image_index, candidates in self._read_candidates(method, shared_settings, image_inds):
            clip_shape = self.cache.clip_shapes[image_index]
            shared_outputs = iter(shared_nms.detect_objects(candidates, clip_shape))
            image_detections.append(
                [
                    next(shared_outputs) if outputs is None else _to_detections(next(outputs)[0])
                    for outputs in other_outputs
                ]
            )
            count_image()
        ground_truth = [self.evaluation_set.ground_truth[index] for index in image_inds]
        matcher = Matcher(ground_truth, MATCH_IOU_THRESHOLDS)
        matches = []
        for detections in zip(*image_detections):
            boxes, scores, labels = map(np.concatenate, zip(*detections))
            counts = [len(image.scores) for image in detections]
            matches.append(
                matcher.match_detections(boxes, scores, labels, counts).narrow_integers()
            )
        return matches

    def read_images(self, image_inds: Sequence[int]) -> Iterator[tuple[InstanceData, GroundTruth]]:
        """Read the candidates and the ground truth of the images with the given indices."""
        ground_truth = (self.evaluation_set.ground_truth[index] for index in image_inds)
        return zip(self.cache.read_candidates(image_inds), ground_truth)

    def build_ranking(
        self,
        matches: PackedMatches,
        image_inds: Sequence[int],
        group_inds: np.ndarray | None = None,
    ) -> Ranking:
        """Rank the detections of the given images by score.

        Args:
            matches: The matches of each of the ``N`` images.
            image_inds: Their indices into the dataset.
            group_inds: The fold or the bootstrap block of each of those images, shape ``(N,)``.

        Returns:
            The ranking. As in the evaluators, equal scores are ordered by image id.
        """
        sort_keys = [get_id_sort_key(self.evaluation_set.image_ids[index]) for index in image_inds]
        order = sorted(range(len(image_inds)), key=sort_keys.__getitem__)
        sorted_matches = matches.select_images(order)
        return Ranking(sorted_matches, None if group_inds is None else group_inds[order])

    def _read_candidates(
        self, method: Method, settings: Sequence[Setting], image_inds: Sequence[int]
    ) -> Iterator[tuple[int, InstanceData]]:
        with_embeddings = any(get_nms_traits(setting).may_read_embeddings for setting in settings)
        image_candidates = self.cache.read_candidates(image_inds, with_embeddings)
        for image_index, candidates in zip(image_inds, image_candidates):
            if method.add_oracle_fields is not None:
                method.add_oracle_fields(candidates, self.evaluation_set.ground_truth[image_index])
            yield image_index, candidates


def _to_detections(instances: InstanceData) -> Detections:
    return Detections(instances.bboxes.numpy(), instances.scores.numpy(), instances.labels.numpy())
