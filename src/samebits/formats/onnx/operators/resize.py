"""Resize and Upsample: the `Resize` layer where it means the same, and else one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.onnx.operators.common import add, check_choice, chosen, mul, normalized_axes
from samebits.formats.onnx.registry import Floats, keeps_scales, reads
from samebits.formats.ops import arrays
from samebits.formats.ops.operands import constant_integers, constant_value
from samebits.ir import Array, DType, Shape, Value, constant
from samebits.layers.arranging import along, take

F32 = np.float32
_MAX_UNROLLED_TAPS = 64  # antialiasing has more, the more it shrinks
_TIE_WIDTH = 1e-6  # ONNX Runtime's budget for a tie that float32 has moved
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda points: np.ceil(points - 0.5 - _TIE_WIDTH),
    "round_prefer_ceil": lambda points: np.floor(points + 0.5 + _TIE_WIDTH),
}
_FLAGS = {"asymmetric": (False, False), "half_pixel": (False, True), "align_corners": (True, False)}


@dataclass(frozen=True)
class ResizedAxis:
    index: int
    size: int
    resized: int
    scale: np.float32
    region: tuple[np.float32, np.float32]

    def symmetric_centres(self) -> Array:
        """`half_pixel_symmetric` in ONNX Runtime's mix of precisions, which decides its ties."""
        size = F32(self.size)
        offset = size / 2 * (1 - F32(self.resized) / (self.scale * size))
        return (offset + (np.arange(self.resized) + 0.5) / self.scale - 0.5).astype(F32)

    def points(self, transformation: str) -> Array:
        """Where each output lies in the input. In float32, as ONNX Runtime decides ties in it."""
        at, last, scale = np.arange(self.resized, dtype=F32), F32(self.size - 1), self.scale
        centres = (at + 0.5) / scale - 0.5
        steps = F32(self.resized - 1)
        start, end = self.region
        with np.errstate(all="ignore"):
            cropped = start * last + at * (end - start) * last / steps
            middle = at + (start + end) * last / 2
            options = {
                "asymmetric": at / scale,
                "half_pixel": centres,
                "half_pixel_symmetric": centres + (self.size - self.resized / scale) / 2,
                "pytorch_half_pixel": centres * (self.resized > 1),
                "tf_half_pixel_for_nn": (at + 0.5) / scale,
                "align_corners": at * last / steps if self.resized > 1 else at,
                "tf_crop_and_resize": cropped if self.resized > 1 else middle,
            }
        points = chosen(options, "coordinate_transformation_mode", transformation)
        require(np.all(abs(points) < 2**31), "the region must be finite")
        return np.asarray(points, np.float64)


def _cubic_weight(a: float, distance: Array) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _linear_weight(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - distance, 0))


def _taps(
    axis: ResizedAxis,
    points: Array,
    weight: Callable[[Array], Array],
    radius: int,
    antialias: int,
    exclude_outside: int,
) -> tuple[Array, Array]:
    """The inputs that each output blends, and their weights, both as `[outputs, taps]`."""
    squeeze = min(float(axis.scale), 1) if antialias else 1
    reach = math.ceil(radius / squeeze)
    positions = np.floor(points)[:, None] + np.arange(1 - reach, reach + 1)
    weights = weight(abs(positions - points[:, None]) * squeeze)
    if exclude_outside:
        weights = weights * ((positions >= 0) & (positions < axis.size))
    if antialias or exclude_outside:
        totals = weights.cumsum(1)[:, -1:]  # np.sum's order depends on the processor
        weights = weights / np.where(totals == 0, 1, totals)
    used = weights.any(0) if weights.any() else slice(1)
    return np.clip(positions, 0, axis.size - 1).astype(np.int64)[:, used], weights[:, used]


def _blended(x: Value, axis: int, positions: Array, weights: Array) -> Value:
    if np.array_equal(weights, np.ones((len(weights), 1))):
        return arrays.gather(x, constant(positions[:, 0]), axis)
    if (count := weights.shape[1]) > _MAX_UNROLLED_TAPS:  # a running sum adds in the same order
        spread = weights.reshape(*weights.shape, *[1] * (x.rank - 1 - axis))
        sums = tosa.CumSum(axis + 1)(mul(take(x, axis, positions), spread))
        last = tosa.slice_axis(sums, axis + 1, count - 1, count)
        return tosa.reshape(last, arrays.with_size(x.shape, axis, len(weights)))
    terms = (mul(take(x, axis, p), along(axis, x.rank, w)) for p, w in zip(positions.T, weights.T))
    return reduce(add, terms)


def _interpolated(x: Value, taps: dict[int, tuple[Array, Array]], truncates: bool) -> Value:
    """ONNX Runtime truncates an integer result of a plain linear blend, and rounds the others."""
    y = x if x.dtype is DType.FLOAT64 else tosa.cast(x, DType.FLOAT32)
    for axis in sorted(taps, reverse=True):
        y = _blended(y, axis, *taps[axis])
    if x.dtype.is_float or not truncates:
        return tosa.cast(y, x.dtype)
    # A blend lies between its inputs. Rounded weights can leave it just below the least of them,
    # and truncation would make a whole step of that.
    least = greatest = x
    for axis, (positions, _) in taps.items():
        least = reduce(tosa.minimum, (take(least, axis, p) for p in positions.T))
        greatest = reduce(tosa.maximum, (take(greatest, axis, p) for p in positions.T))
    return tosa.minimum(tosa.maximum(arrays.truncating_cast(y, x.dtype), least), greatest)


def _layout(x: Value, axes: list[ResizedAxis]) -> Shape | None:
    """The transpose that makes `x` a batch of images with channels last, if one does."""
    changed = {axis.index for axis in axes}
    if x.rank != 4 or not (changed <= {2, 3} or changed <= {1, 2}):
        return None
    return (0, 2, 3, 1) if changed <= {2, 3} else (0, 1, 2, 3)


def _nearest_layer(x: Value, picks: dict[int, Array], perm: Shape) -> layers.ImageResize | None:
    """A layer that picks the same pixels. Trying it on their numbers tells."""
    sizes = [x.shape[axis] for axis in perm[1:3]]
    rows, columns = (picks.get(axis, np.arange(x.shape[axis])) for axis in perm[1:3])
    numbers = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
    for flags in _FLAGS.values():
        layer = layers.ImageResize((len(rows), len(columns)), "nearest", *flags)
        found = constant_value(layer(constant(numbers[None, :, :, None])), "pixels")
        if np.array_equal(found[0, :, :, 0], numbers[rows[:, None], columns]):
            return layers.ImageResize(layer.size, "nearest", *flags, output=x.quantization)
    return None


def _bilinear_layer(
    x: Value, axes: list[ResizedAxis], mode: str, perm: Shape
) -> layers.ImageResize | None:
    if mode == "pytorch_half_pixel" and all(axis.resized > 1 for axis in axes):
        mode = "half_pixel"
    exact = all(axis.scale == F32(axis.resized) / F32(axis.size) for axis in axes)
    if mode not in _FLAGS or not exact or not x.dtype.is_float:
        return None
    resized = {axis.index: axis.resized for axis in axes}
    size = tuple(resized.get(axis, x.shape[axis]) for axis in perm[1:3])
    return layers.ImageResize(size, "bilinear", *_FLAGS[mode])


def _through(layer: layers.ImageResize, x: Value, perm: Shape) -> Value:
    return tosa.transpose(layer(tosa.transpose(x, perm)), tosa.inverse(perm))


def _nearest(x: Value, axes: list[ResizedAxis], picks: dict[int, Array]) -> Value:
    picks = {at: np.clip(p, 0, x.shape[at] - 1).astype(np.int64) for at, p in picks.items()}
    if (perm := _layout(x, axes)) and (layer := _nearest_layer(x, picks, perm)):
        return _through(layer, x, perm)
    for index in sorted(picks, reverse=True):
        x = take(x, index, picks[index])
    return x


def _axes(
    x: Value, indices: Shape, roi: Array, scales: Array, sizes: Shape, policy: str
) -> list[ResizedAxis]:
    require(sorted((len(scales), len(sizes))) == [0, len(indices)], "it needs scales or sizes")
    have = np.array([x.shape[index] for index in indices], F32)
    if sizes:
        require(min(sizes) >= 0, "the sizes must not be negative")
        scales = np.array(sizes, F32) / np.maximum(have, 1)
        common = chosen({"stretch": None, "not_larger": min, "not_smaller": max}, "policy", policy)
        if common:
            scales = np.full_like(scales, common(scales))
            sizes = tuple(int(size + 0.5) for size in scales * have)
    else:
        require(np.all((scales > 0) & (scales < 2**31)), "the scales must be positive")
        sizes = tuple(map(int, scales.astype(F32) * have))
    if not roi.size:
        roi = np.repeat([0, 1], len(indices))
    require(roi.size == 2 * len(indices), "each axis needs a start and an end in roi")
    regions = zip(*roi.astype(F32).reshape(2, -1))
    found = map(
        ResizedAxis, indices, map(x.shape.__getitem__, indices), sizes, scales.astype(F32), regions
    )
    return [a for a in found if a.resized != a.size or a.scale != 1 or list(a.region) != [0, 1]]


@reads("Resize", since=11)
@keeps_scales
def resize_11(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Shape = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    check_choice("mode", mode, "nearest", "linear", "cubic")
    transformation = coordinate_transformation_mode
    crops = transformation == "tf_crop_and_resize"
    wanted = constant_integers(sizes, "sizes") if sizes else ()
    changed = _axes(
        x,
        normalized_axes(axes or range(x.rank), x.rank),
        constant_value(roi, "a region").ravel() if roi and crops else np.zeros(0),
        constant_value(scales, "scales").ravel() if scales else np.zeros(0),
        wanted,
        keep_aspect_ratio_policy,
    )
    resized = {axis.index: axis.resized for axis in changed}
    result = x.type.with_shape(resized.get(at, size) for at, size in enumerate(x.shape))
    if not changed or not result.size:
        return arrays.zeros(result.shape, x.dtype) if changed else x
    require(x.type.size, "an empty tensor cannot grow")

    points = {axis.index: axis.points(transformation) for axis in changed}
    if mode == "nearest":
        rounding = chosen(_ROUNDINGS, "nearest_mode", nearest_mode)
        if transformation == "half_pixel_symmetric":
            points = {axis.index: axis.symmetric_centres().astype(np.float64) for axis in changed}
        y = _nearest(x, changed, {at: rounding(p) for at, p in points.items()})
    else:
        x, perm = tosa.annotate(x, None), _layout(x, changed)
        smooths = antialias and any(axis.scale < 1 for axis in changed)
        if mode == "linear" and perm and not smooths:
            if layer := _bilinear_layer(x, changed, transformation, perm):
                return _through(layer, x, perm)
        weight = _linear_weight if mode == "linear" else partial(_cubic_weight, cubic_coeff_a)
        radius = 1 if mode == "linear" else 2
        taps = {
            axis.index: _taps(axis, points[axis.index], weight, radius, antialias, exclude_outside)
            for axis in changed
        }
        y = _interpolated(x, taps, truncates=mode == "linear" and not antialias)
    for at, found in points.items() if crops else ():
        inside = along(at, x.rank, (found >= 0) & (found <= x.shape[at] - 1))
        y = tosa.select(constant(inside), tosa.annotate(y, None), extrapolation_value)
    return y


@reads("Upsample", since=9)
@reads("Resize", since=10)
@keeps_scales
def resize_10(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """The coordinates are asymmetric. `nearest` rounds down, except on an axis that shrinks."""
    mode = {"bilinear": "linear"}.get(mode, mode)
    factors = constant_value(scales, "scales").ravel()
    support(mode != "cubic", "mode 'cubic'")
    passes = [("floor", factors)]
    if mode == "nearest":
        passes = [("ceil", np.minimum(factors, 1)), ("floor", np.maximum(factors, 1))]
    for rounding, some in passes:
        x = resize_11(
            x,
            scales=constant(some),
            coordinate_transformation_mode="asymmetric",
            mode=mode,
            nearest_mode=rounding,
        )
    return x


@reads("Upsample")
@keeps_scales
def upsample_7(x: Value, *, scales: Floats, mode: str = "nearest") -> Value:
    return resize_10(x, constant(scales, DType.FLOAT32), mode=mode)
