"""The NMS methods that are compared, and the settings that tuning searches for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.utils import ConfigType
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou.evaluation.functional.matching import GroundTruth
from mmdet_diou.ops.backends.interface import OverlapSpec
from mmdet_diou.ops.box_losses import compute_pairwise_overlaps
from mmdet_diou.ops.formulas import geometry
from mmdet_diou.postprocess import get_nms_class
from mmdet_diou.tools.errors import Reason, UsageError

from .schema import Setting

GREEDY_NMS_NAME = 'Greedy NMS'
SOFT_NMS_NAME = 'Soft-NMS'
LOGISTIC_NMS_NAME = 'Logistic Soft-NMS'
SOFT_FEATURE_NMS_NAME = 'Soft FeatureNMS'
FEATURE_NMS_NAME = 'FeatureNMS'
_CONFIGURED_NMS_NAME = "The config's NMS"
NMS_IOU_THRESHOLDS = tuple(percent / 100 for percent in range(30, 90, 5))
# The types for which a default setting below equals a config without other options
_COVERED_TYPES = ('greedy_nms', 'diou_nms', 'feature_nms')
VOTING_KEY = 'vote_iou_threshold'
_VOTE_IOU_THRESHOLDS = (0.6, 0.7, 0.8)
# The options of `soft_feature_nms` that tuning tries. The first of each is the default.
_LOGISTIC_OPTIONS = dict(midpoint=(0.67, 0.45, 0.55, 0.8, 0.9), slope=(10.0, 5.0, 20.0))
_EMBEDDING_WEIGHTS = (0.1, 0.3)
# A distance that only follows the IoU would act as a decay between those above. So the rule without
# the embedding, against which the embedding's gain is measured, also tries these.
_INTERMEDIATE_OPTIONS = dict(midpoint=(0.5, 0.61, 0.73, 0.85), slope=(7.0, 10.0, 14.0))

OracleFunction = Callable[[InstanceData, GroundTruth], None]


class Method(NamedTuple):
    """An NMS method and its search space.

    Attributes:
        name: The name in the report and in ``results.json``.
        default_setting: The ``nms`` dict before tuning.
        alternative_settings: The other ``nms`` dicts that tuning tries. A method with none is
            evaluated only at its default setting.
        add_oracle_fields: A function that adds fields derived from the ground truth to one image's
            candidates, in place.
    """

    name: str
    default_setting: Setting
    alternative_settings: Sequence[Setting] = ()
    add_oracle_fields: OracleFunction | None = None

    def list_settings(self) -> list[Setting]:
        """List the default setting, and then the alternative ones."""
        return [self.default_setting, *self.alternative_settings]

    @property
    def uses_ground_truth(self) -> bool:
        """Whether the method reads the annotations, so that its metrics are only an upper bound."""
        return self.add_oracle_fields is not None


def build_standard_methods(
    configured_nms: ConfigType, has_embeddings: bool, mean_distance: float = 1.0
) -> list[Method]:
    """Build the methods that apply to a detector.

    Args:
        configured_nms: The ``nms`` dict of the detector's config. The methods inherit its
            ``iou_threshold`` and ``class_agnostic``.
        has_embeddings: Whether the detector predicts embeddings.
        mean_distance: The mean embedding distance of overlapping boxes.

    Returns:
        Greedy NMS, DIoU-NMS, Soft-NMS, the logistic decay and AdaptiveNMS; with embeddings, Soft
        FeatureNMS, FeatureNMS and its two ablations; variants with box voting; and last,
        ``configured_nms`` itself if it is none of those.

    Raises:
        UsageError: If the config has FeatureNMS, but the detector predicts no embeddings.
    """
    required_field = getattr(get_nms_class(configured_nms), 'required_field', None)
    if required_field == 'embeddings' and not has_embeddings:
        raise UsageError(
            Reason.NO_EMBEDDING_HEAD,
            f'nms.type={configured_nms["type"]!r} needs embeddings, but the detector predicts '
            'none; choose another type, or add them with '
            '`mmdet-diou adapt --nms feature --retrofit`',
        )
    common_options = {
        key: configured_nms[key] for key in ('class_agnostic',) if configured_nms.get(key)
    }
    # A config that overrides only `type` inherits this threshold. `iou_thr` is mmcv's older key.
    default_threshold = configured_nms.get('iou_threshold', configured_nms.get('iou_thr', 0.5))

    def build_grid(nms_type: str, **option_values: Sequence) -> list[Setting]:
        return [
            dict(type=nms_type, **dict(zip(option_values, combination)), **common_options)
            for combination in product(*option_values.values())
        ]

    def build_threshold_grid(nms_type: str) -> list[Setting]:
        return build_grid(nms_type, iou_threshold=[default_threshold, *NMS_IOU_THRESHOLDS])

    def build_method(name: str, grid: list[Setting], **fields: Any) -> Method:
        return Method(name, grid[0], grid[1:], **fields)

    diou_grid = build_threshold_grid('diou_nms')
    diou_grid += build_grid('diou_nms', iou_threshold=NMS_IOU_THRESHOLDS, beta=[0.6])
    soft_grid = build_grid('soft_iou_nms', method=['gaussian'], sigma=[0.5, 0.1, 0.3, 0.8, 1.2])
    soft_grid += build_grid('soft_iou_nms', method=['linear'], iou_threshold=[0.3, 0.5])
    logistic_grid = build_grid('soft_feature_nms', **_LOGISTIC_OPTIONS, embedding_weight=[0.0])
    embedding_grid: list[Setting] = []
    intermediate_grid = build_grid(
        'soft_feature_nms', **_INTERMEDIATE_OPTIONS, embedding_weight=[0.0]
    )
    if has_embeddings:
        logistic_grid, embedding_grid = _build_equivalent_grids(logistic_grid, mean_distance)
        logistic_grid += intermediate_grid
    methods = [
        build_method(GREEDY_NMS_NAME, build_threshold_grid('greedy_nms')),
        build_method('DIoU-NMS', diou_grid),
        build_method(SOFT_NMS_NAME, soft_grid),
        build_method(LOGISTIC_NMS_NAME, logistic_grid),
    ]
    if has_embeddings:
        methods.append(build_method(SOFT_FEATURE_NMS_NAME, embedding_grid))
    voting_methods = [
        build_method(
            f'{method.name} + voting',
            [
                {**setting, VOTING_KEY: threshold}
                for setting, threshold in product(method.list_settings(), _VOTE_IOU_THRESHOLDS)
                if setting not in intermediate_grid
            ],
        )
        for method in methods
        if method.name != 'DIoU-NMS'  # nearly greedy NMS, and it would double the cost of that
        and get_nms_class(method.default_setting)  # an override in `mmcv.ops.nms` cannot vote
    ]
    if has_embeddings:
        feature_grid = build_grid(
            'feature_nms',
            iou_low=[0.1, 0.3, 0.4, 0.5],
            iou_high=[0.9, 0.8, 0.7, 0.6],
            distance_threshold=[1.0, 0.6, 0.8, 1.2, 1.4],
        )
        methods += [
            build_method(FEATURE_NMS_NAME, feature_grid),
            # The paper's ablations
            Method('FeatureNMS, any overlap', dict(feature_grid[0], iou_low=0.0, iou_high=1.0)),
            Method('FeatureNMS, any pair', dict(feature_grid[0], iou_low=-1.0, iou_high=1.0)),
        ]
    adaptive_grid = build_threshold_grid('adaptive_nms')
    methods += voting_methods
    methods.append(
        build_method('AdaptiveNMS', adaptive_grid, add_oracle_fields=_add_oracle_density)
    )

    configured_setting = {key: value for key, value in configured_nms.items() if key != '_scope_'}
    has_other_options = configured_setting.keys() - {'type', 'iou_threshold', 'class_agnostic'}
    nms_type = configured_setting.get('type')
    # `get_nms_class` finds no entry for a name that the user has overridden in `mmcv.ops.nms`.
    is_covered = nms_type == 'nms' or (nms_type in _COVERED_TYPES and get_nms_class(configured_nms))
    if has_other_options or not is_covered:
        methods.append(Method(_CONFIGURED_NMS_NAME, configured_setting))
    return methods


def _build_equivalent_grids(
    logistic_grid: list[Setting], mean_distance: float
) -> tuple[list[Setting], list[Setting]]:
    """Build grids without and with the embedding, which have the same decays at ``mean_distance``.

    A constant distance only shifts the midpoint. Without this compensation, even a useless
    embedding would let tuning reach better midpoints, and would be credited with their gain.
    """

    def shift_midpoint(setting: Setting, weight: float) -> Setting:
        offset = weight * (round(mean_distance, 1) - 1)
        return dict(setting, midpoint=round(setting['midpoint'] + offset, 2))

    default_setting, default_weight = logistic_grid[0], _EMBEDDING_WEIGHTS[0]
    embedding_grid = [
        dict(shift_midpoint(setting, -weight), embedding_weight=weight)
        for setting, weight in product(logistic_grid, _EMBEDDING_WEIGHTS)
    ]
    return (
        [*logistic_grid, shift_midpoint(default_setting, default_weight)],
        [dict(default_setting, embedding_weight=default_weight), *embedding_grid],
    )


def find_configured_method(methods: Sequence[Method], configured_nms: ConfigType) -> Method:
    """Find the method whose default setting is equivalent to the config's NMS.

    Args:
        methods: The output of ``build_standard_methods``.
        configured_nms: The ``nms`` dict that it was built from.

    Returns:
        One of ``methods``.
    """
    if methods[-1].name == _CONFIGURED_NMS_NAME:
        return methods[-1]
    nms_type = 'greedy_nms' if configured_nms['type'] == 'nms' else configured_nms['type']
    return next(method for method in methods if method.default_setting['type'] == nms_type)


def compute_iou_matrix(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    """Compute the IoU of ``(N, 4)`` boxes with ``(M, 4)`` boxes, shape ``(N, M)``."""
    return compute_pairwise_overlaps(OverlapSpec(geometry.IOU), boxes, other_boxes)


def compute_gt_overlaps(boxes: Tensor, labels: Tensor, ground_truth: GroundTruth) -> Tensor:
    """Compute the IoU of each box with each annotated object of its class.

    Args:
        boxes: CPU boxes in ``(x1, y1, x2, y2)`` format, shape ``(N, 4)``.
        labels: The class of each box, shape ``(N,)``.
        ground_truth: The ``M`` annotations of the image.

    Returns:
        The float64 IoU, shape ``(N, M)``. It is 0 for different classes and for ignore regions.
    """
    iou = compute_iou_matrix(boxes.double(), torch.from_numpy(ground_truth.boxes))
    return iou * torch.from_numpy(
        (labels.numpy()[:, None] == ground_truth.labels) & ~ground_truth.ignored
    )


def compute_gt_density(ground_truth: GroundTruth) -> np.ndarray:
    """Compute each annotation's density, as AdaptiveNMS defines it.

    Args:
        ground_truth: The ``M`` annotations of one image.

    Returns:
        The largest IoU of each annotation with another object of its class, or 0, shape ``(M,)``.
    """
    iou = compute_gt_overlaps(
        torch.from_numpy(ground_truth.boxes), torch.from_numpy(ground_truth.labels), ground_truth
    )
    return iou.fill_diagonal_(0).numpy().max(axis=1, initial=0)


def _add_oracle_density(candidates: InstanceData, ground_truth: GroundTruth) -> None:
    """Set each candidate's ``density`` to that of the object that it overlaps most, or to 0."""
    iou = compute_gt_overlaps(candidates.bboxes, candidates.labels, ground_truth).numpy()
    # Index 0 is the background, and index i + 1 is object i.
    assigned_gt_inds = np.pad(iou, ((0, 0), (1, 0))).argmax(axis=1)
    density = np.append(0, compute_gt_density(ground_truth))
    candidates.density = torch.from_numpy(density[assigned_gt_inds]).float()
