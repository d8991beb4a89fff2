"""Operators whose results have a length that the data decides.

Each computes a padded result and a count. Only a `Session` can cut the one to the other, which it
does between two stages of a model: see `session/stages.py`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from samebits import tosa
from samebits.formats.ops import arrays
from samebits.formats.ops.operands import constant_value
from samebits.formats.staging import DataSizeError, count_name, is_staged
from samebits.ir import DType, Value, constant
from samebits.layers.scanning import scan


@dataclass(frozen=True)
class Counted:
    """The first `count` entries along `axis` of `padded`. It can only be an output of its graph."""

    padded: Value
    count: Value
    axis: int = 0


def counted(padded: Value, count: Value, axis: int = 0) -> Value | Counted:
    if count.is_constant:
        return tosa.slice_axis(padded, axis, 0, int(constant_value(count, "a count")))
    if not is_staged():
        raise DataSizeError("a result whose shape depends on the data")
    return Counted(padded, count, axis)


def as_outputs(results: dict[str, Value | Counted]) -> dict[str, Value]:
    """A graph's outputs for these results. The counts come last."""
    found = {name: y.padded if isinstance(y, Counted) else y for name, y in results.items()}
    counts = {count_name(n, y.axis): y.count for n, y in results.items() if isinstance(y, Counted)}
    return found | counts


def positions(x: Value) -> tuple[Value, ...]:
    """The flat positions of the elements that are not zero, and their count."""
    flat = tosa.reshape(tosa.annotate(x, None), (x.type.size,))
    return tosa.Positions().apply(
        flat if x.dtype is DType.BOOL else tosa.logical_not(tosa.equal(flat, 0))
    )


def coordinates(flat: Value, shape: tuple[int, ...]) -> list[Value]:
    """`np.unravel_index`."""
    found = []
    for size in reversed(shape[1:]):
        rest = tosa.intdiv(flat, size)
        found.append(tosa.sub(flat, tosa.mul(rest, size)))
        flat = rest
    return [flat, *reversed(found)]


def stacked(columns: list[Value], axis: int) -> Value:
    """Vectors of indices, side by side along the new `axis`."""
    return tosa.cast(tosa.concat([arrays.expand_dims(x, axis) for x in columns], axis), DType.INT64)


def non_zero(x: Value, axis: int) -> Value | Counted:
    """The coordinates of the elements that are not zero. `axis` runs over the coordinates."""
    flat, count = positions(x)
    return counted(stacked(coordinates(flat, x.shape), axis), count, 1 - axis)


def _ascending(rows: Value) -> Value:
    """The order of a stable sort, by the first column and then by the later ones."""
    keys = tosa.cast(rows, DType.INT8) if rows.dtype is DType.BOOL else rows

    def sort_by(order: Value, column: Value) -> list[Value]:
        _, moves = tosa.TopK(rows.shape[0], 0, False).apply(arrays.gather(column, order, 0))
        return [arrays.gather(order, moves, 0)]

    columns = tosa.Reverse(0)(tosa.transpose(keys, (1, 0)))
    return scan(sort_by, [tosa.arange(rows.shape[0])], [columns])[0][0]


@tosa.in_any_form()
def unique(x: Value, is_sorted: bool) -> tuple[Value, Value, Value, Value]:
    """Where each distinct entry along the first axis is first found, and how often, both padded.

    Then, for each entry, which of the distinct ones it is, and last how many of those there are.
    """
    size = x.shape[0]
    zeros = arrays.zeros((size,), DType.INT32)
    if not size:
        return zeros, zeros, zeros, constant(0, DType.INT32)
    rows = tosa.reshape(tosa.annotate(x, None), (size, math.prod(x.shape[1:])))
    order, index = _ascending(rows), tosa.arange(size)

    def running_count(flags: Value) -> Value:
        return tosa.sub(tosa.CumSum(0)(tosa.cast(flags, DType.INT32)), 1)

    ranked = arrays.gather(rows, order, 0)
    before = arrays.gather(ranked, tosa.maximum(tosa.sub(index, 1), 0), 0)
    repeats = tosa.reshape(tosa.Reduce("ALL", 1)(tosa.equal(ranked, before)), (size,))
    is_new = tosa.logical_or(tosa.logical_not(repeats), tosa.equal(index, 0))
    starts, count = positions(is_new)
    firsts = arrays.gather(order, starts, 0)
    inverse = arrays.scatter_elements(zeros, order, running_count(is_new), 0)
    if not is_sorted:
        own_first = arrays.gather(firsts, inverse, 0)
        firsts, _ = positions(is_first := tosa.equal(own_first, index))
        inverse = arrays.gather(running_count(is_first), own_first, 0)
    counts = arrays.scatter_elements(zeros, inverse, tosa.add(zeros, 1), 0, "SUM")
    return firsts, counts, inverse, count
