"""COND_IF and WHILE_LOOP."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from samebits.errors import require
from samebits.ir import Array, DType, Graph, Op, TensorType, Value, interpret
from samebits.ir.regions import Body, trace_regions


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _check_condition(conditions: Sequence[TensorType]) -> None:
    require(
        [(c.dtype, c.size) for c in conditions] == [(DType.BOOL, 1)],
        "the condition must be one bool value",
    )


@dataclass(frozen=True)
class ControlFlow(Op):
    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> list[Value] | None:
        return None  # a region may hold layers, and a loop may never end


@dataclass(frozen=True)
class CondIf(ControlFlow):
    """The first operand picks a region, which takes the others."""

    NAME: ClassVar = "COND_IF"
    then: Graph
    otherwise: Graph

    def infer(self, condition: TensorType, *operands: TensorType) -> list[TensorType]:
        _check_condition([condition])
        for region in (self.then, self.otherwise):
            require(_types(region.parameters) == list(operands), "a branch must take the operands")
        results = _types(self.then.results)
        require(results == _types(self.otherwise.results), "the branches must give equal types")
        return results

    def evaluate(self, condition: Array, *operands: Array) -> list[Array]:
        return interpret(self.then if condition.item() else self.otherwise, operands)


@dataclass(frozen=True)
class WhileLoop(ControlFlow):
    """Both regions take all the operands, and `body` gives the next value of each."""

    NAME: ClassVar = "WHILE_LOOP"
    condition: Graph
    body: Graph

    def infer(self, *operands: TensorType) -> list[TensorType]:
        _check_condition(_types(self.condition.results))
        for values in (self.condition.parameters, self.body.parameters, self.body.results):
            require(_types(values) == list(operands), "the carried values must keep their types")
        return list(operands)

    def evaluate(self, *operands: Array) -> list[Array]:
        carried = list(operands)
        while interpret(self.condition, carried)[0].item():
            carried = interpret(self.body, carried)
        return carried


def cond_if(condition: Value, then: Body, otherwise: Body) -> Sequence[Value]:
    """The results of `then()` or of `otherwise()`, which may use outer values freely."""
    if condition.data is not None:
        _check_condition([condition.type])
        return (then if condition.data.item() else otherwise)()
    regions, captures = trace_regions([then, otherwise], [])
    return CondIf(*regions).apply(condition, *captures)


def while_loop(condition: Body, body: Body, initial: Sequence[Value]) -> Sequence[Value]:
    """`carried = body(*carried)` while `condition(*carried)[0]`. Both may use outer values."""
    (test, iteration), captures = trace_regions([condition, body], _types(initial))
    iteration = Graph.of(iteration.parameters, [*iteration.results, *captures])
    return WhileLoop(test, iteration).apply(*initial, *captures)[: len(initial)]
