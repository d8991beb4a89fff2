"""An ONNX file's parameters as they are stored, which the reader folds away or requantises."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from samebits.content import Content
from samebits.formats.names import Names
from samebits.formats.onnx.structure import all_nodes, dense_constants, node_name
from samebits.formats.onnx.surgery import opened, serialized, set_nodes
from samebits.formats.onnx.tensors import Tensors
from samebits.formats.stored import BatchNorm, StoredBias
from samebits.ir import Array


def batch_norms(graph: onnx.GraphProto, tensors: Tensors) -> dict[str, BatchNorm]:
    constants, found = dense_constants(graph), {}
    for node in graph.node:
        names = [*node.input[1:3], *node.input[4:]]
        if node.op_type == "BatchNormalization" and constants.keys() >= {*names}:
            scale, offset, variance = (tensors.array(constants[x]).astype("f4") for x in names)
            epsilon = next((x.f for x in node.attribute if x.name == "epsilon"), 1e-5)
            found[node_name(node)] = BatchNorm(scale, offset, variance, epsilon)
    return found


def channel_factors(graph: onnx.GraphProto, tensors: Tensors) -> dict[str, Array]:
    constants = dense_constants(graph)
    return {
        node_name(node): tensors.array(constants[name]).ravel()
        for node in graph.node
        for name in node.input
        if node.op_type == "Mul" and name in constants
        if sum(size > 1 for size in constants[name].dims) == 1
    }


def stored_biases(graph: onnx.GraphProto, tensors: Tensors) -> Iterator[StoredBias]:
    constants = dense_constants(graph)
    dequantized = {x.output[0]: x for x in graph.node if x.op_type == "DequantizeLinear"}
    quantizers = {x.input[0]: x for x in graph.node if x.op_type == "QuantizeLinear"}

    def operand(node: onnx.NodeProto | None, position: int) -> Array | None:
        name = node.input[position] if node and position < len(node.input) else ""
        return tensors.array(constants[name]).ravel() if name in constants else None

    for position, node in enumerate(graph.node):
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm") or len(node.input) < 3:
            continue
        x, weights, bias = (dequantized.get(name) for name in node.input)
        x_scale, weight_scales, declared = (operand(part, 1) for part in (x, weights, bias))
        stored, zero_points = operand(bias, 0), operand(bias, 2)
        if x_scale is None or weight_scales is None or declared is None or stored is None:
            continue
        plain = all(a.name not in ("alpha", "beta") or a.f == 1 for a in node.attribute)
        fits = x_scale.size == 1 and {weight_scales.size, declared.size} <= {1, stored.size}
        if plain and fits and stored.dtype == np.int32 and not np.any(zero_points):
            quantizer = quantizers.get(node.output[0])
            output = operand(quantizer, 1)
            yield StoredBias(
                (0, position),
                (quantizer or node).output[0],
                stored,
                declared.astype(np.float64),
                x_scale.astype(np.float64) * weight_scales,
                0.0 if output is None else float(output.min()),
            )


def with_biases(content: Content, path: Path | None, counts: Mapping[StoredBias, Array]) -> Content:
    """Each of these layers gets a new bias, since other layers may share the old one."""
    model, tensors = opened(content, path)
    graph, nodes = model.graph, []
    changed = {bias.position[1]: (bias, integer) for bias, integer in counts.items()}
    names = Names(name for node in all_nodes(model) for name in (*node.input, *node.output))
    for position, node in enumerate(graph.node):
        if position in changed:
            bias, integer = changed[position]
            stem = names.unique(f"{node.input[2]}_requantized_{position}")
            scales = bias.accumulator_scales.astype(np.float32).squeeze()
            operands = {"q": integer, "scale": scales, "zero": np.zeros(scales.shape, np.int32)}
            parts = [names.unique(f"{stem}_{role}") for role in operands]
            graph.initializer.extend(map(numpy_helper.from_array, operands.values(), parts))
            nodes.append(
                onnx.helper.make_node(
                    "DequantizeLinear", parts, [stem], axis=0 if scales.ndim else None
                )
            )
            node.input[2] = stem
        nodes.append(node)
    set_nodes(graph, nodes)
    return serialized(model, tensors)
