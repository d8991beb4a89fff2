"""Dense kernels without a window: 1x1 convolutions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from samebits import tosa
from samebits.codegen.cpu.dense import Block, DenseKernel
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.microkernels import FLOATS
from samebits.codegen.cpu.sweep import sweep
from samebits.codegen.cpu.tiling import Filter, Stage, ceil_div
from samebits.codegen.elements import read_padded
from samebits.codegen.fusion import Group
from samebits.codegen.index import Index, Position, flatten, unflatten
from samebits.codegen.loops import Band, Buffer, Builder, Kernel
from samebits.numerics.scalar import Expr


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


class ProductKernel(PointwiseKernel):
    """The second matrix is computed too, so each block of it is packed when its turn comes."""

    image: Index  # of the band that is being built

    def pack(self) -> Buffer:
        return self.builder.scratch(self.dot.lane, self.steps * self.block_size)

    def bands_and_blocks(
        self, images: int, lines: int, most: int, stage: Stage | None
    ) -> Iterator[tuple[Band, Block]]:
        def copy(block: Block, at: Position) -> None:
            self.builder.store(self.packed, at[0] * self.block_size + at[1], self._lane(block, *at))

        for band, block in super().bands_and_blocks(images, lines, most, stage):
            self.image = band.image
            if self.output.shape[1] > self.pixels:
                sweep(self.vectors, (self.steps, block.size), partial(copy, block))
            yield band, block

    def staged(self, at: Position) -> Expr:
        return self.tensors.ranges.simplify(_less(super().staged(at), self.filter.input_zp))

    def weight(self, block: Block, step: Index, lane: Index, turn: Index, turns: int) -> Expr:
        if self.output.shape[1] > self.pixels:
            return self.packed.load(step * self.block_size + lane)
        return self._lane(block, step, lane.at_most(block.size - 1))  # one tile reads it only once

    def _lane(self, block: Block, step: Index, lane: Index) -> Expr:
        assert isinstance(self.node.op, tosa.MatMul)
        matrix, zero_point, dot = self.node.inputs[1], self.node.op.b_zp, self.dot
        places = (
            (self.image, step * dot.group + at, block.first + lane) for at in range(dot.group)
        )
        terms = (read_padded(self.tensors, matrix, at, zero_point) for at in places)
        return self.tensors.ranges.simplify(
            dot.lane_of([_less(dot.stage(x), zero_point) for x in terms])
        )


def _less(x: Expr, zero_point: int) -> Expr:
    return x - zero_point if zero_point else x


class RowFeeder(DenseKernel):
    """A pointwise float convolution that hands single rows to another kernel's scratch memory."""

    receive: Callable[[Position, Expr], None]  # takes the row that is being built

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
