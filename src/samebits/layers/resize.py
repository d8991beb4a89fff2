"""Resizing images."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import Array, DType, Shape, TensorType, Value
from samebits.ir.sizes import hint, maximum, surely_equal, varies
from samebits.layers import fixed_point as fixed
from samebits.layers.arranging import along, positions_along, repeated, take
from samebits.layers.layer import Layer, quantization_of
from samebits.layers.quantize import Requantize, through_float
from samebits.layers.scaling import in_float32, scaled
from samebits.numerics.profiles import Profile
from samebits.numerics.rounding import round_away

Taps = tuple[Array, Array, Array]
"""For each output position: the inputs before and after it, and the weight of the second."""

EXACT_POSITIONS = 2**22  # up to this many outputs, float32 holds the middle of each pixel
_EXACT_ODD_SIZE = 2000  # up to this `n`, float32 never rounds `i * n / (2n - 1)` past an integer


def doubles(size: int, resized: int) -> bool:
    """Whether an axis grows by a power of two, or stays, so that no position in it is rounded."""
    times = hint(resized) // hint(size)
    return times.bit_count() == 1 and resized == size * times and resized <= EXACT_POSITIONS


def nearly_doubles(size: int, resized: int) -> bool:
    """Whether output `i` takes input `i // 2`, as in a feature pyramid over an odd size."""
    return 2 * size - 1 <= resized <= 2 * size and size <= _EXACT_ODD_SIZE


@dataclass(frozen=True)
class ImageResize(Layer):
    """Resizes `x[N, H, W, C]` to a height and width of `size`, with TFLite's two flags.

    Output `i` lies at input `i * n / size`, or `i * (n - 1) / (size - 1)` with `align_corners`.
    With `half_pixel_centers` pixels are measured from their middles. `nearest` takes the pixel
    in which that point falls, but with `align_corners` it rounds, and ties go up.
    """

    NAME: ClassVar = "Resize"
    size: Shape
    mode: Literal["nearest", "bilinear"] = "bilinear"
    align_corners: bool = False
    half_pixel_centers: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank == 4 and len(self.size) == 2, "the input must have rank 4")
        require(all(n >= 1 for n in (*self.size, *x.shape[1:3])), "the images must not be empty")
        if self.mode == "bilinear":
            require(
                not (self.align_corners and self.half_pixel_centers),
                "align_corners and half_pixel_centers exclude each other",
            )
            support(x.dtype.is_float or x.dtype.bits <= 16, f"bilinear resizing of {x.dtype}")
        return self.result((x.shape[0], *self.size, x.shape[3]), x)

    def lower(self, profile: Profile, x: Value) -> Value:
        if profile.resize == "tosa" and self.output and (y := self._as_one_operator(profile, x)):
            return y
        if self.mode == "nearest":
            y = self._picked(self._picked(x, 2), 1)
        elif x.dtype.is_float:
            y = in_float32(self._blend_floats, x)
        elif self.output and profile.resize == "onnx":
            return through_float(self, profile, x)
        else:
            y = tosa.annotate(self._blend_stored(profile, tosa.annotate(x, None)), x.quantization)
        return Requantize(output=self.output).lower(profile, y) if self.output else y

    def _lengths(self, x: Value, axis: int) -> tuple[int, int]:
        """The input and output lengths along `axis` whose ratio is the scale factor."""
        less = self.align_corners and self.size[axis - 1] > 1
        return x.shape[axis] - less, self.size[axis - 1] - less

    def _sampling(self, x: Value, axis: int) -> tosa.Sampling | None:
        """The exact positions along `axis`, if they are within the limits of TOSA's RESIZE."""
        source, target = self._lengths(x, axis)
        offset = source - target if self.half_pixel_centers else 0
        if self.mode == "nearest" and not self.align_corners:
            offset = source * self.half_pixel_centers - target  # RESIZE rounds, and this floors
        common = math.gcd(2 * target, 2 * source, offset)
        unit, step, offset = (n // common for n in (2 * target, 2 * source, offset))
        sampling = tosa.Sampling(self.size[axis - 1], unit, step, offset)
        fits = (
            unit <= 2048
            and 0 < step < 16 * unit
            and unit <= 256 * step
            and max(source, target) < 16383
        )
        if self.mode == "nearest":
            picked = (2 * (np.arange(sampling.size) * step + offset) + unit) // (2 * unit)
            fits &= np.array_equal(np.minimum(picked, x.shape[axis] - 1), self._nearest(x, axis))
        return sampling if fits and -16 * unit <= sampling.border(x.shape[axis]) < unit else None

    def _as_one_operator(self, profile: Profile, x: Value) -> Value | None:
        rows, columns, q = self._sampling(x, 1), self._sampling(x, 2), quantization_of(x)
        if not (rows and columns and x.dtype is DType.INT8):
            return None
        y = tosa.Resize(rows, columns, self.mode == "bilinear")(x)
        if self.mode == "nearest":
            return Requantize(output=self.output).lower(profile, y)
        units = rows.unit * columns.unit
        total = tosa.sub(y, q.zero_point * units) if q.zero_point else y
        return scaled(total, profile.rescale, q.scale / (self.stored.scale * units), self.stored)

    def _points(self, x: Value, axis: int) -> Array:
        step = np.divide(*self._lengths(x, axis), dtype=np.float32)
        outputs = np.arange(self.size[axis - 1], dtype=np.float32)
        return np.asarray((outputs + np.float32(self.half_pixel_centers / 2)) * step)

    def _nearest(self, x: Value, axis: int) -> Array:
        points = self._points(x, axis)
        whole = round_away(points) if self.align_corners else points.astype(np.int64)
        return np.minimum(whole, x.shape[axis] - 1)

    def _picked(self, x: Value, axis: int) -> Value:
        size, resized = x.shape[axis], self.size[axis - 1]
        if varies(size, resized) and not (self.align_corners or self.half_pixel_centers):
            if not surely_equal(size, resized) and nearly_doubles(size, resized):
                return tosa.slice_axis(repeated(x, axis, 2), axis, 0, resized)
        if not self.align_corners and doubles(size, resized):
            return repeated(x, axis, hint(resized) // hint(size))
        return take(x, axis, self._nearest(x, axis))

    def _centres(self, x: Value, axis: int) -> Array:
        """`_points`, measured from the middle of the first pixel."""
        return np.asarray(self._points(x, axis) - np.float32(self.half_pixel_centers / 2))

    def _blend_floats(self, x: Value) -> Value:
        for axis in (2, 1):
            size, resized = x.shape[axis], self.size[axis - 1]
            if varies(size, resized) and maximum(size, resized) <= EXACT_POSITIONS:
                x = x if surely_equal(size, resized) else self._blend_any_size(x, axis)
            else:
                x = _blend(x, axis, _taps(self._centres(x, axis), size, 1), 1)
        return x

    def _blend_any_size(self, x: Value, axis: int) -> Value:
        """`_centres`, `_taps` and `_blend` in TOSA operators, for sizes that vary."""
        real, half = DType.FLOAT32, self.half_pixel_centers / 2
        step = tosa.divide(*(tosa.sized(n, real) for n in self._lengths(x, axis)))
        outputs = positions_along(axis, 4, self.size[axis - 1], real)
        centres = tosa.sub(tosa.mul(tosa.add(outputs, half), step), half)
        points = tosa.minimum(tosa.maximum(centres, 0), x.shape[axis] - 1)
        weight = tosa.sub(points, tosa.floor(points))
        ends = (tosa.cast(end(points), DType.INT32) for end in (tosa.floor, tosa.ceil))
        taken = [take(x, axis, tosa.reshape(end, [-1])) for end in ends]
        shares = (tosa.cast(share, x.dtype) for share in (tosa.sub(1, weight), weight))
        blended = tosa.add(*map(tosa.mul, taken, shares))
        if 1 < x.shape[axis] < self.size[axis - 1]:  # so some weight is not zero
            return blended
        return tosa.select(tosa.greater(tosa.Reduce("MAX", axis)(weight), 0), blended, taken[0])

    def _blend_stored(self, profile: Profile, x: Value) -> Value:
        if profile.resize == "xnnpack" and x.dtype is DType.INT8:
            return self._blend_in_q11(x)
        if profile.resize == "tflite" and self.output and self.output.dtype is DType.UINT8:
            return self._blend_unsigned(x)
        return self._blend_fixed(x)

    def _blend_in_q11(self, x: Value) -> Value:
        """XNNPACK: float coordinates, Q11 weights, and ties up."""
        y = tosa.cast(x, DType.INT32)
        for axis in (2, 1):
            step = np.divide(*self._lengths(x, axis), dtype=np.float32)
            start = step / 2 - np.float32(0.5) if self.half_pixel_centers else 0
            points = np.arange(self.size[axis - 1], dtype=np.float32) * step + start
            before, after, weight = _taps(points, x.shape[axis], 1)
            y = _blend(y, axis, (before, after, np.rint(weight * 2048)), 2048)
        return tosa.cast(fixed.round_right(y, 22), DType.INT8)

    def _blend_unsigned(self, x: Value) -> Value:
        """LiteRT adds up four float32 products for uint8, and their order decides ties."""
        sides = []
        for axis in (1, 2):
            points = self._centres(x, axis)
            before, after, _ = _taps(points, x.shape[axis], 1)
            weight = along(axis, 4, points - before.astype(np.float32))
            sides.append([(before, 1 - weight), (after, weight)])
        terms = []
        for (columns, across), (rows, down) in itertools.product(sides[1], sides[0]):
            raw = tosa.add(tosa.cast(take(take(x, 2, columns), 1, rows), DType.FLOAT32), 128)
            terms.append(tosa.mul(tosa.mul(raw, down), across))
        whole = tosa.floor(tosa.add(functools.reduce(tosa.add, terms), 0.5))
        return tosa.cast(tosa.sub(whole, 128), DType.INT8)

    def _fixed_taps(self, x: Value, axis: int) -> Taps:
        source, target = self._lengths(x, axis)
        step = (1024 * source + target // 2) // target
        start = step // 2 - 512 if self.half_pixel_centers else 0
        return _taps(start + step * np.arange(self.size[axis - 1]), x.shape[axis], 1024)

    def _blend_fixed(self, x: Value) -> Value:
        """Stored values, with coordinates and weights in Q10. Ties go away from zero."""
        rows = _blend(tosa.cast(x, DType.INT32), 2, self._fixed_taps(x, 2), 1024)
        shift, taps = fixed.shift_right, self._fixed_taps(x, 1)
        if x.dtype.bits == 8:
            return tosa.cast(fixed.shift_away(_blend(rows, 1, taps, 1024), 20), x.dtype)
        # The total has 36 bits, so its low ten bits are interpolated separately.
        high, low = (
            _blend(p, 1, taps, 1024) for p in (shift(rows, 10), tosa.bitwise_and(rows, 1023))
        )
        sign = shift(tosa.add(high, shift(low, 10)), 31)
        carry = shift(tosa.add(tosa.add(low, sign), 1 << 19), 10)
        return tosa.cast(shift(tosa.add(high, carry), 10), x.dtype)


def _taps(points: Array, size: int, one: int) -> Taps:
    before, weight = np.divmod(np.clip(points, 0, (size - 1) * one), one)
    before = before.astype(np.int64)
    return before, before + (weight > 0), weight


def _blend(x: Value, axis: int, taps: Taps, one: int) -> Value:
    before, after, weight = taps
    if one == 1 and not weight.any():
        return take(x, axis, before)
    weight = along(axis, 4, weight)
    return tosa.add(
        tosa.mul(take(x, axis, before), one - weight), tosa.mul(take(x, axis, after), weight)
    )
