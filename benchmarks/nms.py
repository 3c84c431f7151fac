"""DIoU-NMS against the greedy NMS of other libraries, which does less work for each pair."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from mmdet_diou import ops
from mmdet_diou.ops.backends import eager
from mmdet_diou.ops.backends.interface import NMSInput, SuppressionRule
from mmdet_diou.ops.formulas.geometry import DIOU_RULE

from .harness import BenchmarkCase, BenchmarkOptions, Workload, skip_output_check
from .inputs import (
    Candidates,
    make_boxes_with_outlier,
    make_clustered_boxes,
    make_disjoint_boxes,
    make_identical_boxes,
)

IOU_THRESHOLD = 0.5


def generate_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``nms`` suite.

    Args:
        options: Its ``device`` selects the input sizes.

    Yields:
        DIoU-NMS against other libraries. On the CPU, also the other NMS types and a ten times
        larger input against ``diou_nms``.
    """
    if options.device.type == 'cuda':
        for box_count in (1000, 10_000, 100_000):
            candidates = make_clustered_boxes(box_count, 80).to(options.device)
            yield build_nms_case(f'{box_count:,} boxes, 80 classes, keep 100', candidates, 100)
            yield build_nms_case(f'{box_count:,} boxes, 80 classes', candidates)
        return

    typical_inputs = [
        ('300 boxes', make_clustered_boxes(300), None),
        ('5,000 boxes, 80 classes, keep 100', make_clustered_boxes(5000, 80), 100),
        ('5,000 boxes, 1 class, keep 1,000', make_clustered_boxes(5000), 1000),
        ('30,000 boxes, 1 class', make_clustered_boxes(30_000), None),
    ]
    for name, candidates, max_num in typical_inputs:
        yield build_nms_case(name, candidates, max_num)
    yield build_nms_case('30 boxes', make_clustered_boxes(30))
    yield build_nms_case('12,345 boxes, 7 classes', make_clustered_boxes(12_345, 7))
    yield build_nms_case(
        '10,000 boxes, 1,203 classes, keep 300', make_clustered_boxes(10_000, 1203), 300
    )
    yield build_nms_case('10,000 disjoint boxes', make_disjoint_boxes(10_000))
    yield build_nms_case('10,000 identical boxes', make_identical_boxes(10_000))
    yield build_nms_case('10,000 boxes, one of them huge', make_boxes_with_outlier(10_000))

    for name, candidates, max_num in typical_inputs:
        baselines = {'diou_nms': _bind_nms(ops.diou_nms, candidates, max_num)}
        feature_nms = _bind_nms(ops.feature_nms, candidates, max_num, candidates.embeddings)
        adaptive_nms = _bind_nms(ops.adaptive_nms, candidates, max_num, candidates.density)
        yield BenchmarkCase(f'feature_nms, {name}', feature_nms, baselines, skip_output_check)
        yield BenchmarkCase(f'adaptive_nms, {name}', adaptive_nms, baselines, skip_output_check)
    yield BenchmarkCase(
        '300,000 boxes, 1 class',
        _bind_nms(ops.diou_nms, make_clustered_boxes(300_000), None),
        {'diou_nms on 30,000': _bind_nms(ops.diou_nms, typical_inputs[-1][1], None)},
        skip_output_check,
    )


def build_nms_case(name: str, candidates: Candidates, max_num: int | None = None) -> BenchmarkCase:
    """Build a case of ``ops.diou_nms`` against the NMS of each installed library.

    The output of ``diou_nms`` is checked against the eager backend, and that of each baseline
    against ``ops.greedy_nms``.

    Args:
        name: A description of the input.
        candidates: The input.
        max_num: The maximum number of boxes to keep.

    Returns:
        The case.
    """
    greedy_keep = set(_bind_nms(ops.greedy_nms, candidates, max_num)().tolist())
    eager_keep = eager.run_nms(
        SuppressionRule(DIOU_RULE, IOU_THRESHOLD),
        NMSInput(candidates.boxes, candidates.scores, candidates.labels, None),
        max_num or len(candidates.boxes),
    )

    def check_outputs(keep: Tensor, baseline_keep: Tensor) -> None:
        torch.testing.assert_close(keep, eager_keep)
        # Class offsets round the coordinates, which moves a few pairs across the threshold.
        assert len(greedy_keep ^ set(baseline_keep.tolist())) <= 0.02 * len(greedy_keep)

    return BenchmarkCase(
        f'NMS, {name}',
        _bind_nms(ops.diou_nms, candidates, max_num),
        _build_baselines(candidates, max_num),
        check_outputs,
    )


def _bind_nms(
    function: Callable[..., Tensor],
    candidates: Candidates,
    max_num: int | None,
    *rule_inputs: Tensor,
) -> Workload[Tensor]:
    labels = candidates.labels if candidates.labels.any() else None
    return partial(
        function, candidates.boxes, candidates.scores, *rule_inputs, labels=labels, max_num=max_num
    )


def _build_baselines(candidates: Candidates, max_num: int | None) -> dict[str, Workload[Tensor]]:
    """Bind the NMS of each installed library. With one class, it runs faster without labels."""
    boxes, scores, labels = candidates[:3]
    is_single_class = not labels.any()
    baselines: dict[str, Workload[Tensor]] = {}
    if find_spec('mmdet'):
        from mmcv.ops import batched_nms

        original_batched_nms = batched_nms.__wrapped__
        nms_cfg = dict(type='nms', iou_threshold=IOU_THRESHOLD)

        def run_mmcv_nms() -> Tensor:
            _, keep = original_batched_nms(boxes, scores, labels, nms_cfg, is_single_class)
            return keep[:max_num]

        baselines['mmcv'] = run_mmcv_nms
    if find_spec('torchvision'):
        from torchvision import ops as vision_ops

        def run_torchvision_nms() -> Tensor:
            if is_single_class:
                return vision_ops.nms(boxes, scores, IOU_THRESHOLD)[:max_num]
            return vision_ops.batched_nms(boxes, scores, labels, IOU_THRESHOLD)[:max_num]

        baselines['torchvision'] = run_torchvision_nms
    if find_spec('powerboxes') and boxes.device.type == 'cpu':
        import powerboxes

        def run_powerboxes_nms(function: Callable[..., np.ndarray]) -> Tensor:
            # powerboxes takes arrays and no labels, so each class gets a coordinate offset.
            shifted = boxes if is_single_class else boxes + labels[:, None] * (boxes.max() + 1)
            keep = function(shifted.numpy(), scores.numpy().astype('float64'), IOU_THRESHOLD, 0.0)
            return torch.from_numpy(keep[:max_num].view('int64'))

        baselines['powerboxes'] = partial(run_powerboxes_nms, powerboxes.nms)
        baselines['powerboxes R-tree'] = partial(run_powerboxes_nms, powerboxes.rtree_nms)
    return baselines
