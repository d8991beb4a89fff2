"""How each TFLite operator is read."""

from __future__ import annotations

from functools import partial

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.model import known, normalized_axis
from samebits.formats.tflite.call import BOUNDS, READERS, Call, reads
from samebits.formats.tflite.schema import schema
from samebits.ir import DType, Shape, Value
from samebits.tosa import Window

_SAME_SCALE = 1e-3  # converters compute a bias's scale in several precisions


def _window(call: Call, x: Value, kernel: Shape, dilated: bool) -> Window:
    require(x.rank == 4, "the input must have rank 4")
    window = Window(
        (call.option("strideH"), call.option("strideW")),
        (call.option("dilationHFactor"), call.option("dilationWFactor")) if dilated else (1, 1),
    )
    same = call.option("padding") == schema.Padding.SAME
    return window.same(x.shape[1:3], kernel) if same else window


def _bias(call: Call, x: Value, weights: Value, bias: Value | None) -> Value:
    call.consumed.add("quantizedBiasType")  # the bias tensor has its own type
    if bias is None:
        return layers.zero_bias(x, weights.shape[0])
    if x.quantization and weights.quantization:
        support(bias.dtype is DType.INT32, f"a {bias.dtype} bias on {x.dtype} input")
        steps = x.quantization.scale * np.array(weights.quantization.scales)
        declared = bias.quantization.scales if bias.quantization else steps
        if len(declared) in (1, len(steps)) and not np.allclose(declared, steps, _SAME_SCALE, 0):
            call.notices.append(
                f"the bias of {call.name!r} declares a scale that is not its input's scale times "
                "its weights'. TFLite runtimes ignore that scale, and so does samebits."
            )
    return tosa.reshape(bias, [-1])


@reads("CONV_2D")
def conv_2d(call: Call, x: Value, weights: Value, bias: Value | None = None) -> Value:
    require(weights.rank == 4 and weights.type.size, "the weights must have rank 4")
    window = _window(call, x, weights.shape[1:3], dilated=True)
    groups = x.shape[3] // weights.shape[3]
    layer = layers.Convolution(window, groups, activation=call.activation(), output=call.output)
    return layer(x, weights, _bias(call, x, weights, bias))


@reads("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(call: Call, x: Value, weights: Value, bias: Value | None = None) -> Value:
    call.option("depthMultiplier")  # runtimes take it from the shapes
    weights = tosa.transpose(weights, (3, 1, 2, 0))
    return conv_2d(call, x, weights, bias)


@reads("FULLY_CONNECTED")
def fully_connected(call: Call, x: Value, weights: Value, bias: Value | None = None) -> Value:
    require(weights.rank == 2 and weights.type.size, "the weights must have rank 2")
    call.option("asymmetricQuantizeInputs", False)  # only the hybrid form reads it
    if not call.option("keepNumDims", False):
        x = tosa.reshape(x, (-1, weights.shape[1]))
    layer = layers.FullyConnected(activation=call.activation(), output=call.output)
    return layer(x, weights, _bias(call, x, weights, bias))


def _pool(kind: type[layers.Pooling], call: Call, x: Value) -> Value:
    kernel = call.option("filterHeight"), call.option("filterWidth")
    window = _window(call, x, kernel, dilated=False)
    return kind(kernel, window, activation=call.activation(), output=call.output)(x)


def _binary(function: str, call: Call, a: Value, b: Value) -> Value:
    call.consumed.add("potScaleInt16")  # only int16 operands read it
    layer = layers.Binary(function, activation=call.activation(), output=call.output)
    return layer(*tosa.align_ranks(a, b))


def _clip(bounds: layers.Bounds, call: Call, x: Value) -> Value:
    return layers.Clip(activation=bounds, output=call.output)(x)


READERS["AVERAGE_POOL_2D"] = partial(_pool, layers.AveragePooling)
READERS["MAX_POOL_2D"] = partial(_pool, layers.MaxPooling)
READERS |= {name: partial(_binary, name.lower()) for name in ("ADD", "SUB", "MUL")}
READERS["RELU"] = partial(_clip, BOUNDS["RELU"])


@reads("MEAN")
def mean(call: Call, x: Value, axes: Value) -> Value:
    reduced = sorted({normalized_axis(axis, x.rank) for axis in known(axes, "axes").ravel()})
    y = layers.Mean(tuple(reduced), output=call.output)(x)
    if call.option("keepDims", False):
        return y
    return tosa.reshape(y, (size for axis, size in enumerate(x.shape) if axis not in reduced))


@reads("SOFTMAX")
def softmax(call: Call, x: Value) -> Value:
    return layers.Softmax(x.rank - 1, call.option("beta"), output=call.output)(x)


@reads("QUANTIZE")
def quantize(call: Call, x: Value) -> Value:
    require(call.output, "the result has no scale")
    return (layers.Quantize if x.dtype.is_float else layers.Requantize)(output=call.output)(x)


@reads("DEQUANTIZE")
def dequantize(call: Call, x: Value) -> Value:
    return tosa.cast(x, DType.FLOAT32) if x.dtype.is_float else layers.Dequantize()(x)


@reads("RESHAPE")
def reshape(call: Call, x: Value, shape: Value | None = None) -> Value:
    option = call.option("newShape", ())
    if shape is not None and shape.rank == 1 and shape.dtype is DType.INT32:
        return tosa.reshape(x, known(shape, "a shape"))
    return tosa.reshape(x, call.results[0].shape if option is None or not len(option) else option)


@reads("TRANSPOSE")
def transpose(call: Call, x: Value, perm: Value) -> Value:
    return tosa.transpose(x, (normalized_axis(a, x.rank) for a in known(perm, "axes").ravel()))


@reads("PAD")
@reads("PADV2")
def pad(call: Call, x: Value, padding: Value, fill: Value | None = None) -> Value:
    require(padding.shape == (x.rank, 2), "each axis needs a pair of paddings")
    return tosa.pad(tosa.annotate(x, call.output), known(padding, "padding").tolist(), fill)


@reads("CONCATENATION")
def concatenation(call: Call, *parts: Value) -> Value:
    require(parts, "there must be at least one operand")
    support(call.activation() == layers.UNBOUNDED, "a fused activation")
    support(all(part.quantization == call.output for part in parts), "operands of unequal scales")
    return tosa.concat(parts, normalized_axis(call.option("axis", 0), parts[0].rank))
