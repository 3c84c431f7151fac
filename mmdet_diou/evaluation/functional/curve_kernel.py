"""The Numba loop of ``Ranking.compute_metric``."""

from __future__ import annotations

import math

import numpy as np

from mmdet_diou.utils.jit import compile_kernel, to_unsigned

from .match_codes import FALSE_POSITIVE, IGNORED

_MIN_MISS_RATE = 1e-10  # as in the Caltech benchmark, to keep the logarithm finite


@compile_kernel
def summarize_curve_kernel(
    match_codes: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    num_objects: np.ndarray,
    num_images: np.ndarray,
    references: np.ndarray,
    is_miss_rate: bool,
    workspace: np.ndarray,
    group_workspace: np.ndarray,
    next_references: np.ndarray,
    values: np.ndarray,
) -> None:
    """Compute the AP or the log-average miss rate of one class, for ``S`` weightings of the images.

    The detections are visited by ascending score, so that the precision envelope is a running
    maximum and no curve is stored. The caller allocates all arrays, which shortens compilation.

    Args:
        match_codes: ``(N,)``, by descending score: ``FALSE_POSITIVE``, ``IGNORED`` or 0.
        groups: ``(N,)``, the group of each detection's image.
        weights: ``(groups, S)``, how often each sample contains each group.
        num_objects: ``(S,)``, at least 1.
        num_images: ``(S,)``.
        references: The ascending false positives per image at which the miss rate is read, or
            recalls at which the precision is. Empty for the area under the precision envelope.
        is_miss_rate: Whether to compute the miss rate instead of the AP.
        workspace: Zeros of shape ``(4, S)``.
        group_workspace: Integer zeros of shape ``(3, groups)``.
        next_references: A workspace of shape ``(S,)``, filled with ``len(references) - 1``.
        values: The output of shape ``(S,)``, initially zero.
    """
    true_counts, false_counts, envelope = workspace[0], workspace[1], workspace[2]
    positions = workspace[3]  # on the axis of `references`
    num_samples = len(values)
    for i in range(len(match_codes)):
        if match_codes[i] != IGNORED:
            group_workspace[int(match_codes[i] == FALSE_POSITIVE), groups[i]] += 1
    for row in range(2):
        for group in range(len(weights)):
            for s in range(num_samples):
                workspace[row, s] += group_workspace[row, group] * weights[group, s]
            group_workspace[row, group] = 0

    # Most detections are false positives. A run of them is counted by group, and subtracted from
    # the samples at the next true positive.
    pending_counts, pending_groups = group_workspace[0], group_workspace[2]
    num_pending = 0
    for i in range(len(match_codes) - 1, -1, -1):
        group = groups[i]
        if match_codes[i] == FALSE_POSITIVE:
            if pending_counts[group] == 0:
                pending_groups[num_pending] = group
                num_pending += 1
            pending_counts[group] += 1
        if match_codes[i] < 0:
            continue
        for pending_index in range(num_pending):
            pending_group = pending_groups[pending_index]
            count = float(pending_counts[pending_group])
            pending_counts[pending_group] = 0
            for s in range(num_samples):
                false_counts[s] -= count * weights[pending_group, s]
        num_pending = 0

        # The divisions are in loops without branches, which vectorize.
        if is_miss_rate:
            for s in range(num_samples):
                positions[s] = false_counts[s] / num_images[s]
            for s in range(num_samples):
                while next_references[s] >= 0 and positions[s] <= references[next_references[s]]:
                    miss_rate = 1 - true_counts[s] / num_objects[s]
                    values[s] += math.log(max(miss_rate, _MIN_MISS_RATE))
                    next_references[s] -= 1
        else:
            for s in range(num_samples):
                precision = true_counts[s] / max(true_counts[s] + false_counts[s], 1.0)
                envelope[s] = max(envelope[s], precision)
            if len(references) == 0:
                for s in range(num_samples):
                    values[s] += envelope[s] * weights[group, s]
            else:
                for s in range(num_samples):
                    positions[s] = (true_counts[s] - weights[group, s]) / num_objects[s]
                for s in range(num_samples):
                    # The first reference is 0, which ends this loop.
                    while references[to_unsigned(next_references[s])] > positions[s]:
                        if references[next_references[s]] <= true_counts[s] / num_objects[s]:
                            values[s] += envelope[s]
                        next_references[s] -= 1
        for s in range(num_samples):
            true_counts[s] -= weights[group, s]

    for s in range(num_samples):
        if is_miss_rate:
            values[s] = math.exp(values[s] / len(references))
        elif len(references) == 0:
            values[s] /= num_objects[s]
        else:  # the loop leaves out the reference recall of 0
            values[s] = (values[s] + envelope[s]) / len(references)
