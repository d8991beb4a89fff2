"""Cutting an ONNX file between its layers, so that each can be run on inputs of our choosing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from samebits.formats.onnx.surgery import load

_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger", "QGemm", "QLinearConv", "QLinearMatMul")


@dataclass(frozen=True)
class CutModel:
    """`feeds` maps each cut tensor to the new input that its readers get, in row-major order.

    What its own producer computes follows the model's outputs, in the order of `feeds`.
    """

    content: bytes
    feeds: dict[str, str]
    has_integer_products: bool


def cut(content: bytes, path: Path | None, tensors: Mapping[str, np.dtype[np.generic]]) -> CutModel:
    """Cut at those of `tensors` that a node of the main graph computes."""
    model, feeds = load(content, path), {}
    graph, nodes = model.graph, []
    for node in graph.node:
        nodes.append(node)
        for position, name in enumerate(node.output):
            if name not in tensors:
                continue
            own, shape, feed = (f"samebits:{role}:{name}" for role in ("own", "shape", "feed"))
            node.output[position], feeds[name] = own, feed
            nodes.append(onnx.helper.make_node("Shape", [own], [shape]))
            nodes.append(onnx.helper.make_node("Reshape", [feed, shape], [name]))
            kind = onnx.helper.np_dtype_to_tensor_dtype(tensors[name])
            graph.input.append(onnx.helper.make_tensor_value_info(feed, kind, [None]))
            graph.output.add(name=own)
    rewired = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(rewired.node)
    products = any(node.op_type in _INTEGER_PRODUCTS for node in nodes)
    return CutModel(model.SerializeToString(), feeds, products)
