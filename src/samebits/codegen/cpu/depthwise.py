"""Depthwise convolutions.

Input rows are packed into a ring buffer in scratch memory, a block of channels at a time. One lane
holds a channel's values at neighbouring taps, so that one dot-product instruction covers several
taps. With few channels, several pixels share a vector.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from samebits.codegen.constants.packing import padded, transposed
from samebits.codegen.cpu.dense import ChannelBlock
from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.microkernels import Microkernel
from samebits.codegen.cpu.pointwise import FusedProducerKernel
from samebits.codegen.cpu.sweep import sweep
from samebits.codegen.cpu.tiling import TiledKernel
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.cover import cover
from samebits.codegen.loop_ir.index import Index, Position, flatten
from samebits.codegen.loop_ir.loops import ALIGNMENT, Buffer, Kernel, RowBlock, aligned
from samebits.codegen.loop_ir.vector_ops import call
from samebits.codegen.loop_ir.vectorize import Vectors
from samebits.codegen.operators.elements import ignores_zeros, read_padded
from samebits.ir import Array, DType
from samebits.ir.sizes import ceil_div, maximum, typical, varies
from samebits.numerics.scalar import Expr, const

_ROW_BLOCK_BYTES = 96 << 10  # of input, which every block of channels reads again
_MIN_BLOCK_ROWS = 14  # since the rows at the edge of a row block are packed twice
_RING_BYTES = 24 << 10  # so that the ring stays in the first-level cache
_UNROLLED_TAPS = 10  # lanes in a sum; a longer one loops down the filter
_MOST_RECOMPUTED = 16  # one channel in so many, to save the code for a shorter block
_PACKING_COST = 4  # of a vector of lanes, in dot products
_MOST_PADDING = 3  # columns; more would reach beyond the tile at the end of a row
_COLLIDING = 256  # channels; a narrow block of such pixels lies in a few sets of the cache
_FETCHED_BYTES = 512 << 10  # an input this large is no longer in the second-level cache

_Read = Callable[[Index], Expr | None]
"""The lanes at a packed column, or None for padding that changes no sum."""


@dataclass(frozen=True)
class _FilterAxis:
    """One axis of the filter, along which a lane holds `group` neighbouring taps.

    Only the positions at which some group of taps starts are packed. If the groups have room to
    spare, two neighbouring outputs read the same lanes, each with its own shifted copy of the
    weights. These are the two `phases`.
    """

    size: int
    stride: int
    dilation: int
    padding: int  # before the first position
    group: int = 1
    phases: int = 1

    def with_phases(self) -> _FilterAxis:
        has_room = self.dilation == 1 and -self.size % self.group >= self.stride
        return replace(self, phases=2) if has_room else self

    @property
    def groups(self) -> int:
        return ceil_div(self.size, self.group)

    @property
    def step(self) -> int:
        """Input positions from one packed position to the next."""
        return math.gcd(self.stride * self.phases, self.group * self.dilation * (self.groups > 1))

    @property
    def per_output(self) -> int:
        return self.stride * self.phases // self.step

    @property
    def span(self) -> int:
        """The packed positions from the first that an output reads to its last."""
        return (self.groups - 1) * self.group * self.dilation // self.step + 1

    @property
    def taps(self) -> list[int]:
        """The input positions that a lane at packed position 0 holds."""
        last = self.size - 1 + (self.phases - 1) * self.stride
        return [min(tap, last) * self.dilation - self.padding for tap in range(self.group)]

    def packed(self, output: Index, group: Index | int) -> Index:
        """The packed position of one of an output's groups of taps."""
        per_group = self.group * self.dilation // self.step
        return output // self.phases * self.per_output + group * per_group


def _axes(filter: Filter, group: int) -> tuple[_FilterAxis, _FilterAxis]:
    """Lanes run down the filter, so that packing only interleaves whole rows, or else across it."""
    window = filter.window
    paddings = (before for before, _ in window.padding)
    down, across = map(_FilterAxis, filter.size, window.stride, window.dilation, paddings)

    def cost(axes: tuple[_FilterAxis, _FilterAxis]) -> float:
        packed = math.prod(axis.per_output / axis.phases for axis in axes)
        return math.prod(axis.groups for axis in axes) + _PACKING_COST * packed

    by_rows = replace(down, group=group).with_phases(), across
    return min(by_rows, (down, replace(across, group=group)), key=cost)


class DepthwiseKernel(TiledKernel):
    def __init__(self, group: Group, isa: Isa, filter: Filter, ukernel: Microkernel):
        super().__init__(group, isa, filter, ukernel)
        assert filter.packing
        lanes = isa.lanes
        _, self.height, self.width, self.channels = self.output.shape
        self.down, self.across = _axes(filter, ukernel.group)
        self._choose_block()
        self.rest = self._last_block_size(may_overlap=not group.fused_producer)
        # Summing a tile's vectors in turn spills nothing, but a long sum would wait for itself.
        self.depth = self.down.groups * self.across.groups
        is_short = ukernel.group > 1 and self.depth <= _UNROLLED_TAPS
        self.by_vector = is_short and (self.fold == 1 or self.block_size.bit_count() == 1)

        # `interleave4` takes whole registers of bytes, and so gives four times as many lanes.
        self.packing_vectors = (
            Vectors(self.builder, 16 * lanes) if ukernel.group == 4 else self.vectors
        )
        self.columns = (self.width - 1) * self.across.per_output + self.across.span
        self.stretches = self._stretches()
        room = maximum(self.columns, *(stop for _, stop, _ in self.stretches))
        self.row_size = aligned(room * self.block_size, lanes)
        spare = lanes * (self.across.per_output * self.fold if varies(self.width) else 1)
        self.ring_size = self.down.span * self.row_size + spare

        self.packed = self.builder.constant(
            filter.packing.stored_as(ukernel.weight_type).then(self._in_reading_order),
            ukernel.packed_type,
        )
        if self.start is not None:
            self.start = np.tile(self.start, self.fold)
        vectors = ceil_div(self.block_size, lanes)
        producer = group.fused_producer
        self.producer = producer and FusedProducerKernel(
            producer, isa, ukernel, self.builder, vectors, filter.is_shared
        )
        if producer and ukernel.group > 1:  # its rows wait in a ring of their own, as bytes
            self.plain_rows = self.down.taps[-1] - self.down.taps[0] + 1
            self.plain_size = aligned(self.x.shape[2] * self.block_size)
            self.plain = self.builder.scratch(self.x.dtype, self.plain_rows * self.plain_size)

    @functools.cached_property
    def ring(self) -> Buffer:
        return self.builder.scratch(self.ukernel.lane, self.ring_size)

    def _choose_block(self) -> None:
        """Set `fold` and `block_size`, the pixels and the channels in a row of a tile."""
        isa, ukernel, width = self.isa, self.ukernel, typical(self.width)
        ring = width * self.across.per_output * self.down.span
        crowded = ring * 4 * isa.lanes * ukernel.lane.size > _RING_BYTES
        few_registers = ukernel.input_type.is_float and isa.registers < 32
        row = isa.lanes * (2 if crowded or few_registers else 4)
        self.block_size = min(row, self.channels)
        fitting = range(1, min(row // self.block_size, width) + 1)
        self.fold = max((n for n in fitting if n * self.block_size % isa.lanes == 0), default=1)

    def _last_block_size(self, may_overlap: bool) -> int:
        """The channels of the short last block, or 0 if there is none.

        Bytes fill registers best in powers of two, so it may overlap the block before.
        """
        size, rest = self.block_size, self.channels % self.block_size
        if not (rest and may_overlap and self.ukernel.group == 4):
            return rest
        is_negligible = (size - rest) * _MOST_RECOMPUTED <= self.channels
        return size if is_negligible else max(1 << (rest - 1).bit_length(), self.isa.lanes)

    def _tile_rows(self, channels: int) -> int:
        """The rows of a tile for a block of so many channels.

        Bytes need few products, so they gain from sharing the weights among more sums.
        """
        isa, of_bytes = self.isa, self.ukernel.group == 4
        vectors = ceil_div(self.fold * (channels if of_bytes else self.block_size), isa.lanes)
        sums = isa.registers // 2 + (isa.registers // 8 if of_bytes else 0)
        fitting = min(sums // vectors, typical(self.width) // self.fold)
        if varies(self.width):
            return min(fitting, 4)  # a row may be narrow, and a tile must fit inside it
        choices = range(1, min(fitting, 8) + 1)
        # A tile costs its rows, and about half a row more for loading the weights.
        return min(choices, key=lambda n: ceil_div(self.width, n * self.fold) * (n + 0.5))

    def _in_reading_order(self, weights: Array) -> Array:
        """The weights, ordered by block, phase, group of taps, and lane of a tile row."""
        down, across = self.down, self.across
        below, after = (-axis.size % axis.group for axis in (down, across))
        shifts = (phase * down.stride for phase in range(down.phases))
        shifted = [np.pad(weights[..., 0], ((0, 0), (n, below - n), (0, after))) for n in shifts]
        shape = self.channels, -1, down.group, across.groups, across.group
        groups = np.stack(shifted, 1).reshape(shape).swapaxes(2, 3)
        taps = groups.reshape(self.channels, -1, self.ukernel.group)
        size, lanes = self.block_size, self.isa.lanes
        blocks = [taps[at : at + size] for at in range(0, self.channels - size + 1, size)]
        blocks += [taps[-self.rest :]] if self.rest else []
        folded = (np.tile(block, (self.fold, 1, 1)) for block in blocks)
        return np.concatenate([transposed(padded(x, -len(x) % lanes), 1, 0) for x in folded], None)

    def build(self) -> Kernel:
        b, down = self.builder, self.down
        row_bytes = math.prod(self.x.shape[2:]) * self.x.dtype.size * down.stride
        fewest = _MIN_BLOCK_ROWS * (3 if self.producer else 1)
        most = maximum(_ROW_BLOCK_BYTES // row_bytes, fewest)
        images, blocks = self.x.shape[0], self.channels // self.block_size
        for row_block, item in self.items(images, self.height, most, blocks, self._fetch_edges):
            for number, block in self._channel_blocks(item):
                with b.loop(row_block.size, unroll=False) as row:
                    y = (row_block.first + row).at_most(self.height - 1)
                    self._pack_rows(row_block.image, row, y, block)
                    self._row(row_block.image, y, number, block)
        b.kernel.cost += typical(self.output.type.size) * (self.depth + 4) / self.isa.lanes
        return b.kernel

    def _channel_blocks(self, item: Index) -> Iterator[tuple[Index, ChannelBlock]]:
        """Each block's number, and its channels. The last item also takes what is left over."""
        channels, size, rest = self.channels, self.block_size, self.rest
        whole = channels // size
        extra = (item + 2 - whole).clamped(2) if rest else Index()
        with self.builder.loop(extra + 1, unroll=False) as number:
            for here, count in self.blocks(item + number, whole * size + rest, size):
                yield here, ChannelBlock(Index(), (here * size).at_most(channels - count), count)

    def _pack_rows(self, image: Index, row: Index, y: Index, block: ChannelBlock) -> None:
        """Pack the input rows that output row `y`, number `row` of its block, first needs."""
        down = self.down
        with self.builder.loop(down.span, self._kept(row, y), unroll=False) as new:
            packed_row = down.packed(y, 0) + new
            if self.producer and self.ukernel.group > 1:
                before = new + row if down.per_output <= down.span else new
                self._produce(image, packed_row, before, block)
            self._pack_row(image, packed_row, block)

    def _kept(self, row: Index, y: Index) -> Index:
        """How many of the packed rows under output row `y` are in the ring already."""
        down, is_later = self.down, row.at_most(1)
        kept = max(down.span - down.per_output, 0)
        return is_later * kept + (is_later + y % down.phases - 1).at_least(0) * (down.span - kept)

    def _fetch_edges(self, row_block: RowBlock) -> None:
        """Prefetch the rows around a row block, which may be in another core's cache."""
        b, window = self.builder, self.filter.window
        x = self.producer.x if self.producer else self.x
        (down, _), top, row = window.stride, window.padding[0][0], math.prod(x.shape[2:])
        if x.node in self.tensors.group.nodes:
            return
        after = window.spans(self.filter.size)[0] - down - top
        _, first, size = row_block
        for y, rows in ((first * down - top, top), ((first + size) * down, after)):
            line = ALIGNMENT // x.dtype.size
            with b.when(y.inside(x.shape[1])), b.loop(maximum(rows, 0) * row // line) as at:
                b.prefetch(b.tensor(x), (row_block.image * x.shape[1] + y) * row + at * line)

    def _stretches(self) -> list[tuple[int, int, bool]]:
        """Where runs of packed columns start and stop, and whether they are free of padding."""
        taps, step = self.across.taps, self.across.step
        first, stop = ceil_div(-taps[0], step), (self.x.shape[2] - 1 - taps[-1]) // step + 1
        if varies(first, stop, self.columns):  # some of these may be empty, or never read
            return [
                (0, first, False),
                (first, stop, True),
                (maximum(first, stop), self.columns, False),
            ]
        edges = sorted({0, self.columns, *(min(max(x, 0), self.columns) for x in (first, stop))})
        return [(low, high, low == first) for low, high in itertools.pairwise(edges)]

    def _produce(self, image: Index, packed_row: Index, before: Index, block: ChannelBlock) -> None:
        """Compute a packed row's input rows. It shares some with any that came just `before`."""
        assert self.producer
        b, down, height = self.builder, self.down, self.x.shape[1]

        def place(at: Position) -> Index:
            _, y, x, channel = at
            return y % self.plain_rows * self.plain_size + x * block.size + channel - block.first

        def receive(at: Position, value: Expr) -> None:
            b.store(self.plain, place(at), value)

        shared = before.at_most(1) * max(self.plain_rows - down.step, 0)
        with b.loop(self.plain_rows, shared, unroll=False) as tap:
            y = packed_row * down.step + down.taps[0] + tap
            with b.when(y.inside(height)):
                self.producer.row(image, y.clamped(height), block, receive)
        self.tensors.group.layouts[self.x] = lambda _, at: self.plain.load(place(at))

    def _pack_row(self, image: Index, packed_row: Index, block: ChannelBlock) -> None:
        b, down, across, zero_point = self.builder, self.down, self.across, self.filter.input_zp
        _, height, _, inputs = self.x.shape
        rows = [packed_row * down.step + tap for tap in down.taps]
        start, padding = packed_row % down.span * self.row_size, const(zero_point, self.x.dtype)

        def put(rows: list[Index], low: int, at: Position) -> None:
            column, channel = at[0] + low, (block.first + at[1]) // (self.channels // inputs)
            columns = [column * across.step + tap for tap in across.taps]
            read = functools.cache(self._input)  # spare taps repeat the last one
            values = [read((image, y, x, channel)) for y in rows for x in columns]
            b.store(self.ring, start + column * block.size + at[1], self._lane_of(values))

        def receive(at: Position, value: Expr) -> None:
            offset = start + (at[2] + across.padding) * block.size + at[3] - block.first
            b.store(self.ring, offset, value)

        def pack(rows: list[Index], unrolled: int) -> None:
            for low, high, is_inside in self.stretches:
                shape, visit = (high - low, block.size), functools.partial(put, rows, low)
                if self.producer and is_inside and self.ukernel.group == 1:
                    self.producer.row(image, rows[0], block, receive)
                else:
                    sweep(self.packing_vectors, shape, visit, unrolled=unrolled)

        if self.ukernel.group == 4:  # masking the rows that do not exist is then free
            pack(rows, unrolled=1)
            return
        with b.when(all_exist := rows[0].inside(height) & rows[-1].inside(height)):
            pack([y.clamped(height) for y in rows], unrolled=4)
        with b.when(~all_exist):
            if down.group > 1:
                pack(rows, unrolled=1)
            else:
                lane = self._lane_of([padding] * self.ukernel.group)
                self.fill(self.ring, start, self.row_size, lane)

    def _input(self, at: Position) -> Expr:
        """An element of the padded input. A test of the row would be a branch, so it is a mask."""
        (image, y, *rest), height, zero_point = at, self.x.shape[1], self.filter.input_zp
        x = read_padded(self.tensors, self.x, (image, y.clamped(height), *rest), zero_point)
        x, exists = map(self.tensors.ranges.simplify, (x, y.inside(height)))
        is_padding = x.op == "constant" and x.value == zero_point
        if is_padding or x.dtype.is_float or (exists.op == "constant" and exists.value):
            return x
        mask = -exists.cast(x.dtype)
        return x & mask ^ (~mask & zero_point)

    def _lane_of(self, values: list[Expr]) -> Expr:
        ukernel, simplify = self.ukernel, self.tensors.ranges.simplify
        loaded = any(x.op != "constant" for x in values)
        if ukernel.group > 1 and values[0].dtype is DType.INT8 and loaded:
            flipped = (x ^ -128 if ukernel.input_offset else x for x in values)
            return call(f"interleave{ukernel.group}", ukernel.lane, *flipped)
        return simplify(ukernel.lane_of([ukernel.pack_input(x) for x in values]))

    def _row(self, image: Index, y: Index, number: Index, block: ChannelBlock) -> None:
        def position(x: Index, first: Index, tile_row: Index, lane: Index) -> Position:
            pixel, channel = self._in_fold(lane)
            return image, y, x + tile_row * self.fold + pixel, first + channel

        pitch = aligned(self.fold * block.size, self.isa.lanes)
        start = number * (self.down.phases * self.depth * self.block_size)
        start += y % self.down.phases * (self.depth * pitch)
        for x, pixels in self._tiles(self._tile_rows(block.size) * self.fold):
            here, weights = block._replace(first=self._hidden(block.first)), self._hidden(start)
            rows, lanes = ceil_div(pixels, self.fold), block.size * min(self.fold, pixels)
            totals = functools.partial(self._totals, (image, y, x), rows, here, weights)
            self.finish(
                lanes, totals, functools.partial(position, x, here.first), by_vector=self.by_vector
            )

    def _hidden(self, index: Index) -> Index:
        """The same index, which the compiler cannot see through.

        It would otherwise load every constant ahead of the tiles, and spill them.
        """
        if not index.terms or self.ukernel.input_type.is_float:
            return index
        return self.builder.named(call("opaque", DType.INT32, index.expr), index.low, index.high)

    def _tiles(self, pixels: int) -> Iterator[tuple[Index, int]]:
        """The pixel at which each tile of a row starts, and its count of pixels."""
        if varies(self.width):
            yield from cover(self.builder, 0, self.width, [pixels, self.fold, 1])
            return
        with self.builder.loop(ceil_div(self.width, pixels), unroll=False) as tile:
            yield (tile * pixels).at_most(self.width - pixels), pixels

    def _in_fold(self, lane: Index) -> tuple[Index, Index]:
        return divmod(lane, self.block_size) if self.fold > 1 else (Index(), lane)

    def _totals(
        self, at: Position, rows: int, block: ChannelBlock, weights: Index, lane: Index
    ) -> list[Expr]:
        b, ukernel, across, x = self.builder, self.ukernel, self.across, at[2]
        (pixel, channel), first = self._in_fold(lane), block.first
        pitch = aligned(self.fold * block.size, self.isa.lanes)
        initial = b.let(self.initial(first + lane))
        sums = [b.let(initial) for _ in range(rows)]
        for ky, read in self._input_rows(at, rows * self.fold, block, channel):
            kept: dict[Index, Expr] = {}  # outputs share columns
            for kx in range(across.groups):
                place = weights + (ky * across.groups + kx) * pitch + lane
                weight = b.let(ukernel.weight(self.packed.load(place)))
                for tile_row, total in enumerate(sums):
                    column = across.packed(x + tile_row * self.fold + pixel, kx)
                    if (lanes := read(column)) is None:
                        continue
                    if column not in kept and (self.by_vector or self.isa.registers >= 32):
                        kept[column] = b.let(lanes)
                    b.assign(total, ukernel.add(total, kept.get(column, lanes), weight))
        return sums

    def _input_rows(
        self, at: Position, pixels: int, block: ChannelBlock, channel: Index
    ) -> Iterator[tuple[Index, _Read]]:
        """A loop down the filter, for the tile `at` an image, a row and a column."""
        with self.builder.loop(self.down.groups, unroll=self.depth <= _UNROLLED_TAPS) as ky:
            row = self.down.packed(at[1], ky) % self.down.span * self.row_size
            yield ky, lambda column: self.ring.load(row + column * block.size + channel)


class DirectKernel(DepthwiseKernel):
    """Floats need no packing, so tiles read the input where it is, and leave out the padding.

    The tile at each padded end of a row has its own code.
    """

    @staticmethod
    def suits(group: Group, isa: Isa, filter: Filter) -> bool:
        assert group.anchor
        x, (down, across) = group.anchor.inputs[0], filter.window.padding
        if x.dtype is not DType.FLOAT32 or x.node in group.all_nodes:
            return False
        if varies(*x.shape[1:], *down, *across) or x.shape[3] != group.anchor.output.shape[3]:
            return False
        if isa.lanes * 4 < ALIGNMENT and x.shape[3] % _COLLIDING == 0:
            return False
        is_padded = any((*down, *across))
        return max(across) <= _MOST_PADDING and (not is_padded or ignores_zeros(group.anchor))

    def _pack_rows(self, image: Index, row: Index, y: Index, block: ChannelBlock) -> None:
        pass

    def _tiles(self, pixels: int) -> Iterator[tuple[Index, int]]:
        across, count = self.across, ceil_div(self.width, pixels)
        span = self.filter.window.spans(self.filter.size)[1]
        unpadded = (self.x.shape[2] + across.padding - span) // across.stride + 1
        left, right = int(across.padding > 0), int(unpadded < self.width)
        if left:
            yield Index(), pixels
        if count > left + right:
            last = max(unpadded, self.width - pixels, pixels) - pixels
            with self.builder.loop(count - right, left, unroll=False) as tile:
                yield (tile * pixels).at_most(last), pixels
        if right and count > left:
            yield Index.of(self.width - pixels), pixels

    def _input_rows(
        self, at: Position, pixels: int, block: ChannelBlock, channel: Index
    ) -> Iterator[tuple[Index, _Read]]:
        b, down, (image, y, _), height = self.builder, self.down, at, self.x.shape[1]

        @functools.cache  # outputs share columns
        def read(row: Index, column: Index) -> Expr | None:
            x = column * self.across.step - self.across.padding
            if x.high < 0 or x.low >= self.x.shape[2]:
                return None
            value = read_padded(self.tensors, self.x, (image, row, x, block.first + channel), 0)
            return self.tensors.ranges.simplify(value)

        if typical(self.x.type.nbytes) >= _FETCHED_BYTES:
            self._fetch_below(at, pixels, block)
        with b.loop(down.size, unroll=False) as ky:
            row = y * down.stride + ky * down.dilation - down.padding
            with b.when(row.inside(height)):
                yield ky, functools.partial(read, b.named(row.expr, 0, height - 1))

    def _fetch_below(self, at: Position, pixels: int, block: ChannelBlock) -> None:
        """Prefetch what the tile below this one is the first to read."""
        b, (image, y, x), (down, across) = self.builder, at, self.filter.window.stride
        below = y * down - self.down.padding + self.filter.window.spans(self.filter.size)[0]
        runs = 1 if block.size == self.channels else pixels * across
        with self.tensors.loops((down, runs)) as (row, pixel):
            start = flatten((image, below + row, x * across + pixel, block.first), self.x.shape)
            size = pixels * across * block.size // runs
            self.fetch_share(b.tensor(self.x), start, size, Index(), 1)
