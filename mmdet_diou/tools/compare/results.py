"""Converts a comparison to the content of ``results.json``."""

from __future__ import annotations

from pathlib import Path

from mmengine.config import Config

from .comparison import Comparison, MethodResult
from .diagnosis import DENSITY_BIN_EDGES, RECALL_POINTS
from .methods import (
    GREEDY_NMS_NAME,
    LOGISTIC_NMS_NAME,
    NMS_IOU_THRESHOLDS,
    SOFT_FEATURE_NMS_NAME,
)
from .pair_auc import compute_pair_auc
from .recommendation import decide_change
from .recommended_config import format_test_command, render_config_lines
from .schema import (
    METRIC_NAMES,
    EmbeddingRecord,
    EvaluatorCheck,
    HeldOutRecord,
    MethodRecord,
    Metrics,
    Recommendation,
    Results,
    SelectionRecord,
)


def collect_results(
    comparison: Comparison,
    cfg: Config,
    checkpoint: str,
    evaluator_check: EvaluatorCheck,
    recommended_path: Path,
) -> Results:
    """Convert a comparison to the content of ``results.json``.

    Args:
        comparison: The results of every method.
        cfg: The config of the detector.
        checkpoint: The path or URL of the detector's weights.
        evaluator_check: The outcome of ``check_against_evaluator``.
        recommended_path: The absolute path at which a recommended config will be written.

    Returns:
        A dict in which every metric is a fraction.
    """
    default_results = comparison.default_results
    tuned_results = comparison.tuned_results
    diagnoses = {name: comparison.diagnose_errors(result) for name, result in tuned_results.items()}
    settings = {
        name: result.setting
        for name, result in tuned_results.items()
        if not result.method.uses_ground_truth
    }
    selection = _build_selection_record(comparison)
    recommendation = None
    if selection['decision'] == 'change':
        recommendation = Recommendation(
            method=selection['method'],
            nms=selection['nms'],
            gains=selection['gains'],
            metrics=comparison.selected_result.metrics_all_images,
            config=str(recommended_path),
            command=format_test_command(recommended_path, checkpoint),
        )
        settings[selection['method']] = selection['nms']
    splits = comparison.splits
    return Results(
        config=cfg.filename,
        checkpoint=checkpoint,
        rules=comparison.evaluator.evaluation_set.protocol.description,
        objective=comparison.objective,
        images=dict(tuning=len(splits.tuning_inds), held_out=len(splits.held_out_inds)),
        folds=len(splits.folds),
        network_ms_per_image=comparison.evaluator.cache.network_ms,
        choice=recommendation['method'] if recommendation else None,
        recommendation=recommendation,
        current=_build_held_out_record(comparison, comparison.current_result, False),
        selection=selection,
        embedding=_build_embedding_record(comparison),
        defaults=[
            _build_method_record(result, result.metrics_all_images)
            for result in default_results.values()
        ],
        held_out=[
            _build_held_out_record(comparison, result, is_tuned)
            for name in tuned_results
            for is_tuned, result in ((False, default_results[name]), (True, tuned_results[name]))
        ],
        config_lines={name: render_config_lines(cfg, item) for name, item in settings.items()},
        sweep=dict(thresholds=list(NMS_IOU_THRESHOLDS), objective=comparison.threshold_sweeps),
        curves=dict(
            recall=RECALL_POINTS.tolist(),
            precision={name: diagnosis.precision for name, diagnosis in diagnoses.items()},
        ),
        crowdedness=dict(
            edges=list(DENSITY_BIN_EDGES),
            objects=diagnoses[GREEDY_NMS_NAME].gt_counts,
            found={name: diagnosis.true_positive_counts for name, diagnosis in diagnoses.items()},
        ),
        evaluator_check=evaluator_check,
    )


def _build_method_record(result: MethodResult, metrics: Metrics) -> MethodRecord:
    return {
        'method': result.method.name,
        'uses_ground_truth': result.method.uses_ground_truth,
        'nms': result.setting,
        **metrics,
        'ms_per_image': result.ms_per_image,
    }


def _build_held_out_record(
    comparison: Comparison, result: MethodResult, is_tuned: bool
) -> HeldOutRecord:
    return {
        **_build_method_record(result, result.metrics_held_out),
        'tuned': is_tuned,
        'gap': comparison.compute_difference(result, comparison.tuned_results[GREEDY_NMS_NAME]),
        'gain': comparison.compute_difference(result, comparison.current_result),
        'fold_nms': [trial.setting for trial in result.fold_trials],
    }


def _build_selection_record(comparison: Comparison) -> SelectionRecord:
    selected, current = comparison.selected_result, comparison.current_result
    gains = {name: comparison.compute_difference(selected, current, name) for name in METRIC_NAMES}
    has_true_positives = any(
        result.metrics_all_images['AP50']
        for result in (current, *comparison.tuned_results.values())
        if not result.method.uses_ground_truth
    )
    selects_current_nms = selected.setting is current.setting
    return {
        **_build_held_out_record(comparison, selected, True),
        'gains': gains,
        'decision': decide_change(
            comparison.objective, gains, selects_current_nms, has_true_positives
        ),
    }


def _build_embedding_record(comparison: Comparison) -> EmbeddingRecord | None:
    if not comparison.evaluator.cache.has_embeddings:
        return None
    # Neither votes. The baseline is the best decay in hindsight, so that the embedding is not
    # credited with a fold on which tuning selects a poor decay for the baseline.
    result = comparison.tuned_results.get(SOFT_FEATURE_NMS_NAME)
    baseline = comparison.final_results.get(LOGISTIC_NMS_NAME)
    images = comparison.evaluator.read_images(comparison.splits.held_out_inds)
    return EmbeddingRecord(
        pair_auc=compute_pair_auc(images),
        gain=comparison.compute_difference(result, baseline) if result and baseline else None,
    )
