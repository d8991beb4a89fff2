"""Average and max pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.ir import DType, Shape, TensorType, Value, constant
from samebits.ir.sizes import equal_shapes
from samebits.layers.arranging import take
from samebits.layers.layer import Activated, quantization_of
from samebits.layers.linear import convolve, zero_bias
from samebits.layers.quantize import Requantize, dequantize
from samebits.layers.scaling import (
    activate,
    centred,
    in_float32,
    rounded_with_zero_point,
    scaled,
    scaled_by_tensor,
    uint8_offset,
)
from samebits.layers.sums import plain_mean
from samebits.numerics.profiles import Profile
from samebits.tosa import Window
from samebits.tosa.reduction import Reduction


@dataclass(frozen=True)
class Pooling(Activated):
    """Pools the spatial axes of `x[N, *spatial, C]`. Padding is not counted."""

    kernel: Shape
    window: Window = field(default_factory=Window)

    def infer(self, x: TensorType) -> TensorType:
        require(x.shape[1:-1] and all(x.shape[1:-1]), "the image must not be empty")
        sizes = self.window.output_sizes(x.shape[1:-1], self.kernel)
        return self.result((x.shape[0], *sizes, x.shape[-1]), x)

    def is_plain(self, x: Value) -> bool:
        """Whether TOSA's pools can do it."""
        fits = self.window.pads_less_than(self.kernel)
        narrow = x.dtype.is_float or x.dtype in (DType.INT8, DType.INT16)
        return fits and narrow and self.window.dilation == (1, 1)

    def fitted(self, x: Value) -> tuple[Shape, Window, Value]:
        """The kernel, window and operand for one of TOSA's pools."""
        window, kernel = self.window.trimmed(x.shape[1:-1], self.kernel)
        return kernel, *window.fitted(x, kernel)

    def gathered(self, kind: Reduction, x: Value) -> Value:
        """A pool that TOSA lacks: along each axis in turn, gather the windows and reduce them."""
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
            kernel, window, x = self.fitted(x)
            y = tosa.MaxPool(kernel, window)(x)
        else:
            y = self.gathered("MAX", x)
        return activate(y, self.activation, self.output, profile)


@dataclass(frozen=True)
class AveragePooling(Pooling):
    def is_global(self, x: Value) -> bool:
        extents = x.shape[1:-1], self.window.spans(self.kernel)
        return not self.window.is_padded and all(equal_shapes(self.kernel, n) for n in extents)

    def lower(self, profile: Profile, x: Value) -> Value:
        spatial = tuple(range(1, x.rank - 1))
        if self.output is None:
            y = plain_mean(x, spatial) if self.is_global(x) else self._pool(x)
        elif profile.average_pool == "tflite":
            # The kernel averages stored values and never reads the scales. Ties go away from a
            # stored zero, which for uint8 is the int8 form's -128.
            y = self._pool(x, -uint8_offset(self.output))
        elif profile.average_pool == "tosa":
            y = self._with_one_rounding(profile, x)
        elif self.is_global(x):
            divisor = tosa.mul(self.output.scale, tosa.sized(math.prod(self.kernel), DType.FLOAT32))
            ratio = tosa.divide(quantization_of(x).scale, divisor)
            total = tosa.reduce("SUM", centred(x), spatial)
            if ratio.literal is None:
                y = scaled_by_tensor(total, ratio, self.stored)
            else:
                y = scaled(total, "fp32", ratio.literal, self.stored)
        else:
            steps = tosa.divide(self._pool(dequantize(x)), self.output.scale)
            y = rounded_with_zero_point(steps, self.output)
        return activate(y, self.activation, self.output, profile)

    def _with_one_rounding(self, profile: Profile, x: Value) -> Value:
        """Rounds once, or twice if the scales differ and the pool is padded or is not 2-D."""
        q = quantization_of(x)
        if q == self.stored or self.window.is_padded or x.rank != 4:
            pooled = tosa.annotate(self._pool(x, q.zero_point), q)
            return Requantize(output=self.output).lower(profile, pooled)
        channels, ratio = x.shape[3], q.scale / (self.stored.scale * math.prod(self.kernel))
        ones = constant(np.ones((channels, *self.kernel, 1)), DType.INT8)
        total = convolve(x, ones, zero_bias(x, channels), self.window, channels)
        return scaled(total, profile.rescale, ratio, self.stored)

    def _pool(self, x: Value, zero_point: int = 0) -> Value:
        if self.is_plain(x):
            kernel, window, x = self.fitted(x)
            return tosa.AvgPool(kernel, window, zero_point, zero_point)(x)
        counts = np.maximum(self.window.counts(x.shape[1:-1], self.kernel), 1)
        if x.dtype.is_float:
            return in_float32(lambda x: tosa.divide(self.gathered("SUM", x), counts), x)
        total = self.gathered("SUM", tosa.sub(tosa.cast(x, DType.INT32), zero_point))
        half = counts // 2
        away = tosa.select(tosa.greater(0, total), constant(-half, DType.INT32), half)
        return tosa.cast(tosa.add(tosa.intdiv(tosa.add(total, away), counts), zero_point), x.dtype)
