"""Checks one row of a comparison against the config's own evaluator."""

from __future__ import annotations

import io
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

from mmdet.evaluation import CocoMetric, VOCMetric
from mmdet.registry import METRICS
from mmdet.utils import ConfigType
from mmengine.config import Config
from mmengine.logging import MMLogger
from rich.progress import Progress

from mmdet_diou.evaluation import CrowdMetric, VOCRangeMetric
from mmdet_diou.utils.files import write_atomically

from .comparison import MethodResult
from .evaluation_set import find_supported_metric, list_metrics
from .fingerprint import compute_digest, find_changed_source, get_file_signature, snapshot_sources
from .image_loader import ImageLoader
from .methods import Method
from .nms_evaluator import NMSEvaluator
from .schema import METRIC_NAMES, EvaluatorCheck, MetricName, Setting
from .work_directory import EVALUATOR_FILE_NAME, create_scratch_directory

# Other metrics are not run, because they may write files or need more than the boxes.
_RUNNABLE_METRICS = (CocoMetric, CrowdMetric, VOCMetric, VOCRangeMetric)
_METRIC_NAME_BY_KEY: dict[str, MetricName] = {
    'bbox_mAP': 'AP',
    'bbox_mAP_50': 'AP50',
    'bbox_mAP_75': 'AP75',
    **{name: name for name in METRIC_NAMES},
}
_TOLERANCE = 5.1e-4  # `CocoMetric` rounds to three decimals


class _Outcome(NamedTuple):
    """The metrics of the config's evaluator, and the reasons why they differ or are missing."""

    metrics: dict[MetricName, float]
    reasons: list[str]


def check_against_evaluator(
    cfg: Config,
    loader: ImageLoader,
    evaluator: NMSEvaluator,
    configured_nms: Setting,
    result: MethodResult,
    progress: Progress,
) -> EvaluatorCheck:
    """Evaluate the config's NMS with the config's evaluator, and compare the metrics with a row.

    The evaluator's metrics are stored in the cache entry of the candidates.

    Args:
        cfg: The config of the detector.
        loader: The test images. They are loaded if the evaluator has to run.
        evaluator: The cached candidates and their ground truth.
        configured_nms: The ``nms`` dict of the config.
        result: The row that corresponds to ``configured_nms``.
        progress: The progress display.

    Returns:
        The record for ``results.json``.
    """
    metric_class, metric_cfg = _find_runnable_metric(cfg)
    if skip_reason := _get_skip_reason(cfg, metric_class, metric_cfg):
        outcome = _Outcome({}, [skip_reason])
    else:
        outcome = _load_or_run_metric(metric_cfg, loader, evaluator, configured_nms, progress)
    actual = {name: result.metrics_all_images[name] for name in outcome.metrics or METRIC_NAMES}
    check = EvaluatorCheck(
        status='verified',
        evaluator=metric_class.__name__ if metric_class else None,
        method=result.method.name,
        compare=actual,
        mim_test=outcome.metrics,
        reasons=[],
    )
    if not outcome.metrics:
        check.update({'status': 'unchecked', 'reasons': outcome.reasons})
    elif not all(abs(actual[name] - outcome.metrics[name]) <= _TOLERANCE for name in actual):
        reasons = [*evaluator.evaluation_set.known_differences, *outcome.reasons]
        check.update({'status': 'different', 'reasons': reasons})
    return check


def format_evaluator_check(check: EvaluatorCheck) -> str:
    """State whether ``mim test`` prints the checked row, with both values if it does not."""
    reasons = '; '.join(check['reasons'])
    if check['status'] == 'unchecked':
        return f'Not verified against `mim test`: {reasons}.'
    row = f'the row "{check["method"]}" on all images'
    if check['status'] == 'verified':
        return (
            f"Verified with the config's {check['evaluator']}: `mim test` prints the "
            f'{", ".join(check["mim_test"])} of {row}.'
        )
    return (
        f'`mim test` differs: {row} has {_format_metrics(check["compare"])}, but the '
        f"config's {check['evaluator']} gives {_format_metrics(check['mim_test'])}."
        + (f' Known causes: {reasons}.' if reasons else '')
    )


def _format_metrics(metrics: Mapping[MetricName, float]) -> str:
    # pycocotools returns -1 for a metric that it does not compute.
    return ', '.join(
        f'{name} {100 * value:.1f}' if value >= 0 else f'no {name}'
        for name, value in metrics.items()
    )


def _find_runnable_metric(cfg: Config) -> tuple[type | None, ConfigType]:
    for metric_class, metric_cfg in (find_supported_metric(cfg), *list_metrics(cfg)):
        if isinstance(metric_class, type) and issubclass(metric_class, _RUNNABLE_METRICS):
            return metric_class, metric_cfg
    return None, {}


def _get_skip_reason(cfg: Config, metric_class: type | None, metric_cfg: ConfigType) -> str | None:
    if metric_class is None:
        names = ', '.join(cls.__name__ for cls in _RUNNABLE_METRICS)
        return f'test_evaluator has none of {names} for the whole test set'
    if metric_cfg.get('format_only'):
        return 'test_evaluator computes no metrics with format_only=True'
    if issubclass(metric_class, CocoMetric) and 'bbox' not in metric_cfg.get('metric', 'bbox'):
        return f'test_evaluator computes no box AP with metric={metric_cfg["metric"]!r}'
    evaluator_cfg = cfg.test_evaluator
    is_evaluator = isinstance(evaluator_cfg, Mapping) and 'metrics' in evaluator_cfg
    custom_types = {
        'test_evaluator.type': (evaluator_cfg.get('type') if is_evaluator else None, 'Evaluator'),
        'test_cfg.type': ((cfg.get('test_cfg') or {}).get('type'), 'TestLoop'),
        'runner_type': (cfg.get('runner_type'), 'Runner'),
    }
    for key, (value, default_name) in custom_types.items():
        name = getattr(value, '__name__', value)
        if name and name.rpartition('.')[2] != default_name:
            return f'compare does not run {key}={name!r}'
    return None


def _load_or_run_metric(
    metric_cfg: ConfigType,
    loader: ImageLoader,
    evaluator: NMSEvaluator,
    configured_nms: Setting,
    progress: Progress,
) -> _Outcome:
    cache = evaluator.cache
    path = cache.directory / EVALUATOR_FILE_NAME
    ann_file = metric_cfg.get('ann_file')
    # The inputs of the candidates need not be hashed: the file is deleted together with them.
    key = compute_digest(
        metric_cfg,
        get_file_signature(ann_file) if ann_file and Path(ann_file).is_file() else None,
        evaluator.evaluation_set.annotation_digest,
        loader.dataset.metainfo,
        configured_nms,
        evaluator.max_per_img,
    )
    with suppress(KeyError, OSError, TypeError, ValueError):
        record = json.loads(path.read_bytes())
        if record['key'] == key and not find_changed_source(record['sources']):
            outcome = _Outcome(record['metrics'], record['reasons'])
            progress.console.print('Using the cached result of test_evaluator')
            return outcome

    if not loader.has_samples:
        for _ in progress.track(loader, description='Loading the data samples'):
            pass
    progress.add_task('Running test_evaluator', total=None)
    try:
        with create_scratch_directory(cache.directory) as scratch_directory, _suppress_output():
            outcome = _run_metric(metric_cfg, loader, evaluator, configured_nms, scratch_directory)
    except Exception as error:  # the comparison is valid even if `mim test` would fail
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise
        message = ' '.join(f'{type(error).__name__}: {error}'.split())
        outcome = _Outcome({}, [f'test_evaluator failed with {message}'])
        if isinstance(error, (FileNotFoundError, ImportError, MemoryError)):
            return outcome  # the same inputs may succeed later
    record = dict(key=key, sources=snapshot_sources(cache.sources), **outcome._asdict())
    write_atomically(path, json.dumps(record))
    return outcome


def _run_metric(
    metric_cfg: ConfigType,
    loader: ImageLoader,
    evaluator: NMSEvaluator,
    configured_nms: Setting,
    scratch_directory: Path,
) -> _Outcome:
    metric = METRICS.build({k: v for k, v in metric_cfg.items() if k != 'outfile_prefix'})
    metric.dataset_meta = loader.dataset.metainfo
    if isinstance(metric, CocoMetric):
        metric.metrics = ['bbox']
        metric.outfile_prefix = str(scratch_directory / 'results')
    image_inds = [index for batch in loader.sampled_batches for index in batch]
    outputs = evaluator.run_nms(Method('', configured_nms), configured_nms, image_inds)
    for image_index, (detections, _) in zip(image_inds, outputs):
        pred_instances = {name: detections[name] for name in ('bboxes', 'scores', 'labels')}
        metric.process({}, [dict(loader.get_sample(image_index), pred_instances=pred_instances)])
    metrics = {
        name: float(value)
        for key, value in metric.evaluate(len(image_inds)).items()
        if (name := _METRIC_NAME_BY_KEY.get(key.rpartition('/')[2]))
    }
    if not metrics:
        return _Outcome({}, [f'test_evaluator returned none of {", ".join(METRIC_NAMES)}'])
    if skipped_count := len(loader.dataset) - len(set(image_inds)):
        return _Outcome(metrics, [f'the sampler of test_dataloader skips {skipped_count} images'])
    return _Outcome(metrics, [])


@contextmanager
def _suppress_output() -> Iterator[None]:
    MMLogger.get_current_instance()  # a logger keeps the `sys.stdout` that it was created with
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
