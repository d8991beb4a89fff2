"""Convolutions and matrix products, in which each work item sums one tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from samebits import tosa
from samebits.codegen.constants.narrow import narrowest
from samebits.codegen.constants.packing import Packing
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, Position, flatten, inside
from samebits.codegen.loop_ir.loops import Kernel
from samebits.codegen.loop_ir.vector_ops import call, splat
from samebits.codegen.opencl.tiles import CHANNELS, RUN, TiledAxis, WorkItemTile, channel_axis
from samebits.codegen.operators.elements import accumulator_bounds, under_window
from samebits.codegen.operators.plain import Contraction
from samebits.ir import Array, DType, Node, kind_of
from samebits.ir.sizes import common_factor, surely_same
from samebits.numerics.ranges import Range
from samebits.numerics.scalar import Expr, add_term, const, select

_MAX_UNROLLED_TAPS = 7  # across a depthwise filter


@dataclass(frozen=True)
class TiledProduct:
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
                self.add(total, splat(run, weight.lanes, term) if run.lanes > 1 else run, weight)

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


def convolution(group: Group, op: tosa.Conv, weights: Array, bias: Array) -> TiledProduct:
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
        b.assign(total, total + call(f"dot{lanes}", DType.INT32, quad, quads, lanes=lanes))

    add = add_dot if dots else tile.add
    return TiledProduct(tile, steps, terms, inputs, weight, add, _with_bias(tile, bias))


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
                    columns[column] = b.let(under if loaded == lanes else splat(under, lanes))
                tile.add(total, columns[column], weight)
    return b.kernel


def matrix_product(group: Group, op: tosa.MatMul) -> TiledProduct:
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
    return TiledProduct(tile, steps, run, inputs, factor, add, lambda x, _: x + 0 if skips else x)


def has_tiles(node: Node) -> bool:
    """Whether a node's weights can be packed, if it has any, and its sums fit in 32 bits."""
    if not isinstance(node.op, Contraction):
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
    return bounds is not None and Range(*bounds).fits(DType.INT32)


def tiled(group: Group) -> tuple[Kernel, TiledProduct | None]:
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
