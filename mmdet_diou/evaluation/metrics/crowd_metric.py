"""``evaluate`` as a metric for MMDetection's validation and test loops."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from mmdet.structures.bbox import get_box_tensor
from mmengine.evaluator import BaseMetric

from mmdet_diou.evaluation.functional.crowd import (
    THRESHOLDS,
    check_metric_options,
    summarize_matches,
)
from mmdet_diou.evaluation.functional.matching import GroundTruth, Matches, match_detections
from mmdet_diou.registry import METRICS, register_class
from mmdet_diou.utils.ids import get_id_sort_key
from mmdet_diou.utils.options import check_unknown_options, get_option_names


@register_class(METRICS)
class CrowdMetric(BaseMetric):
    """``AP50``, ``AP75`` and the log-average miss rate ``MR``, against the dataset's annotations.

    The metrics are fractions, and means over the classes with objects. The ``meta_keys`` of the
    test pipeline's ``PackDetInputs`` must include ``'instances'`` and ``'ori_shape'``.

    Args:
        interpolation: ``'area'`` for the area under the precision envelope, or ``'coco'`` for its
            mean at pycocotools' 101 recalls.
        max_detections: Only this many detections count in each image and class, or all for
            ``None``. pycocotools uses 100.
        clip_to_image: Clip the ground truth and the detections to the image, as CrowdHuman's
            benchmark does. pycocotools does not.
        **options: The options of mmengine's ``BaseMetric``, such as ``prefix``.

    Raises:
        TypeError: If an option is unknown or has the wrong type.
        ValueError: If an option is out of range.
    """

    default_prefix = 'crowd'

    def __init__(
        self,
        interpolation: str = 'area',
        max_detections: int | None = None,
        clip_to_image: bool = True,
        **options: Any,
    ) -> None:
        check_unknown_options('CrowdMetric', options, get_option_names(CrowdMetric))
        super().__init__(**options)
        check_metric_options(interpolation, max_detections, clip_to_image)
        self.interpolation = interpolation
        self.max_detections = max_detections
        self.clip_to_image = clip_to_image

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        """Match the detections of a batch, and append the matches to ``self.results``.

        Args:
            data_batch: Unused.
            data_samples: For each image, its ``pred_instances`` and its annotated ``instances``.

        Raises:
            ValueError: If a sample has no ``instances``.
        """
        for sample in data_samples:
            pred_instances = sample['pred_instances']
            boxes = get_box_tensor(pred_instances['bboxes']).cpu().double()
            scores = pred_instances['scores'].cpu().float()
            labels = pred_instances['labels'].cpu()
            matches = match_detections(
                _get_ground_truth(sample, self.clip_to_image), boxes, scores, labels, THRESHOLDS
            )
            # A plain tuple: mmengine would strip the names when it collects the ranks' results.
            self.results.append((sample.get('img_id', 0), *matches))

    def compute_metrics(self, results: list[tuple]) -> dict[str, float]:
        """Compute the metrics of all images.

        Args:
            results: What ``process`` has appended, from all ranks.

        Returns:
            ``AP50``, ``AP75`` and ``MR``.

        Raises:
            ValueError: If no image has an object.
        """
        # By id, so that equal scores rank as in `evaluate`.
        images = [
            Matches(*fields)
            for _, *fields in sorted(results, key=lambda result: get_id_sort_key(result[0]))
        ]
        return summarize_matches(images, self.interpolation, self.max_detections)


def _get_ground_truth(sample: dict[str, Any], clip_to_image: bool) -> GroundTruth:
    # Not `gt_instances`: the sample does not record whether the pipeline has resized them.
    if 'instances' not in sample:
        raise ValueError(
            "CrowdMetric has no ground truth: add 'instances' to the meta_keys of PackDetInputs "
            'in the test pipeline'
        )
    ground_truth = GroundTruth.from_instances(sample['instances'])
    if not clip_to_image:
        return ground_truth
    if 'ori_shape' not in sample:
        warnings.warn(
            "CrowdMetric cannot clip boxes to the image: add 'ori_shape' to the meta_keys of "
            'PackDetInputs, or set clip_to_image=False',
            stacklevel=1,
        )
        return ground_truth
    height, width = sample['ori_shape'][:2]
    return ground_truth._replace(clip_size=(width, height))
