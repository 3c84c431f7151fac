"""YOLOv3's head with a loss on decoded boxes."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from mmdet.models.dense_heads import YOLOV3Head
from mmdet.registry import MODELS as MMDET_MODELS
from mmdet.structures.bbox import get_box_tensor
from mmdet.utils import ConfigType, InstanceList, OptInstanceList
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou.models.losses.loss_frames import get_reference_boxes, normalize_boxes
from mmdet_diou.models.losses.paper_weights import YOLOV3_CIOU_LOSS_WEIGHT
from mmdet_diou.registry import MODELS, register_class
from mmdet_diou.utils.validation import check_choice

_PAPER_LOSS_CFG = dict(type='mmdet_diou.CIoULoss', loss_weight=YOLOV3_CIOU_LOSS_WEIGHT)


@register_class(MODELS)
class IoUYOLOV3Head(YOLOV3Head):
    """``YOLOV3Head`` with a loss on decoded boxes, summed over the positives.

    ``loss_bbox`` replaces ``loss_xy`` and ``loss_wh``, which are ignored.

    Args:
        *args: The arguments of ``YOLOV3Head``, whose checkpoints it loads.
        loss_bbox: The config of the box loss; by default CIoU with the paper authors' weight.
        loss_frame: ``'image'`` normalizes the loss's coordinates to 0..1, as the Distance-IoU paper
            does; ``'pixel'`` leaves them in pixels.
        divide_by_batch: Divide all three losses by the batch size, as Darknet does. The learning
            rates of MMDetection's configs assume sums.
        clip_to_image: Clip the detections to the image after NMS, as Darknet does.
        **kwargs: The options of ``YOLOV3Head``.

    Raises:
        ValueError: If an option has an unknown value.
    """

    def __init__(
        self,
        *args: Any,
        loss_bbox: ConfigType = _PAPER_LOSS_CFG,
        loss_frame: str = 'image',
        divide_by_batch: bool = False,
        clip_to_image: bool = False,
        **kwargs: Any,
    ) -> None:
        check_choice('loss_frame', loss_frame, ('image', 'pixel'))
        check_choice('divide_by_batch', divide_by_batch, (False, True))
        check_choice('clip_to_image', clip_to_image, (False, True))
        super().__init__(*args, **kwargs)
        self.loss_bbox = MMDET_MODELS.build(dict(loss_bbox))
        self.loss_frame = loss_frame
        self.divide_by_batch = divide_by_batch
        self.clip_to_image = clip_to_image

    def loss_by_feat(
        self,
        pred_maps: Sequence[Tensor],
        batch_gt_instances: InstanceList,
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: OptInstanceList = None,
    ) -> dict[str, list[Tensor]]:
        """Compute the losses from the outputs of ``forward``.

        Args:
            pred_maps: One map of shape ``(B, A * (5 + C), H, W)`` per level.
            batch_gt_instances: The ground truth of each image.
            batch_img_metas: The meta information of each image.
            batch_gt_instances_ignore: The ignore regions of each image.

        Returns:
            ``loss_cls``, ``loss_conf`` and ``loss_bbox``, each with one term per level.
        """
        featmap_sizes = [level.shape[-2:] for level in pred_maps]
        device = pred_maps[0].device
        anchors = self.prior_generator.grid_priors(featmap_sizes, device=device)
        flags = [
            self.responsible_flags(featmap_sizes, gt.bboxes, device) for gt in batch_gt_instances
        ]
        targets, neg_maps = self.get_targets([anchors] * len(flags), flags, batch_gt_instances)
        reference_boxes = get_reference_boxes(self.loss_frame, batch_img_metas, like=targets[0])

        losses: dict[str, list[Tensor]] = dict(loss_cls=[], loss_conf=[], loss_bbox=[])
        for level, (pred_map, target) in enumerate(zip(pred_maps, targets)):
            loss_cls, loss_conf, _xy, _wh = self.loss_by_feat_single(
                pred_map, target, neg_maps[level]
            )
            image_inds, prior_inds = target[..., 4].nonzero(as_tuple=True)
            pos_preds = (
                pred_map.permute(0, 2, 3, 1)
                .reshape(target.shape)[image_inds, prior_inds, :4]
                .to(target)
            )
            encoded = torch.cat([pos_preds[:, :2].sigmoid(), pos_preds[:, 2:]], dim=1)
            boxes = self.bbox_coder.decode(
                anchors[level][prior_inds], encoded, self.featmap_strides[level]
            )
            loss_bbox = self.loss_bbox(
                normalize_boxes(get_box_tensor(boxes), reference_boxes[image_inds]),
                normalize_boxes(target[image_inds, prior_inds, :4], reference_boxes[image_inds]),
                reduction_override='sum',
            )
            for level_losses, loss in zip(losses.values(), (loss_cls, loss_conf, loss_bbox)):
                level_losses.append(loss / len(reference_boxes) if self.divide_by_batch else loss)
        return losses

    def _get_targets_single(self, *args: Any, **kwargs: Any) -> tuple:
        """Compute the targets with boxes left unencoded, since encoding clamps the centers."""
        head_copy = copy.copy(self)
        head_copy.bbox_coder = SimpleNamespace(
            encode=lambda _, boxes, stride: get_box_tensor(boxes)
        )
        return YOLOV3Head._get_targets_single(head_copy, *args, **kwargs)

    def _bbox_post_process(
        self, results: InstanceData, cfg: ConfigType, rescale: bool, with_nms: bool, img_meta: dict
    ) -> InstanceData:
        results = super()._bbox_post_process(results, cfg, rescale, with_nms, img_meta)
        if self.clip_to_image and with_nms:
            height, width = img_meta['ori_shape' if rescale else 'img_shape'][:2]
            boxes = get_box_tensor(results.bboxes)
            boxes[:, 0::2].clamp_(0, width)
            boxes[:, 1::2].clamp_(0, height)
        return results
