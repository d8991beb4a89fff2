"""A small int8 network in ONNX's QDQ form, shaped like a keyword spotter, with seeded weights."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from samebits.ir import Array

INPUT, INPUT_SHAPE = "features", (1, 1, 49, 10)
OUTPUT, CLASSES = "scores", 12
ODD_LAYER, ODD_FACTOR = "block2/pointwise", 16
"""Its bias has a scale of its own. ONNX allows that, and TFLite runtimes silently ignore it."""

_CHANNELS = 64
_SCALE = np.float32(1 / 24)  # of every activation; the weights are scaled to keep them near one


class _GraphBuilder:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, kind: str, name: str, *operands: str | Array, **attributes: object) -> str:
        inputs = []
        for position, operand in enumerate(operands):
            inputs.append(operand if isinstance(operand, str) else f"{name}:{position}")
            if not isinstance(operand, str):
                self.constants.append(numpy_helper.from_array(operand, inputs[-1]))
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def quantized(self, x: str, zero_point: int, name: str | None = None) -> str:
        parameters = np.array(_SCALE), np.array(zero_point, np.int8)
        stored = self.add("QuantizeLinear", f"{x}/int8", x, *parameters)
        return self.add("DequantizeLinear", name or f"{x}/real", stored, *parameters)

    def parameters(self, name: str, shape: tuple[int, ...]) -> tuple[str, str]:
        weights = np.clip(np.rint(self.random.normal(0, 32, shape)), -64, 64).astype(np.int8)
        gains = self.random.uniform(1.2, 1.8, shape[0]) / 32 / np.sqrt(np.prod(shape[1:]))
        scales = gains.astype(np.float32)
        steps = scales * _SCALE * (ODD_FACTOR if name == ODD_LAYER else 1)
        bias = np.rint(self.random.normal(0, 1 if name == ODD_LAYER else 0.2, shape[0]) / steps)
        zeros = np.zeros(shape[0], np.int8)
        return (
            self.add("DequantizeLinear", f"{name}/weights", weights, scales, zeros, axis=0),
            self.add("DequantizeLinear", f"{name}/bias", bias.astype(np.int32), steps, axis=0),
        )

    def convolution(self, name: str, x: str, shape: tuple[int, ...], **attributes: object) -> str:
        y = self.add("Conv", name, x, *self.parameters(name, shape), **attributes)
        return self.quantized(y, -128)  # the lowest value is zero, which makes a ReLU


def keyword_model() -> bytes:
    network = _GraphBuilder()
    x = network.quantized(INPUT, 0)
    x = network.convolution("stem", x, (_CHANNELS, 1, 10, 4), strides=(2, 2), pads=(4, 1, 5, 1))
    for block in ("block1", "block2", "block3"):
        shape = _CHANNELS, 1, 3, 3
        x = network.convolution(f"{block}/depthwise", x, shape, group=_CHANNELS, pads=(1, 1, 1, 1))
        x = network.convolution(f"{block}/pointwise", x, (_CHANNELS, _CHANNELS, 1, 1))
    x = network.quantized(network.add("GlobalAveragePool", "pool", x), -128)
    x = network.quantized(network.add("Flatten", "flatten", x), -128)
    x = network.add("Gemm", "head", x, *network.parameters("head", (CLASSES, _CHANNELS)), transB=1)
    network.quantized(x, 0, OUTPUT)

    ends = ((INPUT, INPUT_SHAPE), (OUTPUT, (1, CLASSES)))
    x_info, y_info = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in ends)
    graph = helper.make_graph(network.nodes, "keywords", [x_info], [y_info], network.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())
