"""The fixed-point functions of TFLite's integer kernels, on int32 TOSA values.

Qm.n is an int32 with m integer bits and n fraction bits. Where a function takes `point`, 15 selects
its 16-bit form. Given constants, the functions fold to constants, which is how tables are filled.
"""

from __future__ import annotations

import math

import numpy as np

from samebits import tosa
from samebits.ir import Array, DType, Value, constant
from samebits.layers.scaling import move_zero_point
from samebits.numerics import tables
from samebits.numerics.rounding import fixed_point

ONE = 2**31 - 1  # as near as Q0.31 gets

high_multiply = tosa.Mul(shift=31)
round_right = tosa.ArithmeticRightShift(round=True)
shift_right = tosa.ArithmeticRightShift()
shift_left = tosa.logical_left_shift


def shift_away(x: Value, count: Value | int) -> Value:
    """`x / 2^count` with ties away from zero."""
    below = shift_right(x, 31)
    if isinstance(count, Value):
        below = tosa.select(tosa.greater(count, 0), below, 0)
    elif not count:
        return x
    return round_right(tosa.add(x, below), count)


def saturating_left(x: Value, count: int, bits: int = 32) -> Value:
    """`x * 2^count`, saturated to a signed integer of `bits`."""
    largest = (1 << bits - 1) - 1
    inside = tosa.maximum(x, -largest - 1 >> count)
    return tosa.select(tosa.greater(x, largest >> count), largest, shift_left(inside, count))


def from_steps(steps: Value, scale: float, integer_bits: int) -> tuple[Value, int]:
    """`steps * scale` in fixed point, and the radius: the largest `steps` that surely fits."""
    fraction_bits = 31 - integer_bits
    fraction, left = math.frexp(min(scale * 2**fraction_bits, ONE))
    multiplier, right = map(int, fixed_point(fraction))
    left += 31 - right
    radius = (1 << integer_bits) - 1 << fraction_bits >> left
    return high_multiply(shift_left(steps, left), multiplier), radius


def exp_of_negative(x: Value, integer_bits: int, point: int = 31) -> Value:
    """`exp(x)` in Q0.31: a quartic around -1/8, times a constant for each higher bit of `-x`."""
    multiply, one, fraction_bits = tosa.Mul(shift=point), (1 << point) - 1, point - integer_bits
    quarter = 1 << fraction_bits - 2
    last_quarter = tosa.sub(tosa.bitwise_and(x, quarter - 1), quarter)
    t = tosa.add(shift_left(last_quarter, integer_bits), 1 << point - 3)
    square = multiply(t, t)
    higher = tosa.add(shift_away(multiply(square, square), 2), multiply(square, t))
    tail = shift_away(tosa.add(multiply(higher, round(2**point / 3)), square), 1)
    centre = round(tables.exp(-1 / 8) * 2**point)
    result = tosa.add(tosa.minimum(multiply(tosa.add(t, tail), centre), one - centre), centre)
    quarters = tosa.sub(last_quarter, x)
    for power in range(-2, min(integer_bits, 5)):
        factor = round(tables.exp(-(2.0**power)) * 2**point)
        is_clear = tosa.equal(tosa.bitwise_and(quarters, 1 << fraction_bits + power), 0)
        result = tosa.select(is_clear, result, multiply(result, factor))
    if integer_bits > 5:
        result = tosa.select(tosa.greater(-32 << fraction_bits, x), 0, result)
    return tosa.select(tosa.equal(x, 0), one, result)


def twice_reciprocal(x: Value, point: int = 31) -> Value:
    """`2 / x` in Q2.29 by three Newton steps, where `x` is an unsigned Q1.31 in [1, 2)."""
    multiply, one, half = tosa.Mul(shift=point), 1 << point - 2, tosa.logical_right_shift(x, 1)
    guess = tosa.add(round(one * 48 / 17), multiply(half, round(one * -32 / 17)))
    for _ in range(3):
        error = tosa.sub(one, multiply(half, guess))
        guess = tosa.add(guess, shift_left(multiply(guess, error), 2))
    return guess


def reciprocal(x: Value) -> Value:
    """`1 / x` in Q0.31, where `x` is an unsigned Q1.31 in [1, 2)."""
    guess = twice_reciprocal(x)
    return tosa.select(tosa.greater_equal(guess, 1 << 30), ONE, shift_left(guess, 1))


def inverse_sqrt(x: Value) -> tuple[Value, Value]:
    """`1 / sqrt(x)` as a Q0.31 multiplier and a right shift. Any `x` below 2 gives one."""
    large = tosa.greater_equal(x, 1 << 29)
    small = tosa.select(large, shift_right(x, 2), tosa.maximum(x, 2))
    pairs = tosa.sub(shift_right(tosa.sub(tosa.clz(small), 1), 1), 1)
    half = round_right(shift_right(shift_left(small, shift_left(pairs, 1)), 1), 1)  # Q3.28
    guess = constant(1 << 28, DType.INT32)
    for _ in range(5):
        cube = saturating_left(high_multiply(high_multiply(guess, guess), guess), 6)
        better = tosa.sub(high_multiply(guess, 3 << 27), high_multiply(half, cube))
        guess = saturating_left(better, 3)
    guess = high_multiply(guess, round(2**31 * math.sqrt(0.5)))
    shift = tosa.sub(tosa.add(tosa.cast(large, DType.INT32), 11), pairs)
    guess = shift_left(guess, tosa.maximum(tosa.negate(shift), 0))
    tiny = tosa.greater(2, x)
    return tosa.select(tiny, ONE, guess), tosa.select(tiny, 0, tosa.maximum(shift, 0))


def _twice_sigmoid_of_abs(x: Value, integer_bits: int, point: int) -> Value:
    """`2 / (1 + exp(-|x|))`, with two integer bits."""
    power = exp_of_negative(tosa.negate(tosa.absolute(x)), integer_bits, point)
    return twice_reciprocal(
        tosa.bitwise_or(power, shift_left(constant(1, DType.INT32), point)), point
    )


def sigmoid(x: Value, integer_bits: int, point: int = 31) -> Value:
    """gemmlowp's logistic function, in Q0.31 or Q0.15."""
    above = saturating_left(_twice_sigmoid_of_abs(x, integer_bits, point), 1, point + 1)
    y = tosa.select(tosa.greater(0, x), tosa.sub((1 << point) - 1, above), above)
    return tosa.select(tosa.equal(x, 0), 1 << point - 1, y)


def tanh(x: Value, integer_bits: int, point: int = 31) -> Value:
    """gemmlowp's tanh, as `2 * sigmoid(2 * x) - 1`. One more integer bit doubles `x`."""
    size = tosa.sub(_twice_sigmoid_of_abs(x, integer_bits + 1, point), 1 << point - 2)
    size = saturating_left(size, 2, point + 1)
    return tosa.select(
        tosa.equal(x, 0), 0, tosa.select(tosa.greater(0, x), tosa.negate(size), size)
    )


def interpolate(table: Array, x: Value) -> Value:
    """The int16 `x` through a table of 513 entries, as int32."""
    return round_right(tosa.Table(table)(x), 7)


def _sigmoid_of_abs(x: Value, fraction_bits: int, limit: int) -> Value:
    """Interpolates between table entries `2^fraction_bits` apart. Beyond them it is `limit`."""
    knots, size = tables.sigmoid_knots(), tosa.absolute(x)
    position = move_zero_point(shift_right(size, fraction_bits), DType.INT8, output_zp=-128)
    bases = np.append(knots[:-1] << fraction_bits, np.int32(limit))
    slopes = np.diff(knots, append=knots[-1:])
    rest = tosa.bitwise_and(size, (1 << fraction_bits) - 1)
    return tosa.add(tosa.Table(bases)(position), tosa.mul(tosa.Table(slopes)(position), rest))


def interpolated_sigmoid(x: Value) -> Value:
    """The int16 Q0.15 sigmoid of `x / (3 * 4096)`."""
    y = _sigmoid_of_abs(x, 9, 0x7FFF << 10)
    mirrored = tosa.select(tosa.greater(0, x), tosa.sub((1 << 25) - 1, y), y)
    return tosa.cast(round_right(mirrored, 10), DType.INT16)


def interpolated_tanh(x: Value) -> Value:
    """The int16 Q0.15 hyperbolic tangent of `x / (3 * 4096)`."""
    y = tosa.sub(_sigmoid_of_abs(x, 8, 0xFFFF << 8), 1 << 23)
    mirrored = tosa.select(tosa.greater(0, x), tosa.bitwise_not(y), y)
    return tosa.cast(round_right(mirrored, 8), DType.INT16)
