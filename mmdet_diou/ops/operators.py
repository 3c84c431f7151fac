"""Defines ``torch.ops.mmdet_diou``, the operators that stand for NMS in a recorded graph.

A program saved by ``torch.export`` refers to these schemas and to the values of ``rule_type`` and
``decay_type``, so they are part of the saved format.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmdet_diou.utils.validation import get_result_dtype

from . import execution
from .backends.interface import DecayRule, SuppressionRule
from .nms_input import RuleInput

IS_SUPPORTED = hasattr(torch.library, 'register_fake')  # since torch 2.4

_NMS_ARGUMENTS = (
    'Tensor boxes, Tensor scores, Tensor? labels, Tensor? features, int {}, float[] parameters, '
    'SymInt? max_num'
)


def _run_nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    features: Tensor | None,
    rule_type: int,
    parameters: list[float],
    max_num: int | None,
) -> Tensor:
    rule = SuppressionRule(rule_type, *parameters)
    return execution.run_nms(rule, boxes, scores, labels, _name_features(features), max_num)


def _run_soft_nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    features: Tensor | None,
    decay_type: int,
    parameters: list[float],
    max_num: int | None,
) -> tuple[Tensor, Tensor]:
    rule = DecayRule(decay_type, *parameters)
    return execution.run_soft_nms(rule, boxes, scores, labels, _name_features(features), max_num)


def _name_features(features: Tensor | None) -> RuleInput | None:
    if features is None:
        return None
    if features.ndim == 1:
        return RuleInput('density', features, 1)
    return RuleInput('embeddings', features, 2)


def _make_fake_indices(boxes: Tensor, *arguments: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _make_fake_indices_and_scores(
    boxes: Tensor, scores: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor]:
    keep = _make_fake_indices(boxes)
    return keep, scores.new_empty(keep.shape, dtype=get_result_dtype(scores, torch.float64))


def _make_fake_boxes(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, keep: Tensor, iou_threshold: float
) -> Tensor:
    return boxes.new_empty((keep.shape[0], 4), dtype=get_result_dtype(boxes, torch.float32))


def _define_operator(schema: str, kernel: Callable, make_fake_outputs: Callable) -> None:
    # `torch.library.custom_op` would add an autograd wrapper, which costs as much as a small NMS.
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    # After a graph break, Dynamo would otherwise trace the kernel's Python code.
    _library.impl(name, torch._disable_dynamo(kernel), 'CompositeExplicitAutograd')
    _library.impl(name, torch.library.fallthrough_kernel, 'Autograd')  # the outputs are detached
    torch.library.register_fake(f'mmdet_diou::{name}', make_fake_outputs, lib=_library)


if IS_SUPPORTED:
    _library = torch.library.Library('mmdet_diou', 'FRAGMENT')
    _define_operator(
        f'nms({_NMS_ARGUMENTS.format("rule_type")}) -> Tensor', _run_nms, _make_fake_indices
    )
    _define_operator(
        f'soft_nms({_NMS_ARGUMENTS.format("decay_type")}) -> (Tensor, Tensor)',
        _run_soft_nms,
        _make_fake_indices_and_scores,
    )
    _define_operator(
        'vote_boxes(Tensor boxes, Tensor scores, Tensor? labels, Tensor keep, float iou_threshold) '
        '-> Tensor',
        execution.run_voting,
        _make_fake_boxes,
    )
