"""Products with packed weights. A work item sums a tile, as in `products`, and unpacks as it goes.

The weights lie a 32-bit word of each channel at a time, so that neighbouring work items' loads
coalesce. Under the integer rule, a kernel before it quantises each block of the input once.
"""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from samebits import tosa
from samebits.codegen.constants.narrow import narrowest
from samebits.codegen.constants.packing import Packing, padded, transposed
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, flatten, unflatten
from samebits.codegen.loop_ir.loops import Builder, Kernel
from samebits.codegen.loop_ir.vector_ops import call, splat
from samebits.codegen.opencl.tiles import ROWS, RUN, TiledAxis, WorkItemTile, channel_axis
from samebits.codegen.operators import packed as rule
from samebits.codegen.operators.elements import Elements, read_padded, sole_value
from samebits.ir import Array, DType, Node, TensorType, Value
from samebits.ir.sizes import ceil_div, minimum, typical, varies
from samebits.numerics.scalar import Expr, const, maximum, select

_WORD = 4  # bytes
_FEW_CHANNELS = 4  # in a tile of one row, which leaves more work items to hide the memory's latency


def has_tiles(node: Node) -> bool:
    is_packed = isinstance(node.op, tosa.PackedMatMul)
    return is_packed and all(x.literal is not None for x in node.inputs[1:4])


class PackedKernels:
    def __init__(self, group: Group):
        assert group.anchor and isinstance(group.anchor.op, tosa.PackedMatMul)
        self.group, self.node, self.op = group, group.anchor, group.anchor.op
        self.x = self.node.inputs[0]
        weights, scales, zero_points = (np.asarray(x.literal) for x in self.node.inputs[1:4])
        self.outputs, self.blocks, length = weights.shape
        self.size, self.words = self.op.block_size(weights), ceil_div(length, _WORD)
        self.rows, self.planes = math.prod(self.x.shape[:-1]), 8 // self.op.bits

        # The dot product takes signed bytes, so whole ones are stored 128 lower.
        self.lowered_by = 128 if self.op.integer and self.op.bits == 8 else 0
        stored = Packing(weights, DType.INT8 if self.lowered_by else DType.UINT8, self.lowered_by)
        self.weights = stored.then(self._by_word)
        self.scales = Packing(scales, narrowest(scales, large=0)).then(np.transpose)
        self.zero_points = Packing.of(zero_points).then(np.transpose)

        grid = self.rows, self.blocks
        self.steps = Value(TensorType(DType.INT32, (*grid, self.words, self.planes)))
        self.step_sizes = Value(TensorType(DType.FLOAT32, grid))
        self.step_sums = Value(TensorType(DType.INT32, grid))

    def _by_word(self, weights: Array) -> Array:
        words = padded(weights, 0, 0, -weights.shape[2] % _WORD).reshape(self.outputs, -1, _WORD)
        return transposed(words, 1, 0)

    def kernels(self) -> list[Kernel]:
        first = [self._quantizing()] if self.op.integer else []
        if not varies(self.rows):
            return [*first, self._product(1 if self.rows == 1 else ROWS)]
        one, many, has_many = self._product(1), self._product(ROWS), minimum(self.rows // 2, 1)
        one.work, many.work = one.work * (1 - has_many), many.work * has_many
        return [*first, one, many]

    def _quantizing(self) -> Kernel:
        """A word of `steps` has the four terms that one plane of a word of weights meets."""
        b = Builder()
        tensors = Elements(b, self.group)
        with b.work(self.rows * self.blocks) as item:
            *row, block = unflatten(item, (*self.x.shape[:-1], self.blocks))

            def activation(k: Index) -> Expr:
                x = read_padded(tensors, self.x, (*row, block * self.size + k), 0)
                return select(k.below(self.size), x.cast(DType.FLOAT32), 0)

            bits, total = b.let(const(0, DType.INT32)), b.let(const(0, DType.INT32))
            # PoCL's LLVM 15 aborts for AVX-512 if both loops unroll to the same padded load.
            with b.loop(min(self.size, self.x.shape[-1])) as k:
                b.assign(bits, maximum(bits, rule.magnitude_bits(activation(k))))
            largest = bits.bitcast(DType.FLOAT32)
            per_unit = b.let(rule.steps_per_unit(largest))
            with b.loop(self.words, unroll=False) as word, b.loop(self.planes) as plane:
                terms = ((word * _WORD + byte) * self.planes + plane for byte in range(_WORD))
                steps = [b.let(rule.steps(activation(k), per_unit)) for k in terms]
                b.assign(total, functools.reduce(operator.add, steps, total))
                fields = ((x & 255) << 8 * n for n, x in enumerate(steps))
                at = (item * self.words + word) * self.planes + plane
                b.store(b.tensor(self.steps), at, functools.reduce(operator.or_, fields))
            b.store(b.tensor(self.step_sizes), item, rule.step_size(largest))
            b.store(b.tensor(self.step_sums), item, total)
        b.kernel.cost = 4 * typical(self.x.type.size)
        return b.kernel

    def _product(self, rows: int) -> Kernel:
        channels = channel_axis(self.outputs)
        if rows == 1:
            channels = TiledAxis(self.outputs, min(channels.tile, _FEW_CHANNELS))
        tile = WorkItemTile(self.group, channels, across_rows=True, rows=rows)

        def with_bias(total: Expr, channel: Index) -> Expr:
            return total + tile.tensors.read(self.node.inputs[4], [channel]).cast(DType.FLOAT32)

        whole, rest = divmod(self.x.shape[-1], self.size)
        with tile.accumulating(with_bias) as totals:
            if self.op.integer:
                with tile.builder.loop(self.blocks, unroll=False) as block:
                    self._add_integers(tile, totals, block)
            else:
                with tile.builder.loop(whole, unroll=False) as block:
                    self._add_floats(tile, totals, block, self.size)
                if rest:
                    self._add_floats(tile, totals, Index.of(whole), rest)
        return tile.builder.kernel

    def _load(self, tile: WorkItemTile, data: Packing, row: Index, dtype: DType) -> Expr:
        """The tile's channels of one row of `data`."""
        b = tile.builder
        if data is self.zero_points and (number := sole_value(data.tensor)) is not None:
            return const(number, dtype, tile.lanes)
        table = b.constant(data, DType.UINT32 if data is self.weights else None)
        loaded = table.load(row * self.outputs + tile.channel, tile.lanes)
        return b.let(loaded.cast(dtype))

    def _add_floats(self, tile: WorkItemTile, totals: list[Expr], block: Index, terms: int) -> None:
        b, bits, per_word = tile.builder, self.op.bits, _WORD * self.planes
        zero = self._load(tile, self.zero_points, block, DType.FLOAT32)
        scale = self._load(tile, self.scales, block, DType.FLOAT32)

        def add_word(number: Index, count: int) -> None:
            word = self._load(tile, self.weights, block * self.words + number, DType.UINT32)
            for first in range(0, count, run := math.gcd(count, RUN)):
                k = block * self.size + number * per_word + first
                places = ((*tile.position(row)[:-1], k) for row in range(len(totals)))
                inputs = [b.let(tile.load(self.x, at, run).cast(DType.FLOAT32)) for at in places]
                for n in range(run):
                    stored = word >> (first + n) * bits & (1 << bits) - 1
                    weight = b.let(rule.real_weight(stored, zero, scale, self.x.dtype))
                    for total, x in zip(totals, inputs):
                        tile.add(total, splat(x, tile.lanes, n), weight)

        with b.loop(terms // per_word, unroll=False) as number:
            add_word(number, per_word)
        if terms % per_word:
            add_word(Index.of(terms // per_word), terms % per_word)

    def _add_integers(self, tile: WorkItemTile, totals: list[Expr], block: Index) -> None:
        b, bits, lanes = tile.builder, self.op.bits, tile.lanes
        rows = (flatten(tile.position(n)[:-1], self.x.shape[:-1]) for n in range(len(totals)))
        places = [row * self.blocks + block for row in rows]

        def of_row(tensor: Value, at: Index) -> Expr:
            return splat(b.let(b.tensor(tensor).load(at)), lanes)

        offset = self.lowered_by - self._load(tile, self.zero_points, block, DType.INT32)
        dots = [b.let(offset * of_row(self.step_sums, at)) for at in places]
        with b.loop(self.words, unroll=False) as number:
            word = self._load(tile, self.weights, block * self.words + number, DType.UINT32)
            for plane in range(self.planes):
                mask = 0x01010101 * ((1 << bits) - 1)
                weights = b.let((word >> plane * bits & mask).bitcast(DType.INT32))
                for dot, at in zip(dots, places):
                    place = (at * self.words + number) * self.planes + plane
                    quads = b.let(b.tensor(self.steps).load(place)), weights
                    b.assign(dot, dot + call(f"dot{lanes}", DType.INT32, *quads, lanes=lanes))
        scale = self._load(tile, self.scales, block, DType.FLOAT32)
        for total, dot, at in zip(totals, dots, places):
            b.assign(total, rule.add_block(total, dot, scale, of_row(self.step_sizes, at)))
