"""How the nodes of an ONNX graph depend on each other."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

from samebits.errors import require
from samebits.formats.onnx.protos import (
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def qualified(domain: str, operator: str) -> str:
    return f"{domain}.{operator}" if domain_of(domain) else operator


def node_name(node: NodeProto) -> str:
    """What messages call a node."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    found: dict[str, TensorProto | SparseTensorProto] = {x.name: x for x in graph.initializer}
    return found | {sparse.values.name: sparse for sparse in graph.sparse_initializer}


def dense_constants(graph: GraphProto) -> dict[str, TensorProto]:
    """The initialisers, and the tensors of Constant nodes."""
    found = {x.name: x for x in graph.initializer}
    for node in graph.node:
        values = [x.t for x in node.attribute if node.op_type == "Constant" and x.name == "value"]
        found.update(zip(node.output, values))
    return found


def operands_of(node: NodeProto) -> list[str]:
    """The names that a node reads, with those that its subgraphs capture."""
    names = list(node.input)
    for graph in subgraphs(node):
        local = {x.name for x in graph.input} | {y for inner in graph.node for y in inner.output}
        local |= initializers(graph).keys()
        used = [x for inner in graph.node for x in operands_of(inner)]
        names += (x for x in (*used, *(y.name for y in graph.output)) if x not in local)
    return list(dict.fromkeys(filter(None, names)))


def ordered(
    nodes: Sequence[NodeProto], outputs: Iterable[str], given: Container[str] = ()
) -> list[NodeProto]:
    """The nodes that compute `outputs` from the `given` tensors, the inputs and the constants.

    They come in topological order, and in the file's where that leaves a choice.
    """
    producer: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            require(name not in producer, f"two nodes compute the tensor {name!r}")
            producer[name] = at
    producer = {name: at for name, at in producer.items() if name not in given}

    needs: dict[int, list[int]] = {}
    pending = [producer[name] for name in outputs if name in producer]
    while pending:
        if (at := pending.pop()) not in needs:
            needs[at] = [producer[name] for name in operands_of(nodes[at]) if name in producer]
            pending += needs[at]

    done: dict[int, NodeProto] = {}
    entered: set[int] = set()
    pending = sorted(needs, reverse=True)
    while pending:
        at = pending[-1]
        if waiting := [other for other in needs[at] if other not in done]:
            require(at not in entered, f"node {node_name(nodes[at])!r} depends on its own result")
            entered.add(at)
            pending += waiting
        else:
            done.setdefault(pending.pop(), nodes[at])
    return list(done.values())


def condition_slice(body: GraphProto) -> GraphProto | None:
    """A loop's body, cut down to what decides its condition, unless that is most of it.

    The other carried values pass through unchanged, and there are no scan outputs.
    """
    carried = {x.name: y.name for x, y in zip(body.input[1:], body.output)}
    needed: set[str] = set()
    used = {x.name for x in body.input[1:2]}
    while more := used.intersection(carried) - needed:
        needed |= more
        nodes = ordered(body.node, outputs := [carried[name] for name in needed])
        used = {*outputs, *(name for node in nodes for name in operands_of(node))}
    if not needed or 2 * len(nodes) > len(body.node):
        return None
    part = GraphProto(node=nodes, input=body.input)
    part.initializer.extend(x for x in body.initializer if x.name in used)
    for name, following in carried.items():
        part.output.add(name=following if name in needed else name)
    return part


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes`, and all the nodes in their subgraphs."""
    pending = [nodes]
    while pending:
        for node in pending.pop():
            yield node
            pending += (graph.node for graph in subgraphs(node))


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Every node, with those in subgraphs and functions."""
    yield from nested_nodes(model.graph.node)
    for function in model.functions:
        yield from nested_nodes(function.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    graphs = [model.graph]
    attributes = [x for function in model.functions for x in function.attribute_proto]
    for node in all_nodes(model):
        graphs += subgraphs(node)
        attributes += node.attribute
    for attribute in attributes:
        yield from attribute.tensors
        if attribute.HasField("t"):
            yield attribute.t
        for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
            yield from (sparse.values, sparse.indices) if sparse.HasField("values") else ()
    for graph in graphs:
        yield from graph.initializer
        yield from (part for x in graph.sparse_initializer for part in (x.values, x.indices))
