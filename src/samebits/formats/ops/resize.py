"""Resizing: the `ImageResize` layer where it gives the same result, and else one axis at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.ops import arrays
from samebits.formats.ops.arithmetic import add, mul
from samebits.formats.ops.operands import constant_value
from samebits.ir import Array, DType, Shape, Value, constant
from samebits.ir.sizes import hint, maximum, minimum, varies
from samebits.layers.arranging import along, as_rows, repeated, take
from samebits.layers.resize import EXACT_POSITIONS, doubles, nearly_doubles

F32 = np.float32
EXACT_IN_F32 = 2**24  # and so are all whole numbers below it
_MAX_UNROLLED_TAPS = 64  # antialiasing needs more taps, the more it shrinks the image
_TIE_WIDTH = 1e-6  # a position this close to a half is a tie, as in ONNX Runtime
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda points: np.ceil(points - 0.5 - _TIE_WIDTH),
    "round_prefer_ceil": lambda points: np.floor(points + 0.5 + _TIE_WIDTH),
}
_FLOOR = "asymmetric", "floor"  # PyTorch's "nearest"
# The other transformations and roundings that repeat each pixel as they enlarge by a power of two.
_REPEATING = set(
    itertools.product(
        ("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")
    )
)
_VARYING = "asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"
# The `align_corners` and `half_pixel_centers` of the layer, for each transformation that it has.
_FLAGS = {"asymmetric": (False, False), "half_pixel": (False, True), "align_corners": (True, False)}


@dataclass(frozen=True)
class Interpolation:
    """`mode` is nearest, linear or cubic. `exclude_outside` ignores taps beyond the edge."""

    mode: str
    nearest_rounding: str = "floor"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False


@dataclass(frozen=True)
class ResizedAxis:
    index: int
    size: int
    resized: int
    given_scale: np.float32 | None  # None if it follows from the two sizes
    region: tuple[np.float32, np.float32]

    @property
    def scale(self) -> np.float32:
        return self.given_scale or F32(self.resized) / F32(max(self.size, 1))

    @property
    def times(self) -> int:
        return hint(self.resized) // hint(self.size)

    @property
    def is_stretched(self) -> bool:
        """Whether the scale is the ratio of the two sizes."""
        if self.given_scale is None:
            return True
        above, below = self.given_scale.as_integer_ratio()
        if self.resized * below == self.size * above and self.resized <= EXACT_IN_F32:
            return True
        if self.size * above < EXACT_IN_F32:  # then unequal ratios differ by over half an ulp
            return False
        return bool(self.given_scale == F32(self.resized) / F32(self.size))

    def symmetric_centres(self) -> Array:
        """`half_pixel_symmetric` in ONNX Runtime's mix of precisions, which decides its ties."""
        size = F32(self.size)
        offset = size / 2 * (1 - F32(self.resized) / (self.scale * size))
        return (offset + (np.arange(self.resized) + 0.5) / self.scale - 0.5).astype(F32)

    def points(self, transformation: str) -> Array:
        """Where each output lies in the input. In float32, to match ONNX Runtime's ties."""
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
        support(transformation in options, f"the coordinate transformation {transformation!r}")
        points = options[transformation]
        require(np.all(abs(points) < 2**31), "the region must be finite")
        return np.asarray(points, np.float64)

    def varying_points(self, transformation: str) -> Value:
        """`points` as a formula, for two or more outputs and one of `_VARYING`."""
        real = DType.FLOAT32
        at = tosa.arange(self.resized, real)
        if transformation == "align_corners":
            return tosa.divide(tosa.mul(at, self.size - 1), self.resized - 1)
        scale = self.given_scale or tosa.divide(tosa.sized(self.resized, real), self.size)
        if transformation == "asymmetric":
            return tosa.divide(at, scale)
        return tosa.sub(tosa.divide(tosa.add(at, 0.5), scale), 0.5)

    def picked(self, x: Value, positions: Value) -> Value:
        """The elements at some whole floats, or at the nearest edge."""
        inside = tosa.minimum(tosa.maximum(positions, 0), self.size - 1)
        return take(x, self.index, tosa.cast(inside, DType.INT32))


def _cubic_weight(a: float, distance: Array) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taps(axis: ResizedAxis, points: Array, kernel: Interpolation) -> tuple[Array, Array]:
    """The inputs that each output blends, and their weights, both as `[outputs, taps]`."""
    squeeze = min(float(axis.scale), 1) if kernel.antialias else 1
    reach = math.ceil((1 if kernel.mode == "linear" else 2) / squeeze)
    positions = np.floor(points)[:, None] + np.arange(1 - reach, reach + 1)
    distance = abs(positions - points[:, None]) * squeeze
    if kernel.mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        weights = _cubic_weight(kernel.cubic_coefficient, distance)
    if kernel.exclude_outside:
        weights = weights * ((positions >= 0) & (positions < axis.size))
    if kernel.antialias or kernel.exclude_outside:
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
    # and truncation would turn that into an error of one.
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
    """A layer that picks the same pixels, found by running each candidate on pixel indices."""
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
    if mode not in _FLAGS or not x.dtype.is_float or not all(axis.is_stretched for axis in axes):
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


def _repeats(axis: ResizedAxis, rule: tuple[str, str], is_image: bool) -> bool:
    """Whether the nearest neighbours are each element in turn, a fixed number of times."""
    size, resized = axis.size, axis.resized
    if rule != _FLOOR:
        return rule in _REPEATING and doubles(size, resized) and axis.is_stretched
    if is_image:  # the layer multiplies by a rounded step, and so is exact less often
        return (nearly_doubles(size, resized) or doubles(size, resized)) and axis.is_stretched
    return resized == size * axis.times and resized < EXACT_IN_F32 // 2 and axis.is_stretched


def _is_irregular(axis: ResizedAxis, transformation: str) -> bool:
    """Whether, for fixed sizes, each tap would be a GATHER and not a copy or a repetition."""
    size, resized = axis.size, axis.resized
    if transformation not in _VARYING or minimum(size, resized) < 2:
        return False
    if maximum(size, resized) > EXACT_POSITIONS:
        return False
    return resized % size != 0 if transformation == "asymmetric" else resized != size


def _blends(axis: ResizedAxis, transformation: str) -> bool:
    """Whether some output surely lies between two inputs, so that both taps are used."""
    if transformation == "align_corners" or axis.given_scale is None:
        return axis.size < axis.resized
    second = F32(1) / axis.given_scale
    return bool((second if transformation == "asymmetric" else second / 2 - F32(0.5)) % 1)


def _at_any_size(
    x: Value, axes: list[ResizedAxis], transformation: str, kernel: Interpolation
) -> Value | None:
    """The nodes that `_nearest` or `_interpolated` would make, with formulas for their tables."""
    if not any(varies(axis.size, axis.resized) for axis in axes):
        return None
    if kernel.mode == "nearest":
        is_simple = (transformation, kernel.nearest_rounding) == _FLOOR and not _layout(x, axes)
    else:
        is_plain = kernel.mode == "linear" and not (kernel.antialias or kernel.exclude_outside)
        is_simple = is_plain and x.dtype is DType.FLOAT32
        is_simple = is_simple and all(_blends(axis, transformation) for axis in axes)
    if not (is_simple and all(_is_irregular(axis, transformation) for axis in axes)):
        return None
    for axis in sorted(axes, key=lambda axis: -axis.index):
        before = tosa.floor(points := axis.varying_points(transformation))
        if kernel.mode == "nearest":
            x = axis.picked(x, before)
            continue
        after, shape = (
            tosa.add(before, 1),
            arrays.with_size((1,) * x.rank, axis.index, axis.resized),
        )
        taps = (before, tosa.sub(after, points)), (after, tosa.sub(points, before))
        x = add(*(mul(axis.picked(x, at), tosa.reshape(weight, shape)) for at, weight in taps))
    return x


def resize(
    x: Value, axes: list[ResizedAxis], transformation: str, kernel: Interpolation, fill: float = 0
) -> Value:
    """`transformation` maps output to input coordinates. Where a crop leaves `x`, it is `fill`."""
    resized = {axis.index: axis.resized for axis in axes}
    result = x.type.with_shape(resized.get(at, size) for at, size in enumerate(x.shape))
    if not axes or not result.size:
        return arrays.zeros(result.shape, x.dtype) if axes else x
    require(x.type.size, "an empty tensor cannot grow")

    # These cases look at no single position, so they let the sizes vary.
    perm, rule = _layout(x, axes), (transformation, kernel.nearest_rounding)
    if kernel.mode == "nearest" and all(_repeats(axis, rule, perm is not None) for axis in axes):
        if perm:
            size = tuple(result.shape[axis] for axis in perm[1:3])
            return _through(layers.ImageResize(size, "nearest", output=x.quantization), x, perm)
        for axis in sorted(axes, key=lambda axis: -axis.index):
            rows = repeated(as_rows(x, axis.index), 1, axis.times)
            x = tosa.reshape(rows, arrays.with_size(x.shape, axis.index, axis.resized))
        return x
    if perm and kernel.mode == "linear":
        smooths = kernel.antialias and any(axis.scale < 1 for axis in axes)
        if not smooths and (layer := _bilinear_layer(x, axes, transformation, perm)):
            return _through(layer, x, perm)
    if y := _at_any_size(x, axes, transformation, kernel):
        return y

    points = {axis.index: axis.points(transformation) for axis in axes}
    if kernel.mode == "nearest":
        support(kernel.nearest_rounding in _ROUNDINGS, f"the rounding {kernel.nearest_rounding!r}")
        rounding = _ROUNDINGS[kernel.nearest_rounding]
        if transformation == "half_pixel_symmetric":
            points = {axis.index: axis.symmetric_centres().astype(np.float64) for axis in axes}
        y = _nearest(x, axes, {at: rounding(p) for at, p in points.items()})
    else:
        x = tosa.annotate(x, None)
        taps = {axis.index: _taps(axis, points[axis.index], kernel) for axis in axes}
        y = _interpolated(x, taps, truncates=kernel.mode == "linear" and not kernel.antialias)
    for at, found in points.items() if transformation == "tf_crop_and_resize" else ():
        inside = along(at, x.rank, (found >= 0) & (found <= x.shape[at] - 1))
        y = tosa.select(constant(inside), tosa.annotate(y, None), fill)
    return y
