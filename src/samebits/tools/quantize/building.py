"""Carrying out a plan: from the float graph to the quantised one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, DType, Graph, Node, Quantization, TensorType, Value, constant
from samebits.ir.rewrite import attributed_to, fresh_parameters, inline, with_values
from samebits.layers.arranging import along
from samebits.layers.layer import quantization_of
from samebits.passes.symmetric_weights import WEIGHT_LIMIT
from samebits.tools.quantize.network import FloatNetwork
from samebits.tools.quantize.planning import QuantizationPlan, keeps_scale
from samebits.tools.quantize.ranges import covering

SWITCHES = "samebits/switches"

_BIAS_LIMIT = 2**30  # leaves half of the int32 range for the sum of products
_SMALLEST_RATIO = 2.0**-30  # of an accumulator's scale to a result's. XNNPACK refuses 2^-32


def quantized_graph(
    network: FloatNetwork, plan: QuantizationPlan, twins: Mapping[Node, Node] | None = None
) -> tuple[Graph, list[Value]]:
    """The quantised graph, with the same interface, and the results of the plan's layers in it.

    `twins` has each layer as it was calibrated, if that was for other sizes.
    """
    graph, chosen = network.graph, {network.tensors[at] for at in plan.layers}
    parameters = fresh_parameters(graph)
    floats, stored = dict(zip(graph.parameters, parameters)), dict[Value, Value]()

    def as_float(x: Value) -> Value:
        if x in stored and x not in floats:
            with attributed_to(x.node or node):
                floats[x] = layers.Dequantize(x.dtype)(stored[x])
        return floats.get(x, x)

    def rounded(x: Value) -> Value:
        if x not in stored and x in floats and x.dtype.is_float:
            stored[x] = layers.Quantize(output=plan.scales[network.positions[x]])(floats[x])
        return stored.get(x) or floats.get(x, x)

    for node in graph.nodes:
        with attributed_to(node):
            if node.outputs[0] in chosen:
                twin = (twins or {}).get(node)
                y = _quantized_layer(network, plan, node, list(map(rounded, node.inputs)), twin)
                stored[node.output], results = y, [y]
            else:
                results = list(node.op.apply(*map(as_float, node.inputs)))
                floats |= zip(node.outputs, results)
        for old, new in zip(node.outputs, results):
            new.set_label(old.label)
    built = with_values(graph, parameters, list(map(as_float, graph.results)))
    return built, [stored[network.tensors[at]] for at in plan.layers]


def switched_graph(
    network: FloatNetwork, plan: QuantizationPlan, candidates: Sequence[int]
) -> Graph:
    """The float graph with an extra input: a switch for each candidate, which quantises it."""
    switches = Value(TensorType(DType.BOOL, (len(candidates),)))
    numbers = {network.tensors[position]: number for number, position in enumerate(candidates)}

    def rounded(old: Value, x: Value) -> Value:
        q = plan.scales.get(network.positions.get(old, -1))
        return layers.Quantize(output=q)(x) if q else x

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        results = node.op.apply(*inputs)
        if (number := numbers.get(node.outputs[0])) is None:
            return results
        y = _quantized_layer(network, plan, node, list(map(rounded, node.inputs, inputs)))
        is_on = tosa.reshape(tosa.slice_axis(switches, 0, number, number + 1), ())
        return [tosa.select(is_on, layers.Dequantize(node.output.dtype)(y), results[0])]

    parameters = fresh_parameters(network.graph)
    graph = with_values(network.graph, parameters, inline(network.graph, parameters, translate))
    return replace(graph, inputs={**graph.inputs, SWITCHES: switches})


def _quantized_layer(
    network: FloatNetwork,
    plan: QuantizationPlan,
    node: Node,
    operands: list[Value],
    twin: Node | None = None,
) -> Value:
    """All `operands` but the constants are quantised already."""
    op, output = node.op, plan.scales[network.positions[node.output]]

    def stored(x: Value, q: Quantization | None = None) -> Value:
        if x.dtype.is_float and x.data is not None:
            q = q or covering(output.dtype, float(x.data.min()), float(x.data.max()))
            steps = np.rint(x.data.astype(np.float64) / q.scale) + q.zero_point
            return constant(np.clip(steps, q.dtype.min, q.dtype.max), quantization=q)
        return layers.requantize(x, q) if q and x.quantization else x

    if isinstance(op, layers.Linear):
        x = stored(operands[0])
        means = plan.means.get(network.positions.get(node.inputs[0], -1))
        weights, bias = _parameters(twin or node, quantization_of(x).scale, output.scale, means)
        is_wide = output.dtype is DType.INT16 and plan.settings.format != "onnx"
        steps = np.float32(quantization_of(x).scale) * quantization_of(weights).arrays(1)[0]
        bias_type = Quantization.of(DType.INT64 if is_wide else DType.INT32, steps, axis=0)
        operands = [x, weights, constant(np.rint(bias / steps), quantization=bias_type)]
    else:
        compares = isinstance(op, layers.Binary) and op.function in ("maximum", "minimum")
        operands = [stored(x, output if keeps_scale(node) or compares else None) for x in operands]
    return (replace(op, output=output) if isinstance(op, layers.Layer) else op)(*operands)


def _parameters(
    node: Node, input_scale: float, output_scale: float, means: Sequence[float] | None
) -> tuple[Value, Array]:
    """Symmetric weights with a scale for each channel, and the float bias that goes with them."""
    weights, bias = (np.asarray(x.data, np.float64) for x in node.inputs[1:])
    rows = weights.reshape(len(weights), -1)
    # A channel with tiny weights gets a larger scale than they need, so that its bias fits.
    least = np.maximum(abs(bias) / _BIAS_LIMIT, output_scale * _SMALLEST_RATIO) / input_scale
    scales = np.maximum(abs(rows).max(axis=1) / WEIGHT_LIMIT, least)
    q = Quantization.of(DType.INT8, scales, axis=0)
    steps = np.rint(rows / q.arrays(2)[0])
    if means is not None:
        errors = (steps * q.arrays(2)[0] - rows).reshape(weights.shape)
        bias = bias - _mean_response(node, errors, np.array(means))
    return constant(steps.reshape(weights.shape), quantization=q), bias


def _mean_response(node: Node, weights: Array, means: Array) -> Array:
    """What `weights` add to each channel of the layer's result, on average."""
    op, x, kernel = node.op, node.inputs[0], weights.shape[1:-1]
    if isinstance(op, layers.Convolution):  # a tap counts only where it is not on the padding
        window = op.window
        for axis, size in enumerate(node.output.shape[1:-1]):
            starts = np.arange(size) * window.stride[axis] - window.padding[axis][0]
            taps = starts[:, None] + np.arange(kernel[axis]) * window.dilation[axis]
            inside = ((taps >= 0) & (taps < x.shape[axis + 1])).mean(axis=0)
            weights = weights * along(axis + 1, weights.ndim, inside)
    elif isinstance(op, layers.TransposeConvolution):
        weights = weights / math.prod(op.stride)
    each = weights.shape[-1]
    groups = len(means) // each
    grouped = weights.reshape(groups, len(weights) // groups, -1, each)
    return np.asarray((grouped * means.reshape(groups, 1, 1, each)).sum(axis=(2, 3)).ravel())
