"""Runs NMS and box voting on real tensors: validates them, and calls their device's backend."""

from __future__ import annotations

import torch
from torch import Tensor

from mmdet_diou.utils.validation import cast_to_dtype, get_result_dtype

from .backends import dispatch
from .backends.interface import DecayRule, NMSInput, SuppressionRule
from .nms_input import (
    RuleInput,
    check_keep,
    count_max_kept,
    make_nonfinite_error,
    validate_nms_input,
)


def run_nms(
    rule: SuppressionRule,
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    rule_input: RuleInput | None,
    max_num: int | None,
) -> Tensor:
    """Run greedy suppression with ``rule``. The arguments are those of the public functions."""
    nms_input = validate_nms_input(boxes, scores, labels, rule_input)
    num_boxes = boxes.shape[0]
    max_kept = count_max_kept(max_num, num_boxes)
    if num_boxes == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    keep = dispatch.select_backend(boxes).run_nms(rule, nms_input, max_kept)
    if keep is None:
        raise make_nonfinite_error(nms_input, rule_input.name if rule_input else 'scores')
    return keep


def run_soft_nms(
    rule: DecayRule,
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    rule_input: RuleInput | None,
    max_num: int | None,
) -> tuple[Tensor, Tensor]:
    """Run soft suppression with ``rule``. The arguments are those of the public functions."""
    nms_input = validate_nms_input(boxes, scores, labels, rule_input)
    if rule_input is not None and rule.embedding_weight == 0:
        nms_input = NMSInput(nms_input.boxes, nms_input.scores, nms_input.labels, None)
    max_kept = count_max_kept(max_num, boxes.shape[0])
    backend = dispatch.select_backend(boxes)
    result: tuple[Tensor, Tensor] | None
    if boxes.shape[0] == 0:
        result = boxes.new_empty(0, dtype=torch.int64), nms_input.scores.new_empty(0)
    elif backend.IS_COMPILED or boxes.is_cpu:
        result = backend.run_soft_nms(rule, nms_input, max_kept)
    else:
        # The eager backend launches dozens of operations for each kept box, which takes far longer
        # than a copy to the CPU.
        cpu_input = nms_input.to_cpu()
        result = dispatch.select_backend(cpu_input.boxes).run_soft_nms(rule, cpu_input, max_kept)
        result = result and (result[0].to(boxes.device), result[1].to(boxes.device))
    if result is None:
        raise make_nonfinite_error(nms_input)
    return result[0], cast_to_dtype(result[1], get_result_dtype(scores, torch.float64))


def run_voting(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, keep: Tensor, iou_threshold: float
) -> Tensor:
    """Run box voting. The arguments are those of ``vote_boxes``."""
    nms_input = validate_nms_input(boxes, scores, labels)
    check_keep(keep, boxes)
    keep = cast_to_dtype(keep, torch.int64).contiguous()
    voted_boxes = dispatch.select_backend(boxes).vote_boxes(nms_input, keep, iou_threshold)
    if voted_boxes is None:
        if ((keep < 0) | (keep >= len(boxes))).any():
            raise ValueError(f'keep must hold indices of boxes, in [0, {len(boxes)})')
        raise make_nonfinite_error(nms_input)
    return cast_to_dtype(voted_boxes, get_result_dtype(boxes, torch.float32))
