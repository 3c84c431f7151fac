"""Exports a single-stage detector, from a normalized batch of images to its detections."""

from __future__ import annotations

import io
from inspect import signature
from typing import Any

import torch
from mmdet.models import BaseDetector, SingleStageDetector
from torch import Tensor, nn

from .dense_head import DenseHeadPredictor
from .support import check_inherits_prediction

INPUT_NAME = 'input'
OUTPUT_NAMES = ('dets', 'labels')
DEFAULT_MAX_PER_IMG = 100  # as MMDeploy's keep_top_k


class ExportableDetector(nn.Module):
    """A detector whose ``forward`` includes candidate selection and NMS in an exportable form.

    Args:
        detector: A single-stage detector on the CPU. It is set to evaluation mode.
        image_shape: The height and width of the input, to which boxes are clipped.

    Raises:
        ValueError: If the detector, its head or its NMS cannot be exported.
    """

    def __init__(self, detector: BaseDetector, image_shape: tuple[int, int]) -> None:
        super().__init__()
        check_inherits_prediction(detector, [SingleStageDetector], ['predict'])
        self.detector = detector
        self.image_shape = image_shape
        self.predictor = DenseHeadPredictor(detector.bbox_head, DEFAULT_MAX_PER_IMG)
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ``dets`` and ``labels`` of normalized images of shape ``(B, 3, H, W)``."""
        return self.predictor(self.detector.extract_feat(images), self.image_shape)


def uses_torchscript_exporter() -> bool:
    """Return whether to use the TorchScript exporter, which is faster but absent in a new torch."""
    return hasattr(torch.jit, 'trace')


@torch.no_grad()
def export_to_onnx(module: nn.Module, images: Tensor, dynamic_batch: bool = True) -> bytes:
    """Export a module with the input and the outputs of ``ExportableDetector``.

    Args:
        module: The module, in evaluation mode.
        images: An example input, shape ``(1, 3, H, W)``.
        dynamic_batch: Accept any batch size. The height and width are always fixed.

    Returns:
        The serialized ONNX model.
    """
    options: dict[str, Any] = dict(input_names=[INPUT_NAME], output_names=list(OUTPUT_NAMES))
    if uses_torchscript_exporter():
        if 'dynamo' in signature(torch.onnx.export).parameters:
            options['dynamo'] = False
        if dynamic_batch:
            options['dynamic_axes'] = {name: {0: 'batch'} for name in (INPUT_NAME, *OUTPUT_NAMES)}
        file: Any = io.BytesIO()
        torch.onnx.export(module, (images,), file, opset_version=17, **options)
        return file.getvalue()
    if dynamic_batch:
        images = torch.cat([images, images])  # torch.export specializes a size of 1
        options['dynamic_shapes'] = ({0: 'batch'},)
    program = torch.onnx.export(module, (images,), opset_version=18, verbose=False, **options)
    assert program is not None
    return program.model_proto.SerializeToString()
