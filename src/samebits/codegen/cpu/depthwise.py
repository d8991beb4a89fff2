"""Depthwise convolutions.

A work item is a band of rows and a block of channels. Input rows pass through a ring in scratch
memory, in which one lane holds a channel's values at neighbouring taps, so that one dot instruction
covers several taps of a kernel row. With few channels, several pixels share a vector.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator

import numpy as np

from samebits.codegen.cpu.dense import Block, RowFeeder
from samebits.codegen.cpu.dots import Dot
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.sweep import sweep
from samebits.codegen.cpu.tiling import Filter, TiledKernel, ceil_div
from samebits.codegen.elements import read_padded
from samebits.codegen.fusion import Group
from samebits.codegen.index import Index, Position, unflatten
from samebits.codegen.loops import Kernel, aligned
from samebits.codegen.vectorize import call
from samebits.ir import DType
from samebits.numerics.scalar import Expr, const

_BAND_BYTES = 96 << 10  # of input, which every block of channels passes over in turn
_MIN_BAND_ROWS = 14  # rows at the edge of a band are staged twice
_RING_BYTES = 24 << 10  # so that the ring stays in the first-level cache
_UNROLLED_TAPS = 9


class DepthwiseKernel(TiledKernel):
    def __init__(self, group: Group, isa: Isa, filter: Filter, dot: Dot):
        super().__init__(group, isa, filter, dot)
        assert filter.weights is not None
        window, lanes = filter.window, isa.lanes
        self.channels, self.kernel_height, self.kernel_width, _ = filter.weights.shape
        _, self.height, self.width, _ = self.output.shape
        self.span = window.spans(filter.weights.shape[1:3])[0]

        # Only the columns at which some group of taps starts are staged.
        self.tap_groups = ceil_div(self.kernel_width, dot.group)
        reach = dot.group * window.dilation[1] if self.tap_groups > 1 else 0
        self.column_step = math.gcd(window.stride[1], reach)
        self.per_pixel, self.per_group = (
            window.stride[1] // self.column_step,
            reach // self.column_step,
        )
        self.columns = (
            (self.width - 1) * self.per_pixel + (self.tap_groups - 1) * self.per_group + 1
        )

        crowded = 4 * lanes * self.columns * self.span * dot.lane.size > _RING_BYTES
        vectors = 2 if crowded or (dot.staged.is_float and isa.registers < 32) else 4
        self.block_size = min(vectors * lanes, self.channels)
        fitting = range(1, min(vectors * lanes // self.block_size, self.width) + 1)
        self.fold = max((n for n in fitting if n * self.block_size % lanes == 0), default=1)
        most = max((isa.registers - 4) * lanes // aligned(self.fold * self.block_size, lanes), 1)
        folds = self.width // self.fold
        sizes = range(1, min(most, folds, 7) + 1)
        self.tile = min(sizes, key=lambda n: ceil_div(self.width, n * self.fold) * (n + 0.5))

        room = ((0, 0), (0, 0), (0, -self.kernel_width % dot.group))
        taps = np.pad(filter.weights[..., 0], room).reshape(self.channels, -1, dot.group)
        self.packed = self.builder.constant(np.tile(dot.pack(taps)[..., 0].T, self.fold).ravel())
        if self.start is not None:
            self.start = np.tile(self.start, self.fold)
        self.row_size = aligned(self.columns * self.block_size, lanes)
        self.ring = self.builder.scratch(dot.lane, self.span * self.row_size + lanes)
        self.feeder = group.feeder and RowFeeder(
            group.feeder, isa, self.builder, ceil_div(self.block_size, lanes)
        )

    def build(self) -> Kernel:
        b, down = self.builder, self.filter.window.stride[0]
        row_bytes = math.prod(self.x.shape[2:]) * self.x.dtype.size * down
        fewest = _MIN_BAND_ROWS * (3 if self.feeder else 1)
        bands = ceil_div(self.height, max(_BAND_BYTES // row_bytes, fewest))
        rows = ceil_div(self.height, bands)
        shape = self.x.shape[0], bands, ceil_div(self.channels, self.block_size)
        with b.work(math.prod(shape)) as item:
            image, band, block = unflatten(item, shape)
            for block_here, count in self.blocks(block, self.channels, self.block_size):
                first = block_here * self.block_size
                with b.loop((self.height - band * rows).at_most(rows), unroll=False) as row:
                    y = (band * rows + row).at_most(self.height - 1)
                    kept = row.at_most(1) * max(self.span - down, 0)  # rows already in the ring
                    with b.loop(self.span, kept, unroll=False) as new:
                        self._stage(image, y * down + new, block_here, count)
                    with b.loop(ceil_div(self.width, self.tile * self.fold), unroll=False) as tile:
                        x = (tile * self.tile * self.fold).at_most(
                            self.width - self.tile * self.fold
                        )
                        place = functools.partial(self._place, (image, y, x, first))
                        self.finish(
                            count * self.fold,
                            functools.partial(self._totals, y * down, x, first),
                            place,
                        )
        b.kernel.cost += (
            self.output.type.size * (self.kernel_height * self.tap_groups + 4) / self.isa.lanes
        )
        return b.kernel

    def _stage(self, image: Index, padded_row: Index, block: Index, count: int) -> None:
        b, dot, window = self.builder, self.dot, self.filter.window
        (top, _), (left, _) = window.padding
        _, height, width, inputs = self.x.shape
        y, start = padded_row - top, padded_row % self.span * self.row_size
        first = block * self.block_size
        taps = [
            min(tap, self.kernel_width - 1) * window.dilation[1] - left for tap in range(dot.group)
        ]

        def put(low: int, row: Index, at: Position) -> None:
            column, channel = at[0] + low, (first + at[1]) // (self.channels // inputs)
            positions = ((image, row, column * self.column_step + tap, channel) for tap in taps)
            values = [
                read_padded(self.tensors, self.x, at, self.filter.input_zp) for at in positions
            ]
            b.store(self.ring, start + column * self.block_size + at[1], self._lane_of(values))

        def receive(at: Position, value: Expr) -> None:
            b.store(self.ring, start + (at[2] + left) * self.block_size + at[3] - first, value)

        # The columns in the middle need no test for padding.
        inner = ceil_div(-taps[0], self.column_step), (width - 1 - taps[-1]) // self.column_step + 1
        edges = sorted({0, self.columns, *(min(max(edge, 0), self.columns) for edge in inner)})
        with b.when(y.inside(height)):
            for low, high in itertools.pairwise(edges):
                if self.feeder and low == left:
                    self.feeder.row(image, y.clamped(height), Block(Index(), first, count), receive)
                    continue
                sweep(
                    self.vectors,
                    (high - low, count),
                    functools.partial(put, low, y.clamped(height)),
                )
        with b.when(~y.inside(height)):
            padding = self._lane_of([const(self.filter.input_zp, self.x.dtype)] * dot.group)
            sweep(
                self.vectors, [self.row_size], lambda at: b.store(self.ring, start + at[0], padding)
            )

    def _lane_of(self, values: list[Expr]) -> Expr:
        dot, simplify = self.dot, self.tensors.ranges.simplify
        if dot.group == 1:
            return simplify(dot.stage(values[0]))
        if values[0].dtype is DType.INT8 and any(simplify(x).op != "constant" for x in values):
            lane = call(f"interleave{dot.group}", dot.lane, *map(simplify, values))
            return lane ^ -0x7F7F7F80 if dot.raised else lane
        bits = dot.staged.bits
        parts = (
            (dot.stage(x).cast(dot.lane) & (1 << bits) - 1) << bits * at
            for at, x in enumerate(values)
        )
        return simplify(functools.reduce(operator.or_, parts))

    def _totals(self, padded_row: Index, x: Index, first: Index, lane: Index) -> list[Expr]:
        b, dot, size = self.builder, self.dot, self.block_size
        pixel, channel = divmod(lane, size) if self.fold > 1 else (Index(), lane)
        sums = [b.let(self.initial(first + lane)) for _ in range(self.tile)]
        with b.loop(
            self.kernel_height, unroll=self.kernel_height * self.tap_groups <= _UNROLLED_TAPS
        ) as ky:
            row = (padded_row + ky * self.filter.window.dilation[0]) % self.span * self.row_size
            for group in range(self.tap_groups):
                at = (ky * self.tap_groups + group) * self.channels * self.fold + first + lane
                weight = b.let(dot.weight(self.packed, at))
                for step, total in enumerate(sums):
                    column = (
                        x + step * self.fold + pixel
                    ) * self.per_pixel + group * self.per_group
                    b.assign(
                        total, dot.add(total, self.ring.load(row + column * size + channel), weight)
                    )
        return sums

    def _place(self, corner: Position, step: Index, lane: Index) -> Position:
        image, y, x, first = corner
        pixel, channel = divmod(lane, self.block_size) if self.fold > 1 else (Index(), lane)
        return image, y, x + step * self.fold + pixel, first + channel
