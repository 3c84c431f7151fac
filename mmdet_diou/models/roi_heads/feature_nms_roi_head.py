"""FeatureNMS for Faster and Mask R-CNN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmdet.models.roi_heads import BBoxHead, StandardRoIHead
from mmdet.models.task_modules import SamplingResult
from mmdet.structures.bbox import bbox2roi
from mmdet.utils import InstanceList, OptConfigType
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou.models.layers import EmbeddingBranch, RoIEmbeddingTower
from mmdet_diou.postprocess import apply_nms
from mmdet_diou.registry import MODELS, register_class


@register_class(MODELS)
class FeatureNMSStandardRoIHead(EmbeddingBranch, StandardRoIHead):
    """``StandardRoIHead`` whose predictions have the ``embeddings`` of their proposals.

    Args:
        *args: The arguments of ``StandardRoIHead``, whose checkpoints it loads.
        **kwargs: The options of ``StandardRoIHead``, and ``embedding``, ``loss_embedding`` and
            ``loss_weighting`` as in ``EmbeddingBranch``.
    """

    # Defined by StandardRoIHead
    bbox_head: BBoxHead
    _bbox_forward: Callable[..., dict[str, Tensor]]

    embedding: RoIEmbeddingTower

    def _build_tower(self, **options: Any) -> RoIEmbeddingTower:
        size = (1, 1) if self.bbox_head.with_avg_pool else self.bbox_head.roi_feat_size
        return RoIEmbeddingTower(self.bbox_head.in_channels, size, **options)

    def bbox_loss(
        self, x: Sequence[Tensor], sampling_results: Sequence[SamplingResult]
    ) -> dict[str, Any]:
        """Run the box head on the sampled proposals, and compute its losses.

        Args:
            x: One feature map of shape ``(B, C, H, W)`` per level.
            sampling_results: The sampled proposals of each image.

        Returns:
            The results of ``StandardRoIHead``, with ``loss_embedding`` added to ``loss_bbox``.
        """
        results = super().bbox_loss(x, sampling_results)
        roi_features = results['bbox_feats'].split([len(item.priors) for item in sampling_results])
        object_ids = [item.pos_assigned_gt_inds for item in sampling_results]
        # The positive proposals of an image come first.
        pos_features = [features[: len(ids)] for features, ids in zip(roi_features, object_ids)]
        embeddings = self.embedding(torch.cat(pos_features)).split(list(map(len, pos_features)))
        losses = self._add_embedding_loss(results['loss_bbox'], embeddings, object_ids)
        return dict(results, loss_bbox=losses)

    def predict_bbox(
        self,
        x: Sequence[Tensor],
        batch_img_metas: list[dict],
        rpn_results_list: InstanceList,
        rcnn_test_cfg: OptConfigType,
        rescale: bool = False,
    ) -> InstanceList:
        """Compute the detections from proposals.

        Args:
            x: One feature map of shape ``(B, C, H, W)`` per level.
            batch_img_metas: The meta information of each image.
            rpn_results_list: The proposals of each image.
            rcnn_test_cfg: ``score_thr``, ``nms`` and ``max_per_img``, or ``None`` for the raw
                scores and boxes of ``StandardRoIHead``.
            rescale: Return boxes in the coordinates of the original image.

        Returns:
            The detections of each image, with ``embeddings`` of shape ``(K, dim)``.
        """
        rois = bbox2roi([proposals.bboxes for proposals in rpn_results_list])
        if rcnn_test_cfg is None or len(rois) == 0:
            batch_results = super().predict_bbox(
                x, batch_img_metas, rpn_results_list, rcnn_test_cfg, rescale
            )
            if len(rois) == 0:
                for results in batch_results:
                    results.embeddings = rois.new_empty(0, self.embedding.dim)
            return batch_results

        self._check_embedding_weights(rcnn_test_cfg.nms)
        outputs = self._bbox_forward(x, rois)
        roi_counts = list(map(len, rpn_results_list))
        cls_scores, bbox_preds, roi_features = (
            outputs[key].split(roi_counts) for key in ('cls_score', 'bbox_pred', 'bbox_feats')
        )
        batch_results = self.bbox_head.predict_by_feat(
            rois.split(roi_counts), cls_scores, bbox_preds, batch_img_metas, None, rescale
        )
        max_num = rcnn_test_cfg.max_per_img if rcnn_test_cfg.max_per_img > 0 else None
        return [
            apply_nms(
                self._select_candidates(results, features, rcnn_test_cfg.score_thr),
                rcnn_test_cfg.nms,
                max_num,
            )
            for results, features in zip(batch_results, roi_features)
        ]

    def _select_candidates(
        self, results: InstanceData, roi_features: Tensor, score_thr: float
    ) -> InstanceData:
        """Make one candidate for each proposal and class that scores above ``score_thr``."""
        scores = results.scores[:, :-1]  # without the background
        roi_inds, labels = (scores > score_thr).nonzero(as_tuple=True)
        boxes = results.bboxes.unflatten(1, (-1, 4)).expand(*scores.shape, 4)
        unique_roi_inds, inverse_inds = roi_inds.unique(return_inverse=True)
        return InstanceData(
            bboxes=boxes[roi_inds, labels],
            scores=scores[roi_inds, labels],
            labels=labels,
            embeddings=self.embedding(roi_features[unique_roi_inds]).detach()[inverse_inds],
        )
