"""A design as one of several converters would write it for TFLite, with its faults."""

import numpy as np

from tests.support.tflite_models import const, op, tensor, tflite_model
from tests.tools.diagnose.twins.design import LINEAR, same_padding
from tests.tools.diagnose.twins.to_onnx import along_first, channels_first, weight_scales

_KINDS = {"sigmoid": "LOGISTIC", "max_pool": "MAX_POOL_2D", "average_pool": "AVERAGE_POOL_2D"}
_FIRST, _LAST = [0, 3, 1, 2], [0, 2, 3, 1]


class TfliteWriter:
    """`owners` says which layer made each tensor. Names give nothing away."""

    def __init__(self, design, scales=None, style=frozenset()):
        self.design, self.scales, self.style = design, scales, style
        self.operators, self.results, self.owners = [], {}, {}
        for layer in design.layers.values():
            self.layer = layer
            self.results[layer.name] = self.written(layer)

    def content(self):
        outputs = []
        for name in self.design.outputs[:: -1 if "reversed outputs" in self.style else 1]:
            self.layer, y = self.design.layers[name], self.results[name]
            if len(y.shape) == 4 and "channels first" in self.style:
                y = self.transposed(y, _FIRST)
            if self.scales and "integer ends" not in self.style:
                y = self.op("DEQUANTIZE", [y], self.tensor(y.shape, None))
            outputs.append(y)
        return tflite_model(*self.operators, outputs=outputs)

    def tensor(self, shape, parameters):
        name = f"t{len(self.owners) * 2654435761 % 2**32:08x}"
        self.owners[name] = self.layer.name
        if parameters is None or parameters[0] is None:
            return tensor("float32", shape, name=name)
        return tensor("int8", shape, *parameters, name=name)

    def like(self, x, shape=None):
        return self.tensor(shape or x.shape, (x.scale, x.zero_point))

    def result(self, shape=None):
        return self.tensor(shape or self.layer.shape, self.scales and self.scales[self.layer.name])

    def op(self, kind, inputs, y, **options):
        self.operators.append(op(kind, inputs, y, **options))
        return y

    def transposed(self, x, perm):
        return self.op("TRANSPOSE", [x, perm], self.like(x, [x.shape[axis] for axis in perm]))

    def reshaped(self, x, shape):
        return self.op("RESHAPE", [x, list(shape)], self.like(x, shape))

    def spoiled(self, place, value, *context):
        return self.layer.faults.get(place, lambda x, *_: x)(value, *context)

    def constant(self, real):
        if not self.scales:
            return const(real)
        scale = abs(real).max() / 127 or 1.0
        return const(np.rint(real / scale).astype(np.int8), scale)

    def clamped(self, kind, inputs, shape=None, **options):
        clamp = (self.layer.clamp or "none").upper()
        if clamp != "NONE" and "separate clamps" in self.style:
            return self.op(
                clamp, [self.op(kind, inputs, self.result(shape), **options)], self.result(shape)
            )
        return self.op(kind, inputs, self.result(shape), fusedActivationFunction=clamp, **options)

    def padded(self, x):
        kernel, stride, pads = (self.layer.options[key] for key in ("kernel", "stride", "pads"))
        options = {"strideH": stride, "strideW": stride}
        usual = [same_padding(n, k, stride) for n, k in zip(x.shape[1:3], kernel)]
        explicit = "explicit padding" in self.style and self.layer.kind in LINEAR and np.any(pads)
        if pads == usual and not explicit and "pad" not in self.layer.faults:
            return x, options
        pairs = [(0, 0), *pads, (0, 0)]
        y = self.like(x, [n + sum(pair) for n, pair in zip(x.shape, pairs)])
        kind, operands, extra = self.spoiled("pad", ("PAD", [x, pairs], {}))
        return self.op(kind, operands, y, **extra), options | {"padding": "VALID"}

    def parameters(self, x, weights):
        layer, axis = self.layer, 3 * (self.layer.kind == "depthwise")
        order = (3, 1, 2, 0) if axis else range(weights.ndim)
        if not self.scales:
            stored = self.spoiled("weights", weights.transpose(order))
            return [x, const(stored), self.spoiled("bias", const(layer.bias), None)]
        scales = weight_scales(weights, "per tensor" not in self.style)
        stored = np.rint(weights / along_first(scales, weights)).astype(np.int8).transpose(order)
        steps = self.spoiled("bias steps", np.float32(x.scale) * scales, x.scale, self.result())
        counts = np.clip(np.rint(layer.bias / steps), -(2**30), 2**30).astype(np.int32)
        if (used := self.spoiled("scales", scales)) is not scales:
            steps = np.float32(x.scale) * used
            if "bias follows scales" in self.style:
                counts = np.rint(layer.bias / steps).astype(np.int32)
        weights = const(self.spoiled("weights", stored), used, 0, axis)
        return [x, weights, self.spoiled("bias", const(counts, steps), layer.bias)]

    def in_halves(self, x, weights, bias, options):
        """As converters write a convolution that is too large for an accelerator."""

        def half(whole, at):
            data = np.frombuffer(whole.data, whole.dtype.lower()).reshape(whole.shape)
            scale = whole.scale if np.size(whole.scale) == 1 else np.split(whole.scale, 2)[at]
            return const(np.split(data, 2)[at], scale)

        shape = (*self.layer.shape[:-1], self.layer.shape[-1] // 2)
        operands = ([x, half(weights, at), bias and half(bias, at)] for at in range(2))
        parts = [self.clamped("CONV_2D", each, shape, **options) for each in operands]
        return self.op("CONCATENATION", parts, self.result(), axis=-1)

    def linear(self, layer, x):
        if layer.kind == "transposed":
            x, weights, bias = self.parameters(x, layer.weights)
            operands = [list(layer.shape), weights, x, bias]
            return self.clamped("TRANSPOSE_CONV", operands, strideH=2, strideW=2)
        if layer.kind != "dense":
            x, options = self.padded(x)
            operands = self.parameters(x, layer.weights)
            if layer.kind == "conv" and "split convolutions" in self.style and layer.shape[-1] > 6:
                return self.in_halves(*operands, options)
            if layer.kind == "conv" and "separate bias" in self.style and not self.scales:
                x, weights, bias = operands
                zeros = np.zeros(layer.shape[-1], np.float32)
                bare = self.op("CONV_2D", [x, weights, zeros], self.result(), **options)
                return self.clamped("ADD", [bare, bias or zeros])
            if layer.kind == "conv":
                return self.clamped("CONV_2D", operands, **options)
            multiplier = layer.shape[-1] // x.shape[-1]
            return self.clamped(
                "DEPTHWISE_CONV_2D", operands, depthMultiplier=multiplier, **options
            )
        weights, units = layer.weights, layer.shape[-1]
        if len(x.shape) == 4:
            images = weights.reshape(-1, *x.shape[1:])
            if "dense as convolution" in self.style:
                operands = self.parameters(x, images)
                y = self.clamped("CONV_2D", operands, (1, 1, 1, units), padding="VALID")
                return self.reshaped(y, layer.shape)
            if "channels first" in self.style:
                x, weights = self.transposed(x, _FIRST), images.transpose(_FIRST).reshape(units, -1)
            if "no reshape" in self.style:
                return self.clamped("FULLY_CONNECTED", self.parameters(x, weights))
            x = self.reshaped(x, (1, weights.shape[1]))
        if len(x.shape) == 3 and "no reshape" not in self.style:
            operands = self.parameters(self.reshaped(x, x.shape[1:]), weights)
            y = self.clamped("FULLY_CONNECTED", operands, layer.shape[1:])
            return self.reshaped(y, layer.shape)
        return self.clamped("FULLY_CONNECTED", self.parameters(x, weights), keepNumDims=True)

    def input(self, layer):
        moves = len(layer.shape) == 4 and "channels first" in self.style
        shape = channels_first(layer.shape) if moves else layer.shape
        if not self.scales or "integer ends" in self.style:
            self.fed = x = self.result(shape)
        else:
            self.fed = self.tensor(shape, None)
            x = self.op("QUANTIZE", [self.fed], self.result(shape))
        return self.transposed(x, _LAST) if moves else x

    def written(self, layer):
        xs = self.spoiled("operands", [self.results[name] for name in layer.inputs], self)
        kind, options = _KINDS.get(layer.kind, layer.kind.upper()), layer.options
        match layer.kind:
            case "input":
                return self.input(layer)
            case _ if layer.kind in LINEAR:
                return self.linear(layer, *xs)
            case "max_pool" | "average_pool":
                x, window = self.padded(*xs)
                window |= dict(zip(("filterHeight", "filterWidth"), options["kernel"]))
                return self.clamped(kind, [x], **window)
            case "add" | "mul":
                return self.clamped(kind, xs)
            case "mean" if "pool for mean" in self.style:
                window = dict(zip(("filterHeight", "filterWidth"), xs[0].shape[1:3]))
                y = self.like(*xs, layer.shape)
                self.op("AVERAGE_POOL_2D", xs, y, padding="VALID", **window)
                return self.op("QUANTIZE", [y], self.result()) if self.scales else y
            case "mean":
                return self.op(kind, [*xs, [1, 2]], self.result(), keepDims=True)
            case "concat":
                xs = [self.op("QUANTIZE", [x], self.result(x.shape)) if x.scale else x for x in xs]
                return self.op("CONCATENATION", xs, self.result(), axis=-1)
            case "softmax" if perm := options.get("perm"):
                x = self.transposed(*xs, perm)
                return self.transposed(self.op(kind, [x], self.result(x.shape)), perm)
            case "softmax":
                return self.op(kind, xs, self.result(), beta=options.get("beta", 1.0))
            case "leaky_relu":
                return self.op(kind, xs, self.result(), alpha=options["alpha"])
            case "prelu":
                return self.op(kind, [*xs, self.constant(layer.weights)], self.result())
            case "scale":
                wider = xs[0].scale and (3 * xs[0].scale, 0)
                product = self.tensor(layer.shape, (wider or (None,)))
                self.op("MUL", [*xs, self.constant(layer.weights)], product)
                return self.clamped("ADD", [product, self.constant(layer.bias)])
            case "resize":
                mode, operands = options["mode"], [*xs, list(layer.shape[1:3])]
                flags = {
                    "halfPixelCenters": mode == "half_pixel",
                    "alignCorners": mode == "corners",
                }
                kind = "RESIZE_NEAREST_NEIGHBOR" if mode == "nearest" else "RESIZE_BILINEAR"
                return self.op(kind, operands, self.result(), **flags)
        return self.op(kind, xs, self.result())
