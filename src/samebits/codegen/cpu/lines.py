"""Operators that walk along one axis, with a line along it in each lane."""

from __future__ import annotations

import math
from functools import partial

from samebits import tosa
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.sweep import sweep, vectors_for
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import unflatten
from samebits.codegen.loop_ir.loops import Builder, Kernel
from samebits.codegen.loop_ir.vectorize import Vectors
from samebits.codegen.operators.plain import operations
from samebits.codegen.operators.scans import (
    add_up,
    exceeds,
    heap_kernel,
    offset_on_line,
    other_axes,
)
from samebits.ir import DType, Node
from samebits.ir.sizes import ceil_div, typical, varies
from samebits.numerics.scalar import Expr, const, select
from samebits.tosa.elementwise import widened

_MOST_INSERTED = 16  # results; each element is compared with all of them
_SELDOM = 256  # a heap is quicker if it takes fewer than one in so many elements


def line_kernel(group: Group, isa: Isa) -> Kernel | None:
    """None where the plain kernel is as good."""
    node, b = group.root, Builder()
    if not isinstance(node.op, tosa.CumSum | tosa.TopK) or isa.lanes == 1:
        return None
    vectors, x, axis = vectors_for(b, isa), node.inputs[0], node.op.axis
    others = other_axes(x.shape, axis)
    b.kernel.cost = operations(group) / isa.lanes
    if isinstance(node.op, tosa.CumSum):
        if typical(math.prod(x.shape[axis + 1 :])) == 1:
            return None
        sweep(vectors, others, lambda at: add_up(b, node, partial(offset_on_line, at, axis)), True)
        return b.kernel
    k = node.op.k
    is_few = not varies(k) and 0 < k <= _MOST_INSERTED and typical(x.shape[axis]) <= k * _SELDOM
    if not is_few or typical(math.prod(others)) < isa.lanes:
        return heap_kernel(node.op, group, of_ranks=x.dtype.size <= 4)
    _insertion_sort(vectors, node, node.op)
    b.kernel.cost += typical(x.type.size) * (1 + 3 * k / isa.lanes)
    return b.kernel


def _insertion_sort(vectors: Vectors, node: Node, op: tosa.TopK) -> None:
    """Each element goes down the list of the best so far, and pushes those that it beats along."""
    b, (x,), lanes = vectors.builder, node.inputs, vectors.lanes
    others, zero = other_axes(x.shape, op.axis), const(0, DType.INT32)
    lines, step = math.prod(others), math.prod(x.shape[op.axis + 1 :])
    blank = widened(const(0, x.dtype))
    starts = b.local(DType.INT32, lanes)
    lists = [b.local(n.dtype, op.k * lanes) for n in (blank, zero)]  # of values, and of positions
    with b.work(ceil_div(lines, lanes)) as item:
        with b.loop(lanes, unroll=False) as lane:
            at = unflatten((item * lanes + lane).at_most(lines - 1), others)
            b.store(starts, lane, offset_on_line(at, op.axis, x, 0).expr)
        with vectors.over(lanes) as lane:
            start = b.named(starts.load(lane), 0, x.type.size - 1)
            with b.loop(op.k) as slot:
                for each, nothing in zip(lists, (blank, zero)):
                    b.store(each, slot * lanes + lane, nothing)
            with b.loop(x.shape[op.axis], unroll=False) as index:
                new = b.let(widened(b.tensor(x).load(start + index * step)))
                moving: list[Expr] = [b.let(new), b.let(index.expr)]
                with b.loop(op.k) as slot:
                    held = [b.let(each.load(slot * lanes + lane)) for each in lists]
                    swaps = b.let((index.expr <= slot.expr) | exceeds(op, new, held[0]))
                    for each, old, part in zip(lists, held, moving):
                        b.store(each, slot * lanes + lane, select(swaps, part, old))
                        b.assign(part, select(swaps, old, part))
        with (
            b.loop((lines - item * lanes).at_most(lanes), unroll=False) as lane,
            b.loop(op.k) as slot,
        ):
            at = unflatten(b.named((item * lanes + lane).expr, 0, lines - 1), others)
            # The list's values have been widened, which may flush them.
            found = b.named(lists[1].load(slot * lanes + lane), 0, x.shape[op.axis] - 1)
            value = b.tensor(x).load(offset_on_line(at, op.axis, x, found))
            for y, part in zip(node.outputs, (value, found.expr)):
                b.store(b.tensor(y), offset_on_line(at, op.axis, y, slot), part)
