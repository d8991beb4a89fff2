"""Replacing elementwise float arithmetic between integer tensors by integer tables.

TOSA only bounds the error of a float operator, so it could round a quantised result either way.
A table of our own results keeps the bits on every implementation, and needs no floats.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from samebits import tosa
from samebits.formats.tosa.legalize.common import centred, clip
from samebits.ir import Array, DType, Graph, Node, Value, constant
from samebits.ir.regions import map_regions
from samebits.ir.rewrite import rebuild
from samebits.layers.arranging import look_up
from samebits.layers.scaling import rescale
from samebits.numerics.ranges import Range
from samebits.numerics.rounding import fixed_point
from samebits.passes.tensor_ranges import range_of

MAX_COMBINATIONS = 1 << 16  # of the operands' values: two 8-bit tensors, or a 16-bit one
MAX_ENTRIES = 1 << 22
_ROUNDING_ERROR = 2.0**-12  # in output steps: well above what float32 loses on an 8-bit result
_ROUNDINGS = ("CAST", "CLAMP", "rint", "round_away")


class _Formula:
    """The nodes that compute `result` from the integer tensors `operands`, and from constants."""

    def __init__(self, result: Value, floating: set[Value]):
        self.result, self.operands = result, list[Value]()
        pending, seen = list(result.operands), set()
        while pending:
            if (value := pending.pop()).data is None and value not in seen:
                seen.add(value)
                if value in floating:
                    pending += value.operands
                else:
                    self.operands.append(value)
        self.nodes = Graph.of(self.operands, [result]).nodes
        constants = (x.shape for node in self.nodes for x in node.inputs if x.data is not None)
        self.channels = tosa.broadcast_shape((1,) * result.rank, *constants)

    def __call__(self, *arguments: Array) -> Array:
        """The arguments broadcast against `channels`, and may have further leading axes."""
        arrays = {x: array.astype(x.dtype.numpy) for x, array in zip(self.operands, arguments)}
        for node in self.nodes:
            (arrays[node.output],) = node.op.run(*(arrays.get(x, x.data) for x in node.inputs))
        return arrays[self.result]


def tabulate(graph: Graph) -> Graph:
    floating: set[Value] = set()  # elementwise results that are floats, or follow from one

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        results = map_regions(node.op, tabulate).apply(*inputs)
        if isinstance(node.op, tosa.Elementwise) and (y := results[0]).data is None:
            if y.dtype.is_float or not floating.isdisjoint(inputs):
                if y.dtype.is_integer and y.dtype.bits <= 16:
                    return [_replacement(_Formula(y, floating)) or y]
                floating.add(y)
        return results

    return rebuild(graph, translate)


def _replacement(formula: _Formula) -> Value | None:
    if any(x.dtype.is_float or x.dtype.bits > 32 for x in formula.operands):
        return None
    return _table(formula) or _thresholds(formula)


def _table(formula: _Formula) -> Value | None:
    """The result for every combination of the operands' values."""
    y, operands, channels = formula.result, formula.operands, formula.channels
    if [x.dtype for x in operands] == [DType.INT8] and math.prod(channels) == 1:
        return tosa.subgraph_as_table(operands[0], y)
    ranges = [range(low, high + 1) for low, high, _ in map(range_of, operands)]
    combinations, stride = math.prod(map(len, ranges)), math.prod(channels)
    if combinations > MAX_COMBINATIONS or combinations * stride > MAX_ENTRIES:
        return None
    grids = (grid.reshape(grid.shape + (1,) * y.rank) for grid in np.ix_(*ranges))
    table = np.broadcast_to(formula(*grids), (*map(len, ranges), *channels))
    index = constant(np.arange(stride).reshape(channels), DType.INT32)
    for x, values in reversed(list(zip(operands, ranges))):
        position = centred(x, values.start)
        index = tosa.add(index, tosa.mul(position, stride) if stride > 1 else position)
        stride *= len(values)
    return look_up(table, index)


def _line(formula: _Formula) -> tuple[Array, Array] | None:
    """The slope and offset of a formula that only scales up or down, adds, rounds and clamps."""
    slope, offset = np.ones(formula.channels), np.zeros(formula.channels)
    for node in formula.nodes:
        others = [x.data.astype(np.float64) for x in node.inputs[1:] if x.data is not None]
        if len(others) != len(node.inputs) - 1:
            return None
        if isinstance(op := node.op, tosa.Rescale):
            gain = others[0] / 2 ** others[1]
            slope, offset = slope * gain, (offset - op.input_zp) * gain + op.output_zp
        elif op.name in ("MUL", "divide") and node.output.dtype.is_float:
            gain = others[0] if op.name == "MUL" else 1 / others[0]
            slope, offset = slope * gain, offset * gain
        elif op is tosa.add:
            offset = offset + others[0]
        elif op.name not in _ROUNDINGS or node.output.dtype.bits < 32:
            return None
    return (slope, offset) if np.all((slope > 0) & (slope < 2**20)) else None


def _thresholds(formula: _Formula) -> Value | None:
    """A non-decreasing formula from int32 to 8 bits, such as a float requantisation.

    A RESCALE estimates the output level. A table of where each level begins then corrects it.
    """
    y, (x, *more) = formula.result, formula.operands
    by_last_axis = math.prod(formula.channels[:-1]) == 1
    if more or x.dtype is not DType.INT32 or y.dtype.bits != 8 or not by_last_axis:
        return None
    with np.errstate(all="ignore"):
        line = _line(formula)
    if line is None or np.ptp(line[1]) or not (offset := float(line[1].flat[0])).is_integer():
        return None
    slope, domain = line[0].ravel(), range_of(x)

    def exact(points: Array) -> Array:
        return formula(points).reshape(len(points), -1).astype(np.int64)

    extremes = exact(np.array(domain.ends)[:, None])
    lowest, highest = int(extremes.min()), int(extremes.max())
    levels = np.arange(lowest + 1, max(highest, lowest + 1) + 1)[:, None]
    starts = _first_reaching(
        exact, levels, (levels - 0.5 - offset) / slope, _ROUNDING_ERROR / slope, domain
    )
    ends = np.broadcast_to(np.array(domain.ends)[:, None], (2, len(slope)))
    points = np.clip(np.concatenate([starts - 1, starts, ends]), *domain.ends)

    def rescaled(total: Value) -> Value:
        return rescale(total, fixed_point(slope), DType.INT8, output_zp=int(offset))

    def corrected(total: Value) -> Value:
        # Twice the slope and a shift put the estimate at the right level or the one below.
        doubled = tosa.cast(rescale(total, fixed_point(2 * slope), DType.INT16), DType.INT32)
        steps = tosa.ArithmeticRightShift()(doubled, 1)
        if domain.high == DType.INT32.max:  # in the table, that marks a level never reached
            total = tosa.minimum(total, domain.high - 1)
        below = clip(tosa.add(steps, int(offset) - lowest), 0, len(levels) - 1)
        next_start = np.minimum(starts, DType.INT32.max).astype(np.int32).T
        index = tosa.add(below, np.arange(len(slope)) * len(levels))
        above = tosa.greater_equal(total, look_up(next_start, index))
        return tosa.cast(tosa.add(tosa.add(below, tosa.cast(above, DType.INT32)), lowest), y.dtype)

    # Both forms are monotonic: if one is right on both sides of each threshold, it is always right.
    plain = y.dtype is DType.INT8 and Range(int(offset), int(offset)).fits(DType.INT8)

    def is_right(form: Callable[[Value], Value], rows: slice) -> bool:
        found = form(constant(points[rows], DType.INT32)).data
        return np.array_equal(np.asarray(found), exact(points[rows]))

    # A sample goes first, since the plain form seldom passes.
    for form in [rescaled, corrected] if plain else [corrected]:
        if all(is_right(form, rows) for rows in (slice(0, None, 8), slice(None))):
            return form(tosa.broadcast_to(x, y.shape))
    return None


def _first_reaching(
    function: Callable[[Array], Array], levels: Array, near: Array, slack: Array, domain: Range[int]
) -> Array:
    """Bisect for the least argument that reaches each level. If none does, `domain.high + 1`."""
    low, high = (
        np.clip(end, domain.low, domain.high + 1).astype(np.int64)
        for end in (np.ceil(near - slack), np.ceil(near + slack))
    )
    while np.any(low < high):
        middle = (low + high) >> 1
        reached = (function(np.minimum(middle, domain.high)) >= levels) | (low == high)
        low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
    return np.asarray(low)
