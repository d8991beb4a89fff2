"""int8 forms of the float operators that quantisers leave between a dequantise and a quantise.

Each rule matches the quantise node, and changes the result by at most one rounding.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, DType, Node, Quantization, Value, constant, sources
from samebits.ir.rewrite import Rule
from samebits.layers.layer import quantization_of
from samebits.passes.merging import real_constant

_UNIT = 64  # a constant c is stored as ±64 with the scale |c| / 64, which is exact
_MAX_GAIN = 32  # in output steps for each input step. Beyond it a bias would be too coarse


def as_int8(number: float, rank: int) -> Value:
    scale = Quantization.of(DType.INT8, abs(number) / _UNIT)
    return constant(np.full((1,) * rank, _UNIT * np.sign(number)), quantization=scale)


def _is_int8(x: Value) -> bool:
    return x.quantization is not None and x.dtype is DType.INT8 and x.quantization.axis is None


def _stored(x: Value) -> Value | None:
    """The int8 tensor behind a dequantised one."""
    dequantized = isinstance(x.op, layers.Dequantize) and x.dtype is DType.FLOAT32
    return x.operands[0] if dequantized and _is_int8(x.operands[0]) else None


def binary_with_scalar(node: Node) -> Value | None:
    (y,) = node.inputs
    if not isinstance(y.op, layers.Binary) or y.shared or not _is_int8(node.output):
        return None
    if all(x.data is None for x in y.operands):
        return None
    operands = []
    for x in y.operands:
        if x.data is not None and x.type.size == 1 and 1e-30 < abs(x.data.item()) < 1e30:
            operands.append(as_int8(x.data.item(), x.rank))
        elif stored := _stored(x):
            operands.append(stored)
        else:
            return None
    with sources(y.node):
        return replace(y.op, output=node.output.quantization)(*operands)


def _without_channel_constant(y: Value, function: str) -> tuple[Value, Array] | None:
    """The other operand, if `y` is its sum or product with a number for each channel."""
    if not isinstance(y.op, layers.Binary) or y.op.function != function or y.shared:
        return None
    for x, other in (y.operands, y.operands[::-1]):
        numbers = real_constant(other)
        if numbers is not None and x.shape == y.shape and other.shape[-1:] == (numbers.size,):
            return x, np.broadcast_to(numbers.ravel(), y.shape[-1:]).astype(np.float64)
    return None


def per_channel_affine(node: Node) -> Value | None:
    """A batch norm, or a factor or an offset for each channel, becomes a depthwise convolution."""
    (y,), output = node.inputs, quantization_of(node.output)
    if not isinstance(y.op, layers.Binary) or not y.rank or not _is_int8(node.output):
        return None
    channels = y.shape[-1]
    product, offsets = _without_channel_constant(y, "add") or (y, np.zeros(channels))
    x, factors = _without_channel_constant(product, "mul") or (product, np.ones(channels))
    if x is y or (stored := _stored(x)) is None:
        return None
    if product not in (x, y) and not _is_one_source_node(product, y):
        return None
    step = quantization_of(stored).scale
    if not np.all((abs(factors) * step < _MAX_GAIN * output.scale) & np.isfinite(offsets)):
        return None
    # Where a factor is next to nothing, its scale is chosen for the bias to fit.
    least = np.maximum(abs(offsets) * 2**-30, output.scale * 2**-20) / step
    q = Quantization.of(DType.INT8, np.maximum(abs(factors) / _UNIT, least), axis=0)
    weights = constant(np.rint(factors / q.scales).reshape(-1, 1, 1, 1), quantization=q)
    bias = constant(np.rint(offsets / q.scales / step), DType.INT32)
    layer = layers.Convolution(groups=channels, activation=y.op.activation, output=output)
    with sources(y.node):
        image = stored if y.rank == 4 else tosa.reshape(stored, (1, 1, -1, channels))
        return tosa.reshape(layer(image, weights, bias), y.shape)


def _is_one_source_node(product: Value, y: Value) -> bool:
    """Whether one source node is both the product and the sum after it."""
    assert product.node and y.node and isinstance(product.op, layers.Binary)
    together = set(product.node.sources) <= set(y.node.sources)
    return together and product.op.activation == layers.UNBOUNDED


def min_or_max_reduction(node: Node) -> Value | None:
    """A maximum or a minimum along some axes can be taken on the stored values instead."""
    (y,) = (x,) = node.inputs
    reductions = []
    while isinstance(x.op, tosa.Reduce) and x.op.kind in ("MAX", "MIN") and not x.shared:
        reductions.append(x.op)
        (x,) = x.operands
    if not reductions or (stored := _stored(x)) is None or not _is_int8(node.output):
        return None
    with sources(y.node):
        picked = tosa.annotate(stored, None)
        for reduction in reversed(reductions):
            picked = reduction(picked)
        picked = tosa.annotate(picked, stored.quantization)
        return layers.requantize(picked, node.output.quantization)


IN_INT8: list[Rule] = [binary_with_scalar, per_channel_affine, min_or_max_reduction]
