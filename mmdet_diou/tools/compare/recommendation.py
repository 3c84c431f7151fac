"""Decides whether the evidence supports a change of the NMS, and states the outcome."""

from __future__ import annotations

from collections.abc import Mapping

from .evaluation_set import apply_metric_sign
from .formatting import format_difference
from .schema import Decision, DifferenceRecord, MetricName, Results
from .tuning import list_excessive_losses

_TOO_FEW_IMAGES_TEXT = (
    'There are too few images to recommend anything: a confidence interval needs at least 10 '
    'held-out images, with objects throughout them.'
)
_NO_DETECTIONS_TEXT = (
    'No method detects an annotated object, so there is nothing to recommend. Check that the '
    'checkpoint and the annotations belong to this test set.'
)


def is_significant_gain(metric_name: MetricName, difference: DifferenceRecord) -> bool:
    """Check whether a difference and its whole confidence interval are improvements."""
    values = difference['value'], difference['low'], difference['high']
    return all(value is not None and apply_metric_sign(metric_name, value) > 0 for value in values)


def decide_change(
    objective: MetricName,
    gains: Mapping[MetricName, DifferenceRecord],
    selects_current_nms: bool,
    has_true_positives: bool,
) -> Decision:
    """Decide whether to recommend the setting that tuning selected.

    Args:
        objective: The metric that tuning optimized.
        gains: Each held-out metric of the selection minus that of the current NMS.
        selects_current_nms: Whether the final setting is the current NMS.
        has_true_positives: Whether any method detects an annotated object.

    Returns:
        ``'change'``, or the reason to change nothing.
    """
    if gains[objective]['low'] is None:
        return 'too_few_images'
    if not has_true_positives:
        return 'no_detections'
    if selects_current_nms:
        return 'current_is_best'
    if not is_significant_gain(objective, gains[objective]):
        return 'not_significant'
    if list_excessive_losses(objective, {name: gain['value'] for name, gain in gains.items()}):
        return 'too_costly'
    return 'change'


def format_recommendation(results: Results) -> str:
    """State whether to change the NMS, and why.

    Args:
        results: The content of ``results.json``.

    Returns:
        One or two sentences. Those for a change include its effect on every metric.
    """
    objective = results['objective']
    selection = results['selection']
    gains = selection['gains']
    gain_text = f'{objective} by {format_difference(gains[objective])} points'
    other_texts = [
        f'{name} {format_difference(gain)}' for name, gain in gains.items() if name != objective
    ]
    effects = f'{gain_text} on held-out images, with {", ".join(other_texts)}'
    texts: dict[Decision, str] = {
        'too_few_images': _TOO_FEW_IMAGES_TEXT,
        'no_detections': _NO_DETECTIONS_TEXT,
        'current_is_best': (
            f'Keep the current NMS: no other setting improves {objective} on the tuning images '
            'at an acceptable cost in the other metrics.'
        ),
        'not_significant': (
            f'Keep the current NMS: the best alternative changes {gain_text} on held-out images, '
            'which is not a significant gain.'
        ),
        'too_costly': (
            'Keep the current NMS: the best alternative costs too much in another metric. '
            f'It changes {effects}.'
        ),
        'change': f'Change the NMS to {selection["method"]}. It changes {effects}.',
    }
    return texts[selection['decision']]


def format_embedding_assessment(results: Results) -> str | None:
    """State whether the embedding separates objects better than IoU, and what it adds.

    Args:
        results: The content of ``results.json``.

    Returns:
        Two sentences, or ``None`` for a detector without embeddings.
    """
    if results['embedding'] is None:
        return None
    objective = results['objective']
    auc, gain = results['embedding']['pair_auc'], results['embedding']['gain']
    counts = f'{auc["different_pairs"]:,} pairs of different objects, {auc["same_pairs"]:,} of one'
    if auc['embedding'] is None or auc['iou'] is None:
        text = f'The pair AUC of the embedding is undefined ({counts}).'
    else:
        text = f'Pair AUC: embedding {auc["embedding"]:.2f}, IoU {auc["iou"]:.2f} ({counts}).'
    if gain is None:
        return text
    if gain['low'] is None:
        conclusion = 'there are too few images to tell whether it helps'
    elif is_significant_gain(objective, gain):
        conclusion = 'it helps'
    else:
        conclusion = 'it has no significant benefit'
    return (
        f'{text} Against the same rule without it, the embedding changes {objective} by '
        f'{format_difference(gain)} points: {conclusion}.'
    )
