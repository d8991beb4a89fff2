"""Files with several signatures, each of which has a subgraph. They share resource variables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from samebits.content import Content
from samebits.formats.tflite.schema import integers, item, text
from samebits.formats.tflite.serialization import opened, pack
from samebits.formats.tflite.tensors import StoredSubgraph
from samebits.formats.tflite.variables import StateVariable


def with_swapped_graphs(content: Content, position: int) -> Content:
    """The same model, in which this subgraph and the first have changed places."""
    model, moved = opened(content), {0: position, position: 0}
    graphs = model.subgraphs
    graphs[0], graphs[position] = item(graphs, position, "subgraph"), graphs[0]
    for table, field in subgraph_fields(model):
        setattr(table, field, moved.get(index := getattr(table, field), index))
    return pack(model)


def subgraph_fields(model: Any) -> list[tuple[Any, str]]:
    """Each table of an opened model that refers to a subgraph, and the field that does."""
    operators = [node for graph in model.subgraphs for node in graph.operators or ()]
    options = (x for node in operators for x in (node.builtinOptions, node.builtinOptions2) if x)
    fields = ((table, field) for table in (*model.signatureDefs, *options) for field in vars(table))
    return [(table, field) for table, field in fields if field.lower().endswith("subgraphindex")]


def _options(graph: StoredSubgraph, kind: str) -> Iterable[tuple[Any, Any]]:
    return ((x, x.builtinOptions) for x in graph.operators if graph.kind_of(x) == kind)


def initializers(graphs: Iterable[StoredSubgraph]) -> list[int]:
    """The subgraphs that these run once, to give variables their first values."""
    calls = (options for graph in graphs for _, options in _options(graph, "CALL_ONCE"))
    return list(dict.fromkeys(getattr(x, "initSubgraphIndex", 0) for x in calls))


def changing_variables(graphs: Sequence[StoredSubgraph]) -> frozenset[str]:
    """The resource variables that some signature may assign."""
    skipped, names, assigned = initializers(graphs), set[str](), set[str | None]()
    for position, graph in enumerate(graphs):
        handles = {
            integers(node.outputs): StateVariable(text(x.sharedName), text(x.container)).full_name
            for node, x in _options(graph, "VAR_HANDLE")
            if hasattr(x, "sharedName")
        }
        names.update(handles.values())
        if position not in skipped:
            targets = (integers(x.inputs)[:1] for x, _ in _options(graph, "ASSIGN_VARIABLE"))
            assigned.update(map(handles.get, targets))
    # A handle that is an argument of a branch or a loop could be any variable's.
    return frozenset(names if None in assigned else names & assigned)
