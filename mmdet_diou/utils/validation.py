"""Argument validation. Each error is one line that names the argument."""

from __future__ import annotations

import math
import sys
from numbers import Integral, Real

import torch
from torch import Tensor

_MAX_FLOAT = sys.float_info.max


def check_tensor(name: str, value: object, reference: tuple[str, Tensor] | None = None) -> None:
    """Check that a value is a tensor of real numbers.

    Args:
        name: The name of the argument, for the error message.
        value: The value to check.
        reference: The name and value of a tensor that must be on the same device.

    Raises:
        TypeError: If ``value`` is not a tensor, or is complex.
        ValueError: If the devices differ.
    """
    if not isinstance(value, Tensor):
        raise TypeError(f'{name} must be a torch.Tensor, not {type(value).__name__}')
    if value.dtype.is_complex:
        raise TypeError(f'{name} must hold real numbers, not {value.dtype}')
    if reference is not None and value.device != reference[1].device:
        raise ValueError(
            f'{name} is on {value.device} but {reference[0]} is on {reference[1].device}'
        )


def check_boxes(name: str, boxes: Tensor, reference: tuple[str, Tensor] | None = None) -> None:
    """Check as ``check_tensor`` does, and raise a ``ValueError`` unless the shape is ``(N, 4)``."""
    check_tensor(name, boxes, reference)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(f'{name} must have shape (N, 4), not {tuple(boxes.shape)}')


def check_row_count(name: str, value: Tensor, reference: tuple[str, Tensor], ndim: int = 1) -> None:
    """Check that a tensor has one number or one vector per row of another.

    Args:
        name: The name of the argument, for the error message.
        value: The value to check.
        reference: The name and value of the tensor whose row count and device it must have.
        ndim: 1 for the shape ``(N,)``, or 2 for ``(N, D)`` with ``D > 0``.

    Raises:
        TypeError: If ``value`` is not a real tensor.
        ValueError: If the shape or the device differs.
    """
    check_tensor(name, value, reference)
    row_count = reference[1].shape[0]
    if value.ndim != ndim or value.shape[0] != row_count or (ndim == 2 and value.shape[1] == 0):
        expected = f'({row_count},)' if ndim == 1 else f'({row_count}, D)'
        raise ValueError(
            f'{name} must have shape {expected} to match {reference[0]}, not {tuple(value.shape)}'
        )


def validate_int64_ids(name: str, ids: Tensor, reference: tuple[str, Tensor]) -> Tensor:
    """Check that a tensor has one integer per row of another, and convert it.

    Args:
        name: The name of the argument, for the error message.
        ids: The tensor to check, of any real dtype.
        reference: The name and value of the tensor whose row count and device it must have.

    Returns:
        ``ids`` as int64, shape ``(N,)``.

    Raises:
        ValueError: If the shape or the device differs, or a value has a fractional part.
    """
    check_row_count(name, ids, reference)
    if ids.dtype == torch.int64:
        return ids
    int64_ids = ids.long()
    if ids.is_floating_point() and not torch.equal(int64_ids.to(ids.dtype), ids):
        raise ValueError(f'{name} must hold integers')
    return int64_ids


def validate_number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Check that a value is a finite number within bounds, and convert it.

    Args:
        name: The name of the argument, for the error message.
        value: A real number other than a bool, or a scalar tensor.
        low: The inclusive lower bound.
        high: The inclusive upper bound.

    Returns:
        ``value`` as a float.

    Raises:
        TypeError: If ``value`` is not a number.
        ValueError: If it is out of bounds or not finite.
    """
    if type(value) is not float:
        if isinstance(value, Tensor) and value.ndim == 0:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f'{name} must be a number, not {type(value).__name__}')
        value = float(value)
    # `math.isinf` would fail on the symbolic float of `torch.compile(dynamic=True)`.
    if not (low <= value <= high and -_MAX_FLOAT <= value <= _MAX_FLOAT):
        bounds = [f'at least {low:g}'] if low > -math.inf else []
        bounds += [f'at most {high:g}'] if high < math.inf else ['finite']
        raise ValueError(f'{name} must be {" and ".join(bounds)}, not {value}')
    return value


def validate_positive_number(name: str, value: object) -> float:
    """Check as ``validate_number`` does, and raise a ``ValueError`` if the value is 0."""
    number = validate_number(name, value)
    if number == 0:
        raise ValueError(f'{name} must be greater than 0, not {value}')
    return number


def validate_integer(name: str, value: object, low: float) -> int:
    """Check that a value is an integer of at least ``low``, and convert it.

    Args:
        name: The name of the argument, for the error message.
        value: An integer other than a bool.
        low: The inclusive lower bound.

    Returns:
        ``value`` as an int.

    Raises:
        TypeError: If ``value`` is not an integer.
        ValueError: If it is below ``low``.
    """
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f'{name} must be an integer, not {type(value).__name__}')
    if int(value) < low:
        raise ValueError(f'{name} must be at least {low}, not {value}')
    return int(value)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise a ``ValueError`` that names the argument unless ``value`` is in ``choices``."""
    if value not in choices:
        raise ValueError(f'{name} must be one of {", ".join(map(repr, choices))}, not {value!r}')


def get_compute_dtype(*tensors: Tensor) -> torch.dtype:
    """Return float64 if any input is, else float32: an area overflows float16 at 256 × 256."""
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def get_result_dtype(tensor: Tensor, default: torch.dtype) -> torch.dtype:
    """Return the dtype of ``tensor`` if it is floating-point, else ``default``."""
    return tensor.dtype if tensor.is_floating_point() else default


def cast_to_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``tensor`` in ``dtype``, without the cost of calling ``to`` if it already is."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
