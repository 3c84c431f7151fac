"""Does the work of a dense head's ``_bbox_post_process`` for a whole batch at once."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import cast

import torch
from mmdet.models import RPNHead, YOLOXHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.utils import ConfigType, InstanceList
from torch import Tensor

from mmdet_diou.ops.recording import is_recording
from mmdet_diou.utils.validation import cast_to_dtype

from .batch_nms import run_batch_nms, supports_batch_nms
from .candidates import CandidateBatch
from .decoding import expand_to_boxes
from .entry import NMSEntry
from .nms import DISTINCT_OBJECTS_KEY, DistinctObjectsMixin
from .nms_config import build_nms, get_nms_class, limit_max_num
from .stock_methods import is_batched_nms_replaced, uses_stock_method


def post_process_batch(
    head: BaseDenseHead,
    candidates: CandidateBatch,
    batch_img_metas: Sequence[dict],
    cfg: ConfigType,
    rescale: bool,
    with_nms: bool,
) -> InstanceList:
    """Rescale the candidates, drop the small ones, and run NMS.

    With a custom ``_bbox_post_process`` or NMS, this calls that method for each image instead.

    Args:
        head: The head that predicted the candidates.
        candidates: The result of ``decode_candidates``, which may have ``embeddings`` added.
        batch_img_metas: The meta information of each image.
        cfg: The test config.
        rescale: Return boxes in the coordinates of the original image.
        with_nms: Run NMS. The RPN always does.

    Returns:
        The detections of each image.
    """
    with_nms = with_nms or isinstance(head, RPNHead)
    if not (with_nms and _can_process_at_once(head, candidates, cfg)):
        return [
            head._bbox_post_process(
                results=results,
                cfg=deepcopy(cfg),
                rescale=rescale,
                with_nms=with_nms,
                img_meta=img_meta,
            )
            for results, img_meta in zip(candidates.split_by_image()[0], batch_img_metas)
        ]
    fields = dict(candidates.fields)
    _, labels, image_inds, _, is_valid = candidates.selection
    is_yolox = isinstance(head, YOLOXHead)  # it has no `min_bbox_size` and no `max_per_img`
    if rescale:
        fields['bboxes'] = _rescale_boxes(fields['bboxes'], image_inds, batch_img_metas, is_yolox)
    if 'score_factors' in fields:
        fields['scores'] = fields['scores'] * fields.pop('score_factors')
    if not is_yolox and (min_size := cfg.get('min_bbox_size', -1)) >= 0:
        x1, y1, x2, y2 = fields['bboxes'].unbind(1)
        is_valid = is_valid & (torch.minimum(x2 - x1, y2 - y1) > min_size)
    if isinstance(head, RPNHead):  # under AMP, it returns the scores in the dtype of the boxes
        fields['scores'] = cast_to_dtype(fields['scores'], fields['bboxes'].dtype)
    nms_labels = fields.pop('level_ids', labels)
    fields['labels'] = labels
    nms_cfg = cfg['nms'] if is_yolox else limit_max_num(cfg['nms'], cfg['max_per_img'])
    entry = cast(NMSEntry, build_nms(nms_cfg))
    detections = run_batch_nms(
        entry, fields, nms_labels, image_inds, is_valid, len(batch_img_metas)
    )
    if isinstance(entry, DistinctObjectsMixin) and not isinstance(head, RPNHead):
        for image_detections in detections:
            image_detections.set_metainfo({DISTINCT_OBJECTS_KEY: True})
    return detections


def _can_process_at_once(head: BaseDenseHead, candidates: CandidateBatch, cfg: ConfigType) -> bool:
    owner = next(cls for cls in (RPNHead, YOLOXHead, BaseDenseHead) if isinstance(head, cls))
    return (
        supports_batch_nms(get_nms_class(cfg.get('nms')), candidates.fields)
        and isinstance(candidates.fields['bboxes'], Tensor)
        and (owner is YOLOXHead or (cfg.get('max_per_img') or 0) > 0)
        and uses_stock_method(head, owner, '_bbox_post_process')
        and not is_batched_nms_replaced(owner._bbox_post_process)
        and not is_recording()
    )


def _rescale_boxes(
    boxes: Tensor, image_inds: Tensor, batch_img_metas: Sequence[dict], use_division: bool
) -> Tensor:
    """Undo the resizing, rounding as the head does: YOLOX divides, and the others multiply."""
    factors = [meta['scale_factor'] for meta in batch_img_metas]
    if use_division:
        return boxes / expand_to_boxes(factors, image_inds, boxes.dtype)
    return boxes * expand_to_boxes([(1 / x, 1 / y) for x, y in factors], image_inds, boxes.dtype)
