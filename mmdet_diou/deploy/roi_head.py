"""The box prediction of a RoI head, as batched tensor operations that export to ONNX."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mmdet.models.roi_heads import BBoxHead, StandardRoIHead
from torch import Tensor

from mmdet_diou.models import FeatureNMSStandardRoIHead
from mmdet_diou.ops.backends.interface import NMSInput

from .candidates import ImageShape, decode_boxes, gather_rows, mask_scores, select_class_scores
from .nms import BatchedNMS
from .support import check_inherits_prediction


class RoIHeadPredictor:
    """Computes the detections of a RoI head from the features and proposals of a batch.

    Args:
        head: A RoI head in evaluation mode.
        default_max_num: The number of output rows if its ``test_cfg`` has no ``max_per_img``.
        max_candidates: How many of the highest class scores enter NMS. With 0 or less, all do.

    Raises:
        ValueError: If the head or its NMS cannot be exported, or its embeddings are untrained.
    """

    def __init__(self, head: StandardRoIHead, default_max_num: int, max_candidates: int) -> None:
        check_inherits_prediction(head, [StandardRoIHead], ['predict', 'predict_bbox'])
        check_inherits_prediction(
            head.bbox_head, [BBoxHead], ['predict_by_feat', '_predict_by_feat_single']
        )
        if not head.bbox_head.with_reg:
            raise ValueError('cannot export the NMS of a bbox_head that has with_reg=False')
        self._head = head
        self._max_candidates = max_candidates
        has_embeddings = isinstance(head, FeatureNMSStandardRoIHead)
        self._nms = BatchedNMS(head.test_cfg, default_max_num, has_embeddings)
        if has_embeddings:
            head._check_embedding_weights(head.test_cfg['nms'])

    def __call__(
        self, features: Sequence[Tensor], proposals: Tensor, image_shape: ImageShape
    ) -> tuple[Tensor, Tensor]:
        """Compute the detections.

        Args:
            features: One map of shape ``(B, C, H, W)`` per level.
            proposals: Boxes and scores, shape ``(B, R, 5)``. A row whose score is 0 is padding.
            image_shape: The height and width of the input.

        Returns:
            The ``dets`` and ``labels`` of ``BatchedNMS``.
        """
        head, bbox_head = self._head, self._head.bbox_head
        batch_size, roi_count = proposals.shape[:2]
        roi_boxes, roi_scores = proposals[..., :4], proposals[..., 4:]
        image_inds = torch.arange(batch_size, device=proposals.device).to(proposals.dtype)
        image_inds = image_inds.view(-1, 1, 1) + torch.zeros_like(roi_scores)
        outputs = head._bbox_forward(features, torch.cat([image_inds, roi_boxes], 2).view(-1, 5))

        if bbox_head.custom_cls_channels:
            scores = bbox_head.loss_cls.get_activation(outputs['cls_score'])
        else:
            scores = outputs['cls_score'].softmax(dim=1)
        num_classes = bbox_head.num_classes
        scores = scores[:, :num_classes].reshape(batch_size, roi_count, num_classes)
        scores = mask_scores(scores, (scores > head.test_cfg['score_thr']) & (roi_scores > 0))
        scores, roi_inds, labels = select_class_scores(scores, self._max_candidates)

        delta_inds = roi_inds if bbox_head.reg_class_agnostic else roi_inds * num_classes + labels
        deltas = gather_rows(outputs['bbox_pred'].reshape(batch_size, -1, 4), delta_inds)
        priors = gather_rows(roi_boxes, roi_inds)
        boxes = decode_boxes(bbox_head.bbox_coder, priors, deltas, image_shape)
        embeddings = None
        if self._nms.reads_embeddings:
            embeddings = head.embedding(outputs['bbox_feats'])
            embeddings = gather_rows(embeddings.view(batch_size, -1, head.embedding.dim), roi_inds)
        return self._nms(NMSInput(boxes, scores, labels, embeddings))
