"""Legalisation: quantised layers in the forms that TFLite's int8 kernels have.

It is for graphs from other formats, whose layers are defined on real numbers. Each rewrite that
adds a rounding is recorded as an approximation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, DType, Graph, Node, Op, Quantization, Value, constant
from samebits.ir.rewrite import Rule, rewrite
from samebits.layers.layer import data_of, quantization_of
from samebits.layers.quantize import dequantize, through_float
from samebits.numerics.profiles import LITERT_REF, ONNX
from samebits.numerics.ranges import dot_product_ranges
from samebits.passes.approximations import approximated
from samebits.passes.legalize.from_tflite import has_kernel, was_int8, with_int16_layers
from samebits.passes.legalize.int8_patterns import IN_INT8, as_int8
from samebits.passes.legalize.kernel_errors import report_kernel_errors, resize_error
from samebits.passes.legalize.pool_pieces import in_unpadded_pieces
from samebits.passes.legalize.signedness import in_int8, join_requantizations, signed, with_storage
from samebits.passes.legalize.symmetric_weights import with_symmetric_weights

_PROBABILITY = Quantization.of(DType.INT8, 1 / 256, -128)
_FIXED_OUTPUTS = {"sigmoid": _PROBABILITY, "tanh": Quantization.of(DType.INT8, 1 / 128, 0)}
_MAX_ERROR = 2  # in output steps: what a kernel may add by first rounding to another scale
_MAX_RATIO = 64  # of an input's scale to the output's. HARD_SWISH refuses twice this
_MAX_GAIN = 255  # above this rescale factor, XNNPACK refuses a product and gets a sum wrong


def legalize(graph: Graph, all_integer: bool = False) -> Graph:
    """A graph with the same interface, in which every quantised layer is a TFLite operator.

    `all_integer` keeps a resize in int8 whatever that adds to its error, which the caller measures.
    """
    rules: dict[type[Op], Sequence[Rule]] = {
        layers.Quantize: IN_INT8,
        layers.ImageResize: [] if all_integer else [_float_resize],
        layers.Layer: [_legalize_layer],
    }
    return rewrite(in_int8(graph), rules)


def legalize_again(graph: Graph) -> Graph:
    """`legalize` for a model that came from TFLite. Only the layers without a kernel change."""

    def unless_kernel(node: Node) -> Value | None:
        if not isinstance(node.op, layers.Layer) or not node.op.output or has_kernel(node):
            return None
        return _legalize_layer(node)

    graph = with_int16_layers(in_int8(graph) if was_int8(graph) else graph)
    graph = rewrite(graph, {layers.Requantize: [join_requantizations]})
    graph = rewrite(graph, {layers.Layer: [unless_kernel]})
    report_kernel_errors(graph, LITERT_REF)
    return graph


def _legalize_layer(node: Node) -> Value | None:
    op, inputs = node.op, node.inputs
    assert isinstance(op, layers.Layer)
    if op.output is None:
        return None
    if all(x.is_constant for x in inputs):
        operands = (x if x.formula else signed(x) for x in inputs)  # for a formula, that is a layer
        return _as_in_source(node, op.lower(ONNX, *operands))
    if isinstance(op, layers.Quantize):
        return None if has_conversion_kernel(op.output) else _quantized(inputs[0], op.output)
    if isinstance(op, layers.Requantize):
        return None
    if any(x.dtype is not DType.INT8 for x in (node.output, *inputs[:2])):
        return _in_float(node)
    if _gain(node) > _MAX_GAIN:
        return _in_float(node)
    match op:
        case layers.Linear():
            return _linear(node)
        case layers.Pooling():
            return _pool(op, node)
        case layers.Unary():
            return _unary(op, node)
        case layers.Binary():
            return _binary(op, node)
        case layers.Softmax():
            return _with_output(op, node, _PROBABILITY)
        case layers.ImageResize():
            _report_resize(op, node)
            return None
        case layers.Clip() if inputs[0].quantization != op.output:
            return op(layers.requantize(inputs[0], op.output))
        case layers.Clip() | layers.Mean() | layers.BatchMatMul():
            return None
    return _in_float(node)


def _gain(node: Node) -> float:
    """The largest factor by which a product or a sum rescales its integers."""
    scales = [max(x.quantization.scales) for x in node.inputs[:2] if x.quantization]
    if isinstance(node.op, layers.Linear | layers.BatchMatMul):
        return math.prod(scales) / quantization_of(node.output).scale
    if isinstance(node.op, layers.Binary) and node.op.function in ("add", "sub"):
        return max(scales) / quantization_of(node.output).scale
    return 1


def has_conversion_kernel(q: Quantization | None) -> bool:
    """Whether QUANTIZE and DEQUANTIZE take these parameters."""
    if q is None or q.axis is not None:
        return False
    return q.dtype in (DType.INT8, DType.UINT8) or (q.dtype is DType.INT16 and not q.zero_point)


def _quantized(x: Value, q: Quantization) -> Value:
    """Quantise by ONNX's formula, which needs far fewer operators than ties away from zero."""
    scales, zero_points = q.arrays(x.rank)
    steps = tosa.rint(tosa.divide(tosa.cast(x, DType.FLOAT32), scales))
    return tosa.annotate(tosa.cast(tosa.add(steps, zero_points), q.dtype), q)


def _as_in_source(node: Node, stored: Value | Sequence[Value]) -> Value:
    """A constant or a table that ONNX's rule computed, with the type of the node's result."""
    assert isinstance(stored, Value)
    q = quantization_of(node.output)
    return with_storage(tosa.annotate(stored, q.signed), q)


def _in_float(node: Node) -> Value:
    assert isinstance(node.op, layers.Layer)
    floats = (layers.Dequantize()(x) if x.quantization else x for x in node.inputs)
    return layers.Quantize(output=node.op.output)(replace(node.op, output=None)(*floats))


def _in_output_steps(error: float, unit: Quantization, node: Node) -> float:
    """An `error` in steps of `unit`, as steps of the node's result."""
    return error * unit.scale / quantization_of(node.output).scale


def _with_output(op: layers.Layer, node: Node, fixed: Quantization) -> Value | None:
    """For kernels that have only one output scale."""
    if op.output == fixed:
        return None
    if (error := _in_output_steps(1, fixed, node)) > _MAX_ERROR:
        return _in_float(node)
    description = f"TFLite's {op.name} gives only {fixed}, so it is requantised to {op.output}"
    approximated(node, description, math.ceil(error) + 1)
    return layers.requantize(replace(op, output=fixed)(*node.inputs), op.output)


def _unary(op: layers.Unary, node: Node) -> Value | None:
    """Keep TFLite's kernel if its fixed-point arithmetic suits the scales. Else use a table."""
    before, after = quantization_of(node.inputs[0]).scale, op.stored.scale
    if op.function in ("hard_swish", "leaky_relu") and before < _MAX_RATIO * after:
        return None
    fixed = _FIXED_OUTPUTS.get(op.function)
    if fixed and _in_output_steps(1, fixed, node) <= _MAX_ERROR and before <= 1:
        return _with_output(op, node, fixed)
    return _as_in_source(node, tosa.tabulated(lambda x: through_float(op, ONNX, x), *node.inputs))


def _binary(op: layers.Binary, node: Node) -> Value | None:
    a, b = node.inputs
    if op.function in ("add", "sub", "mul", "prelu"):
        return None
    if op.function in ("maximum", "minimum"):  # which commute with requantising
        if a.quantization == b.quantization == op.output:
            return None
        return op(*(layers.requantize(x, op.output) for x in (a, b)))
    if b.data is not None and b.type.size == 1:
        scalar = tosa.reshape(b, [1])
        if op.function == "div" and (divisor := data_of(dequantize(scalar)).item()):
            return replace(op, function="mul")(a, as_int8(1 / divisor, b.rank))
        return _as_in_source(node, tosa.tabulated(lambda x: through_float(op, ONNX, x, scalar), a))
    if a.data is not None and a.type.size == 1:
        scalar = tosa.reshape(a, [1])
        return _as_in_source(node, tosa.tabulated(lambda x: through_float(op, ONNX, scalar, x), b))
    return _in_float(node)


def _pool(op: layers.Pooling, node: Node) -> Value | None:
    """TFLite's pools never read the scales, but its MEAN and its convolutions do."""
    (x,) = node.inputs
    if x.rank != 4 or op.window.dilation != (1, 1) or not op.window.pads_less_than(op.kernel):
        return _in_float(node)
    if x.quantization == op.output:
        return None
    if isinstance(op, layers.MaxPooling):
        return layers.requantize(replace(op, output=x.quantization)(x), op.output)
    if np.any(op.window.padding):
        return in_unpadded_pieces(op, x)
    if op.kernel == x.shape[1:3] and op.activation == layers.UNBOUNDED:
        return layers.Mean((1, 2), output=op.output)(x)
    channels, share = x.shape[3], Quantization.of(DType.INT8, 1 / math.prod(op.kernel))
    ones = constant(np.ones((channels, *op.kernel, 1)), quantization=share)
    average = layers.Convolution(op.window, channels, activation=op.activation, output=op.output)
    return average(x, ones, layers.zero_bias(x, channels))


def _float_resize(node: Node) -> Value | None:
    op = node.op
    assert isinstance(op, layers.ImageResize)
    is_computed = op.output is not None and node.inputs[0].data is None
    return _in_float(node) if is_computed and resize_error(op, node) > _MAX_ERROR else None


def _report_resize(op: layers.ImageResize, node: Node) -> None:
    if error := resize_error(op, node):
        description = "TFLite's int8 bilinear resize has ten-bit coordinates and keeps its scale"
        approximated(node, description, math.ceil(error) + 1)


def _linear(node: Node) -> Value | None:
    _, weights, bias = node.inputs
    if weights.rank > 4:
        return _in_float(node)
    symmetric = not any(quantization_of(weights).zero_points)
    if weights.data is None or bias.data is None:
        return None if symmetric else _in_float(node)
    if not symmetric:
        return with_symmetric_weights(node) or _in_float(node)
    return _without_overflow(node, weights.data, bias.data)


def _without_overflow(node: Node, filters: Array, bias: Array) -> Value | None:
    """Quantisers give a channel of tiny weights a huge bias. Limit it, so that no sum wraps."""
    x, weights, old = node.inputs
    inputs = quantization_of(x)
    lowest, highest = dot_product_ranges(filters, -128 - inputs.zero_point, 127 - inputs.zero_point)
    safe = np.clip(bias, DType.INT32.min - lowest, DType.INT32.max - highest)
    ratio = (
        inputs.scale
        * np.array(quantization_of(weights).scales)
        / quantization_of(node.output).scale
    )
    worthwhile = (ratio * 2**31 >= 0.5) & (abs(safe - bias) * ratio < 0.25)
    if not (changed := np.count_nonzero(worthwhile & (safe != bias))):
        return None
    description = f"{changed} of {len(bias)} biases moved slightly, so that no int32 sum overflows"
    approximated(node, description, 1)
    return node.op(
        x, weights, constant(np.where(worthwhile, safe, bias), old.dtype, old.quantization)
    )
