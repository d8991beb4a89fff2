"""The fixed-point functions of TFLite's integer kernels, on int32 TOSA values.

Qm.n is an int32 with m integer bits and n fraction bits. Constants fold, so these fill tables too.
"""

from __future__ import annotations

import math

import numpy as np

from samebits import tosa
from samebits.ir import Array, DType, Value, constant
from samebits.layers.scaling import rebase
from samebits.numerics import tables
from samebits.numerics.gemmlowp import ONE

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
    """`x * 2^count`, held to the range of `bits`."""
    largest = (1 << bits - 1) - 1
    inside = tosa.maximum(x, -largest - 1 >> count)
    return tosa.select(tosa.greater(x, largest >> count), largest, shift_left(inside, count))


def twice_reciprocal(x: Value) -> Value:
    """`2 / x` in Q2.29 by three Newton steps, where `x` is an unsigned Q1.31 in [1, 2)."""
    half = tosa.logical_right_shift(x, 1)
    guess = tosa.add(round(2**29 * 48 / 17), high_multiply(half, round(2**29 * -32 / 17)))
    for _ in range(3):
        error = tosa.sub(1 << 29, high_multiply(half, guess))
        guess = tosa.add(guess, shift_left(high_multiply(guess, error), 2))
    return guess


def reciprocal(x: Value) -> Value:
    """`1 / x` in Q0.31, where `x` is an unsigned Q1.31 in [1, 2)."""
    guess = twice_reciprocal(x)
    return tosa.select(tosa.greater_equal(guess, 1 << 30), ONE, shift_left(guess, 1))


def inverse_sqrt(x: Value) -> tuple[Value, Value]:
    """A Q0.31 and a right shift that together make `1 / sqrt(x)`. Below 2, that is one."""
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


def interpolate(table: Array, x: Value) -> Value:
    """The int16 `x` through a table of 513 entries, as int32."""
    return round_right(tosa.Table(table)(x), 7)


def _sigmoid_of_size(x: Value, fraction_bits: int, limit: int) -> Value:
    """Between the knots, which are `2^fraction_bits` apart. Beyond the last it is `limit`."""
    knots, size = tables.sigmoid_knots(), tosa.absolute(x)
    position = rebase(shift_right(size, fraction_bits), DType.INT8, output_zp=-128)
    bases = np.append(knots[:-1] << fraction_bits, np.int32(limit))
    slopes = np.diff(knots, append=knots[-1:])
    rest = tosa.bitwise_and(size, (1 << fraction_bits) - 1)
    return tosa.add(tosa.Table(bases)(position), tosa.mul(tosa.Table(slopes)(position), rest))


def sigmoid_16(x: Value) -> Value:
    """The int16 Q0.15 sigmoid of `x / (3 * 4096)`."""
    y = _sigmoid_of_size(x, 9, 0x7FFF << 10)
    mirrored = tosa.select(tosa.greater(0, x), tosa.sub((1 << 25) - 1, y), y)
    return tosa.cast(round_right(mirrored, 10), DType.INT16)


def tanh_16(x: Value) -> Value:
    """The int16 Q0.15 hyperbolic tangent of `x / (3 * 4096)`."""
    y = tosa.sub(_sigmoid_of_size(x, 8, 0xFFFF << 8), 1 << 23)
    mirrored = tosa.select(tosa.greater(0, x), tosa.bitwise_not(y), y)
    return tosa.cast(round_right(mirrored, 8), DType.INT16)
