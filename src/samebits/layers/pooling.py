"""Layers that summarise a window or whole axes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import DType, Op, Shape, TensorType, Value
from samebits.layers.layer import Activated, Layer, quantization_of
from samebits.layers.quantize import dequantize, through_float
from samebits.layers.scaling import activate, centred, rescale, rounded, scale_accumulator
from samebits.numerics.profiles import Profile
from samebits.numerics.rounding import MAX_SHIFT, fixed_point
from samebits.tosa import Window


@dataclass(frozen=True)
class Pooling(Activated):
    """Over the middle axes of `x[N, H, W, C]`. Padding takes no part."""

    kernel: Shape
    window: Window = field(default_factory=Window)

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank == 4, "the input must have rank 4")
        support(self.window.dilation == (1, 1), "a dilated pool")
        sizes = self.window.output_sizes(x.shape[1:3], self.kernel)
        return self.result((x.shape[0], *sizes, x.shape[3]), x)


@dataclass(frozen=True)
class MaxPooling(Pooling):
    """Picks stored values, so the output's scale is taken to be the input's."""

    def lower(self, profile: Profile, x: Value) -> Value:
        window, x = self.window.fitted(x, self.kernel)
        return activate(tosa.MaxPool(self.kernel, window)(x), self.activation, self.output, profile)


@dataclass(frozen=True)
class AveragePooling(Pooling):
    def is_global(self, x: Value) -> bool:
        return self.kernel == x.shape[1:3] and not np.any(self.window.padding)

    def lower(self, profile: Profile, x: Value) -> Value:
        if self.output is None:
            y = _float_mean(x, (1, 2)) if self.is_global(x) else self._pool(x)
        elif profile.average_pool == "tflite":
            # The kernel averages stored values and never reads the scales. Ties go away from a
            # stored zero, which for uint8 is the int8 form's -128.
            origin = self.stored.zero_point - self.output.zero_point
            y = self._pool(x, origin)
        elif self.is_global(x):
            divisor = np.float32(self.output.scale) * np.float32(math.prod(self.kernel))
            ratio = np.asarray(np.float32(quantization_of(x).scale) / divisor)
            y = scale_accumulator(
                tosa.reduce("SUM", centred(x), (1, 2)), "fp32", ratio, self.stored
            )
        else:
            # ONNX Runtime adds the zero point before it rounds.
            steps = tosa.divide(self._pool(dequantize(x)), self.output.scale)
            origin = self.stored.zero_point - self.output.zero_point
            y = rounded(
                tosa.add(steps, self.output.zero_point), replace(self.stored, zero_points=(origin,))
            )
        return activate(y, self.activation, self.output, profile)

    def _pool(self, x: Value, zero_point: int = 0) -> Value:
        window, x = self.window.fitted(x, self.kernel)
        return tosa.AvgPool(self.kernel, window, zero_point, zero_point)(x)


def _float_mean(x: Value, axes: Shape) -> Value:
    wide = tosa.cast(x, DType.FLOAT32) if x.dtype is DType.FLOAT16 else x
    divide = tosa.divide if x.dtype.is_float else tosa.intdiv
    count = math.prod(x.shape[axis] for axis in axes)
    return tosa.cast(divide(tosa.reduce("SUM", wide, axes), count), x.dtype)


@dataclass(frozen=True)
class Mean(Layer):
    """The result keeps `axes`, with size one."""

    axes: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(all(0 <= axis < x.rank for axis in self.axes), f"{self.axes} are not all axes")
        return self.result(tuple(1 if at in self.axes else n for at, n in enumerate(x.shape)), x)

    def permuted(self, perm: Shape) -> Op | None:
        return replace(self, axes=tuple(sorted(perm[axis] for axis in self.axes)))

    def lower(self, profile: Profile, x: Value) -> Value:
        if self.output is None:
            return _float_mean(x, self.axes)
        if profile.mean == "onnx":
            return through_float(self, profile, x)
        # The division is folded into the multiplier, keeping as many of its bits as will fit.
        count = max(math.prod(x.shape[axis] for axis in self.axes), 1)
        multiplier, shift = map(int, fixed_point(quantization_of(x).scale / self.output.scale))
        extra = min(count.bit_length() - 1, MAX_SHIFT - shift)
        fixed = (multiplier << extra) // count, shift + extra
        total = tosa.reduce("SUM", centred(x), self.axes)
        return rescale(total, fixed, self.stored.dtype, 0, self.stored.zero_point, True)
