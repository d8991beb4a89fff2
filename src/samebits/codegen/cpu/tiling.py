"""What the convolution schedules share: their operands, and how a tile of sums is finished."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from samebits import tosa
from samebits.codegen.cpu.dots import Dot
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.elements import Elements, accumulator_bounds
from samebits.codegen.fusion import Group
from samebits.codegen.index import Index, Position, flatten
from samebits.codegen.loops import Builder
from samebits.codegen.vectorize import Vectors
from samebits.ir import Array, DType, Node
from samebits.numerics.scalar import Expr, const, postorder

_UNROLLED_EPILOGUE = 12  # operations; a longer one loops over the tile, to keep the code small


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Filter:
    """A convolution or a matrix product, as `weights[O, KH, KW, C / groups]` less their zero point.

    A product of two computed matrices has no `weights`.
    """

    weights: Array | None
    bias: Array | None
    window: tosa.Window
    groups: int
    input_zp: int

    @staticmethod
    def of(node: Node) -> Filter | None:
        op, (x, weights, *bias) = node.op, node.inputs
        data = weights.data
        if isinstance(op, tosa.MatMul) and (data is None or len(data) > 1):
            return Filter(None, None, tosa.Window(), 1, 0) if x.dtype is DType.FLOAT32 else None
        if data is None or not data.size or not x.type.size or any(b.data is None for b in bias):
            return None

        def centred(array: Array, zero_point: int) -> Array:
            return array.astype(np.int32) - zero_point if zero_point else array

        match op:
            case tosa.MatMul():
                return Filter(
                    centred(data[0].T[:, None, None], op.b_zp), None, tosa.Window(), 1, op.a_zp
                )
            case tosa.Conv() if x.rank == 4:
                groups = op.groups
            case tosa.DepthwiseConv():
                data, groups = (
                    data.reshape(*data.shape[:2], -1, 1).transpose(2, 0, 1, 3),
                    x.shape[3],
                )
            case _:
                return None
        offsets = np.broadcast_to(np.asarray(bias[0].data), len(data))
        return Filter(centred(data, op.weight_zp), offsets, op.window, groups, op.input_zp)

    def fits_32_bits(self, x: DType) -> bool:
        """Whether no sum can overflow, which matters where the true accumulator is wider."""
        assert self.weights is not None
        sums = abs(self.weights.astype(np.int64)).reshape(len(self.weights), -1).sum(axis=1)
        return int(sums.max()) * (abs(self.input_zp) - x.min) < 2**31


class TiledKernel:
    """A kernel whose anchor's sums are built a tile at a time in registers."""

    def __init__(self, group: Group, isa: Isa, filter: Filter, dot: Dot):
        assert group.anchor is not None
        self.isa, self.filter, self.dot, self.node = isa, filter, dot, group.anchor
        self.builder = Builder()
        self.tensors = Elements(self.builder, group)
        self.vectors = Vectors(self.builder, 4 * isa.lanes, isa.natives)
        self.x, self.output = self.node.inputs[0], group.root.output
        self.padding = dot.stage(const(filter.input_zp, self.x.dtype))

        # A float bias is added last. One that wraps in 32 bits may as well be there from the start.
        self.start, self.late_bias, self.bounds = None, filter.bias, None
        if filter.weights is not None and not dot.staged.is_float:
            self.start = dot.offset(filter.weights, filter.input_zp)
            if filter.bias is not None and self.node.output.dtype is DType.INT32:
                self.start, self.late_bias = self.start + filter.bias, None
                self.bounds = accumulator_bounds(self.node)
            self.start = self.start.astype(np.int32)

    def initial(self, channel: Index) -> Expr:
        if self.start is None:
            return const(0, self.dot.lane)
        return self.builder.constant(self.start).load(channel)

    def blocks(self, index: Index, total: int, size: int) -> Iterator[tuple[Index, int]]:
        """Block `index` of `total` channels, with its length. A short last one has its own code."""
        whole, rest = divmod(total, size)
        if whole:
            with self.builder.when(index.expr < whole):
                yield index.at_most(whole - 1), size
        if rest:
            with self.builder.when(index.expr >= whole):
                yield Index.of(whole), rest

    def finish(
        self,
        count: int,
        totals: Callable[[Index], list[Expr]],
        place: Callable[[Index, Index], Position],
    ) -> None:
        """Compute and store a tile of `count` lanes.

        `totals(lane)` gives the sum for each row of the tile, and `place(row, lane)` says where in
        the result that belongs.
        """
        b, padded = self.builder, ceil_div(count, self.isa.lanes) * self.isa.lanes
        with self.vectors.over(padded) as lane:
            rows = totals(lane)
            tile = b.local(self.dot.lane, len(rows) * padded)
            for number, total in enumerate(rows):
                b.store(tile, lane + number * padded, total)

        def result(row: Index, lane: Index) -> tuple[Position, Expr]:
            at, dtype = place(row, lane), self.node.output.dtype
            total = b.let(tile.load(row * padded + lane), self.bounds)
            total = total if dtype.is_float else total.cast(dtype)
            if self.late_bias is not None:
                total += self.tensors.constant(self.late_bias, at[-1:]).cast(total.dtype)
            return at, self.tensors.result(at, total.cast(dtype))

        with b.aside():
            light = len(postorder([result(Index(), Index())[1]])) <= _UNROLLED_EPILOGUE
        with b.loop(len(rows), unroll=light) as row, self.vectors.over(count) as lane:
            at, value = result(row, lane if count > 1 else Index())
            b.store(b.tensor(self.output), flatten(at, self.output.shape), value)
