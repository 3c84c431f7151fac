"""``evaluate`` against the fastest COCO evaluators, from two JSON files to the metrics."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import faster_coco_eval
import hotcoco
import msgspec
import numpy as np

from mmdet_diou.evaluation import evaluate

from .harness import BenchmarkCase, BenchmarkOptions

_OBJECTS_PER_IMAGE = 23  # the mean in CrowdHuman


def generate_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``evaluation`` suite.

    Args:
        options: Its ``seed`` determines the generated files.

    Yields:
        A small case and one of the size of CrowdHuman's validation set. The files of a case exist
        only until the next case is requested.
    """
    for image_count, detections_per_image in ((100, 100), (4370, 1000)):
        with tempfile.TemporaryDirectory() as directory:
            files = _write_files(Path(directory), image_count, detections_per_image, options.seed)
            baselines = {'hotcoco': partial(_run_coco_eval, hotcoco.COCO, hotcoco.COCOeval, *files)}
            # On the large case, faster-coco-eval needs many gigabytes of memory.
            if image_count * detections_per_image < 1e6:
                baselines['faster-coco-eval'] = partial(
                    _run_coco_eval, faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster, *files
                )
            yield BenchmarkCase(
                f'evaluate, {image_count:,} images × {detections_per_image:,} detections',
                partial(evaluate, *files, interpolation='coco'),
                baselines,
                _check_outputs,
            )


def _write_files(
    output_directory: Path, image_count: int, detections_per_image: int, seed: int
) -> tuple[str, str]:
    """Write a COCO annotation file and a results file, and return their paths."""
    rng = np.random.default_rng(seed)
    annotations: list[dict] = []
    results: list[dict] = []
    for image_id in range(image_count):
        gt_boxes = rng.uniform((0, 0, 20, 60), (1200, 600, 100, 250), (_OBJECTS_PER_IMAGE, 4))
        gt_inds = rng.integers(_OBJECTS_PER_IMAGE, size=detections_per_image)
        pred_boxes = np.abs(gt_boxes[gt_inds] + rng.normal(0, 6, (detections_per_image, 4)))
        scores = rng.random(detections_per_image)
        ids = dict(image_id=image_id, category_id=1)
        annotations += [dict(ids, bbox=box, area=1, iscrowd=0) for box in gt_boxes.tolist()]
        results += [
            dict(ids, bbox=box, score=score)
            for box, score in zip(pred_boxes.round(2).tolist(), scores.round(6).tolist())
        ]
    ground_truth = dict(
        images=[dict(id=i, width=1300, height=850, file_name='') for i in range(image_count)],
        annotations=[dict(annotation, id=i + 1) for i, annotation in enumerate(annotations)],
        categories=[dict(id=1, name='person')],
    )
    annotation_file = output_directory / 'annotations.json'
    annotation_file.write_text(json.dumps(ground_truth))
    results_file = output_directory / 'results.json'
    results_file.write_bytes(msgspec.json.encode(results))
    return str(annotation_file), str(results_file)


def _run_coco_eval(
    coco_class: type, evaluator_class: type, annotation_file: str, results_file: str
) -> list[float]:
    """Return AP50 and AP75. Like ``evaluate``, use only these thresholds and one area range."""
    with redirect_stdout(StringIO()):
        ground_truth = coco_class(annotation_file)
        evaluator = evaluator_class(ground_truth, ground_truth.loadRes(results_file), 'bbox')
        evaluator.params.iouThrs = [0.5, 0.75]
        evaluator.params.maxDets = [1000]
        evaluator.params.areaRng = [[0, 1e10]]
        evaluator.params.areaRngLbl = ['all']
        evaluator.evaluate()
        evaluator.accumulate()
    return np.asarray(evaluator.eval['precision']).reshape(2, -1).mean(axis=1).tolist()


def _check_outputs(metrics: dict[str, float], baseline_aps: list[float]) -> None:
    np.testing.assert_allclose([metrics['AP50'], metrics['AP75']], baseline_aps, atol=1e-9)
