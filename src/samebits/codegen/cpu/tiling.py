"""What the convolution schedules share: their outer loops, and how a tile of sums is finished."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np

from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.microkernels import Microkernel
from samebits.codegen.cpu.sweep import cuts, sweep, vectors_for
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Counter, Index, Position, flatten
from samebits.codegen.loop_ir.loops import (
    ALIGNMENT,
    Buffer,
    Builder,
    RowBlock,
    aligned,
    expressions,
)
from samebits.codegen.operators.elements import Elements, accumulator_bounds
from samebits.ir import DType
from samebits.ir.sizes import ceil_div, hint, typical, varies
from samebits.numerics.scalar import Expr, add_term, const, postorder

PackInput = Callable[[RowBlock], None]

_FEW_ROWS, _FEW_ITEMS = 100, 4  # too few to share evenly between threads
_UNROLLED_EPILOGUE = 24  # operations; a longer one loops over the tile, to keep the code small
_LOOPED_EPILOGUE = 48  # a longer one also loops over the channels of a wide tile


class TiledKernel:
    """A kernel whose anchor's sums are built a tile at a time in registers."""

    block_size: int  # of channels
    weight_growth = 1  # how many times larger the weights are, as the tiles read them

    def __init__(
        self, group: Group, isa: Isa, filter: Filter, ukernel: Microkernel, b: Builder | None = None
    ):
        assert group.anchor is not None
        self.isa, self.filter, self.ukernel, self.node = isa, filter, ukernel, group.anchor
        self.builder = b or Builder()
        self.tensors = Elements(self.builder, group, isa.intrinsics)
        self.vectors = vectors_for(self.builder, isa)
        self.x, self.output = self.node.inputs[0], group.root.output
        self.x_is_stored = self.x.node not in group.nodes  # and not computed where it is read
        self.zero = const(0, ukernel.lane)

        # A float bias is added last, since the order changes the rounding. An int32 bias wraps, so
        # it can be the sum's initial value.
        self.start, self.late_bias, self.bounds = None, filter.bias, None
        if filter.weights is not None and not ukernel.input_type.is_float:
            self.start = ukernel.offset(filter.weights, filter.input_zp)
            if filter.bias is not None and self.node.output.dtype is DType.INT32:
                self.start, self.late_bias = self.start + filter.bias, None
                self.bounds = accumulator_bounds(self.node)
            self.start = self.start.astype(np.int32)

    def put(self, at: Position, value: Expr) -> None:
        self.builder.store(self.builder.tensor(self.output), flatten(at, self.output.shape), value)

    def initial(self, channel: Index) -> Expr:
        return self.zero if self.start is None else self.builder.constant(self.start).load(channel)

    def fill(self, buffer: Buffer, start: Index, count: int, value: Expr) -> None:
        sweep(self.vectors, [count], lambda at: self.builder.store(buffer, start + at[0], value))

    def fetch_share(
        self,
        buffer: Buffer,
        start: Index,
        size: int,
        step: Index,
        steps: int,
        is_near: bool = False,
    ) -> None:
        """Prefetch `size` elements from `start` on, a share of them in each of a loop's `steps`."""
        each, line = ceil_div(size, steps), ALIGNMENT // buffer.dtype.size
        with self.builder.loop(ceil_div(typical(each), line)) as number:
            self.builder.prefetch(buffer, start + step * each + number * line, is_near)

    def items(
        self, images: int, rows: int, most: int, blocks: int, pack_input: PackInput | None = None
    ) -> Iterator[tuple[RowBlock, Index]]:
        """The loops over blocks of at most `most` rows, and inside them over blocks of channels.

        Threads share out the rows, so that each keeps its part of the image from one layer to the
        next. They share out the channels instead if there are few rows, or the weights are larger
        than the activations.
        """
        b, weights, items = self.builder, hint(self.node.inputs[1].type.size), hint(images * rows)
        few_rows = hint(math.prod(self.output.shape[:-1])) < _FEW_ROWS or items < _FEW_ITEMS
        heavy = weights * self.weight_growth > hint(self.x.type.size + self.output.type.size)
        fewest = min(typical(images * rows), _FEW_ITEMS)
        by_channel = (few_rows or heavy) and hint(blocks) >= fewest
        row_blocks = ceil_div(rows, most)
        most = ceil_div(rows, row_blocks)
        with ExitStack() as stack:
            if by_channel:
                image = stack.enter_context(b.loop(images, unroll=False))
                first = stack.enter_context(b.loop(row_blocks, unroll=False)) * most
                row_block = RowBlock(image, first, (rows - first).at_most(most))
            else:
                row_block = stack.enter_context(b.work_in_row_blocks(images, rows, most))
            if pack_input:
                pack_input(row_block)
            with b.work(blocks) if by_channel else b.loop(blocks, unroll=False) as block:
                yield row_block, block

    def blocks(self, index: Index, total: int, size: int) -> Iterator[tuple[Index, int]]:
        """Block `index` of `total` channels, with its length.

        A short last block gets its own code. So does each side of a PAD or a CONCAT in the
        epilogue.
        """
        if varies(total):
            b, last = self.builder, (total - 1) // size
            with b.when(index.below(last)):
                yield b.named(index.expr, 0, last - 1), size
            with b.when(~index.below(last)):
                yield Index.of(last), total - last * size
            return
        counters = [Counter(0, extent - 1) for extent in self.output.shape]
        with self.builder.aside() as probe:
            total_here = self.builder.let(const(0, self.node.output.dtype))
            self.builder.let(self.tensors.result(tuple(map(Index.of, counters)), total_here))
        inside = cuts(counters[-1], probe) if total == self.output.shape[-1] else []
        inside = [cut for cut in inside if not varies(cut)]
        ends = {edge for cut in [*inside, total] for edge in (cut // size, ceil_div(cut, size))}
        for first, stop in itertools.pairwise(sorted({0, *ends})):
            with self.builder.when((index - first).inside(stop - first)):
                yield index.at_least(first).at_most(stop - 1), min(size, total - first * size)

    def finish(
        self,
        count: int,
        totals: Callable[[Index], list[Expr]],
        position: Callable[[Index, Index], Position],
        is_brief: bool = False,
        by_vector: bool = False,
    ) -> None:
        """Compute a tile that is `count` lanes wide, apply the epilogue, and store it.

        `totals(lane)` gives the sum for each row of the tile, and `position(row, lane)` says where
        in the result that belongs. An epilogue that `is_brief` beside the sums gets less code.
        With `by_vector`, one vector of every row is summed before the next vector is begun.
        """
        b, lanes, dtype = self.builder, self.isa.lanes, self.node.output.dtype
        padded = self.block_size if varies(count) else aligned(count, lanes)
        width = lanes if by_vector else padded
        with b.loop(padded // width, unroll=True) as part, self.vectors.over(width) as lane:
            rows = totals(lane := part * width + lane)
            tile = b.local(self.ukernel.lane, len(rows) * padded)
            for number, total in enumerate(rows):
                b.store(tile, lane + number * padded, total)

        def store(row: Index, lane: Index) -> None:
            at, total = position(row, lane), b.let(tile.load(row * padded + lane), self.bounds)
            total = total if dtype.is_float else total.cast(dtype)
            if self.late_bias is not None:
                bias = self.tensors.constant(self.late_bias, at[-1:])
                total = add_term(total, bias.cast(total.dtype))
            self.put(at, self.tensors.result(at, total.cast(dtype)))

        with b.aside() as probe:
            if not varies(count):
                store(Index(), Index())
        operations = len(postorder(expressions(probe)))
        is_long = operations > _LOOPED_EPILOGUE and not dtype.is_float
        if varies(count) or (is_long and count > 4 * lanes):
            sweep(self.vectors, (len(rows), count), lambda at: store(*at))
            return
        light = operations <= _UNROLLED_EPILOGUE and not is_brief
        # Four registers of int32 sums narrow to one of bytes, so short rows are stored together.
        joinable = self.output.dtype.size == 1 and (count % lanes == 0 or lanes % count == 0)
        together = max(4 * lanes // count, 1) if joinable and not is_brief else 1
        iterations, rest = divmod(len(rows), together)
        with b.loop(iterations, unroll=light) as at, self.vectors.over(together * count) as lane:
            store(at * together + lane // count, lane % count)
        if rest:
            with self.vectors.over(rest * count) as lane:
                store(iterations * together + lane // count, lane % count)
