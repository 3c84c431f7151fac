"""Compares NMS methods on candidates that a test writes, without a detector."""

import json
from types import SimpleNamespace

import numpy as np
from mmengine.config import Config
from rich.progress import Progress

from mmdet_diou.evaluation.functional.matching import GroundTruth
from mmdet_diou.tools.compare.candidate_cache import CandidateCache
from mmdet_diou.tools.compare.comparison import Comparison
from mmdet_diou.tools.compare.evaluation_set import EvaluationProtocol
from mmdet_diou.tools.compare.methods import Method
from mmdet_diou.tools.compare.nms_evaluator import NMSEvaluator
from mmdet_diou.tools.compare.results import collect_results
from mmdet_diou.tools.compare.splits import build_splits


def make_box(x):
    """Two such boxes that are `d` apart have an IoU of `(100 - d) / (100 + d)`."""
    return [x, 0, x + 100, 100]


def make_scene(object_xs, candidates):
    """Make one image of class 0. A candidate is `(x, score, *embedding)`."""
    rows = [[*make_box(x), score, 0, *embedding] for x, score, *embedding in candidates]
    zeros = [0] * len(object_xs)
    return GroundTruth.from_arrays([*map(make_box, object_xs)], zeros, zeros), np.array(rows)


def make_random_scenes(num_images, seed, num_classes=1):
    """Make crowds with 8 noisy candidates per object, whose embedding identifies that object."""
    rng = np.random.default_rng(seed)
    scenes = []
    for _ in range(num_images):
        boxes = np.array([make_box(x) for x in rng.uniform(0, 300, 6)])
        labels = rng.integers(num_classes, size=6)
        object_inds = np.arange(6).repeat(8)
        noise = rng.normal(0, 8, (48, 4))
        scores = rng.uniform(0.5, 1, 48) * np.exp(-np.abs(noise).mean(axis=1) / 20)
        columns = boxes[object_inds] + noise, scores, labels[object_inds], np.eye(6)[object_inds]
        scenes.append((GroundTruth.from_arrays(boxes, labels, [0] * 6), np.column_stack(columns)))
    return scenes


def build_evaluator(directory, scenes, max_per_img=None):
    ground_truth, image_rows = zip(*scenes)
    bounds = np.cumsum([0, *map(len, image_rows)]).tolist()
    rows = np.concatenate([rows for rows in image_rows if len(rows)]).astype(np.float32)
    rows.tofile(directory / 'rows.float32')
    index = dict(
        width=rows.shape[1],
        row_ranges=list(zip(bounds, bounds[1:])),  # noqa: RUF007
        clip_shapes=[None] * len(scenes),
        network_ms=0,
        sources={},
    )
    (directory / 'index.json').write_text(json.dumps(index))
    evaluation_set = SimpleNamespace(
        ground_truth=list(ground_truth),
        image_ids=list(range(len(scenes))),
        protocol=EvaluationProtocol('', 'area', {}),
    )
    return NMSEvaluator(evaluation_set, CandidateCache(directory), max_per_img)


def make_greedy_method(*thresholds):
    default, *alternatives = (dict(type='greedy_nms', iou_threshold=t) for t in thresholds)
    return Method('Greedy NMS', default, alternatives)


def compare_scenes(directory, scenes, methods, objective='AP50', num_tuning=None, num_workers=1):
    """Return the content of `results.json`, where the first method is the config's NMS."""
    evaluator = build_evaluator(directory, scenes)
    splits = build_splits(evaluator.evaluation_set.ground_truth, num_tuning)
    progress = Progress(disable=True)
    comparison = Comparison(
        evaluator, methods, methods[0], objective, splits, num_workers, progress
    )
    model = dict(
        type='mmdet.RetinaNet',
        bbox_head=dict(type='mmdet.RetinaHead'),
        test_cfg=dict(nms=methods[0].default_setting),
    )
    return collect_results(comparison, Config(dict(model=model)), 'x.pth', None, directory / 'x.py')
