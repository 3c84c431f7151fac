"""Adds NMS and box voting to a graph that PyTorch is recording.

Each function has the signature of its counterpart in ``execution.py``. Only types and shapes can be
checked here. A custom operator checks the values when it runs; an ONNX graph does not.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import execution, onnx_export, operators
from .backends.dispatch import is_compiling
from .backends.interface import DecayRule, SuppressionRule
from .nms_input import RuleInput, check_keep, check_nms_shapes, validate_max_num


def is_recording() -> bool:
    """Return whether ``torch.compile``, ``torch.export`` or a tracer is running the caller."""
    return is_compiling() or torch._C._is_tracing()


def record_nms(
    rule: SuppressionRule,
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    rule_input: RuleInput | None,
    max_num: int | None,
) -> Tensor:
    """Record greedy suppression with ``rule``."""
    return _record_suppression(rule, boxes, scores, labels, rule_input, max_num)


def record_soft_nms(
    rule: DecayRule,
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    rule_input: RuleInput | None,
    max_num: int | None,
) -> tuple[Tensor, Tensor]:
    """Record soft suppression with ``rule``."""
    return _record_suppression(rule, boxes, scores, labels, rule_input, max_num)


def record_voting(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, keep: Tensor, iou_threshold: float
) -> Tensor:
    """Record box voting."""
    _check_tensors(boxes, scores, labels, None)
    check_keep(keep, boxes)
    if torch.onnx.is_in_onnx_export():
        return onnx_export.export_voting(boxes, scores, labels, keep, iou_threshold)
    if not operators.IS_SUPPORTED:
        return _run_outside_graph(execution.run_voting, boxes, scores, labels, keep, iou_threshold)
    return torch.ops.mmdet_diou.vote_boxes.default(boxes, scores, labels, keep, iou_threshold)


def _record_suppression(
    rule: SuppressionRule | DecayRule,
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    rule_input: RuleInput | None,
    max_num: int | None,
) -> Any:
    _check_tensors(boxes, scores, labels, rule_input)
    max_num = validate_max_num(max_num)
    features = None if rule_input is None else rule_input.values
    if torch.onnx.is_in_onnx_export():
        return onnx_export.export_nms(rule, boxes, scores, labels, features, max_num)
    is_soft = isinstance(rule, DecayRule)
    if not operators.IS_SUPPORTED:
        run = execution.run_soft_nms if is_soft else execution.run_nms
        return _run_outside_graph(run, rule, boxes, scores, labels, rule_input, max_num)
    operator = torch.ops.mmdet_diou.soft_nms if is_soft else torch.ops.mmdet_diou.nms
    return operator.default(boxes, scores, labels, features, rule[0], list(rule[1:]), max_num)


def _check_tensors(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, rule_input: RuleInput | None
) -> None:
    if not torch.jit.is_tracing():
        check_nms_shapes(boxes, scores, labels, rule_input)
    elif torch.onnx.is_in_onnx_export():
        with warnings.catch_warnings():  # the tracer warns of every comparison of sizes
            warnings.simplefilter('ignore', torch.jit.TracerWarning)
            check_nms_shapes(boxes, scores, labels, rule_input)
    else:
        raise RuntimeError(
            'torch.jit.trace cannot record NMS; use torch.export or torch.onnx.export'
        )


def _run_outside_graph(function: Callable, *arguments: Any) -> Any:
    """Break the graph and call ``function``. Where a break is an error, this gives its message."""
    from torch._dynamo.comptime import comptime

    comptime(
        lambda context: context.graph_break(
            "mmdet_diou's NMS requires torch 2.4 or later under fullgraph=True or torch.export"
        )
    )
    return torch._dynamo.disable(function)(*arguments)
