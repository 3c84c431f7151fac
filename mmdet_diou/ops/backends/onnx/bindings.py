"""Binds the shared formulas to tensor operations that both of PyTorch's ONNX exporters accept."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from mmdet_diou.ops.backends.rebind import rebind_formulas


def _to_tensor(value: Tensor | float, reference: Tensor) -> Tensor:
    # The TorchScript exporter would give a Python float the type float64.
    if isinstance(value, Tensor):
        return value
    return torch.full((), value, dtype=reference.dtype, device=reference.device)


def make_constant(values: Sequence[float], reference: Tensor) -> Tensor:
    """Make a tensor like ``reference``. The exporters would round a Python float to float32."""
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'torch.tensor results are registered as constants')
        return torch.tensor(values, dtype=reference.dtype, device=reference.device)


def where(condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
    """Call ``torch.where``. One of ``a`` and ``b`` may be a number, and gets the other's dtype."""
    reference = a if isinstance(a, Tensor) else b
    assert isinstance(reference, Tensor)
    return torch.where(condition, _to_tensor(a, reference), _to_tensor(b, reference))


formulas = rebind_formulas(
    f'{__name__}.formulas',
    dict(
        divide=lambda numerator, denominator: numerator / denominator,
        exp=torch.exp,
        maximum=torch.max,
        minimum=torch.min,
        # ONNX Runtime's Pow is slow, so an exponent of 1 is passed as None.
        power=lambda base, exponent: base if exponent is None else base**exponent,
        where=where,
        zeros_like=lambda tensor: _to_tensor(0.0, tensor),  # the formulas broadcast it
    ),
    jit=lambda function: function,
    convert_constant=lambda value: value,
)
