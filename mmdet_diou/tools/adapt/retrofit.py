"""The overrides that freeze a trained detector and train only a new embedding branch."""

from __future__ import annotations

from mmdet.registry import HOOKS
from mmdet.utils import ConfigType

from mmdet_diou.models import Retrofit
from mmdet_diou.tools.checkpoint import load_weights, read_weights
from mmdet_diou.tools.config.inspection import ConfigNode, list_class_names
from mmdet_diou.tools.config.overrides import Overrides
from mmdet_diou.tools.errors import Reason, UsageError

from .fine_tuning import add_checkpoint_overrides, build_model

MAX_ITERS = 1000
# Resuming restores the end of the schedule, so a run that continues past it stays at this ratio.
_FINAL_LR_RATIO = 0.1
# The first two average or synchronize the frozen weights, which introduces rounding errors. The
# last two trigger at an epoch, and the retrofit's training loop is iteration-based.
_INCOMPATIBLE_HOOKS = ('EMAHook', 'SyncNormHook', 'YOLOXModeSwitchHook', 'PipelineSwitchHook')


def add_retrofit_overrides(overrides: Overrides, detector: ConfigNode, checkpoint: str) -> None:
    """Wrap a detector in ``Retrofit``, load its weights, and set a short training schedule.

    Args:
        overrides: The overrides to add to.
        detector: The node of the detector in ``overrides.base_cfg``.
        checkpoint: The path or URL of the trained detector's weights.

    Raises:
        UsageError: If another model wraps the detector, the config has no ``train_dataloader`` or
            an unregistered type, or the checkpoint is unreadable or does not match the detector.
    """
    base_cfg = overrides.base_cfg
    if detector.key_path != ('model',):
        raise UsageError(
            Reason.UNSUPPORTED_DETECTOR,
            f'--retrofit does not apply: model.type={base_cfg["model"]["type"]!r} wraps a detector',
        )
    if not base_cfg.get('train_dataloader'):
        raise UsageError(
            Reason.INVALID_DATASET, '--retrofit does not apply: the config has no train_dataloader'
        )
    # Report a mismatched checkpoint now, because training would only log it.
    model = build_model(detector)
    load_weights(model, read_weights(checkpoint), optional_substring='embedding.')

    if detector.cls is not Retrofit:
        comment = 'Everything but the embedding is frozen, batch-norm statistics included.'
        overrides.set_value(('model', 'type'), 'mmdet_diou.Retrofit', comment)
        overrides.set_value(('model', 'detector'), detector.cfg['type'])
    add_checkpoint_overrides(overrides, detector, checkpoint)
    _add_schedule_overrides(overrides)


def _add_schedule_overrides(overrides: Overrides) -> None:
    base_cfg = overrides.base_cfg
    overrides.set_value(
        ('train_cfg',),
        dict(_delete_=True, type='IterBasedTrainLoop', max_iters=MAX_ITERS, val_interval=MAX_ITERS),
        'For a longer run, increase max_iters; the learning rate schedule scales with it. A '
        'finished run continues with --resume, at its final learning rate.',
    )
    sampler = base_cfg['train_dataloader'].get('sampler') or {}
    if sampler.get('type') == 'DefaultSampler' and 'round_up' not in sampler:
        overrides.set_value(('train_dataloader', 'sampler', 'type'), 'InfiniteSampler')
    optimizer = dict(type='AdamW', lr=1e-3, weight_decay=0.05)
    optim_wrapper = dict(_delete_=True, type='OptimWrapper', optimizer=optimizer)
    overrides.set_value(('optim_wrapper',), optim_wrapper)
    if (base_cfg.get('auto_scale_lr') or {}).get('enable'):  # it refers to the replaced optimizer
        overrides.set_value(('auto_scale_lr', 'enable'), False)
    scheduler = dict(type='CosineAnnealingLR', by_epoch=False, eta_min_ratio=_FINAL_LR_RATIO)
    overrides.set_value(('param_scheduler',), [scheduler])
    if (base_cfg.get('default_hooks') or {}).get('checkpoint'):
        checkpoint_hook = dict(by_epoch=False, interval=MAX_ITERS)
        overrides.set_value(('default_hooks', 'checkpoint'), checkpoint_hook)
    if (base_cfg.get('log_processor') or {}).get('by_epoch', True):
        overrides.set_value(('log_processor', 'by_epoch'), False)
    hooks = base_cfg.get('custom_hooks') or []
    compatible_hooks = list(filter(_is_compatible_hook, hooks))
    if len(compatible_hooks) < len(hooks):
        comment = 'Omits the hooks that modify frozen weights or trigger at an epoch.'
        overrides.set_value(('custom_hooks',), compatible_hooks, comment)


def _is_compatible_hook(hook_cfg: ConfigType) -> bool:
    return set(list_class_names(hook_cfg, HOOKS)).isdisjoint(_INCOMPATIBLE_HOOKS)
