"""Rewrites that work around faults in LiteRT."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samebits.formats.tflite.writer.movement import plain_slice
from samebits.ir import Graph, Node, Value
from samebits.ir.regions import regions_of
from samebits.ir.sizes import surely_le

_VIEWS = ("Annotate", "BITCAST", "RESHAPE")
_OVERWRITING = ("ADD", "DIV", "DYNAMIC_UPDATE_SLICE", "MUL", "SOFTMAX", "SUB")


def _hides_readers(x: Value) -> bool:
    """Whether `x` has one reader, but is a view of a tensor that has others."""
    if x.shared:
        return False
    while x.op and x.op.name in _VIEWS:
        x = x.operands[0]
        if x.shared and x.op and x.op.name in _VIEWS + _OVERWRITING:
            return True
    return False


def copy_before_overwriting(node: Node) -> Sequence[Value] | None:
    """Copy an operand that LiteRT would overwrite while it is still needed.

    Its planner lets a reshape share its operand's memory, and lets some operators overwrite an
    operand that nothing else reads. But in a chain of tensors that share memory, it counts the
    readers of only the first and the last.
    """
    if node.op.name not in _OVERWRITING:
        return None
    size = node.output.type.size
    copies = {
        x: plain_slice(x, (0,) * x.rank, x.shape)
        for x in node.inputs[:2]
        if _hides_readers(x) and not (surely_le(size, 1) or surely_le(x.type.size, size - 1))
    }
    return node.op.apply(*(copies.get(x, x) for x in node.inputs)) if copies else None


def pass_constant_results(node: Node) -> Sequence[Value] | None:
    """Pass the constants that a branch or loop body returns in as operands instead.

    LiteRT frees the memory of a branch's constant result, which it does not own, and crashes.
    """
    regions = regions_of(node.op)
    results = (y for region in regions.values() for y in region.results)
    given = {y: Value(y.type) for y in results if y.data is not None}
    if not given:
        return None

    def extended(name: str, region: Graph) -> Graph:
        carried = given.values() if name == "body" else ()
        results = [given.get(y, y) for y in region.results]
        return Graph.of([*region.parameters, *given.values()], [*results, *carried])

    op = replace(node.op, **{name: extended(name, region) for name, region in regions.items()})
    return op.apply(*node.inputs, *given)[: len(node.outputs)]
