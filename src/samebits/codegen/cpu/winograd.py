"""8-bit 3x3 convolutions by Winograd's F(4x4, 3x3), which is exact on integers.

A 4x4 square of the result takes 36 products for each pair of channels, where the plain form takes
144. Both operands grow to int16, so against a four-way product of bytes it saves half at best.

The transforms evaluate polynomials at 0, 1, -1, 2, -2 and infinity, and interpolate. They are
scaled to whole numbers, so a sum comes out 576 times too large, modulo 2^32. Transformed weights
take eight times the memory, so only small ones are stored that way, and only up to a total for the
program. The rest are transformed as they are needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from samebits.codegen.constants.packing import padded
from samebits.codegen.cpu.dense import CACHED_WEIGHTS, choose_tile
from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.microkernels import ByLaneMicrokernel, Microkernel
from samebits.codegen.cpu.sweep import sweep
from samebits.codegen.cpu.tiling import TiledKernel
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, Position, unflatten
from samebits.codegen.loop_ir.loops import ALIGNMENT, Kernel, RowBlock, aligned
from samebits.codegen.operators.elements import read_padded
from samebits.ir import Array, DType, Node
from samebits.ir.sizes import ceil_div, surely_le, typical, varies
from samebits.numerics.scalar import Expr

_SIDE, _POINTS = 4, 6  # of a square of the result, and of the input under it
_INNER_POINTS = np.array([0, 1, -1, 2, -2, 0], np.int16)  # 0 and infinity need no arithmetic
_LARGEST_FACTOR = 7 * 7  # by which the transform can multiply a weight
_INVERSE_OF_9, _TWOS = 0x38E38E39, 6  # 576 is 9 * 2^6
_ROW_BLOCK_BYTES = 224 << 10  # of transformed input and sums, which stay in the second-level cache
# In a row block, which shares one transform of the weights. Thrice as many with the widest vectors,
# whose processors have a larger cache, and quicker products beside that transform.
_FEWEST_SQUARES = 16
_GROWTH = 8  # 9 bytes of weights become 36 int16
_LARGEST_STORED = 9 * 96 * 96 * _GROWTH  # bytes of one layer's transformed weights
MOST_STORED = 16 << 20  # of all the layers together; more would not stay in the last cache
_MARGIN = 0.75  # the direct form runs closer to its count of products
_PAIRS = Microkernel(DType.INT16, DType.INT16)
_Term = TypeVar("_Term", Expr, Array)


def _transform_input(x: Sequence[Expr]) -> list[Expr]:
    even, odd = x[4] - x[2], x[3] - x[1]
    even1, odd1 = x[4] - (x[2] << 2), x[3] - (x[1] << 2)
    first, last = ((x[0] - x[2]) << 2) + even, x[5] - x[3] - (odd << 2)
    return [first, even1 + odd1, even1 - odd1, even + (odd << 1), even - (odd << 1), last]


def _transform_weights(w: Sequence[_Term]) -> list[_Term]:
    even1, even2, odd2 = w[0] + w[2], w[0] + (w[2] << 2), w[1] << 1
    return [w[0] * 6, even1 + w[1], even1 - w[1], even2 + odd2, even2 - odd2, w[2] * 6]


def _transform_sums(m: Sequence[Expr]) -> list[Expr]:
    even1, odd1, even2, odd2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    first, last = m[0] + even2 - (even1 << 2), ((odd2 << 1) - odd1 + m[5]) << 2
    return [first, (odd2 - (odd1 << 1)) << 1, (even2 - even1) << 2, last]


def stored_bytes(filter: Filter, room: int) -> int:
    """The bytes of the transformed weights if they are to be stored in that `room`, or else 0."""
    size = 0 if filter.weights is None else filter.weights.size * _GROWTH
    return size if size <= min(room, _LARGEST_STORED) else 0


def suits(node: Node, filter: Filter, isa: Isa, ukernel: Microkernel, ahead: bool = False) -> bool:
    """Whether the form is exact for this convolution, and clearly the quicker one.

    `ahead` says that its weights would be stored transformed.
    """
    weights, x = filter.weights, node.inputs[0]
    if weights is None or filter.size != (3, 3) or x.dtype is not DType.INT8:
        return False
    if (filter.groups, filter.window.stride, filter.window.dilation) != (1, (1, 1), (1, 1)):
        return False
    if isinstance(ukernel.for_tiles(isa, 1, 1), ByLaneMicrokernel):
        return False
    sizes = abs(weights.astype(np.int32)).reshape(len(weights), -1)
    largest_sum = int(sizes.sum(1).max()) * 128
    if sizes.max() * _LARGEST_FACTOR > DType.INT16.max or largest_sum << _TWOS > DType.INT32.max:
        return False
    (batch, height, width, outputs), channels = map(typical, node.output.shape), x.shape[3]
    squares = batch * ceil_div(height, _SIDE) * ceil_div(width, _SIDE)
    # Costs are in products of int16. Transforming the weights costs as much as a few more squares,
    # and those that come transformed take the time of several to arrive.
    direct = 9 * batch * height * width * channels * outputs * 2 / ukernel.group
    outputs = aligned(outputs, isa.lanes)
    passes = max(squares, isa.lanes * 3 / 8) if ahead else squares + ukernel.group
    transforms = squares * (4 * max(channels, 16, 2 * isa.lanes) + 6 * outputs)
    return _POINTS**2 * (passes * channels * outputs + transforms) < direct * _MARGIN


class WinogradKernel(TiledKernel):
    """A "row" of a row block is one 4x4 square here, and a block may span several images."""

    weight_growth = _GROWTH

    def __init__(self, group: Group, isa: Isa, filter: Filter, ahead: bool):
        super().__init__(group, isa, filter, _PAIRS.for_tiles(isa, 1, 1))
        batch, self.height, self.width, self.outputs = self.output.shape
        self.grid = batch, ceil_div(self.height, _SIDE), ceil_div(self.width, _SIDE)
        self.squares, self.channels = math.prod(self.grid), aligned(self.x.shape[3], 2)
        self.depth = self.channels // 2
        self.is_transformed = ahead

        square_bytes = _POINTS**2 * (2 * self.channels + 4 * 2 * isa.lanes)
        fewest = _FEWEST_SQUARES * (1 if self.is_transformed or isa.lanes < 16 else 3)
        most, usual = max(_ROW_BLOCK_BYTES // square_bytes, fewest), typical(self.squares)
        per_block = ceil_div(usual, max(round(usual / most), 1))
        # A short last block of channels is computed whole.
        widths = ((aligned(self.outputs, n * isa.lanes), self.depth, [n]) for n in (1, 2, 3))
        tile = min(choose_tile(isa, self.ukernel, per_block, *width) for width in widths)
        self.tile_squares, self.block_size = tile.rows, tile.vectors * isa.lanes
        per_block = most if varies(self.squares) else per_block
        self.squares_per_block = squares = aligned(per_block, self.tile_squares)

        # A spare cache line after each point's plane keeps the 36 planes in different cache sets.
        b = self.builder
        self.input_plane = aligned(squares * self.channels, ALIGNMENT) + ALIGNMENT // 2
        self.sum_plane = aligned(squares * self.block_size, ALIGNMENT // 2) + ALIGNMENT // 4
        self.patch = b.scratch(DType.INT16, _POINTS**2 * self.channels)
        self.inputs = b.scratch(DType.INT16, _POINTS**2 * self.input_plane)
        self.sums = b.scratch(DType.INT32, _POINTS**2 * self.sum_plane)
        assert filter.packing and filter.weights is not None
        if self.is_transformed:
            self.weights = b.constant(self._transformed(filter.weights))
            return
        self.weights = b.scratch(DType.INT16, _POINTS * self.channels * self.block_size)
        is_narrow = np.array_equal(filter.weights, filter.weights.astype(np.int8))
        packing = filter.packing.stored_as(DType.INT8 if is_narrow else DType.INT16)
        self.packed = b.constant(packing.then(self._in_reading_order))

    def _in_reading_order(self, weights: Array) -> Array:
        """Block, pair of inputs, tap, channel, and the pair's terms."""
        blocks = padded(weights, -self.outputs % self.block_size, 0, 0, weights.shape[3] % 2)
        return blocks.reshape(-1, self.block_size, 9, self.depth, 2).transpose(0, 3, 2, 1, 4)

    def _transformed(self, weights: Array) -> Array:
        """Block, point, pair of inputs, channel, and the pair's terms."""
        taps = np.moveaxis(self._in_reading_order(weights.astype(np.int16)), 2, 0)
        points = taps.reshape(3, 3, -1, self.channels * self.block_size)
        for _ in range(2):
            points = np.stack(_transform_weights(list(points)), axis=1)
        return np.ascontiguousarray(points.transpose(2, 0, 1, 3))

    def build(self) -> Kernel:
        b = self.builder

        def pack_input(row_block: RowBlock) -> None:
            with b.loop(row_block.size, unroll=False) as square:
                self._transform_square(self._corner(row_block.first + square), square)

        blocks = ceil_div(self.outputs, self.block_size)
        items = self.items(1, self.squares, self.squares_per_block, blocks, pack_input)
        for (_, first, count), block in items:
            with b.loop(_POINTS, unroll=False) as row:
                if not self.is_transformed:
                    self._transform_weight_row(block, row)
                tiles = (count + self.tile_squares - 1) // self.tile_squares
                with b.loop(_POINTS, unroll=False) as column, b.loop(tiles, unroll=False) as tile:
                    self._multiply(block, row * _POINTS + column, tile)
            for here, channels in self.blocks(block, self.outputs, self.block_size):
                with b.loop(count, unroll=False) as square:
                    corner = *self._corner(first + square), here * self.block_size
                    self._finish_square(corner, square, channels)
        vectors = typical(self.squares) * _POINTS**2 * self.outputs / self.isa.lanes
        b.kernel.cost = vectors * (self.depth / 2 + 4)
        return b.kernel

    def _corner(self, square: Index) -> Position:
        image, y, x = unflatten(square.at_most(self.squares - 1), self.grid)
        return image, y * _SIDE, x * _SIDE

    def _transform_square(self, corner: Position, square: Index) -> None:
        b, channels = self.builder, self.channels
        (top, _), (left, _) = self.filter.window.padding

        def along_row(row: Index, at: Position) -> None:
            image, y, x = corner[0], corner[1] + row - top, corner[2] - left
            positions = ((image, y, x + column, *at) for column in range(_POINTS))
            read = (read_padded(self.tensors, self.x, p, self.filter.input_zp) for p in positions)
            values = [b.let(self.tensors.ranges.simplify(v.cast(DType.INT16))) for v in read]
            for column, value in enumerate(_transform_input(values)):
                b.store(self.patch, (row * _POINTS + column) * channels + at[0], value)

        def down_column(column: Index, at: Position) -> None:
            points = [column + row * _POINTS for row in range(_POINTS)]
            values = [b.let(self.patch.load(point * channels + at[0])) for point in points]
            for point, value in zip(points, _transform_input(values)):
                b.store(self.inputs, point * self.input_plane + square * channels + at[0], value)

        for one_pass in (along_row, down_column):
            with b.loop(_POINTS, unroll=False) as line:
                sweep(self.vectors, self.x.shape[3:], partial(one_pass, line), unrolled=2)

    def _transform_weight_row(self, block: Index, row: Index) -> None:
        """Transform one row of the 6x6 points, for every pair of channels in the block.

        This is `_transform_weights` for a row that varies, which keeps the code small.
        """
        b, size, lanes = self.builder, 2 * self.block_size, 2 * self.isa.lanes
        at = b.let(b.constant(_INNER_POINTS).load(row))

        def at_an_end(tap: Callable[[Index | int], Expr]) -> Expr:
            return tap(row.at_most(1) * 2) * 6

        def by_horner(tap: Callable[[Index | int], Expr]) -> Expr:
            return (tap(2) * at + tap(1)) * at + tap(0)

        def read(start: Index, y: Index | int) -> Expr:
            return self.packed.load(start + y * 3 * size).cast(DType.INT16)

        for applies, down in ((at.eq(0), at_an_end), (~at.eq(0), by_horner)):
            with (
                b.when(applies),
                self.tensors.loops((self.depth, size // lanes), unroll=False) as (k, vector),
                self.vectors.over(lanes) as lane,
            ):
                start = (block * self.depth + k) * 9 * size + vector * lanes + lane
                columns = [b.let(down(partial(read, start + x * size))) for x in range(3)]
                for column, value in enumerate(_transform_weights(columns)):
                    place = (k + column * self.depth) * size + vector * lanes + lane
                    b.store(self.weights, place, value)

    def _multiply(self, block: Index, point: Index, tile: Index) -> None:
        b, size = self.builder, self.block_size
        squares = [tile * self.tile_squares + at for at in range(self.tile_squares)]
        starts = [point * self.input_plane + square * self.channels for square in squares]
        plane = block * _POINTS**2 + point if self.is_transformed else point % _POINTS
        steps = ceil_div(self.squares_per_block, self.tile_squares) * self.depth
        with self.vectors.over(size) as lane:

            def weight(k: Index) -> Expr:
                if self.is_transformed and self.weights.size * 2 > CACHED_WEIGHTS:
                    following = (plane + 1) * self.channels * size
                    step = tile * self.depth + k
                    self.fetch_share(self.weights, following, self.channels * size, step, steps)
                at = (plane * self.depth + k) * size + lane
                return self.weights.load(at * 2, dtype=DType.INT32)

            totals = [b.let(self.zero) for _ in squares]
            self.ukernel.add_run(b, totals, self.inputs, starts, self.depth, weight)
            for square, total in zip(squares, totals):
                b.store(self.sums, point * self.sum_plane + square * size + lane, total)

    def _finish_square(self, corner: Position, square: Index, count: int) -> None:
        b, size, (image, y, x, first) = self.builder, self.block_size, corner
        rows, lanes = b.local(DType.INT32, _SIDE * _POINTS * size), self.isa.lanes
        with (
            self.tensors.loops((_POINTS, size // lanes), unroll=False) as (column, vector),
            self.vectors.over(lanes) as lane,
        ):
            lane += vector * lanes
            start = column * self.sum_plane + square * size + lane
            points = range(0, _POINTS**2 * self.sum_plane, _POINTS * self.sum_plane)
            values = [b.let(self.sums.load(start + point)) for point in points]
            for number, value in enumerate(_transform_sums(values)):
                b.store(rows, (column + number * _POINTS) * size + lane, value)

        def totals(row: Index, pixels: int, lane: Index) -> list[Expr]:
            start = row * _POINTS * size + lane
            values = [b.let(rows.load(start + column * size)) for column in range(_POINTS)]
            exact = ((total * _INVERSE_OF_9) >> _TWOS for total in _transform_sums(values)[:pixels])
            return [total + self.initial(first + lane) for total in exact]

        if varies(self.width):
            left = (self.width - x).at_most(_SIDE).expr
            cases = [(left.eq(pixels), pixels) for pixels in range(_SIDE, 0, -1)]
        else:
            whole = self.width - self.width % _SIDE
            cases = [(x.expr < whole, _SIDE), (x.expr >= whole, self.width - whole)]
        for inside, pixels in cases:
            if pixels and not surely_le(self.width, pixels - 1):
                with b.when(inside), b.loop((self.height - y).at_most(_SIDE), unroll=False) as row:
                    pixel = (y + row).at_most(self.height - 1), x.at_most(self.width - pixels)
                    position = partial(_position, (image, *pixel, first))
                    self.finish(count, partial(totals, row, pixels), position, by_vector=True)


def _position(start: Position, pixel: Index, lane: Index) -> Position:
    return *start[:2], start[2] + pixel, start[3] + lane
