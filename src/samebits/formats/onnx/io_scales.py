"""The scales of integer inputs and outputs. ONNX stores them only on the adjacent nodes."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from samebits.errors import SamebitsError
from samebits.formats.onnx.protos import GraphProto, NodeProto
from samebits.formats.onnx.structure import dense_constants
from samebits.formats.onnx.tensors import Tensors
from samebits.ir import DType, Quantization, TensorInfo

_VIEWS = ("Flatten", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_OUTPUT_SCALE = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    "QGemm": 7,
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 3),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), 3),
}
"""Which operand is the scale of the result. The zero point follows it."""
_TAKE_SCALES = {"DequantizeLinear", *_OUTPUT_SCALE} - {"QuantizeLinear"}


class IoScales:
    def __init__(self, graph: GraphProto, tensors: Tensors):
        self._tensors, self._constants = tensors, dense_constants(graph)
        self._producers = {node.output[0]: node for node in graph.node if node.output}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self._producers.values():
            for name in node.input:
                self._readers[name].append(node)

    def input(self, info: TensorInfo) -> TensorInfo:
        """`info` with a scale, if all the nodes that dequantise the input agree on one."""
        found, seen, pending = set(), set(), [info.name]
        while pending:
            seen.add(name := pending.pop())
            for node in self._readers[name]:
                position = list(node.input).index(name)
                if node.op_type in _VIEWS and position == 0 and node.output[0] not in seen:
                    pending.append(node.output[0])
                elif node.op_type in _TAKE_SCALES:
                    found.add(self._parameters(info, node, position + 1))
        return replace(info, quantization=found.pop()) if len(found) == 1 else info

    def output(self, info: TensorInfo) -> TensorInfo:
        name, seen = info.name, set()
        while (node := self._producers.get(name)) and node.input and name not in seen:
            if node.op_type in _OUTPUT_SCALE:
                found = self._parameters(info, node, _OUTPUT_SCALE[node.op_type])
                return replace(info, quantization=found)
            seen.add(name)
            name = node.input[0] if node.op_type in _VIEWS else name
        return info

    def _parameters(self, info: TensorInfo, node: NodeProto, at: int) -> Quantization | None:
        names = list(filter(None, node.input[at : at + 2]))
        if info.dtype.name not in ("int8", "uint8", "int16", "uint16") or not names:
            return None
        with suppress(SamebitsError, KeyError):  # reading the node reports what is wrong with it
            arrays = (self._tensors.array(self._constants[name]) for name in names)
            return Quantization.of(DType.of(info.dtype), next(arrays), next(arrays, 0))
        return None
