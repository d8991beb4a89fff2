"""Operators on the bits of numbers."""

from __future__ import annotations

import math

from samebits import tosa
from samebits.errors import support
from samebits.formats.ops.arrays import expand_dims
from samebits.ir import DType, Value, constant
from samebits.tosa.elementwise import unsigned

_HALF_BIAS = 127 - 15 << 10  # between the exponents of float32 and float16, in the latter's bits


def _signed(bits: int) -> DType:
    return DType(f"int{bits}")


def _is_inside(count: Value) -> Value:
    return tosa.logical_and(tosa.greater_equal(count, 0), tosa.greater(count.dtype.bits, count))


def _always_inside(count: Value) -> bool:
    known = count.literal
    return known is not None and bool(((known >= 0) & (known < count.dtype.bits)).all())


def logical_shift(shift: tosa.Function, x: Value, count: Value) -> Value:
    """A count outside the type's width shifts every bit out."""
    y = shift(x, count)
    return y if _always_inside(count) else tosa.select(_is_inside(count), y, 0)


def arithmetic_shift(x: Value, count: Value) -> Value:
    """To the right. A count outside the type's width leaves only the sign."""
    limited, dtype = tosa.select(_is_inside(count), count, x.dtype.bits - 1), _signed(x.dtype.bits)
    y = tosa.ArithmeticRightShift()(tosa.cast(x, dtype), tosa.cast(limited, dtype))
    return tosa.cast(y, x.dtype)


def shift_left(x: Value, count: Value) -> Value:
    return logical_shift(tosa.logical_left_shift, x, count)


def shift_right(x: Value, count: Value) -> Value:
    """As NumPy's: it keeps the sign of a signed type."""
    if x.dtype.is_signed:
        return arithmetic_shift(x, count)
    return logical_shift(tosa.logical_right_shift, x, count)


def population_count(x: Value) -> Value:
    """Adds neighbouring fields of 1, 2, 4 and more bits."""
    width, total = x.dtype.bits, x
    for field in (1 << level for level in range(width.bit_length() - 1)):
        mask = (2**width - 1) // (2**field + 1)
        upper = tosa.bitwise_and(tosa.logical_right_shift(total, field), mask)
        total = tosa.add(tosa.bitwise_and(total, mask), upper)
    return total


def _as_integer(x: Value) -> Value:
    """A signed integer with the bits of `x`."""
    if not x.dtype.is_float:
        return tosa.cast(x, _signed(x.dtype.bits))
    if x.dtype.bits > 16:
        return (tosa.float32_bits if x.dtype.bits == 32 else tosa.float64_bits)(x)
    wide = tosa.cast(x, DType.FLOAT32)
    upper = tosa.logical_right_shift(tosa.float32_bits(wide), 16)
    if x.dtype is not DType.FLOAT16:
        return tosa.cast(upper, DType.INT16)
    size = tosa.absolute(wide)
    shifted = tosa.logical_right_shift(tosa.float32_bits(size), 13)
    normal = tosa.select(
        tosa.greater(math.inf, size),
        tosa.sub(shifted, _HALF_BIAS),
        tosa.bitwise_and(shifted, 0x7FFF),
    )
    small = tosa.cast(tosa.mul(size, 2.0**24), DType.INT32)
    rest = tosa.select(tosa.greater(2.0**-14, size), small, normal)
    return tosa.cast(tosa.bitwise_or(tosa.bitwise_and(upper, 0x8000), rest), DType.INT16)


def _from_integer(bits: Value, dtype: DType) -> Value:
    if not dtype.is_float:
        return tosa.cast(bits, dtype)
    if dtype.bits > 16:
        return (tosa.as_float32 if dtype.bits == 32 else tosa.as_float64)(bits)
    wide = tosa.cast(bits, DType.INT32)
    if dtype is not DType.FLOAT16:
        return tosa.cast(tosa.as_float32(tosa.logical_left_shift(wide, 16)), dtype)
    rest = tosa.bitwise_and(wide, 0x7FFF)
    moved = tosa.select(
        tosa.greater(0x7C00, rest), tosa.add(rest, _HALF_BIAS), tosa.bitwise_or(rest, 0x3FC00)
    )
    small = tosa.mul(tosa.cast(rest, DType.FLOAT32), 2.0**-24)
    size = tosa.select(
        tosa.greater(0x400, rest), small, tosa.as_float32(tosa.logical_left_shift(moved, 13))
    )
    return tosa.cast(tosa.select(tosa.greater(0, wide), tosa.negate(size), size), dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    """Little-endian. A narrower type adds a last axis, and a wider one takes it away."""
    if x.dtype is dtype:
        return x
    support(DType.BOOL not in (x.dtype, dtype), "bool values")
    bits, (narrow, wide) = _as_integer(x), sorted((x.dtype.bits, dtype.bits))
    places = constant(range(0, wide, narrow), _signed(wide))
    if dtype.bits < x.dtype.bits:
        bits = tosa.logical_right_shift(expand_dims(bits, x.rank), places)
    elif dtype.bits > x.dtype.bits:
        parts = tosa.cast(tosa.cast(bits, unsigned(bits.dtype)), _signed(wide))
        total = tosa.Reduce("SUM", x.rank - 1)(tosa.logical_left_shift(parts, places))
        bits = tosa.reshape(total, x.shape[:-1])
    return _from_integer(tosa.cast(bits, _signed(dtype.bits)), dtype)


def reduce_precision(x: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """`x` rounded to a narrower float type that has no denormals, with ties to even.

    A type without a mantissa has no NaN either.
    """
    own, bits = x.dtype.limits, _as_integer(x)
    if (dropped := own.nmant - mantissa_bits) > 0:
        is_odd = tosa.bitwise_and(tosa.logical_right_shift(bits, dropped), 1)
        bits = tosa.add(bits, tosa.add(is_odd, (1 << dropped - 1) - 1))
        bits = tosa.bitwise_and(bits, -1 << dropped)
    if exponent_bits < own.nexp:
        infinity, bias = (1 << own.nexp) - 1 << own.nmant, (1 << own.nexp - 1) - 1
        reach = (1 << exponent_bits - 1) - 1
        exponent, zero = tosa.bitwise_and(bits, infinity), tosa.bitwise_and(bits, bits.dtype.min)
        overflows = tosa.greater(exponent, bias + reach << own.nmant)
        bits = tosa.select(overflows, tosa.bitwise_or(zero, infinity), bits)
        bits = tosa.select(tosa.greater(exponent, bias - reach << own.nmant), bits, zero)
    return tosa.select(
        tosa.equal(x, x), _from_integer(bits, x.dtype), x if mantissa_bits else math.inf
    )
