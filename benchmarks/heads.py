"""Prediction through the heads of MMDetection's configs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from mmdet.utils import InstanceList
from torch import Tensor

from .harness import BenchmarkCase, BenchmarkOptions, Workload, skip_output_check
from .inputs import make_clustered_boxes
from .models import (
    FASTER_RCNN,
    FEATURE_NMS_OVERRIDES,
    GFL,
    IMG_META,
    PAD_SHAPE,
    RETINANET,
    RETINANET_STRIDES,
    YOLOX,
    Overrides,
    build_head,
)

_RPN_STRIDES = (4, 8, 16, 32, 64)


def generate_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``heads`` suite, which times ``predict_by_feat`` on random head outputs.

    Args:
        options: Its ``device`` selects the batch sizes: 1 on the CPU, otherwise 1 and 8.

    Yields:
        Dense heads and the RoI head with this package's NMS, against the same head with mmcv's.
    """
    for batch_size in (1,) if options.device.type == 'cpu' else (1, 8):
        for case in _generate_head_cases(options.device, batch_size):
            yield replace(case, name=f'{case.name}, batch {batch_size}')


def _generate_head_cases(device: torch.device, batch_size: int) -> Iterator[BenchmarkCase]:
    img_metas = [IMG_META] * batch_size

    def make_maps(
        channels: int,
        mean: float,
        std: float,
        strides: Sequence[int] = RETINANET_STRIDES,
        shape: Sequence[int] = PAD_SHAPE,
    ) -> list[Tensor]:
        sizes = [[math.ceil(side / stride) for side in shape] for stride in strides]
        return [
            torch.randn(batch_size, channels, *size, device=device) * std + mean for size in sizes
        ]

    def bind_dense_head(
        config: str, head_name: str, outputs: Sequence[list[Tensor]], overrides: Overrides
    ) -> Workload[InstanceList]:
        head = build_head(config, head_name, overrides, device)
        return partial(head.predict_by_feat, *outputs, batch_img_metas=img_metas, rescale=True)

    def build_dense_case(name: str, config: str, *outputs: list[Tensor]) -> BenchmarkCase:
        bind_head = partial(bind_dense_head, config, 'bbox_head', outputs)
        return _build_head_case(name, bind_head, 'test_cfg.nms.type')

    deltas = make_maps(36, 0, 0.2)
    for candidate_count, mean in [('500', -6.95), ('20,000', -5.97), ('1 million', -4.48)]:
        name = f'RetinaNet, about {candidate_count} scores above 0.05'
        yield build_dense_case(name, RETINANET, make_maps(720, mean, 1), deltas)
    logits = make_maps(720, -5.97, 1)
    embeddings = make_maps(288, 0, 1)
    yield BenchmarkCase(
        'FeatureNMS RetinaNet, about 20,000',
        bind_dense_head(
            RETINANET, 'bbox_head', (logits, deltas, embeddings), FEATURE_NMS_OVERRIDES
        ),
        {'built-in head': bind_dense_head(RETINANET, 'bbox_head', (logits, deltas), {})},
        skip_output_check,
    )
    yield build_dense_case('GFL, about 2,000', GFL, make_maps(80, -6, 1), make_maps(68, 0, 1))
    yolox_outputs = [
        make_maps(*distribution, RETINANET_STRIDES[:3], (640, 640))
        for distribution in [(80, -4, 1), (4, 0.5, 0.5), (1, -6.5, 2.5)]
    ]
    yield build_dense_case('YOLOX at 640×640, about 1,000', YOLOX, *yolox_outputs)
    rpn_outputs = make_maps(3, -3, 2, _RPN_STRIDES), make_maps(12, 0, 0.2, _RPN_STRIDES)
    yield _build_head_case(
        'RPN',
        partial(bind_dense_head, FASTER_RCNN, 'rpn_head', rpn_outputs),
        'test_cfg.rpn.nms.type',
    )

    rois = torch.nn.functional.pad(make_clustered_boxes(1000).boxes / 2, (1, 0)).to(device)
    roi_logits = torch.randn(1000, 81, device=device) * 2
    roi_deltas = torch.randn(1000, 320, device=device)

    def bind_roi_head(overrides: Overrides) -> Workload[InstanceList]:
        head = build_head(FASTER_RCNN, 'roi_head', overrides, device)
        batch_inputs = [[tensor] * batch_size for tensor in (rois, roi_logits, roi_deltas)]
        return partial(head.bbox_head.predict_by_feat, *batch_inputs, img_metas, head.test_cfg)

    yield _build_head_case('RoI head', bind_roi_head, 'test_cfg.rcnn.nms.type')


def check_detections(actual: InstanceList, expected: InstanceList) -> None:
    """Check that two batches of detections have the same boxes, in any order.

    Up to 1 % may differ, because scores can tie and mmcv's class offsets round the coordinates.

    Args:
        actual: The detections of each image with ``greedy_nms``.
        expected: The detections of each image with mmcv's NMS.

    Raises:
        AssertionError: If an image has no detections, or too many differ.
    """
    for actual_image, expected_image in zip(actual, expected):
        assert len(actual_image) > 0
        assert abs(len(actual_image) - len(expected_image)) <= 0.01 * len(expected_image)
        differences = (actual_image.bboxes[:, None] - expected_image.bboxes).abs().amax(dim=2)
        assert (differences.amin(dim=1) < 1e-3).float().mean() >= 0.99


def _build_head_case(
    name: str, bind_head: Callable[[Overrides], Workload[InstanceList]], nms_type_key: str
) -> BenchmarkCase:
    """Time ``diou_nms``, but check with ``greedy_nms``, whose result equals the baseline's."""
    greedy_detections = bind_head({nms_type_key: 'greedy_nms'})()
    return BenchmarkCase(
        name,
        bind_head({nms_type_key: 'diou_nms'}),
        {'built-in head': bind_head({})},
        lambda _, baseline_detections: check_detections(greedy_detections, baseline_detections),
    )
