"""Forms of a file that make ONNX Runtime show its tensors, use less memory, or run faster."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from samebits.content import Content
from samebits.formats.onnx.structure import operands_of
from samebits.formats.onnx.surgery import (
    opened,
    remove_named,
    serialized,
    set_nodes,
    unlist_constants,
)

_MERGED_ROUNDINGS = "DoubleQDQRemoved"
_FUSED_INTO_A_LAYER = ("Relu", "Clip", "Add", "QuantizeLinear")
_GEMM_SHAPES = "gemm_input_shape", "gemm_output_shape"  # which ONNX Runtime's MatMulAddFusion adds


def with_named_nodes(content: bytes) -> bytes:
    """Each node is named by its position. ONNX Runtime passes a name on to the fused node."""
    model = onnx.ModelProto.FromString(content)
    for position, node in enumerate(model.graph.node):
        node.name = f"#{position}"
    # Optimising again would make these names a second time, and then fail on the clash.
    made = {x.name for x in model.graph.initializer if x.name.startswith(_GEMM_SHAPES)}
    for tensor in model.graph.initializer:
        tensor.name = f"#{tensor.name}" if tensor.name in made else tensor.name
    for node in model.graph.node:
        node.input[:] = [f"#{name}" if name in made else name for name in node.input]
    # Old files list their constants as inputs, and those that were folded away would be missed.
    read = {name for node in model.graph.node for name in operands_of(node)}
    read.update(output.name for output in model.graph.output)
    remove_named(model.graph.input, lambda name: name not in read)
    unlist_constants(model)
    return bytes(model.SerializeToString())


def with_late_weights(content: bytes) -> bytes:
    """A node that reads only constants comes just before its reader, so its result is short-lived.

    Quantisers put all the weights' DequantizeLinear first, and their results are four times as big.
    """
    model = onnx.ModelProto.FromString(content)
    constants = {"", *(tensor.name for tensor in model.graph.initializer)}
    nodes, waiting = list[onnx.NodeProto](), dict[str, onnx.NodeProto]()
    for node in model.graph.node:
        operands = list(operands_of(node))
        if operands and len(node.output) == 1 and constants.issuperset(operands):
            waiting[node.output[0]] = node
        else:
            nodes += *(waiting.pop(name) for name in operands if name in waiting), node
    set_nodes(model.graph, [*nodes, *waiting.values()])
    return bytes(model.SerializeToString())


def expose_optimized(
    original: bytes, optimized: bytes, watch: Collection[str]
) -> tuple[bytes, dict[str, str]]:
    """ONNX Runtime's optimised model, with the surviving tensors of `watch` as extra outputs.

    Also returns the name that each watched tensor has there. One that has a new name is the uint8
    form of an int8 tensor.
    """
    nodes = {node.name: node for node in onnx.ModelProto.FromString(original).graph.node}
    readers = {name: node for node in nodes.values() for name in node.input}
    model, found = onnx.ModelProto.FromString(optimized), dict[str, str]()
    for node in model.graph.node:
        # A node that stands for two roundings in a row keeps its name, but has another scale.
        if not any(name.startswith(_MERGED_ROUNDINGS) for name in node.input):
            found |= {name: name for name in node.output if name in watch}
        elif node.op_type == "QuantizeLinear":
            continue
        if "s8_to_u8" not in node.output[0] or (source := nodes.get(node.name)) is None:
            continue
        while source.op_type != "QuantizeLinear":
            following = readers.get(source.output[0])
            if following is None or following.op_type not in _FUSED_INTO_A_LAYER:
                break
            source = following
        if source.op_type == "QuantizeLinear" and source.output[0] in watch:
            found.setdefault(source.output[0], node.output[0])
    outputs = {output.name for output in model.graph.output}
    for name in dict.fromkeys(found.values()):
        if name not in outputs:
            model.graph.output.add(name=name)
    return model.SerializeToString(), found


def with_private_weights(content: Content, path: Path | None) -> Content:
    """A copy in which no two nodes share an int8 constant, or its DequantizeLinear."""
    model, tensors = opened(content, path)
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
    return serialized(model, tensors)


def with_unsigned_activations(content: Content, path: Path | None) -> Content | None:
    """A QDQ model with uint8 activations, which ONNX Runtime runs fastest. None if impossible."""
    model, tensors = opened(content, path)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    activations = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    users = [node for node in graph.node if not activations.isdisjoint([*node.input, *node.output])]
    if not users or any(y.name in activations for y in graph.output):
        return None
    for node in users:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or len(node.input) < 3:
            return None
        if (zero := stored.get(node.input[2])) is None or zero.data_type != onnx.TensorProto.INT8:
            return None
    for name in dict.fromkeys(node.input[2] for node in users):
        raised = (tensors.array(stored[name]).astype(np.int16) + 128).astype(np.uint8)
        graph.initializer.append(numpy_helper.from_array(np.asarray(raised), f"{name}/unsigned"))
    for node in users:
        node.input[2] += "/unsigned"
    del graph.value_info[:]
    return serialized(model, tensors)
