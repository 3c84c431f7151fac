"""Formats the values of ``results.json`` for the report and the terminal."""

from __future__ import annotations

from .schema import DifferenceRecord, Results, Setting

CURRENT_LABEL = 'Current NMS'
SELECTION_LABEL = 'Best of all methods'


def format_setting(setting: Setting) -> str:
    """Format the type and the options of an ``nms`` dict."""
    options = [f'{key}={value}' for key, value in setting.items() if key != 'type']
    return ', '.join([str(setting.get('type', 'nms')), *options])


def format_percent(fraction: float) -> str:
    """Format a fraction as a percentage with one decimal, without the unit."""
    return f'{100 * fraction:.1f}'


def format_difference(difference: DifferenceRecord) -> str:
    """Format a difference in percentage points, followed by its interval if it has one."""
    text = f'{100 * difference["value"]:+.1f}'
    if difference['low'] is None or difference['high'] is None:
        return text
    return f'{text} ({100 * difference["low"]:+.1f} to {100 * difference["high"]:+.1f})'


def format_splits(results: Results) -> str:
    """Describe the images that the tuned settings were selected and evaluated on."""
    num_tuning, num_held_out = results['images']['tuning'], results['images']['held_out']
    if results['folds'] > 1:
        return f'Tuned by {results["folds"]}-fold cross-validation on {num_held_out} images'
    return f'Tuned on the first {num_tuning} images, evaluated on the other {num_held_out}'
