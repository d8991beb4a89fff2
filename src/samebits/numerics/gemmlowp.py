"""The fixed-point exponential of TFLite's integer kernels, for filling tables.

Qm.n is an int32 with m integer bits and n fraction bits. The arrays here are int64.
"""

import numpy as np

from samebits.ir import Array
from samebits.numerics import tables

ONE = 2**31 - 1  # as near as Q0.31 gets


def high_multiply(a: Array | int, b: Array | int) -> Array:
    """The Q0.31 product, with ties towards +infinity."""
    return np.asarray(np.minimum((np.asarray(a, np.int64) * b + (1 << 30)) >> 31, ONE))


def shift_away(x: Array, count: int) -> Array:
    """`x / 2^count` with ties away from zero."""
    return np.asarray(np.sign(x) * ((abs(x) + (1 << count >> 1)) >> count))


def exp_of_negative(x: Array, integer_bits: int) -> Array:
    """`exp(x)` in Q0.31: a quartic around -1/8, times a constant for each higher bit of `-x`."""
    fraction_bits = 31 - integer_bits
    quarter = 1 << fraction_bits - 2
    last_quarter = (x & quarter - 1) - quarter
    t = (last_quarter << integer_bits) + (1 << 28)
    square = high_multiply(t, t)
    higher = shift_away(high_multiply(square, square), 2) + high_multiply(square, t)
    tail = shift_away(high_multiply(higher, round(2**31 / 3)) + square, 1)
    centre = round(tables.exp(-1 / 8) * 2**31)
    result = centre + high_multiply(centre, t + tail)
    for power in range(-2, min(integer_bits, 5)):
        factor = round(tables.exp(-(2.0**power)) * 2**31)
        bit_is_set = (last_quarter - x) >> fraction_bits + power & 1
        result = np.where(bit_is_set, high_multiply(result, factor), result)
    return np.where(x == 0, ONE, result)
