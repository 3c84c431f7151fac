"""Exports the RetinaNet of the ``onnx`` suite, with this package's NMS and with ONNX's."""

from __future__ import annotations

import numpy as np
import onnxruntime
import torch
from mmdet.models import BaseDetector
from mmdet.registry import MODELS
from torch import Tensor
from torchvision.ops import nms

from mmdet_diou.deploy.detector import INPUT_NAME, ExportableDetector, export_to_onnx
from mmdet_diou.tools.config.loading import load_config

from .harness import Workload


class _DetectorWithOnnxNMS(ExportableDetector):
    """The baseline for one image: ``NonMaxSuppression`` on boxes that are offset by class."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.detector.extract_feat(images)
        candidates = self.predictor.compute_candidates(features, self.image_shape)
        assert candidates.labels is not None
        boxes, scores, labels = candidates.boxes[0], candidates.scores[0], candidates.labels[0]
        offsets = labels.to(boxes)[:, None] * (max(self.image_shape) + 1)
        keep = nms(boxes + offsets, scores, 0.5)[: self.predictor.nms.max_num]
        return torch.cat([boxes, scores[:, None]], dim=1)[keep][None], labels[keep][None]


def build_retinanet(nms_cfg: dict) -> BaseDetector:
    """Build MMDetection's RetinaNet-R18 for COCO, with the same random weights at each call.

    Args:
        nms_cfg: Overrides of its ``nms`` dict.

    Returns:
        The detector. Its scores are near 0.5, so all 5,000 candidates enter NMS.
    """
    cfg = load_config(
        'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py', {'model.test_cfg.nms': nms_cfg}
    )
    torch.manual_seed(torch.initial_seed())
    return MODELS.build(cfg.model)


def export_workload(detector: BaseDetector, images: Tensor) -> Workload[np.ndarray]:
    """Export as ``mmdet-diou export`` does, and return a call that computes ``dets``."""
    module = ExportableDetector(detector, (images.shape[2], images.shape[3]))
    return _bind_session(export_to_onnx(module, images), images)


def export_workload_with_onnx_nms(detector: BaseDetector, images: Tensor) -> Workload[np.ndarray]:
    """Export the baseline, and return a call that computes ``dets``."""
    module = _DetectorWithOnnxNMS(detector, (images.shape[2], images.shape[3]))
    return _bind_session(export_to_onnx(module, images, dynamic_batch=False), images)


def _bind_session(model: bytes, images: Tensor) -> Workload[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=['CPUExecutionProvider'])
    return lambda: session.run(None, {INPUT_NAME: images.numpy()})[0]
