"""Soft suppression against mmcv's Soft-NMS, which always runs on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from mmcv.ops import batched_nms
from torch import Tensor

from mmdet_diou import ops

from .harness import BenchmarkCase, BenchmarkOptions, Workload, skip_output_check
from .inputs import Candidates, make_clustered_boxes, make_identical_boxes


def generate_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``soft-nms`` suite.

    Args:
        options: Provides the device of the inputs.

    Yields:
        ``soft_iou_nms`` against mmcv, then the default of ``adapt --nms feature`` against the same.
    """
    inputs = [
        ('30 boxes', make_clustered_boxes(30), None),
        ('300 boxes', make_clustered_boxes(300), None),
        ('5,000 boxes, 80 classes, keep 100', make_clustered_boxes(5000, 80), 100),
        ('5,000 boxes, 1 class, keep 1,000', make_clustered_boxes(5000), 1000),
        ('12,345 boxes, 7 classes', make_clustered_boxes(12_345, 7), None),
        ('1,000 identical boxes', make_identical_boxes(1000), None),
    ]
    inputs = [(name, boxes.to(options.device), max_num) for name, boxes, max_num in inputs]
    for name, candidates, max_num in inputs:
        yield BenchmarkCase(
            f'soft_iou_nms, {name}',
            partial(_run_soft_iou_nms, candidates, max_num),
            _build_baselines(candidates, max_num),
            # mmcv's class offsets round the coordinates.
            partial(torch.testing.assert_close, rtol=0.01, atol=1e-4),
        )
    for name, candidates, max_num in inputs[1:4]:
        yield BenchmarkCase(
            f'soft_feature_nms and vote_boxes, {name}',
            partial(_run_soft_feature_nms_with_voting, candidates, max_num),
            _build_baselines(candidates, max_num),
            skip_output_check,
        )


def _run_soft_iou_nms(candidates: Candidates, max_num: int | None) -> Tensor:
    boxes, scores, labels = candidates[:3]
    return ops.soft_iou_nms(boxes, scores, labels=labels, max_num=max_num)[1]


def _run_soft_feature_nms_with_voting(candidates: Candidates, max_num: int | None) -> Tensor:
    boxes, scores, labels, embeddings = candidates[:4]
    keep, _ = ops.soft_feature_nms(boxes, scores, embeddings, labels=labels, max_num=max_num)
    return ops.vote_boxes(boxes, scores, keep, labels=labels)


def _build_baselines(candidates: Candidates, max_num: int | None) -> dict[str, Workload[Tensor]]:
    """Bind mmcv's two ways to handle classes: coordinate offsets, and one call for each class."""
    return {
        name: partial(_run_mmcv_soft_nms, candidates, max_num, split_thr)
        for name, split_thr in [('mmcv', 10**9), ('mmcv, by class', 0)]
    }


def _run_mmcv_soft_nms(candidates: Candidates, max_num: int | None, split_thr: int) -> Tensor:
    nms_cfg = dict(type='soft_nms', method='gaussian', split_thr=split_thr)
    dets, _ = batched_nms.__wrapped__(*candidates[:3], nms_cfg)
    return dets[:max_num, 4]
