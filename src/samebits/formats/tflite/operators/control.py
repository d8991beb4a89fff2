"""Control flow and resource variables.

A region cannot have side effects, so the variables that it writes become extra results. Each
region is first read just to learn which those are.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial

from samebits import tosa
from samebits.errors import UnsupportedError, require, support
from samebits.formats.ops.loops import Iteration
from samebits.formats.ops.operands import constant_value
from samebits.formats.staging import DataSizeError
from samebits.formats.tflite.call import Call, Operand, Reading, reads
from samebits.formats.tflite.schema import integers, text
from samebits.formats.tflite.tensors import StoredSubgraph
from samebits.formats.tflite.variables import StateVariable, VariableTable
from samebits.ir import DType, Value

MAX_UNROLLED = 2048  # iterations


@reads("VAR_HANDLE")
def var_handle(call: Call) -> StateVariable:
    return StateVariable(text(call.option("sharedName")), text(call.option("container")))


@reads("READ_VARIABLE")
def read_variable(call: Call, variable: StateVariable) -> Value:
    return call.reading.variables.read(variable, call.results[0])


@reads("ASSIGN_VARIABLE")
def assign_variable(call: Call, variable: StateVariable, value: Value) -> list[Value]:
    call.reading.variables.write(variable, value)
    return []


@reads("CALL_ONCE")
def call_once(call: Call) -> list[Value]:
    support(len(call.reading.callers) == 1, "a place inside a branch or a loop")
    initialize(call.reading, call.option("initSubgraphIndex"))
    return []


def initialize(reading: Reading, subgraph: int) -> None:
    first_run = replace(reading, variables=VariableTable({}))
    first_run.enter(subgraph, [])
    reading.variables.initialize(first_run.variables)


@reads("STABLEHLO_COMPOSITE")
def composite(call: Call, *operands: Operand) -> list[Operand]:
    """The name is only a hint for delegates. The decomposition subgraph defines the result."""
    call.consumed |= {"name", "compositeAttributes", "compositeAttributesFormat", "version"}
    return call.reading.enter(call.option("decompositionSubgraphIndex"), operands)


def _tensors(operands: Sequence[Operand]) -> list[Value]:
    tensors = [x for x in operands if isinstance(x, Value)]
    support(len(tensors) == len(operands), "a complex tensor or a handle among its results")
    return tensors


def _condition(results: Sequence[Operand]) -> Value:
    tensors = _tensors(results)
    kinds = [(x.dtype, x.type.size) for x in tensors]
    require(kinds == [(DType.BOOL, 1)], "the condition must be one bool value")
    return tensors[0]


@reads("IF")
def if_(call: Call, condition: Value, *operands: Operand) -> Sequence[Operand]:
    reading, variables = call.reading, call.reading.variables
    indices = call.option("thenSubgraphIndex"), call.option("elseSubgraphIndex")
    if _condition([condition]).data is not None:
        return reading.enter(indices[not constant_value(condition, "a condition").item()], operands)

    changed: dict[StateVariable, Value] = {}
    types = set()
    for index in indices:
        with variables.within({}) as written:
            types.add(tuple(y.type.plain for y in _tensors(reading.enter(index, operands))))
        changed |= written
    if len(types) > 1:
        raise DataSizeError("branches whose results differ in shape")
    count = len(types.pop())

    def branch(index: int) -> list[Value]:
        with variables.within({}):
            results = _tensors(reading.enter(index, operands))
            return [*(tosa.annotate(y, None) for y in results), *(variables[v] for v in changed)]

    results = tosa.cond_if(condition, *(partial(branch, index) for index in indices))
    for variable, value in zip(changed, results[count:]):
        variables.write(variable, value)
    return results[:count]


@reads("WHILE")
def while_(call: Call, *operands: Operand) -> Sequence[Operand]:
    test, body = call.option("condSubgraphIndex"), call.option("bodySubgraphIndex")
    table = call.reading.subgraph(body)
    require(
        len(table.inputs) == len(table.outputs) == len(operands),
        "the body must take and give one tensor for each operand",
    )
    # Operands that the body returns unchanged, like weights, are not carried, so stay constant.
    carried = [
        at
        for at, x in enumerate(operands)
        if not isinstance(x, StateVariable) and table.inputs[at] != table.outputs[at]
    ]
    try:
        return _loop(call, test, body, operands, carried)
    except UnsupportedError:
        return _unrolled(call, test, body, operands)


def _loop(
    call: Call, test: int, body: int, operands: Sequence[Operand], carried: Sequence[int]
) -> list[Operand]:
    """A WHILE_LOOP. It is refused if a shape depends on the iteration."""
    reading, variables = call.reading, call.reading.variables
    initial = _tensors([operands[at] for at in carried])
    changed: dict[StateVariable, Value] = {}

    def all_operands(values: Sequence[Value]) -> list[Operand]:
        given = dict(zip(carried, values))
        return [given.get(at, x) for at, x in enumerate(operands)]

    def condition(*values: Value) -> list[Value]:
        with variables.within(dict(zip(changed, values[len(carried) :]))) as written:
            result = _condition(reading.enter(test, all_operands(values)))
        support(not written, "a condition that writes a variable")
        return [result]

    def iteration(*values: Value) -> list[Value]:
        with variables.within(dict(zip(changed, values[len(carried) :]))) as written:
            results = reading.enter(body, all_operands(values))
            stored = [variables[variable] for variable in changed]
        changed.update(written)
        support(
            all(x == y for x, y in zip(operands, results) if isinstance(x, StateVariable)),
            "a variable that is chosen while the model runs",
        )
        following = _tensors([results[at] for at in carried])
        support(
            [y.type.plain for y in following] == [x.type.plain for x in initial],
            "a tensor that changes its shape",
        )
        return [*map(tosa.annotate, following, (x.quantization for x in initial)), *stored]

    # Repeat until no new variable is written. A carried variable is no longer a constant, so a
    # branch that depends on it may now be read, and write another.
    start = None
    while start is None or len(start) < len(initial) + len(changed):
        start = [*initial, *(variables[variable] for variable in changed)]
        condition(*(Value(x.type) for x in start))
        iteration(*(Value(x.type) for x in start))
    results = tosa.while_loop(condition, iteration, start)
    for variable, value in zip(changed, results[len(carried) :]):
        variables.write(variable, value)
    return all_operands(results)


def _unrolled(call: Call, test: int, body: int, operands: Sequence[Operand]) -> Sequence[Operand]:
    """Read the body once for each iteration, so that shapes may differ between them."""

    def iteration(reading: Reading, _: int, carried: Sequence[Operand]) -> Sequence[Operand] | None:
        condition = _condition(reading.enter(test, carried))
        following = None
        if condition.data is None or condition.data.item():
            following = reading.enter(body, carried)  # first, to report what it cannot read
        constant_value(condition, "shapes that change in each iteration, and a trip count")
        return following

    def condition_only() -> Iteration[Sequence[Operand]] | None:
        subgraphs = list(call.reading.subgraphs)
        if any(map(_has_variables, subgraphs)):  # they carry values out of sight
            return None
        subgraphs[body] = part = _condition_slice(subgraphs[body], subgraphs[test])
        is_brief = 2 * len(part.operators) <= len(call.reading.subgraph(body).operators)
        return partial(iteration, replace(call.reading, subgraphs=subgraphs)) if is_brief else None

    whole = partial(iteration, call.reading)
    return call.reading.budget.unroll(whole, operands, MAX_UNROLLED, None, condition_only)


def _has_variables(subgraph: StoredSubgraph) -> bool:
    tensors = map(subgraph.variable, range(len(subgraph.names)))
    return "VAR_HANDLE" in map(subgraph.kind_of, subgraph.operators) or any(tensors)


def _condition_slice(body: StoredSubgraph, test: StoredSubgraph) -> StoredSubgraph:
    """The body, cut down to what decides the test. Other operands pass through unchanged."""
    tested = {*test.outputs, *(at for table in test.operators for at in integers(table.inputs))}
    carried = dict(zip(body.inputs, body.outputs))
    needed: set[int] = set()
    used, part = {x for x, at in zip(body.inputs, test.inputs) if at in tested}, copy(body)
    part.operators = []
    while more := used.intersection(carried) - needed:
        needed |= more
        used, part.operators = {carried[at] for at in needed}, []
        for table in reversed(body.operators):
            if used.intersection(integers(table.outputs)):
                used.update(integers(table.inputs))
                part.operators.insert(0, table)
    part.outputs = tuple(carried[at] if at in needed else at for at in body.inputs)
    return part
