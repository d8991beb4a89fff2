"""Schedules in which a work item computes a tile: a few channels of a few rows (output pixels).

Neighbouring work items take neighbouring channels, so that their loads and stores coalesce. Every
accumulator adds its terms in the reference's order, so the bits are the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from samebits import tosa
from samebits.codegen.constants.narrow import narrowest
from samebits.codegen.constants.packing import Packing
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, Position, flatten, inside, unflatten
from samebits.codegen.loop_ir.loops import Builder, Kernel, expressions
from samebits.codegen.loop_ir.vectorize import Vectors
from samebits.codegen.operators.elements import Elements, accumulator_bounds, under_window
from samebits.codegen.operators.plain import element_kernel, operations
from samebits.ir import Array, DType, Node, Value, kind_of
from samebits.ir.sizes import common_factor, exact_quotient, surely_le, surely_same, varies
from samebits.numerics.scalar import Expr, add_term, const, postorder, select

# 32 accumulators and their operands fit in the 64 registers that keep a phone's GPU fully busy.
CHANNELS, ROWS = 8, 4
RUN = 4  # elements in one load of the input, and products in one dot-product instruction
_MAX_UNROLLED_TAPS = 7


@dataclass(frozen=True)
class TiledAxis:
    """An axis of `size` cut into tiles. A partial last tile is moved back to overlap another.

    If the axis may be shorter than a tile, the last one overhangs its end instead.
    """

    size: int
    tile: int

    @property
    def count(self) -> int:
        return -(-self.size // self.tile)

    @property
    def overhangs(self) -> bool:
        return not surely_le(self.tile, self.size)

    def start(self, number: Index) -> Index:
        first = number * self.tile
        return first if self.overhangs else first.at_most(self.size - self.tile)

    def owns(self, number: Index, n: Index) -> Expr:
        """Whether this tile stores its element `n`, which the tile before it may also have."""
        if self.overhangs:
            return (self.size - 1 - number * self.tile - n).expr >= 0
        return (self.start(number) + n - number * self.tile).expr >= 0

    def gathered(self, data: Array) -> Array:
        """`data[size, ...]` as `[count, ..., tile]`."""
        starts = np.minimum(np.arange(self.count) * self.tile, self.size - self.tile)
        return np.moveaxis(data[starts[:, None] + np.arange(self.tile)], 1, -1)


def channel_axis(size: int) -> TiledAxis:
    whole = common_factor(size, CHANNELS)
    if varies(size):
        return TiledAxis(size, CHANNELS if surely_le(CHANNELS, size) else whole)
    return TiledAxis(size, whole if whole >= RUN else min(CHANNELS, 1 << size.bit_length() - 1))


def _splat(x: Expr, lanes: int) -> Expr:
    return x if lanes == 1 else Expr("vector", x.dtype, (x,), lanes=lanes)


def spread(x: Expr, lane: int, lanes: int) -> Expr:
    """One lane of `x` in each of `lanes`."""
    if x.lanes == 1:
        return _splat(x, lanes)
    return Expr("shuffle", x.dtype, (x,), [lane] * lanes, lanes)


def side_by_side(b: Builder, count: int, write: Callable[[Index], None]) -> None:
    """`write(lane)` for each of `count` lanes: as vectors, unless that needs 64 bits in one."""
    if count > 1:
        with b.aside() as body, Vectors(b, 4 * count).over(count) as lane:
            write(lane)
        if all(expr.lanes == 1 or expr.dtype.size < 8 for expr in postorder(expressions(body))):
            b.extend(body)
            return
    with b.loop(count) as lane:
        write(lane)


def elements(group: Group) -> Kernel:
    """Any group with a portable form, a short run of the last axis at a time."""
    b, output = Builder(), group.root.output
    if not output.rank or exact_quotient(output.shape[-1], RUN) is None:
        return element_kernel(group, inner_axes=0)
    tensors = Elements(b, group)
    with b.work(output.type.size // RUN) as item:
        *outer, run = unflatten(item, (*output.shape[:-1], output.shape[-1] // RUN))

        def write(lane: Index) -> None:
            at = (*outer, run * RUN + lane)
            b.store(b.tensor(output), flatten(at, output.shape), tensors.result(at))

        side_by_side(b, RUN, write)
    b.kernel.cost = operations(group)
    return b.kernel


class WorkItemTile:
    """The accumulators of one work item, for a group whose anchor is made of dot products.

    With `across_rows`, a tile's pixels run on from one row of the result into the next. A further
    candidate of a kernel is given the first one's `tensors`.
    """

    def __init__(
        self,
        group: Group,
        channels: TiledAxis,
        across_rows: bool = False,
        rows: int = ROWS,
        tensors: Elements | None = None,
    ):
        assert group.anchor
        self.group, self.anchor, self.channels = group, group.anchor, channels
        self.tensors = tensors or Elements(Builder(), group)
        self.builder = self.tensors.builder
        shape = self.anchor.output.shape
        split = 0 if across_rows else len(shape) - 2
        self.outer, self._inner = shape[:split], shape[split:-1]
        length = math.prod(self._inner)
        self.rows = TiledAxis(length, rows if varies(length) else min(rows, length))
        self.grid = *self.outer, self.rows.count, channels.count  # of the tiles
        self.lanes = channels.tile
        self.dtype = DType.FLOAT32 if self.anchor.output.dtype.is_float else DType.INT32

    @contextmanager
    def accumulating(self, finish: Callable[[Expr, Index], Expr]) -> Iterator[list[Expr]]:
        """Yields a vector of sums for each row. `finish(sum, channel)` gives the anchor's value."""
        b = self.builder
        with b.work(math.prod(self.grid)) as item:
            *leading, strip, block = unflatten(item, self.grid)
            yield (totals := self.start(leading, strip, block))
            self.store(totals, finish)
        b.kernel.cost = operations(self.group) / self.lanes

    def start(self, leading: Sequence[Index], strip: Index, block: Index) -> list[Expr]:
        """Take one strip of rows and one block of channels. Gives a zero for each row."""
        self.leading, self.strip, self.block = leading, strip, block
        self.channel = self.channels.start(block)
        return [self.builder.let(const(0, self.dtype, self.lanes)) for _ in range(self.rows.tile)]

    def position(
        self, pixel: Index | int, may_overhang: bool = False, strip: Index | None = None
    ) -> Position:
        """The position in the result of one pixel of the tile, at the tile's first channel."""
        row = self.rows.start(strip or self.strip) + pixel
        if self.rows.overhangs and not may_overhang:
            row = row.at_most(self.rows.size - 1)
        return (*self.leading, *unflatten(row, self._inner), self.channel)

    def store(self, totals: Sequence[Expr], finish: Callable[[Expr, Index], Expr]) -> None:
        """A loop keeps the text short. Compilers unroll it, unless the epilogue is long."""
        b, output = self.builder, self.group.root.output
        sums = b.local(self.dtype, len(totals) * self.lanes)
        for number, total in enumerate(totals):
            b.store(sums, number * self.lanes, total)
        with b.loop(len(totals)) as pixel, b.when(self.rows.owns(self.strip, pixel)):

            def write(lane: Index) -> None:
                at = (*self.position(pixel)[:-1], self.channel + lane)
                with b.when(self.tensors.ranges.simplify(self.channels.owns(self.block, lane))):
                    value = finish(sums.load(pixel * self.lanes + lane), at[-1])
                    result = self.tensors.result(at, value.cast(self.anchor.output.dtype))
                    b.store(b.tensor(output), flatten(at, output.shape), result)

            side_by_side(b, self.lanes, write)

    def load(self, x: Value, at: Sequence[Index], lanes: int, dtype: DType | None = None) -> Expr:
        """Neighbouring elements of an operand, which may be a slice that the group absorbed."""
        while x.node in self.group.nodes:
            assert isinstance(x.op, tosa.Slice)
            at = [index + start for index, start in zip(at, x.op.start)]
            (x,) = x.operands
        return self.builder.tensor(x).load(flatten(at, x.shape), lanes, dtype)

    def centred(self, x: Expr, zero_point: int) -> Expr:
        return x.cast(self.dtype) - zero_point if zero_point else x.cast(self.dtype)

    def add(self, total: Expr, x: Expr, weight: Expr) -> None:
        x = _splat(x, weight.lanes) if x.lanes == 1 else x
        longer = add_term(total, x, weight) if x.dtype.is_float else total + x * weight
        self.builder.assign(total, longer)


@dataclass(frozen=True)
class Product:
    """A convolution or a matrix product, as the steps of its sums. `tile` is its plain schedule.

    At each step a row has `terms` inputs in a vector, and a block of channels has as many vectors
    of weights. All are of the accumulator's type.
    """

    tile: WorkItemTile
    steps: tuple[int, ...]
    terms: int
    inputs: Callable[[Position, Position], Expr]  # for a position in the result, and a step
    weights: Callable[[Sequence[Index], Index, Position, Index], Expr]  # batch, block, step, term
    add: Callable[[Expr, Expr, Expr], None]  # to a total: one input, times a vector of weights
    finish: Callable[[Expr, Index], Expr]

    def step(
        self, totals: Sequence[Expr], inputs: Iterable[Expr], weights: Callable[[Index], Expr]
    ) -> None:
        b = self.tile.builder
        runs = list(map(b.let, inputs))
        for term in range(self.terms):
            weight = b.let(weights(Index.of(term)))
            for total, run in zip(totals, runs):
                self.add(total, spread(run, term, weight.lanes) if run.lanes > 1 else run, weight)

    def sum_into(self, totals: Sequence[Expr], tile: WorkItemTile) -> None:
        """All the steps, by a work item that loads its own operands."""
        with (
            tile.tensors.loops(self.steps[:-1]) as taps,
            tile.builder.loop(self.steps[-1], unroll=False) as k,
        ):
            inputs = (self.inputs(tile.position(n), (*taps, k)) for n in range(len(totals)))
            self.step(totals, inputs, partial(self.weights, tile.leading, tile.block, (*taps, k)))

    def kernel(self) -> Kernel:
        with self.tile.accumulating(self.finish) as totals:
            self.sum_into(totals, self.tile)
        return self.tile.builder.kernel


def _with_bias(tile: WorkItemTile, bias: Array) -> Callable[[Expr, Index], Expr]:
    bias = bias.astype(tile.dtype.numpy)
    bounds = accumulator_bounds(tile.anchor)
    return lambda total, channel: tile.builder.let(
        add_term(total, tile.tensors.constant(bias, (channel,))), bounds
    )


def _under_tap(
    tile: WorkItemTile, window: tosa.Window, at: Position, tap: Position
) -> tuple[list[Index], Expr]:
    """The input pixel under a tap, clamped to the image, and whether the tap is inside it."""
    sizes = tile.anchor.inputs[0].shape[1:-1]
    under = under_window(window, at, tap)
    return [at[0], *map(Index.clamped, under, sizes)], inside(under, sizes)


def _narrowest(weights: Array, zero_point: int) -> Packing:
    """The weights less their zero point, in the smallest type that holds them."""
    if kind_of(weights.dtype) == "f":
        return Packing(weights, narrowest(weights))
    low, high = int(weights.min()) - zero_point, int(weights.max()) - zero_point
    fits = (t for t in (DType.INT8, DType.INT16) if t.min <= low and high <= t.max)
    return Packing(weights, next(fits, DType.INT32), zero_point)


def convolution(group: Group, op: tosa.Conv, weights: Array, bias: Array) -> Product:
    assert group.anchor
    x, (outputs, *kernel, depth) = group.anchor.inputs[0], weights.shape
    per_group = outputs // op.groups
    lanes = channel_axis(outputs).tile if op.groups == 1 else math.gcd(per_group, CHANNELS)
    pointwise = surely_same(x.shape[:-1], group.anchor.output.shape[:-1]) and max(kernel) == 1
    tile = WorkItemTile(group, TiledAxis(outputs, lanes), across_rows=pointwise)
    b, run = tile.builder, math.gcd(depth, RUN)
    centred = _narrowest(weights, op.weight_zp).then(lambda w: w.reshape(outputs, -1))
    packed, blocks = centred.then(tile.channels.gathered), tile.channels.count
    dots = run == RUN and x.dtype.storage is DType.INT8 and packed.dtype is DType.INT8
    fill = const(op.input_zp, x.dtype, run)
    if dots:  # the input is taken as it is stored, and the bias makes up for its zero point
        packed = packed.then(lambda w: w.reshape(blocks, -1, RUN, lanes).swapaxes(2, 3))
        bias = bias - op.input_zp * centred.values().sum(axis=1, dtype=np.int64)
        fill = const(np.full(RUN, op.input_zp, np.int8).view(np.int32)[0], DType.INT32)
    table, terms = b.constant(packed, DType.INT32 if dots else None), 1 if dots else run
    steps = (*kernel, depth // run)

    def inputs(at: Position, step: Position) -> Expr:
        pixel, exists = _under_tap(tile, op.window, at, step[:-1])
        source = at[-1] // per_group * depth + step[-1] * run
        under = select(exists, tile.load(x, [*pixel, source], fill.lanes, fill.dtype), fill)
        return under if dots else tile.centred(under, op.input_zp)

    def weight(_: Sequence[Index], block: Index, step: Position, term: Index) -> Expr:
        row = flatten((block, *step, term), (blocks, *steps, terms))
        return table.load(row * lanes, lanes).cast(tile.dtype)

    def add_dot(total: Expr, quad: Expr, quads: Expr) -> None:
        b.assign(total, total + Expr("call", DType.INT32, (quad, quads), f"sb_dot{lanes}", lanes))

    add = add_dot if dots else tile.add
    return Product(tile, steps, terms, inputs, weight, add, _with_bias(tile, bias))


def depthwise(group: Group, op: tosa.DepthwiseConv, weights: Array, bias: Array) -> Kernel:
    assert group.anchor
    x, (height, width, channels, copies) = group.anchor.inputs[0], weights.shape
    of_copies = TiledAxis(channels * copies, math.gcd(copies, CHANNELS))
    axis = channel_axis(channels) if copies == 1 else of_copies
    tile, lanes = WorkItemTile(group, axis), axis.tile
    b, loaded = tile.builder, lanes if copies == 1 else 1
    table = b.constant(_narrowest(weights, op.weight_zp))
    stride, dilation = op.window.stride[1], op.window.dilation[1]
    unrolled = width if width <= _MAX_UNROLLED_TAPS else 1

    with (
        tile.accumulating(_with_bias(tile, bias)) as totals,
        b.loop(height, unroll=False) as row,
        b.loop(width // unrolled) as first,
    ):
        columns: dict[int, Expr] = {}  # neighbouring pixels share most of them
        for n in range(unrolled):
            tap = (row, first + n)
            offset = flatten(tap, (height, width)) * axis.size + tile.channel
            weight = b.let(table.load(offset, lanes).cast(tile.dtype))
            for pixel, total in enumerate(totals):
                if (column := pixel * stride + n * dilation) not in columns:
                    # Pixels share columns, so those past the end keep their distance.
                    position = tile.position(pixel, may_overhang=True)
                    at, exists = _under_tap(tile, op.window, position, tap)
                    under = tile.load(x, [*at, tile.channel // copies], loaded)
                    under = tile.centred(select(exists, under, op.input_zp), op.input_zp)
                    columns[column] = b.let(under if loaded == lanes else _splat(under, lanes))
                tile.add(total, columns[column], weight)
    return b.kernel


def matrix_product(group: Group, op: tosa.MatMul) -> Product:
    assert group.anchor
    left, right = group.anchor.inputs
    tile, run = WorkItemTile(group, channel_axis(right.shape[2])), common_factor(left.shape[2], RUN)
    skips = isinstance(op, tosa.WeightedSum)

    def inputs(at: Position, step: Position) -> Expr:
        return tile.centred(tile.load(left, (*at[:2], step[0] * run), run), op.a_zp)

    def factor(batch: Sequence[Index], block: Index, step: Position, term: Index) -> Expr:
        at = *batch, step[0] * run + term, tile.channels.start(block)
        return tile.centred(tile.load(right, at, tile.lanes), op.b_zp)

    def add(total: Expr, x: Expr, factors: Expr) -> None:
        tile.add(total, x, select(x.eq(0), 0, factors) if skips else factors)

    steps = (left.shape[2] // run,)
    return Product(tile, steps, run, inputs, factor, add, lambda x, _: x + 0 if skips else x)


def has_tiles(node: Node) -> bool:
    """Whether a node's weights can be packed, if it has any, and its sums fit in 32 bits."""
    if not isinstance(node.op, tosa.Conv | tosa.DepthwiseConv | tosa.MatMul):
        return False
    if not all(x.type.size for x in node.inputs):
        return False
    if isinstance(node.op, tosa.MatMul):
        return node.output.dtype.size <= 4
    if any(x.data is None for x in node.inputs[1:]):
        return False
    if node.output.dtype.size <= 4:
        return True
    bounds = accumulator_bounds(node)
    return bounds is not None and bounds[1] <= DType.INT32.max


def tiled(group: Group) -> tuple[Kernel, Product | None]:
    """The kernel, and its product if all the channels of a pixel have the same inputs."""
    assert group.anchor
    op, operands = group.anchor.op, group.anchor.inputs
    if isinstance(op, tosa.MatMul):
        product = matrix_product(group, op)
        return product.kernel(), product
    weights, bias = (x.data for x in operands[1:])
    assert weights is not None and bias is not None
    if isinstance(op, tosa.DepthwiseConv):
        return depthwise(group, op, weights, bias), None
    assert isinstance(op, tosa.Conv)
    product = convolution(group, op, weights, bias)
    return product.kernel(), product if op.groups == 1 else None
