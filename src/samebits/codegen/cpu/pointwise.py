"""Dense kernels without a window: 1x1 convolutions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from samebits import tosa
from samebits.codegen.cpu.dense import ChannelBlock, DenseKernel
from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.matrices import PANEL, in_panels
from samebits.codegen.cpu.microkernels import Microkernel
from samebits.codegen.cpu.sweep import sweep
from samebits.codegen.cpu.tiling import PackInput
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.cover import items_span
from samebits.codegen.loop_ir.index import Index, Position, flatten, unflatten
from samebits.codegen.loop_ir.loops import ALIGNMENT, Buffer, Builder, Kernel, RowBlock
from samebits.codegen.operators.elements import read_padded
from samebits.ir import Array
from samebits.ir.sizes import ceil_div, exact_quotient, maximum, minimum, surely_le, varies
from samebits.numerics.scalar import Expr

_FEWEST_TILES = 4  # in a row block, which share one fetch of the weights


class PointwiseKernel(DenseKernel):
    """Without a window, all the pixels that share their weights are the rows of one matrix."""

    def build(self) -> Kernel:
        b, channels = self.builder, self.channels
        images = self.x.shape[0] if self.filter.weights is None else 1
        row_count = math.prod(self.output.shape[:-1]) // images
        fold = self.filter.fold
        self.use(self.best_tile(row_count // fold), row_count)
        tile_rows, (whole, rest) = self.tile_rows * fold, divmod(row_count, self.tile_rows * fold)
        if varies(row_count):
            whole, rest = maximum(whole, 1), tile_rows - 1
        most = minimum(maximum(self.budget // tile_rows, _FEWEST_TILES), whole)
        in_place = self.x_is_stored and self.x.dtype is self.ukernel.input_type
        in_place = in_place and exact_quotient(self.run_length, self.ukernel.group) is not None
        room = (most * tile_rows + rest) * channels
        source = b.tensor(self.x) if in_place else b.scratch(self.ukernel.input_type, room)

        def span(row_block: RowBlock) -> tuple[Index, Index]:
            return items_span(row_block.first, row_block.size, whole, tile_rows, row_count)

        def tiles(row_block: RowBlock) -> Iterator[tuple[Index, Index, int]]:
            """Each tile's number in the row block, its first row in the image, and its height."""
            if varies(row_count):
                yield from self.row_tiles(*span(row_block))
                return
            # A partial last tile overlaps the one before it, so one thread must compute both.
            extra = (row_block.first + row_block.size + 1 - whole).clamped(2) if rest else 0
            with b.loop(row_block.size + extra, unroll=False) as iteration:
                start = ((row_block.first + iteration) * tile_rows).at_most(row_count - tile_rows)
                yield iteration, start, tile_rows

        def places(row_block: RowBlock, start: Index) -> tuple[Index, Index]:
            """A row of an image among all the rows, and in `source`."""
            row = row_block.image * row_count + start
            return row, row if in_place else start - row_block.first * tile_rows

        def copy(row: Index, start: Index, at: Position) -> None:
            value = self.packed_input((*unflatten(row + at[0], self.x.shape[:-1]), at[1]))
            b.store(source, (start + at[0]) * channels + at[1], value)

        def pack_input(row_block: RowBlock) -> None:
            if varies(row_count):
                with b.loop(*span(row_block)[::-1], unroll=False) as start:
                    sweep(self.vectors, (1, channels), partial(copy, *places(row_block, start)))
                return
            for _, start, rows in tiles(row_block):
                sweep(self.vectors, (rows, channels), partial(copy, *places(row_block, start)))

        iterations = ceil_div(whole, ceil_div(whole, most))
        packing = None if in_place else pack_input
        for row_block, block in self.row_and_channel_blocks(images, whole, most, packing):
            for iteration, first, rows in tiles(row_block):
                row, start = places(row_block, first)
                starts = [start + at for at in range(0, rows, fold)]
                self.tile(source, starts, row, block, iteration, iterations)
        return b.kernel


class MatrixKernel(PointwiseKernel):
    """A product with a large float matrix, in the panels of `matrices`."""

    @property
    def tile_widths(self) -> Iterable[int]:
        widths = {n: n * self.isa.lanes for n in super().tile_widths}
        return [n for n, width in widths.items() if width % PANEL == 0 or PANEL % width == 0]

    def in_reading_order(self, weights: Array) -> Array:
        return in_panels(weights[:, 0, 0])

    def index_of(self, block: ChannelBlock, k: Index, lane: Index) -> Index:
        (panel, first), (more, lane) = divmod(block.first, PANEL), divmod(lane, PANEL)
        return ((panel + more) * self.depth + k) * PANEL + first + lane

    def weight(
        self, block: ChannelBlock, k: Index, lane: Index, iteration: Index, iterations: int
    ) -> Expr:
        if surely_le(iterations, 1):  # the only tile waits for memory, so it fetches the next block
            ahead = self.index_of(block, Index(), Index()) + (self.depth + k) * block.size
            for offset in range(0, block.size, ALIGNMENT // self.packed.dtype.size):
                self.builder.prefetch(self.packed, ahead + offset, is_near=True)
        return super().weight(block, k, lane, iteration, iterations)


class ProductKernel(PointwiseKernel):
    """A product whose second matrix is computed too, so its blocks are packed at run time."""

    image: Index  # of the current row block

    def pack_weights(self) -> Buffer:
        return self.builder.scratch(self.ukernel.lane, self.depth * self.block_size)

    def row_and_channel_blocks(
        self, images: int, rows: int, most: int, pack_input: PackInput | None
    ) -> Iterator[tuple[RowBlock, ChannelBlock]]:
        def copy(block: ChannelBlock, at: Position) -> None:
            self.builder.store(self.packed, at[0] * self.block_size + at[1], self._lane(block, *at))

        for row_block, block in super().row_and_channel_blocks(images, rows, most, pack_input):
            self.image = row_block.image
            if varies(block.size):  # the spare lanes could hold denormals, which are slow
                self.fill(self.packed, Index(), self.depth * self.block_size, self.zero)
            if self._is_packed(block):
                sweep(self.vectors, (self.depth, block.size), partial(copy, block))
            yield row_block, block

    def packed_input(self, at: Position) -> Expr:
        return self.tensors.ranges.simplify(_minus(super().packed_input(at), self.filter.input_zp))

    def weight(
        self, block: ChannelBlock, k: Index, lane: Index, iteration: Index, iterations: int
    ) -> Expr:
        if self._is_packed(block):
            return self.packed.load(k * self.block_size + lane)
        return self._lane(block, k, lane.at_most(block.size - 1))  # one tile reads it only once

    def _is_packed(self, block: ChannelBlock) -> bool:
        return varies(block.size) or not surely_le(self.output.shape[1], self.tile_rows)

    def _lane(self, block: ChannelBlock, k: Index, lane: Index) -> Expr:
        assert isinstance(self.node.op, tosa.MatMul)
        matrix, zero_point, ukernel = self.node.inputs[1], self.node.op.b_zp, self.ukernel
        rows = (k * ukernel.group + at for at in range(ukernel.group))
        positions = ((self.image, row, block.first + lane) for row in rows)
        terms = (read_padded(self.tensors, matrix, at, zero_point) for at in positions)
        packed = ukernel.lane_of([_minus(ukernel.pack_input(x), zero_point) for x in terms])
        return self.tensors.ranges.simplify(packed)


def _minus(x: Expr, zero_point: int) -> Expr:
    return x - zero_point if zero_point else x


class FusedProducerKernel(DenseKernel):
    """A pointwise convolution that writes image rows into a depthwise one's ring buffer."""

    receive: Callable[[Position, Expr], None]  # takes the row that is being built

    def __init__(
        self,
        group: Group,
        isa: Isa,
        ukernel: Microkernel,
        builder: Builder,
        vectors: int,
        is_shared: bool,
    ):
        filter = Filter.of(group.anchor) if group.anchor else None
        assert filter is not None
        super().__init__(group, isa, replace(filter, is_shared=is_shared), ukernel, builder)
        self.width = self.output.shape[2]
        self.use(self.best_tile(self.width, vectors=[vectors]), self.width)
        self.in_place = self.x.dtype is ukernel.input_type and self.run_length % ukernel.group == 0
        size = self.width * self.channels
        self.source = (
            builder.tensor(self.x) if self.in_place else builder.scratch(ukernel.input_type, size)
        )

    def put(self, at: Position, value: Expr) -> None:
        self.receive(at, value)

    def row(
        self, image: Index, y: Index, block: ChannelBlock, receive: Callable[[Position, Expr], None]
    ) -> None:
        def copy(at: Position) -> None:
            value = self.packed_input((image, y, *at))
            self.builder.store(self.source, at[0] * self.channels + at[1], value)

        self.receive = receive
        if not self.in_place:
            sweep(self.vectors, (self.width, self.channels), copy)
        height, tiles = self.output.shape[1], ceil_div(self.width, self.tile_rows)
        for iteration, x, rows in self.line_tiles(self.width):
            row = flatten((image, y, x), self.output.shape[:-1])
            starts = [(row if self.in_place else x) + at for at in range(rows)]
            self.tile(self.source, starts, row, block, y * tiles + iteration, height * tiles)
