"""The shared formulas, compiled by Numba for scalars."""

from __future__ import annotations

import numpy as np

from mmdet_diou.ops.backends.rebind import rebind_formulas
from mmdet_diou.ops.formulas import geometry
from mmdet_diou.utils.jit import jit_inline


def _convert_constant(value: float) -> float | np.float32:
    # A float32 constant never promotes the other operand, so use float32 where it is exact.
    is_exact = isinstance(value, float) and float(np.float32(value)) == value
    return np.float32(value) if is_exact else value


formulas = rebind_formulas(
    f'{__package__}.formulas',
    dict(
        detach=jit_inline(lambda x: x),
        divide=jit_inline(lambda x, y: x / y),
        exp=jit_inline(lambda x: np.exp(x)),
        maximum=jit_inline(lambda x, y: x if x > y else y),
        minimum=jit_inline(lambda x, y: x if x < y else y),
        power=jit_inline(lambda x, y: x if y == 1 else x**y),
        static_range=range,
        where=jit_inline(lambda condition, x, y: x if condition else y),
        zeros_like=jit_inline(lambda x: np.float32(0)),
    ),
    jit=jit_inline,
    convert_constant=_convert_constant,
)


@jit_inline
def load_box(boxes: np.ndarray, row: int) -> geometry.Box:
    """Load ``boxes[row]`` as a tuple from an array of shape ``(N, 4)``."""
    return boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]


@jit_inline
def load_box_from_columns(columns: np.ndarray, first_row: int, index: int) -> geometry.Box:
    """Load ``columns[first_row : first_row + 4, index]`` as a tuple, from an array of columns."""
    return (
        columns[first_row, index],
        columns[first_row + 1, index],
        columns[first_row + 2, index],
        columns[first_row + 3, index],
    )
