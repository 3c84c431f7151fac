"""NMS under ``torch.compile`` against an eager call, and in ONNX Runtime against ONNX's own NMS."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from mmdet_diou import ops
from mmdet_diou.ops import operators

from .harness import BenchmarkCase, BenchmarkOptions
from .inputs import make_clustered_boxes


def generate_compile_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``compile`` suite, which is empty if torch is too old for the operators.

    Args:
        options: Provides the device.

    Yields:
        A function that only calls an NMS, compiled with ``fullgraph=True``, against itself.
    """
    if not operators.IS_SUPPORTED:
        return
    inputs: list[tuple[Callable, int, int, int | None]] = [
        (ops.diou_nms, 5000, 80, 100),
        (ops.diou_nms, 5000, 1, 1000),
        (ops.diou_nms, 30_000, 1, None),
        (ops.soft_iou_nms, 5000, 1, 1000),
    ]
    for nms, box_count, class_count, max_num in inputs:
        boxes, scores, labels, *_ = make_clustered_boxes(box_count, class_count).to(options.device)
        arguments = nms, boxes, scores, labels if class_count > 1 else None, max_num
        classes = f'{class_count} classes' if class_count > 1 else '1 class'
        limit = f', keep {max_num:,}' if max_num else ''
        torch.compiler.reset()
        yield BenchmarkCase(
            f'Compiled {nms.__name__}, {box_count:,} boxes, {classes}{limit}',
            partial(torch.compile(_call_nms, fullgraph=True), *arguments),
            {'eager call': partial(_call_nms, *arguments)},
            torch.testing.assert_close,
        )


def _call_nms(
    nms: Callable, boxes: Tensor, scores: Tensor, labels: Tensor | None, max_num: int | None
) -> object:
    return nms(boxes, scores, labels=labels, max_num=max_num)


def generate_onnx_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``onnx`` suite, which is empty on a GPU or without ONNX Runtime.

    Args:
        options: Provides the device.

    Yields:
        An exported RetinaNet-R18 with each of three NMS types, against the same network and
        candidate selection followed by ``NonMaxSuppression``.
    """
    if options.device.type != 'cpu' or find_spec('onnxruntime') is None:
        return
    from .onnx_detector import build_retinanet, export_workload, export_workload_with_onnx_nms

    images = torch.randn(1, 3, 800, 800)
    run_baseline = export_workload_with_onnx_nms(build_retinanet(dict(type='greedy_nms')), images)
    nms_cfgs: dict[str, dict] = {
        'greedy_nms': dict(type='greedy_nms'),
        'diou_nms': dict(type='diou_nms'),
        'soft_feature_nms and voting': dict(type='soft_feature_nms', vote_iou_threshold=0.6),
    }
    for name, nms_cfg in nms_cfgs.items():
        yield BenchmarkCase(
            f'ONNX Runtime, RetinaNet-R18 at 800×800, {name}',
            export_workload(build_retinanet(nms_cfg), images),
            {'NonMaxSuppression': run_baseline},
            _check_same_scores if name == 'greedy_nms' else _check_same_best_score,
        )


def _check_same_scores(dets: np.ndarray, baseline_dets: np.ndarray) -> None:
    np.testing.assert_allclose(dets[..., 4], baseline_dets[..., 4], atol=1e-5)


def _check_same_best_score(dets: np.ndarray, baseline_dets: np.ndarray) -> None:
    assert (dets[..., 4] > 0).all()  # the loop has run every step
    _check_same_scores(dets[:, :1], baseline_dets[:, :1])
