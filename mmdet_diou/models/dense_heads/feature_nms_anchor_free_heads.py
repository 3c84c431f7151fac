"""FeatureNMS for FCOS and YOLOX, whose targets have no ground-truth indices."""

from __future__ import annotations

from typing import Any

import torch
from mmdet.models import dense_heads
from mmengine.structures import InstanceData

from mmdet_diou.registry import MODELS, register_class

from .dense_embedding_branch import DenseEmbeddingBranch


@register_class(MODELS)
class FeatureNMSFCOSHead(DenseEmbeddingBranch, dense_heads.FCOSHead):
    """``FCOSHead`` whose predictions have ``embeddings`` of unit length, for FeatureNMS.

    Args:
        *args: The arguments of ``FCOSHead``, whose checkpoints it loads.
        **kwargs: The options of ``FCOSHead``, and ``embedding``, ``loss_embedding`` and
            ``loss_weighting`` as in ``EmbeddingBranch``.
    """

    num_stock_outputs = 3
    num_classes: int

    def _get_targets_single(self, gt_instances: InstanceData, *args: Any, **kwargs: Any) -> tuple:
        # FCOSHead returns only a label for each point. Relabel the instances with unique labels
        # above the background's, `num_classes`, so that a point's label identifies its instance.
        label_offset = self.num_classes + 1
        gt_labels = gt_instances.labels
        unique_labels = torch.arange(len(gt_labels), device=gt_labels.device) + label_offset
        relabeled_instances = InstanceData(bboxes=gt_instances.bboxes, labels=unique_labels)
        labels, *other_targets = super()._get_targets_single(relabeled_instances, *args, **kwargs)
        (pos_inds,) = (labels >= label_offset).nonzero(as_tuple=True)
        object_ids = labels[pos_inds] - label_offset
        self._record_positive_samples(pos_inds, object_ids)
        return labels.index_put((pos_inds,), gt_labels[object_ids]), *other_targets


@register_class(MODELS)
class FeatureNMSYOLOXHead(DenseEmbeddingBranch, dense_heads.YOLOXHead):
    """``YOLOXHead`` whose predictions have ``embeddings`` of unit length, for FeatureNMS.

    Args:
        *args: The arguments of ``YOLOXHead``, whose checkpoints it loads.
        **kwargs: The options of ``YOLOXHead``, and ``embedding``, ``loss_embedding`` and
            ``loss_weighting`` as in ``EmbeddingBranch``.
    """

    num_stock_outputs = 3

    def _get_targets_single(self, *args: Any, **kwargs: Any) -> tuple:
        targets = super()._get_targets_single(*args, **kwargs)
        foreground_mask, _, _, bbox_targets, *_ = targets
        # Objects are identified by their boxes: no embedding could separate two with the same box.
        object_ids = bbox_targets.unique(dim=0, return_inverse=True)[1]
        self._record_positive_samples(foreground_mask.nonzero()[:, 0], object_ids)
        return targets
