"""Changing between int8 and uint8, which hold the same steps 128 apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import DType, Graph, Node, Quantization, Value, constant
from samebits.ir.regions import map_regions
from samebits.ir.rewrite import fresh_parameters, inline, with_values
from samebits.layers.layer import quantization_of
from samebits.layers.linear import Product


def with_storage(x: Value, q: Quantization) -> Value:
    """`x` under parameters that differ from its own only in their type and zero points."""
    if x.literal is not None:
        shift = q.zero_points[0] - quantization_of(x).zero_points[0]
        return constant(x.literal.astype(np.int16) + shift, quantization=q)
    if isinstance(x.op, layers.Requantize) and x.operands[0].quantization == q:
        return x.operands[0]
    return layers.requantize(x, q)


def signed(x: Value) -> Value:
    q = x.quantization
    if q and q.dtype is DType.INT4 and x.data is not None:
        return constant(x.data, quantization=replace(q, dtype=DType.INT8))
    return with_storage(x, q.signed) if q and q.dtype is DType.UINT8 else x


def _as_uint8(q: Quantization) -> Quantization:
    if q.dtype is not DType.INT8 or q.axis is not None:
        return q
    return Quantization.of(DType.UINT8, q.scale, q.zero_point + 128)


def _unsigned(x: Value) -> Value:
    q = x.quantization
    return with_storage(x, _as_uint8(q)) if q and _as_uint8(q) != q else x


def in_int8(graph: Graph) -> Graph:
    """uint8 becomes int8, except at the interface and where raw values are read."""
    return _changed(graph, signed, lambda q: q.signed, keeps_weights=False)


def with_uint8_activations(graph: Graph) -> Graph:
    """The opposite, but weights stay as they are."""
    return _changed(graph, _unsigned, _as_uint8, keeps_weights=True)


def _changed(
    graph: Graph,
    change: Callable[[Value], Value],
    change_output: Callable[[Quantization], Quantization],
    keeps_weights: bool,
) -> Graph:
    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = node.op
        if not (keeps_weights and isinstance(op, Product | layers.Dequantize)):
            inputs = [change(x) if x.is_constant else x for x in inputs]
        if isinstance(op, layers.Layer):
            return replace(op, output=op.output and change_output(op.output)).apply(*inputs)
        if isinstance(op, tosa.Movement):
            return op.apply(*inputs)
        op = map_regions(op, lambda region: _changed(region, change, change_output, keeps_weights))
        return list(map(change, op.apply(*map(_as_declared, inputs, node.inputs))))

    parameters = fresh_parameters(graph)
    results = inline(graph, list(map(change, parameters)), translate)
    return with_values(graph, parameters, list(map(_as_declared, results, graph.results)))


def _as_declared(x: Value, declared: Value) -> Value:
    return x if x.dtype is declared.dtype else with_storage(x, quantization_of(declared))


def join_requantizations(node: Node) -> Value | None:
    """Two in a row are one, if either changes only between int8 and uint8."""
    (middle,), last = node.inputs, quantization_of(node.output)
    if not isinstance(middle.op, layers.Requantize):
        return None
    (x,) = middle.operands
    is_exact = quantization_of(middle).signed in (quantization_of(x).signed, last.signed)
    return layers.requantize(x, last) if is_exact else None
