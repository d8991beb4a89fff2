"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from samebits import tosa
from samebits.errors import require
from samebits.formats.onnx.registry import READERS, Context, attribute_names, reads
from samebits.formats.ops import activations, arithmetic, arrays
from samebits.formats.ops.arithmetic import add, binary, mul, unary
from samebits.formats.ops.operands import chosen, normalized_axis
from samebits.ir import Value, constant

reads("Celu")(activations.celu)
reads("Elu")(activations.elu)
reads("Gelu", "com.microsoft.Gelu")(activations.gelu)
reads("Mish")(activations.mish)
reads("Relu")(activations.relu)
reads("Selu")(activations.selu)
reads("Shrink")(activations.shrink)
reads("Softplus")(activations.softplus)
reads("Softsign")(activations.softsign)
reads("Swish")(activations.swish)


@reads("Clip")
def clip_1(x: Value, *, min: float = -math.inf, max: float = math.inf) -> Value:
    return arithmetic.clip(x, min if min < max else max, max)


@reads("Clip", since=11)
def clip_11(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    require(all(end.type.size == 1 for end in (low, high) if end), "a bound must be one value")
    return arithmetic.clamp(x, low, high)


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


@reads("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return add(mul(x, alpha), beta)


@reads("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return mul(tanh(mul(x, beta)), alpha)


@reads("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return mul(activations.softplus(mul(x, beta)), alpha)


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


softmax = reads("Softmax")(partial(along_axis, activations.softmax))
reads("LogSoftmax")(partial(along_axis, activations.log_softmax))
reads("Hardmax")(partial(along_axis, _hardmax))
