"""Writing `tosa.Check` as a lookup. No format has a check, but runtimes stop at a bad index."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from samebits import tosa
from samebits.ir import DType, Graph, Node, Op, TensorType, Value
from samebits.ir.rewrite import rewrite
from samebits.passes.checks import without_needless_checks


@dataclass(frozen=True)
class StopUnlessZero(Op):
    """`x` itself. A writer looks `index` up in a table of one row, so that 1 stops the runtime."""

    NAME: ClassVar = "stop_unless_zero"

    def infer(self, x: TensorType, index: TensorType) -> TensorType:
        return x

    def fold(self, *_: object) -> None:
        return None


def checks_as_lookups(graph: Graph) -> Graph:
    if not any(map(tosa.may_fail, graph.nodes)):
        return graph
    return rewrite(without_needless_checks(graph), {tosa.Check: [as_lookup]})


def as_lookup(node: Node) -> Value:
    assert isinstance(node.op, tosa.Check)
    x, tested = node.inputs
    *_, low, high, excluded = node.op.requirement
    row = tosa.reshape(tosa.annotate(tested, None), [-1])
    passes = [
        *([tosa.greater_equal(row, low)] if low > row.dtype.min else []),
        *([tosa.greater_equal(high, row)] if high < row.dtype.max else []),
        *([tosa.logical_not(tosa.equal(row, excluded))] if excluded is not None else []),
    ]
    all_pass = tosa.Reduce("ALL", 0)(tosa.concat(passes, 0))
    return StopUnlessZero()(x, tosa.cast(tosa.logical_not(all_pass), DType.INT32))
