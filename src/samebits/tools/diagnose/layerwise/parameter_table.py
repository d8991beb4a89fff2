"""Listing the parameters of a layer in both files, and how they differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from samebits.ir import Graph
from samebits.layers import UNBOUNDED
from samebits.tools.diagnose.graph.dequantized import ConstantOperand
from samebits.tools.diagnose.graph.node_matching import matching_node, same_values
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.report.text import first_numbers
from samebits.tosa import Window


def _constant_rows(name: str, constant: ConstantOperand) -> Iterator[tuple[str, str]]:
    origin = constant.origin
    yield name, f"{origin.dtype}{list(constant.values.shape)}"
    yield f"{name}: values", first_numbers(constant.values)
    if origin.quantization:
        if origin.data is not None:
            yield f"{name}: stored", first_numbers(origin.data)
        yield f"{name}: scales", first_numbers(np.array(origin.quantization.scales))
        yield f"{name}: zero points", first_numbers(np.unique(origin.quantization.zero_points))


def _rows(subgraph: Subgraph, node: EditableNode) -> Iterator[tuple[str, str]]:
    yield "operators", ", ".join(other.op.name for other in subgraph.nodes if not other.is_view)
    yield "input", str(node.inputs[0].type)
    yield "output", str(node.output.type)
    yield "clamp", "none" if (clamp := node.clamp(False)) == UNBOUNDED else str(clamp)
    for attribute in fields(node.op):
        value = getattr(node.op, attribute.name)
        if isinstance(value, Window):
            yield from ((part.name, str(getattr(value, part.name))) for part in fields(value))
        elif attribute.name not in ("output", "activation"):
            if not isinstance(value, Graph | np.ndarray):
                yield attribute.name.replace("_", " "), str(value)
    names = {1: "weights", 2: "bias"} if node.is_linear else {}
    for at, constant in node.constants.items():
        yield from _constant_rows(names.get(at, f"operand {at}"), constant)


def side_by_side(
    a: Subgraph, a_node: EditableNode | None, b: Subgraph, b_node: EditableNode | None
) -> tuple[tuple[str, str, str], ...]:
    mine, theirs = (dict(_rows(x, node)) if node else {} for x, node in ((a, a_node), (b, b_node)))
    return tuple((name, mine.get(name, ""), theirs.get(name, "")) for name in mine | theirs)


def _what_differs(a: Subgraph, mine: EditableNode, b: Subgraph, theirs: EditableNode) -> list[str]:
    skipped = ("operators", "input", "output", "weights", "bias", "operand")
    rows = (row for row in side_by_side(a, mine, b, theirs) if not row[0].startswith(skipped))
    found = [f"the {name} ({x} against {y})" for name, x, y in rows if x != y]
    names = {1: "the weights", 2: "the bias"} if mine.is_linear else {}
    for at, constant in mine.constants.items():
        if at not in theirs.constants or not same_values(constant, theirs.constants[at]):
            found.append(names.get(at, f"constant operand {at}"))
    return found


def first_difference(a: Subgraph, b: Subgraph) -> tuple[EditableNode | None, list[str]]:
    """The first node of `a` whose parameters differ from those in `b`, and what differs."""
    working = [[x for x in subgraph.nodes if x.computes] for subgraph in (a, b)]
    names = [", ".join(node.op.name for node in nodes) or "none" for nodes in working]
    found = ["the operators ({} against {})".format(*names)] if names[0] != names[1] else []
    for mine in working[0]:
        if (theirs := matching_node(mine, a, b)) is None:
            if mine.is_anchor:
                return mine, found
        elif own := _what_differs(a, mine, b, theirs):
            return mine, found + own
    if a.output.type.size != b.output.type.size:
        found.append("the output's size")
    return a.main, found
