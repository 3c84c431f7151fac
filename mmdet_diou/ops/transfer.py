"""Moves small tensors between the host and a device, with as few synchronizations as possible."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from .recording import is_recording

# These run copies in order, and have read the host's memory by the time that an upload returns.
ASYNC_DEVICE_TYPES = {'cuda'}


def copy_to_device(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Upload a CPU tensor or nested numbers. ``new_tensor`` would wait for the GPU's queue."""
    tensor = torch.as_tensor(values, dtype=dtype, device='cpu')
    return tensor.to(device, non_blocking=device.type in ASYNC_DEVICE_TYPES)


def get_constant(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the cached result of ``copy_to_device``, which the caller must not modify."""
    # While recording, a tensor may have no data, and must not stay in the cache.
    return (copy_to_device if is_recording() else _copy_with_cache)(values, dtype, device)


def copy_to_host(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Copy tensors from one device to the CPU. On CUDA, only the last copy blocks."""
    if tensors[0].is_cpu:
        return tensors
    *others, last = tensors
    non_blocking = last.device.type in ASYNC_DEVICE_TYPES
    return [*(tensor.to('cpu', non_blocking=non_blocking) for tensor in others), last.cpu()]


_copy_with_cache = lru_cache(maxsize=256)(copy_to_device)
