"""Guards: extra operators that give samebits' result where TOSA calls it unpredictable.

A guard is added only where the operand's range does not rule the case out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samebits import tosa
from samebits.formats.tosa.legalize.common import centred, clip, saturated
from samebits.formats.tosa.legalize.restrictions import rescale_parts
from samebits.formats.tosa.legalize.types import INT32
from samebits.formats.tosa.legalize.wrapping import without_overflow
from samebits.ir import Array, DType, Graph, Node, Value, constant
from samebits.ir.regions import map_regions
from samebits.ir.rewrite import rebuild
from samebits.numerics.ranges import Range
from samebits.passes.tensor_ranges import AssumeRange, range_of

_LEAST_BLOCK = 256  # the fewest updates that one SCATTER of a split list takes


def add_guards(graph: Graph) -> Graph:
    """This is the last pass that needs ranges, so it also removes each `AssumeRange`."""

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = map_regions(node.op, add_guards)
        if isinstance(op, AssumeRange):
            return inputs
        if isinstance(op, tosa.Rescale):
            return [_guarded_rescale(node, *inputs)]
        if isinstance(op, tosa.Gather | tosa.Scatter):
            if not range_of(node.inputs[1]).within(0, last := inputs[0].shape[1] - 1):
                inputs[1] = clip(inputs[1], 0, last)
            if isinstance(op, tosa.Scatter):
                return [_guarded_scatter(*inputs)]
        elif "SHIFT" in op.name:
            if not range_of(node.inputs[1]).within(0, last := inputs[0].dtype.bits - 1):
                inputs[1] = tosa.bitwise_and(inputs[1], last)
        elif op is tosa.power:
            return [_guarded_power(*inputs)]
        elif isinstance(op, tosa.Table) and inputs[0].dtype is DType.INT16:
            return [_guarded_table(op, *inputs)]
        elif isinstance(op, tosa.Cast) and op.dtype.is_integer and _may_be_nan(x := inputs[0]):
            inputs = [tosa.select(tosa.equal(x, x), x, 0)]
        elif wrapped := without_overflow(node, inputs):
            return [wrapped]
        return op.apply(*inputs)

    return rebuild(graph, translate)


def _may_be_nan(x: Value) -> bool:
    while isinstance(x.op, tosa.Clamp | tosa.Cast) and x.dtype.is_float:
        (x,) = x.operands
    return x.dtype.is_float


def _guarded_scatter(values: Value, indices: Value, updates: Value) -> Value:
    """No row may be written twice, so an update that a later one replaces goes to a spare row.

    Finding those compares all pairs, so a long list is scattered a block at a time.
    """
    (batches, rows, width), count = values.shape, indices.shape[1]
    if count == 1 or (indices.data is not None and np.diff(np.sort(indices.data)).all()):
        return tosa.Scatter()(values, indices, updates)
    block = min(count, max(_LEAST_BLOCK, math.isqrt(rows * width)))
    result = tosa.pad(values, [(0, 0), (0, block), (0, 0)])
    for start in range(0, count, block):
        stop = min(start + block, count)
        targets, data = (tosa.slice_axis(x, 1, start, stop) for x in (indices, updates))
        order = constant(np.arange(stop - start), DType.INT32)
        pairs = (tosa.reshape(targets, (batches, *shape)) for shape in ((-1, 1), (1, -1)))
        last = tosa.Reduce("MAX", 2)(tosa.select(tosa.equal(*pairs), order, 0))
        is_last = tosa.equal(tosa.reshape(last, targets.shape), order)
        result = tosa.Scatter()(result, tosa.select(is_last, targets, tosa.add(order, rows)), data)
    return tosa.slice_axis(result, 1, 0, rows)


def _where(condition: Value, then: Value | float, otherwise: Value) -> Value:
    """A SELECT, unless the condition is known never to hold."""
    is_never = condition.data is not None and not condition.data.any()
    return otherwise if is_never else tosa.select(condition, then, otherwise)


def _guarded_power(x: Value, y: Value) -> Value:
    """C's `pow`. TOSA's takes only a finite exponent, and a finite base above zero."""
    size, has_extreme_exponent = tosa.absolute(x), _not_finite(y)
    has_extreme_base = tosa.logical_or(_not_finite(x), tosa.equal(x, 0))
    result = tosa.power(_where(has_extreme_base, 1, size), _where(has_extreme_exponent, 0, y))
    limit = tosa.exp(tosa.mul(y, tosa.log(size)))  # 0, infinity or NaN
    result = _where(has_extreme_base, limit, _where(has_extreme_exponent, limit, result))

    half, is_fraction = tosa.mul(y, 0.5), tosa.greater(y, tosa.floor(y))
    is_odd = tosa.logical_and(tosa.greater(half, tosa.floor(half)), tosa.logical_not(is_fraction))
    has_sign = tosa.greater(0, tosa.add(x, tosa.reciprocal(x)))  # true for -0 too
    is_negative = tosa.logical_and(tosa.greater(0, x), tosa.greater(x, -math.inf))
    result = _where(is_odd, _where(has_sign, tosa.negate(result), result), result)
    result = _where(is_fraction, _where(is_negative, math.nan, result), result)

    is_infinite = tosa.equal(tosa.absolute(y), math.inf)
    result = _where(is_infinite, _where(tosa.equal(size, 1), 1, result), result)
    result = _where(has_extreme_exponent, _where(tosa.equal(x, 1), 1, result), result)
    return _where(tosa.equal(y, 0), 1, result)


def _not_finite(x: Value) -> Value:
    return tosa.logical_not(tosa.greater(math.inf, tosa.absolute(x)))


def _guarded_table(op: tosa.Table, x: Value) -> Value:
    """Neighbouring entries must differ by an int16. If not, split it as `4 * quarter + rest`."""
    entries = op.table.astype(np.int32)
    if Range.around(np.diff(entries).tolist()).fits(DType.INT16):
        return op(x)
    quarter, rest = (tosa.Table(part.astype(np.int16))(x) for part in np.divmod(entries, 4))
    return tosa.add(tosa.mul(quarter, 4), rest)


def _guarded_rescale(node: Node, x: Value, *factors: Value) -> Value:
    """With a 32-bit multiplier, the operand must be smaller than `2^(shift - 1)`."""
    op, old, multiplier, shift = rescale_parts(node)
    limit, (low, high, _) = 1 << np.minimum(shift, 32).astype(np.int64) - 1, range_of(old)
    largest_input = max(op.input_zp - low, high + 1 - op.input_zp)
    if multiplier.dtype == np.int16 or largest_input <= limit.min():
        return op(x, *factors)
    x, op = centred(x, op.input_zp), replace(op, input_zp=0)
    y = op(clip(x, -limit, limit - 1), *factors)
    # A clipped operand gives half the multiplier, which saturates a narrow type just as the true
    # result would. Only where it does not is a wider product needed.
    falls_short = (multiplier.astype(np.int64) >> op.dtype.bits + 2 == 0) & (limit < largest_input)
    for count in np.unique(shift[falls_short]):
        product = _multiplied(x, multiplier.astype(np.int64), int(count))
        product = saturated(product, op.output_zp, op.dtype)
        y = product if np.all(shift == count) else tosa.select(constant(shift == count), product, y)
    return y


def _multiplied(x: Value, multiplier: Array, shift: int) -> Value:
    """`x * multiplier / 2^shift`, saturated to int32. MUL rounds alike, and takes any operand."""
    if multiplier.max() <= 1 << shift:
        return tosa.Mul(shift)(x, multiplier)
    end, half, divisor = 1 << 31 + shift, 1 << shift - 1, np.maximum(multiplier, 1)
    least = np.maximum(-((end + half) // divisor), INT32.min)
    largest = np.minimum((end - half - 1) // divisor, INT32.max)
    y = tosa.Mul(shift)(clip(x, least, largest), multiplier)
    y = tosa.select(tosa.greater(x, largest), INT32.max, y)
    return tosa.select(tosa.greater(least, x), INT32.min, y)
