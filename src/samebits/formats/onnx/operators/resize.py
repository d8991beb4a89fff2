"""Resize and Upsample."""

from __future__ import annotations

from functools import partial

import numpy as np

from samebits.errors import require, support
from samebits.formats.onnx.registry import Floats, keeps_scales, reads
from samebits.formats.ops.operands import (
    check_choice,
    chosen,
    constant_integers,
    constant_value,
    normalized_axes,
)
from samebits.formats.ops.resize import EXACT_IN_F32, F32, Interpolation, ResizedAxis, resize
from samebits.ir import Array, DType, Shape, Value, constant


def _axes(
    x: Value, indices: Shape, roi: Array, scales: Array, sizes: Shape, policy: str
) -> list[ResizedAxis]:
    require(sorted((len(scales), len(sizes))) == [0, len(indices)], "it needs scales or sizes")
    old_sizes = [x.shape[index] for index in indices]
    factors: list[np.float32 | None] = [None] * len(indices)
    if sizes:
        require(all(size >= 0 for size in sizes), "the sizes must not be negative")
        common = chosen({"stretch": None, "not_larger": min, "not_smaller": max}, "policy", policy)
        if common:
            have = np.array(old_sizes, F32)
            scale = common(np.array(sizes, F32) / np.maximum(have, 1))
            sizes, factors = tuple(int(size + 0.5) for size in scale * have), [scale] * len(indices)
    else:
        require(np.all((scales > 0) & (scales < 2**31)), "the scales must be positive")
        sizes, factors = (
            tuple(map(_scaled, old_sizes, scales.astype(F32))),
            list(scales.astype(F32)),
        )
    if not roi.size:
        roi = np.repeat([0, 1], len(indices))
    require(roi.size == 2 * len(indices), "each axis needs a start and an end in roi")
    regions = zip(*roi.astype(F32).reshape(2, -1))
    found = map(ResizedAxis, indices, old_sizes, sizes, factors, regions)
    return [
        a
        for a in found
        if a.given_scale not in (None, 1) or list(a.region) != [0, 1] or a.resized != a.size
    ]


def _scaled(size: int, scale: np.float32) -> int:
    """The product in float32, rounded down. Where that is exact, the size may vary."""
    above, below = scale.as_integer_ratio()
    return size * above // below if size * above <= EXACT_IN_F32 else int(scale * F32(size))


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
    kernel = Interpolation(mode, nearest_mode, cubic_coeff_a, antialias != 0, exclude_outside != 0)
    return resize(x, changed, transformation, kernel, extrapolation_value)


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
    asymmetric = partial(resize_11, coordinate_transformation_mode="asymmetric", mode=mode)
    for rounding, some in passes:
        x = asymmetric(x, scales=constant(some), nearest_mode=rounding)
    return x


@reads("Upsample")
@keeps_scales
def upsample_7(x: Value, *, scales: Floats, mode: str = "nearest") -> Value:
    return resize_10(x, constant(scales, DType.FLOAT32), mode=mode)
