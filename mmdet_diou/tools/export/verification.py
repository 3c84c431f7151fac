"""Compares an exported model in ONNX Runtime with the detector's own prediction in PyTorch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from mmdet_diou.deploy.detector import INPUT_NAME, OUTPUT_NAMES
from mmdet_diou.deploy.nms import PADDING_LABEL

BOX_TOLERANCE = 0.05  # in pixels
SCORE_TOLERANCE = 1e-3
_RELATIVE_BOX_TOLERANCE = 1e-3  # of the longer side, in addition
_TIE_TOLERANCE = 1e-4
_ATTEMPT_COUNT = 3
_NOISE_STD = 0.02  # relative to the standard deviation of the image


class Detections(NamedTuple):
    """The detections of one image, by descending score.

    Attributes:
        dets: Boxes and scores, shape ``(K, 5)``.
        labels: Shape ``(K,)``.
    """

    dets: Tensor
    labels: Tensor


class MatchResult(NamedTuple):
    """The result of a comparison.

    Attributes:
        matched_count: The number of PyTorch's detections that ONNX Runtime returns too.
        unmatched_count: The number of detections that only one of the two returns.
    """

    matched_count: int
    unmatched_count: int


@torch.no_grad()
def predict_with_pytorch(detector: BaseDetector, images: Tensor) -> list[Detections]:
    """Run a detector's own prediction on normalized images of shape ``(B, 3, H, W)``."""
    shape = tuple(images.shape[2:])
    meta = dict(img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0))
    samples = detector(images, [DetDataSample(metainfo=meta) for _ in images], mode='predict')
    return [
        Detections(torch.cat([get_box_tensor(item.bboxes), item.scores[:, None]], 1), item.labels)
        for item in (sample.pred_instances for sample in samples)
    ]


def match_detections(actual: Detections, expected: Detections, max_num: int) -> MatchResult:
    """Match detections by label, box and score. Their order is ignored, as it depends on rounding.

    Args:
        actual: The detections of ONNX Runtime, without padding.
        expected: Those of PyTorch.
        max_num: The number of output rows. If both fill them, a detection that ties with the last
            score need not match.

    Returns:
        The counts.
    """
    expected = Detections(expected.dets[:max_num], expected.labels[:max_num])
    sizes = (expected.dets[:, 2:4] - expected.dets[:, :2]).abs().amax(dim=1, keepdim=True)
    tolerances = (BOX_TOLERANCE + _RELATIVE_BOX_TOLERANCE * sizes).repeat(1, 5)
    tolerances[:, 4] = SCORE_TOLERANCE
    is_match = ((actual.dets[:, None] - expected.dets).abs() <= tolerances).all(dim=2)
    is_match &= actual.labels[:, None] == expected.labels
    is_expected_matched = is_match.any(dim=0)
    unmatched_scores = torch.cat(
        [actual.dets[~is_match.any(dim=1), 4], expected.dets[~is_expected_matched, 4]]
    )
    if len(actual.dets) == len(expected.dets) == max_num:
        is_tied = (unmatched_scores - expected.dets[-1, 4]).abs() <= _TIE_TOLERANCE
        unmatched_scores = unmatched_scores[~is_tied]
    unmatched_count = max(len(unmatched_scores), abs(len(actual.dets) - len(expected.dets)))
    return MatchResult(int(is_expected_matched.sum()), unmatched_count)


def compare_with_pytorch(model: bytes, detector: BaseDetector, images: Tensor) -> MatchResult:
    """Run an exported model in ONNX Runtime, and compare its detections with PyTorch's.

    Rounding can move an IoU or a score across a threshold. After a mismatch, the comparison is
    therefore repeated with a little noise added to the image, which an incorrect graph still fails.

    Args:
        model: The serialized ONNX model.
        detector: The detector that it was exported from.
        images: One normalized image, shape ``(1, 3, H, W)``.

    Returns:
        The result of the first attempt without a mismatch, or else of the last one.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors only
    session = onnxruntime.InferenceSession(model, options, providers=['CPUExecutionProvider'])
    generator = torch.Generator().manual_seed(0)
    for _ in range(_ATTEMPT_COUNT):
        outputs = session.run(list(OUTPUT_NAMES), {INPUT_NAME: images.numpy()})
        dets, labels = (torch.from_numpy(output[0]) for output in outputs)
        is_kept = labels != PADDING_LABEL
        (expected,) = predict_with_pytorch(detector, images)
        result = match_detections(Detections(dets[is_kept], labels[is_kept]), expected, len(dets))
        if result.unmatched_count == 0:
            break
        noise_std = _NOISE_STD * max(float(images.std()), 1.0)
        images = images + noise_std * torch.randn(images.shape, generator=generator)
    return result
