"""Gives MMDetection's dense heads this package's batched prediction, with a registered NMS."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mmdet.models import GFLHead, RPNHead, YOLOXHead
from mmdet.models.dense_heads import base_dense_head, gfl_head
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.utils import filter_scores_and_topk
from mmdet.utils import ConfigType, InstanceList, OptConfigType
from torch import Tensor

from mmdet_diou.ops.recording import is_recording
from mmdet_diou.postprocess import (
    can_rank_by_logit,
    decode_candidates,
    post_process_batch,
    uses_plugin_nms,
)
from mmdet_diou.postprocess.stock_methods import uses_stock_method


def predict_with_fast_selection(
    original: Callable,
    head: BaseDenseHead,
    cls_scores: list[Tensor],
    bbox_preds: list[Tensor],
    score_factors: list[Tensor] | None = None,
    batch_img_metas: list[dict] | None = None,
    cfg: OptConfigType = None,
    rescale: bool = False,
    with_nms: bool = True,
) -> InstanceList:
    """Run ``predict_by_feat`` on the whole batch at once, where the head allows it.

    Returns:
        The detections of each image.
    """
    test_cfg = getattr(head, 'test_cfg', None) if cfg is None else cfg
    if not (batch_img_metas and uses_plugin_nms(test_cfg) and _can_use_fast_path(head, test_cfg)):
        return original(
            head, cls_scores, bbox_preds, score_factors, batch_img_metas, cfg, rescale, with_nms
        )
    outputs = [maps for maps in (cls_scores, bbox_preds, score_factors) if maps is not None]
    candidates = decode_candidates(head, outputs, batch_img_metas, test_cfg)
    return post_process_batch(head, candidates, batch_img_metas, test_cfg, rescale, with_nms)


def predict_yolox_with_fast_selection(
    original: Callable,
    head: YOLOXHead,
    cls_scores: list[Tensor],
    bbox_preds: list[Tensor],
    objectnesses: list[Tensor],
    *args: Any,
    **kwargs: Any,
) -> InstanceList:
    """Call ``predict_with_fast_selection`` for YOLOX, whose third argument has another name."""
    return predict_with_fast_selection(
        original, head, cls_scores, bbox_preds, objectnesses, *args, **kwargs
    )


def _can_use_fast_path(head: BaseDenseHead, test_cfg: ConfigType) -> bool:
    if is_recording():  # the number of candidates would become a constant of the graph
        return False
    if isinstance(head, RPNHead) and not (
        head.cls_out_channels == 1 and uses_stock_method(head, RPNHead, '_bbox_post_process')
    ):
        return False
    if isinstance(head, YOLOXHead):
        return uses_stock_method(head, YOLOXHead, '_bbox_decode')
    owner = next((cls for cls in (GFLHead, RPNHead) if isinstance(head, cls)), BaseDenseHead)
    return (
        uses_stock_method(head, owner, '_predict_by_feat_single')
        and base_dense_head.filter_scores_and_topk is filter_scores_and_topk
        and gfl_head.filter_scores_and_topk is filter_scores_and_topk
        and can_rank_by_logit(head, test_cfg)
        and len(set(head.prior_generator.num_base_priors)) == 1
    )
