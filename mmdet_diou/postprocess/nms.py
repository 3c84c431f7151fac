"""The entries of the NMS registry."""

from __future__ import annotations

from typing import Any

from mmengine.structures import InstanceData

from mmdet_diou import ops
from mmdet_diou.registry import NMS

from .entry import NMSEntry, NMSTraits

# The metainfo key of predictions whose overlapping boxes are known to be different objects
DISTINCT_OBJECTS_KEY = 'distinct_objects'


@NMS.register_module('greedy_nms')
class GreedyNMS(NMSEntry):
    """The type ``'greedy_nms'``: a kept box suppresses those with IoU > ``iou_threshold``.

    Args:
        **options: ``iou_threshold`` of ``ops.greedy_nms``, and the options of ``NMSEntry``.
    """

    function = staticmethod(ops.greedy_nms)
    traits = NMSTraits(
        supports_early_stop=True, supports_view_merging=True, may_read_embeddings=False
    )


@NMS.register_module('diou_nms')
class DIoUNMS(NMSEntry):
    """The type ``'diou_nms'``: greedy NMS on IoU minus the center distance penalty.

    Args:
        **options: ``iou_threshold`` and ``beta`` of ``ops.diou_nms``, and the options of
            ``NMSEntry``.
    """

    function = staticmethod(ops.diou_nms)
    traits = NMSTraits(supports_early_stop=True, may_read_embeddings=False)


@NMS.register_module('adaptive_nms')
class AdaptiveNMS(NMSEntry):
    """The type ``'adaptive_nms'``: the threshold rises to the kept box's ``density`` field.

    Args:
        **options: ``iou_threshold`` of ``ops.adaptive_nms``, and the options of ``NMSEntry``.
    """

    function = staticmethod(ops.adaptive_nms)
    traits = NMSTraits(supports_early_stop=True, may_read_embeddings=False)
    required_field = 'density'
    missing_field_hint = 'have the head add a `density` field before `_bbox_post_process`'


@NMS.register_module('soft_iou_nms')
class SoftIoUNMS(NMSEntry):
    """The type ``'soft_iou_nms'``: Soft-NMS, with a Gaussian or linear decay of the scores.

    Args:
        **options: ``iou_threshold``, ``method``, ``sigma`` and ``min_score`` of
            ``ops.soft_iou_nms``, and the options of ``NMSEntry``.
    """

    function = staticmethod(ops.soft_iou_nms)
    traits = NMSTraits(supports_early_stop=True, may_read_embeddings=False)


class DistinctObjectsMixin:
    """For the types that keep overlapping objects, which a merge of views must not suppress."""

    def __init__(self, *, iou_threshold: float | None = None, **options: Any) -> None:
        super().__init__(**options)

    def __call__(self, candidates: InstanceData) -> InstanceData:
        kept = super().__call__(candidates)  # type: ignore[misc]
        kept.set_metainfo({DISTINCT_OBJECTS_KEY: True})
        return kept


@NMS.register_module('feature_nms')
class FeatureNMS(DistinctObjectsMixin, NMSEntry):
    """The type ``'feature_nms'``: the ``embeddings`` field decides partly overlapping pairs.

    Args:
        iou_threshold: Ignored. It is accepted because an override inherits it from the base config.
        **options: ``iou_low``, ``iou_high`` and ``distance_threshold`` of ``ops.feature_nms``, and
            the options of ``NMSEntry``.
    """

    function = staticmethod(ops.feature_nms)
    traits = NMSTraits(supports_early_stop=True, supports_view_merging=True)
    required_field = 'embeddings'
    missing_field_hint = (
        'train a head that has them (`mmdet-diou adapt CONFIG --nms feature-paper` writes the '
        'config)'
    )


@NMS.register_module('soft_feature_nms')
class SoftFeatureNMS(DistinctObjectsMixin, NMSEntry):
    """The type ``'soft_feature_nms'``: a logistic decay, shifted by ``embeddings`` if present.

    Args:
        iou_threshold: Ignored. It is accepted because an override inherits it from the base config.
        **options: ``midpoint``, ``slope``, ``embedding_weight`` and ``min_score`` of
            ``ops.soft_feature_nms``, and the options of ``NMSEntry``.
    """

    function = staticmethod(ops.soft_feature_nms)
    traits = NMSTraits(supports_early_stop=True, supports_view_merging=True)
    optional_field = 'embeddings'


@NMS.register_module('keep_all')
class KeepAll(NMSEntry):
    """The type ``'keep_all'``: sorts the candidates by descending score and suppresses none.

    Args:
        **options: The options of ``NMSEntry``. An inherited ``iou_threshold`` is ignored.
    """

    def __call__(self, candidates: InstanceData) -> InstanceData:
        return super().__call__(candidates)
