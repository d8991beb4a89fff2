"""From an ONNX file to the model graph."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

import samebits.formats.onnx.operators  # noqa: F401  (fills the registry)
from samebits.errors import InvalidModelError, require, support
from samebits.formats.model import Model, Refusals
from samebits.formats.onnx.registry import Context, call_reader, find_reader
from samebits.formats.onnx.tensors import tensor_info, tensor_value
from samebits.ir import Graph, Label, Value
from samebits.passes import canonicalize

OLDEST_OPSET = 7


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class OnnxModel(Model):
    format = "onnx"
    default_numerics = "onnx"

    def __init__(self, content: bytes, name: str, folder: Path | None):
        try:
            proto = onnx.ModelProto.FromString(content)
        except DecodeError:
            proto = onnx.ModelProto()
        require(
            proto.graph.output and proto.opset_import,
            f"{name} is not a model that samebits reads, or it is truncated. "
            "Pass a whole ONNX or TFLite file.",
        )
        self._graph, self._folder = proto.graph, folder
        self._opsets = {_domain(entry.domain): entry.version for entry in proto.opset_import}
        self._initializers = {tensor.name: tensor for tensor in proto.graph.initializer}
        self.inputs = [
            tensor_info(x) for x in proto.graph.input if x.name not in self._initializers
        ]
        self.outputs = [tensor_info(y) for y in proto.graph.output]

    def build(self, inputs: Mapping[str, Value]) -> Graph:
        opset = self._opsets.get("", OLDEST_OPSET)
        support(
            opset >= OLDEST_OPSET, f"opset {opset} is too old. Export with {OLDEST_OPSET} or later."
        )
        values, refusals = dict(inputs), Refusals()
        refused: set[str] = set()

        def operand(name: str) -> Value:
            if name not in values:
                if name not in self._initializers:
                    raise InvalidModelError(f"nothing computes the tensor {name!r} before its use")
                values[name] = tensor_value(self._initializers[name], self._folder)
            return values[name]

        for node in self._graph.node:
            domain = _domain(node.domain)
            kind = f"{domain}.{node.op_type}" if domain else node.op_type
            place = node.name or next(iter(node.output), kind)
            context = Context(self._opsets.get(domain, 1), len(node.output))
            if (reader := find_reader(kind, context.opset)) is None:
                refusals.add(kind, place)
            elif refused.isdisjoint(node.input):
                with refusals.reading(kind, place):
                    operands = [operand(name) if name else None for name in node.input]
                    attributes = {a.name: self._attribute(a) for a in node.attribute}
                    results = call_reader(reader, context, operands, attributes)
                    support(not any(node.output[len(results) :]), f"{len(node.output)} outputs")
                    for name, result in zip(node.output, results):
                        result.set_label(Label(name))
                        values[name] = result
            refused.update(name for name in node.output if name and name not in values)
        refusals.check()
        graph = Graph(
            {name: value for name, value in inputs.items() if value.data is None},
            {info.name: operand(info.name) for info in self.outputs},
        )
        return canonicalize(graph, fuse_qdq=True)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return tensor_value(value, self._folder)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return tuple(value) if isinstance(value, list) else value
