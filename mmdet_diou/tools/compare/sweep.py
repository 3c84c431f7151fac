"""Runs each NMS setting once on every image, and computes its objective on each tuning set."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import closing
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from rich.progress import Progress

from mmdet_diou.evaluation.functional.matching import PackedMatches

from .methods import Method
from .nms_evaluator import NMSEvaluator
from .parallel import run_tasks
from .schema import MetricName, Setting
from .shared_nms import get_nms_key
from .splits import Splits

# With fewer settings times images than this, starting the workers takes longer than they save.
_MIN_EVALUATIONS_FOR_WORKERS = 10_000
_IMAGES_PER_TASK = 32
# A pass over the images evaluates as many settings as yield this many detections, which take about
# 16 bytes each. Fewer passes read and vote less often.
_MAX_DETECTIONS_PER_PASS = 12_000_000

_Trials = dict[Hashable, tuple[Method, Setting]]  # by setting key


class SettingResult(NamedTuple):
    """The evaluation of one setting.

    Attributes:
        key: The output of ``get_setting_key``.
        matches: The matches of every test image.
        tuning_objectives: The objective on each tuning set of ``Splits``, shape ``(K + 1,)``. It is
            NaN for a set without objects.
        held_out_objective: The objective on the held-out images.
    """

    key: Hashable
    matches: PackedMatches
    tuning_objectives: np.ndarray
    held_out_objective: float


def get_setting_key(method: Method, setting: Setting) -> Hashable:
    """Get a value that is equal for the methods and settings that give the same detections."""
    return method.add_oracle_fields, repr(sorted(setting.items()))


def run_sweep(
    evaluator: NMSEvaluator,
    trials: Iterable[tuple[Method, Setting]],
    objective: MetricName,
    splits: Splits,
    num_workers: int,
    progress: Progress,
) -> Iterator[SettingResult]:
    """Evaluate settings in a few passes over the images, which the workers share.

    Args:
        evaluator: Runs a setting on the cached candidates.
        trials: The settings, each with its method.
        objective: The metric to compute.
        splits: The image sets to compute it on.
        num_workers: The maximum number of processes.
        progress: The progress display.

    Yields:
        The result of each distinct setting, starting with the first of ``trials``. Only those of
        about one pass are in memory at a time, with any number of workers.
    """
    passes = _plan_passes(evaluator, trials)
    image_inds = splits.image_inds
    chunks = [
        image_inds[start : start + _IMAGES_PER_TASK] for start in image_inds[::_IMAGES_PER_TASK]
    ]
    group_inds = splits.get_group_inds()
    tuning_weights = splits.get_tuning_weights()
    held_out_weights = np.arange(tuning_weights.shape[1]) < len(splits.folds)
    weights = np.vstack([tuning_weights, held_out_weights])

    def match_chunk(index: int, count_image: Callable[[], None]) -> list[PackedMatches]:
        pass_index, chunk_index = divmod(index, len(chunks))
        pass_trials = list(passes[pass_index].values())
        return evaluator.match_images(pass_trials, chunks[chunk_index], count_image)

    if sum(map(len, passes)) * len(image_inds) < _MIN_EVALUATIONS_FOR_WORKERS:
        num_workers = 1
    if num_workers > 1:  # load or compile the kernels once, so that the workers inherit them
        for pass_trials in passes:
            evaluator.match_images(list(pass_trials.values()), image_inds[:1])
    num_tasks, num_steps = len(passes) * len(chunks), len(passes) * len(image_inds)
    with closing(run_tasks(match_chunk, num_tasks, num_steps, num_workers, progress)) as outputs:
        for pass_trials in passes:
            parts_by_key = dict(zip(pass_trials, zip(*islice(outputs, len(chunks)))))
            for key in pass_trials:
                matches = PackedMatches.concatenate(parts_by_key.pop(key))
                ranking = evaluator.build_ranking(matches, image_inds, group_inds)
                protocol = evaluator.evaluation_set.protocol
                values = protocol.compute_metric(objective, ranking, weights)
                yield SettingResult(key, matches, values[:-1], values[-1].item())


def _plan_passes(
    evaluator: NMSEvaluator, trials: Iterable[tuple[Method, Setting]]
) -> list[_Trials]:
    """Divide the distinct settings. Those that differ only in voting are in the same pass."""
    groups: dict[tuple[Hashable, str], _Trials] = {}
    for method, setting in trials:
        group = groups.setdefault((method.add_oracle_fields, get_nms_key(setting)), {})
        group.setdefault(get_setting_key(method, setting), (method, setting))
    max_detections = int(evaluator.cache.count_candidates().clip(0, evaluator.max_per_img).sum())
    max_settings = _MAX_DETECTIONS_PER_PASS // max(max_detections, 1)
    passes: list[_Trials] = []
    for _, keys in groupby(groups, key=itemgetter(0)):
        passes.append({})
        for key in keys:
            if passes[-1] and len(passes[-1]) + len(groups[key]) > max_settings:
                passes.append({})
            passes[-1].update(groups[key])
    return passes
