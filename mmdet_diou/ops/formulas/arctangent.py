"""``atan2`` for the compiled backends, within the restrictions listed in ``geometry.py``.

It is a Taylor series because libm's ``atan2`` does not vectorize and Triton's interpreter has none.
"""

import math

from torch import divide, maximum, minimum, where, zeros_like

from .geometry import Value

static_range = range  # Triton rebinds this to unroll the loop

PI_OVER_4 = math.pi / 4
TAN_PI_OVER_8 = math.tan(math.pi / 8)
NUM_SERIES_TERMS = 20  # enough for float64 precision


def atan2(y: Value, x: Value) -> Value:
    """Compute ``arctan(y / x)`` for ``x, y >= 0`` that are not both 0."""
    smaller = minimum(x, y)
    larger = maximum(x, y)
    # The angle of smaller / larger is at most π/4. Above π/8, rotate it by -π/4, so that the series
    # only sees tangents within ±tan(π/8).
    is_rotated = smaller > larger * TAN_PI_OVER_8
    tangent = divide(
        where(is_rotated, smaller - larger, smaller), where(is_rotated, smaller + larger, larger)
    )
    squared_tangent = tangent * tangent
    series = zeros_like(tangent)
    # Horner's method for 1 - t²/3 + t⁴/5 - ...
    for k in static_range(NUM_SERIES_TERMS):
        series = 1 / (2 * (NUM_SERIES_TERMS - k) - 1) - series * squared_tangent
    angle = where(is_rotated, series * tangent + PI_OVER_4, series * tangent)
    return where(y > x, 2 * PI_OVER_4 - angle, angle)
