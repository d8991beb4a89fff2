"""Layers that went from TFLite to ONNX go back to the kernels that they came from.

`legalize` gives any other model int8 kernels or floats, whichever stays closest to real arithmetic.
These rules prefer the kernel, in uint8 and int16 too, so that a round trip keeps every byte.
"""

from __future__ import annotations

import math
from functools import partial, update_wrapper

from samebits import layers, tosa
from samebits.ir import DType, Graph, Node, Op, Quantization, Value, constant
from samebits.ir.rewrite import Rule, rewrite
from samebits.layers.layer import quantization_of
from samebits.layers.linear import Product
from samebits.passes.qdq import fuse_layer, fuse_requantize, sink_dequantize

_SCALE_TOLERANCE = 1e-3  # of a kernel whose output has a fixed scale


def was_int8(graph: Graph) -> bool:
    """Whether an int8 model's activations became uint8 on its way to ONNX.

    If so, a product has uint8 input and int8 weights, which no TFLite layer has.
    """
    products = (node.inputs for node in graph.nodes if isinstance(node.op, Product))
    return any((x.dtype, w.dtype) == (DType.UINT8, DType.INT8) for x, w, *_ in products)


def with_int16_layers(graph: Graph) -> Graph:
    """Fuse the int16 layers too, which reading leaves in floats between conversions."""

    def wide(rule: Rule) -> Rule:
        return update_wrapper(partial(rule, bits=16), rule)  # type: ignore[call-arg]

    rules: dict[type[Op], list[Rule]] = {
        layers.Quantize: [wide(fuse_requantize), wide(fuse_layer)],
        layers.Linear: [_with_int64_bias],
        tosa.Movement: [sink_dequantize],
    }
    return rewrite(graph, rules)


def _with_int64_bias(node: Node) -> Value | None:
    """Widen an int16 layer's bias, as TFLite's converter does. The sums have the bias's type."""
    x, weights, bias = node.inputs
    if x.dtype is not DType.INT16 or bias.dtype is not DType.INT32 or bias.literal is None:
        return None
    return node.op(x, weights, constant(bias.literal, DType.INT64))


def has_kernel(node: Node) -> bool:
    """Whether a quantised layer is one of TFLite's operators as it stands."""
    op, (x, *others), output = node.op, node.inputs, quantization_of(node.output)
    scales = [
        output,
        *(y.quantization for y in node.inputs[: 1 if isinstance(op, layers.Linear) else 2]),
    ]
    if not all(q and q.dtype is x.dtype and q.axis is None for q in scales):
        return False
    if x.dtype not in (DType.INT8, DType.UINT8, DType.INT16):
        return False
    if x.dtype is DType.INT16 and any(q and q.zero_point for q in scales):
        return False
    match op:
        case layers.Linear():
            return _takes_weights(x, others[0])
        case layers.Pooling():
            fits = x.rank == 4 and op.window.dilation == (1, 1)
            return fits and op.window.pads_less_than(op.kernel) and x.quantization == output
        case layers.Softmax() | layers.Unary(function="sigmoid" | "tanh"):
            return _is_fixed_output(op, output)
        case layers.Unary(function="hard_swish"):
            return x.dtype is not DType.INT16
        case layers.Unary(function="abs" | "exp" | "gelu" | "gelu_tanh") | layers.BatchMatMul():
            return x.dtype is not DType.UINT8
        case layers.Binary(function="maximum" | "minimum") | layers.ImageResize():
            return len(set(scales)) == 1
        case layers.Binary(function="add" | "sub" | "mul") | layers.Unary(function="leaky_relu"):
            return True
    return isinstance(op, layers.Mean | layers.Clip)


def _takes_weights(x: Value, weights: Value) -> bool:
    q = quantization_of(weights)
    if weights.rank > 4:
        return False
    if x.dtype is DType.UINT8:
        return q.dtype is DType.UINT8 and q.axis is None
    return q.dtype is DType.INT8 and not any(q.zero_points)


def _is_fixed_output(op: Op, output: Quantization) -> bool:
    q = output.signed
    is_centred = q.dtype is DType.INT16 or getattr(op, "function", "") == "tanh"
    scale, zero_point = (1 / -q.dtype.min, 0) if is_centred else (1 / 256, -128)
    return q.zero_point == zero_point and math.isclose(q.scale, scale, rel_tol=_SCALE_TOLERANCE)
