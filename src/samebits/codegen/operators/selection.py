"""Kernels that write a list whose length depends on the data."""

from __future__ import annotations

import math

from samebits import tosa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index
from samebits.codegen.loop_ir.loops import Builder, Kernel
from samebits.codegen.operators.plain import operations, whole_kernels
from samebits.ir import DType
from samebits.ir.sizes import typical
from samebits.numerics.scalar import Expr, const
from samebits.tosa.selection import overlap


@whole_kernels.register
def _positions(op: tosa.Positions, group: Group) -> list[Kernel]:
    (mask,), b = group.root.inputs, Builder()
    (size,), (positions, total) = mask.shape, map(b.tensor, group.root.outputs)
    with b.work(1):
        count = b.let(const(0, DType.INT32))
        with b.loop(size) as at:  # without a branch, which no processor could predict
            b.store(positions, b.named(count, 0, size - 1), at.expr)
            b.assign(count, count + b.tensor(mask).load(at).cast(DType.INT32))
        with b.loop(size, b.named(count, 0, size)) as at:
            b.store(positions, at, const(0, DType.INT32))
        b.store(total, 0, count)
    b.kernel.cost = operations(group)
    return [b.kernel]


@whole_kernels.register
def _concat(op: tosa.Concat, group: Group) -> list[Kernel]:
    kernels, y, start = [], group.root.output, 0
    for x in group.root.inputs:
        b, run = Builder(), math.prod(x.shape[op.axis :])
        with b.work(math.prod(y.shape[: op.axis])) as row, b.loop(run) as at:
            first = row * math.prod(y.shape[op.axis :]) + start
            b.store(b.tensor(y), first + at, b.tensor(x).load(row * run + at))
        b.kernel.cost, start = typical(x.type.size), start + run
        kernels.append(b.kernel)
    return kernels


@whole_kernels.register
def _suppress(op: tosa.Suppress, group: Group) -> list[Kernel]:
    """The remaining boxes wait at the end of the result's row, which fills from the front."""
    (_, classes, size), b = group.root.output.shape, Builder()
    boxes, scores, limit, most = map(b.tensor, group.root.inputs)
    result = b.tensor(group.root.output)
    with b.work(math.prod(group.root.output.shape[:2])) as row:
        last = row * size + size - 1

        def score(box: Expr) -> Expr:
            return scores.load(row * size + Index.within(box, size))

        def corners(box: Expr) -> list[Expr]:
            first = (row // classes * size + Index.within(box, size)) * 4
            return [b.let(boxes.load(first + n)) for n in range(4)]

        def append(box: Expr) -> None:
            b.store(result, last - Index.within(left, size), box)
            b.assign(left, left + 1)

        left = b.let(const(0, DType.INT32))
        with b.loop(size) as at, b.when(scores.load(row * size + at) > -math.inf):
            append(at.expr)
        with b.loop(size) as rank:
            best = b.let(const(-1, DType.INT32))
            with b.when((left > 0) & (rank.expr < most.load(0))):
                count, top = b.named(left, 0, size), b.let(const(-math.inf, DType.FLOAT32))
                with b.loop(count) as at, b.when(score(box := b.let(result.load(last - at))) > top):
                    b.assign(top, score(box))
                    b.assign(best, box)
                chosen = corners(best)
                b.assign(left, const(0, DType.INT32))
                with b.loop(count) as at:
                    box = b.let(result.load(last - at))
                    with b.when(~(box.eq(best) | (overlap(chosen, corners(box)) > limit.load(0)))):
                        append(box)
            b.store(result, row * size + rank, best)
    b.kernel.cost = 8 * operations(group)
    return [b.kernel]
