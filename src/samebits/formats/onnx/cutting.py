"""Cutting an ONNX file between its layers, so that each can be run on inputs of our choosing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from samebits.formats.onnx.structure import all_nodes
from samebits.formats.onnx.surgery import load, serialized, set_nodes

_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger", "QGemm", "QLinearConv", "QLinearMatMul")
_ESTABLISHED_OPSET = 21  # every release of ONNX Runtime that we use takes it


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
    set_nodes(graph, nodes)
    _lower_opset(model)
    has_products = any(node.op_type in _INTEGER_PRODUCTS for node in graph.node)
    return CutModel(serialized(model), feeds, has_products)


def _lower_opset(model: onnx.ModelProto) -> None:
    """ONNX Runtime refuses an opset newer than itself, even if no operator here changed in it."""
    standard = {node.op_type for node in all_nodes(model) if not node.domain}
    for opset in model.opset_import:
        if not opset.domain and opset.version > _ESTABLISHED_OPSET and not model.functions:
            known = (name for name in standard if onnx.defs.has(name, opset.version))
            changes = (onnx.defs.get_schema(name, opset.version).since_version for name in known)
            opset.version = max([_ESTABLISHED_OPSET, *changes])
