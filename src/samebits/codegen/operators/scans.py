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
_SINK_CYCLES = 8  # for each level of a heap

_Entry = list[Expr]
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

    A heap `of_ranks` is quicker, but needs int64 and scratch memory.
    """
    (x,), (y, _), b = group.root.inputs, group.root.outputs, Builder()
    top, k = Index(), Index.of(op.k)
    with each_line(b, x.shape, op.axis) as offset:
        heap = (_HeapOfRanks if of_ranks else _Heap)(b, op, group.root, offset)
        with b.loop(op.k) as slot:
            heap.put(slot, heap.entry_for(slot))
        with b.loop(op.k // 2) as iteration:
            heap.sink(heap.get(parent := op.k // 2 - 1 - iteration), parent, k)
        worst = heap.result_at(top)[0]
        with b.loop(x.shape[op.axis], op.k) as index:
            value = heap.element(index)
            low, high = map(widened, (value, worst) if op.largest else (worst, value))
            with (
                b.when(~(low <= high)),  # which spares most elements the full comparison
                b.when(heap.beats(new := heap.entry_for(index), heap.get(top))),
            ):
                heap.sink(new, top, k)
                b.assign(worst, heap.result_at(top)[0])
        with b.loop(op.k - 1) as iteration:
            displaced = heap.get(last := k - 1 - iteration)
            heap.put(last, heap.get(top))
            heap.sink(displaced, top, last)
        heap.store_results()
    levels = typical(op.k).bit_length()
    b.kernel.cost = operations(group) + _SINK_CYCLES * typical(y.type.size) * levels
    return b.kernel


class _Heap:
    """The values and the positions of one line. It lies in the results themselves."""

    def __init__(self, builder: Builder, op: tosa.TopK, node: Node, offset: Offset):
        self.builder, self.op, self.offset = builder, op, offset
        self.x, self.y = node.inputs[0], node.outputs[0]
        self.results = [builder.tensor(y) for y in node.outputs]

    def element(self, index: Index) -> Expr:
        return self.builder.tensor(self.x).load(self.offset(self.x, index))

    def entry_for(self, index: Index) -> _Entry:
        return [self.builder.let(self.element(index)), index.expr]

    def beats(self, entry: _Entry, other: _Entry) -> Expr:
        is_first = ~exceeds(self.op, other[0], entry[0]) & (entry[1] < other[1])
        return exceeds(self.op, entry[0], other[0]) | is_first

    def get(self, slot: Index) -> _Entry:
        return [self.builder.let(each.load(self.offset(self.y, slot))) for each in self.results]

    def put(self, slot: Index, entry: _Entry) -> None:
        for each, part in zip(self.results, entry):
            self.builder.store(each, self.offset(self.y, slot), part)

    def result_at(self, slot: Index) -> _Entry:
        """A value and its position."""
        return self.get(slot)

    def store_results(self) -> None:
        """They are there already."""

    def sink(self, entry: _Entry, start: Index, size: Index) -> None:
        """Put `entry` in its place, at or below `start`, among the first `size` slots."""
        b, last = self.builder, self.op.k - 1
        hole, moving = b.let(start.expr), b.let(const(True, DType.BOOL))
        levels = bounds(self.op.k)[1].bit_length() - 1
        with b.loop(levels, unroll=False), b.when(moving & (hole < (size // 2).expr)):
            left = b.named(hole * 2 + 1, 0, last)
            right = b.named(minimum(left.expr + 1, size.expr - 1), 0, last)
            first, second = self.get(left), self.get(right)
            goes_right = b.let(self.beats(first, second))
            worse = [b.let(select(goes_right, *parts)) for parts in zip(second, first)]
            b.assign(moving, self.beats(entry, worse))
            with b.when(moving):
                self.put(b.named(hole, 0, last), worse)
                b.assign(hole, left.expr + goes_right.cast(DType.INT32))
        self.put(b.named(hole, 0, last), entry)


class _HeapOfRanks(_Heap):
    """Each entry is one `_rank`, in scratch memory."""

    def __init__(self, builder: Builder, op: tosa.TopK, node: Node, offset: Offset):
        super().__init__(builder, op, node, offset)
        self.ranks = builder.scratch(DType.INT64, op.k)

    def entry_for(self, index: Index) -> _Entry:
        return [self.builder.let(_rank(self.op, *super().entry_for(index)))]

    def beats(self, entry: _Entry, other: _Entry) -> Expr:
        return entry[0] > other[0]

    def get(self, slot: Index) -> _Entry:
        return [self.builder.let(self.ranks.load(slot))]

    def put(self, slot: Index, entry: _Entry) -> None:
        self.builder.store(self.ranks, slot, entry[0])

    def result_at(self, slot: Index) -> _Entry:
        position = ~self.get(slot)[0].cast(DType.INT32) & _LAST
        return super().entry_for(self.builder.named(position, 0, self.x.shape[self.op.axis] - 1))

    def store_results(self) -> None:
        with self.builder.loop(self.op.k) as slot:
            super().put(slot, self.result_at(slot))
