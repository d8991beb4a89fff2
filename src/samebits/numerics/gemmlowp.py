"""The fixed-point functions of TFLite's integer kernels, for filling tables.

Qm.n is an int32 with m integer bits and n fraction bits. The arrays here are int64.
"""

from functools import partial

import numpy as np

from samebits.ir import Array
from samebits.numerics import tables

ONE = 2**31 - 1  # as near as Q0.31 gets


def high_multiply(a: Array | int, b: Array | int, point: int = 31) -> Array:
    """The Q0.31 product, with ties towards +infinity. For Q0.15, `point` is 15."""
    product = np.asarray(a, np.int64) * b
    return np.asarray(np.minimum((product + (1 << point - 1)) >> point, (1 << point) - 1))


def shift_away(x: Array, count: int) -> Array:
    """`x / 2^count` with ties away from zero."""
    return np.asarray(np.sign(x) * ((abs(x) + (1 << count >> 1)) >> count))


def exp_of_negative(x: Array, integer_bits: int, point: int = 31) -> Array:
    """`exp(x)` in Q0.31: a quartic around -1/8, times a constant for each higher bit of `-x`."""
    multiply, one = partial(high_multiply, point=point), (1 << point) - 1
    fraction_bits = point - integer_bits
    quarter = 1 << fraction_bits - 2
    last_quarter = (x & quarter - 1) - quarter
    t = (last_quarter << integer_bits) + (1 << point - 3)
    square = multiply(t, t)
    higher = shift_away(multiply(square, square), 2) + multiply(square, t)
    tail = shift_away(multiply(higher, round(2**point / 3)) + square, 1)
    centre = round(tables.exp(-1 / 8) * 2**point)
    result = np.minimum(centre + multiply(centre, t + tail), one)
    for power in range(-2, min(integer_bits, 5)):
        factor = round(tables.exp(-(2.0**power)) * 2**point)
        bit_is_set = (last_quarter - x) >> fraction_bits + power & 1
        result = np.where(bit_is_set, multiply(result, factor), result)
    return np.where(x == 0, one, np.where(x < -32 << fraction_bits, 0, result))


def _twice_reciprocal_16(x: Array) -> Array:
    """`2 / (1 + x)` in Q2.13, by three Newton steps from the Q0.15 `x`."""
    half = (x + 2**15) >> 1
    guess = round(2**13 * 48 / 17) + high_multiply(half, round(2**13 * -32 / 17), 15)
    for _ in range(3):
        guess = guess + (high_multiply(guess, 2**13 - high_multiply(half, guess, 15), 15) << 2)
    return guess


def sigmoid_16(x: Array) -> Array:
    """From Q3.12 to Q0.15."""
    above = np.minimum(_twice_reciprocal_16(exp_of_negative(-abs(x), 3, 15)) << 1, 2**15 - 1)
    return np.asarray(np.select([x > 0, x < 0], [above, 2**15 - 1 - above], 2**14))


def tanh_16(x: Array, integer_bits: int) -> Array:
    """From an int16 with `integer_bits` to Q0.15."""
    size = _twice_reciprocal_16(exp_of_negative(-abs(x), integer_bits + 1, 15)) - 2**13
    return np.asarray(np.sign(x) * np.minimum(size << 2, 2**15 - 1))
