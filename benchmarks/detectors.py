"""Whole ResNet-50 detectors with random weights: against the unmodified config, and the tower."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from mmdet.models import BaseDetector
from mmdet.structures import SampleList
from torch import Tensor

from .harness import BenchmarkCase, BenchmarkOptions, skip_output_check
from .models import (
    CIOU_OVERRIDES,
    FASTER_RCNN,
    FEATURE_NMS_OVERRIDES,
    PAD_SHAPE,
    RETINANET,
    Overrides,
    build_detector,
    make_data_sample,
)

_OVERRIDES: dict[tuple[str, str], Overrides] = {
    ('RetinaNet', RETINANET): {**CIOU_OVERRIDES, 'test_cfg.nms.type': 'diou_nms'},
    ('Faster R-CNN', FASTER_RCNN): {
        **{f'roi_head.{key}': value for key, value in CIOU_OVERRIDES.items()},
        **{
            f'{key}.nms.type': 'diou_nms'
            for key in ('train_cfg.rpn_proposal', 'test_cfg.rpn', 'test_cfg.rcnn')
        },
    },
}


def generate_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``detectors`` suite.

    Args:
        options: Its ``device`` selects the batch sizes: 1 on the CPU, otherwise 1 and 8.

    Yields:
        Inference, and a forward and backward pass, with the CIoU loss and DIoU-NMS, against the
        unmodified config with the same weights. RetinaNet then has ``nms_pre`` candidates on every
        level.
    """
    for (name, config), overrides in _OVERRIDES.items():
        model = build_detector(config, overrides, options.device)
        baseline = build_detector(config, {}, options.device)
        baseline.load_state_dict(model.state_dict())
        for batch_size in (1,) if options.device.type == 'cpu' else (1, 8):
            batch = _make_batch(batch_size, options.device)
            for step_name, run_step in _STEPS.items():
                yield BenchmarkCase(
                    f'{name}, {step_name}, batch {batch_size}',
                    partial(run_step, model, *batch),
                    {'unmodified config': partial(run_step, baseline, *batch)},
                    skip_output_check,
                )


def generate_tower_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``tower`` suite, which times RetinaNet on one image.

    Args:
        options: Provides the device.

    Yields:
        A training step and an inference of the FeatureNMS detector, each against the detector
        without a tower and against the tower's dense output. In the first comparison, a speedup
        below 1 is the cost of the tower.
    """
    # An untrained model has nms_pre = 1,000 candidates on every level, the tower's worst case.
    model, dense_model = (
        build_detector(RETINANET, FEATURE_NMS_OVERRIDES, options.device) for _ in range(2)
    )
    forward = dense_model.bbox_head.forward
    dense_model.bbox_head.forward = lambda features, deferred: forward(features)
    baselines = {
        'no tower': build_detector(RETINANET, {'test_cfg.nms.type': 'greedy_nms'}, options.device),
        'dense embedding maps': dense_model,
    }
    batch = _make_batch(1, options.device)
    for step_name, run_step in _STEPS.items():
        for name, baseline in baselines.items():
            yield BenchmarkCase(
                f'FeatureNMS RetinaNet, {step_name}',
                partial(run_step, model, *batch),
                {name: partial(run_step, baseline, *batch)},
                skip_output_check,
            )


def _make_batch(batch_size: int, device: torch.device) -> tuple[Tensor, SampleList]:
    images = torch.randn(batch_size, 3, *PAD_SHAPE, device=device)
    return images, [make_data_sample(device) for _ in range(batch_size)]


def _run_training_step(model: BaseDetector, images: Tensor, samples: SampleList) -> None:
    model.parse_losses(model.train()(images, samples, mode='loss'))[0].backward()


@torch.no_grad()
def _run_inference(model: BaseDetector, images: Tensor, samples: SampleList) -> None:
    if model.training:  # the call visits every module
        model.eval()
    model(images, samples, mode='predict')


_STEPS = {'inference': _run_inference, 'training step': _run_training_step}
