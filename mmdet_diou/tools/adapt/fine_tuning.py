"""The overrides that start training from a checkpoint, and the check of that checkpoint."""

from __future__ import annotations

import copy
from pathlib import Path

from mmdet.registry import HOOKS, MODELS
from mmengine.config import Config
from mmengine.runner import CheckpointLoader
from torch import Tensor, nn

from mmdet_diou.tools.config.inspection import (
    CUSTOM_IMPORTS_HINT,
    ConfigNode,
    list_class_names,
)
from mmdet_diou.tools.config.overrides import Overrides
from mmdet_diou.tools.errors import Reason, UsageError


def add_checkpoint_overrides(overrides: Overrides, detector: ConfigNode, checkpoint: str) -> None:
    """Set ``load_from`` to a path or URL, and skip the download of the backbone's weights."""
    if (detector.cfg.get('backbone') or {}).get('init_cfg'):
        overrides.set_value((*detector.key_path, 'backbone', 'init_cfg'), None)
    overrides.set_value(('load_from',), _resolve_checkpoint(checkpoint))


def add_fine_tuning_overrides(overrides: Overrides, detector: ConfigNode, checkpoint: str) -> None:
    """Start training from a checkpoint, which may also be a bare state dict.

    Args:
        overrides: The overrides to add to.
        detector: The node of the detector in ``overrides.base_cfg``.
        checkpoint: The path or URL of a checkpoint that ``read_weights`` accepts.
    """
    add_checkpoint_overrides(overrides, detector, checkpoint)
    hooks = overrides.base_cfg.get('custom_hooks') or []
    if not any('EMAHook' in list_class_names(hook, HOOKS) for hook in hooks):
        return
    if 'state_dict' not in CheckpointLoader.load_checkpoint(checkpoint, 'cpu', logger='silent'):
        init_cfg = dict(
            _delete_=True, type='Pretrained', checkpoint=_resolve_checkpoint(checkpoint)
        )
        comment = 'EMAHook fails on a bare state dict in load_from.'
        overrides.set_value(('model', 'init_cfg'), init_cfg, comment)
        overrides.set_value(('load_from',), None)


def check_initial_weights(cfg: Config, weights: dict[str, Tensor], checkpoint: str) -> str:
    """Check that a checkpoint initializes a model's whole backbone. MMEngine only logs a mismatch.

    Args:
        cfg: The config of the model, with its new number of classes.
        weights: The state dict of the checkpoint.
        checkpoint: Its path or URL, for messages.

    Returns:
        A message that states how many parameters the checkpoint initializes.

    Raises:
        UsageError: If a parameter of the backbone is missing or has another shape.
    """
    model = build_model(ConfigNode(('model',), cfg['model']))
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    loadable = {
        key: value for key, value in weights.items() if shapes.get(key, value.shape) == value.shape
    }
    missing_keys = set(model.load_state_dict(loadable, strict=False).missing_keys)
    names = [name for name, _ in model.named_parameters()]
    new_names = [name for name in names if name in missing_keys]
    if backbone_names := [name for name in new_names if 'backbone' in name.split('.')]:
        raise UsageError(
            Reason.INVALID_CHECKPOINT,
            f'--load-from {checkpoint} belongs to another model: {len(backbone_names)} parameters '
            f'of the backbone are missing or have another shape, such as {backbone_names[0]}; '
            'the weights of a backbone alone go into model.backbone.init_cfg',
        )
    message = f'The checkpoint initializes {len(names) - len(new_names)} of {len(names)} parameters'
    if new_names:
        message += f'; the others, such as {new_names[0]}, are missing or have another shape'
    return message


def build_model(node: ConfigNode) -> nn.Module:
    """Build a model from its node, without initializing its weights.

    Raises:
        UsageError: If a type in it is not registered.
    """
    try:
        return MODELS.build(copy.deepcopy(node.cfg))
    except KeyError as error:
        problem = str(error.args[0]).partition('. ')[0]
        raise UsageError(
            Reason.UNKNOWN_TYPE, f'cannot build the model: {problem}; {CUSTOM_IMPORTS_HINT}'
        ) from error


def _resolve_checkpoint(checkpoint: str) -> str:
    path = Path(checkpoint).expanduser()
    return path.resolve().as_posix() if path.exists() else checkpoint
