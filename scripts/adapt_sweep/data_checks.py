"""Checks that a config from ``adapt --data --epochs`` loads the data, trains and validates."""

from __future__ import annotations

import copy
import json
import math
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from mmdet.models import RPN
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.optim import OptimWrapper
from mmengine.registry import PARAM_SCHEDULERS
from mmengine.runner import Runner
from PIL import Image

from mmdet_diou.tools.config.inspection import ConfigNode

from .checks import (
    CORNER_MODEL_OPTIONS,
    UNTRAINED_MODEL_OPTIONS,
    build_untrained_model,
    prepare_model_cfg,
)

EPOCH_COUNT = 6
_CLASSES = ('circle', 'square', 'triangle')
_IMAGE_COUNTS = dict(train=64, val=2)
_BOXES = [(10, 10, 70, 90), (50, 40, 70, 70), (30, 70, 50, 50)]
_LOADER_KEYS = ('train_dataloader', 'val_dataloader', 'test_dataloader')
# A run reduces each larger size of a pipeline to the first of these that the model accepts.
_MAX_UNCHANGED_SIZE = 512
_REDUCED_SIZES = (128, 384)
_SIZE_KEYS = ('scale', 'scales', 'img_scale', 'crop_size', 'size')


def write_dataset(directory: Path) -> None:
    """Write random images, each with one box and its mask for each class, in COCO format."""
    directory.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    categories = [dict(id=label + 1, name=name) for label, name in enumerate(_CLASSES)]
    for split, image_count in _IMAGE_COUNTS.items():
        images = [dict(id=index, file_name=f'{split}_{index}.png') for index in range(image_count)]
        for image in images:
            pixels = generator.integers(256, size=(128, 128, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / str(image['file_name']))
        annotations = [
            dict(
                image_id=image['id'],
                category_id=label + 1,
                bbox=[x, y, w, h],
                segmentation=[[x, y, x + w, y, x + w, y + h, x, y + h]],
            )
            for image in images
            for label, (x, y, w, h) in enumerate(_BOXES)
        ]
        content = dict(images=images, annotations=annotations, categories=categories)
        (directory / f'{split}.json').write_text(json.dumps(content))


def check_data_loads(cfg: Config) -> None:
    """Load a sample of each data loader's dataset, and step through the learning rate schedule.

    Raises:
        AssertionError: If a dataset has other classes, or the schedule does not fit the run.
    """
    for key in filter(cfg.get, _LOADER_KEYS):
        dataset = DATASETS.build(cfg[key].dataset)
        assert dataset.metainfo['classes'] == _CLASSES, f'{key} has other classes'
        assert dataset[0]['data_samples'] is not None, f'{key} has no sample'
        if key == 'train_dataloader':
            _check_schedule(cfg, math.ceil(len(dataset) / cfg[key].get('batch_size', 1)))


def _check_schedule(cfg: Config, epoch_length: int) -> None:
    by_epoch = 'max_epochs' in cfg.train_cfg
    expected_length = EPOCH_COUNT if by_epoch else EPOCH_COUNT * epoch_length
    assert cfg.train_cfg['max_epochs' if by_epoch else 'max_iters'] == expected_length
    base_lr = cfg.optim_wrapper.optimizer.lr
    optimizer = OptimWrapper(torch.optim.SGD([torch.zeros(1, requires_grad=True)], base_lr))
    default_args = dict(optimizer=optimizer, epoch_length=epoch_length)
    schedulers = [
        PARAM_SCHEDULERS.build(item, default_args=default_args) for item in cfg.param_scheduler
    ]
    rates = []
    for iteration in range(1, EPOCH_COUNT * epoch_length + 1):
        rates.append(optimizer.get_lr()['lr'][0])
        for scheduler in schedulers:
            if not scheduler.by_epoch or (by_epoch and iteration % epoch_length == 0):
                scheduler.step()
    assert math.isclose(max(rates), base_lr), f'the peak learning rate is {max(rates)}'


def check_runner_trains(cfg: Config) -> None:
    """Train for one iteration with MMEngine's ``Runner``, and validate on one batch.

    Raises:
        AssertionError: If a head has another number of classes, the loss is not finite, or the
            evaluator returns no metric for the predicted boxes.
    """
    small_size, large_size = _REDUCED_SIZES
    try:
        _train_and_validate(_shrink_run(cfg, small_size, batch_size=1))
    except (RuntimeError, ValueError):  # a feature map or the batch is too small for a layer
        _train_and_validate(_shrink_run(cfg, large_size, batch_size=2))


def _train_and_validate(cfg: Config) -> None:
    options = UNTRAINED_MODEL_OPTIONS | (
        CORNER_MODEL_OPTIONS if 'Hourglass' in str(cfg.model) else {}
    )
    if cfg.get('data_preprocessor'):
        cfg.model.setdefault('data_preprocessor', cfg.data_preprocessor)
    model = build_untrained_model(prepare_model_cfg(cfg.model, options))
    for name, module in model.named_modules():
        if not isinstance(model, RPN) and not name.startswith(('rpn_head', 'backbone')):
            class_count = getattr(module, 'num_classes', len(_CLASSES))
            assert class_count == len(_CLASSES), f'{name} has {class_count} classes'
    box_counts = []

    def record_box_count(module: object, args: object, output: object) -> None:
        if isinstance(output, list):
            box_counts.append(len(output[0].pred_instances))

    model.register_forward_hook(record_box_count)
    with (
        tempfile.TemporaryDirectory() as cfg.work_dir,
        mock.patch.object(Runner, 'build_model', return_value=model),
        # Formatting the config takes longer than most of the runs.
        mock.patch.object(Config, 'pretty_text', ''),
        mock.patch.object(Runner, '_init_model_weights'),
    ):
        runner = Runner.from_cfg(cfg)
        runner.train()
    scalars = runner.message_hub.log_scalars
    assert math.isfinite(scalars['train/loss'].current()), 'the loss is not finite'
    assert box_counts, 'the validation did not run'
    has_metric = any(key.startswith('val/') and key.count('/') > 1 for key in scalars)
    assert has_metric or not any(box_counts), 'the evaluator returned no metric'


def _shrink_run(cfg: Config, size: int, batch_size: int) -> Config:
    """Copy ``cfg`` with one small batch per data loader, no downloads and no checkpoints."""
    cfg = copy.deepcopy(cfg)
    for key in filter(cfg.get, _LOADER_KEYS):
        cfg[key].update(
            batch_size=batch_size, num_workers=0, persistent_workers=False, pin_memory=False
        )
        for node in ConfigNode((), cfg[key]).iterate_nodes():
            node.cfg.update(
                {k: _shrink_size(node.cfg[k], size) for k in _SIZE_KEYS if k in node.cfg}
            )
            if 'ann_file' in node.cfg:
                node.cfg['indices'] = batch_size
            elif 'times' in node.cfg:
                node.cfg['times'] = 1
            elif 'border' in node.cfg and node.cfg['type'] == 'RandomAffine':
                node.cfg['border'] = (-size // 2,) * 2
    cfg.train_cfg['max_epochs' if 'max_epochs' in cfg.train_cfg else 'max_iters'] = 1
    cfg.train_cfg.val_begin = 1
    cfg.optim_wrapper.type = 'OptimWrapper'  # mixed precision requires a GPU
    cfg.optim_wrapper.pop('loss_scale', None)
    cfg.default_hooks.checkpoint = None
    cfg.load_from = None
    cfg.visualizer.vis_backends = None  # it is global, and would keep the first run's work_dir
    cfg.randomness = dict(seed=0)
    return cfg


def _shrink_size(value: Any, size: int) -> Any:
    if not isinstance(value, (list, tuple)):
        return value
    if all(isinstance(item, int) for item in value) and max(value) > _MAX_UNCHANGED_SIZE:
        return (size,) * len(value)
    return type(value)(_shrink_size(item, size) for item in value)
