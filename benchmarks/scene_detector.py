"""A detector without a network, whose candidates are those of ``coco_scenes``."""

from __future__ import annotations

from typing import Any

import torch
from mmdet.models import RetinaNet
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmdet_diou.postprocess import apply_nms

from .coco_scenes import make_candidates


@MODELS.register_module()
class SceneDetector(RetinaNet):
    """Generates the candidates of each image from its id, and applies the NMS of ``test_cfg``.

    Args:
        candidate_count: The number of candidates per image.
        bbox_head: Not built. ``compare`` reads its type and its ``num_classes``.
        test_cfg: ``nms`` and ``max_per_img``.
    """

    def __init__(self, candidate_count: int, bbox_head: dict, test_cfg: dict) -> None:
        BaseModel.__init__(self)
        self.candidate_count = candidate_count
        self.test_cfg = test_cfg
        head: Any = nn.Identity()  # `compare` sets the NMS in its `test_cfg`
        head.test_cfg = test_cfg
        self.bbox_head = head

    def predict(self, batch_inputs: Tensor, samples: SampleList, **options: Any) -> SampleList:
        """Set the ``pred_instances`` of ``samples``, and return them."""
        for sample in samples:
            fields = make_candidates(sample.img_id, self.candidate_count)
            boxes, scores, labels = map(torch.from_numpy, fields)
            candidates = InstanceData(bboxes=boxes.float(), scores=scores.float(), labels=labels)
            sample.pred_instances = apply_nms(
                candidates, self.test_cfg['nms'], self.test_cfg['max_per_img']
            )
        return samples
