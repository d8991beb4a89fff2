"""Under portable floats, a dot product's operands are flushed before its kernel reads them.

So no schedule has a test in its inner loop. Weights are flushed now, and an activation usually in
the epilogue of the kernel that makes it.
"""

from __future__ import annotations

from collections.abc import Sequence

from samebits import tosa
from samebits.codegen.constants.narrow import in_memory_order
from samebits.content import row_slices
from samebits.ir import Array, DType, Graph, Node, Value
from samebits.ir.regions import map_regions
from samebits.ir.rewrite import rebuild
from samebits.numerics.scalar import LEAST_FACTOR
from samebits.tosa.products import as_factor


def with_flushed_factors(graph: Graph) -> Graph:
    done: dict[Value, Value] = {}

    def flushed(x: Value) -> Value:
        if x.dtype not in (DType.FLOAT32, DType.BFLOAT16):  # no float16 is that small
            return x
        if x not in done:
            if x.literal is not None and not _has_small(x.literal):
                done[x] = x  # and no copy, since weights can be gigabytes
            elif isinstance(x.op, tosa.Reshape | tosa.Transpose) and not x.shared:
                done[x] = x.op(flushed(x.operands[0]))
            else:
                done[x] = as_factor(x)
        return done[x]

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        for at in _factors_of(node):
            inputs[at] = flushed(inputs[at])
        op = map_regions(node.op, with_flushed_factors)
        return Node(op, inputs, [y.type for y in node.outputs]).outputs

    return rebuild(graph, translate)


def _factors_of(node: Node) -> Sequence[int]:
    """A bias is a term too. A kernel flushes packed weights, and steps, as it computes them."""
    match node.op:
        case tosa.Conv() | tosa.DepthwiseConv() | tosa.TransposeConv() | tosa.MatMul():
            return range(len(node.inputs))
        case tosa.PackedMatMul(integer=integer):
            return (4,) if integer else (0, 4)
    return ()


def _has_small(data: Array) -> bool:
    rows = in_memory_order(data)
    parts = (rows[part] for part in row_slices(rows))
    return any(x[abs(x) < LEAST_FACTOR].any() for x in parts)
