"""Selects the best setting on each tuning set, within each method and across all methods."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .evaluation_set import apply_metric_sign
from .methods import Method
from .nms_evaluator import NMSEvaluator
from .schema import METRIC_NAMES, MetricName, Setting
from .splits import Splits
from .sweep import SettingResult, get_setting_key

# Another metric may lose at most this fraction of what the objective gains.
MAX_LOSS_PER_GAIN = 0.5


class Trial(NamedTuple):
    """One setting of one method, and its evaluation."""

    method: Method
    setting: Setting
    result: SettingResult


class TuningOutcome(NamedTuple):
    """The selected trials. Each list has one per tuning set of ``Splits``, so the last is final.

    Attributes:
        default_trials: By method name, the trial of the default setting.
        tuned_trials: By method name, the trials with the best objective.
        selected_trials: The best trials of all methods that use no ground truth, among those that
            improve on the current NMS at an acceptable cost. Without one, the current NMS.
        held_out_objectives: By setting key, the objective of every setting on the held-out images.
    """

    default_trials: dict[str, Trial]
    tuned_trials: dict[str, list[Trial]]
    selected_trials: list[Trial]
    held_out_objectives: dict[Hashable, float]


def list_excessive_losses(
    objective: MetricName, differences: Mapping[MetricName, float]
) -> list[MetricName]:
    """List the metrics that lose more than ``MAX_LOSS_PER_GAIN`` of the gain in the objective.

    Args:
        objective: The metric that tuning optimizes.
        differences: Each metric of a setting minus that of the current NMS.

    Returns:
        The names of those metrics.
    """
    max_loss = MAX_LOSS_PER_GAIN * apply_metric_sign(objective, differences[objective])
    return [
        name for name, value in differences.items() if -apply_metric_sign(name, value) > max_loss
    ]


class _BestTrials:
    """The best trial so far on each tuning set. Of equal ones, that with the lowest index wins."""

    def __init__(self, objective: MetricName) -> None:
        self._objective = objective
        self._entries: dict[int, tuple[tuple[float, int], Trial]] = {}

    def get_trials(self) -> list[Trial]:
        return [self._entries[set_index][1] for set_index in sorted(self._entries)]

    def list_improved_sets(self, trial: Trial, index: int) -> list[int]:
        return [
            set_index
            for set_index in range(len(trial.result.tuning_objectives))
            if set_index not in self._entries
            or self._get_sort_key(trial, index, set_index) > self._entries[set_index][0]
        ]

    def replace_trials(self, trial: Trial, index: int, set_inds: Iterable[int]) -> None:
        for set_index in set_inds:
            self._entries[set_index] = self._get_sort_key(trial, index, set_index), trial

    def _get_sort_key(self, trial: Trial, index: int, set_index: int) -> tuple[float, int]:
        value = apply_metric_sign(self._objective, trial.result.tuning_objectives[set_index])
        return -math.inf if math.isnan(value) else value, -index


def tune_methods(
    evaluator: NMSEvaluator,
    methods: Sequence[Method],
    current_method: Method,
    results: Iterable[SettingResult],
    objective: MetricName,
    splits: Splits,
) -> TuningOutcome:
    """Select settings from a stream of results, and discard the others to bound the memory use.

    Args:
        evaluator: The ground truth and the evaluation protocol.
        methods: The methods. A tie goes to the earlier method, and to its default setting.
        current_method: The one whose default setting is the config's NMS. It wins every tie.
        results: The result of every setting of ``methods``, starting with the config's NMS.
        objective: The metric that tuning optimizes.
        splits: The tuning sets.

    Returns:
        The selected trials.
    """
    uses_by_key = defaultdict(list)
    pairs = ((method, setting) for method in methods for setting in method.list_settings())
    for index, (method, setting) in enumerate(pairs):
        uses_by_key[get_setting_key(method, setting)].append((index, method, setting))

    def compute_tuning_metrics(result: SettingResult) -> dict[MetricName, np.ndarray]:
        ranking = evaluator.build_ranking(
            result.matches, splits.image_inds, splits.get_group_inds()
        )
        protocol = evaluator.evaluation_set.protocol
        weights = splits.get_tuning_weights()
        return {name: protocol.compute_metric(name, ranking, weights) for name in METRIC_NAMES}

    default_trials = {}
    best_by_method = {method.name: _BestTrials(objective) for method in methods}
    best_overall = _BestTrials(objective)
    held_out_objectives: dict[Hashable, float] = {}
    current_metrics: dict[MetricName, np.ndarray] = {}
    for result in results:
        held_out_objectives[result.key] = result.held_out_objective
        if not current_metrics:
            current_metrics = compute_tuning_metrics(result)
            trial = Trial(current_method, current_method.default_setting, result)
            best_overall.replace_trials(trial, -1, range(len(result.tuning_objectives)))
        for index, method, setting in uses_by_key[result.key]:
            trial = Trial(method, setting, result)
            if setting is method.default_setting:
                default_trials[method.name] = trial
            best = best_by_method[method.name]
            best.replace_trials(trial, index, best.list_improved_sets(trial, index))
            set_inds = best_overall.list_improved_sets(trial, index)
            if set_inds and not method.uses_ground_truth:
                metrics = compute_tuning_metrics(result)
                for i in set_inds:
                    differences = {
                        key: metrics[key][i] - current_metrics[key][i] for key in metrics
                    }
                    if not list_excessive_losses(objective, differences):
                        best_overall.replace_trials(trial, index, [i])
    return TuningOutcome(
        {method.name: default_trials[method.name] for method in methods},
        {m.name: best_by_method[m.name].get_trials() for m in methods if m.alternative_settings},
        best_overall.get_trials(),
        held_out_objectives,
    )
