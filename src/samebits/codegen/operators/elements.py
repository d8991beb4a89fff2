"""What each operator computes at one position of its result, as loop IR.

This is the plain form of every kernel. It is written apart from the operators' NumPy
evaluation, so that each tests the other.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import singledispatch

import numpy as np

from samebits import tosa
from samebits.codegen.graph.fusion import Group, may_join_nothing
from samebits.codegen.loop_ir.index import Index, Position, flatten, inside, unflatten
from samebits.codegen.loop_ir.loops import Buffer, Builder
from samebits.codegen.loop_ir.partials import Partials
from samebits.codegen.loop_ir.ranges import Ranges
from samebits.codegen.loop_ir.vectorize import Scalars, Vectors
from samebits.codegen.operators.rescale import FloatRescale, NarrowRescale, plan_rescale
from samebits.ir import Array, DType, Node, Op, Shape, Value
from samebits.ir.sizes import is_zero, surely_equal, surely_le, typical, varies
from samebits.numerics.ranges import Range
from samebits.numerics.rounding import round_away_to_integer
from samebits.numerics.scalar import Expr, add_term, const, postorder, select
from samebits.passes.tensor_ranges import channel_bounds
from samebits.tosa.elementwise import widened
from samebits.tosa.products import accumulator_dtype
from samebits.tosa.reduction import PARTIALS

_UNROLLED_TAPS = 9  # of a pool; unrolled, they share their tests for padding
_KEYED = 1 << 22  # so many positions fit in one int32 beside a byte
_LONG_ROW = 64  # integers; one pass over fewer is quicker than two in vectors


def sole_value(data: Array) -> np.generic | None:
    """The number that fills the whole array, bit for bit, if one does."""
    bits = data.view(f"u{data.itemsize}")
    is_filled = data.size and bits.flat[0] == bits.flat[-1] and np.all(bits == bits.flat[0])
    return data.flat[0] if is_filled else None


class Elements:
    """Reads the tensors of a group: from memory, or by computing them where they are read."""

    def __init__(self, builder: Builder, group: Group, intrinsics: Collection[str] = ()):
        self.builder, self.group, self.ranges = builder, group, Ranges()
        self.intrinsics = intrinsics
        self.given: dict[Value, Expr] = {}  # elements that a schedule has already computed
        self.rescales: dict[tuple[Node, Range[float]], NarrowRescale | FloatRescale | None] = {}
        self.along_reduction: Vectors = Scalars(builder, 4)  # a target may put its lanes there
        self._read: dict[tuple[Value, Position], Expr] = {}

    def read(self, value: Value, position: Sequence[Index | int]) -> Expr:
        """One element. An axis of size one is broadcast."""
        if value in self.given:
            return self.given[value]
        axes = zip(position, value.shape, strict=True)
        at = tuple(Index.of(0 if surely_equal(n, 1) else i) for i, n in axes)
        if value in self.group.layouts:
            return self.group.layouts[value](self.builder, at)
        if value.data is not None:
            return self.constant(value.data, at)
        if value.node is None or value.node not in self.group.nodes:
            return self.builder.tensor(value).load(flatten(at, value.shape))
        if (value, at) not in self._read:
            self._read[value, at] = element(value.node.op, self, value.node, at)
        return self._read[value, at]

    def located(self, value: Value, position: Sequence[Index | int]) -> tuple[Buffer, Index]:
        """Where an element is in memory. The value is stored, or is a SLICE of one that is."""
        while value.node in self.group.nodes:
            assert isinstance(value.op, tosa.Slice)
            position = [index + start for index, start in zip(position, value.op.start)]
            (value,) = value.operands
        return self.builder.tensor(value), flatten(position, value.shape)

    def constant(self, data: Array, position: Position) -> Expr:
        if (number := sole_value(data)) is not None:
            return const(number, DType.of(data.dtype))
        at = [0 if n == 1 else index for index, n in zip(position, data.shape, strict=True)]
        return self.builder.constant(data).load(flatten(at, data.shape))

    def result(self, position: Position, anchor: Expr | None = None) -> Expr:
        """The group's result. `anchor` is the anchor's value there, if the caller has it."""
        self._read.clear()
        if anchor is not None and self.group.anchor:
            self.given[self.group.anchor.output] = anchor
        return self.ranges.simplify(self.read(self.group.root.output, position))

    @contextmanager
    def loops(self, shape: Sequence[int], unroll: bool | None = None) -> Iterator[Position]:
        with ExitStack() as stack:
            yield tuple(stack.enter_context(self.builder.loop(size, 0, unroll)) for size in shape)


@singledispatch
def element(op: Op, tensors: Elements, node: Node, at: Position) -> Expr:
    """The result of `node` at one position. An anchor may first add statements to the kernel."""
    raise NotImplementedError(op.name)


def has_element(node: Node) -> bool:
    is_registered = element.dispatch(type(node.op)) is not element.dispatch(object)
    return is_registered and not may_join_nothing(node)


def replaced(at: Position, axis: int, index: Index) -> Position:
    return (*at[:axis], index, *at[axis + 1 :])


@element.register
def _elementwise(op: tosa.Elementwise, tensors: Elements, node: Node, at: Position) -> Expr:
    def position(x: Value) -> list[Index]:  # a size that varies may be guarded to be one
        axes = zip(at, x.shape, node.output.shape)
        return [index if not varies(n) or n == whole else Index() for index, n, whole in axes]

    return op.element(*(tensors.read(x, position(x)) for x in node.inputs))


@element.register
def _cast(op: tosa.Cast, tensors: Elements, node: Node, at: Position) -> Expr:
    (x,), dtype = node.inputs, node.output.dtype
    if x.op == tosa.round_away and x.node in tensors.group.nodes and x not in tensors.group.layouts:
        if x.dtype is DType.FLOAT32 and dtype.is_integer:
            return round_away_to_integer(tensors.read(x.operands[0], at), dtype)
    return _elementwise(op, tensors, node, at)


@element.register
def _sizes(op: tosa.Sizes, tensors: Elements, node: Node, at: Position) -> Expr:
    offset, dtype = flatten(at, op.type.shape), op.type.dtype
    *others, result = (
        Index.of(n).expr.cast(dtype) if varies(n) else const(int(n), dtype) for n in op.values
    )
    for number, value in enumerate(others):
        result = select(offset.expr.eq(number), value, result)
    return result


@element.register
def _iota(op: tosa.Iota, tensors: Elements, node: Node, at: Position) -> Expr:
    return at[0].expr.cast(op.dtype)


@element.register
def _rescale(op: tosa.Rescale, tensors: Elements, node: Node, at: Position) -> Expr:
    x = tensors.ranges.simplify(tensors.read(node.inputs[0], at))
    if (key := (node, x_range := tensors.ranges[x])) not in tensors.rescales:
        bounds = channel_bounds(node.inputs[0]) or (np.array(x_range.low), np.array(x_range.high))
        readers = [reader.op for reader in tensors.group.nodes if node.output in reader.inputs]
        floors = [int(r.low) if isinstance(r, tosa.Clamp) else op.dtype.min for r in readers]
        floor = min(floors, default=op.dtype.min)
        tensors.rescales[key] = plan_rescale(node, *bounds, floor, tensors.intrinsics)
    if (narrow := tensors.rescales[key]) is None:
        return _elementwise(op, tensors, node, at)
    return narrow.element(x, lambda parameter: tensors.constant(parameter, at))


@element.register
def _reshape(op: tosa.Reshape, tensors: Elements, node: Node, at: Position) -> Expr:
    (x,) = node.inputs
    return tensors.read(x, unflatten(flatten(at, op.shape), x.shape))


@element.register
def _transpose(op: tosa.Transpose, tensors: Elements, node: Node, at: Position) -> Expr:
    return tensors.read(node.inputs[0], [at[axis] for axis in tosa.inverse(op.perm)])


@element.register
def _slice(op: tosa.Slice, tensors: Elements, node: Node, at: Position) -> Expr:
    return tensors.read(node.inputs[0], [index + start for index, start in zip(at, op.start)])


@element.register
def _tile(op: tosa.Tile, tensors: Elements, node: Node, at: Position) -> Expr:
    (x,) = node.inputs
    return tensors.read(x, [index % size for index, size in zip(at, x.shape)])


@element.register
def _reverse(op: tosa.Reverse, tensors: Elements, node: Node, at: Position) -> Expr:
    (x,) = node.inputs
    return tensors.read(x, replaced(at, op.axis, x.shape[op.axis] - 1 - at[op.axis]))


def read_padded(tensors: Elements, x: Value, at: Sequence[Index], fill: Expr | float) -> Expr:
    """`fill` outside the tensor. The load itself is clamped, since `select` computes both."""
    fill = fill if isinstance(fill, Expr) else const(fill, x.dtype)
    outside = (surely_le(i.high, -1) or surely_le(size, i.low) for i, size in zip(at, x.shape))
    if is_zero(x.type.size) or any(outside):
        return fill
    return select(inside(at, x.shape), tensors.read(x, [*map(Index.clamped, at, x.shape)]), fill)


@element.register
def _pad(op: tosa.Pad, tensors: Elements, node: Node, at: Position) -> Expr:
    x, fill = node.inputs
    inner = [index - before for index, (before, _) in zip(at, op.padding)]
    return read_padded(tensors, x, inner, tensors.read(fill, [0] * fill.rank))


@element.register
def _concat(op: tosa.Concat, tensors: Elements, node: Node, at: Position) -> Expr:
    index, result = at[op.axis], None
    edges = itertools.pairwise(
        itertools.accumulate((x.shape[op.axis] for x in node.inputs), initial=0)
    )
    for x, (start, stop) in zip(node.inputs, edges):
        if x.shape[op.axis] and not (
            surely_le(stop, index.low) or surely_le(index.high + 1, start)
        ):
            part = tensors.read(x, replaced(at, op.axis, (index - start).clamped(stop - start)))
            result = part if result is None else select(index.below(start), result, part)
    assert result is not None
    return result


@element.register
def _gather(op: tosa.Gather, tensors: Elements, node: Node, at: Position) -> Expr:
    values, indices = node.inputs
    row = Index.within(tensors.read(indices, at[:2]), values.shape[1])
    return tensors.read(values, replaced(at, 1, row))


def under_window(window: tosa.Window, at: Position, tap: Sequence[Index | int]) -> list[Index]:
    """The spatial input position that a filter's `tap` reads for the output position `at`."""
    axes = zip(at[1:-1], tap, window.stride, window.dilation, window.padding)
    return [out * stride + k * dilation - before for out, k, stride, dilation, (before, _) in axes]


def multiply_add(total: Expr, a: Expr, a_zp: int, b: Expr, b_zp: int) -> Expr:
    a, b = a.cast(total.dtype), b.cast(total.dtype)
    return add_term(total, a, b) if total.dtype.is_float else total + (a - a_zp) * (b - b_zp)


def ignores_zeros(node: Node) -> bool:
    """Whether a padded float convolution keeps its bits without the terms whose input is zero.

    With finite weights, such a term can only turn a sum of -0 into +0, and so does any bias but -0.
    """
    if not isinstance(node.op, tosa.Conv | tosa.DepthwiseConv):
        return False
    if all(map(is_zero, itertools.chain(*node.op.window.padding))):
        return False
    weights, bias = (x.literal for x in node.inputs[1:])
    if weights is None or bias is None:
        return False
    return bool(np.isfinite(weights).all() and not np.signbit(bias[bias == 0]).any())


def accumulator_bounds(node: Node) -> tuple[int, int] | None:
    """The least and the greatest value of an integer convolution, over all its channels."""
    bounds = channel_bounds(node.output)
    return bounds and (int(bounds[0].min()), int(bounds[1].max()))


@element.register(tosa.Conv)
@element.register(tosa.DepthwiseConv)
def _convolution(
    op: tosa.Conv | tosa.DepthwiseConv, tensors: Elements, node: Node, at: Position
) -> Expr:
    (x, weights, bias), b, channel = node.inputs, tensors.builder, at[-1]
    total = b.let(const(0, accumulator_dtype(node.output.dtype)))
    dense = isinstance(op, tosa.Conv)
    kernel: Shape = weights.shape[1:-1] if dense else weights.shape[:2]
    with tensors.loops(kernel) as tap, b.loop(weights.shape[-1] if dense else 1) as k:
        if isinstance(op, tosa.Conv):
            source = channel // (weights.shape[0] // op.groups) * weights.shape[-1] + k
            weight = tensors.read(weights, (channel, *tap, k))
        else:
            source, copy = divmod(channel, weights.shape[3])
            weight = tensors.read(weights, (*tap, source, copy))
        position = (at[0], *under_window(op.window, at, tap), source)
        value = read_padded(tensors, x, position, op.input_zp)
        b.assign(total, multiply_add(total, value, op.input_zp, weight, op.weight_zp))
    total = add_term(total, tensors.read(bias, [channel]).cast(total.dtype))
    return b.let(total, accumulator_bounds(node)).cast(node.output.dtype)


@element.register
def _matmul(op: tosa.MatMul, tensors: Elements, node: Node, at: Position) -> Expr:
    (left, right), (batch, row, column), b = node.inputs, at, tensors.builder
    total = b.let(const(0, accumulator_dtype(node.output.dtype)))
    skips = isinstance(op, tosa.WeightedSum)
    with b.loop(left.shape[2]) as k:
        factors = tensors.read(left, (batch, row, k)), tensors.read(right, (batch, k, column))
        longer = multiply_add(total, factors[0], op.a_zp, factors[1], op.b_zp)
        b.assign(total, select(widened(factors[0]).eq(0), total, longer) if skips else longer)
    return (total + 0 if skips else total).cast(node.output.dtype)


@element.register
def _avg_pool(op: tosa.AvgPool, tensors: Elements, node: Node, at: Position) -> Expr:
    (x,), b = node.inputs, tensors.builder
    total = b.let(const(0, accumulator_dtype(x.dtype) if x.dtype.is_float else DType.INT32))
    is_small = not varies(op.kernel) and math.prod(op.kernel) <= _UNROLLED_TAPS
    with tensors.loops(op.kernel, unroll=is_small or None) as tap:
        position = (at[0], *under_window(op.window, at, tap), at[3])
        value = read_padded(tensors, x, position, op.input_zp)
        b.assign(total, total + (value.cast(total.dtype) - op.input_zp))
    count = const(1, DType.INT32)
    for start, length, size in zip(under_window(op.window, at, (0, 0)), op.kernel, x.shape[1:3]):
        count *= ((start + length).at_most(size) - start.at_least(0)).expr
    return op.average(total, count, x.dtype)


@element.register
def _max_pool(op: tosa.MaxPool, tensors: Elements, node: Node, at: Position) -> Expr:
    (x,), b = node.inputs, tensors.builder
    best = b.let(widened(const(op.identity(x.dtype), x.dtype)))
    with tensors.loops(op.kernel) as tap:
        # A tap in the padding reads an edge element again, which cannot change the maximum.
        spatial = (i.clamped(n) for i, n in zip(under_window(op.window, at, tap), x.shape[1:3]))
        b.assign(best, op.combine(best, widened(tensors.read(x, (at[0], *spatial, at[3])))))
    return best.cast(x.dtype)


def _in_partials(
    tensors: Elements, op: tosa.Reduce, dtype: DType, length: int, term: Callable[[Index], Expr]
) -> Expr:
    """Reduce `length` terms, in the order that `tosa.Reduce` defines."""
    b, vectors = tensors.builder, tensors.along_reduction
    partials = Partials(vectors, const(op.identity(dtype), dtype), op.combine)
    is_extreme, together = op.kind in ("MAX", "MIN"), 1
    if not isinstance(vectors, Scalars):  # one vector at a time would wait for the one before
        is_slow = is_extreme or any(x.op == "fma" for x in postorder([term(Index())]))
        together = max(vectors.register_bytes // PARTIALS, 2) if is_slow else 1
    blocks, rest = divmod(length, PARTIALS)
    runs = blocks // together if together > 1 else 0
    with b.loop(runs, unroll=False) as run:
        terms = b.local(dtype, count := together * PARTIALS)
        with vectors.over(count) as lane:
            b.store(terms, lane, term(run * count + lane))
        with vectors.over(PARTIALS) as lane:
            found = [terms.load(at + lane) for at in range(0, count, PARTIALS)]
            # An extreme is associative, even among zeros and NaNs.
            for x in [functools.reduce(op.combine, found)] if is_extreme else found:
                partials.add(x, lane)
    with b.loop(blocks, runs * together) as block, vectors.over(PARTIALS) as lane:
        partials.add(term(block * PARTIALS + lane), lane)
    if varies(rest) or rest:
        with (b.loop if varies(rest) else vectors.over)(rest) as lane:
            partials.add(term(blocks * PARTIALS + lane), lane)
    return partials.result()


def _reduced(tensors: Elements, op: tosa.Reduce, x: Value, at: Position) -> Expr:
    """In the type of its accumulator."""
    b, dtype, length = tensors.builder, accumulator_dtype(x.dtype), x.shape[op.axis]

    def term(index: Index) -> Expr:
        return tensors.read(x, replaced(at, op.axis, index)).cast(dtype)

    if dtype.is_float:
        return _in_partials(tensors, op, dtype, length, term)
    total = b.let(const(op.identity(dtype), dtype))  # any order gives the same result
    with b.loop(length) as index:
        b.assign(total, op.combine(total, term(index)))
    return total


@element.register
def _reduce(op: tosa.Reduce, tensors: Elements, node: Node, at: Position) -> Expr:
    return _reduced(tensors, op, node.inputs[0], at).cast(node.output.dtype)


@element.register
def _arg_max(op: tosa.ArgMax, tensors: Elements, node: Node, at: Position) -> Expr:
    (x,), b = node.inputs, tensors.builder
    at, length = (*at[: op.axis], Index(), *at[op.axis :]), x.shape[op.axis]

    def candidate(index: Index) -> Expr:
        return widened(tensors.read(x, replaced(at, op.axis, index)))

    def unless_beaten(index: Index) -> Expr:
        return select(op.replaces(candidate(index), best), DType.INT32.max, index.expr)

    def ranked(index: Index) -> Expr:  # among equal values, the first has the greatest key
        return candidate(index).cast(DType.INT32) * _KEYED - index.expr

    has_lanes = not isinstance(tensors.along_reduction, Scalars)
    if has_lanes and x.dtype in (DType.INT8, DType.UINT8) and surely_le(length, _KEYED):
        key = _in_partials(tensors, tosa.Reduce("MAX", 0), DType.INT32, length, ranked)
        return -key & _KEYED - 1
    if has_lanes and (x.dtype.is_float or typical(length) >= _LONG_ROW):
        best = _reduced(tensors, tosa.Reduce("MAX", op.axis, op.ignore_nan), x, at)
        return _in_partials(tensors, tosa.Reduce("MIN", 0), DType.INT32, length, unless_beaten)
    best, where = b.let(candidate(Index())), b.let(const(0, DType.INT32))
    with b.loop(length, start=1) as index:
        better = b.let(op.replaces(best, value := b.let(candidate(index))))
        b.assign(best, select(better, value, best))
        b.assign(where, select(better, index.expr, where))
    return where
