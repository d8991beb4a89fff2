"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.onnx.registry import (
    READERS,
    Context,
    attribute_names,
    chosen,
    reads,
)
from samebits.formats.ops import arithmetic, arrays
from samebits.formats.ops.arithmetic import add, binary, div, in_floats, mul, scaled, sub, unary
from samebits.formats.ops.operands import constant_value, normalized_axis
from samebits.ir import Value, constant


@reads("Relu")
def relu(x: Value) -> Value:
    return layers.Clip(activation=layers.RELU)(x)


@reads("Clip")
def clip_1(x: Value, *, min: float = -math.inf, max: float = math.inf) -> Value:
    return arithmetic.clip(x, min if min < max else max, max)


@reads("Clip", since=11)
def clip_11(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    bounds = {name: bound for name, bound in (("min", low), ("max", high)) if bound is not None}
    require(all(bound.type.size == 1 for bound in bounds.values()), "a bound must be one value")
    exact = x.dtype.is_float or x.dtype.bits < 64  # a layer's bounds are floats
    if exact and all(bound.data is not None for bound in bounds.values()):
        numbers = {name: constant_value(bound, "a bound").item() for name, bound in bounds.items()}
        return clip_1(x, **numbers)
    x = x if low is None else arithmetic.maximum(x, tosa.reshape(low, ()))
    return x if high is None else arithmetic.minimum(x, tosa.reshape(high, ()))


@reads("Sigmoid")
def sigmoid(x: Value) -> Value:
    return unary("sigmoid", x)


@reads("Tanh")
def tanh(x: Value) -> Value:
    return unary("tanh", x)


@reads("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return unary("hard_sigmoid", x, alpha, beta)


@reads("HardSwish")
def hard_swish(x: Value) -> Value:
    return unary("hard_swish", x)


@reads("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return unary("leaky_relu", x, alpha)


@reads("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return binary("prelu", x, slope)


@reads("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return tosa.select(tosa.greater(x, alpha), x, 0)


@reads("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return unary("elu", x) if alpha == 1 else unary("elu", x, alpha)


@reads("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return in_floats(lambda x: mul(elu(x, alpha=alpha), gamma), x)


@reads("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    def curve(x: Value) -> Value:
        return tosa.select(tosa.greater(0, x), mul(tosa.expm1(div(x, alpha)), alpha), x)

    return in_floats(curve, x)


@reads("Gelu", "com.microsoft.Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return unary(chosen({"none": "gelu", "tanh": "gelu_tanh"}, "approximate", approximate), x)


@reads("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return in_floats(lambda x: mul(x, sigmoid(scaled(x, alpha))), x)


@reads("Softplus")
def softplus(x: Value) -> Value:
    return in_floats(
        lambda x: add(relu(x), tosa.log1p(unary("exp", unary("neg", unary("abs", x))))), x
    )


@reads("Mish")
def mish(x: Value) -> Value:
    return in_floats(lambda x: mul(x, tanh(softplus(x))), x)


@reads("Softsign")
def softsign(x: Value) -> Value:
    return in_floats(lambda x: div(x, add(unary("abs", x), 1)), x)


@reads("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    def shrunk(x: Value) -> Value:
        above = tosa.select(tosa.greater(x, lambd), sub(x, bias), 0)
        return tosa.select(tosa.greater(-lambd, x), add(x, bias), above)

    return in_floats(shrunk, x)


@reads("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return add(mul(x, alpha), beta)


@reads("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return mul(tanh(mul(x, beta)), alpha)


@reads("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return mul(softplus(mul(x, beta)), alpha)


# The activations that recurrent and fused operators can name, in any letter case.
_NAMES = """Affine Clip Elu HardSigmoid HardSwish LeakyRelu ParametricSoftplus Relu ScaledTanh Selu
Sigmoid Softplus Softsign Tanh ThresholdedRelu"""
_NAMED: dict[str, Callable[..., Any]] = {name.lower(): READERS[name][1] for name in _NAMES.split()}


def parameter_names(name: str) -> list[str]:
    return attribute_names(chosen(_NAMED, "the activation", name.lower()))


def named(name: str, *parameters: float) -> Callable[[Value], Value]:
    """An activation that another operator's attributes describe."""
    given = dict(zip(parameter_names(name), parameters))
    return partial(_NAMED[name.lower()], **given)


def _softmax(x: Value, axis: int) -> Value:
    return layers.Softmax(axis)(x)


def _log_softmax(x: Value, axis: int) -> Value:
    def logarithms(x: Value) -> Value:
        shifted = sub(x, tosa.Reduce("MAX", axis)(x))
        # The largest terms are exactly 1. Summing the others apart keeps their digits.
        total, largest = tosa.Reduce("SUM", axis), tosa.equal(shifted, 0)
        others = total(tosa.select(largest, 0, unary("exp", shifted)))
        return sub(shifted, tosa.log1p(add(others, sub(total(tosa.cast(largest, x.dtype)), 1))))

    return in_floats(logarithms, x)


def _hardmax(x: Value, axis: int) -> Value:
    if not x.type.size:
        return x
    on, off = constant(1, x.dtype), constant(0, x.dtype)
    return arrays.one_hot(tosa.ArgMax(axis)(x), x.shape[axis], on, off, axis)


def along_axis(
    function: Callable[[Value, int], Value], x: Value, *, context: Context, axis: int | None = None
) -> Value:
    """Before opset 13, all axes from `axis` on count as one."""
    flattens = context.opset < 13
    default = min(1, x.rank - 1) if flattens else -1
    axis = normalized_axis(default if axis is None else axis, x.rank)
    if not flattens or math.prod(x.shape[axis:]) == x.shape[axis]:
        return function(x, axis)
    rows = tosa.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
    return tosa.reshape(function(rows, 1), x.shape)


softmax = reads("Softmax")(partial(along_axis, _softmax))
reads("LogSoftmax")(partial(along_axis, _log_softmax))
reads("Hardmax")(partial(along_axis, _hardmax))
