"""Kernels that walk along one axis. Each line along it is a work item."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from samebits import tosa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, Position, flatten, unflatten
from samebits.codegen.loop_ir.loops import Builder, Kernel
from samebits.codegen.operators.plain import operations, whole_kernels
from samebits.ir import DType, Node, Shape, Value
from samebits.ir.sizes import bounds, typical
from samebits.numerics.scalar import Expr, const, minimum, select
from samebits.tosa.elementwise import widened
from samebits.tosa.products import accumulator_dtype

_LAST = DType.INT32.max

Entry = list[Expr]
"""A value and its position, or the rank that stands for both."""
Offset = Callable[[Value, Index | int], Index]
"""The offset in a tensor of a position on the current line."""


def other_axes(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def offset_on_line(line: Position, axis: int, tensor: Value, index: Index | int) -> Index:
    return flatten((*line[:axis], index, *line[axis:]), tensor.shape)


@contextmanager
def each_line(b: Builder, shape: Shape, axis: int) -> Iterator[Offset]:
    with b.work(math.prod(others := other_axes(shape, axis))) as item:
        yield partial(offset_on_line, unflatten(item, others), axis)


def add_up(b: Builder, node: Node, offset: Offset) -> None:
    """One line of a cumulative sum."""
    assert isinstance(node.op, tosa.CumSum)
    (x,), y, dtype = node.inputs, node.output, accumulator_dtype(node.output.dtype)
    total = b.let(const(-0.0 if dtype.is_float else 0, dtype))  # -0 + x is x, even for -0
    with b.loop(x.shape[node.op.axis]) as index:
        b.assign(total, total + b.tensor(x).load(offset(x, index)).cast(dtype))
        b.store(b.tensor(y), offset(y, index), total.cast(y.dtype))


@whole_kernels.register
def _cumulative_sum(op: tosa.CumSum, group: Group) -> list[Kernel]:
    with each_line(b := Builder(), group.root.output.shape, op.axis) as offset:
        add_up(b, group.root, offset)
    b.kernel.cost = operations(group)
    return [b.kernel]


def exceeds(op: tosa.TopK, x: Expr, other: Expr) -> Expr:
    """Whether `x` comes first, wherever it lies."""
    low, high = (other, x) if op.largest else (x, other)
    return tosa.ArgMax(op.axis).replaces(widened(low), widened(high))


def _rank(op: tosa.TopK, x: Expr, index: Expr) -> Expr:
    """An int64 that is greater for an element of up to 32 bits that comes earlier."""
    if x.dtype.is_float:
        bits = (widened(x) + 0).bitcast(DType.INT32)  # -0 becomes 0
        x = select(widened(x).is_nan(), _LAST, bits ^ (bits >> 31 & _LAST))
    key = x.cast(DType.INT64) + (0 if x.dtype.is_signed else DType.INT32.min)
    return (key if op.largest else ~key) << 32 | (_LAST - index).cast(DType.INT64)


@whole_kernels.register
def _top_k(op: tosa.TopK, group: Group) -> list[Kernel]:
    return [heap_kernel(op, group, of_ranks=False)]


def heap_kernel(op: tosa.TopK, group: Group, of_ranks: bool) -> Kernel:
    """The best so far are a heap with the worst of them on top, which is sorted at the end.

    It lies in the results. A heap `of_ranks` is quicker, but needs int64 and scratch memory.
    """
    (x,), (y, _), b = group.root.inputs, group.root.outputs, Builder()
    results = [b.tensor(result) for result in group.root.outputs]
    heap = [b.scratch(DType.INT64, op.k)] if of_ranks else results

    def beats(entry: Entry, other: Entry) -> Expr:
        if of_ranks:
            return entry[0] > other[0]
        is_first = ~exceeds(op, other[0], entry[0]) & (entry[1] < other[1])
        return exceeds(op, entry[0], other[0]) | is_first

    def get(slot: Index) -> Entry:
        return [b.let(each.load(slot if of_ranks else offset(y, slot))) for each in heap]

    def put(slot: Index, entry: Entry) -> None:
        for each, part in zip(heap, entry):
            b.store(each, slot if of_ranks else offset(y, slot), part)

    def read(index: Index) -> Entry:
        value = b.let(b.tensor(x).load(offset(x, index)))
        return [b.let(_rank(op, value, index.expr))] if of_ranks else [value, index.expr]

    def result_at(slot: Index) -> Entry:
        if not of_ranks:
            return get(slot)
        index = b.named(~get(slot)[0].cast(DType.INT32) & _LAST, 0, x.shape[op.axis] - 1)
        return [b.let(b.tensor(x).load(offset(x, index))), index.expr]

    def sink(entry: Entry, start: Index, size: Index) -> None:
        """Put `entry` in its place, at or below `start`, among the first `size` slots."""
        hole, moving = b.let(start.expr), b.let(const(True, DType.BOOL))
        levels = bounds(op.k)[1].bit_length() - 1
        with b.loop(levels, unroll=False), b.when(moving & (hole < (size // 2).expr)):
            left = b.named(hole * 2 + 1, 0, op.k - 1)
            right = b.named(minimum(left.expr + 1, size.expr - 1), 0, op.k - 1)
            first, second = get(left), get(right)
            goes_right = b.let(beats(first, second))
            worse = [b.let(select(goes_right, *parts)) for parts in zip(second, first)]
            b.assign(moving, beats(entry, worse))
            with b.when(moving):
                put(b.named(hole, 0, op.k - 1), worse)
                b.assign(hole, left.expr + goes_right.cast(DType.INT32))
        put(b.named(hole, 0, op.k - 1), entry)

    top, k = Index(), Index.of(op.k)
    with each_line(b, x.shape, op.axis) as offset:
        with b.loop(op.k) as slot:
            put(slot, read(slot))
        with b.loop(op.k // 2) as iteration:
            sink(get(parent := op.k // 2 - 1 - iteration), parent, k)
        worst = result_at(top)[0]
        with b.loop(x.shape[op.axis], op.k) as index:
            value = b.tensor(x).load(offset(x, index))
            low, high = map(widened, (value, worst) if op.largest else (worst, value))
            with b.when(~(low <= high)), b.when(beats(new := read(index), get(top))):
                sink(new, top, k)
                b.assign(worst, result_at(top)[0])
        with b.loop(op.k - 1) as iteration:
            displaced = get(last := k - 1 - iteration)
            put(last, get(top))
            sink(displaced, top, last)
        with b.loop(op.k if of_ranks else 0) as slot:
            for result, part in zip(results, result_at(slot)):
                b.store(result, offset(y, slot), part)
    b.kernel.cost = operations(group) + 8 * typical(y.type.size) * typical(op.k).bit_length()
    return b.kernel
