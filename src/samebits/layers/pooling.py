"""Average and max pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.ir import DType, Shape, TensorType, Value, constant
from samebits.ir.sizes import equal_shapes
from samebits.layers.arranging import positions_along, take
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
        x, fill = tosa.annotate(x, None), tosa.Reduce(kind, 0).identity(x.dtype)
        for axis, taps in enumerate(self.taps(x), 1):
            padded = tosa.pad(x, [(0, other == axis) for other in range(x.rank)], fill)
            windows = take(padded, axis, taps if taps.literal is None else taps.literal)
            reduced = tosa.Reduce(kind, axis + 1)(windows)
            x = tosa.reshape(reduced, (*x.shape[:axis], taps.shape[0], *x.shape[axis + 1 :]))
        return x

    def taps(self, x: Value) -> Iterator[Value]:
        """For each axis, the position `[output, tap]` in it. In the padding, that is its size."""
        sizes, window = x.shape[1:-1], self.window
        for at, count in enumerate(window.output_sizes(sizes, self.kernel)):
            starts = tosa.mul(positions_along(0, 2, count, DType.INT64), window.stride[at])
            steps = tosa.mul(tosa.arange(self.kernel[at], DType.INT64), window.dilation[at])
            taps = tosa.sub(tosa.add(starts, steps), window.padding[at][0])
            inside = tosa.select(tosa.greater(0, taps), sizes[at], tosa.minimum(taps, sizes[at]))
            yield tosa.cast(inside, DType.INT32)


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
        counts = self._counts(x)
        if x.dtype.is_float:
            return in_float32(
                lambda x: tosa.divide(self.gathered("SUM", x), tosa.cast(counts, x.dtype)), x
            )
        total = self.gathered("SUM", tosa.sub(tosa.cast(x, DType.INT32), zero_point))
        half = tosa.intdiv(counts, 2)
        away = tosa.select(tosa.greater(0, total), tosa.negate(half), half)
        return tosa.cast(tosa.add(tosa.intdiv(tosa.add(total, away), counts), zero_point), x.dtype)

    def _counts(self, x: Value) -> Value:
        """How many taps fall inside the input, or 1 if none does: `[1, *outputs, 1]`."""
        counts = constant(1, DType.INT32)
        for axis, taps in enumerate(self.taps(x), 1):
            inside = tosa.cast(tosa.greater(x.shape[axis], taps), DType.INT32)
            shape = [taps.shape[0] if at == axis else 1 for at in range(x.rank)]
            counts = tosa.mul(counts, tosa.reshape(tosa.Reduce("SUM", 1)(inside), shape))
        return tosa.maximum(counts, 1)
