"""The overrides that set the length of training, and everything that depends on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from mmdet.registry import HOOKS

from mmdet_diou.tools.config.inspection import ConfigNode, list_class_names
from mmdet_diou.tools.config.loading import MMDET_CONFIG_DIRECTORY
from mmdet_diou.tools.config.overrides import Overrides
from mmdet_diou.tools.errors import Reason, UsageError

from .dataloaders import count_iters_per_epoch, list_dataset_nodes
from .schedulers import add_scheduler_overrides
from .timeline import Timeline
from .user_data import UserData

_YOLOX_DEFAULT_LAST_EPOCHS = 15
_DEFAULT_VAL_ITERS = 1000
_MMDET_GPU_COUNT = 8


def add_schedule_overrides(
    overrides: Overrides, detector: ConfigNode, epochs: int | None, data: UserData | None
) -> None:
    """Fit the training schedule to a number of epochs, or to the size of a dataset, or to both.

    Args:
        overrides: The overrides to add to.
        detector: The node of the detector in ``overrides.base_cfg``.
        epochs: The length of the new run. ``None`` keeps the base config's.
        data: The dataset that replaces the base config's, if any.

    Raises:
        UsageError: If ``epochs`` is set and the config does not train, or its schedule cannot be
            rescaled.
    """
    cfg = overrides.base_cfg
    train_cfg = cfg.get('train_cfg') or {}
    by_epoch = train_cfg.get('max_epochs') is not None
    length_key = 'max_epochs' if by_epoch else 'max_iters'
    if not train_cfg.get(length_key) or not list_dataset_nodes(cfg, 'train_dataloader'):
        if epochs is None:
            return
        raise UsageError(
            Reason.INVALID_ARGUMENT,
            f'--epochs {epochs} does not apply: the config has no train_dataloader, or neither '
            'train_cfg.max_epochs nor train_cfg.max_iters',
        )
    iters_per_epoch = _find_iters_per_epoch(overrides, data, is_required=not by_epoch)
    steps_per_epoch = 1 if by_epoch or iters_per_epoch is None else iters_per_epoch
    base_length = train_cfg[length_key]
    timeline = Timeline(base_length, base_length if epochs is None else epochs * steps_per_epoch)
    iter_count = None
    if iters_per_epoch is not None:
        iter_count = timeline.length * iters_per_epoch // steps_per_epoch
        overrides.notes.append(
            f'Training: {math.ceil(timeline.length / steps_per_epoch)} epochs, {iter_count} '
            f'iterations at batch_size={cfg.train_dataloader.get("batch_size", 1)} on one GPU'
        )

    if timeline.length != base_length:
        comment = '' if by_epoch else f'{epochs} epochs on one GPU.'
        overrides.set_value(('train_cfg', length_key), timeline.length, comment)
        scale_interval = partial(_scale_interval, timeline, steps_per_epoch)
        _add_loop_overrides(overrides, timeline, by_epoch, scale_interval)
        _add_hook_overrides(overrides, timeline, by_epoch, scale_interval)
        _add_model_overrides(overrides, detector, timeline, by_epoch)
    add_scheduler_overrides(overrides, timeline, by_epoch, iter_count)
    if data is not None:
        _add_lr_scaling_override(overrides)


def _find_iters_per_epoch(
    overrides: Overrides, data: UserData | None, is_required: bool
) -> int | None:
    try:
        return count_iters_per_epoch(overrides.base_cfg, data)
    except UsageError:
        raise
    except Exception as error:  # a dataset's constructor can raise any exception
        problem = f'cannot read the training set: {error}'
    if is_required:
        raise UsageError(
            Reason.INVALID_DATASET,
            f'--epochs needs the length of an epoch to set train_cfg.max_iters, but {problem}',
        )
    overrides.notes.append(f'Warning: a warmup in iterations keeps its length; {problem}')
    return None


def _scale_interval(timeline: Timeline, steps_per_epoch: int, interval: int) -> int:
    """Shorten an interval in proportion to the run, to a whole number of epochs."""
    epoch_count = max(round(timeline.scale_duration(interval) / steps_per_epoch), 1)
    return min(epoch_count * steps_per_epoch, interval)


def _rescale_option(
    overrides: Overrides, node: ConfigNode, key: str, scale: Callable, default: int | None = None
) -> None:
    value = node.cfg.get(key, default)
    if value and scale(value) != value:
        overrides.merge_value((*node.key_path, key), scale(value))


def _add_loop_overrides(
    overrides: Overrides, timeline: Timeline, by_epoch: bool, scale_interval: Callable[[int], int]
) -> None:
    def scale_dynamic_intervals(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(timeline.scale_point(begin), scale_interval(step)) for begin, step in pairs]

    loop = ConfigNode(('train_cfg',), overrides.base_cfg.train_cfg)
    default_interval = 1 if by_epoch else _DEFAULT_VAL_ITERS
    _rescale_option(overrides, loop, 'val_interval', scale_interval, default_interval)
    _rescale_option(overrides, loop, 'dynamic_intervals', scale_dynamic_intervals)
    _rescale_option(overrides, loop, 'switch_iter', timeline.scale_point)
    if loop.cfg.get('val_begin', 1) > 1:
        _rescale_option(
            overrides,
            loop,
            'val_begin',
            lambda step: min(timeline.scale_point(step), timeline.length),
        )


def _add_hook_overrides(
    overrides: Overrides, timeline: Timeline, by_epoch: bool, scale_interval: Callable[[int], int]
) -> None:
    def scale_last_epochs(epoch_count: int) -> int:
        # The hook switches one epoch early, and the first epoch keeps its augmentation.
        scaled = timeline.length - timeline.scale_point(timeline.base_length - epoch_count)
        return max(min(scaled, timeline.length - 2), 0)

    cfg = overrides.base_cfg
    hook_cfgs = {
        ('default_hooks', key): item for key, item in (cfg.get('default_hooks') or {}).items()
    }
    hook_cfgs |= {('custom_hooks', i): item for i, item in enumerate(cfg.get('custom_hooks') or [])}
    for key_path, hook_cfg in hook_cfgs.items():
        if not isinstance(hook_cfg, Mapping):
            continue
        hook = ConfigNode(key_path, hook_cfg)
        class_names = list_class_names(hook_cfg, HOOKS) if 'type' in hook_cfg else []
        for key in ('switch_epoch', 'begin_epoch') if by_epoch else ('begin_iter',):
            _rescale_option(overrides, hook, key, timeline.scale_point)
        if by_epoch and 'YOLOXModeSwitchHook' in class_names:
            _rescale_option(
                overrides, hook, 'num_last_epochs', scale_last_epochs, _YOLOX_DEFAULT_LAST_EPOCHS
            )
        is_checkpoint_hook = key_path[-1] == 'checkpoint' or 'CheckpointHook' in class_names
        if is_checkpoint_hook and hook_cfg.get('by_epoch', True) == by_epoch:
            _rescale_option(overrides, hook, 'interval', scale_interval)
            _rescale_option(overrides, hook, 'save_begin', timeline.scale_point)


def _add_model_overrides(
    overrides: Overrides, detector: ConfigNode, timeline: Timeline, by_epoch: bool
) -> None:
    """Rescale the epoch at which TOOD changes its assigner, and the warmup of BoxInst's loss."""
    for node in detector.iterate_nodes():
        if by_epoch:
            _rescale_option(overrides, node, 'initial_epoch', timeline.scale_point)
        elif node.key_path[-1] == 'mask_head' and 'type' in node.cfg:
            default = node.get_option('warmup_iters')
            _rescale_option(overrides, node, 'warmup_iters', timeline.scale_point, default)


def _add_lr_scaling_override(overrides: Overrides) -> None:
    """Enable ``auto_scale_lr`` in a built-in config, whose learning rate is for eight GPUs.

    Some of them inherit a ``base_batch_size`` that is not theirs, and any other config may have a
    learning rate that is already tuned.
    """
    cfg = overrides.base_cfg
    options = cfg.get('auto_scale_lr') or {}
    total_batch_size = _MMDET_GPU_COUNT * cfg.train_dataloader.get('batch_size', 1)
    is_builtin = Path(cfg.filename).resolve().is_relative_to(MMDET_CONFIG_DIRECTORY.resolve())
    if (
        is_builtin
        and options.get('base_batch_size') == total_batch_size
        and not options.get('enable')
    ):
        comment = f'The learning rate is for a total batch size of {total_batch_size}.'
        overrides.set_value(('auto_scale_lr',), dict(enable=True), comment)
