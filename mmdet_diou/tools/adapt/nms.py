"""The overrides that change a detector's NMS and, for FeatureNMS, its head."""

from __future__ import annotations

from mmdet.utils import ConfigType

from mmdet_diou.models import EmbeddingBranch
from mmdet_diou.models.head_capabilities import get_head_capabilities
from mmdet_diou.postprocess import get_nms_traits
from mmdet_diou.registry import MODELS, NMS
from mmdet_diou.tools.config.inspection import (
    ConfigNode,
    find_box_heads,
    find_nms_test_cfg,
    find_output_head,
)
from mmdet_diou.tools.config.overrides import Overrides
from mmdet_diou.tools.errors import Reason, UsageError

from .custom_code import list_names_by_custom_method

_VOTE_IOU_THRESHOLD = 0.6
# The `nms` dict for each value of `--nms`
NMS_CFGS: dict[str, ConfigType] = {
    'greedy': dict(type='greedy_nms'),
    'diou': dict(type='diou_nms'),
    'soft': dict(
        type='soft_feature_nms', embedding_weight=0, vote_iou_threshold=_VOTE_IOU_THRESHOLD
    ),
    'feature': dict(type='soft_feature_nms', vote_iou_threshold=_VOTE_IOU_THRESHOLD),
    'feature-paper': dict(type='feature_nms'),
}
EMBEDDING_NMS_NAMES = ('feature', 'feature-paper')
_COMMENTS = {
    'soft': 'Soft suppression and box voting. With embedding_weight=0 it needs no training.',
    'feature': 'The embedding only shifts a soft IoU rule, so a weak one does no harm. For the '
    "paper's rule, use `--nms feature-paper`, which writes type='feature_nms'.",
}
_EMBEDDING_HEAD_PREFIX = 'FeatureNMS'
# The methods that lead to a head's NMS, and the functions that run the type in an `nms` dict
_PREDICTION_METHODS = {
    'predict',
    'predict_bbox',
    'predict_by_feat',
    '_predict_by_feat_single',
    '_bbox_post_process',
    '_bbox_mask_post_process',
}
_NMS_FUNCTIONS = {'apply_nms', 'batched_nms', 'build_nms', 'multiclass_nms'}
_SOFT_NMS_DEFAULT_IOU_THRESHOLD = 0.3


def add_nms_overrides(overrides: Overrides, detector: ConfigNode, nms_name: str) -> None:
    """Replace the NMS that selects a detector's final boxes.

    FeatureNMS also replaces the head with one that predicts embeddings. Greedy NMS and DIoU-NMS
    also replace the NMS that merges the views of test-time augmentation.

    Args:
        overrides: The overrides to add to.
        detector: The node of the detector in ``overrides.base_cfg``.
        nms_name: A key of ``NMS_CFGS``.

    Raises:
        UsageError: If the detector's NMS is not configurable, or FeatureNMS does not support its
            head.
    """
    test_cfg = find_nms_test_cfg(detector)
    head = find_output_head(detector)
    for node in (head, *find_box_heads(detector)):
        _check_custom_head_reads_nms_type(node)
    if nms_name in EMBEDDING_NMS_NAMES and not issubclass(head.cls, EmbeddingBranch):
        head_type = f'mmdet_diou.{get_embedding_head_class(head).__name__}'
        overrides.set_value((*head.key_path, 'type'), head_type)
    nms_override = _build_nms_override(test_cfg.cfg['nms'], nms_name)
    overrides.set_value((*test_cfg.key_path, 'nms'), nms_override, _COMMENTS.get(nms_name, ''))
    tta_cfg = (overrides.base_cfg.get('tta_model') or {}).get('tta_cfg') or {}
    tta_nms_cfg = tta_cfg.get('nms')
    # After the other types, `postprocess.merging` needs a plain IoU threshold.
    replaces_tta_nms = nms_name in ('greedy', 'diou')
    if tta_nms_cfg and (replaces_tta_nms or not get_nms_traits(tta_nms_cfg).supports_view_merging):
        tta_nms_override = _build_nms_override(
            tta_nms_cfg, nms_name if replaces_tta_nms else 'greedy'
        )
        overrides.set_value(('tta_model', 'tta_cfg', 'nms'), tta_nms_override)


def get_embedding_head_class(head: ConfigNode) -> type:
    """Look up the FeatureNMS head that directly extends a head's class.

    A subclass of a supported head is unsupported, because the replacement would discard the
    methods that it overrides.

    Args:
        head: The node of a dense head or RoI head.

    Returns:
        The FeatureNMS head class, or the head's class if it already predicts embeddings.

    Raises:
        UsageError: If there is no such class, or it does not support the head's ``bbox_head``.
    """
    if issubclass(head.cls, EmbeddingBranch):
        return head.cls
    embedding_head_class = MODELS.module_dict.get(_EMBEDDING_HEAD_PREFIX + head.cls.__name__)
    if embedding_head_class is None or head.cls not in embedding_head_class.__bases__:
        supported_types = sorted(
            name.removeprefix(_EMBEDDING_HEAD_PREFIX)
            for name in MODELS.module_dict
            if name.startswith(_EMBEDDING_HEAD_PREFIX)
        )
        raise UsageError(
            Reason.NO_EMBEDDING_HEAD,
            f'--nms feature does not apply: {head.format_type()} has no FeatureNMS subclass; '
            f'choose from {", ".join(supported_types)}, or use --nms soft',
        )
    for box_head in head.get_children('bbox_head'):
        is_supported = get_head_capabilities(box_head.cls).supports_roi_embedding
        if not is_supported or box_head.get_option('with_reg') is False:
            condition = ' with with_reg=False' if is_supported else ''
            raise UsageError(
                Reason.NO_EMBEDDING_HEAD,
                '--nms feature does not apply: the FeatureNMS RoI head does not support '
                f'{box_head.format_type()}{condition}',
            )
    return embedding_head_class


def _check_custom_head_reads_nms_type(head: ConfigNode) -> None:
    for method, names in list_names_by_custom_method(head.cls).items():
        is_prediction_method = method.rpartition('.')[2] in _PREDICTION_METHODS
        if is_prediction_method and not names & (_PREDICTION_METHODS | _NMS_FUNCTIONS):
            raise UsageError(
                Reason.FIXED_NMS,
                f'--nms does not apply: {method} of {head.format_type()} calls neither batched_nms '
                'nor another prediction method, so it may ignore the nms type; if it does read '
                'the type, set it in the config by hand',
            )


def _build_nms_override(base_nms_cfg: ConfigType, nms_name: str) -> ConfigType:
    """Override only the keys of ``NMS_CFGS``, unless ``base_nms_cfg`` has keys that must go."""
    nms_cfg = NMS_CFGS[nms_name]
    option_names = {'iou_threshold', *NMS.module_dict[nms_cfg['type']].get_option_names()}
    if nms_name == 'feature-paper':
        option_names.remove('vote_iou_threshold')
    elif nms_name == 'feature' and base_nms_cfg.get('embedding_weight') == 0:
        option_names.remove('embedding_weight')
    options = {key: value for key, value in base_nms_cfg.items() if key in option_names}
    if 'iou_thr' in base_nms_cfg:  # mmcv's older name
        options['iou_threshold'] = base_nms_cfg['iou_thr']
    elif base_nms_cfg.get('type') in ('soft_nms', 'soft_iou_nms'):
        options.setdefault('iou_threshold', _SOFT_NMS_DEFAULT_IOU_THRESHOLD)
    if 'vote_iou_threshold' in options:  # the user's value, which may be tuned
        nms_cfg = {key: value for key, value in nms_cfg.items() if key != 'vote_iou_threshold'}
    if options.keys() == base_nms_cfg.keys() - {'type', '_scope_'}:
        return dict(nms_cfg)
    return {'_delete_': True, 'type': nms_cfg['type'], **options, **nms_cfg}
