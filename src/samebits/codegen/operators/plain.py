"""Kernels as plain loops over their elements, for any processor."""

from __future__ import annotations

import math
from functools import singledispatch

from samebits import tosa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import flatten, unflatten
from samebits.codegen.loop_ir.loops import Builder, Kernel
from samebits.codegen.operators.elements import Elements
from samebits.errors import UnsupportedError
from samebits.ir import Node, Op, Shape
from samebits.ir.sizes import typical

Contraction = tosa.Conv | tosa.DepthwiseConv | tosa.MatMul
"""The dot products that every target computes in tiles, if their operands suit it."""


def multiply_adds(node: Node) -> int:
    """How many multiply-adds a node takes, which is zero unless it is made of dot products."""
    match node.op:
        case tosa.Conv() | tosa.DepthwiseConv():
            return math.prod(node.output.shape[:-1]) * node.inputs[1].type.size
        case tosa.MatMul():
            return node.output.type.size * node.inputs[0].shape[2]
        case tosa.PackedMatMul():
            return node.output.type.size * node.inputs[0].shape[-1]
    return 0


def operations(group: Group) -> int:
    """A rough count of the group's scalar operations, at typical sizes."""
    tensors = ((*node.inputs, *node.outputs) for node in group.nodes)
    sizes = (max(typical(x.type.size) for x in each) for each in tensors)
    return sum(sizes) + typical(sum(map(multiply_adds, group.nodes)))


def element_kernel(group: Group, inner_axes: int) -> Kernel:
    """Each work item loops over the last `inner_axes` axes of the result."""
    builder, output = Builder(), group.root.output
    tensors = Elements(builder, group)
    split = max(output.rank - inner_axes, 0)
    outer: Shape = output.shape[:split]
    with builder.work(math.prod(outer)) as item, tensors.loops(output.shape[split:]) as inner:
        at = (*unflatten(item, outer), *inner)
        builder.store(builder.tensor(output), flatten(at, output.shape), tensors.result(at))
    builder.kernel.cost = operations(group)
    return builder.kernel


@singledispatch
def whole_kernels(op: Op, group: Group) -> list[Kernel]:
    """The kernels of an operator that has no `element`, such as one with several results.

    Such a node is alone in its group, and all its operands are in memory.
    """
    raise UnsupportedError(f"{op.name} has no compiled form. Use the reference back end.")
