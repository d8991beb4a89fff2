"""Looking back through the operators that only move or convert a tensor."""

from __future__ import annotations

from types import UnionType

from samebits import tosa
from samebits.ir import Node, Op, Value

VIEWS = tosa.Reshape | tosa.Transpose


def nodes_behind(x: Value, kinds: type[Op] | UnionType = VIEWS) -> list[Node]:
    """The chain of operators of these kinds that ends in `x`, in order of execution."""
    chain: list[Node] = []
    while x.node and isinstance(x.op, kinds):
        chain.insert(0, x.node)
        x = x.operands[0]
    return chain


def behind(x: Value, kinds: type[Op] | UnionType = VIEWS) -> Value:
    """The value from which operators of these kinds compute `x`."""
    chain = nodes_behind(x, kinds)
    return chain[0].inputs[0] if chain else x
