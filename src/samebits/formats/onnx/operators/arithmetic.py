"""Elementwise arithmetic, activations and reductions."""

from __future__ import annotations

import math
from functools import partial

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.model import known, normalized_axis
from samebits.formats.onnx.registry import reads
from samebits.ir import Shape, Value

for _name in ("Add", "Sub", "Mul", "Div"):
    reads(_name)(partial(layers.binary, _name.lower()))


@reads("Relu")
def relu(x: Value) -> Value:
    return layers.Clip(activation=layers.RELU)(x)


@reads("Sigmoid")
def sigmoid(x: Value) -> Value:
    return layers.Unary("sigmoid")(x)


@reads("Clip")
def clip_1(x: Value, *, min: float = -math.inf, max: float = math.inf) -> Value:
    return layers.Clip(activation=layers.Bounds(min if min < max else max, max))(x)


@reads("Clip", since=11)
def clip_11(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    require(all(b is None or b.type.size == 1 for b in (low, high)), "each bound must be one value")
    bounds = {name: bound for name, bound in (("min", low), ("max", high)) if bound is not None}
    if all(bound.data is not None for bound in bounds.values()):
        return clip_1(x, **{name: known(bound, "a bound").item() for name, bound in bounds.items()})
    x = x if low is None else layers.binary("maximum", x, low)
    return x if high is None else layers.binary("minimum", x, high)


@reads("Softmax")
def softmax_1(x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all axes from `axis` on count as one."""
    axis = normalized_axis(axis, x.rank)
    if math.prod(x.shape[axis:]) == x.shape[axis]:
        return layers.Softmax(axis)(x)
    rows = tosa.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
    return tosa.reshape(layers.Softmax(1)(rows), x.shape)


@reads("Softmax", since=13)
def softmax_13(x: Value, *, axis: int = -1) -> Value:
    return layers.Softmax(normalized_axis(axis, x.rank))(x)


@reads("ReduceMean")
def reduce_mean(
    x: Value,
    axes_operand: Value | None = None,
    *,
    axes: Shape = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    if axes_operand is not None:
        axes = tuple(known(axes_operand, "axes").ravel())
    if not axes and noop_with_empty_axes:
        return x
    reduced = sorted({normalized_axis(axis, x.rank) for axis in axes or range(x.rank)})
    y = layers.Mean(tuple(reduced))(x)
    kept = (size for axis, size in enumerate(x.shape) if axis not in reduced)
    return y if keepdims else tosa.reshape(y, kept)
