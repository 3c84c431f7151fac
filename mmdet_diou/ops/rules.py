"""Validates the options of each NMS function, and builds the rule that a backend takes.

A builder's parameters have the names of its function's options.
"""

from __future__ import annotations

import math

from mmdet_diou.utils.validation import check_choice, validate_number, validate_positive_number

from .backends.interface import DecayRule, SuppressionRule
from .formulas import decay, geometry

_DECAY_TYPE_BY_METHOD = dict(gaussian=decay.GAUSSIAN_DECAY, linear=decay.LINEAR_DECAY)


def build_greedy_rule(iou_threshold: float) -> SuppressionRule:
    """Build the rule of ``greedy_nms``."""
    iou_threshold = validate_number('iou_threshold', iou_threshold, 0, 1)
    return SuppressionRule(geometry.GREEDY_RULE, iou_threshold)


def build_diou_rule(iou_threshold: float, beta: float) -> SuppressionRule:
    """Build the rule of ``diou_nms``."""
    iou_threshold = validate_number('iou_threshold', iou_threshold, 0, 1)
    beta = validate_positive_number('beta', beta)
    return SuppressionRule(geometry.DIOU_RULE, iou_threshold, beta)


def build_adaptive_rule(iou_threshold: float) -> SuppressionRule:
    """Build the rule of ``adaptive_nms``."""
    iou_threshold = validate_number('iou_threshold', iou_threshold, 0, 1)
    return SuppressionRule(geometry.ADAPTIVE_RULE, iou_threshold)


def build_feature_rule(
    iou_low: float, iou_high: float, distance_threshold: float
) -> SuppressionRule:
    """Build the rule of ``feature_nms``."""
    iou_low = validate_number('iou_low', iou_low, -math.inf, 1)
    rule = SuppressionRule(
        geometry.FEATURE_RULE,
        # All negative values are equivalent. Unlike a tiny one, -1 cannot round to 0 in float32.
        -1.0 if iou_low < 0 else iou_low,
        iou_high=validate_number('iou_high', iou_high, 0, 1),
        distance_threshold=validate_number('distance_threshold', distance_threshold),
    )
    if iou_low > rule.iou_high:
        raise ValueError(f'iou_low ({iou_low}) must not exceed iou_high ({rule.iou_high})')
    return rule


def build_soft_iou_rule(
    iou_threshold: float, method: str, sigma: float, min_score: float
) -> DecayRule:
    """Build the rule of ``soft_iou_nms``."""
    check_choice('method', method, ('gaussian', 'linear'))
    return DecayRule(
        _DECAY_TYPE_BY_METHOD[method],
        validate_number('min_score', min_score),
        iou_threshold=validate_number('iou_threshold', iou_threshold, 0, 1),
        sigma=validate_positive_number('sigma', sigma),
    )


def build_soft_feature_rule(
    midpoint: float, slope: float, embedding_weight: float, min_score: float
) -> DecayRule:
    """Build the rule of ``soft_feature_nms``."""
    return DecayRule(
        decay.LOGISTIC_DECAY,
        validate_number('min_score', min_score),
        midpoint=validate_number('midpoint', midpoint, -math.inf),
        slope=validate_positive_number('slope', slope),
        embedding_weight=validate_number('embedding_weight', embedding_weight),
    )
