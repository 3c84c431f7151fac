"""Tunes each NMS method, and evaluates it on the images that its setting was not tuned on."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from rich.progress import Progress

from mmdet_diou.evaluation.functional.matching import PackedMatches

from .bootstrap import BlockBootstrap
from .diagnosis import Diagnosis, compute_diagnosis
from .methods import NMS_IOU_THRESHOLDS, Method, compute_gt_density
from .nms_evaluator import NMSEvaluator
from .schema import METRIC_NAMES, DifferenceRecord, MetricName, Metrics, Setting
from .splits import Splits
from .sweep import get_setting_key, run_sweep
from .tuning import Trial, tune_methods


class MethodResult(NamedTuple):
    """The evaluation of one setting, or of the settings that tuning selected for the folds.

    Attributes:
        method: The method of ``setting``.
        setting: The final ``nms`` dict, which was tuned on ``Splits.tuning_inds`` if at all.
        fold_trials: The trial that each fold is evaluated with.
        metrics_all_images: The metrics of ``setting`` on the whole test set.
        metrics_held_out: The metrics of ``fold_trials``, from the pooled detections of the folds.
        ms_per_image: The median duration of the NMS with ``setting``, in milliseconds.
    """

    method: Method
    setting: Setting
    fold_trials: Sequence[Trial]
    metrics_all_images: Metrics
    metrics_held_out: Metrics
    ms_per_image: float


class Comparison:
    """Tunes and evaluates NMS methods on construction, and stores the results by method name.

    Args:
        evaluator: Runs a setting on the cached candidates.
        methods: The methods to compare. They must include greedy NMS.
        current_method: The one whose default setting is the config's NMS, the baseline.
        objective: The metric that tuning optimizes.
        splits: The folds of the test set.
        num_workers: The maximum number of processes.
        progress: The progress display.

    Attributes:
        default_results: The result of each method at its default setting.
        tuned_results: The result of each method with alternative settings, at the best ones.
        final_results: The result of each of those with its final setting on every fold. With
            cross-validation it is optimistic, because those images selected the setting.
        current_result: The result of the config's NMS.
        selected_result: The result of tuning the method too, as ``TuningOutcome`` describes.
        threshold_sweeps: For each tunable method with an ``iou_threshold``, the held-out objective
            at each of ``NMS_IOU_THRESHOLDS``.
    """

    def __init__(
        self,
        evaluator: NMSEvaluator,
        methods: Sequence[Method],
        current_method: Method,
        objective: MetricName,
        splits: Splits,
        num_workers: int,
        progress: Progress,
    ) -> None:
        self.evaluator = evaluator
        self.objective = objective
        self.splits = splits
        self._num_workers = num_workers
        self._ground_truth = evaluator.evaluation_set.ground_truth[splits.held_out_inds.start :]
        self._gt_densities = list(map(compute_gt_density, self._ground_truth))
        self._bootstrap = BlockBootstrap(self._ground_truth)
        # Many results share their trials, so these are cached by setting keys.
        self._durations_ms: dict[Hashable, float] = {}
        self._metrics: dict[Hashable, Metrics] = {}
        self._bootstrap_samples: dict[Hashable, np.ndarray] = {}
        self._diagnoses: dict[Hashable, Diagnosis] = {}

        threshold_trials = {
            method.name: [
                (method, dict(method.default_setting, iou_threshold=threshold))
                for threshold in NMS_IOU_THRESHOLDS
            ]
            for method in methods
            if method.alternative_settings and 'iou_threshold' in method.default_setting
        }
        trials = [
            (current_method, current_method.default_setting),
            *((method, setting) for method in methods for setting in method.list_settings()),
            *(trial for method_trials in threshold_trials.values() for trial in method_trials),
        ]
        results = run_sweep(evaluator, trials, objective, splits, num_workers, progress)
        outcome = tune_methods(evaluator, methods, current_method, results, objective, splits)
        self.default_results = {
            name: self._build_result([trial] * (len(splits.folds) + 1))
            for name, trial in outcome.default_trials.items()
        }
        self.tuned_results = {
            name: self._build_result(trials) for name, trials in outcome.tuned_trials.items()
        }
        self.final_results = {
            name: self._build_result(trials[-1:] * len(trials))
            for name, trials in outcome.tuned_trials.items()
        }
        self.current_result = self.default_results[current_method.name]
        self.selected_result = self._build_result(outcome.selected_trials)
        self.threshold_sweeps = {
            name: [outcome.held_out_objectives[get_setting_key(*trial)] for trial in method_trials]
            for name, method_trials in threshold_trials.items()
        }

    def compute_difference(
        self, result: MethodResult, baseline: MethodResult, metric_name: MetricName | None = None
    ) -> DifferenceRecord:
        """Compare two results of this comparison on the held-out images.

        Args:
            result: A result.
            baseline: The result to subtract.
            metric_name: The metric. Defaults to the objective.

        Returns:
            ``result`` minus ``baseline``, with a paired bootstrap confidence interval.
        """
        name = metric_name or self.objective
        return self._bootstrap.add_interval(
            result.metrics_held_out[name] - baseline.metrics_held_out[name],
            self._resample_metric(result, name) - self._resample_metric(baseline, name),
        )

    def diagnose_errors(self, result: MethodResult) -> Diagnosis:
        """Break down the errors of a result of this comparison on the held-out images."""
        key = _get_trial_keys(result.fold_trials)
        if key not in self._diagnoses:
            matches = _pool_matches(result.fold_trials, self.splits.folds)
            ranking = self.evaluator.build_ranking(matches, self.splits.held_out_inds)
            self._diagnoses[key] = compute_diagnosis(
                ranking, matches.unpack(), self._ground_truth, self._gt_densities
            )
        return self._diagnoses[key]

    def _build_result(self, trials: Sequence[Trial]) -> MethodResult:
        *fold_trials, final_trial = trials
        method, setting, key = final_trial.method, final_trial.setting, final_trial.result.key
        if key not in self._durations_ms:
            self._durations_ms[key] = self.evaluator.measure_nms_ms(method, setting)
        return MethodResult(
            method,
            setting,
            fold_trials,
            self._compute_metrics([final_trial], [self.splits.image_inds]),
            self._compute_metrics(fold_trials, self.splits.folds),
            self._durations_ms[key],
        )

    def _compute_metrics(self, trials: Sequence[Trial], folds: Sequence[range]) -> Metrics:
        image_inds = range(folds[0].start, folds[-1].stop)
        key = _get_trial_keys(trials), image_inds
        if key not in self._metrics:
            ranking = self.evaluator.build_ranking(_pool_matches(trials, folds), image_inds)
            protocol = self.evaluator.evaluation_set.protocol
            values = {name: protocol.compute_metric(name, ranking).item() for name in METRIC_NAMES}
            self._metrics[key] = cast(Metrics, values)
        return self._metrics[key]

    def _resample_metric(self, result: MethodResult, metric_name: MetricName) -> np.ndarray:
        key = _get_trial_keys(result.fold_trials), metric_name
        if key not in self._bootstrap_samples:
            matches = _pool_matches(result.fold_trials, self.splits.folds)
            ranking = self.evaluator.build_ranking(
                matches, self.splits.held_out_inds, self._bootstrap.block_inds
            )
            protocol = self.evaluator.evaluation_set.protocol
            self._bootstrap_samples[key] = self._bootstrap.compute_samples(
                partial(protocol.compute_metric, metric_name, ranking), self._num_workers
            )
        return self._bootstrap_samples[key]


def _get_trial_keys(trials: Sequence[Trial]) -> Hashable:
    """Get the setting key of each trial, or only one if they are all equal."""
    keys = tuple(trial.result.key for trial in trials)
    return keys[:1] if len(set(keys)) == 1 else keys


def _pool_matches(trials: Sequence[Trial], folds: Sequence[range]) -> PackedMatches:
    """Join the matches of the images of all folds, each from the trial of its fold."""
    return PackedMatches.concatenate(
        [trial.result.matches.select_images(fold) for trial, fold in zip(trials, folds)]
    )
