"""The MMDetection configs that the suites build, with random weights."""

from __future__ import annotations

from typing import Any

import torch
from mmdet.models import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.hub import get_config
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

import mmdet_diou  # noqa: F401  (registers the losses and the NMS types)

from .inputs import make_clustered_boxes

Overrides = dict[str, object]  # values for dotted keys of the `model` config

FASTER_RCNN = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
GFL = 'mmdet::gfl/gfl_r50_fpn_1x_coco.py'
RETINANET = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
YOLOX = 'mmdet::yolox/yolox_s_8xb8-300e_coco.py'
RETINANET_STRIDES = (8, 16, 32, 64, 128)
PAD_SHAPE = (800, 1344)
IMG_META = dict(img_shape=(800, 1333), pad_shape=PAD_SHAPE, scale_factor=(2.0, 2.0))
CIOU_OVERRIDES: Overrides = {
    'bbox_head.loss_bbox.type': 'mmdet_diou.CIoULoss',
    'bbox_head.reg_decoded_bbox': True,
}
FEATURE_NMS_OVERRIDES: Overrides = {
    'bbox_head.type': 'mmdet_diou.FeatureNMSRetinaHead',
    'test_cfg.nms.type': 'feature_nms',
}


def build_detector(config: str, overrides: Overrides, device: torch.device) -> BaseDetector:
    """Build the detector of ``config`` with ``overrides``, on ``device``."""
    init_default_scope('mmdet')
    cfg = get_config(config)
    cfg.merge_from_dict({f'model.{key}': value for key, value in overrides.items()})
    return MODELS.build(cfg.model).to(device)


def build_head(config: str, name: str, overrides: Overrides, device: torch.device) -> Any:
    """Build the submodule ``name`` of that detector, with a backbone that is quick to build."""
    if config != YOLOX:
        overrides = {**overrides, 'backbone.depth': 18, 'backbone.base_channels': 8}
    return build_detector(config, overrides, torch.device('cpu')).get_submodule(name).to(device)


def make_data_sample(device: torch.device) -> DetDataSample:
    """Make the annotation of an image of ``PAD_SHAPE`` with 20 objects."""
    sample = DetDataSample(metainfo=IMG_META)
    boxes = make_clustered_boxes(200).boxes[:20].to(device) / 2
    sample.gt_instances = InstanceData(bboxes=boxes, labels=boxes.new_zeros(20).long())
    return sample
