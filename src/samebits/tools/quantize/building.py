"""Carrying out a plan: from the float graph to the quantised one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import DType, Graph, Node, Quantization, Value, constant
from samebits.ir.rewrite import attributed_to, fresh_parameters, with_values
from samebits.layers.layer import data_of, quantization_of
from samebits.tools.quantize.network import FloatNetwork
from samebits.tools.quantize.planning import QuantizationPlan, constant_scale, keeps_scale


def quantized_graph(
    network: FloatNetwork, plan: QuantizationPlan, watched: Sequence[int] = ()
) -> tuple[Graph, list[Value]]:
    """The quantised graph, with the same interface, and the `watched` tensors in it."""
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
        y, inputs = node.outputs[0], list(node.inputs)
        position = network.positions.get(y, -1)
        for at, (data, q) in plan.constants.get(position, {}).items():
            inputs[at] = constant(data, None if y in chosen else inputs[at].dtype, q)
        with attributed_to(node):
            if y in chosen:
                stored[y] = _integer_layer(node, plan, position, list(map(rounded, inputs)))
                results = [stored[y]]
            elif position in plan.constants:
                floats[y] = _float_layer(node, list(map(as_float, inputs)))
                results = [floats[y]]
            else:
                results = list(node.op.apply(*map(as_float, inputs)))
                floats |= zip(node.outputs, results)
        for old, new in zip(node.outputs, results):
            if position not in plan.factors:  # or it is no longer the source's tensor
                new.set_label(old.label)
    built = with_values(graph, parameters, list(map(as_float, graph.results)))
    tensors = (network.tensors[at] for at in watched)
    return built, [stored[x] if x in chosen else floats[x] for x in tensors]


def _float_layer(node: Node, operands: list[Value]) -> Value:
    """Its weights may be int8."""
    dtype = node.output.dtype
    if not isinstance(node.op, tosa.Gather):
        return node.op(*(layers.Dequantize(dtype)(x) if x.quantization else x for x in operands))
    table, indices = operands  # only the rows that are looked up are dequantised
    parts = data_of(table), quantization_of(table).arrays(table.rank)[0]
    steps, scales = (tosa.cast(node.op(constant(x), indices), DType.FLOAT32) for x in parts)
    return tosa.cast(tosa.mul(steps, scales), dtype)


def _integer_layer(
    node: Node, plan: QuantizationPlan, position: int, operands: list[Value]
) -> Value:
    """All `operands` are quantised already, except for a bias and constants other than weights."""
    op, output = node.op, plan.scales[position]

    def stored(x: Value, q: Quantization | None = None) -> Value:
        if x.dtype.is_float and x.data is not None:
            q = q or constant_scale(x, output.dtype)
            steps = np.rint(x.data.astype(np.float64) / q.scale) + q.zero_point
            return constant(np.clip(steps, q.dtype.min, q.dtype.max), quantization=q)
        return layers.requantize(x, q) if q and x.quantization else x

    if isinstance(op, layers.Linear):
        x, weights, bias = stored(operands[0]), operands[1], data_of(operands[2])
        is_wide = output.dtype is DType.INT16 and plan.settings.format.has_tflite_kernels
        steps = np.float32(quantization_of(x).scale) * quantization_of(weights).arrays(1)[0]
        bias_type = Quantization.of(DType.INT64 if is_wide else DType.INT32, steps, axis=0)
        counts = np.rint(bias.astype(np.float64) / steps)
        operands = [x, weights, constant(counts, quantization=bias_type)]
    else:
        compares = isinstance(op, layers.Binary) and op.function in ("maximum", "minimum")
        operands = [stored(x, output if keeps_scale(node) or compares else None) for x in operands]
    return (replace(op, output=output) if isinstance(op, layers.Layer) else op)(*operands)
