"""The check of the input values that the NMS kernels share."""

import triton
import triton.language as tl

from .bindings import formulas, load_box


@triton.jit
def reduce_any(flags: tl.tensor, axis: tl.constexpr = None) -> tl.tensor:
    """Return whether any of ``flags`` is true, along ``axis`` or all axes."""
    return tl.max(flags.to(tl.int32), axis) > 0


@triton.jit
def is_input_finite(
    boxes: tl.tensor,
    scores: tl.tensor,
    features: tl.tensor,
    row: tl.tensor,
    FEATURE_DIM: tl.constexpr,
    DIMS_PER_LOAD: tl.constexpr,
) -> tl.tensor:
    """Return, for each ``row``, whether its values are finite and its coordinates in range."""
    is_finite = tl.abs(tl.load(scores + row, row >= 0, 0.0)) < float('inf')
    box = load_box(boxes, row, row >= 0)
    for edge in tl.static_range(4):
        is_finite &= tl.abs(box[edge]) < formulas.MAX_COORDINATE
    if features is not None:
        for dim_start in range(0, FEATURE_DIM, DIMS_PER_LOAD):
            dim = dim_start + tl.arange(0, DIMS_PER_LOAD)[:, None]
            values = tl.load(
                features + row * FEATURE_DIM + dim, (row >= 0) & (dim < FEATURE_DIM), 0.0
            )
            is_finite &= ~reduce_any(~(tl.abs(values) < float('inf')), 0)
    return is_finite
