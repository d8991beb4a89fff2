"""Operators that move elements, and tensors that depend on sizes."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from samebits import tosa
from samebits.formats.onnx.writer.file import OnnxBuilder, Operand
from samebits.formats.onnx.writer.layout import Take, shared_positions
from samebits.formats.onnx.writer.rules import Written, write
from samebits.formats.ops.arrays import clamped_positions
from samebits.formats.ops.reductions import for_type
from samebits.formats.writing.checks import StopUnlessZero
from samebits.formats.writing.primitives import widest
from samebits.ir import DType, Value, constant
from samebits.ir.graph import Empty
from samebits.ir.sizes import surely_equal, surely_le, varies
from samebits.layers.arranging import positions_along
from samebits.layers.blocks import packed_gather

_SCATTERS = {"SUM": "add", "PRODUCT": "mul", "MAX": "max", "MIN": "min"}
_LAST = DType.INT64.max  # as the end of a Slice, it reaches the end of any axis


def pads(padding: Iterable[tuple[int, int]]) -> list[int]:
    return [size for side in zip(*padding) for size in side]


@write.register
def _reshape(op: tosa.Reshape, file: OnnxBuilder, x: Value) -> str:
    return file.reshaped(x, op.shape)


@write.register
def _transpose(op: tosa.Transpose, file: OnnxBuilder, x: Value) -> str:
    return file.add("Transpose", x, perm=op.perm)


@write.register
def _slice(op: tosa.Slice, file: OnnxBuilder, x: Value) -> Operand:
    axes = [at for at, size in enumerate(op.size) if not surely_equal(size, x.shape[at])]
    ends = [op.start[at] + op.size[at] for at in axes]
    ends = [_LAST if varies(n) and surely_equal(n, x.shape[at]) else n for at, n in zip(axes, ends)]
    vectors = [op.start[at] for at in axes], ends, axes
    return file.add("Slice", x, *map(file.integers, vectors)) if axes else x


@write.register
def _dynamic_slice(op: tosa.DynamicSlice, file: OnnxBuilder, x: Value, starts: Value) -> str:
    room = tosa.sized([end - size for end, size in zip(x.shape, op.size)], DType.INT32)
    inside = tosa.minimum(tosa.maximum(starts, 0), room)
    return file.add("Slice", x, inside, tosa.add(inside, tosa.sized(op.size, DType.INT32)))


@write.register
def _pad(op: tosa.Pad, file: OnnxBuilder, x: Value, fill: Value) -> Written:
    if x.dtype in (DType.INT16, DType.UINT16):
        return tosa.cast(op(*(tosa.cast(each, DType.INT32) for each in (x, fill))), x.dtype)
    return file.add("Pad", x, file.integers(pads(op.padding)), tosa.reshape(fill, ()))


@write.register
def _concat(op: tosa.Concat, file: OnnxBuilder, *parts: Value) -> str:
    return file.add("Concat", *parts, axis=op.axis)


@write.register
def _tile(op: tosa.Tile, file: OnnxBuilder, x: Value) -> str:
    only_broadcasts = all(
        surely_equal(size, 1) or surely_equal(times, 1)
        for size, times in zip(x.shape, op.multiples)
    )
    return file.add("Expand" if only_broadcasts else "Tile", x, file.integers(op.multiples))


@write.register
def _reverse(op: tosa.Reverse, file: OnnxBuilder, x: Value) -> str:
    return _strided(file, x, -1, -_LAST, op.axis, -1)


def _strided(file: OnnxBuilder, x: Value, start: int, end: int, axis: int, step: int) -> str:
    return file.add("Slice", x, *(file.integers([n]) for n in (start, end, axis, step)))


@write.register
def _take(op: Take, file: OnnxBuilder, x: Value, positions: Value) -> str:
    """TOSA clamps an index. Where one out of range is an error, a check comes before."""
    inside = clamped_positions(tosa.reshape(positions, (positions.type.size,)), x.shape[op.axis])
    if (known := inside.literal) is not None:
        steps = np.diff(known) if known.size > 1 else np.ones(1, int)
        if steps[0] > 0 and np.all(steps == steps[0]):
            return _strided(file, x, int(known[0]), int(known[-1]) + 1, op.axis, int(steps[0]))
    return file.add("Gather", x, inside, axis=op.axis)


@write.register
def _gather(op: tosa.Gather, file: OnnxBuilder, values: Value, indices: Value) -> Written:
    if rows := packed_gather(values, indices):
        return rows
    if positions := shared_positions(indices):
        return Take(1)(values, tosa.reshape(positions, (1, positions.type.size, 1)))
    inside = tosa.cast(clamped_positions(indices, values.shape[1]), DType.INT64)
    return file.add("GatherND", values, tosa.reshape(inside, (*indices.shape, 1)), batch_dims=1)


@write.register
def _scatter(
    op: tosa.Scatter, file: OnnxBuilder, values: Value, indices: Value, updates: Value
) -> Written:
    (batches, rows, _), count = values.shape, indices.shape[1]
    if surely_equal(count, 0):
        return values
    inside = clamped_positions(indices, rows)
    if op.reduction:
        return _combined(op, file, values, inside, updates)
    if not _are_distinct(inside):  # ONNX leaves open which of equal indices wins
        old, new = (
            tosa.broadcast_to(tosa.add(positions_along(1, 3, n), first), (batches, n, 1))
            for n, first in ((rows, 0), (count, rows))
        )
        winners = tosa.reshape(tosa.Scatter("MAX")(old, inside, new), (batches, rows))
        return tosa.Gather()(tosa.concat([values, updates], 1), winners)
    shape = (batches, count, 1)
    pairs = tosa.broadcast_to(positions_along(0, 3, batches), shape), tosa.reshape(inside, shape)
    return file.add("ScatterND", values, tosa.cast(tosa.concat(pairs, 2), DType.INT64), updates)


def _are_distinct(indices: Value) -> bool:
    if indices.literal is None:
        return surely_le(indices.shape[1], 1)
    return bool(np.diff(np.sort(indices.literal)).all())


def _combined(
    op: tosa.Scatter, file: OnnxBuilder, values: Value, indices: Value, updates: Value
) -> Operand:
    dtype, kind = values.dtype, op.reduction
    wide = DType.FLOAT32 if dtype.is_half else widest(dtype)
    if dtype is DType.BOOL:
        wide, kind = DType.INT32, "MIN" if kind and for_type(kind, dtype) == "ALL" else "MAX"
    if wide is not dtype.storage:
        old, new = (tosa.cast(x, wide) for x in (values, updates))
        return tosa.cast(tosa.Scatter(kind)(old, indices, new), dtype)
    column = tosa.reshape(indices, (*indices.shape, 1))
    spread = file.add("Expand", column, file.integers(updates.shape))
    reduction = _SCATTERS[str(kind)]
    return file.add("ScatterElements", values, spread, updates, axis=1, reduction=reduction)


@write.register
def _stop_unless_zero(op: StopUnlessZero, file: OnnxBuilder, x: Value, index: Value) -> str:
    row = file.add("Gather", file.add("Reshape", x, file.integers([1, -1])), index)
    return file.reshaped(row, x.shape)


@write.register
def _sizes(op: tosa.Sizes, file: OnnxBuilder) -> str:
    return file.cast(file.reshaped(file.integers(op.values), op.type.shape), op.type.dtype)


@write.register
def _iota(op: tosa.Iota, file: OnnxBuilder) -> str:
    return file.cast(file.add("Range", *map(file.scalar, (0, op.count, 1))), op.dtype)


@write.register
def _empty(op: Empty, file: OnnxBuilder) -> str:
    return file.add("Expand", constant(0, op.type.dtype), file.integers(op.type.shape))
