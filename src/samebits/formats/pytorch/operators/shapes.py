"""Views, and other operators that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.ops import arrays, checks
from samebits.formats.ops.arrays import with_size
from samebits.formats.ops.operands import (
    chosen,
    constant_integer,
    constant_value,
    normalized_axes,
    normalized_axis,
)
from samebits.formats.ops.padding import pad as pad_axes
from samebits.formats.pytorch.aliasing import written_through
from samebits.formats.pytorch.registry import (
    CallContext,
    Operand,
    Sizes,
    as_type,
    axis_of,
    reads,
    unrolled,
)
from samebits.ir import DType, Value, constant
from samebits.layers.arranging import positions_along, repeated

reads("alias detach lift_fresh positive resolve_conj resolve_neg", "always")(lambda x: x)
reads("clone")(lambda x: x)
reads("contiguous", "if_unchanged")(lambda x: x)
reads("type_as", "if_unchanged")(lambda x, other: x)  # the result is given its recorded type
reads("to", "if_unchanged")(lambda x, other=None, copy=False: x)
reads("_to_copy prims::convert_element_type")(lambda x: x)


@reads("dropout feature_dropout alpha_dropout feature_alpha_dropout", "always")
@reads("native_dropout")
def dropout(x: Value, /, p: float, train: bool) -> Value:
    support(train is False or p == 0, "training on")
    return x


@reads("copy", scalars=True)
def copy(x: Value, /, src: Operand) -> Value:
    source = as_type(src, x.dtype)
    return tosa.broadcast_to(arrays.squeeze(source, range(source.rank - x.rank)), x.shape)


reads("view _unsafe_view", "always")(lambda x, size: tosa.reshape(x, size))
reads("view_as", "always")(lambda x, other: tosa.reshape(x, other.shape))
reads("reshape", "if_viewable")(lambda x, shape: tosa.reshape(x, shape))
reads("reshape_as", "if_viewable")(lambda x, other: tosa.reshape(x, other.shape))
reads("ravel", "if_viewable")(lambda x: tosa.reshape(x, (x.type.size,)))


@reads("flatten", "if_viewable")
def flatten(x: Value, /, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, end = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return tosa.reshape(x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


@reads("unflatten", "always")
def unflatten(x: Value, /, dim: int, sizes: Sizes) -> Value:
    return tosa.reshape(x, with_size(x.shape, axis_of(x, dim), *sizes))


@reads("squeeze", "always")
def squeeze(x: Value, /, context: CallContext, dim: int | Sizes | None = None) -> Value:
    """An axis whose size varies was traced as longer than 1, and so stays."""
    dims = range(x.rank) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    traced = context.first.shape if context.first else x.shape
    return arrays.squeeze(x, {axis_of(x, at) for at in dims if x.rank and traced[at] == 1})


@reads("unsqueeze", "always")
def unsqueeze(x: Value, /, dim: int) -> Value:
    return arrays.expand_dims(x, normalized_axis(dim, x.rank + 1))


@reads("permute", "always")
def permute(x: Value, /, dims: Sizes) -> Value:
    return tosa.transpose(x, normalized_axes(dims, x.rank))


@reads("transpose swapdims", "always")
def transpose(x: Value, /, dim0: int, dim1: int) -> Value:
    a, b = axis_of(x, dim0), axis_of(x, dim1)
    return tosa.transpose(x, ({a: b, b: a}.get(axis, axis) for axis in range(x.rank)))


reads("swapaxes", "always")(lambda x, axis0, axis1: transpose(x, axis0, axis1))
reads("t numpy_T matrix_H", "always")(lambda x: tosa.transpose(x, reversed(range(x.rank))))
reads("mT mH adjoint", "always")(lambda x: arrays.swap_last_axes(x))


@reads("movedim moveaxis", "always")
def movedim(x: Value, /, source: int | Sizes, destination: int | Sizes) -> Value:
    old, new = (normalized_axes(np.ravel(at).tolist(), x.rank) for at in (source, destination))
    moved, rest = dict(zip(new, old, strict=True)), (at for at in range(x.rank) if at not in old)
    return tosa.transpose(x, [moved[at] if at in moved else next(rest) for at in range(x.rank)])


@reads("expand broadcast_to", "always")
def expand(x: Value, /, size: Sizes) -> Value:
    own = (1,) * (len(size) - x.rank) + x.shape
    return tosa.broadcast_to(x, [have if n == -1 else n for have, n in zip(own, size, strict=True)])


reads("expand_as", "always")(lambda x, other: tosa.broadcast_to(x, other.shape))


@reads("broadcast_tensors", "each")
def broadcast_tensors(tensors: Sequence[Value], /) -> list[Value]:
    shape = arrays.broadcast_shapes(*(x.shape for x in tensors))
    return [tosa.broadcast_to(x, shape) for x in tensors]


@reads("meshgrid", "each")
def meshgrid(tensors: Sequence[Value], /, indexing: str = "ij") -> list[Value]:
    ones, axes = (1,) * len(tensors), list(range(len(tensors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    return broadcast_tensors(
        [tosa.reshape(x, with_size(ones, axis, x.type.size)) for axis, x in zip(axes, tensors)]
    )


@reads("slice", "always")
def sliced(
    x: Value, /, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    require(step > 0, "the step must be positive")
    size = x.shape[axis := axis_of(x, dim)]
    bounds = 0 if start is None else start, size if end is None else end
    first, stop = (arrays.slice_bound(at, size, 0, size) for at in bounds)
    return arrays.evenly_spaced(x, axis, first, max((stop - first - 1) // step + 1, 0), step)


@reads("narrow", "always")
def narrow(x: Value, /, dim: int, start: int | Value, length: int) -> Value:
    first = constant_integer(start, "a start") if isinstance(start, Value) else start
    first += x.shape[dim] if first < 0 else 0
    return tosa.slice_axis(x, axis_of(x, dim), first, first + length)


@reads("select", "always")
def select(x: Value, /, dim: int, index: int) -> Value:
    return arrays.squeeze(narrow(x, dim, index, 1), [axis_of(x, dim)])


@reads("slice_scatter")
def slice_scatter(
    x: Value,
    /,
    src: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    return written_through(x, lambda x: sliced(x, dim, start, end, step), as_type(src, x.dtype))


@reads("select_scatter")
def select_scatter(x: Value, /, src: Value, dim: int, index: int) -> Value:
    return written_through(x, lambda x: select(x, dim, index), as_type(src, x.dtype))


@reads("split_with_sizes unsafe_split_with_sizes", "always")
def split_with_sizes(x: Value, /, split_sizes: Sizes, dim: int = 0) -> list[Value]:
    return arrays.split(x, axis_of(x, dim), split_sizes)


@reads("split unsafe_split", "always")
def split(x: Value, /, split_size: int | Sizes, dim: int = 0) -> list[Value]:
    if isinstance(split_size, Sequence):
        return split_with_sizes(x, split_size, dim)
    whole = max((x.shape[dim] - 1) // split_size, 0) if split_size else 0
    last = x.shape[dim] - split_size * whole
    return split_with_sizes(x, [*(split_size for _ in unrolled(whole)), last], dim)


@reads("chunk unsafe_chunk", "always")
def chunk(x: Value, /, chunks: int, dim: int = 0) -> list[Value]:
    return split(x, (x.shape[dim] + chunks - 1) // chunks, dim)


@reads("tensor_split.sections", "always")
def split_evenly(x: Value, /, sections: int, dim: int = 0) -> list[Value]:
    each, rest = divmod(x.shape[dim], sections)
    return split_with_sizes(x, [each + (at < rest) for at in unrolled(sections)], dim)


@reads("tensor_split.indices", "always")
def split_at(x: Value, /, indices: Sizes, dim: int = 0) -> list[Value]:
    return [sliced(x, dim, start, end) for start, end in zip([0, *indices], [*indices, None])]


@reads("unbind", "always")
def unbind(x: Value, /, dim: int = 0) -> list[Value]:
    return [select(x, dim, index) for index in unrolled(x.shape[dim])]


@reads("diagonal", "always")
def diagonal_of(x: Value, /, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = movedim(x, [dim1, dim2], [-2, -1])
    rows, columns = x.shape[-2:]
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    first = offset if offset >= 0 else -offset * columns
    return arrays.evenly_spaced(flatten(x, -2), x.rank - 2, first, count, columns + 1)


@reads("unfold", "always")
def unfold(x: Value, /, dimension: int, size: int, step: int) -> Value:
    axis = axis_of(x, dimension)
    frames = arrays.frames(x, axis, (x.shape[axis] - size) // step + 1, size, step)
    return arrays.move_axis(frames, axis + 1, x.rank)


@reads("as_strided", "always")
def as_strided(
    x: Value, /, size: Sizes, stride: Sizes, context: CallContext, storage_offset: int | None = None
) -> Value:
    """The strides count elements in the memory that `x` had during tracing."""
    assert context.first
    traced = context.first
    order = sorted(range(x.rank), key=lambda at: -traced.strides[at])
    shape = [traced.example[at] for at in order]
    dense = (math.prod(shape[at + 1 :]) for at in range(x.rank))
    is_dense = all(n == 1 or traced.strides[at] == step for at, n, step in zip(order, shape, dense))
    support(is_dense and not traced.offset, "an operand that is part of another tensor")
    offsets = tosa.sized(storage_offset or 0, DType.INT32)
    for axis, (count, step) in enumerate(zip(size, stride, strict=True)):
        offsets = tosa.add(offsets, tosa.mul(positions_along(axis, len(size), count), step))
    memory = flatten(tosa.transpose(x, order))
    return arrays.gather(memory, checks.indices(offsets, x.type.size), 0)


@reads("cat concat concatenate")
def cat(tensors: Sequence[Value], /, dtype: DType, dim: int = 0) -> Value:
    """An empty vector goes with tensors of any rank."""
    rank = max(x.rank for x in tensors)
    parts = [as_type(x, dtype) for x in tensors if x.rank == rank or x.shape != (0,)]
    return tosa.concat(parts, normalized_axis(dim, rank))


@reads("stack")
def stack(tensors: Sequence[Value], /, dtype: DType, dim: int = 0) -> Value:
    return cat([unsqueeze(x, dim) for x in tensors], dtype, dim)


@reads("hstack")
def hstack(tensors: Sequence[Value], /, dtype: DType) -> Value:
    parts = [x if x.rank else flatten(x) for x in tensors]
    return cat(parts, dtype, int(parts[0].rank > 1))


@reads("vstack row_stack")
def vstack(tensors: Sequence[Value], /, dtype: DType) -> Value:
    return cat([tosa.reshape(x, (1,) * (2 - x.rank) + x.shape) for x in tensors], dtype)


@reads("repeat")
def repeat(x: Value, /, repeats: Sizes) -> Value:
    x = tosa.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape)
    return arrays.tile(x, (1,) * (x.rank - len(repeats)) + tuple(repeats))


reads("tile")(lambda x, dims: repeat(x, dims))


@reads("repeat_interleave.self_int repeat_interleave.self_Tensor")
def repeat_interleave(
    x: Value, /, repeats: int | Value, dim: int | None = None, output_size: int | None = None
) -> Value:
    x, axis = (flatten(x), 0) if dim is None else (x, axis_of(x, dim))
    if not isinstance(repeats, Value):
        return repeated(x, axis, repeats)
    positions = np.repeat(np.arange(x.shape[axis]), constant_value(repeats, "repeats"))
    return arrays.gather(x, constant(positions), axis)


@reads("flip")
def flip(x: Value, /, dims: Sizes) -> Value:
    for axis in normalized_axes(dims, x.rank) if x.rank else ():
        x = tosa.Reverse(axis)(x)
    return x


@reads("roll")
def roll(x: Value, /, shifts: Sizes, dims: Sizes = ()) -> Value:
    if not dims:
        return tosa.reshape(roll(flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[axis := axis_of(x, dim)]
        moved = shift % max(size, 1)
        x = tosa.concat(arrays.split(x, axis, [size - moved, moved])[::-1], axis)
    return x


_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@reads("pad")
def padded(x: Value, /, pad: Sizes, mode: str = "constant", value: float | None = None) -> Value:
    """`pad` has a pair for each axis, starting from the last."""
    axes = normalized_axes(range(-1, -1 - len(pad) // 2, -1), x.rank)
    amounts = dict(zip(axes, zip(pad[::2], pad[1::2], strict=True)))
    return pad_axes(x, amounts, chosen(_PADDINGS, "the mode", mode), as_type(value or 0, x.dtype))


reads("constant_pad_nd")(lambda x, pad, value=0: padded(x, pad, "constant", value))
for _kind, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    _names = " ".join(f"{_kind}_pad{axes}d" for axes in (1, 2, 3))
    reads(_names)(partial(lambda mode, x, padding: padded(x, padding, mode), _mode))


def _on_images(x: Value, source: str, target: str, block: int) -> Value:
    require(block > 0, "the factor must be positive")
    images = tosa.reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:]))
    y = arrays.rearrange(images, source, target, i=block, j=block)
    return tosa.reshape(y, (*x.shape[:-3], *y.shape[1:]))


@reads("pixel_shuffle")
def pixel_shuffle(x: Value, /, upscale_factor: int) -> Value:
    return _on_images(x, "n cij h w", "n c hi wj", upscale_factor)


@reads("pixel_unshuffle")
def pixel_unshuffle(x: Value, /, downscale_factor: int) -> Value:
    return _on_images(x, "n c hi wj", "n cij h w", downscale_factor)


@reads("channel_shuffle native_channel_shuffle")
def channel_shuffle(x: Value, /, groups: int) -> Value:
    return tosa.reshape(transpose(unflatten(x, 1, [groups, -1]), 1, 2), x.shape)


reads("tril")(lambda x, diagonal=0: arrays.triangle(x, diagonal, upper=False))
reads("triu")(lambda x, diagonal=0: arrays.triangle(x, diagonal, upper=True))


@reads("diag_embed")
def diag_embed(x: Value, /, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    size = x.shape[-1] + abs(offset)
    blank = movedim(arrays.zeros((*x.shape[:-1], size, size), x.dtype), [-2, -1], [dim1, dim2])
    return written_through(blank, lambda y: diagonal_of(y, offset, dim1, dim2), x)


@reads("diag")
def diag(x: Value, /, diagonal: int = 0) -> Value:
    return (diag_embed if x.rank == 1 else diagonal_of)(x, diagonal)
