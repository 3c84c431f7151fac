"""The overrides that let a detector return enough boxes for crowded images."""

from __future__ import annotations

import math

from mmdet_diou.tools.config.inspection import ConfigNode
from mmdet_diou.tools.config.overrides import Overrides

from .user_data import UserData

# False positives and duplicates count toward a limit too.
_DETECTIONS_PER_OBJECT = 1.5
_LIMIT_STEP = 100
# The keys of a `test_cfg` that limit the number of boxes, before or after NMS
_LIMIT_KEYS = (
    'max_per_img',
    'max_per_image',
    'nms_pre',
    'nms_post',
    'topk',
    'top_k',
    'corner_topk',
)


def add_detection_limit_overrides(
    overrides: Overrides, detector: ConfigNode, data: UserData
) -> int:
    """Raise each limit of ``test_cfg`` that is too low for the most crowded image.

    Args:
        overrides: The overrides to add to.
        detector: The node of the detector in ``overrides.base_cfg``.
        data: The user's dataset.

    Returns:
        The number of detections that an image may need, a multiple of 100.
    """
    object_count = max(map(len, data.train.list_labels() + data.val.list_labels()))
    required_count = math.ceil(object_count * _DETECTIONS_PER_OBJECT)
    required_limit = limit = math.ceil(required_count / _LIMIT_STEP) * _LIMIT_STEP
    # A detector with learned queries fails if it has to select more boxes than it predicts.
    for node in detector.iterate_nodes():
        for key in ('num_queries', 'num_proposals'):
            if query_count := node.cfg.get(key):
                limit = min(limit, query_count)
                if query_count < object_count:
                    overrides.notes.append(
                        f'Warning: an image has {object_count} objects, but the detector finds at '
                        f'most {node.key}.{key}={query_count}. Increase it, and the limit in '
                        'test_cfg.'
                    )
    comment = f'The most crowded image has {object_count} objects.'
    for node in detector.iterate_nodes():
        if 'test_cfg' not in node.key_path:
            continue
        for key in _LIMIT_KEYS:
            if 0 < (node.cfg.get(key) or 0) < min(required_count, limit):
                overrides.merge_value((*node.key_path, key), limit, comment)
                comment = ''
    return required_limit
