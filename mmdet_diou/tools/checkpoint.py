"""Reads a checkpoint, and loads it into a model strictly."""

from __future__ import annotations

import re

from mmengine.runner import CheckpointLoader
from torch import Tensor, nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from .errors import Reason, UsageError

# State-dict keys that the model need not have, because the predicted boxes do not depend on them
_IGNORABLE_KEY_PATTERN = re.compile(r'^ema_|\.(embedding|mask_head)\.')


def read_weights(checkpoint: str) -> dict[str, Tensor]:
    """Read the state dict of a checkpoint onto the CPU.

    Args:
        checkpoint: The path or URL of an MMEngine checkpoint or of a bare state dict.

    Returns:
        The state dict, without the ``module.`` prefix of distributed training.

    Raises:
        UsageError: If the file is unreadable or contains no state dict.
    """
    try:
        content = CheckpointLoader.load_checkpoint(checkpoint, 'cpu', logger='silent')
    except Exception as error:  # unpickling a corrupt file can raise any exception
        raise UsageError(
            Reason.INVALID_CHECKPOINT, f'cannot read checkpoint {checkpoint}: {error}'
        ) from error
    weights = content.get('state_dict', content) if isinstance(content, dict) else None
    if not weights or not all(isinstance(value, Tensor) for value in weights.values()):
        raise UsageError(
            Reason.INVALID_CHECKPOINT, f'checkpoint {checkpoint} contains no state dict'
        )
    consume_prefix_in_state_dict_if_present(weights, 'module.')
    return weights


def load_weights(
    model: nn.Module, weights: dict[str, Tensor], optional_substring: str | None = None
) -> None:
    """Load a state dict into a model, and reject one that belongs to a different model.

    MMEngine only logs a mismatch, and leaves the affected parameters randomly initialized.

    Args:
        model: The model to modify in place.
        weights: The state dict. It may have additional EMA, embedding and mask head weights.
        optional_substring: Parameters whose names contain it may be missing from ``weights``.

    Raises:
        UsageError: If a shape differs, a parameter is missing, or a layer is unexpected.
    """
    try:
        missing_keys, unexpected_keys = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        first_mismatch = str(error).splitlines()[1]
        raise UsageError(
            Reason.INVALID_CHECKPOINT, f'the checkpoint does not match the model: {first_mismatch}'
        ) from error
    parameters = dict(model.named_parameters())
    missing_keys = [
        key
        for key in missing_keys
        if key in parameters and not (optional_substring and optional_substring in key)
    ]
    if missing_keys:
        raise UsageError(
            Reason.INVALID_CHECKPOINT,
            f"the checkpoint is missing {len(missing_keys)} of the model's parameters, "
            f'such as {missing_keys[0]}',
        )
    unexpected_keys = [
        key
        for key in unexpected_keys
        if key.endswith('.weight') and not _IGNORABLE_KEY_PATTERN.search(key)
    ]
    if unexpected_keys:
        raise UsageError(
            Reason.INVALID_CHECKPOINT,
            f'the checkpoint has layers that are not in the model, such as {unexpected_keys[0]}',
        )
