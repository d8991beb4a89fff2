"""Turning dequantise, float layer, quantise into one quantised layer."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.errors import UnsupportedError
from samebits.ir import DType, Node, Op, Quantization, Value, constant, sources
from samebits.ir.rewrite import Rule
from samebits.layers.layer import quantization_of
from samebits.layers.scaling import uint8_offset
from samebits.numerics.profiles import ONNX, Profile
from samebits.passes.approximations import approximated
from samebits.passes.merging import real_constant

_SAME_SCALE = 2.0**-21  # two float32 roundings of the same product differ by less


def _stored(x: Value) -> Value | None:
    """The quantised tensor behind a dequantised one."""
    return x.operands[0] if isinstance(x.op, layers.Dequantize) else None


def _is_narrow(q: Quantization | None, per_channel: bool = False, bits: int = 8) -> bool:
    if q is None or q.dtype.bits > bits:
        return False
    return q.axis is None or (per_channel and q.axis == 0)


def drop_annotation(node: Node) -> Value | None:
    (x,) = node.inputs
    if isinstance(x.op, tosa.Annotate) or x.type == node.output.type:
        return tosa.annotate(x, node.output.quantization)
    return None


def sink_dequantize(node: Node) -> Value | None:
    """move(dequantize(q)) -> dequantize(move(q)), which holds for picking a maximum too."""
    first, *others = node.inputs
    op = node.op
    if (stored := _stored(first)) is None or first.op is None or node.output.quantization:
        return None
    q = quantization_of(stored)
    if isinstance(op, tosa.Concat):
        parts = [_stored(x) for x in others]
        others = [part for part in parts if part and part.quantization == q]
        if len(others) < len(parts):
            return None
    elif isinstance(op, tosa.Pad):
        if q.axis is not None or others[0].data is None or others[0].data.any():
            return None
        others = [constant(np.full(others[0].shape, q.zero_point), quantization=q)]
    elif isinstance(op, layers.MaxPooling):
        if op.activation != layers.UNBOUNDED or not _is_narrow(q):
            return None
        op = replace(op, output=q)
    elif any(x.dtype.is_float for x in others):
        return None
    try:
        moved = op(stored, *others)
    except UnsupportedError:  # per-channel scales do not survive this move
        return None
    with sources(first.node):
        return first.op(moved)


def hoist_quantize(node: Node) -> Value | None:
    """quantize(move(x)) -> move(quantize(x)), to bring it next to the layer that makes `x`."""

    def is_move(x: Value) -> bool:
        return isinstance(x.op, tosa.Reshape | tosa.Transpose | tosa.Concat) and not x.shared

    (last,) = node.inputs
    if not is_move(last) or not _is_narrow(node.output.quantization):
        return None
    moves, hoisted = [last], dict[Value, Value]()
    for moved in moves:  # the whole chain at once, or each link would cost a sweep of the graph
        moves += filter(is_move, moved.operands)
    for moved in reversed(moves):
        assert moved.op is not None
        parts = [hoisted.get(part) or node.op(part) for part in moved.operands]
        with sources(moved.node):
            hoisted[moved] = moved.op(*parts)
    return hoisted[last]


def fuse_requantize(node: Node, bits: int = 8) -> Value | None:
    (x,) = node.inputs
    stored, output = _stored(x), node.output.quantization
    if stored is None or x.dtype is not DType.FLOAT32:
        return None
    if stored.dtype.bits <= 16 and stored.quantization == output:
        return stored
    if all(_is_narrow(q, bits=bits) for q in (stored.quantization, output)):
        return layers.Requantize(output=output)(stored)
    return None


def fold_quantize(node: Node) -> Value | None:
    """Weights that a file stores as floats are quantised as ONNX defines it, under any profile."""
    (x,) = node.inputs
    return None if x.data is None else quantized_constant(x, quantization_of(node.output), ONNX)


def quantized_constant(x: Value, output: Quantization, profile: Profile) -> Value:
    stored = layers.Quantize(output=output).lower(profile, x).data
    assert stored is not None
    return constant(stored.astype(np.int64) + uint8_offset(output), quantization=output)


def fuse_layer(node: Node, bits: int = 8) -> Value | None:
    (y,), output = node.inputs, node.output.quantization
    layer = y.op
    if not isinstance(layer, layers.Layer) or isinstance(layer, layers.Dequantize):
        return None
    if y.shared or y.dtype is not DType.FLOAT32 or not _is_narrow(output, bits=bits):
        return None
    linear = isinstance(layer, layers.Linear)
    operands = []
    for position, x in enumerate(y.operands[:2] if linear else y.operands):
        stored = _stored(x)
        if stored is None or not _is_narrow(stored.quantization, linear and position == 1, bits):
            return None
        operands.append(stored)
    if linear:
        if (bias := _integer_bias(y, quantization_of(node.output), *operands)) is None:
            return None
        operands.append(bias)
    with sources(y.node):
        if isinstance(layer, layers.MaxPooling):
            pooled = replace(layer, output=operands[0].quantization)(*operands)
            return layers.requantize(pooled, output)
        return replace(layer, output=output)(*operands)


def _integer_bias(y: Value, output: Quantization, x: Value, weights: Value) -> Value | None:
    """The bias of the layer `y` in steps of the accumulator, or None if it has no int32 form."""
    bias = y.operands[2]
    steps = np.float32(quantization_of(x).scale) * np.array(quantization_of(weights).scales, "f4")
    if not np.all(np.isfinite(steps) & (steps > 0)):
        return None
    wanted, stored = Quantization.of(DType.INT32, steps, axis=0), _stored(bias)
    if stored is not None and stored.dtype is DType.INT32:
        declared = quantization_of(stored)
        ratio = np.array(declared.scales) / steps
        if np.all(abs(ratio - 1) <= _SAME_SCALE) and not any(declared.zero_points):
            return tosa.annotate(stored, wanted)
    if (real := real_constant(bias)) is None:
        return None
    with np.errstate(all="ignore"):
        counts = np.rint(real / steps)
    if not np.all(abs(counts) < 2**31):
        return None
    if np.any(counts * steps != real):
        description = "the bias was rounded to the input's scale times the weights'"
        approximated(y.node, description, math.ceil(float(steps.max()) / 2 / output.scales[0]))
    return constant(counts, quantization=wanted)


QDQ: dict[type[Op], list[Rule]] = {
    tosa.Annotate: [drop_annotation],
    tosa.Movement: [sink_dequantize],
    layers.MaxPooling: [sink_dequantize],
    layers.Quantize: [fold_quantize, fuse_requantize, fuse_layer, hoist_quantize],
}
