"""Kernels of the operators whose positions come from data."""

from __future__ import annotations

import math

from samebits import tosa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, Position, flatten, unflatten
from samebits.codegen.loop_ir.loops import Builder, Kernel
from samebits.codegen.operators.elements import Elements, element
from samebits.codegen.operators.plain import operations, whole_kernels
from samebits.ir import Node
from samebits.ir.sizes import common_factor, typical
from samebits.numerics.scalar import Expr, const
from samebits.passes.state import Append

_MAX_RUN = 64  # neighbouring channels in one work item
_COPIED_PER_CYCLE = 8


@element.register
def _dynamic_slice(op: tosa.DynamicSlice, tensors: Elements, node: Node, at: Position) -> Expr:
    x, starts = node.inputs
    position = [
        index + Index.within(tensors.read(starts, [axis]), x.shape[axis] - op.size[axis] + 1)
        for axis, index in enumerate(at)
    ]
    return tensors.read(x, position)


@whole_kernels.register
def _scatter(op: tosa.Scatter, group: Group) -> list[Kernel]:
    """A work item owns a few channels of every row, so equal indices never race."""
    (values, indices, updates), b = group.root.inputs, Builder()
    tensors, result = Elements(b, group), b.tensor(group.root.output)
    batches, rows, channels = values.shape
    run = common_factor(channels, _MAX_RUN)
    with b.work(batches * channels // run) as item:
        batch, block = unflatten(item, (batches, channels // run))
        if not group.in_place:
            with tensors.loops((rows, run)) as (row, lane):
                at = (batch, row, block * run + lane)
                b.store(result, flatten(at, values.shape), tensors.read(values, at))
        with b.loop(indices.shape[1]) as update:
            row = Index.within(b.let(tensors.read(indices, (batch, update))), rows)
            with b.loop(run) as lane:
                offset = flatten((batch, row, block * run + lane), values.shape)
                new = tensors.read(updates, (batch, update, block * run + lane))
                b.store(result, offset, op.combine(result.load(offset), new))
    b.kernel.cost = operations(group)
    return [b.kernel]


@whole_kernels.register
def _append(op: Append, group: Group) -> list[Kernel]:
    """A work item has all the positions of one head, which are consecutive in memory."""
    (buffer, new, *starts), b = group.root.inputs, Builder()
    tensors, result = Elements(b, group), b.tensor(group.root.output)
    outer, row = buffer.shape[: op.axis], math.prod(buffer.shape[op.axis + 1 :])
    count = new.shape[op.axis]
    with b.work(math.prod(outer)) as item:
        first, start = item * (buffer.shape[op.axis] * row), Index.of(op.kept)
        if not group.in_place:
            with b.loop(op.kept * row) as at:
                b.store(result, first + at, b.tensor(buffer).load(first + at))
        for given in starts:
            wanted = b.let(tensors.read(given, unflatten(item, outer)[:1]))
            start = Index.within(wanted, op.length - count + 1)
            with b.loop(op.length * row, start.at_most(op.kept) * row) as at:
                b.store(result, first + at, const(0, buffer.dtype))
        with b.loop(count * row) as at:
            b.store(result, first + start * row + at, b.tensor(new).load(item * (count * row) + at))
    b.kernel.cost = typical(new.type.size) / _COPIED_PER_CYCLE
    return [b.kernel]
