"""The schedule for every group that has no better one: its plain form, in vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator

from samebits import tosa
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.rows import reduces_last_axis
from samebits.codegen.cpu.sweep import MAX_CUTS, sweep, vectors_for
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Position, flatten, unflatten
from samebits.codegen.loop_ir.loops import Builder, Kernel
from samebits.codegen.operators.elements import Elements
from samebits.codegen.operators.plain import operations
from samebits.ir import Shape
from samebits.ir.sizes import is_zero, surely_same, typical

_BYTES_PER_CYCLE = 8  # from the cache of another core


def vectorized_kernels(group: Group, isa: Isa) -> list[Kernel]:
    return [_kernel(group, isa, *box) for box in _boxes(group)]


def _kernel(group: Group, isa: Isa, origin: Shape, shape: Shape) -> Kernel:
    """The lanes run across the outputs, or else along a reduced last axis."""
    b, output, anchor = Builder(), group.root.output, group.anchor
    tensors, vectors = Elements(b, group, isa.intrinsics), vectors_for(b, isa)

    def store(inside: Position) -> None:
        at = tuple(index + start for index, start in zip(inside, origin))
        b.store(b.tensor(output), flatten(at, output.shape), tensors.result(at))

    if reduces_last_axis(anchor):
        tensors.along_reduction = vectors
        with b.work(math.prod(shape)) as item:
            store(unflatten(item, shape))
    else:
        sweep(vectors, shape, store, as_work=True)
    # Even a light pass is worth sharing, if each thread then keeps its part in its own cache.
    largest = max(typical(x.type.nbytes) for x in (output, *(anchor.inputs[:1] if anchor else ())))
    cycles = operations(group) / isa.lanes + largest / _BYTES_PER_CYCLE
    b.kernel.cost = cycles * typical(math.prod(shape)) / typical(output.type.size)
    return b.kernel


def _boxes(group: Group) -> Iterator[tuple[Shape, Shape]]:
    """The origin and shape of each part of the result that gets a kernel of its own.

    Where a CONCAT joins whole rows, the parts need no test for which operand to read.
    """
    shape = group.root.output.shape
    for node in () if group.anchor else group.nodes:
        if isinstance(node.op, tosa.Concat) and surely_same(node.output.shape, shape):
            has_rows = typical(math.prod(shape[(axis := node.op.axis) + 1 :])) > 1
            if has_rows or len(node.inputs) > MAX_CUTS:
                origin = [0] * len(shape)
                for part in node.inputs:
                    if not is_zero(part.type.size):
                        yield tuple(origin), part.shape
                    origin[axis] += part.shape[axis]
                return
    yield (0,) * len(shape), shape
