"""Rounding: fixed-point multipliers, and conversion from float to integer."""

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import support
from samebits.ir import Array, DType
from samebits.numerics.evaluate import compute
from samebits.numerics.scalar import Expr, clamp, const, select

MIN_SHIFT, MAX_SHIFT = 2, 62  # what TOSA's RESCALE accepts


def ties_away(x: Expr) -> Expr:
    """The nearest whole float, as C's `round` gives it."""
    kind = x.dtype.numpy.type
    size = (abs(x) + np.nextafter(kind(0.5), kind(0))).floor()
    return select(x < 0, -size, select(x > 0, size, x))


def round_away(real: ArrayLike) -> Array:
    """`ties_away` on a NumPy array, as int64."""
    return compute(ties_away, np.asarray(real, np.float64)).astype(np.int64)


def fixed_point(real: ArrayLike) -> tuple[Array, Array]:
    """An int32 multiplier in [2^30, 2^31) and an int8 shift with `real ≈ multiplier / 2^shift`.

    A ratio below 2^-32 takes every int32 to zero, and gets the multiplier zero as in TFLite.
    """
    support(np.all(np.asarray(real) < 2.0 ** (31 - MIN_SHIFT) - 1), "a scale ratio above 2^29")
    fraction, exponent = np.frexp(np.asarray(real, np.float64))
    multiplier = round_away(fraction * 2.0**31)
    carried = multiplier == 1 << 31
    multiplier, shift = np.where(carried, multiplier >> 1, multiplier), 31 - exponent - carried
    vanishes = shift > MAX_SHIFT
    return (
        np.where(vanishes, 0, multiplier).astype(np.int32),
        np.where(vanishes, 32, shift).astype(np.int8),
    )


def shift_right_rounding(x: Expr, count: Expr) -> Expr:
    """`x / 2^count` with ties towards +infinity, and no intermediate that could overflow."""
    half = (x >> clamp(count - 1, 0, None)) & 1
    return (x >> count) + select(count > 0, half, 0)


def apply_scale(x: Expr, multiplier: Expr, shift: Expr, double_round: bool) -> Expr:
    """`x * multiplier / 2^shift` as an int64, with ties towards +infinity.

    `double_round` gives gemmlowp's result, which rounds to a shift of 31 and then rounds again
    with ties away from zero. That equals one rounding with its threshold moved by 2^30.
    """
    x, multiplier, shift = (operand.cast(DType.INT64) for operand in (x, multiplier, shift))
    shift = clamp(shift, 1, MAX_SHIFT)
    rounding = 1 << (shift - 1)
    if double_round:
        nudge = select(x < 0, const(-(1 << 30), DType.INT64), 1 << 30)
        rounding += select(shift > 31, nudge, 0)
    return (x * multiplier + rounding) >> shift


def saturate(x: Expr, dtype: DType) -> Expr:
    """The integer `x` as the nearest value of `dtype`."""
    low = dtype.min if dtype.min > x.dtype.min else None
    high = dtype.max if dtype.max < x.dtype.max else None
    return clamp(x, low, high).cast(dtype)


def round_away_to_integer(x: Expr, dtype: DType) -> Expr:
    """`round_to_integer(ties_away(x))` for a float32, in half the operations."""
    nearly_half = int(np.nextafter(np.float32(0.5), np.float32(0)).view(np.int32))
    away = (x.bitcast(DType.INT32) & DType.INT32.min | nearly_half).bitcast(x.dtype)
    return round_to_integer(x + away, dtype, truncates=True)


def round_to_integer(x: Expr, dtype: DType, truncates: bool = False) -> Expr:
    """The float `x` as an integer: the ends saturate, and NaN is zero.

    Unless it `truncates`, that is the nearest one, and ties go to even.
    """
    kind = x.dtype.numpy.type
    limit = kind(dtype.max + 1)  # a power of two, so exact
    highest = np.floor(np.nextafter(limit, kind(0)))
    inside = clamp(select(x.is_nan(), 0, x), dtype.min, highest)
    inside = inside if truncates else inside.rint()
    if int(highest) == dtype.max:
        return inside.cast(DType.INT32 if dtype.bits < 32 else dtype).cast(dtype)
    return select(x >= limit, dtype.max, inside.cast(dtype))
