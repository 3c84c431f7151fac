"""Registers the rewriters with which MMDeploy exports this package's NMS types and heads.

A deploy config loads it with ``codebase_config = dict(module=['mmdet_diou.deploy.mmdeploy'])``.
MMDeploy keeps the first rewriter of a function and has one for each ``predict_by_feat``, so these
replace its callers. A head with one of mmcv's NMS types is left to MMDeploy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mmengine
from mmdeploy.codebase.mmdet.deploy import get_post_processing_params
from mmdeploy.core import FUNCTION_REWRITER
from mmdeploy.utils import Backend, get_backend
from mmdet.models import BaseDetector, BaseRoIHead, StandardRoIHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.task_modules import BaseBBoxCoder
from mmdet.structures import SampleList
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn

from mmdet_diou.models.dense_heads.dense_embedding_branch import DenseEmbeddingBranch
from mmdet_diou.postprocess import uses_plugin_nms

from .dense_head import DenseHeadPredictor
from .roi_head import RoIHeadPredictor

# The backends that read ONNX and implement its Loop operator
_LOOP_BACKENDS = (Backend.ONNXRUNTIME, Backend.OPENVINO, Backend.TENSORRT)

register_rewriter = FUNCTION_REWRITER.register_rewriter


@register_rewriter('torch.onnx.export')
def export_checked_model(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Reject an unsupported head first, because its own ``predict`` may bypass the rewriters."""
    context = FUNCTION_REWRITER.get_context()
    for module in model.modules():
        for head in module.children() if isinstance(module, BaseDetector) else ():
            if not isinstance(head, BaseDetector) and _has_plugin_nms(head):
                _build_predictor(head, context.cfg)
    return context.origin_func(model, *args, **kwargs)


@register_rewriter('mmdet.models.dense_heads.base_dense_head.BaseDenseHead.predict')
def predict_dense_head(
    self: BaseDenseHead, x: Sequence[Tensor], batch_data_samples: SampleList, rescale: bool = False
) -> tuple[Tensor, ...]:
    """Return the ``dets`` and ``labels`` of a dense head or an RPN."""
    context = FUNCTION_REWRITER.get_context()
    if _has_plugin_nms(self):
        return _build_predictor(self, context.cfg)(x, batch_data_samples[0].img_shape)
    return context.origin_func(self, x, batch_data_samples, rescale)


@register_rewriter(f'{DenseEmbeddingBranch.__module__}.DenseEmbeddingBranch.predict')
def predict_dense_embedding_head(
    self: BaseDenseHead, x: Sequence[Tensor], batch_data_samples: SampleList, rescale: bool = False
) -> tuple[Tensor, ...]:
    """Return the ``dets`` and ``labels`` of a FeatureNMS head. mmcv's NMS skips its embeddings."""
    if _has_plugin_nms(self):
        return BaseDenseHead.predict(self, x, batch_data_samples, rescale)
    img_metas = [sample.metainfo for sample in batch_data_samples]
    return super(DenseEmbeddingBranch, self).predict_by_feat(
        *self(x, deferred=True)[:-1], batch_img_metas=img_metas, rescale=rescale
    )


@register_rewriter('mmdet.models.roi_heads.base_roi_head.BaseRoIHead.predict')
def predict_roi_head(
    self: BaseRoIHead,
    x: Sequence[Tensor],
    rpn_results_list: Sequence[Tensor],
    batch_data_samples: SampleList,
    rescale: bool = False,
) -> tuple[Tensor, ...]:
    """Return the ``dets`` and ``labels`` of a RoI head, and its masks if it predicts any."""
    context = FUNCTION_REWRITER.get_context()
    if not _has_plugin_nms(self):
        return context.origin_func(self, x, rpn_results_list, batch_data_samples, rescale)
    predictor = _build_predictor(self, context.cfg)
    results = predictor(x, rpn_results_list[0], batch_data_samples[0].img_shape)
    if not self.with_mask:
        return results
    img_metas = [sample.metainfo for sample in batch_data_samples]
    return self.predict_mask(x, img_metas, results, rescale=rescale)


@register_rewriter('mmdet_diou.models.FeatureNMSStandardRoIHead.predict_bbox')
def predict_bbox_without_embeddings(self: StandardRoIHead, *args: Any, **kwargs: Any) -> Any:
    """Run MMDeploy's own box prediction, for a FeatureNMS head with mmcv's NMS."""
    return StandardRoIHead.predict_bbox(self, *args, **kwargs)


@register_rewriter('mmdet_diou.deploy.candidates.select_topk')
def select_topk_of_dynamic_size(values: Tensor, max_num: int) -> tuple[Tensor, Tensor]:
    """Leave it to MMDeploy's ``topk`` to limit ``max_num`` to a size that may be dynamic."""
    return values.topk(max_num, dim=1)


@register_rewriter('mmdet_diou.deploy.candidates.run_bbox_coder')
def run_batched_bbox_coder(coder: BaseBBoxCoder, priors: Tensor, deltas: Tensor) -> Tensor:
    """Keep the batch dimension, which MMDeploy's coders require."""
    return get_box_tensor(coder.decode(priors, deltas))


def _has_plugin_nms(head: nn.Module) -> bool:
    return uses_plugin_nms(getattr(head, 'test_cfg', None))


def _build_predictor(head: nn.Module, deploy_cfg: mmengine.Config) -> Any:
    """Build the predictor of a head, or raise a ``ValueError`` if it cannot be exported."""
    if (backend := get_backend(deploy_cfg)) not in _LOOP_BACKENDS:
        raise ValueError(
            f"the NMS of {type(head).__name__} needs ONNX's Loop, so backend_config.type must be "
            f'one of {", ".join(item.value for item in _LOOP_BACKENDS)}, not {backend.value!r}'
        )
    options = get_post_processing_params(deploy_cfg)
    if isinstance(head, BaseRoIHead):
        return RoIHeadPredictor(head, options['keep_top_k'], options['pre_top_k'])
    return DenseHeadPredictor(head, options['keep_top_k'])
