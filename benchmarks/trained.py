"""Trained detectors on their validation images: the NMS, the head, and all of ``mim test``."""

from __future__ import annotations

import copy
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from mmdet.registry import MODELS
from mmdet.utils import InstanceList
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner, load_checkpoint

from .harness import BenchmarkCase, BenchmarkOptions
from .heads import check_detections
from .inputs import make_clustered_boxes
from .nms import IOU_THRESHOLD, build_nms_case


def generate_cases(options: BenchmarkOptions) -> Iterator[BenchmarkCase]:
    """Generate the ``trained`` suite.

    Args:
        options: Each of its ``checkpoints`` must be in a directory with exactly one config file,
            as a ``Runner`` writes them.

    Yields:
        For each checkpoint: the NMS and ``predict_by_feat`` on the first test batch, and
        ``mim test`` on the whole test set.
    """
    for checkpoint in options.checkpoints:
        (config,) = checkpoint.parent.glob('*.py')
        yield from _generate_detector_cases(config, checkpoint, options.device)


def _generate_detector_cases(
    config: Path, checkpoint: Path, device: torch.device
) -> Iterator[BenchmarkCase]:
    cfg = Config.fromfile(config)
    name = checkpoint.parent.name
    init_default_scope('mmdet')
    model = MODELS.build(cfg.model).to(device).eval()
    load_checkpoint(model, str(checkpoint), map_location='cpu', logger='silent')
    batch = model.data_preprocessor(next(iter(Runner.build_dataloader(cfg.test_dataloader))))
    with torch.no_grad():
        outputs = model.bbox_head(model.extract_feat(batch['inputs']))[:2]

    # Without its embeddings, the outputs of a FeatureNMS head are those of its base class.
    head_cfg = {key: value for key, value in cfg.model.bbox_head.items() if 'embedding' not in key}
    head = MODELS.build(dict(head_cfg, type=head_cfg['type'].replace('mmdet_diou.FeatureNMS', '')))

    def bind_head(nms_type: str) -> partial[InstanceList]:
        test_cfg = copy.deepcopy(cfg.model.test_cfg)
        test_cfg.nms = dict(type=nms_type, iou_threshold=IOU_THRESHOLD)
        img_metas = [sample.metainfo for sample in batch['data_samples']]
        return partial(head.predict_by_feat, *outputs, batch_img_metas=img_metas, cfg=test_cfg)

    instances = bind_head('nms')(with_nms=False)[0]
    candidates = make_clustered_boxes(len(instances))._replace(
        boxes=instances.bboxes, scores=instances.scores, labels=instances.labels
    )
    max_num = cfg.model.test_cfg.max_per_img
    yield build_nms_case(
        f'{len(instances):,} candidates from {name}, keep {max_num}', candidates, max_num
    )
    yield BenchmarkCase(
        f'predict_by_feat, {name}',
        bind_head('diou_nms'),
        {'built-in head': bind_head('nms')},
        lambda _, baseline_output: check_detections(bind_head('greedy_nms')(), baseline_output),
    )
    yield BenchmarkCase(
        f'mim test with greedy_nms, {name}',
        partial(_run_mim_test, config, checkpoint, 'greedy_nms'),
        {"mmcv's NMS": partial(_run_mim_test, config, checkpoint, 'nms')},
        partial(torch.testing.assert_close, rtol=0, atol=1.1e-3),
    )


def _run_mim_test(config: Path, checkpoint: Path, nms_type: str) -> float:
    """Run ``mim test``, and return the ``coco/bbox_mAP`` that it logs."""
    with tempfile.TemporaryDirectory() as work_dir:
        command = [sys.executable, '-m', 'mim', 'test', 'mmdet', str(config)]
        command += ['--checkpoint', str(checkpoint), '--work-dir', work_dir]
        command += ['--cfg-options', f'model.test_cfg.nms.type={nms_type}']
        log = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.findall(r'coco/bbox_mAP: (\S+)', log)[-1])
