"""Operators that move elements. Above PORTABLE_RANK they work on one axis at a time."""

from __future__ import annotations

import itertools
import math
from functools import partial

import numpy as np

from samebits import tosa
from samebits.formats.tflite.writer.builtin import PORTABLE_RANK, builtin, int32, writes
from samebits.formats.tflite.writer.ranks import along
from samebits.formats.writing import decompositions
from samebits.ir import DType, Op, Shape, TensorType, Value, constant
from samebits.ir.sizes import surely_equal, surely_le, surely_same, varies
from samebits.layers.arranging import as_rows

_MAX_TRANSPOSE_RANK = 5
_MOST_CONCATENATED = 5  # XNNPACK's limit
_SEGMENT_KERNELS = {"SUM": "SUM", "PRODUCT": "PROD", "MAX": "MAX", "MIN": "MIN"}


@writes(tosa.Transpose, tosa.Slice, tosa.Pad, tosa.Concat, tosa.Tile, tosa.Reverse, tosa.Gather)
def widen(op: Op, y: Value, *operands: Value) -> Value | None:
    """Few kernels move unsigned integers wider than a byte."""
    if y.dtype not in (DType.UINT16, DType.UINT32):
        return None
    wide = op(*(tosa.cast(x, DType.INT32) for x in operands))
    return tosa.annotate(tosa.cast(wide, y.dtype), y.quantization)


@writes(tosa.Transpose)
def transpose(op: tosa.Transpose, y: Value, x: Value) -> Value:
    axes = [axis for axis in op.perm if not surely_le(x.shape[axis], 1)]
    if axes == sorted(axes):
        return tosa.reshape(x, y.shape)
    if x.rank <= PORTABLE_RANK:
        return builtin("TRANSPOSE", y.type, x, int32(op.perm))
    # Axes that stay neighbours move as one.
    ranks = [sorted(axes).index(axis) for axis in axes]
    together = itertools.groupby(enumerate(axes), lambda entry: ranks[entry[0]] - entry[0])
    runs = [[axis for _, axis in run] for _, run in together]
    perm = [sorted(runs).index(run) for run in runs]
    x = tosa.reshape(x, [math.prod(x.shape[axis] for axis in run) for run in sorted(runs)])
    if x.rank > _MAX_TRANSPOSE_RANK:  # put the first axis in place, and then the rest
        first = [perm[0], *sorted(perm[1:])] if perm[0] else [0, perm[1], *sorted(perm[2:])]
        moved = tosa.Transpose(tuple(map(first.index, perm)))(tosa.Transpose(tuple(first))(x))
    else:
        moved = builtin("TRANSPOSE", x.type.with_shape(x.shape[at] for at in perm), x, int32(perm))
    return tosa.reshape(moved, y.shape)


def plain_slice(x: Value, start: Shape, size: Shape) -> Value:
    """A size of -1 reaches the end of an axis, however long that is."""
    counts = [
        -1 if varies(count) and surely_equal(at + count, end) else count
        for at, count, end in zip(start, size, x.shape)
    ]
    return builtin("SLICE", x.type.with_shape(size), x, int32(start), int32(counts))


@writes(tosa.Slice)
def slice_(op: tosa.Slice, y: Value, x: Value) -> Value:
    if surely_same(x.shape, y.shape):
        return x
    if x.rank <= PORTABLE_RANK:
        return plain_slice(x, op.start, op.size)
    for axis, (start, size) in enumerate(zip(op.start, op.size)):
        x = along(x, axis, partial(tosa.slice_axis, axis=1, start=start, stop=start + size))
    return x


@writes(tosa.Pad)
def pad(op: tosa.Pad, y: Value, x: Value, fill: Value) -> Value:
    if not x.type.size:
        return tosa.broadcast_to(fill, y.shape)
    if x.rank > PORTABLE_RANK:
        for axis, pair in enumerate(op.padding):
            x = along(x, axis, partial(tosa.pad, padding=((0, 0), pair, (0, 0)), fill=fill))
        return x
    zero = x.quantization.zero_point if x.quantization else 0
    if fill.data is not None and fill.data.tobytes() == np.array(zero, y.dtype.numpy).tobytes():
        return builtin("PAD", y.type, x, int32(op.padding))
    return builtin("PADV2", y.type, x, int32(op.padding), tosa.reshape(fill, ()))


@writes(tosa.Concat)
def concat(op: tosa.Concat, y: Value, *parts: Value) -> Value:
    if len(parts) > (most := _MOST_CONCATENATED):
        groups = [parts[at : at + most] for at in range(0, len(parts), most)]
        if len(parts) < 2 * most:  # so that the fewest are copied twice
            groups = [parts[: 1 - most], *((x,) for x in parts[1 - most :])]
        return tosa.concat([tosa.concat(group, op.axis) for group in groups], op.axis)
    if y.rank > PORTABLE_RANK:
        return tosa.reshape(tosa.concat([as_rows(x, op.axis) for x in parts], 1), y.shape)
    return builtin("CONCATENATION", y.type, *parts, axis=op.axis)


def _is_few(parts: int, x: Value) -> bool:
    """Whether concatenating inside a delegate is better than an operator that splits it."""
    is_delegated = x.dtype.is_float or x.quantization is not None
    return is_delegated and not varies(parts) and parts <= 2 * _MOST_CONCATENATED


@writes(tosa.Tile)
def tile(op: tosa.Tile, y: Value, x: Value) -> Value:
    """TFLite Micro has no TILE, and delegates no BROADCAST_TO."""
    if _is_few(math.prod(op.multiples), x):
        for axis, times in enumerate(op.multiples):
            x = tosa.concat([x] * times, axis)
        return x
    if x.rank <= PORTABLE_RANK and all(1 in pair for pair in zip(x.shape, op.multiples)):
        return builtin("BROADCAST_TO", y.type, x, int32(y.shape))

    def repeated(rows: Value, times: int) -> Value:
        before, size, after = rows.shape
        copies = tosa.broadcast_to(
            tosa.reshape(rows, (before, 1, -1)), (before, times, size * after)
        )
        return tosa.reshape(copies, (before, -1, after))

    for axis, times in enumerate(op.multiples):
        x = along(x, axis, partial(repeated, times=times))
    return x


@writes(tosa.Reverse)
def reverse(op: tosa.Reverse, y: Value, x: Value) -> Value:
    if op.axis < x.rank - 1 and _is_few(size := x.shape[op.axis], x):  # as in reflecting padding
        rows = [tosa.slice_axis(x, op.axis, at, at + 1) for at in reversed(range(size))]
        return tosa.concat(rows, op.axis)
    if x.rank > PORTABLE_RANK:
        return along(x, op.axis, tosa.Reverse(1))
    return builtin("REVERSE_V2", y.type, x, int32([op.axis]))


def _within(indices: Value, count: int) -> Value:
    if varies(count):
        return tosa.minimum(tosa.maximum(indices, 0), count - 1)
    return tosa.Clamp(0, count - 1)(indices)


@writes(tosa.Gather)
def gather(op: tosa.Gather, y: Value, values: Value, indices: Value) -> Value:
    batches, rows, width = values.shape
    indices = _within(indices, rows)
    if (fixed := indices.literal) is not None and (fixed == fixed[0]).all():
        first, *others = positions = fixed[0].tolist()
        stride = others[0] - first if others else 1
        if stride > 0 and positions == list(range(first, positions[-1] + 1, stride)):
            if stride == 1:
                return tosa.slice_axis(values, 1, first, positions[-1] + 1)
            corners = int32([0, first, 0]), int32([batches, positions[-1] + 1, width])
            return builtin("STRIDED_SLICE", y.type, values, *corners, int32([1, stride, 1]))
        return builtin("GATHER", y.type, values, int32(positions), axis=1)
    if batches == 1:
        return builtin("GATHER", y.type, values, tosa.reshape(indices, [-1]), axis=1)
    return builtin("GATHER", y.type, values, indices, axis=1, batchDims=1)


def take(x: Value, axis: int, positions: Value) -> Value:
    def taken(rows: Value) -> Value:
        shape = (rows.shape[0], positions.type.size, rows.shape[2])
        return builtin("GATHER", rows.type.with_shape(shape), rows, positions, axis=1)

    return along(x, axis, taken)


@writes(tosa.DynamicSlice)
def dynamic_slice(op: tosa.DynamicSlice, y: Value, x: Value, starts: Value) -> Value:
    """As gathers, because a SLICE from a computed start has a dynamic shape in LiteRT."""
    return decompositions.dynamic_slice(op, x, starts, take)


@writes(tosa.Scatter)
def scatter(
    op: tosa.Scatter, y: Value, values: Value, indices: Value, updates: Value
) -> Value | None:
    batches, rows, width = values.shape
    if not indices.type.size:
        return values
    if y.dtype in (DType.UINT16, DType.UINT32):
        # The kernels take int32, which has the order of uint32 once the highest bit is flipped.
        flip = DType.INT32.min if op.reduction in ("MAX", "MIN") else 0
        old, new = (tosa.add(tosa.cast(x, DType.INT32), flip) for x in (values, updates))
        return tosa.cast(tosa.add(op(old, indices, new), flip), y.dtype)
    indices = _within(indices, rows)
    if op.reduction is None and indices.shape == (1, 1):
        corner = tosa.pad(tosa.reshape(indices, [1]), [(1, 1)])
        return builtin("DYNAMIC_UPDATE_SLICE", y.type, values, updates, corner)
    count = batches * rows
    targets = tosa.reshape(tosa.add(indices, np.arange(batches)[:, None] * rows), [-1])
    segments = tosa.concat([int32(np.arange(count)), targets], 0)
    candidates = tosa.concat([tosa.reshape(x, (-1, width)) for x in (values, updates)], 0)
    if op.reduction is None:  # the last candidate for each row wins
        winners = _by_segment("MAX", int32(np.arange(segments.type.size)), segments, count)
        return tosa.reshape(take(candidates, 0, winners), y.shape)
    if y.dtype.is_integer and y.dtype.bits > 32:
        return None
    kind = _SEGMENT_KERNELS.get(op.reduction) or ("MIN" if op.reduction == "ALL" else "MAX")
    wide = candidates if y.dtype.is_float else tosa.cast(candidates, DType.INT32)
    return tosa.reshape(tosa.cast(_by_segment(kind, wide, segments, count), y.dtype), y.shape)


def _by_segment(kind: str, x: Value, segments: Value, count: int) -> Value:
    result = TensorType(x.dtype, (count, *x.shape[1:]))
    if kind == "MAX" and x.data is not None and segments.data is not None:
        largest = np.full(result.shape, x.data.min())
        np.maximum.at(largest, segments.data, x.data)
        return constant(largest)
    return builtin(f"UNSORTED_SEGMENT_{kind}", result, x, segments, int32([count]))
