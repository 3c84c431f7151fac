"""Faster R-CNN's box head with the loss in each proposal's frame."""

from __future__ import annotations

from typing import Any

from mmdet.models.roi_heads import Shared2FCBBoxHead
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmdet.utils import ConfigType
from torch import Tensor

from mmdet_diou.models.losses.loss_frames import normalize_boxes
from mmdet_diou.models.losses.paper_weights import RCNN_LOSS_WEIGHT
from mmdet_diou.registry import MODELS, register_class
from mmdet_diou.utils.validation import check_choice

_PAPER_LOSS_CFG = dict(type='mmdet_diou.CIoULoss', loss_weight=RCNN_LOSS_WEIGHT)


@register_class(MODELS)
class IoUShared2FCBBoxHead(Shared2FCBBoxHead):
    """``Shared2FCBBoxHead`` with a loss on decoded boxes, averaged over all sampled RoIs.

    Args:
        *args: The arguments of ``Shared2FCBBoxHead``, whose checkpoints it loads.
        loss_bbox: The config of the box loss; by default CIoU with the Distance-IoU paper's weight.
        loss_frame: ``'proposal'`` makes each proposal the unit square, as that paper does;
            ``'pixel'`` equals ``Shared2FCBBoxHead`` with ``reg_decoded_bbox=True``.
        reg_decoded_bbox: Must be ``True``.
        **kwargs: The options of ``Shared2FCBBoxHead``.

    Raises:
        ValueError: If an option has an unknown value, or ``loss_frame='proposal'`` is combined with
            a ``bbox_coder`` whose deltas depend on the frame.
    """

    def __init__(
        self,
        *args: Any,
        loss_bbox: ConfigType = _PAPER_LOSS_CFG,
        loss_frame: str = 'proposal',
        reg_decoded_bbox: bool = True,
        **kwargs: Any,
    ) -> None:
        check_choice('loss_frame', loss_frame, ('proposal', 'pixel'))
        check_choice('reg_decoded_bbox', reg_decoded_bbox, (True,))
        super().__init__(*args, loss_bbox=dict(loss_bbox), reg_decoded_bbox=True, **kwargs)
        self.loss_frame = loss_frame
        coder = self.bbox_coder
        if loss_frame == 'proposal' and (
            type(coder) is not DeltaXYWHBBoxCoder or coder.add_ctr_clamp
        ):
            raise ValueError(
                "loss_frame='proposal' needs bbox_coder to be a DeltaXYWHBBoxCoder without "
                'add_ctr_clamp, whose deltas mean the same in every frame'
            )

    def loss(
        self,
        cls_score: Tensor,
        bbox_pred: Tensor,
        rois: Tensor,
        labels: Tensor,
        label_weights: Tensor,
        bbox_targets: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Tensor]:
        """Compute the losses of the sampled RoIs.

        Args:
            cls_score: Logits of shape ``(N, C + 1)``.
            bbox_pred: Deltas of shape ``(N, C * 4)`` or ``(N, 4)``.
            rois: ``(N, 5)``, the image index and the xyxy box.
            labels: ``(N,)``.
            label_weights: ``(N,)``.
            bbox_targets: xyxy boxes of shape ``(N, 4)``.
            *args: The remaining arguments of ``BBoxHead.loss``.
            **kwargs: Those arguments by name.

        Returns:
            ``loss_cls``, ``acc`` and ``loss_bbox``.
        """
        if self.loss_frame == 'proposal':
            # Deltas that are decoded from the unit square give boxes in the same frame.
            bbox_targets = normalize_boxes(bbox_targets, rois[:, 1:])
            rois = rois.new_tensor([0, 0, 0, 1, 1]).expand_as(rois)
        return super().loss(
            cls_score, bbox_pred, rois, labels, label_weights, bbox_targets, *args, **kwargs
        )
