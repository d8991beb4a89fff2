"""Layers that summarise a window or whole axes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.ir import DType, Op, Shape, TensorType, Value, constant
from samebits.layers.arranging import take
from samebits.layers.layer import Activated, Layer, quantization_of
from samebits.layers.linear import convolve, zero_bias
from samebits.layers.quantize import Requantize, dequantize, through_float
from samebits.layers.scaling import (
    activate,
    centred,
    in_float32,
    raised,
    rounded_raw,
    rounded_with_zero_point,
    scale_ratio,
    scaled,
    scaled_by,
)
from samebits.numerics.profiles import Profile
from samebits.numerics.rounding import MAX_SHIFT, fixed_point
from samebits.tosa import Window
from samebits.tosa.reduction import Reduction


@dataclass(frozen=True)
class Pooling(Activated):
    """Over the middle axes of `x[N, *spatial, C]`. Padding takes no part."""

    kernel: Shape
    window: Window = field(default_factory=Window)

    def infer(self, x: TensorType) -> TensorType:
        sizes = self.window.output_sizes(x.shape[1:-1], self.kernel)
        return self.result((x.shape[0], *sizes, x.shape[-1]), x)

    def is_plain(self, x: Value) -> bool:
        """Whether TOSA's pools can do it."""
        fits = all(max(pair) < size for pair, size in zip(self.window.padding, self.kernel))
        narrow = x.dtype.is_float or x.dtype in (DType.INT8, DType.INT16)
        return fits and narrow and self.window.dilation == (1, 1)

    def gathered(self, kind: Reduction, x: Value) -> Value:
        """Any other pool, as a reduction of gathered taps along one axis after another."""
        x, window = tosa.annotate(x, None), self.window
        fill = tosa.Reduce(kind, 0).identity(x.dtype)
        for at, count in enumerate(window.output_sizes(x.shape[1:-1], self.kernel)):
            axis, (before, _) = at + 1, window.padding[at]
            starts = np.arange(count)[:, None] * window.stride[at] - before
            taps = starts + np.arange(self.kernel[at]) * window.dilation[at]
            padded = tosa.pad(x, [(0, other == axis) for other in range(x.rank)], fill)
            inside = np.where((taps < 0) | (taps >= x.shape[axis]), x.shape[axis], taps)
            reduced = tosa.Reduce(kind, axis + 1)(take(padded, axis, inside))
            x = tosa.reshape(reduced, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        return x


@dataclass(frozen=True)
class MaxPooling(Pooling):
    """Picks stored values, so the output's scale is taken to be the input's."""

    def lower(self, profile: Profile, x: Value) -> Value:
        if self.is_plain(x):
            window, x = self.window.fitted(x, self.kernel)
            y = tosa.MaxPool(self.kernel, window)(x)
        else:
            y = self.gathered("MAX", x)
        return activate(y, self.activation, self.output, profile)


@dataclass(frozen=True)
class AveragePooling(Pooling):
    def is_global(self, x: Value) -> bool:
        return self.kernel == x.shape[1:-1] == self.window.spans(self.kernel) and not np.any(
            self.window.padding
        )

    def lower(self, profile: Profile, x: Value) -> Value:
        spatial = tuple(range(1, x.rank - 1))
        if self.output is None:
            y = _float_mean(x, spatial) if self.is_global(x) else self._pool(x)
        elif profile.average_pool == "tflite":
            # The kernel averages stored values and never reads the scales. Ties go away from a
            # stored zero, which for uint8 is the int8 form's -128.
            y = self._pool(x, -raised(self.output))
        elif profile.average_pool == "tosa":
            y = self._with_one_rounding(profile, x)
        elif self.is_global(x):
            divisor = np.float32(self.output.scale) * np.float32(math.prod(self.kernel))
            ratio = scale_ratio("fp32", quantization_of(x).scale, 1, divisor)
            y = scaled(tosa.reduce("SUM", centred(x), spatial), "fp32", ratio, self.stored)
        else:
            steps = tosa.divide(self._pool(dequantize(x)), self.output.scale)
            y = rounded_with_zero_point(steps, self.output)
        return activate(y, self.activation, self.output, profile)

    def _with_one_rounding(self, profile: Profile, x: Value) -> Value:
        """Except where padding varies the count and the scales differ too."""
        q = quantization_of(x)
        if q == self.stored or np.any(self.window.padding) or x.rank != 4:
            pooled = tosa.annotate(self._pool(x, q.zero_point), q)
            return Requantize(output=self.output).lower(profile, pooled)
        channels, ratio = x.shape[3], q.scale / (self.stored.scale * math.prod(self.kernel))
        ones = constant(np.ones((channels, *self.kernel, 1)), DType.INT8)
        total = convolve(x, ones, zero_bias(x, channels), self.window, channels)
        return scaled(total, profile.rescale, ratio, self.stored)

    def _pool(self, x: Value, zero_point: int = 0) -> Value:
        if self.is_plain(x):
            window, x = self.window.fitted(x, self.kernel)
            return tosa.AvgPool(self.kernel, window, zero_point, zero_point)(x)
        counts = np.maximum(self.window.counts(x.shape[1:-1], self.kernel), 1)
        if x.dtype.is_float:
            return in_float32(lambda x: tosa.divide(self.gathered("SUM", x), counts), x)
        total = self.gathered("SUM", tosa.sub(tosa.cast(x, DType.INT32), zero_point))
        half = tosa.select(
            tosa.greater(0, total), constant(-(counts // 2), DType.INT32), counts // 2
        )
        return tosa.cast(tosa.add(tosa.intdiv(tosa.add(total, half), counts), zero_point), x.dtype)


def _float_mean(x: Value, axes: Shape) -> Value:
    divide = tosa.divide if x.dtype.is_float else tosa.intdiv
    count = math.prod(x.shape[axis] for axis in axes)
    return in_float32(lambda x: divide(tosa.reduce("SUM", x, axes), count), x)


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
        count = max(math.prod(x.shape[axis] for axis in self.axes), 1)
        if profile.mean == "xnnpack" and x.dtype is self.stored.dtype is DType.INT8:
            return self._in_floats_from_raw_sum(x, count)
        # The division is folded into the multiplier, keeping as many of its bits as will fit.
        multiplier, shift = map(int, fixed_point(quantization_of(x).scale / self.output.scale))
        extra = min(count.bit_length() - 1, MAX_SHIFT - shift)
        fixed = (multiplier << extra) // count, shift + extra
        total = tosa.reduce("SUM", centred(x), self.axes)
        return scaled_by(total, profile.rescale, fixed, self.stored)

    def _in_floats_from_raw_sum(self, x: Value, count: int) -> Value:
        assert self.output is not None
        q, rise = quantization_of(x), raised(self.output)
        ratio = scale_ratio("fp32", q.scale, 1, self.output.scale) * (1 / np.float32(count))
        offset = (
            np.float32(self.output.zero_point) - np.float32(count * (q.zero_point + rise)) * ratio
        )
        total = tosa.add(tosa.reduce("SUM", tosa.cast(x, DType.INT32), self.axes), count * rise)
        steps = tosa.add(tosa.mul(tosa.cast(total, DType.FLOAT32), ratio), offset)
        return rounded_raw(steps, self.output)
