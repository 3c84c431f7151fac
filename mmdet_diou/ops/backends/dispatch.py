"""Selects the backend that runs an operation. Numba and Triton are imported at first use."""

from __future__ import annotations

import importlib
import importlib.util
import os
import warnings
from functools import cache

import torch
from packaging.version import Version
from torch import Tensor

from mmdet_diou.ops.formulas import geometry

from . import eager
from .interface import CompiledBackend, CPUBackend, EagerBackend, OverlapSpec

MIN_TRITON_VERSION = Version('3.6')

is_compiling = getattr(torch.compiler, 'is_compiling', None) or torch._utils.is_compiling


def select_backend(tensor: Tensor, needs_autograd: bool = False) -> EagerBackend | CompiledBackend:
    """Select the backend for an operation on ``tensor``.

    Args:
        tensor: An input of the operation. Only its device is used.
        needs_autograd: Whether the caller needs a gradient that the kernels do not compute.

    Returns:
        The eager backend if PyTorch must record the individual operations: for autograd,
        ``torch.compile``, ``torch.jit.trace``, ``torch.func`` or forward-mode differentiation.
        Otherwise the compiled backend for the device, or the eager one if none is available or
        ``MMDET_DIOU_KERNELS=0`` is set.
    """
    if (
        needs_autograd
        or is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return eager
    return _load_backend(tensor.device)


@cache
def _load_backend(device: torch.device) -> EagerBackend | CompiledBackend:
    if os.environ.get('MMDET_DIOU_KERNELS') == '0':
        return eager
    if device.type == 'cpu':
        return _load_cpu_backend()
    if device.type == 'cuda' and has_triton():
        return _try_load_triton_backend(device)
    return eager


def _load_cpu_backend() -> CPUBackend:
    from . import cpu

    return cpu


def has_triton() -> bool:
    """Return whether Triton is installed in version ``MIN_TRITON_VERSION`` or later."""
    if importlib.util.find_spec('triton') is None:
        return False
    return Version(importlib.import_module('triton').__version__) >= MIN_TRITON_VERSION


def _try_load_triton_backend(device: torch.device) -> EagerBackend | CompiledBackend:
    """Return the CUDA backend if a test kernel runs, else warn and return the eager backend."""
    # Triton also needs a C compiler and a supported GPU. Without them it raises many exception
    # types.
    try:
        from . import cuda

        box = torch.zeros(1, 4, dtype=torch.float32, device=device)
        cuda.compute_loss_and_gradient(
            OverlapSpec(geometry.IOU), box, box, None, with_gradient=False
        )
    except Exception as error:
        warnings.warn(
            f'mmdet_diou falls back to the slower eager backend on {device}, because Triton '
            f'failed: {error!r}',
            stacklevel=2,
        )
        return eager
    return cuda
