"""Layers that change how real numbers are stored."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.ir import DType, Op, Quantization, Shape, TensorType, Value
from samebits.layers.layer import Layer, quantization_of
from samebits.layers.scaling import centred, rescale, rounded, tabulated
from samebits.numerics.profiles import Profile
from samebits.numerics.rounding import fixed_point

_BELOW_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def dequantize(x: Value) -> Value:
    return tosa.mul(tosa.cast(centred(x), DType.FLOAT32), quantization_of(x).arrays(x.rank)[0])


def quantize(x: Value, output: Quantization, profile: Profile) -> Value:
    steps = tosa.divide(tosa.cast(x, DType.FLOAT32), output.arrays(x.rank)[0])
    if profile.quantize == "tflite":  # ties away from zero
        size = tosa.floor(tosa.add(tosa.absolute(steps), _BELOW_HALF))
        steps = tosa.select(tosa.greater(steps, 0), size, tosa.negate(size))
    if output.dtype.bits > 16:
        return tosa.cast(steps, output.dtype)
    return rounded(steps, output)


def through_float(layer: Layer, profile: Profile, *operands: Value) -> Value:
    """A quantised layer as its float form between a dequantise and a quantise."""
    reals = (dequantize(x) if x.quantization else x for x in operands)
    real = replace(layer, output=None).lower(profile, *reals)
    assert isinstance(real, Value)
    return quantize(real, layer.stored, profile)


@dataclass(frozen=True)
class Recoding(Layer):
    """A layer that keeps each real number, and changes how it is stored."""

    def permuted(self, perm: Shape) -> Op | None:
        if self.output is None or self.output.axis is None:
            return self
        return replace(self, output=replace(self.output, axis=perm[self.output.axis]))


@dataclass(frozen=True)
class Quantize(Recoding):
    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.is_float, "only floats can be quantised")
        assert self.output is not None
        return TensorType(self.output.dtype, x.shape, self.output)

    def lower(self, profile: Profile, x: Value) -> Value:
        return quantize(x, self.stored, profile)


@dataclass(frozen=True)
class Dequantize(Recoding):
    dtype: DType = DType.FLOAT32

    def infer(self, x: TensorType) -> TensorType:
        require(x.quantization, "the operand has no scale")
        return TensorType(self.dtype, x.shape)

    def lower(self, profile: Profile, x: Value) -> Value:
        return tosa.cast(dequantize(x), self.dtype)


@dataclass(frozen=True)
class Requantize(Recoding):
    def infer(self, x: TensorType) -> TensorType:
        return self.result(x.shape, x)

    def lower(self, profile: Profile, x: Value) -> Value:
        before, after = quantization_of(x), self.stored
        if before == after:
            return x
        if profile.requantize == "tflite":
            fixed = fixed_point(before.scale / after.scale)
            return rescale(x, fixed, after.dtype, before.zero_point, after.zero_point, True)
        if after.axis is not None:
            return quantize(dequantize(x), after, profile)
        return tabulated(lambda q: quantize(dequantize(q), after, profile), x)


def requantize(x: Value, output: Quantization | None) -> Value:
    return x if x.quantization == output else Requantize(output=output)(x)
