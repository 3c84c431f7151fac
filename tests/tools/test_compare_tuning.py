import os
import signal
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from rich.progress import Progress

from mmdet_diou import ops
from mmdet_diou.evaluation.functional.matching import GroundTruth, match_detections
from mmdet_diou.postprocess import apply_nms
from mmdet_diou.postprocess.nms_config import MMCV_NMS_MODULE
from mmdet_diou.registry import NMS
from mmdet_diou.tools.compare import parallel, sweep
from mmdet_diou.tools.compare.methods import Method, build_standard_methods
from mmdet_diou.tools.compare.splits import build_splits
from mmdet_diou.tools.errors import Reason, UsageError
from tests.tools.compare_scenes import (
    build_evaluator,
    compare_scenes,
    make_greedy_method,
    make_random_scenes,
    make_scene,
)

requires_fork = pytest.mark.skipif(sys.platform != 'linux', reason='workers are forked')
# The candidates have an IoU of 0.6, so a threshold of 0.5 suppresses the second, and 0.7 keeps it.
NEIGHBOR_SCENE = make_scene([0, 25], [(0, 0.9), (25, 0.7)])
DUPLICATE_SCENE = make_scene([0], [(0, 0.9), (25, 0.8)])


def list_fold_thresholds(record):
    return [setting['iou_threshold'] for setting in record['fold_nms']]


@pytest.mark.parametrize(
    ('num_images', 'expected'), [(2, [1, 2]), (5, [1, 2, 3, 4, 5]), (12, [2, 4, 7, 9, 12])]
)
def test_build_splits_covers_images_with_consecutive_folds(num_images, expected):
    folds = build_splits([NEIGHBOR_SCENE[0]] * num_images, None).folds
    assert [fold.stop for fold in folds] == expected
    assert [index for fold in folds for index in fold] == list(range(num_images))


@pytest.mark.parametrize(
    ('ignore_flags', 'num_tuning', 'split'),
    [([1, 0, 0], 1, 'tuning'), ([0, 1, 1], 1, 'held-out'), ([1, 1], None, 'test')],
)
def test_build_splits_rejects_split_without_objects(ignore_flags, num_tuning, split):
    ground_truth = [GroundTruth.from_arrays([0, 0, 1, 1], [0], [flag]) for flag in ignore_flags]
    with pytest.raises(UsageError, match=f'the {split} images have no') as exc_info:
        build_splits(ground_truth, num_tuning)
    assert exc_info.value.reason is Reason.INVALID_DATASET


def test_cross_validation_evaluates_no_fold_with_setting_tuned_on_it(tmp_path):
    # Only the first fold benefits from 0.7, and the others do not depend on the threshold.
    scenes = [NEIGHBOR_SCENE] * 4 + [make_scene([0], [(0, 0.9)])] * 16
    results = compare_scenes(tmp_path, scenes, [make_greedy_method(0.5, 0.7)])
    for record in (results['held_out'][1], results['selection']):
        assert list_fold_thresholds(record) == [0.5, 0.7, 0.7, 0.7, 0.7]
        assert record['nms']['iou_threshold'] == 0.7
        assert record['AP50'] == pytest.approx(20 / 24) and record['gain']['value'] == 0
    assert results['recommendation'] is None
    assert results['selection']['decision'] == 'not_significant'
    assert results['sweep']['objective']['Greedy NMS'] == pytest.approx([20 / 24] * 6 + [1] * 6)


def test_tuning_images_select_setting_that_held_out_images_reject(tmp_path):
    scenes = [NEIGHBOR_SCENE] * 5 + [make_scene([0, 300], [(0, 0.9), (25, 0.8), (300, 0.7)])] * 15
    results = compare_scenes(tmp_path, scenes, [make_greedy_method(0.5, 0.7)], num_tuning=5)
    selection = results['selection']
    assert selection['nms']['iou_threshold'] == 0.7 and results['current']['AP50'] == 1
    # Half of the objects are detected at precision 1, and the others at 2 / 3.
    assert selection['gain'] == pytest.approx(dict.fromkeys(['value', 'low', 'high'], -1 / 6))
    assert results['recommendation'] is results['choice'] is None


def test_recommendation_reports_gain_over_current_nms(tmp_path):
    results = compare_scenes(tmp_path, [NEIGHBOR_SCENE] * 10, [make_greedy_method(0.5, 0.7)])
    recommendation = results['recommendation']
    assert recommendation['nms'] == dict(type='greedy_nms', iou_threshold=0.7)
    assert results['choice'] == 'Greedy NMS' and recommendation['metrics']['AP50'] == 1
    gains = {name: gain['value'] for name, gain in recommendation['gains'].items()}
    assert gains == pytest.approx(dict(AP=0.5, AP50=0.5, AP75=0.5, MR=-0.5))
    assert results['selection']['gap']['value'] == 0


@pytest.mark.parametrize(
    ('scenes', 'expected'),
    [([NEIGHBOR_SCENE] * 9, 'too_few_images'), ([DUPLICATE_SCENE] * 10, 'current_is_best')],
)
def test_recommendation_is_null_with_reason(tmp_path, scenes, expected):
    results = compare_scenes(tmp_path, scenes, [make_greedy_method(0.5, 0.7)])
    assert (results['recommendation'], results['selection']['decision']) == (None, expected)


def test_cross_validation_uses_default_setting_for_tuning_set_without_objects(tmp_path):
    scenes = [NEIGHBOR_SCENE] + [make_scene([], [])] * 4
    results = compare_scenes(tmp_path, scenes, [make_greedy_method(0.5, 0.7)])
    assert list_fold_thresholds(results['selection']) == [0.5, 0.7, 0.7, 0.7, 0.7]


def test_selection_skips_method_that_uses_ground_truth(tmp_path):
    oracle = make_greedy_method(0.7, 0.8)._replace(name='Oracle', add_oracle_fields=lambda *_: None)
    results = compare_scenes(
        tmp_path, [NEIGHBOR_SCENE] * 10, [make_greedy_method(0.5, 0.4), oracle]
    )
    assert results['held_out'][-1]['gain']['low'] == 0.5 and results['recommendation'] is None


def test_selection_among_methods_does_not_inflate_gain(tmp_path, monkeypatch):
    class ShuffleScores:
        def __init__(self, seed):
            self.seed = seed

        def __call__(self, candidates):
            rng = np.random.default_rng([self.seed, int(candidates.bboxes[0, 0])])
            candidates.scores = torch.from_numpy(rng.random(len(candidates)))
            return candidates

    # Every method ranks one true and one false positive per image at random, so none is better.
    monkeypatch.setitem(NMS.module_dict, 'shuffle', ShuffleScores)
    scenes = [make_scene([x], [(x, 0.5), (x + 500, 0.5)]) for x in range(50)]
    settings = [dict(type='shuffle', seed=seed) for seed in range(60)]
    methods = [Method(str(seed), item, [dict(item)]) for seed, item in enumerate(settings)]
    methods[0] = methods[0]._replace(name='Greedy NMS')
    results = compare_scenes(tmp_path, scenes, methods)
    best_gain = max(record['gain']['value'] for record in results['held_out'])
    assert results['selection']['gain']['value'] < best_gain - 0.03
    assert results['recommendation'] is None


@pytest.mark.parametrize(('num_faint_objects', 'is_recommended'), [(0, True), (7, False)])
def test_recommendation_rejects_large_ap_loss_for_small_miss_rate_gain(
    tmp_path, num_faint_objects, is_recommended
):
    # The alternative finds one more object. It also drops the faint detections, which rank below
    # 2 false positives per image and so do not affect the miss rate.
    faint_xs = [1000 + 200 * index for index in range(num_faint_objects)]
    candidates = [(0, 0.9), (25, 0.8), (500, 0.4), (700, 0.4), *((x, 0.1) for x in faint_xs)]
    scenes = [make_scene([0, 25, 5000, *faint_xs], candidates)] * 10
    setting = dict(type='greedy_nms', iou_threshold=0.7, score_threshold=0.2)
    methods = [make_greedy_method(0.5, 0.4), Method('Other', setting, [dict(setting)])]
    results = compare_scenes(tmp_path, scenes, methods, 'MR')
    assert results['held_out'][-1]['gain']['high'] == pytest.approx(-1 / (3 + num_faint_objects))
    assert (results['recommendation'] is not None) == is_recommended


@pytest.mark.parametrize(('class_agnostic', 'clip_shape'), [(False, None), (True, [90, 300])])
def test_match_images_equals_separate_nms_of_each_setting(tmp_path, class_agnostic, clip_shape):
    scenes = [*make_random_scenes(3, 0, num_classes=2), make_scene([0], [])]
    evaluator = build_evaluator(tmp_path, scenes, max_per_img=10)
    evaluator.cache.clip_shapes = [clip_shape] * 4
    configured_nms = dict(type='soft_nms', iou_threshold=0.4, class_agnostic=class_agnostic)
    methods = build_standard_methods(configured_nms, True)
    voting = dict(type='greedy_nms', vote_iou_threshold=0.6)
    methods[:0] = [Method('', dict(voting, score_threshold=0.5), [dict(voting, max_num=3)])]
    trials = [
        (method, setting)
        for method in methods
        for setting in method.list_settings()[::2] + method.list_settings()[-1:]
        if not method.uses_ground_truth
    ]
    for (_, setting), matches in zip(trials, evaluator.match_images(trials, range(4)), strict=True):
        images = evaluator.read_images(range(4))
        for actual, (candidates, ground_truth) in zip(matches.unpack(), images, strict=True):
            kept = apply_nms(candidates, setting, 10)
            boxes = kept.bboxes.numpy()
            if clip_shape:
                boxes = boxes.clip(0, [300, 90, 300, 90])
            thresholds = np.linspace(0.5, 0.95, 10)
            expected = match_detections(ground_truth, boxes, kept.scores, kept.labels, thresholds)
            np.testing.assert_equal(tuple(actual), tuple(expected), str(setting))


def test_match_images_names_missing_field(tmp_path):
    setting = dict(type='adaptive_nms')
    with pytest.raises(ValueError, match='adaptive_nms needs density'):
        build_evaluator(tmp_path, [NEIGHBOR_SCENE]).match_images(
            [(Method('', setting), setting)], [0]
        )


def test_run_sweep_runs_each_nms_and_each_vote_once_per_image(tmp_path):
    evaluator = build_evaluator(tmp_path, [NEIGHBOR_SCENE] * 5)
    methods = build_standard_methods(dict(type='nms'), False)
    trials = [(method, setting) for method in methods for setting in method.list_settings()]
    splits = build_splits(evaluator.evaluation_set.ground_truth, None)
    with (
        mock.patch.object(ops.nms, 'run_nms', wraps=ops.nms.run_nms) as run_nms,
        mock.patch.object(ops, 'vote_boxes', wraps=ops.vote_boxes) as vote_boxes,
    ):
        list(sweep.run_sweep(evaluator, trials, 'AP50', splits, 1, Progress(disable=True)))
    # 12 thresholds each for greedy NMS, AdaptiveNMS, and DIoU-NMS at two values of beta
    assert (run_nms.call_count, vote_boxes.call_count) == (5 * 4 * 12, 5 * 3)


def test_build_standard_methods_omits_voting_for_overridden_type(monkeypatch):
    monkeypatch.setattr(MMCV_NMS_MODULE, 'greedy_nms', MMCV_NMS_MODULE.nms, raising=False)
    names = {method.name for method in build_standard_methods(dict(type='nms'), False)}
    assert 'Soft-NMS + voting' in names and 'Greedy NMS + voting' not in names


@requires_fork
def test_comparison_is_identical_with_workers_and_several_passes(tmp_path, monkeypatch):
    scenes = make_random_scenes(10, 0)
    methods = build_standard_methods(dict(type='nms'), False)
    serial = compare_scenes(tmp_path, scenes, methods)
    monkeypatch.setattr(parallel, 'count_available_cores', lambda: 2)
    monkeypatch.setattr(sweep, '_MIN_EVALUATIONS_FOR_WORKERS', 0)
    monkeypatch.setattr(sweep, '_IMAGES_PER_TASK', 3)
    monkeypatch.setattr(sweep, '_MAX_DETECTIONS_PER_PASS', 10 * 48 * 15)
    forked = compare_scenes(tmp_path, scenes, methods, num_workers=2)
    for results in (serial, forked):
        for record in (*results['held_out'], results['selection']):
            del record['ms_per_image']
    assert (forked['held_out'], forked['selection']) == (serial['held_out'], serial['selection'])


@requires_fork
def test_run_tasks_reports_progress_and_failures_of_workers(monkeypatch):
    monkeypatch.setattr(parallel, 'count_available_cores', lambda: 2)
    progress = Progress(disable=True)

    def get_process_id(index, count_step):
        count_step()
        return index, os.getpid()

    inds, process_ids = zip(*parallel.run_tasks(get_process_id, 9, 9, 2, progress))
    assert inds == tuple(range(9)) and os.getpid() not in process_ids
    assert progress.tasks[0].completed == 9
    with pytest.raises(ZeroDivisionError):
        list(parallel.run_tasks(lambda index, _: 1 / index, 9, 1, 2, progress))
    with pytest.raises(UsageError, match='use fewer with --workers'):
        list(parallel.run_tasks(lambda *_: signal.raise_signal(signal.SIGKILL), 9, 1, 2, progress))
