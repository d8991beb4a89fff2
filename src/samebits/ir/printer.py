"""Graphs as text, for `inspect --ir` and for tests."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from samebits.ir.graph import Graph, Op, Value
from samebits.ir.regions import regions_of


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, "graph", itertools.count()))


def _attributes(op: Op) -> str:
    shown = []
    for field in fields(op):
        value = getattr(op, field.name)
        if isinstance(value, np.ndarray):
            shown.append(f"{field.name}={value.dtype}{list(value.shape)}")
        elif field.repr and not isinstance(value, Graph) and value != field.default:
            shown.append(f"{field.name}={value}")
    return f" {{{', '.join(shown)}}}" if shown else ""


def _lines(graph: Graph, title: str, numbers: Iterator[int]) -> Iterator[str]:
    names: dict[Value, str] = {}

    def define(value: Value) -> str:
        names[value] = f"%{next(numbers)}"
        return f"{names[value]}: {value.type}"

    def use(value: Value) -> str:
        if not value.is_constant:
            return names[value]
        data = value.literal
        return (
            str(data.item()) if data is not None and data.size == 1 else f"const {value.type.plain}"
        )

    yield f"{title}:"
    for name, value in graph.inputs.items():
        yield f"  {define(value)} = input {json.dumps(name)}"
    for state in graph.states:
        yield f"  {define(state.value)} = state {json.dumps(state.name)}"
    for node in graph.nodes:
        call = f"{node.op.name}({', '.join(map(use, node.inputs))}){_attributes(node.op)}"
        origin = f"  # {', '.join(map(json.dumps, node.sources))}" if node.sources else ""
        yield f"  {', '.join(map(define, node.outputs))} = {call}{origin}"
        for name, region in regions_of(node.op).items():
            yield from (f"    {line}" for line in _lines(region, name, numbers))
    for name, value in graph.outputs.items():
        yield f"  output {json.dumps(name)} = {use(value)}"
    for state in graph.states:
        yield f"  state {json.dumps(state.name)} = {use(state.update)}"
