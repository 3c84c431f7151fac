"""Routes ``nms=dict(type=...)`` to the NMS registry. Other types reach mmcv unchanged.

Each function takes the original that it replaces, followed by the original's arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from mmdet.models import RPNHead, RTMDetInsHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.utils import ConfigType, OptConfigType
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou.models.head_capabilities import get_head_capabilities
from mmdet_diou.postprocess import (
    apply_nms,
    build_nms,
    check_mmcv_nms_type,
    get_nms_class,
    limit_max_num,
)
from mmdet_diou.postprocess.stock_methods import is_batched_nms_replaced
from mmdet_diou.postprocess.voting import set_boxes
from mmdet_diou.utils.validation import check_boxes, check_row_count

# The fields that `_bbox_post_process` passes to `batched_nms`; it multiplies the two scores.
_BATCHED_NMS_FIELDS = frozenset({'bboxes', 'scores', 'score_factors', 'labels'})
# While set, receives the boxes that each call of `batched_nms` with a registered type returns
_recorded_boxes: ContextVar[list[Tensor] | None] = ContextVar('recorded_boxes', default=None)


def dispatch_batched_nms(
    original: Callable,
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    nms_cfg: OptConfigType,
    class_agnostic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run ``mmcv.ops.batched_nms`` with a registered type or one of mmcv's.

    Returns:
        The kept boxes with their scores, shape ``(K, 5)``, and their indices, shape ``(K,)``.
    """
    if nms_cfg is None or get_nms_class(nms_cfg) is None:
        check_mmcv_nms_type(nms_cfg)
        return original(boxes, scores, idxs, nms_cfg, class_agnostic)
    check_boxes('boxes', boxes)
    check_row_count('scores', scores, reference=('boxes', boxes))
    indices = torch.arange(len(boxes), device=boxes.device)
    candidates = InstanceData(bboxes=boxes, scores=scores, indices=indices)
    if idxs is not None:
        check_row_count('idxs', idxs, reference=('boxes', boxes))
        candidates.labels = idxs
    if class_agnostic:  # as in mmcv, the key in `nms_cfg` takes precedence
        nms_cfg = {'class_agnostic': True, **nms_cfg}
    kept = build_nms(nms_cfg)(candidates)
    if 'vote_iou_threshold' in nms_cfg and (recorded_boxes := _recorded_boxes.get()) is not None:
        recorded_boxes.append(kept.bboxes)
    return torch.cat([kept.bboxes, kept.scores[:, None]], dim=1), kept.indices


def dispatch_dense_head_nms(
    original: Callable,
    head: BaseDenseHead,
    results: InstanceData,
    cfg: ConfigType,
    rescale: bool = False,
    with_nms: bool = True,
    img_meta: dict | None = None,
) -> InstanceData:
    """Run ``_bbox_post_process``, passing every field of ``results`` to a registered NMS.

    Returns:
        The detections of one image.
    """
    if (
        not with_nms
        or get_nms_class(cfg.get('nms')) is None
        # The code that has replaced `batched_nms` expects it to be called. That is possible if the
        # entry needs no other field and leaves the boxes unchanged.
        or (
            is_batched_nms_replaced(original)
            and _BATCHED_NMS_FIELDS.issuperset(results.keys())
            and 'vote_iou_threshold' not in cfg['nms']
        )
    ):
        return original(head, results, cfg, rescale, with_nms, img_meta)
    candidates = original(head, results, cfg, rescale, False, img_meta)
    ignores_max_per_img = get_head_capabilities(type(head)).ignores_max_per_img
    return apply_nms(candidates, cfg.nms, None if ignores_max_per_img else cfg.max_per_img)


def dispatch_rpn_nms(
    original: Callable,
    head: RPNHead,
    results: InstanceData,
    cfg: ConfigType,
    *args: Any,
    **kwargs: Any,
) -> InstanceData:
    """Run the RPN's ``_bbox_post_process``, with early stopping and box voting."""
    return _run_post_process(lambda cfg: original(head, results, cfg, *args, **kwargs), cfg)


def dispatch_mask_head_nms(
    original: Callable,
    head: RTMDetInsHead,
    results: InstanceData,
    mask_feat: Tensor,
    cfg: ConfigType,
    *args: Any,
    **kwargs: Any,
) -> InstanceData:
    """Run RTMDet-Ins's ``_bbox_mask_post_process``, with early stopping and box voting."""
    return _run_post_process(
        lambda cfg: original(head, results, mask_feat, cfg, *args, **kwargs), cfg
    )


def _run_post_process(
    post_process: Callable[[ConfigType], InstanceData], cfg: ConfigType
) -> InstanceData:
    """Call a method that discards the boxes that ``batched_nms`` returns, and restore them.

    A registered NMS also gets ``cfg.max_per_img`` as its ``max_num``.
    """
    if get_nms_class(cfg.get('nms')) is None:
        return post_process(cfg)
    cfg = ConfigDict(dict(cfg, nms=limit_max_num(cfg.nms, cfg.max_per_img)))
    if 'vote_iou_threshold' not in cfg.nms:
        return post_process(cfg)
    recorded_boxes: list[Tensor] = []
    token = _recorded_boxes.set(recorded_boxes)
    try:
        results = post_process(cfg)
    finally:
        _recorded_boxes.reset(token)
    if recorded_boxes:  # NMS is skipped without candidates
        set_boxes(results, recorded_boxes[-1][: len(results)])
    return results


def limit_multiclass_nms(
    original: Callable,
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float,
    nms_cfg: OptConfigType,
    max_num: int = -1,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    """Run ``multiclass_nms``, passing its ``max_num`` on to the NMS."""
    nms_cfg = limit_max_num(nms_cfg, max_num)
    return original(multi_bboxes, multi_scores, score_thr, nms_cfg, max_num, *args, **kwargs)
