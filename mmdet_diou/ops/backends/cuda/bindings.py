"""The shared formulas, compiled by Triton for blocks of values, and the kernel launcher."""

import torch
import triton
import triton.language as tl

from mmdet_diou.ops.backends.rebind import rebind_formulas

_INTERPRETED = triton.knobs.runtime.interpret


def launch_kernel(
    kernel: triton.KernelInterface, grid: tuple[int, ...], *args: object, **options: int
) -> None:
    """Launch a kernel without fused multiply-add, so that it rounds as the CPU backend does.

    Args:
        kernel: The Triton kernel.
        grid: The number of programs along each axis.
        *args: The kernel's arguments. It runs on the device of the first.
        **options: Launch options, such as ``num_warps``.
    """
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, enable_fp_fusion=False, **options)


@triton.jit
def load_box(boxes: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load ``boxes[row]`` as a tuple of four blocks, with 0 where ``mask`` is false."""
    box_pointer = boxes + row.to(tl.int64) * 4
    return (
        tl.load(box_pointer, mask, 0.0),
        tl.load(box_pointer + 1, mask, 0.0),
        tl.load(box_pointer + 2, mask, 0.0),
        tl.load(box_pointer + 3, mask, 0.0),
    )


# Triton's float32 `/` and `sqrt` are approximate, which could move a pair across a threshold.
@triton.jit
def _divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, y) if y.dtype == tl.float32 else x / y


@triton.jit
def compute_sqrt(x: tl.tensor) -> tl.tensor:
    """Compute the correctly rounded square root of ``x``."""
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def _detach(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def _power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    if exponent != 1:
        logarithm = tl.log(tl.where(x > 0, x, 1.0).to(tl.float64))
        x = tl.where(x > 0, tl.exp(logarithm * exponent).to(x.dtype), 0.0)
    return x


# These wrappers defer the lookup in `tl` to the call, because the interpreter replaces the
# attributes of `tl` at each launch.
@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def _maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def _minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y)


@triton.jit
def _where(condition: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, y)


formulas = rebind_formulas(
    f'{__package__}.formulas',
    dict(
        detach=_detach,
        divide=_divide,
        exp=_exp,
        maximum=_maximum,
        minimum=_minimum,
        power=_power,
        static_range=range if _INTERPRETED else tl.static_range,
        where=_where,
        zeros_like=tl.zeros_like,
        # Triton parses the formulas' source, so the names in their annotations must exist too.
        tl=tl,
        Box=tl.tensor,
        Value=tl.tensor,
    ),
    jit=triton.jit,
    # The compiler only accepts constexpr globals, and the interpreter cannot compute with them.
    convert_constant=(lambda value: value) if _INTERPRETED else tl.constexpr,
)
