"""The test images, their ground truth, and the evaluation protocol of the config's evaluator."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from itertools import compress
from typing import NamedTuple

import numpy as np
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmdet.utils import ConfigType
from mmengine.config import Config
from mmengine.dataset import BaseDataset, ConcatDataset

from mmdet_diou.evaluation import CrowdMetric
from mmdet_diou.evaluation.functional.coco_files import Annotations, read_annotations
from mmdet_diou.evaluation.functional.curves import Ranking
from mmdet_diou.evaluation.functional.matching import GroundTruth
from mmdet_diou.tools.config.inspection import list_metric_cfgs
from mmdet_diou.tools.errors import Reason, UsageError
from mmdet_diou.utils.coco import check_exact_ids
from mmdet_diou.utils.ids import Id

from .class_names import (
    ClassNames,
    find_dataset_names,
    find_detector_names,
    get_declared_names,
    has_file_order,
    list_source_datasets,
    map_labels,
    order_like_coco,
)
from .fingerprint import compute_digest, get_file_signature
from .schema import METRIC_NAMES, MetricName

_PROPOSAL_NUMS = (100, 300, 1000)  # the default of `CocoMetric`
_COCO_MAX_DETECTIONS = 100
MATCH_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# By metric, the indices of the thresholds that it is averaged over
_THRESHOLD_INDS = dict(AP=range(len(MATCH_IOU_THRESHOLDS)), AP50=[0], AP75=[5], MR=[0])


def apply_metric_sign(metric_name: MetricName, value: float) -> float:
    """Negate the value of a lower-is-better metric, so that higher is always better.

    Args:
        metric_name: The metric.
        value: A value of that metric, or a difference between two values.

    Returns:
        ``-value`` for the miss rate, and ``value`` otherwise.
    """
    return -value if metric_name == 'MR' else value


class EvaluationProtocol(NamedTuple):
    """The options with which an evaluator computes its metrics.

    Attributes:
        description: A phrase for the report, such as "by COCO's rules".
        interpolation: How AP integrates the precision-recall curve: ``'coco'`` or ``'area'``.
        max_detections: By metric, how many detections count per image and class. All of them
            count for a metric that is not listed.
    """

    description: str
    interpolation: str
    max_detections: Mapping[MetricName, float]

    def compute_metric(
        self, metric_name: MetricName, ranking: Ranking, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Compute one metric, averaged over the classes and over the metric's IoU thresholds.

        Args:
            metric_name: The metric.
            ranking: The detections, matched at ``MATCH_IOU_THRESHOLDS``.
            weights: How often each bootstrap sample contains each group of images of ``ranking``,
                shape ``(S, G)``. Defaults to one sample that contains every image once.

        Returns:
            The metric of each sample, shape ``(S,)``.
        """
        curve_summary = 'MR' if metric_name == 'MR' else self.interpolation
        max_detections = self.max_detections.get(metric_name, math.inf)
        values = [
            ranking.compute_metric(curve_summary, threshold_index, weights, max_detections)
            for threshold_index in _THRESHOLD_INDS[metric_name]
        ]
        return np.mean(values, axis=0)


class EvaluationSet:
    """A test dataset's images and annotations, with the labels that the detector predicts.

    Args:
        cfg: A config. If its ``test_evaluator`` has no ``CocoMetric`` or ``CrowdMetric`` with the
            default IoU thresholds, the COCO protocol applies.
        dataset: The built test dataset, with at least one image.
        num_classes: The number of classes of the detector's head, if it is known.

    Attributes:
        protocol: How the metrics are computed.
        image_paths: The file of each image, in the order of ``dataset``.
        image_ids: The id of each image. In a ``ConcatDataset``, ids may repeat and differ in type.
        ground_truth: The annotations of each image.
        class_names: The class name of each of the detector's labels.
        image_digest: A hash of the image files and their data info, without the annotations.
        annotation_digest: A hash of the dataset's annotations.
        known_differences: The reasons why the config's evaluator may compute other metrics.

    Raises:
        UsageError: If an image of ``dataset`` is not in the evaluator's ``ann_file``.
        OSError: If an image file or that ``ann_file`` does not exist.
        ValueError: If that ``ann_file`` is invalid.
    """

    def __init__(self, cfg: Config, dataset: BaseDataset, num_classes: int | None = None) -> None:
        metric_class, metric_cfg = find_supported_metric(cfg)
        self.protocol = _build_protocol(metric_class, metric_cfg)
        self.image_paths: list[str] = []
        self.image_ids: list[Id] = []
        self.ground_truth: list[GroundTruth] = []
        self.known_differences: list[str] = []
        clip_to_image = metric_class is CrowdMetric and metric_cfg.get('clip_to_image', True)
        data_infos = []
        for index in range(len(dataset)):
            data_info = dict(dataset.get_data_info(index))
            self.image_paths.append(data_info['img_path'])
            self.image_ids.append(data_info.get('img_id', index))
            ground_truth = GroundTruth.from_instances(data_info.pop('instances', []))
            if clip_to_image and 'width' in data_info:
                clip_size = data_info['width'], data_info['height']
                ground_truth = ground_truth._replace(clip_size=clip_size)
            self.ground_truth.append(ground_truth)
            data_infos.append(data_info)
        self.image_digest = compute_digest(data_infos, [*map(get_file_signature, self.image_paths)])
        boxes, labels, ignored, _ = zip(*self.ground_truth)
        self.annotation_digest = compute_digest(
            list(map(len, labels)), [np.concatenate(field) for field in (boxes, labels, ignored)]
        )

        sources = list_source_datasets(dataset)
        declared_names = get_declared_names(sources[0])
        ann_file = metric_cfg.get('ann_file') if metric_class is CocoMetric else None
        if ann_file and not isinstance(dataset, ConcatDataset):
            annotations = read_annotations(ann_file, use_ignore_key=False)
            names_by_id = [(key, annotations.names[i]) for key, i in annotations.labels.items()]
            sort_by_id = metric_cfg.get('sort_categories', False)
            evaluator_orders = [order_like_coco(names_by_id, declared_names, sort_by_id)]
            test_names = evaluator_orders[0] if has_file_order(sources[0]) else declared_names
            self.class_names = find_detector_names(cfg, declared_names, test_names, num_classes)
            self._use_annotation_file(ann_file, annotations, declared_names)
        else:
            source_names = {source: find_dataset_names(source) for source in dict.fromkeys(sources)}
            # The ground truth is then what pycocotools has loaded.
            for source in filter(has_file_order, source_names):
                if os.path.isfile(source.ann_file):
                    check_exact_ids(source.ann_file)
            evaluator_orders = list(source_names.values())
            test_names = evaluator_orders[0]
            self.class_names = find_detector_names(cfg, declared_names, test_names, num_classes)
            self._convert_labels([source_names[source] for source in sources])
        self._add_known_differences(metric_class, metric_cfg, evaluator_orders)

    def _use_annotation_file(
        self, ann_file: str, annotations: Annotations, declared_names: ClassNames
    ) -> None:
        """Take the ground truth of ``CocoMetric``, which has the boxes that datasets filter out."""
        # Both are indexed by a category's label in the file.
        is_declared = np.array([name in declared_names for name in annotations.names], bool)
        detector_labels = np.full(len(is_declared), -1)
        file_names = tuple(compress(annotations.names, is_declared))
        detector_labels[is_declared] = map_labels(file_names, self.class_names)
        for index, image_id in enumerate(self.image_ids):
            if image_id not in annotations.ground_truth:
                raise UsageError(
                    Reason.INVALID_DATASET,
                    f'image id {image_id!r} of the test dataset is not in '
                    f'test_evaluator.ann_file={ann_file!r}',
                )
            boxes, file_labels, ignored, _ = annotations.ground_truth[image_id]
            keep = is_declared[file_labels]
            self.ground_truth[index] = GroundTruth(
                boxes[keep], detector_labels[file_labels[keep]], ignored[keep]
            )
        if missing_count := len(annotations.ground_truth) - len(set(self.image_ids)):
            self.known_differences.append(
                f'test_evaluator.ann_file has {missing_count} images that are not in the test set, '
                'and CocoMetric counts their objects as missed'
            )

    def _convert_labels(self, image_class_names: list[ClassNames]) -> None:
        label_maps = {
            names: map_labels(names, self.class_names) for names in set(image_class_names)
        }
        for (_, labels, _, _), names in zip(self.ground_truth, image_class_names):
            has_name = (labels >= 0) & (labels < len(names))
            labels[has_name] = label_maps[names][labels[has_name]]

    def _add_known_differences(
        self, metric_class: type | None, metric_cfg: ConfigType, evaluator_orders: list[ClassNames]
    ) -> None:
        if metric_class is None:
            self.known_differences.append("compare follows COCO's rules, not the evaluator's")
        for names in evaluator_orders:
            for label, (name, detector_name) in enumerate(zip(names, self.class_names)):
                if name != detector_name:
                    self.known_differences.append(
                        f'the category order differs: label {label} is {detector_name!r} for the '
                        f'detector, but {name!r} for the evaluator'
                    )
                    break
        if metric_class is CocoMetric:
            if len(set(self.image_ids)) < len(self.image_ids):
                self.known_differences.append('CocoMetric merges the images that share an id')
            if _COCO_MAX_DETECTIONS not in metric_cfg.get('proposal_nums', _PROPOSAL_NUMS):
                self.known_differences.append(
                    f'pycocotools computes AP only if proposal_nums contains {_COCO_MAX_DETECTIONS}'
                )


def list_metrics(cfg: Config) -> list[tuple[type | None, ConfigType]]:
    """List the class and the config of each metric that evaluates a config's whole test set."""
    evaluator = cfg.get('test_evaluator') or []
    # `MultiDatasetsEvaluator` evaluates each dataset separately, whereas `compare` pools them.
    if isinstance(evaluator, Mapping) and 'dataset_prefixes' in evaluator:
        return []
    return [
        (METRICS.get(item['type']) if isinstance(item['type'], str) else item['type'], item)
        for item in list_metric_cfgs(evaluator)
    ]


def find_supported_metric(cfg: Config) -> tuple[type | None, ConfigType]:
    """Find the first of ``list_metrics(cfg)`` whose protocol can be reproduced, or ``None, {}``."""
    for metric_class, metric_cfg in list_metrics(cfg):
        if metric_class in (CocoMetric, CrowdMetric) and metric_cfg.get('iou_thrs') is None:
            return metric_class, metric_cfg
    return None, {}


def _build_protocol(metric_class: type | None, metric_cfg: ConfigType) -> EvaluationProtocol:
    if metric_class is CrowdMetric:
        return EvaluationProtocol(
            "by the rules of the config's CrowdMetric",
            metric_cfg.get('interpolation', 'area'),
            dict.fromkeys(METRIC_NAMES, metric_cfg.get('max_detections') or math.inf),
        )
    if metric_class is CocoMetric:
        description = "by the rules of the config's CocoMetric"
    else:
        description = "by COCO's rules, not the config's evaluator"
    # pycocotools computes AP50 and AP75 at the third of the sorted limits. It computes AP at 100,
    # and not at all if that is not one of them.
    limits = sorted(metric_cfg.get('proposal_nums', _PROPOSAL_NUMS))
    limit = limits[:3][-1]
    ap_limit = _COCO_MAX_DETECTIONS if _COCO_MAX_DETECTIONS in limits else limit
    return EvaluationProtocol(description, 'coco', {'AP': ap_limit, 'AP50': limit, 'AP75': limit})
