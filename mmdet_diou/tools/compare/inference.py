"""Runs a detector without its NMS, and checks that a later NMS reproduces its predictions."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from mmdet.models import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmdet.utils import ConfigType
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.runner import autocast
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_diou.models.dense_heads import IoUYOLOV3Head
from mmdet_diou.models.head_capabilities import get_head_capabilities
from mmdet_diou.postprocess import apply_nms
from mmdet_diou.tools.checkpoint import load_weights
from mmdet_diou.tools.config.inspection import find_detector, find_nms_test_cfg, find_output_head
from mmdet_diou.tools.errors import Reason, UsageError

from .forward_reuse import reuse_forward_outputs
from .image_loader import IMAGE_INDEX_KEY

_UNLIMITED_MAX_PER_IMG = 2**31 - 1
_CHECK_NMS = dict(type='greedy_nms', iou_threshold=0.5)
# By field, the absolute difference up to which two predictions count as equal
_TOLERANCES = dict(bboxes=0.01, scores=1e-5, labels=0)


class ImagePrediction(NamedTuple):
    """The output of a detector for one image, before NMS.

    Attributes:
        image_index: The index into the dataset.
        candidates: ``bboxes``, ``scores``, ``labels`` and optionally ``embeddings``, on the CPU.
        clip_shape: The height and width to which the head clips its boxes after NMS, if it does.
    """

    image_index: int
    candidates: InstanceData
    clip_shape: tuple[int, ...] | None


class CandidatePredictor:
    """Predicts the boxes that a detector passes to its NMS.

    Args:
        cfg: The config of the detector.
        weights: Its state dict.
        device: The device to run it on.

    Attributes:
        total_seconds: The inference time so far, without that of the checks.

    Raises:
        UsageError: If the device is unavailable, the detector is unsupported, or ``weights`` do
            not match it.
    """

    def __init__(self, cfg: Config, weights: dict[str, Tensor], device: torch.device) -> None:
        _check_device_is_available(device)
        self.total_seconds = 0.0
        model = self._model = _build_detector(cfg, weights).to(device)
        self._head = model.roi_head if getattr(model, 'with_roi_head', False) else model.bbox_head
        # The head may have a copy of the detector's node, and the NMS guard requires equal ones.
        self._test_cfgs = [self._head.test_cfg]
        if detector_test_cfg := getattr(model, 'test_cfg', None):
            stage_key = find_nms_test_cfg(find_detector(cfg)).key_path[-1]
            self._test_cfgs.append(detector_test_cfg.get(stage_key, detector_test_cfg))
        self._clips_to_image = isinstance(self._head, IoUYOLOV3Head) and self._head.clip_to_image
        self._max_per_img = get_max_per_img(cfg)
        self._autocast_device = device.type if uses_autocast(cfg) else None

    @torch.no_grad()
    def predict_batch(self, batch: dict) -> list[ImagePrediction]:
        """Predict the candidates of a batch.

        Args:
            batch: A batch of ``ImageLoader``.

        Returns:
            The prediction for each image.

        Raises:
            UsageError: If NMS on the candidates does not give the detector's own predictions.
        """
        with reuse_forward_outputs(self._model):
            start_time = time.perf_counter()
            samples = self._run_detector(batch, dict(type='keep_all'), None, False)
            predictions = [
                ImagePrediction(
                    sample.get(IMAGE_INDEX_KEY),
                    _extract_instances(sample),
                    tuple(map(int, sample.ori_shape[:2])) if self._clips_to_image else None,
                )
                for sample in samples
            ]
            self.total_seconds += time.perf_counter() - start_time
            samples = self._run_detector(batch, _CHECK_NMS, self._max_per_img, self._clips_to_image)
        for prediction, sample in zip(predictions, samples):
            self._check_nms_is_last_step(prediction, sample)
        return predictions

    def _run_detector(
        self, batch: dict, nms_cfg: ConfigType, max_per_img: int | None, clip_to_image: bool
    ) -> list[DetDataSample]:
        for test_cfg in self._test_cfgs:
            test_cfg.nms = nms_cfg  # `update` would merge it with the previous dict
            test_cfg.max_per_img = max_per_img or _UNLIMITED_MAX_PER_IMG
        if self._clips_to_image:
            self._head.clip_to_image = clip_to_image
        with autocast(self._autocast_device) if self._autocast_device else nullcontext():
            return self._model.test_step(copy.deepcopy(batch))

    def _check_nms_is_last_step(self, prediction: ImagePrediction, sample: DetDataSample) -> None:
        expected = _extract_instances(sample)
        actual = apply_nms(prediction.candidates, _CHECK_NMS, self._max_per_img)
        actual.bboxes = clip_boxes(actual.bboxes, prediction.clip_shape)
        if len(actual) != len(expected) or not all(
            torch.allclose(actual[name], expected[name], atol=tolerance)
            for name, tolerance in _TOLERANCES.items()
        ):
            raise UsageError(
                Reason.UNSUPPORTED_DETECTOR,
                f'model.type={type(self._model).__name__!r} changes its boxes or scores after NMS '
                f'in {sample.get("img_path", "a test image")}, for example by voting, refinement '
                'or clipping; evaluate each NMS with `mim test` instead',
            )


def clip_boxes(boxes: Tensor, clip_shape: Sequence[int] | None) -> Tensor:
    """Clip ``(N, 4)`` boxes to a height and a width, unless ``clip_shape`` is ``None``."""
    if clip_shape is None:
        return boxes
    height, width = clip_shape
    return boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))


def get_max_per_img(cfg: Config) -> int | None:
    """Get the maximum number of detections per image that a detector returns.

    Args:
        cfg: The config of the detector.

    Returns:
        ``max_per_img``, or ``None`` if it is unset, not positive, or ignored by the head.

    Raises:
        UsageError: If the detector's NMS is not configurable.
    """
    detector = find_detector(cfg)
    max_per_img = find_nms_test_cfg(detector).cfg.get('max_per_img') or 0
    is_ignored = get_head_capabilities(find_output_head(detector).cls).ignores_max_per_img
    return None if is_ignored or max_per_img < 1 else max_per_img


def uses_autocast(cfg: Config) -> bool:
    """Check whether the test loop of a config runs in mixed precision."""
    return bool((cfg.get('test_cfg') or {}).get('fp16'))


def parse_device(name: str | None) -> torch.device:
    """Parse the value of ``--device``.

    Args:
        name: A PyTorch device name, or ``None`` for a GPU if there is one.

    Returns:
        The device, which may be unavailable.

    Raises:
        UsageError: If ``name`` is not a device name.
    """
    try:
        return torch.device(name or get_device())
    except RuntimeError as error:
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'--device {name} is not a PyTorch device; use a name such as cpu, cuda or cuda:1',
        ) from error


def _check_device_is_available(device: torch.device) -> None:
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # the type depends on the backend
        cause = str(error).partition('\n')[0].partition('. ')[0]
        raise UsageError(
            Reason.INVALID_ARGUMENT, f'--device {device} is unavailable ({cause}); use --device cpu'
        ) from error


def _build_detector(cfg: Config, weights: dict[str, Tensor]) -> BaseDetector:
    detector = find_detector(cfg)
    if detector.key_path != ('model',):
        raise UsageError(
            Reason.UNSUPPORTED_DETECTOR,
            f'model.type={cfg.model.type!r} wraps a detector; '
            'use a config whose model is its model.detector',
        )
    has_mask_head = detector.cfg.keys() & {'mask_head', 'panoptic_fusion_head'}
    if (
        has_mask_head
        or get_head_capabilities(find_output_head(detector).cls).predicts_masks_with_boxes
    ):
        raise UsageError(
            Reason.UNSUPPORTED_DETECTOR,
            f'{detector.format_type()} is unsupported: '
            'it would predict a mask for every box before NMS',
        )
    model = revert_sync_batchnorm(MODELS.build(copy.deepcopy(cfg.model)))
    load_weights(model, weights)
    if getattr(model, 'with_roi_head', False):
        model.roi_head.mask_head = None  # only the boxes are evaluated
    return model.eval()


def _extract_instances(sample: DetDataSample) -> InstanceData:
    pred_instances = sample.pred_instances
    instances = InstanceData(
        bboxes=get_box_tensor(pred_instances.bboxes).float().cpu(),
        scores=pred_instances.scores.float().cpu(),
        labels=pred_instances.labels.long().cpu(),
    )
    if 'embeddings' in pred_instances:
        instances.embeddings = pred_instances.embeddings.float().cpu()
    return instances
