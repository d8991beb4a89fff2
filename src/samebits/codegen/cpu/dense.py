"""Convolutions and matrix products, as tiles of pixels by output channels.

A band's input is first staged in scratch memory, with its border and in the form that the dot
instruction takes. A kernel row is then one contiguous run, so there is no im2col and no test for
padding.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.microkernels import Dot
from samebits.codegen.cpu.tiling import Filter, Stage, TiledKernel, ceil_div
from samebits.codegen.fusion import Group
from samebits.codegen.index import Index, Position, flatten, unflatten
from samebits.codegen.loops import Band, Buffer, Builder, aligned
from samebits.numerics.scalar import Expr

_BAND_BYTES = 16 << 10  # staged input that stays in the first-level cache
_LARGE_BAND_BYTES = 160 << 10  # and in the second, for when weights must come from further away
_CACHED_WEIGHTS = 64 << 10
_LATENCY = 4.5  # cycles between dot instructions on the same sum: four, and some slack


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
            ragged = (
                n.bit_count() > 1 and not dot.staged.is_float
            )  # such rows pack into bytes badly
            return (
                steps * step + pixels * (3 * n + 2 * ceil_div(n, 4) + 8 * ragged) + 10 if n else 0
            )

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
        self.channels = self.x.shape[-1]
        self.outputs = self.output.shape[-1] * filter.fold // filter.groups
        joined = filter.groups == 1 and filter.window.dilation[-1] == 1
        self.runs = (*filter.size[:-1], 1) if joined else filter.size
        self.run_length = self.channels // filter.groups * (filter.size[-1] if joined else 1)
        self.steps = ceil_div(self.run_length, dot.group)
        self.length = math.prod(self.runs) * self.steps
        self.tap_pitches = [0] * len(self.runs)  # staged pixels between taps, along each axis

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
        self.packed = self.pack()
        self.builder.kernel.cost += self.output.type.size * (self.length / 2 + 4) / self.isa.lanes

    def pack(self) -> Buffer:
        """In the order of reading: group, block, run, step, channel, and the terms of a lane."""
        weights = self.filter.weights
        assert weights is not None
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

    def weight(self, block: Block, step: Index, lane: Index, turn: Index, turns: int) -> Expr:
        padded = aligned(block.size, self.isa.lanes)
        start = (block.group * aligned(self.outputs, self.isa.lanes) + block.first) * self.length
        if self.streams and turns > 1:  # each tile fetches its share of the next block
            share = (turn * self.length + step) * ceil_div(padded, turns)
            self.builder.prefetch(self.packed, start + self.length * padded + share)
        return self.dot.weight(self.packed, start + step * padded + lane)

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
        b, dot, first = self.builder, self.dot, block.group * self.outputs + block.first
        channel = block.group * (self.channels // self.filter.groups)

        def weight(lane: Index, run: Index, step: Index) -> Expr:
            return self.weight(block, run * self.steps + step, lane, turn, turns)

        def totals(lane: Index) -> list[Expr]:
            sums = [b.let(x) for x in dot.swapped([self.initial(first + lane)] * self.pixels)]
            with self.tensors.loops(self.runs, unroll=False) as tap:
                reach = sum(map(operator.mul, tap, self.tap_pitches))
                met = [(start + reach) * self.channels + channel for start in starts]
                weights = partial(weight, lane, flatten(tap, self.runs))
                dot.add_run(b, sums, source, met, self.steps, weights)
            return dot.swapped(sums)

        def place(row: Index, lane: Index) -> Position:
            (*outer, channels), fold = self.output.shape, self.filter.fold
            within, channel = divmod(lane, channels) if fold > 1 else (Index(), first + lane)
            return (*unflatten((pixel + row) * fold + within, outer), channel)

        self.finish(block.size, totals, place)
