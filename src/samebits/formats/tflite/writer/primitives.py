"""The primitives of `numerics.scalar` as TFLite operators, to write any elementwise operator.

TFLite has exclusive or, and a right shift of up to 32 bits. The other bit operations are built
from those and from arithmetic that wraps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from samebits import tosa
from samebits.formats.tflite.writer.builtin import builtin
from samebits.formats.tflite.writer.ranks import broadcasting
from samebits.formats.writing.primitives import Primitives, negated, times, widest
from samebits.ir import Array, DType, TensorType, Value, constant

_INT32, _INT64 = DType.INT32, DType.INT64
# The leading bits of a quotient that are still right after four float32 roundings, less a margin.
_DIGIT_BITS = 19


def raw_cast(x: Value, dtype: DType) -> Value:
    """As in C: integers wrap, and floats are truncated."""
    if x.data is not None:
        return constant(x.data.astype(dtype.numpy), dtype)
    return x if x.dtype is dtype else builtin("CAST", TensorType(dtype, x.shape), x)


def _kernel(code: str, a: Value, b: Value) -> Value:
    a, b = tosa.align_ranks(a, b)
    return broadcasting(code, TensorType(a.dtype, tosa.broadcast_shape(a.shape, b.shape)), a, b)


def _bitcast(x: Value, dtype: DType) -> Value:
    return builtin("BITCAST", TensorType(dtype, x.shape), x)


def _halves(x: Value) -> tuple[Value, Value]:
    """The lower and the upper 32 bits of an int64."""
    pairs = builtin("BITCAST", TensorType(_INT32, (x.type.size, 2)), tosa.reshape(x, [-1]))
    low, high = (tosa.reshape(tosa.slice_axis(pairs, 1, at, at + 1), x.shape) for at in (0, 1))
    return low, high


def _unsigned(x: Value) -> Value:
    """The bits of an int32, as an int64 that is not negative."""
    return tosa.cast(tosa.cast(x, DType.UINT32), _INT64)


def _lookup(table: Array, index: Value) -> Value:
    if index.data is not None:
        return constant(table[index.data])
    if table.dtype in (np.uint16, np.uint32):  # which GATHER does not take
        return raw_cast(_lookup(table.astype(np.int32), index), DType.of(table.dtype))
    entries = constant(table)
    return builtin(
        "GATHER", entries.type.with_shape(index.shape), entries, tosa.cast(index, _INT32)
    )


def _shift_left(x: Value, count: Value) -> Value:
    powers = (np.uint64(1) << np.arange(64, dtype=np.uint64)).astype(x.dtype.numpy)
    return times(x, _lookup(powers, count))


def _shift_right(x: Value, count: Value) -> Value:
    if x.dtype.bits <= 32:
        return _kernel("RIGHT_SHIFT", x, count)
    (low, high), count = _halves(x), tosa.cast(count, _INT32)
    beyond = _shift_right(high, tosa.maximum(tosa.sub(count, 32), 0))
    near = tosa.minimum(count, 31)
    kept = _shift_right(tosa.cast(low, DType.UINT32), tosa.cast(near, DType.UINT32))
    within = tosa.add(
        _shift_left(tosa.cast(high, _INT64), tosa.sub(32, near)), tosa.cast(kept, _INT64)
    )
    return tosa.select(tosa.greater(count, 31), tosa.cast(beyond, _INT64), within)


def _by_halves(combine: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    low, high = map(combine, _halves(a), _halves(b))
    return tosa.add(tosa.mul(tosa.cast(high, _INT64), 1 << 32), _unsigned(low))


def _xor(a: Value, b: Value) -> Value:
    if a.dtype is DType.BOOL:
        return tosa.logical_xor(a, b)
    return _kernel("BITWISE_XOR", a, b) if a.dtype.bits <= 32 else _by_halves(_xor, a, b)


def _and(a: Value, b: Value) -> Value:
    """Uses `a + b - (a ^ b) == 2 * (a & b)`."""
    if a.dtype is DType.BOOL:
        return tosa.logical_and(a, b)
    if a.dtype.bits > 32:
        return _by_halves(_and, a, b)
    one = constant(1, a.dtype)
    # Halving the operands keeps their sum in range. The lowest bits are ANDed by multiplying.
    upper = [_shift_right(x, one) for x in (a, b)]
    lowest = [tosa.sub(x, tosa.add(half, half)) for x, half in zip((a, b), upper)]
    return tosa.add(tosa.sub(tosa.add(*upper), _xor(*upper)), times(*lowest))


def _or(a: Value, b: Value) -> Value:
    return tosa.logical_or(a, b) if a.dtype is DType.BOOL else tosa.sub(tosa.add(a, b), _and(a, b))


def _not(x: Value) -> Value:
    if x.dtype is DType.BOOL:
        return tosa.logical_not(x)
    return tosa.sub(-1 if x.dtype.is_signed else x.dtype.max, x)


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        return tosa.divide(a, b)
    x, y = (tosa.cast(each, widest(a.dtype)) for each in (a, b))
    quotient = _kernel("DIV", x, y) if x.dtype is _INT32 else _long_division(x, y, a.dtype.bits)
    return tosa.cast(quotient, a.dtype)


def _long_division(a: Value, b: Value, bits: int) -> Value:
    """The exact, truncated quotient of two int64, which DIV does not take. `bits` is its width.

    Each round estimates the remaining quotient in float32, a little too low, and subtracts that
    many divisors. Magnitudes are kept negative, because the least int64 has no positive one.
    """
    rest, divisor = (tosa.minimum(x, negated(x)) for x in (a, b))
    enlarged = tosa.mul(raw_cast(divisor, DType.FLOAT32), 1 + 2.0 ** -(_DIGIT_BITS + 1))
    digits = []
    for _ in range(math.ceil(bits / _DIGIT_BITS)):
        digits.append(raw_cast(tosa.divide(raw_cast(rest, DType.FLOAT32), enlarged), _INT64))
        rest = tosa.sub(rest, tosa.mul(digits[-1], divisor))
    # The remainder is now less than twice the divisor.
    size = reduce(tosa.add, digits, tosa.cast(tosa.greater_equal(divisor, rest), _INT64))
    is_negative = tosa.logical_xor(tosa.greater(0, a), tosa.greater(0, b))
    return tosa.select(is_negative, negated(size), size)


PRIMITIVES = Primitives(
    "TFLite",
    raw_cast,
    _bitcast,
    _lookup,
    {
        "div": _divide,
        "and": _and,
        "or": _or,
        "xor": _xor,
        "not": _not,
        "shl": _shift_left,
        "shr": _shift_right,
    },
)
