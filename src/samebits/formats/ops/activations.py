"""Activation functions. Their parameters have ONNX's names and defaults."""

from __future__ import annotations

from samebits import layers, tosa
from samebits.formats.ops.arithmetic import add, div, in_floats, mul, scaled, sub, unary
from samebits.formats.ops.operands import chosen
from samebits.ir import Value


def relu(x: Value) -> Value:
    return layers.Clip(activation=layers.RELU)(x)


def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return unary("elu", x) if alpha == 1 else unary("elu", x, alpha)


def selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return in_floats(lambda x: mul(elu(x, alpha=alpha), gamma), x)


def celu(x: Value, *, alpha: float = 1.0) -> Value:
    def curve(x: Value) -> Value:
        return tosa.select(tosa.greater(0, x), mul(tosa.expm1(div(x, alpha)), alpha), x)

    return in_floats(curve, x)


def gelu(x: Value, *, approximate: str = "none") -> Value:
    return unary(chosen({"none": "gelu", "tanh": "gelu_tanh"}, "approximate", approximate), x)


def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return in_floats(lambda x: mul(x, unary("sigmoid", scaled(x, alpha))), x)


def softplus(x: Value) -> Value:
    return in_floats(
        lambda x: add(relu(x), tosa.log1p(unary("exp", unary("neg", unary("abs", x))))), x
    )


def mish(x: Value) -> Value:
    return in_floats(lambda x: mul(x, unary("tanh", softplus(x))), x)


def softsign(x: Value) -> Value:
    return in_floats(lambda x: div(x, add(unary("abs", x), 1)), x)


def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    def shrunk(x: Value) -> Value:
        above = tosa.select(tosa.greater(x, lambd), sub(x, bias), 0)
        return tosa.select(tosa.greater(-lambd, x), add(x, bias), above)

    return in_floats(shrunk, x)


def softmax(x: Value, axis: int) -> Value:
    return layers.Softmax(axis)(x)


def log_softmax(x: Value, axis: int) -> Value:
    def logarithms(x: Value) -> Value:
        shifted = sub(x, tosa.Reduce("MAX", axis)(x))
        # The largest terms are exactly 1. Summing the others apart keeps their digits.
        total, largest = tosa.Reduce("SUM", axis), tosa.equal(shifted, 0)
        others = total(tosa.select(largest, 0, unary("exp", shifted)))
        return sub(shifted, tosa.log1p(add(others, sub(total(tosa.cast(largest, x.dtype)), 1))))

    return in_floats(logarithms, x)
