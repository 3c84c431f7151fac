"""Exact hard and soft suppression as a loop that keeps one box of each image per step."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from mmdet_diou.ops.backends.interface import DecayRule, NMSInput, SuppressionRule
from mmdet_diou.ops.formulas.geometry import ADAPTIVE_RULE, Box

from .bindings import formulas, make_constant, where
from .loop import Constants, State, run_while_loop


def run_batched_nms(
    rule: SuppressionRule | DecayRule, nms_input: NMSInput, max_num: int | None
) -> tuple[Tensor, Tensor]:
    """Run NMS on a batch. Each step keeps the best remaining box and updates the other scores.

    Args:
        rule: How a kept box suppresses another, or lowers its score.
        nms_input: Tensors with the leading dimensions ``(B, N)``, where ``N >= 1``. A box whose
            score is minus infinity or NaN is ignored.
        max_num: ``K``, the maximum number of boxes to keep in each image. ``None`` is ``N``.

    Returns:
        The indices of the kept boxes and their descending scores, each of shape ``(B, K)``. After
        the last kept box of an image, the index is 0 and the score minus infinity.
    """
    boxes, scores, labels, features = nms_input
    has_labels, has_features = labels is not None, features is not None
    min_score = rule.min_score if isinstance(rule, DecayRule) else None

    def should_continue(state: State) -> Tensor:
        step, scores, _, _ = state
        has_boxes = scores.max() > -math.inf
        return has_boxes if max_num is None else has_boxes & (step < max_num)

    def run_step(state: State, constants: Constants) -> State:
        step, scores, keep, kept_scores = state
        *coordinates, labels, features, parameters, box_inds, ranks = constants
        best_inds = scores.argmax(dim=1, keepdim=True)  # the first of equal values
        is_remaining = (scores > -math.inf) & (box_inds != best_inds)
        effect = _evaluate_rule(
            rule, parameters, tuple(coordinates), features if has_features else None, best_inds
        )
        is_same_label = labels == labels.gather(1, best_inds) if has_labels else None
        if min_score is None:
            new_scores = scores
            is_remaining = is_remaining & ~(
                effect if is_same_label is None else effect & is_same_label
            )
        else:
            factors = effect if is_same_label is None else where(is_same_label, effect, 1.0)
            new_scores = scores * factors.to(scores.dtype)
            is_remaining = is_remaining & (new_scores >= min_score)
        is_current_rank = ranks == step
        return (
            step + 1,
            where(is_remaining, new_scores, -math.inf),
            where(is_current_rank, best_inds, keep),
            where(is_current_rank, scores.gather(1, best_inds), kept_scores),
        )

    is_valid = scores > -math.inf
    if min_score is not None:
        is_valid = is_valid & (scores >= min_score)
    box_inds = torch.arange(scores.shape[1], device=scores.device)
    ranks = torch.arange(scores.shape[1] if max_num is None else max_num, device=scores.device)
    output_shape = scores.shape[0], ranks.shape[0]
    state = (
        box_inds.new_zeros(()),
        where(is_valid, scores, -math.inf),
        box_inds.new_zeros(output_shape),
        scores.new_full(output_shape, -math.inf),
    )
    x1, y1, x2, y2 = (coordinate.clone() for coordinate in boxes.unbind(2))  # not aliases
    labels, features = (scores.new_zeros(1) if item is None else item for item in nms_input[2:])
    parameters = make_constant(
        rule.parameters if isinstance(rule, DecayRule) else rule.thresholds[:-1], boxes
    )
    constants = x1, y1, x2, y2, labels, features, parameters, box_inds, ranks
    _, _, keep, kept_scores = run_while_loop(should_continue, run_step, state, constants)
    return keep, kept_scores


def _evaluate_rule(
    rule: SuppressionRule | DecayRule,
    parameters: Tensor,
    boxes: Box,
    features: Tensor | None,
    best_inds: Tensor,
) -> Tensor:
    """Compute the ``(B, N)`` suppression flags or decays that the boxes at ``best_inds`` cause."""
    best_box = tuple(coordinate.gather(1, best_inds) for coordinate in boxes)
    density = None
    distance: Tensor | float = 1.0
    if features is not None:
        best_features = features.gather(1, best_inds.unsqueeze(2).expand(-1, 1, features.shape[2]))
        if isinstance(rule, SuppressionRule) and rule.rule_type == ADAPTIVE_RULE:
            density = best_features.flatten(1)
        else:
            difference = features - best_features
            distance = (difference * difference).sum(dim=2).sqrt()
    if isinstance(rule, DecayRule):
        iou, _ = formulas.compute_iou_and_union(best_box, boxes)
        return formulas.compute_decay(rule.decay_type, iou, distance, parameters.unbind())
    iou_threshold, beta, *other_thresholds = parameters.unbind()
    thresholds = iou_threshold, None if rule.beta == 1 else beta, *other_thresholds
    return formulas.is_suppressed(rule.rule_type, best_box, boxes, density, distance, thresholds)
