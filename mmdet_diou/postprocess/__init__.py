"""From a head's outputs to detections: candidate selection, NMS and the merging of views."""

from .batch import post_process_batch
from .candidates import CandidateBatch, HeadOutputs, decode_candidates
from .entry import NMSEntry, NMSTraits
from .merging import merge_views
from .nms import (
    DISTINCT_OBJECTS_KEY,
    AdaptiveNMS,
    DIoUNMS,
    FeatureNMS,
    GreedyNMS,
    SoftFeatureNMS,
    SoftIoUNMS,
)
from .nms_config import (
    apply_nms,
    build_nms,
    check_mmcv_nms_type,
    get_nms_class,
    get_nms_traits,
    limit_max_num,
    uses_embeddings,
    uses_plugin_nms,
)
from .priors import flatten_batch, gather_priors
from .selection import can_rank_by_logit

__all__ = [
    'DISTINCT_OBJECTS_KEY',
    'AdaptiveNMS',
    'CandidateBatch',
    'DIoUNMS',
    'FeatureNMS',
    'GreedyNMS',
    'HeadOutputs',
    'NMSEntry',
    'NMSTraits',
    'SoftFeatureNMS',
    'SoftIoUNMS',
    'apply_nms',
    'build_nms',
    'can_rank_by_logit',
    'check_mmcv_nms_type',
    'decode_candidates',
    'flatten_batch',
    'gather_priors',
    'get_nms_class',
    'get_nms_traits',
    'limit_max_num',
    'merge_views',
    'post_process_batch',
    'uses_embeddings',
    'uses_plugin_nms',
]
