"""Operators that rearrange, cut or extend a tensor."""

from __future__ import annotations

import math

from samebits import tosa
from samebits.errors import require
from samebits.formats.onnx.operands import Operand
from samebits.formats.onnx.registry import Context, keeps_scales, reads
from samebits.formats.ops import arrays, padding
from samebits.formats.ops.operands import (
    check_choice,
    chosen,
    constant_integers,
    normalized_axes,
    normalized_axis,
)
from samebits.ir import DType, Shape, Value
from samebits.ir.sizes import maximum, may_be_zero, minimum, varies


@reads("Identity")
@keeps_scales
def identity(x: Operand) -> Operand:
    return x


@reads("Reshape")
@keeps_scales
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = constant_integers(shape, "a shape")
    if not allowzero:
        require(0 not in sizes[x.rank :], "a size of 0 copies an axis that does not exist")
        sizes = tuple(_copied(size, x.shape[axis : axis + 1]) for axis, size in enumerate(sizes))
    return tosa.reshape(x, sizes)


def _copied(size: int, old: Shape) -> int:
    """A size of 0 stands for the old one. If both are 0 together, this needs no guard."""
    return size if not old or (may_be_zero(size) and size >= minimum(old[0], 1)) else size or old[0]


@reads("Flatten")
@keeps_scales
def flatten(x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} does not exist")
    return tosa.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@reads("Squeeze")
@keeps_scales
def squeeze(x: Value, axes_operand: Value | None = None, *, axes: Shape = ()) -> Value:
    axes = constant_integers(axes_operand, "axes") if axes_operand else axes
    named = {normalized_axis(axis, x.rank) for axis in axes}
    dropped = {axis for axis in named or range(x.rank) if x.shape[axis] == 1}
    require(named <= dropped, f"the axes {list(axes)} of {list(x.shape)} must have size one")
    return arrays.squeeze(x, dropped)


@reads("Unsqueeze", "com.microsoft.ExpandDims")
@keeps_scales
def unsqueeze(x: Value, axes_operand: Value | None = None, *, axes: Shape = ()) -> Value:
    axes = constant_integers(axes_operand, "axes") if axes_operand else axes
    rank, sizes = x.rank + len(axes), iter(x.shape)
    added = normalized_axes(axes, rank)
    return tosa.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@reads("Transpose")
@keeps_scales
def transpose(x: Value, *, perm: Shape = ()) -> Value:
    return tosa.transpose(x, perm or reversed(range(x.rank)))


@reads("Expand")
@keeps_scales
def expand(x: Value, shape: Value) -> Value:
    sizes = constant_integers(shape, "a shape")
    return tosa.broadcast_to(x, arrays.broadcast_shapes(x.shape, sizes))


@reads("Tile")
@keeps_scales
def tile(x: Value, repeats: Value) -> Value:
    return arrays.tile(x, constant_integers(repeats, "repeats"))


@reads("Concat")
@keeps_scales
def concat(first: Value, *others: Value, axis: int) -> Value:
    parts = [first, *others]
    if len({part.quantization for part in parts}) > 1:
        parts = [tosa.annotate(part, None) for part in parts]
    return tosa.concat(parts, normalized_axis(axis, first.rank))


@reads("Split")
@keeps_scales
def split_node(
    x: Value,
    sizes: Value | None = None,
    *,
    context: Context,
    axis: int = 0,
    num_outputs: int | None = None,
    split: Shape = (),
) -> list[Value]:
    axis = normalized_axis(axis, x.rank)
    length, count = x.shape[axis], context.outputs
    require(num_outputs in (None, count), "num_outputs differs from the number of outputs")
    if not (split := constant_integers(sizes, "sizes") if sizes else split):
        each = -(-length // count)
        split = tuple(max(min(each, length - each * part), 0) for part in range(count))
    return arrays.split(x, axis, split)


# ONNX Runtime reads these as the end, even of a backward slice.
_TO_THE_END = DType.INT32.max, DType.INT64.max


def _sliced(x: Value, starts: Shape, ends: Shape, axes: Shape = (), steps: Shape = ()) -> Value:
    axes, steps = normalized_axes(axes or range(len(starts)), x.rank), steps or (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "the lists differ in length")
    require(all(steps), "a step must not be zero")
    for start, end, axis, step in zip(starts, ends, axes, steps):
        size, way = x.shape[axis], 1 if step > 0 else -1
        low, high = (0, size) if step > 0 else (-1, size - 1)
        # Unlike Python, ONNX starts a backward slice at the first element if it lies before that.
        first = arrays.slice_bound(start, size, 0, high)
        to_the_end = not varies(end) and end in _TO_THE_END
        stop = (
            (high if step > 0 else low) if to_the_end else arrays.slice_bound(end, size, low, high)
        )
        count = (maximum if may_be_zero(size) else max)((stop - first - way) // step + 1, 0)
        x = arrays.evenly_spaced(x, axis, first, count, step)
    return x


@reads("Slice")
@keeps_scales
def slice_1(x: Value, *, starts: Shape, ends: Shape, axes: Shape = ()) -> Value:
    return _sliced(x, starts, ends, axes)


@reads("Slice", since=10)
@reads("DynamicSlice")
@keeps_scales
def slice_10(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    bounds = (constant_integers(v, "bounds") if v else () for v in (starts, ends, axes, steps))
    return _sliced(x, *bounds)


@reads("Crop")
def crop(x: Value, *, border: Shape, scale: Shape = ()) -> Value:
    require(x.rank == len(border) == 4, "it needs an image and four borders")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return tosa.Slice((0, 0, top, left), (*x.shape[:2], height, width))(x)


def _padded(x: Value, axes: Shape, pads: Shape, mode: str, fill: Value | float) -> Value:
    require(len(pads) == 2 * len(axes), "each axis needs a pair of pads")
    check_choice("mode", mode, "constant", "edge", "reflect", "wrap")
    return padding.pad(x, dict(zip(axes, zip(pads, pads[len(axes) :]))), mode, fill)


@reads("Pad")
def pad_2(x: Value, *, pads: Shape, mode: str = "constant", value: float = 0.0) -> Value:
    return _padded(x, tuple(range(x.rank)), pads, mode, value)


@reads("Pad", since=11)
@reads("com.microsoft.Pad")
@keeps_scales
def pad_11(
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    padded = normalized_axes(constant_integers(axes, "axes") if axes else range(x.rank), x.rank)
    given = fill if fill and fill.type.size else 0
    return _padded(x, padded, constant_integers(pads, "pads"), mode, given)


@reads("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Shape = ()) -> Value:
    axes = normalized_axes(axes or range(x.rank), x.rank)
    sizes = constant_integers(shape, "a shape")
    require(len(axes) == len(sizes), "each axis needs a size")
    growth = [size - x.shape[axis] for axis, size in zip(axes, sizes)]
    before = [total // 2 if total >= 0 else -(-total // 2) for total in growth]
    return _padded(x, axes, (*before, *(g - b for g, b in zip(growth, before))), "constant", 0)


def _depth_layout(x: Value, blocksize: int, mode: str) -> str:
    require(x.rank == 4 and blocksize > 0, "it needs an image and a positive block size")
    return chosen({"DCR": "n ijc h w", "CRD": "n cij h w"}, "mode", mode)


@reads("DepthToSpace")
@keeps_scales
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    depth = _depth_layout(x, blocksize, mode)
    return arrays.rearrange(x, depth, "n c hi wj", i=blocksize, j=blocksize)


@reads("SpaceToDepth")
@keeps_scales
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    depth = _depth_layout(x, blocksize, mode)
    return arrays.rearrange(x, "n c hi wj", depth, i=blocksize, j=blocksize)


@reads("Trilu", "com.microsoft.Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return arrays.triangle(x, tosa.reshape(k, ()) if k else 0, upper != 0)
