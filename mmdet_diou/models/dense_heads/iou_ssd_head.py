"""SSD's head with a loss on decoded boxes."""

from __future__ import annotations

from typing import Any

from mmdet.models.dense_heads import SSDHead
from mmdet.registry import MODELS as MMDET_MODELS
from mmdet.utils import ConfigType, InstanceList, OptInstanceList
from torch import Tensor

from mmdet_diou.models.losses.loss_frames import get_reference_boxes, normalize_boxes
from mmdet_diou.models.losses.paper_weights import SSD_LOSS_WEIGHT
from mmdet_diou.registry import MODELS, register_class
from mmdet_diou.utils.validation import check_choice

_PAPER_LOSS_CFG = dict(type='mmdet_diou.CIoULoss', loss_weight=SSD_LOSS_WEIGHT)


@register_class(MODELS)
class IoUSSDHead(SSDHead):
    """``SSDHead`` with a loss on decoded boxes instead of smooth L1, averaged over the positives.

    Args:
        *args: The arguments of ``SSDHead``, whose checkpoints it loads.
        loss_bbox: The config of the box loss; by default CIoU with the Distance-IoU paper's weight.
        loss_frame: ``'image'`` normalizes the loss's coordinates to 0..1, as that paper does;
            ``'pixel'`` leaves them in pixels.
        reg_decoded_bbox: Must be ``True``.
        **kwargs: The options of ``SSDHead``.

    Raises:
        ValueError: If ``loss_frame`` or ``reg_decoded_bbox`` has another value.
    """

    def __init__(
        self,
        *args: Any,
        loss_bbox: ConfigType = _PAPER_LOSS_CFG,
        loss_frame: str = 'image',
        reg_decoded_bbox: bool = True,
        **kwargs: Any,
    ) -> None:
        check_choice('loss_frame', loss_frame, ('image', 'pixel'))
        check_choice('reg_decoded_bbox', reg_decoded_bbox, (True,))
        super().__init__(*args, reg_decoded_bbox=True, **kwargs)
        self.loss_bbox = MMDET_MODELS.build(dict(loss_bbox))
        self.loss_frame = loss_frame

    def loss_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        batch_gt_instances: InstanceList,
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: OptInstanceList = None,
    ) -> dict[str, list[Tensor]]:
        """Compute the losses from the outputs of ``forward``.

        Args:
            cls_scores: One map of logits of shape ``(B, A * (C + 1), H, W)`` per level.
            bbox_preds: One map of deltas of shape ``(B, A * 4, H, W)`` per level.
            batch_gt_instances: The ground truth of each image.
            batch_img_metas: The meta information of each image.
            batch_gt_instances_ignore: The ignore regions of each image.

        Returns:
            ``loss_cls`` and ``loss_bbox``, each with one term per image.
        """
        losses = super().loss_by_feat(
            cls_scores, bbox_preds, batch_gt_instances, batch_img_metas, batch_gt_instances_ignore
        )
        positive_samples = losses.pop('loss_bbox')
        reference_boxes = get_reference_boxes(
            self.loss_frame, batch_img_metas, like=positive_samples[0][1]
        )
        losses['loss_bbox'] = [
            self.loss_bbox(
                normalize_boxes(pred, reference),
                normalize_boxes(target, reference),
                avg_factor=avg_factor,
            )
            for (pred, target, avg_factor), reference in zip(positive_samples, reference_boxes)
        ]
        return losses

    def loss_by_feat_single(
        self,
        cls_score: Tensor,
        bbox_pred: Tensor,
        anchor: Tensor,
        labels: Tensor,
        label_weights: Tensor,
        bbox_targets: Tensor,
        bbox_weights: Tensor,
        avg_factor: int,
    ) -> tuple[Tensor, tuple[Tensor, Tensor, int]]:
        """Compute the classification loss of one image, and decode its positive samples.

        The arguments are those of ``SSDHead``. The box loss is left to ``loss_by_feat``, which
        knows the size of the image.

        Returns:
            The classification loss, and a tuple of the predicted and the target boxes, both of
            shape ``(P, 4)``, and ``avg_factor``.
        """
        pos_mask = bbox_weights[:, 0] > 0
        deltas = bbox_pred[pos_mask]
        anchors = anchor[pos_mask]
        targets = bbox_targets[pos_mask]
        loss_cls, _smooth_l1 = super().loss_by_feat_single(
            cls_score, deltas, anchors, labels, label_weights, targets, None, avg_factor
        )
        return loss_cls, (self.bbox_coder.decode(anchors, deltas), targets, avg_factor)
