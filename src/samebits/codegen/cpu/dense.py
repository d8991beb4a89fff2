"""Convolutions and matrix products, as tiles of pixels by output channels.

A work item is a band of pixels and a block of channels. The band's input is first staged in scratch
memory, with its border and in the form that the dot instruction takes. A kernel row is then one
contiguous run, so there is no im2col and no test for padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from samebits.codegen.cpu.dots import FLOATS, Dot
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.sweep import sweep
from samebits.codegen.cpu.tiling import Filter, TiledKernel, ceil_div
from samebits.codegen.fusion import Group
from samebits.codegen.index import Index, Position, flatten, unflatten
from samebits.codegen.loops import Buffer, Builder, Kernel, aligned
from samebits.ir import Array
from samebits.numerics.scalar import Expr

_BAND_BYTES = 16 << 10  # staged input that stays in the first-level cache
_LARGE_BAND_BYTES = 160 << 10  # and in the second, for when weights must come from further away
_CACHED_WEIGHTS = 128 << 10
_LATENCY = 4  # cycles from one dot instruction to the next on the same sum


def choose_tile(
    isa: Isa, dot: Dot, width: int, channels: int, steps: int, choices: Iterable[int] = ()
) -> tuple[int, int]:
    """The pixels and the vectors of channels in a tile, by an estimate of the cycles.

    `choices` limits the vectors.
    """
    needed = ceil_div(channels, isa.lanes)

    def cycles(pixels: int, vectors: int) -> float:
        def block(n: int) -> float:
            widening = n / 4 if dot.weights.size < dot.staged.size else 0
            step = max(pixels * n / 2 + widening, (pixels + n) / 2, _LATENCY) + (pixels + n) / 16
            return steps * step + pixels * (3 * n + 2 * ceil_div(n, 4)) + 10 if n else 0

        return ceil_div(width, pixels) * (
            needed // vectors * block(vectors) + block(needed % vectors)
        )

    tiles = itertools.product(range(1, min(width, 14) + 1), choices or range(1, min(needed, 8) + 1))
    fitting = [(p, n) for p, n in tiles if dot.fits(p, n, isa.registers)]
    return min(fitting, key=lambda tile: cycles(*tile))


class DenseKernel(TiledKernel):
    def __init__(
        self, group: Group, isa: Isa, filter: Filter, dot: Dot, builder: Builder | None = None
    ):
        super().__init__(group, isa, filter, dot, builder)
        window, self.channels = filter.window, self.x.shape[-1]
        self.kernel_size = (1, 1) if filter.weights is None else filter.weights.shape[1:3]
        self.outputs = self.output.shape[-1] // filter.groups
        # Without a window, all the pixels that share their weights are one long row.
        self.pointwise = self.kernel_size == window.stride == (1, 1) and not np.any(window.padding)
        self.batch = self.x.shape[0] if filter.weights is None or not self.pointwise else 1
        pixels = math.prod(self.output.shape[:-1]) // self.batch
        self.height, self.width = (1, pixels) if self.pointwise else self.output.shape[1:3]

        joined = filter.groups == 1 and window.dilation[1] == 1
        self.runs = (self.kernel_size[0], 1) if joined else self.kernel_size
        self.run_length = (
            self.channels * self.kernel_size[1] if joined else self.channels // filter.groups
        )
        self.steps = ceil_div(self.run_length, dot.group)
        self.dot = dot = dot.for_tiles(isa, self.steps, self.width)
        self.pixels, vectors = self.tile_size()
        self.block_size = vectors * isa.lanes
        self.block_count = ceil_div(self.outputs, self.block_size)
        self.tiles = ceil_div(self.width, self.pixels)
        self.packed = (
            None if filter.weights is None else self.builder.constant(self._packed_weights())
        )

        large = self.packed is None or self.packed.size * self.packed.dtype.size > _CACHED_WEIGHTS
        self.budget = (
            (_LARGE_BAND_BYTES if large else _BAND_BYTES) // dot.staged.size // self.channels
        )
        self.staged_width = 0 if self.pointwise else self.x.shape[2] + sum(window.padding[1])

    def tile_size(self) -> tuple[int, int]:
        steps = math.prod(self.runs) * self.steps
        return choose_tile(self.isa, self.dot, self.width, self.outputs, steps)

    def _packed_weights(self) -> Array:
        """In the order of reading: group, block, run, step, channel, and the terms of a lane."""
        assert self.filter.weights is not None
        runs, group = math.prod(self.runs), self.dot.group
        rows = self.filter.weights.reshape(self.filter.groups, self.outputs, runs, self.run_length)
        room = -self.outputs % self.isa.lanes, -self.run_length % group
        rows = np.pad(rows, ((0, 0), (0, room[0]), (0, 0), (0, room[1])))
        lanes = self.dot.pack(rows.reshape(*rows.shape[:2], -1, group))[..., 0]
        starts = range(0, self.outputs, self.block_size)
        return np.concatenate(
            [g[at : at + self.block_size].T.ravel() for g in lanes for at in starts]
        )

    @property
    def cost(self) -> float:
        return self.output.type.size * (math.prod(self.runs) * self.steps / 2 + 4) / self.isa.lanes

    def build(self) -> Kernel:
        if self.pointwise:
            self._row_of_pixels()
        else:
            self._rows_of_windows()
        self.builder.kernel.cost = self.cost
        return self.builder.kernel

    def _items(
        self, bands: int, stage: Callable[[Index, Index], None] | None
    ) -> Iterator[tuple[Index, Index, Index, Index, int]]:
        """Yields the image, band, group, block and channel count, with the band staged."""
        b, shape = self.builder, (self.batch, bands, self.filter.groups, self.block_count)
        when_new = self.once_for_each()
        with b.work(math.prod(shape)) as item:
            image, band, group, block = unflatten(item, shape)
            if stage:
                with when_new(image * bands + band):
                    stage(image, band)
            for block_here, count in self.blocks(block, self.outputs, self.block_size):
                yield image, band, group, block_here, count

    def _row_of_pixels(self) -> None:
        b, channels, width = self.builder, self.channels, self.width
        per_band = ceil_div(self.tiles, ceil_div(self.tiles, max(self.budget // self.pixels, 4)))
        # The last tile steps back over the one before it, so one thread must have both.
        while width % self.pixels and self.tiles > 1 and (self.tiles - 1) % per_band == 0:
            per_band += 1
        band_pixels = min(per_band * self.pixels, width)
        in_place = self.x.dtype is self.dot.staged and self.x.node not in self.tensors.group.nodes
        in_place = in_place and self.run_length % self.dot.group == 0
        source = (
            b.tensor(self.x) if in_place else b.scratch(self.dot.staged, band_pixels * channels)
        )

        def first_pixel(band: Index) -> Index:
            return (band * band_pixels).at_most(width - band_pixels)

        def stage(image: Index, band: Index) -> None:
            def copy(at: Position) -> None:
                pixel = unflatten(image * width + first_pixel(band) + at[0], self.x.shape[:-1])
                value = self.dot.stage(self.tensors.read(self.x, (*pixel, at[1])))
                b.store(source, at[0] * channels + at[1], self.tensors.ranges.simplify(value))

            sweep(self.vectors, (band_pixels, channels), copy)

        bands = ceil_div(self.tiles, per_band)
        for image, band, group, block, count in self._items(bands, None if in_place else stage):
            with b.loop(
                ((band + 1) * per_band).at_most(self.tiles), band * per_band, unroll=False
            ) as tile:
                pixel = (tile * self.pixels).at_most(width - self.pixels)
                start = image * width + pixel if in_place else pixel - first_pixel(band)
                self._tile(
                    source, start * channels, image, image * width + pixel, group, block, count
                )

    def _rows_of_windows(self) -> None:
        b, window, channels = self.builder, self.filter.window, self.channels
        (top, _), (left, right) = window.padding
        (down, across), span = window.stride, window.spans(self.kernel_size)[0]
        rows = max(
            (self.budget // self.staged_width - span) // down + 1, ceil_div(span, down) - 1, 1
        )
        bands = ceil_div(self.height, rows)
        rows, row_size = ceil_div(self.height, bands), self.staged_width * channels
        source = b.scratch(self.dot.staged, ((rows - 1) * down + span) * row_size)

        def fill(start: Index, pixels: int) -> None:
            sweep(
                self.vectors,
                [pixels * channels],
                lambda at: b.store(source, start + at[0], self.padding),
            )

        def copy(image: Index, y: Index, start: Index, at: Position) -> None:
            value = self.dot.stage(self.tensors.read(self.x, (image, y, *at)))
            b.store(source, start + at[0] * channels + at[1], self.tensors.ranges.simplify(value))

        def stage(image: Index, band: Index) -> None:
            with b.loop((rows - 1) * down + span, unroll=False) as row:
                y, start = band * rows * down - top + row, row * row_size
                with b.when(y.inside(self.x.shape[1])):
                    fill(start, left)
                    inside = partial(
                        copy, image, y.clamped(self.x.shape[1]), start + left * channels
                    )
                    sweep(self.vectors, self.x.shape[2:], inside)
                    fill(start + row_size - right * channels, right)
                with b.when(~y.inside(self.x.shape[1])):
                    fill(start, self.staged_width)

        for image, band, group, block, count in self._items(bands, stage):
            last = ((band + 1) * rows).at_most(self.height)
            with (
                b.loop(last, band * rows, unroll=False) as y,
                b.loop(self.tiles, unroll=False) as tile,
            ):
                x = (tile * self.pixels).at_most(self.width - self.pixels)
                start = (y - band * rows) * down * row_size + x * across * channels
                pixel = flatten((image, y, x), self.output.shape[:-1])
                self._tile(source, start, image, pixel, group, block, count, (image, y, x))

    def _tile(
        self,
        source: Buffer,
        start: Index,
        image: Index,
        pixel: Index,
        group: Index,
        block: Index,
        count: int,
        corner: Position | None = None,
    ) -> None:
        b, dot, window = self.builder, self.dot, self.filter.window
        first = group * self.outputs + block * self.block_size
        length, padded = math.prod(self.runs) * self.steps, aligned(count, self.isa.lanes)
        packed_start = (
            group * aligned(self.outputs, self.isa.lanes) + block * self.block_size
        ) * length
        start += group * (self.channels // self.filter.groups)

        def weight(step: Index, lane: Index) -> Expr:
            if self.packed:
                return dot.weight(self.packed, packed_start + step * padded + lane)
            return self.tensors.read(
                self.node.inputs[1], (image, step, first + lane.at_most(count - 1))
            )

        def totals(lane: Index) -> list[Expr]:
            sums = [b.let(x) for x in dot.swapped([self.initial(first + lane)] * self.pixels)]
            with b.loop(self.runs[0], unroll=False) as ky, b.loop(self.runs[1], unroll=False) as kx:
                tap = ky * window.dilation[0] * self.staged_width + kx * window.dilation[1]
                taps = (tap + at * window.stride[1] for at in range(self.pixels))
                starts = [start + x * self.channels for x in taps]
                run = flatten((ky, kx), self.runs) * self.steps
                dot.add_run(b, sums, source, starts, self.steps, lambda k: weight(run + k, lane))
            return dot.swapped(sums)

        def place(row: Index, lane: Index) -> Position:
            if corner:
                return (*corner[:2], corner[2] + row, first + lane)
            return (*unflatten(pixel + row, self.output.shape[:-1]), first + lane)

        self.finish(count, totals, place)


class RowFeeder(DenseKernel):
    """A pointwise float convolution that hands single rows to another kernel's scratch memory."""

    def __init__(self, group: Group, isa: Isa, builder: Builder, vectors: int):
        filter = Filter.of(group.anchor) if group.anchor else None
        assert filter is not None
        self.wanted_vectors = vectors
        super().__init__(group, isa, filter, FLOATS, builder)

    def tile_size(self) -> tuple[int, int]:
        sizes = self.output.shape[2], self.outputs, self.steps
        return choose_tile(self.isa, self.dot, *sizes, choices=[self.wanted_vectors])

    def put(self, at: Position, value: Expr) -> None:
        self.receive(at, value)

    def row(
        self,
        image: Index,
        y: Index,
        block: Index,
        count: int,
        receive: Callable[[Position, Expr], None],
    ) -> None:
        self.receive, width, source = receive, self.output.shape[2], self.builder.tensor(self.x)
        with self.builder.loop(ceil_div(width, self.pixels), unroll=False) as tile:
            corner = image, y, (tile * self.pixels).at_most(width - self.pixels)
            pixel = flatten(corner, self.output.shape[:-1])
            self._tile(source, pixel * self.channels, image, pixel, Index(), block, count, corner)
