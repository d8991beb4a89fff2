"""Kernels that walk along one axis. Each line along it is a work item."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from samebits import tosa
from samebits.codegen.fusion import Group
from samebits.codegen.index import Index, flatten, unflatten
from samebits.codegen.loops import Builder, Kernel
from samebits.codegen.portable import operations, whole_kernels
from samebits.ir import DType, Shape, Value
from samebits.ir.sizes import bounds, typical
from samebits.numerics.scalar import Expr, const
from samebits.tosa.elementwise import widened
from samebits.tosa.products import accumulator_dtype

Entry = list[Expr]
"""A value and its position."""
Offset = Callable[[Value, Index | int], Index]
"""The offset in a tensor of a position on the current line."""


@contextmanager
def each_line(b: Builder, shape: Shape, axis: int) -> Iterator[Offset]:
    others = shape[:axis] + shape[axis + 1 :]
    with b.work(math.prod(others)) as item:
        at = unflatten(item, others)
        yield lambda tensor, index: flatten((*at[:axis], index, *at[axis:]), tensor.shape)


@whole_kernels.register
def _cumulative_sum(op: tosa.CumSum, group: Group) -> list[Kernel]:
    (x,), y, b = group.root.inputs, group.root.output, Builder()
    dtype = accumulator_dtype(x.dtype)
    with each_line(b, x.shape, op.axis) as offset:
        total = b.let(const(-0.0 if dtype.is_float else 0, dtype))  # -0 + x is x, even for -0
        with b.loop(x.shape[op.axis]) as index:
            b.assign(total, total + b.tensor(x).load(offset(x, index)).cast(dtype))
            b.store(b.tensor(y), offset(y, index), total.cast(y.dtype))
    b.kernel.cost = operations(group)
    return [b.kernel]


@whole_kernels.register
def _top_k(op: tosa.TopK, group: Group) -> list[Kernel]:
    """The results are kept as a heap with the worst of them on top, and sorted at the end."""
    (x,), (y, _), b = group.root.inputs, group.root.outputs, Builder()
    results = [b.tensor(result) for result in group.root.outputs]

    def beats(entry: Entry, other: Entry) -> Expr:
        low, high = (other[0], entry[0]) if op.largest else (entry[0], other[0])
        exceeds = tosa.ArgMax(op.axis).replaces
        return exceeds(*map(widened, (low, high))) | (
            ~exceeds(*map(widened, (high, low))) & (entry[1] < other[1])
        )

    def get(slot: Index) -> Entry:
        return [b.let(result.load(offset(y, slot))) for result in results]

    def put(slot: Index, entry: Entry) -> None:
        for result, part in zip(results, entry):
            b.store(result, offset(y, slot), part)

    def sink(entry: Entry, start: Index, size: Index) -> None:
        """Put `entry` in its place, at or below `start`, among the first `size` slots."""
        hole, moving = b.let(start.expr), b.let(const(True, DType.BOOL))
        with b.loop(bounds(op.k)[1].bit_length() - 1, unroll=False), b.when(moving):
            left, right = (Index.within(hole * 2 + n, op.k) for n in (1, 2))
            child = b.let(hole * 2 + 1)
            with b.when((child + 1 < size.expr) & beats(get(left), get(right))):
                b.assign(child, child + 1)
            worse = get(Index.within(child, op.k))
            b.assign(moving, (hole < (size // 2).expr) & beats(entry, worse))
            with b.when(moving):
                put(Index.within(hole, op.k), worse)
                b.assign(hole, child)
        put(Index.within(hole, op.k), entry)

    def read(index: Index) -> Entry:
        return [b.let(b.tensor(x).load(offset(x, index))), index.expr]

    top, k = Index(), Index.of(op.k)
    with each_line(b, x.shape, op.axis) as offset:
        with b.loop(op.k) as slot:
            put(slot, read(slot))
        with b.loop(op.k // 2) as iteration:
            sink(get(parent := op.k // 2 - 1 - iteration), parent, k)
        with b.loop(x.shape[op.axis], op.k) as index, b.when(beats(new := read(index), get(top))):
            sink(new, top, k)
        with b.loop(op.k - 1) as iteration:
            displaced = get(last := k - 1 - iteration)
            put(last, get(top))
            sink(displaced, top, last)
    b.kernel.cost = operations(group) + 8 * typical(y.type.size) * typical(op.k).bit_length()
    return [b.kernel]
