"""The one operator that can stop a run.

Every other operator has a result for any operand. Where a model's format calls some values errors,
its reader puts a `Check` on the operand, and the back ends need to know no more than that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from samebits.errors import CheckError, Requirement, require
from samebits.ir import Array, Graph, Node, Op, TensorType, Value
from samebits.ir.regions import contains, map_regions
from samebits.ir.rewrite import rebuild
from samebits.numerics.evaluate import compute
from samebits.numerics.scalar import Expr, Operand


@dataclass(frozen=True)
class Check(Op):
    """An extension that returns `x`, after checking each element of `tested`.

    The first invalid element is reported. Like any node, a check runs only if something
    needs its result, and only when its region runs.
    """

    NAME: ClassVar = "check"
    SERVES_EMPTY: ClassVar = True
    requirement: Requirement

    def required(self, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        return ()

    def is_broken_by(self, element: Expr, bound: Callable[[int], Operand] = int) -> Expr:
        """`bound` makes an operand of each of the two bounds, which may be sizes that vary."""
        *_, low, high, excluded = self.requirement
        outside = (element < bound(low)) | (element > bound(high))
        return outside if excluded is None else outside | element.eq(excluded)

    def failure(self, tested: Array) -> CheckError | None:
        broken = tested[compute(self.is_broken_by, tested)]
        return CheckError(self.requirement, int(broken[0])) if broken.size else None

    def passes(self, values: Array) -> bool:
        """Unlike `failure`, this only compares the bounds, and so leaves them free to vary."""
        *_, low, high, excluded = self.requirement
        if values.dtype == object:
            return all(low <= x <= high and x != excluded for x in values.flat)
        inside = low <= int(values.min()) and int(values.max()) <= high
        return inside and (excluded is None or excluded not in values)

    def evaluate_sizes(self, node: Node, *operands: Array) -> Array | None:
        return operands[0] if self.passes(operands[1]) else None

    def infer(self, x: TensorType, tested: TensorType) -> TensorType:
        require(tested.dtype.is_integer, "only integers can be tested")
        return x

    def evaluate(self, x: Array, tested: Array) -> Array:
        if error := self.failure(tested):
            raise error
        return x

    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> list[Value] | None:
        """A failing check stays, since it may be in a branch that never runs."""
        x, tested = inputs
        if tested.literal is None:
            return super().fold(inputs, results)
        return [x] if not tested.literal.size or self.passes(tested.literal) else None


def may_fail(node: Node) -> bool:
    """Whether the node is a check, or has one in a region."""
    return contains(node, Check)


def without_checks(graph: Graph) -> Graph:
    """A graph with the same results for every input that `graph` accepts."""

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(node.op, Check):
            return inputs[:1]
        return map_regions(node.op, without_checks).apply(*inputs)

    return rebuild(graph, translate) if any(map(may_fail, graph.nodes)) else graph
