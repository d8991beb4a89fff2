"""A copy of a model in which no two nodes share int8 weights."""

from __future__ import annotations

from pathlib import Path

import onnx

from samebits.formats.onnx.surgery import load, serialized, set_nodes


def with_private_weights(content: bytes, path: Path | None) -> bytes:
    """Each reader after the first gets its own copy of an int8 constant, or of its dequantising."""
    model = load(content, path)
    graph = model.graph
    weights = {x.name: x for x in graph.initializer if x.data_type == onnx.TensorProto.INT8}
    dequantized = {
        node.output[0]: node
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in weights
    }
    originals = {name: list(node.input) for name, node in dequantized.items()}
    nodes: list[onnx.NodeProto] = []
    read: set[str] = set()

    def add(node: onnx.NodeProto) -> None:
        for position, name in enumerate(node.input):
            private = f"{name}#{len(nodes)}.{position}"
            if name in read and name in weights:
                graph.initializer.append(weights[name])
                graph.initializer[-1].name = node.input[position] = private
            elif name in read and name in dequantized:
                twin = onnx.helper.make_node(
                    "DequantizeLinear", originals[name], [private], domain=dequantized[name].domain
                )
                twin.attribute.extend(dequantized[name].attribute)
                add(twin)
                node.input[position] = private
            read.add(name)
        nodes.append(node)

    for node in graph.node:
        add(node)
    set_nodes(graph, nodes)
    return serialized(model)
