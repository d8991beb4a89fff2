"""Layers that apply a function to each element."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.ir import Array, DType, PerElement, Quantization, TensorType, Value, constant
from samebits.layers import activations
from samebits.layers.fixed_point import interpolate
from samebits.layers.layer import Activated, Layer, data_of, quantization_of
from samebits.layers.quantize import Requantize, dequantize, through_float
from samebits.layers.scaling import activate, in_float32, rounded, rounded_with_zero_point
from samebits.numerics import tables
from samebits.numerics.profiles import Profile


def _hard_sigmoid(x: Value, slope: float, offset: float) -> Value:
    return tosa.Clamp(0.0, 1.0)(tosa.add(tosa.mul(x, slope), offset))


def _elu(x: Value, alpha: float = 1.0) -> Value:
    below = tosa.expm1(x)
    return tosa.select(tosa.greater(0, x), below if alpha == 1 else tosa.mul(below, alpha), x)


def _gelu(x: Value) -> Value:
    return tosa.mul(tosa.mul(x, 0.5), tosa.add(tosa.erf(tosa.mul(x, math.sqrt(0.5))), 1))


def _gelu_tanh(x: Value) -> Value:
    cubic = tosa.add(x, tosa.mul(tosa.mul(tosa.mul(x, 0.044715), x), x))
    gate = tosa.tanh(tosa.mul(cubic, math.sqrt(2 / math.pi)))
    return tosa.mul(tosa.mul(x, 0.5), tosa.add(gate, 1))


def _sign(x: Value) -> Value:
    ones = tosa.select(tosa.greater(x, 0), 1, x)
    return ones if x.dtype.numpy.kind == "u" else tosa.select(tosa.greater(0, x), -1, ones)


UNARY_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": tosa.absolute,
    "neg": tosa.negate,
    "sign": _sign,
    "floor": tosa.floor,
    "ceil": tosa.ceil,
    "round": tosa.rint,  # ties to even
    "square": lambda x: tosa.cast(tosa.mul(x, x), x.dtype),
    "reciprocal": tosa.reciprocal,
    "exp": tosa.exp,
    "log": tosa.log,
    "sin": tosa.sin,
    "cos": tosa.cos,
    "tanh": tosa.tanh,
    "erf": tosa.erf,
    "elu": _elu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "sqrt": tosa.sqrt,
    "rsqrt": tosa.rsqrt,
    "sigmoid": tosa.sigmoid,
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x: tosa.mul(x, _hard_sigmoid(x, 1 / 6, 0.5)),
    "leaky_relu": lambda x, slope: tosa.select(tosa.greater(0, x), tosa.mul(x, slope), x),
}
"""What each kind of `Unary` means without quantisation, given its operand and parameters."""

_TFLITE_KERNELS: dict[str, Callable[..., Value | None]] = {
    "abs": activations.absolute,
    "hard_swish": activations.hard_swish,
    "leaky_relu": activations.leaky_relu,
    "rsqrt": activations.rsqrt,
    "sigmoid": activations.sigmoid,
    "tanh": activations.tanh,
}
_OF_INTEGERS = {"abs", "neg", "sign", "square"}
_INTERPOLATED = {"exp", "log", "rsqrt", "gelu", "gelu_tanh"}  # what LiteRT interpolates for int16
_TABULATED = _INTERPOLATED | {"sigmoid", "tanh", "elu"}  # LiteRT has 8-bit tables for these


@dataclass(frozen=True)
class Unary(PerElement, Layer):
    """`function` is a key of `UNARY_FUNCTIONS`."""

    function: str
    parameters: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        return self.function.title().replace("_", "")

    def infer(self, x: TensorType) -> TensorType:
        is_real = x.dtype.is_float or x.quantization
        require(is_real or self.function in _OF_INTEGERS, f"{x.dtype} input is not allowed")
        return self.result(x.shape, x)

    def lower(self, profile: Profile, x: Value) -> Value:
        if self.output is None:
            return in_float32(self._real, x)
        if profile.activation == "onnx" or x.dtype.bits > 16 or quantization_of(x).axis is not None:
            return tosa.tabulated(lambda q: through_float(self, profile, q), x)
        return tosa.tabulated(lambda q: self._as_in_tflite(profile, q), x)

    def _real(self, x: Value) -> Value:
        return UNARY_FUNCTIONS[self.function](x, *self.parameters)

    def _as_in_tflite(self, profile: Profile, x: Value) -> Value:
        assert self.output is not None
        output, kernel = self.stored, _TFLITE_KERNELS.get(self.function)
        if self.output.dtype is DType.UINT8 and profile.activation == "micro":
            profile = replace(profile, activation="litert")
        exact_table = profile.activation == "tosa" and x.dtype is DType.INT8
        if kernel and not exact_table and (y := kernel(profile, x, output, *self.parameters)):
            return y
        symmetric = x.dtype is output.dtype is DType.INT16 and not output.zero_point
        if symmetric and self.function in _INTERPOLATED:
            return tosa.cast(interpolate(self._knots(quantization_of(x)), x), DType.INT16)
        if self.function == "sqrt" and profile.activation != "tosa":  # LiteRT truncates
            return rounded(tosa.floor(tosa.divide(self._real(dequantize(x)), output.scale)), output)
        if self.function not in _TABULATED or exact_table:
            return through_float(self, profile, x)
        real = dequantize(x)
        real = tosa.maximum(real, 0) if self.function == "log" else real  # so it is not NaN
        steps = tosa.mul(self._real(real), np.float32(1) / np.float32(output.scale))
        if profile.activation == "xnnpack" and self.function in ("sigmoid", "tanh", "elu"):
            return rounded_with_zero_point(steps, self.output)
        return rounded(tosa.round_away(steps), output)

    def _knots(self, source: Quantization) -> Array:
        """The int16 table. The last bit of exp or log can change an entry, so both use `tables`."""
        limit = np.float32(self.stored.scale) * 32767

        def function(x: Array) -> Array:
            if self.function == "exp":
                return np.array([tables.exp(each) for each in x.tolist()])
            if self.function == "log":
                inside = [tables.log(each) for each in x.tolist()]
                return np.where(x > 0, inside, np.float32(self.stored.scale) * -32768)
            y = data_of(self._real(constant(x)))
            return np.where(x > 0, y, limit) if self.function == "rsqrt" else y

        return tables.interpolated(function, (source.scale, source.zero_point), self.stored.scale)


@dataclass(frozen=True)
class Clip(PerElement, Activated):
    """An activation on its own."""

    def infer(self, x: TensorType) -> TensorType:
        return self.result(x.shape, x)

    def lower(self, profile: Profile, x: Value) -> Value:
        if self.output:
            if profile.requantize == "xnnpack":  # XNNPACK does not take these, so LiteRT runs them
                profile = replace(profile, requantize="tflite", quantize="tflite")
            x = Requantize(output=self.output).lower(profile, x)
        return activate(x, self.activation, self.output, profile)
