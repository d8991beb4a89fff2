"""A design as PyTorch and ONNX Runtime's quantiser would export it."""

import numpy as np
import onnx
from onnx import helper

from tests.tools.diagnose.twins.design import CLAMPS, LINEAR

_FUNCTIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "hard_swish": "HardSwish"}
_FUNCTIONS |= {"add": "Add", "mul": "Mul", "mean": "GlobalAveragePool"}


def channels_first(shape):
    return (shape[0], shape[3], *shape[1:3]) if len(shape) == 4 else shape


def weight_scales(weights, per_channel):
    largest = abs(weights).reshape(len(weights), -1).max(axis=1)
    return np.float32((largest if per_channel else largest.max(keepdims=True)) / 127)


def along_first(numbers, weights):
    return numbers.reshape(-1, *[1] * (weights.ndim - 1))


class OnnxWriter:
    """`scales` has the int8 scale and zero point of each layer, or is None for a float model."""

    def __init__(self, design, scales=None, style=frozenset()):
        self.design, self.scales, self.style = design, scales, style
        self.nodes, self.constants, self.results = [], [], {}
        for layer in design.layers.values():
            self.layer = layer
            self.results[layer.name] = self.finished(self.written(layer))

    def content(self, outputs):
        first = next(iter(self.design.layers.values()))
        ends = [
            helper.make_tensor_value_info(
                self.results[name] if at else name,
                1,
                channels_first(self.design.layers[name].shape),
            )
            for at, name in enumerate([first.name, *outputs])
        ]
        graph = helper.make_graph(self.nodes, "twin", ends[:1], ends[1:], self.constants)
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()

    def node(self, kind, *inputs, **attributes):
        names = []
        for x in inputs:
            names.append(x if isinstance(x, str) else f"constant{len(self.constants)}")
            if not isinstance(x, str):
                self.constants.append(onnx.numpy_helper.from_array(np.asarray(x), names[-1]))
        name = f"{self.layer.name}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def rounded(self, x, name):
        if self.scales is None:
            return x
        scale, zero = self.scales[name]
        zero = np.uint8(zero + 128) if "unsigned" in self.style else np.int8(zero)
        stored = self.node("QuantizeLinear", x, np.float32(scale), zero)
        return self.node("DequantizeLinear", stored, np.float32(scale), zero)

    def finished(self, y):
        clamp = self.layer.clamp
        if clamp and not (self.scales and "implied clamps" in self.style):
            ends = np.float32(CLAMPS[clamp])
            y = self.node("Relu", y) if clamp == "relu" else self.node("Clip", y, *ends)
        return self.rounded(y, self.layer.name)

    def parameters(self, weights, bias, order):
        """`order` takes the weights from output channels first to the operator's own layout."""
        if self.scales is None:
            return weights.transpose(order), bias
        scales = weight_scales(weights, "per tensor" not in self.style)
        steps = scales * np.float32(self.scales[self.layer.inputs[0]][0])
        stored = np.rint(weights / along_first(scales, weights)).astype(np.int8).transpose(order)
        scales, steps = scales.squeeze(), steps.squeeze()
        zeros = np.zeros_like(scales, np.int8)
        return (
            self.node("DequantizeLinear", stored, scales, zeros, axis=order.index(0)),
            self.node("DequantizeLinear", np.rint(bias / steps).astype(np.int32), steps, axis=0),
        )

    def linear(self, layer, x, window):
        source, weights, bias = self.design.layers[layer.inputs[0]], layer.weights, layer.bias
        if layer.kind == "transposed":
            parameters = self.parameters(weights, bias, (3, 0, 1, 2))
            return self.node("ConvTranspose", x, *parameters, strides=[2, 2])
        if layer.kind == "dense":
            if len(source.shape) == 4:
                x = self.rounded(self.node("Flatten", x), source.name)
                images = weights.reshape(-1, *source.shape[1:]).transpose(0, 3, 1, 2)
                weights = images.reshape(weights.shape)
            if len(layer.shape) == 2 and "matmul" not in self.style:
                return self.node("Gemm", x, *self.parameters(weights, bias, (0, 1)), transB=1)
            weights, bias = self.parameters(weights, bias, (1, 0))
            return self.node("Add", self.node("MatMul", x, weights), bias)
        group = source.shape[-1] if layer.kind == "depthwise" else 1
        if self.scales or "batch norm" not in self.style:
            parameters = self.parameters(weights, bias, (0, 3, 1, 2))
            return self.node("Conv", x, *parameters, group=group, **window)
        gain, ones = np.linspace(0.5, 2, len(bias), dtype=np.float32), np.ones_like(bias)
        bare = (weights / along_first(gain, weights)).transpose(0, 3, 1, 2)
        y = self.node("Conv", x, bare, group=group, **window)
        return self.node("BatchNormalization", y, gain, bias, 0 * ones, ones, epsilon=0.0)

    def written(self, layer):
        xs, options = [self.results[name] for name in layer.inputs], layer.options
        is_image, window = len(layer.shape) == 4, {}
        column = (-1, 1, 1) if is_image else (-1,)
        if "pads" in options:
            pads = np.transpose(options["pads"]).ravel().tolist()
            window = {"kernel_shape": options["kernel"], "pads": pads}
            window["strides"] = [options["stride"]] * 2
        match layer.kind:
            case "input":
                return layer.name
            case kind if kind in LINEAR:
                return self.linear(layer, *xs, window)
            case "max_pool" | "average_pool":
                return self.node(layer.kind.title().replace("_", ""), *xs, **window)
            case "concat" | "softmax":
                return self.node(layer.kind.title(), *xs, axis=1 if is_image else -1)
            case "leaky_relu":
                return self.node("LeakyRelu", *xs, alpha=options["alpha"])
            case "prelu":
                return self.node("PRelu", *xs, layer.weights.reshape(column))
            case "scale":
                product = self.node("Mul", *xs, layer.weights.reshape(column))
                return self.node("Add", product, layer.bias.reshape(column))
            case "resize":
                mode = "nearest" if options["mode"] == "nearest" else "linear"
                return self.node("Resize", *xs, "", np.float32([1, 1, 2, 2]), mode=mode)
        return self.node(_FUNCTIONS[layer.kind], *xs)
