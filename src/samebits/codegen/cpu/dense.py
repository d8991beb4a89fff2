"""Convolutions and matrix products, as tiles of rows by output channels.

A convolution is a matrix product with a row for each output pixel. The input of a row block is
first packed into scratch memory, with its padding and in the type that the microkernel takes. The
input under one row of the filter is then contiguous, and is called a run. So there is no im2col and
no test for padding. `depth` counts the 32-bit lanes that a sum runs over.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from samebits.codegen.constants.packing import Constant, Packing, gathered, padded, transposed
from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.lanes import PAIR_REGISTERS, spans_groups
from samebits.codegen.cpu.microkernels import Microkernel
from samebits.codegen.cpu.tiling import PackInput, TiledKernel
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.cover import cover, halvings
from samebits.codegen.loop_ir.index import Index, Position, flatten, unflatten
from samebits.codegen.loop_ir.loops import Buffer, Builder, RowBlock, aligned
from samebits.ir import Array, DType, Node
from samebits.ir.sizes import ceil_div, surely_le, typical, varies
from samebits.numerics.scalar import Expr
from samebits.tosa.elementwise import unsigned

_ROW_BLOCK_BYTES = 16 << 10  # of packed input, which then stays in the L1 cache
_LARGE_ROW_BLOCK_BYTES = 160 << 10  # the same for L2, when the weights do not stay cached
CACHED_WEIGHTS = 64 << 10  # bytes; larger weights do not stay cached, and so are prefetched
_MANY_ROWS = 840  # stands for a count that varies; every likely tile divides it
MOST_ROWS = 12  # in a tile for such a count, since each smaller height needs its own code
_FEW_ROWS = 4  # up to so many, each count has a tile of its own
_MOST_VECTORS = 8  # across a tile
_FEW_TILES = 8  # that share a block of weights, which must then arrive quickly
_L1_BYTES, _L2_SHARE = 32 << 10, 320 << 10  # for a block of weights; L2 also holds the next one
_L2_RATE, _L3_RATE = 32, 16  # bytes in a cycle
_ENTRY_CYCLES = 10  # to enter and leave a tile's loops
_SECOND_COPY = 1.03  # a short last block doubles the code, so it must gain this much
_DEEP = 192  # lanes; beside such a sum, the epilogue takes no time
_ROOMY = 16  # sums; more leave no registers for the constants of a requantisation
_LATENCY = 4.5  # cycles between two dependent multiply-adds: four, and some slack


class TileShape(NamedTuple):
    """The size of a register tile. `cycles` estimates the time to compute all rows with it."""

    cycles: float
    rows: int
    vectors: int


def choose_tile(
    isa: Isa,
    ukernel: Microkernel,
    row_count: int,
    channels: int,
    depth: int,
    vectors: Iterable[int] = range(1, _MOST_VECTORS + 1),
    most_rows: int = 16,
    widens: bool = False,
    least_rows: int = 1,
    lines: int = 1,
) -> TileShape:
    """The quickest tile for a result of `lines` times `row_count` rows by `channels`.

    If none fits the registers, its `cycles` are infinite.
    It `widens` its weights if they are stored narrower than the microkernel takes them.
    """
    needed = ceil_div(channels, isa.lanes)

    def block(rows: int, n: int) -> float:
        """The cycles for `n` vectors, if each cycle can start two multiply-adds and two loads."""
        widening = n / 4 * (widens + (ukernel.weight_type.size < ukernel.input_type.size))
        step = n * isa.lanes * 4  # bytes of weights, which each tile of rows reads again
        rate = _L2_RATE if depth * step <= _L2_SHARE else _L3_RATE
        fetch = step / rate if rows < row_count * lines and depth * step > _L1_BYTES else 0
        cycles = max(rows * n / 2 + widening, (rows + n) / 2, fetch, _LATENCY)
        cycles += (rows + n + fetch) / 16  # loads are never quite hidden
        # A vector takes about three cycles to finish, and each four take two more to be stored.
        ragged = n.bit_count() > 1 and not ukernel.input_type.is_float  # slow to narrow to int8
        epilogue = rows * (3 * n + 2 * ceil_div(n, 4) + 8 * ragged)
        if isa.is_x86 and ukernel.group == 4 and not fetch:
            epilogue += 3 * max(rows * n - _ROOMY, 0)
        return depth * cycles + epilogue + _ENTRY_CYCLES if n else 0

    def tile(rows: int, vectors: int) -> TileShape:
        whole, rest = divmod(needed, vectors)
        blocks = whole * block(rows, vectors) + block(rows, rest)
        blocks *= _SECOND_COPY if whole and rest else 1
        return TileShape(ceil_div(row_count, rows) * blocks, rows, vectors)

    sizes = itertools.product(range(least_rows, min(row_count, most_rows) + 1), vectors)
    tiles = (tile(*size) for size in sizes if ukernel.fits(*size, isa.registers))
    return min(tiles, default=TileShape(math.inf, 0, 0))


class ChannelBlock(NamedTuple):
    """`size` output channels, from the `first` of a group."""

    group: Index
    first: Index
    size: int


class Run(NamedTuple):
    """`depth` lanes under a `tap`, from the `first` on, for some `rows` of a tile."""

    tap: Position
    depth: int
    first: int = 0
    rows: slice = slice(None)


class DenseKernel(TiledKernel):
    """What the dense schedules share: packing the weights, and computing one tile.

    Where a vector spans groups, they count as one, whose lanes each read their own input.
    """

    def __init__(
        self, group: Group, isa: Isa, filter: Filter, ukernel: Microkernel, b: Builder | None = None
    ):
        super().__init__(group, isa, filter, ukernel, b)
        self.channels = self.x.shape[-1]
        self.groups = 1 if spans_groups(filter, isa, ukernel) else filter.groups
        self.outputs = self.output.shape[-1] * filter.fold // self.groups
        joined = filter.groups == 1 and filter.window.dilation[-1] == 1
        self.runs = (*filter.size[:-1], 1) if joined else filter.size
        self.run_length = self.channels // filter.groups * (filter.size[-1] if joined else 1)
        self.depth = ceil_div(self.run_length, ukernel.group)
        self.total_depth = math.prod(self.runs) * self.depth
        self.tap_pitches = [0] * len(self.runs)  # packed pixels between taps, along each axis

        self.stored_depth = ceil_div(self.total_depth, 2 if filter.stored is DType.INT4 else 1)
        self.widens_ahead = bool(filter.stored) and filter.is_reused

        weight_count = math.inf if filter.weights is None else filter.weights.size
        self.streams = weight_count * ukernel.weight_type.size > CACHED_WEIGHTS
        self.budget = self.pixels_in(2 if self.streams else 1)

    def pixels_in(self, cache_level: int) -> int:
        """How many packed pixels stay in that cache. Processors with AVX-512 have a larger L2."""
        large = _LARGE_ROW_BLOCK_BYTES * ceil_div(self.isa.lanes, 8)
        room = _ROW_BLOCK_BYTES if cache_level == 1 else large
        return room // self.ukernel.input_type.size // self.channels

    def best_tile(self, row_count: int, **limits: Any) -> TileShape:
        """`choose_tile` for this filter, within what its layout of the weights allows."""
        sizes = typical(self.outputs), typical(self.total_depth)
        widens = bool(self.filter.stored) and not self.widens_ahead
        spare = PAIR_REGISTERS if self.filter.apart else 0
        isa = replace(self.isa, registers=self.isa.registers - spare)
        best = partial(choose_tile, isa, self._for_tiles(row_count), widens=widens)
        if varies(self.outputs):  # the last block is computed whole, so keep it narrow
            limits = {"vectors": [2]} | limits
        elif self.filter.is_shared:
            widest = best(_MANY_ROWS, *sizes, self.tile_widths, MOST_ROWS)
            limits = {"vectors": [widest.vectors]} | limits
        if varies(row_count):
            row_count, limits = _MANY_ROWS, {"most_rows": MOST_ROWS} | limits
        limits.setdefault("vectors", self.tile_widths)
        return best(int(row_count), *sizes, **limits)

    @property
    def tile_widths(self) -> Iterable[int]:
        """The counts of vectors that the layout of the weights allows."""
        if self.groups < self.filter.groups:  # these share a load of bytes, and narrow to a store
            return [min(self.outputs // self.isa.lanes, self.isa.registers // 8)]
        if self.filter.apart:
            return [ceil_div(self.outputs, self.isa.lanes)]
        return range(1, _MOST_VECTORS + 1)

    def _for_tiles(self, row_count: int) -> Microkernel:
        may_be_one = self.filter.is_shared or varies(row_count, self.depth)
        return self.ukernel.for_tiles(self.isa, self.depth, 1 if may_be_one else row_count)

    def row_tiles(
        self, start: Index | int, stop: Index | int
    ) -> Iterator[tuple[Index, Index, int]]:
        """For a count of rows that varies: each tile's number, its first row, and its height."""
        for first, rows in cover(self.builder, start, stop, self.heights):
            yield (first - start).at_least(0) // self.tile_rows, first, rows

    def line_tiles(self, length: int) -> Iterator[tuple[Index, Index, int]]:
        """Like `row_tiles`, for `length` rows. If that is fixed, all tiles have the full height."""
        if varies(length):
            yield from self.row_tiles(0, length)
            return
        with self.builder.loop(ceil_div(length, self.tile_rows), unroll=False) as number:
            yield number, (number * self.tile_rows).at_most(length - self.tile_rows), self.tile_rows

    def use(self, tile: TileShape, row_count: int) -> None:
        """Settle on this tile, and pack the weights for it."""
        self.ukernel = self._for_tiles(row_count)
        self.tile_rows, self.block_size = tile.rows, tile.vectors * self.isa.lanes
        # A tile of one row waits for its own sums, so where rows are few, one tile takes them all.
        few = range(1, min(tile.rows, _FEW_ROWS) + 1) if typical(row_count) <= _FEW_ROWS else ()
        self.heights = sorted({*halvings(tile.rows), *few}, reverse=True)
        self.packed = self.pack_weights()
        if self.widens_ahead:
            size = self.total_depth * self.block_size
            self.widened = self.builder.scratch(self.ukernel.packed_type, size)
        cycles_each = typical(self.total_depth) / 2 + 4
        self.builder.kernel.cost += typical(self.output.type.size) * cycles_each / self.isa.lanes

    def pack_weights(self) -> Buffer:
        lane = None if self.ukernel.input_type.is_float else self.ukernel.packed_type
        return self.builder.constant(self._packing(self.filter), lane)

    def _packing(self, filter: Filter) -> Packing:
        assert filter.packing
        dtype = self.filter.stored or self.ukernel.weight_type
        return filter.packing.stored_as(dtype).then(self.in_reading_order)

    def refills(self) -> dict[Buffer, Callable[[Node], Constant]]:
        """For `Kernel.refills`.

        Whatever a float schedule asks about the values of its weights is in the key of `identify`.
        """

        def filter_of(node: Node) -> Filter:
            filter = cast(Filter, Filter.of(node))
            if self.filter.fold == 1:
                return filter
            return filter.paired() if self.filter.apart else filter.folded(self.filter.fold)

        def weights(node: Node) -> Constant:
            return self._packing(filter_of(node))

        def bias(node: Node) -> Constant:
            return np.asarray(filter_of(node).bias)

        if self.filter.weights is None or not self.ukernel.input_type.is_float:
            return {}
        constants = (x for x in self.builder.kernel.buffers if x.data is not None)
        return {self.packed: weights} | {x: bias for x in constants if x.data is self.late_bias}

    def in_reading_order(self, weights: Array) -> Array:
        """Group, channel block, run, depth, channel, and the terms of a lane.

        A byte of int4 has the same term of two depths.
        """
        runs, group = math.prod(self.runs), self.ukernel.group
        groups = weights.reshape(self.groups, self.outputs, runs, self.run_length)

        def packed(block: Array) -> Array:
            block = padded(block, -len(block) % self.isa.lanes, 0, -self.run_length % group)
            lanes = transposed(self.ukernel.arranged(block.reshape(len(block), -1, group)), 1, 0)
            if self.filter.stored is DType.INT4:
                pairs = padded(lanes, len(lanes) % 2).reshape(self.stored_depth, 2, -1)
                lanes = pairs.swapaxes(1, 2)
            return lanes

        starts = itertools.product(groups, range(0, self.outputs, self.block_size))
        return gathered((packed(x[at : at + self.block_size]) for x, at in starts), weights)

    def index_of(self, block: ChannelBlock, k: Index, lane: Index) -> Index:
        """Where a stored weight lies."""
        channels_before = block.group * aligned(self.outputs, self.isa.lanes) + block.first
        return channels_before * self.stored_depth + k * aligned(block.size, self.isa.lanes) + lane

    def _unpacked(self, block: ChannelBlock, k: Index, lane: Index) -> Expr:
        """One lane of weights, as the microkernel packs it."""
        dtype = self.ukernel.packed_type
        if self.filter.stored is not DType.INT4:
            return self.packed.load(self.index_of(block, k, lane)).cast(dtype)
        pairs = self.packed.load(self.index_of(block, k // 2, lane), dtype=unsigned(dtype))
        ones = pairs.dtype.max // 0xFF  # in each byte
        nibbles = pairs >> (k % 2 * 4).expr.cast(pairs.dtype) & 0x0F * ones
        return (nibbles + 0x78 * ones ^ 0x80 * ones).bitcast(dtype)  # less 8, without a borrow

    def _widen(self, block: ChannelBlock) -> None:
        b, width = self.builder, aligned(block.size, self.isa.lanes)
        with b.loop(self.total_depth, unroll=False) as k, self.vectors.over(width) as lane:
            b.store(self.widened, k * width + lane, self._unpacked(block, k, lane))

    def row_and_channel_blocks(
        self, images: int, rows: int, most: int, pack_input: PackInput | None
    ) -> Iterator[tuple[RowBlock, ChannelBlock]]:
        shape = self.groups, ceil_div(self.outputs, self.block_size)
        for row_block, item in self.items(images, rows, most, math.prod(shape), pack_input):
            group, block = unflatten(item, shape)
            for number, size in self.blocks(block, self.outputs, self.block_size):
                channels = ChannelBlock(group, number * self.block_size, size)
                if self.widens_ahead:
                    self._widen(channels)
                yield row_block, channels

    def packed_input(self, at: Position) -> Expr:
        return self.tensors.ranges.simplify(self.ukernel.pack_input(self.tensors.read(self.x, at)))

    def weight(
        self, block: ChannelBlock, k: Index, lane: Index, iteration: Index, iterations: int
    ) -> Expr:
        width = aligned(block.size, self.isa.lanes)
        if self.streams and not surely_le(iterations, 1):  # fetch a share of the next block
            size = self.stored_depth * width
            following = self.index_of(block, Index(), Index()) + size
            step, steps = iteration * self.total_depth + k, iterations * self.total_depth
            # Only near fetches make Zen's own prefetcher run ahead, which a quick stream needs.
            is_near = typical(iterations) <= _FEW_TILES
            self.fetch_share(self.packed, following, size, step, steps, is_near)
        if self.widens_ahead:
            return self.ukernel.weight(self.widened.load(k * width + lane))
        return self.ukernel.weight(self._unpacked(block, k, lane))

    def _first_input(self, block: ChannelBlock, lane: Index) -> Index:
        """Where a lane's input begins, from the start of its tile row's."""
        filter, group = self.filter, block.group
        if filter.apart:
            return (lane // (self.outputs // 2)).at_most(1) * filter.apart * self.channels
        if self.groups < filter.groups:
            group = (block.first + lane) // (self.outputs // filter.groups)
        return group * (self.channels // filter.groups)

    def _all_runs(self) -> Iterator[Run]:
        with self.tensors.loops(self.runs, unroll=False) as tap:
            yield Run(tap, self.depth)

    def tile(
        self,
        source: Buffer,
        starts: list[Index],
        first_row: Index,
        block: ChannelBlock,
        iteration: Index,
        iterations: int,
        runs: Iterable[Run] | None = None,
    ) -> None:
        """Compute the tile at `first_row`, whose windows begin at the pixels `starts` of `source`.

        This block of weights serves `iterations` consecutive tiles, and this is number `iteration`.
        The sums go over the whole filter, unless `runs` are given.
        """
        b, ukernel, first = self.builder, self.ukernel, block.group * self.outputs + block.first
        iterations = iterations if len(starts) == self.tile_rows else 1  # the others fetch ahead

        def weight(lane: Index, run: Run, k: Index) -> Expr:
            k += flatten(run.tap, self.runs) * self.depth + run.first
            return self.weight(block, k, lane, iteration, iterations)

        def totals(lane: Index) -> list[Expr]:
            initial = ukernel.rearranged([b.let(self.initial(first + lane))] * len(starts))
            sums, channel = [b.let(x) for x in initial], self._first_input(block, lane)
            for run in runs or self._all_runs():
                reach = sum(map(operator.mul, run.tap, self.tap_pitches))
                offset = channel + run.first * ukernel.group
                under = [(start + reach) * self.channels + offset for start in starts[run.rows]]
                weights = partial(weight, lane, run)
                ukernel.add_run(b, sums[run.rows], source, under, run.depth, weights)
            return ukernel.rearranged(sums)

        def position(row: Index, lane: Index) -> Position:
            (*outer, channels), fold = self.output.shape, self.filter.fold
            within, channel = divmod(lane, channels) if fold > 1 else (Index(), first + lane)
            return (*unflatten(first_row + row * fold + within, outer), channel)

        self.finish(block.size, totals, position, is_brief=typical(self.total_depth) >= _DEEP)
