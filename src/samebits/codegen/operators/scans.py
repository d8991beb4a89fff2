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
from samebits.ir import Shape, Value
from samebits.numerics.scalar import Expr, const
from samebits.tosa.elementwise import widened
from samebits.tosa.products import accumulator_dtype

Place = Callable[[Value, Index | int], Index]
"""The offset in a tensor of a position on the current line."""


@contextmanager
def each_line(b: Builder, shape: Shape, axis: int) -> Iterator[Place]:
    others = shape[:axis] + shape[axis + 1 :]
    with b.work(math.prod(others)) as item:
        at = unflatten(item, others)
        yield lambda tensor, index: flatten((*at[:axis], index, *at[axis:]), tensor.shape)


@whole_kernels.register
def _cumulative_sum(op: tosa.CumSum, group: Group) -> list[Kernel]:
    (x,), y, b = group.root.inputs, group.root.output, Builder()
    dtype = accumulator_dtype(x.dtype)
    with each_line(b, x.shape, op.axis) as place:
        total = b.let(const(-0.0 if dtype.is_float else 0, dtype))  # -0 + x is x, even for -0
        with b.loop(x.shape[op.axis]) as index:
            b.assign(total, total + b.tensor(x).load(place(x, index)).cast(dtype))
            b.store(b.tensor(y), place(y, index), total.cast(y.dtype))
    b.kernel.cost = operations(group)
    return [b.kernel]


@whole_kernels.register
def _top_k(op: tosa.TopK, group: Group) -> list[Kernel]:
    """Insertion into the results. Most elements of a long line fail the first comparison."""
    (x,), (y, _), b = group.root.inputs, group.root.outputs, Builder()
    values, positions = map(b.tensor, group.root.outputs)

    def beats(later: Expr, earlier: Expr) -> Expr:
        low, high = (earlier, later) if op.largest else (later, earlier)
        return tosa.ArgMax(op.axis).replaces(widened(low), widened(high))

    with each_line(b, x.shape, op.axis) as place, b.loop(x.shape[op.axis]) as index:
        last = index.at_most(op.k - 1)
        new = b.let(b.tensor(x).load(place(x, index)))
        filling = index.expr < op.k
        with b.when(filling):
            b.store(values, place(y, last), new)
        with b.when(filling | beats(new, values.load(place(y, last)))):
            b.store(values, place(y, last), new)
            b.store(positions, place(y, last), index.expr)
            with b.loop(last) as step:
                upper = (last - 1 - step).clamped(op.k)
                above, below = place(y, upper), place(y, (upper + 1).clamped(op.k))
                with b.when(beats(new, values.load(above))):
                    for buffer, entry in ((values, new), (positions, index.expr)):
                        b.store(buffer, below, buffer.load(above))
                        b.store(buffer, above, entry)
    b.kernel.cost = operations(group) + y.type.size * op.k
    return [b.kernel]
