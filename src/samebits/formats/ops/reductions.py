"""Reductions beyond sums and means, and operators that walk along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable

from samebits import tosa
from samebits.formats.ops.arithmetic import add, mul, sub, sum_of, unary, widened
from samebits.formats.ops.arrays import pad_axis
from samebits.ir import DType, Shape, Value
from samebits.tosa.reduction import Reduction

_ON_BOOL: dict[Reduction, Reduction] = {"SUM": "ANY", "MAX": "ANY", "PRODUCT": "ALL", "MIN": "ALL"}


def for_type(kind: Reduction, dtype: DType) -> Reduction:
    """On bool values, a sum or a maximum is an or, and a product or a minimum is an and."""
    return _ON_BOOL.get(kind, kind) if dtype is DType.BOOL else kind


def extreme(kind: Reduction, x: Value, axes: Shape) -> Value:
    return tosa.reduce(for_type(kind, x.dtype), x, axes)


def log_sum_exp(x: Value, axes: Shape) -> Value:
    largest = tosa.reduce("MAX", x, axes)
    shift = tosa.select(tosa.greater(math.inf, tosa.absolute(largest)), largest, 0)
    return add(unary("log", sum_of(unary("exp", sub(x, shift)), axes)), shift)


def shifted(x: Value, axis: int, distance: int, fill: int | None) -> Value:
    """`x` moved towards the end of `axis`, with `fill` in the vacated positions."""
    return tosa.slice_axis(pad_axis(x, axis, distance, 0, fill), axis, 0, x.shape[axis])


def running_product(x: Value, axis: int) -> Value:
    """A parallel prefix product: each iteration doubles the number of factors in an element."""
    y = widened(x)
    for level in range((x.shape[axis] - 1).bit_length()):
        y = mul(y, shifted(y, axis, 1 << level, 1))
    return tosa.cast(y, x.dtype)


def arg_min(x: Value, axis: int) -> Value:
    return tosa.ArgMax(axis)(tosa.negate(x) if x.dtype.is_float else tosa.bitwise_not(x))


def cumulative(
    run: Callable[[Value], Value],
    x: Value,
    axis: int,
    exclusive: bool,
    reverse: bool,
    identity: int | None = None,
) -> Value:
    """The exclusive and reverse forms of `run`, a running sum or product along `axis`."""
    x = tosa.Reverse(axis)(x) if reverse else x
    y = run(shifted(x, axis, 1, identity) if exclusive else x)
    return tosa.Reverse(axis)(y) if reverse else y


def top_k(x: Value, k: int, axis: int, largest: bool) -> list[Value]:
    """The values in order, and their positions as int64."""
    values, positions = tosa.TopK(k, axis, largest).apply(x)
    return [values, tosa.cast(positions, DType.INT64)]
