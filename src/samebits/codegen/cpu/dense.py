"""Convolutions and matrix products, as tiles of pixels by output channels.

A band's input is first staged in scratch memory, with its border and in the form that the dot
instruction takes. A kernel row is then one contiguous run, so there is no im2col and no test for
padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samebits.codegen.cpu.dots import FLOATS, Dot
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.sweep import sweep
from samebits.codegen.cpu.tiling import Filter, Stage, TiledKernel, ceil_div
from samebits.codegen.fusion import Group
from samebits.codegen.index import Index, Position, flatten, unflatten
from samebits.codegen.loops import Band, Buffer, Builder, Kernel, aligned
from samebits.ir import Array
from samebits.numerics.scalar import Expr

_BAND_BYTES = 16 << 10  # staged input that stays in the first-level cache
_LARGE_BAND_BYTES = 160 << 10  # and in the second, for when weights must come from further away
_CACHED_WEIGHTS = 64 << 10
_LATENCY = 4.5  # cycles between dot instructions on the same sum: four, and some slack
_ADDRESSING = 3  # cycles to find a pixel whose row is not known in advance
_LONGEST_JOINED = 128  # pixels; a longer line leaves too few to share between threads
_POINTERS = 8  # registers that can hold the addresses of a tile's pixels


class Tile(NamedTuple):
    """`cycles` estimates the time for a whole line of pixels."""

    cycles: float
    pixels: int
    vectors: int


def choose_tile(
    isa: Isa,
    dot: Dot,
    line: int,
    channels: int,
    steps: int,
    vectors: Iterable[int] = range(1, 9),
    most_pixels: int = 14,
) -> Tile:
    """The quickest for `line` pixels by `channels`, whose sums take `steps` dot instructions."""
    needed = ceil_div(channels, isa.lanes)

    def tile(pixels: int, vectors: int) -> Tile:
        def block(n: int) -> float:
            widening = n / 4 if dot.weights.size < dot.staged.size else 0
            step = max(pixels * n / 2 + widening, (pixels + n) / 2, _LATENCY) + (pixels + n) / 16
            return steps * step + pixels * (3 * n + 2 * ceil_div(n, 4)) + 10 if n else 0

        blocks = needed // vectors * block(vectors) + block(needed % vectors)
        return Tile(ceil_div(line, pixels) * blocks, pixels, vectors)

    sizes = itertools.product(range(1, min(line, most_pixels) + 1), vectors)
    return min(tile(*size) for size in sizes if dot.fits(*size, isa.registers))


class Block(NamedTuple):
    """`size` output channels, from the `first` of a group."""

    group: Index
    first: Index
    size: int


class DenseKernel(TiledKernel):
    """What the ways of walking over the pixels share: the weights, and the work on one tile."""

    def __init__(
        self, group: Group, isa: Isa, filter: Filter, dot: Dot, builder: Builder | None = None
    ):
        super().__init__(group, isa, filter, dot, builder)
        self.channels, self.outputs = self.x.shape[-1], self.output.shape[-1] // filter.groups
        joined = filter.groups == 1 and filter.window.dilation[1] == 1
        self.runs = (filter.size[0], 1) if joined else filter.size
        self.run_length = (
            self.channels * filter.size[1] if joined else self.channels // filter.groups
        )
        self.steps = ceil_div(self.run_length, dot.group)
        self.length = math.prod(self.runs) * self.steps
        self.row_pitch = 0  # of the staged input, in pixels

        weight_bytes = (
            math.inf if filter.weights is None else filter.weights.size * dot.weights.size
        )
        self.streams = weight_bytes > _CACHED_WEIGHTS
        room = _LARGE_BAND_BYTES if self.streams else _BAND_BYTES
        self.budget = room // dot.staged.size // self.channels  # pixels in a band

    def best_tile(self, line: int, **limits: Any) -> Tile:
        dot = self.dot.for_tiles(self.isa, self.steps, line)
        return choose_tile(self.isa, dot, line, self.outputs, self.length, **limits)

    def use(self, tile: Tile, line: int) -> None:
        self.dot = self.dot.for_tiles(self.isa, self.steps, line)
        self.pixels, self.block_size = tile.pixels, tile.vectors * self.isa.lanes
        self.packed = None if self.filter.weights is None else self._packed(self.filter.weights)
        self.builder.kernel.cost += self.output.type.size * (self.length / 2 + 4) / self.isa.lanes

    def _packed(self, weights: Array) -> Buffer:
        """In the order of reading: group, block, run, step, channel, and the terms of a lane."""
        runs, group = math.prod(self.runs), self.dot.group
        rows = weights.reshape(self.filter.groups, self.outputs, runs, self.run_length)
        packed = bytearray()  # it grows a block at a time, since one tensor may be gigabytes
        for each, at in itertools.product(rows, range(0, self.outputs, self.block_size)):
            block = each[at : at + self.block_size]
            room = -len(block) % self.isa.lanes, -self.run_length % group
            block = np.pad(block, ((0, room[0]), (0, 0), (0, room[1]))) if any(room) else block
            lanes = self.dot.pack(block.reshape(1, len(block), -1, group))[0, ..., 0]
            packed += lanes.T.tobytes()
        return self.builder.constant(np.frombuffer(packed, lanes.dtype))

    def bands_and_blocks(
        self, images: int, lines: int, most: int, stage: Stage | None
    ) -> Iterator[tuple[Band, Block]]:
        shape = self.filter.groups, ceil_div(self.outputs, self.block_size)
        for band, item in self.items(images, lines, most, math.prod(shape), stage):
            group, block = unflatten(item, shape)
            for number, size in self.blocks(block, self.outputs, self.block_size):
                yield band, Block(group, number * self.block_size, size)

    def staged(self, at: Position) -> Expr:
        return self.tensors.ranges.simplify(self.dot.stage(self.tensors.read(self.x, at)))

    def tile(
        self,
        source: Buffer,
        starts: list[Index],
        pixel: Index,
        block: Block,
        turn: Index,
        turns: int,
    ) -> None:
        """The result from `pixel` on, whose windows start at the pixels `starts` of `source`.

        It is tile number `turn` of the `turns` that use this block of weights in a row.
        """
        b, dot, dilation = self.builder, self.dot, self.filter.window.dilation
        first, padded = (
            block.group * self.outputs + block.first,
            aligned(block.size, self.isa.lanes),
        )
        weights = (block.group * aligned(self.outputs, self.isa.lanes) + block.first) * self.length
        channel = block.group * (self.channels // self.filter.groups)

        def weight(step: Index, lane: Index) -> Expr:
            if self.packed is None:
                image = pixel // self.output.shape[1]
                column = first + lane.at_most(block.size - 1)
                return self.tensors.read(self.node.inputs[1], (image, step, column))
            if self.streams and turns > 1:  # each tile fetches its share of the next block
                share = (turn * self.length + step) * ceil_div(padded, turns)
                b.prefetch(self.packed, weights + self.length * padded + share)
            return dot.weight(self.packed, weights + step * padded + lane)

        def totals(lane: Index) -> list[Expr]:
            sums = [b.let(x) for x in dot.swapped([self.initial(first + lane)] * self.pixels)]
            with b.loop(self.runs[0], unroll=False) as ky, b.loop(self.runs[1], unroll=False) as kx:
                tap = ky * dilation[0] * self.row_pitch + kx * dilation[1]
                met = [(start + tap) * self.channels + channel for start in starts]
                run = flatten((ky, kx), self.runs) * self.steps
                dot.add_run(b, sums, source, met, self.steps, lambda k: weight(run + k, lane))
            return dot.swapped(sums)

        def place(row: Index, lane: Index) -> Position:
            return (*unflatten(pixel + row, self.output.shape[:-1]), first + lane)

        self.finish(block.size, totals, place)


class PointwiseKernel(DenseKernel):
    """Without a window, all the pixels that share their weights are one long line."""

    def build(self) -> Kernel:
        b, channels = self.builder, self.channels
        images = self.x.shape[0] if self.filter.weights is None else 1
        line = math.prod(self.output.shape[:-1]) // images
        self.use(self.best_tile(line), line)
        pixels, (whole, rest) = self.pixels, divmod(line, self.pixels)
        most = min(max(self.budget // pixels, 4), whole)
        in_place = self.x.dtype is self.dot.staged and self.x.node not in self.tensors.group.nodes
        in_place = in_place and self.run_length % self.dot.group == 0
        room = (most * pixels + rest) * channels
        source = b.tensor(self.x) if in_place else b.scratch(self.dot.staged, room)

        def tiles(band: Band) -> Iterator[tuple[Index, Index, Index]]:
            """Each one's number in the band, its first pixel, and where `source` has that."""
            # A last tile steps back over the one before it, so one thread must have both.
            extra = (band.first + band.size + 1 - whole).clamped(2) if rest else 0
            with b.loop(band.size + extra, unroll=False) as turn:
                start = ((band.first + turn) * pixels).at_most(line - pixels)
                pixel = band.image * line + start
                yield turn, pixel, pixel if in_place else start - band.first * pixels

        def copy(pixel: Index, start: Index, at: Position) -> None:
            value = self.staged((*unflatten(pixel + at[0], self.x.shape[:-1]), at[1]))
            b.store(source, (start + at[0]) * channels + at[1], value)

        def stage(band: Band) -> None:
            for _, pixel, start in tiles(band):
                sweep(self.vectors, (pixels, channels), partial(copy, pixel, start))

        turns = ceil_div(whole, ceil_div(whole, most))
        for band, block in self.bands_and_blocks(images, whole, most, None if in_place else stage):
            for turn, pixel, start in tiles(band):
                self.tile(source, [start + at for at in range(pixels)], pixel, block, turn, turns)
        return b.kernel


class WindowKernel(DenseKernel):
    """A line is a row of the result, or several if that suits the tiles better."""

    def build(self) -> Kernel:
        b, window, (images, height, width, _) = self.builder, self.filter.window, self.output.shape
        (down, across), span = window.stride, window.spans(self.filter.size)[0]
        self.row_pitch = self.x.shape[2] + sum(window.padding[1])
        rows, tile = self._best_line()
        line, lines = rows * width, height // rows
        self.use(tile, line)
        fitting = (self.budget // self.row_pitch - span) // down + 1
        most = min(ceil_div(max(fitting, ceil_div(span, down) - 1, 1), rows), lines)
        room = ((most * rows - 1) * down + span) * self.row_pitch * self.channels
        source, tiles = b.scratch(self.dot.staged, room), ceil_div(line, self.pixels)

        def stage(band: Band) -> None:
            with b.loop((band.size * rows - 1) * down + span, unroll=False) as row:
                y = band.first * rows * down + row - window.padding[0][0]
                self._stage_row(source, row * self.row_pitch, band.image, y)

        turns = ceil_div(lines, ceil_div(lines, most)) * tiles
        for band, block in self.bands_and_blocks(images, lines, most, stage):
            with b.loop(band.size, unroll=False) as number, b.loop(tiles, unroll=False) as turn:
                start = (turn * self.pixels).at_most(line - self.pixels)
                places = (divmod(number * line + start + at, width) for at in range(self.pixels))
                starts = [y * down * self.row_pitch + x * across for y, x in places]
                pixel = (
                    band.image * lines + (band.first + number).at_most(lines - 1)
                ) * line + start
                self.tile(source, starts, pixel, block, number * tiles + turn, turns)
        return b.kernel

    def _best_line(self) -> tuple[int, Tile]:
        _, height, width, _ = self.output.shape
        tiles = {1: self.best_tile(width)}
        for rows in range(2, min(_LONGEST_JOINED // width, height) + 1):
            if height % rows == 0:
                tile = self.best_tile(rows * width, most_pixels=_POINTERS)
                blocks = ceil_div(self.outputs, tile.vectors * self.isa.lanes)
                tiles[rows] = tile._replace(
                    cycles=tile.cycles / rows + _ADDRESSING * width * blocks
                )
        return min(tiles.items(), key=lambda choice: choice[1].cycles)

    def _stage_row(self, source: Buffer, start: Index, image: Index, y: Index) -> None:
        b, (_, height, width, channels) = self.builder, self.x.shape
        left, right = self.filter.window.padding[1]

        def fill(first: int, pixels: int) -> None:
            self.fill(source, (start + first) * channels, pixels * channels, self.padding)

        def copy(at: Position) -> None:
            value = self.staged((image, y.clamped(height), *at))
            b.store(source, (start + left + at[0]) * channels + at[1], value)

        with b.when(y.inside(height)):
            fill(0, left)
            sweep(self.vectors, (width, channels), copy)
            fill(left + width, right)
        with b.when(~y.inside(height)):
            fill(0, self.row_pitch)


class RowFeeder(DenseKernel):
    """A pointwise float convolution that hands single rows to another kernel's scratch memory."""

    def __init__(self, group: Group, isa: Isa, builder: Builder, vectors: int):
        filter = Filter.of(group.anchor) if group.anchor else None
        assert filter is not None
        super().__init__(group, isa, filter, FLOATS, builder)
        self.width = self.output.shape[2]
        self.use(self.best_tile(self.width, vectors=[vectors]), self.width)

    def put(self, at: Position, value: Expr) -> None:
        self.receive(at, value)

    def row(
        self, image: Index, y: Index, block: Block, receive: Callable[[Position, Expr], None]
    ) -> None:
        self.receive, source = receive, self.builder.tensor(self.x)
        tiles = ceil_div(self.width, self.pixels)
        with self.builder.loop(tiles, unroll=False) as turn:
            x = (turn * self.pixels).at_most(self.width - self.pixels)
            pixel = flatten((image, y, x), self.output.shape[:-1])
            starts = [pixel + at for at in range(self.pixels)]
            self.tile(source, starts, pixel, block, y * tiles + turn, self.output.shape[1] * tiles)
