"""Operators whose results have a length that the data decides."""

from __future__ import annotations

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.formats.onnx.registry import reads
from samebits.formats.ops import arrays, checks, counted
from samebits.formats.ops.counted import Counted
from samebits.formats.ops.operands import normalized_axis
from samebits.ir import DType, Value, constant
from samebits.ir.sizes import minimum


@reads("NonZero")
def non_zero(x: Value) -> Value | Counted:
    return counted.non_zero(x, 0)


def _along(x: Value, axis: int | None) -> tuple[Value, int]:
    """Without an axis, these operators work on the flat tensor."""
    if axis is None:
        return tosa.reshape(x, (x.type.size,)), 0
    return x, normalized_axis(axis, x.rank)


@reads("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value | Counted:
    require(condition.rank == 1, "the condition must be a vector")
    x, axis = _along(x, axis)
    shared = minimum(condition.shape[0], x.shape[axis])
    kept, count = counted.positions(tosa.slice_axis(condition, 0, 0, shared))
    if isinstance(found := counted.counted(kept, count), Value):
        return arrays.gather(x, found, axis)
    return Counted(arrays.gather(x, kept, axis), count, axis)


@reads("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value | Counted]:
    x, axis = _along(x, axis)
    firsts, counts, inverse, total = counted.unique(arrays.move_axis(x, axis, 0), bool(sorted))
    return [
        counted.counted(arrays.gather(x, firsts, axis), total, axis),
        counted.counted(tosa.cast(firsts, DType.INT64), total),
        tosa.cast(inverse, DType.INT64),
        counted.counted(tosa.cast(counts, DType.INT64), total),
    ]


@reads("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap_limit: Value | None = None,
    score_limit: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value | Counted:
    require(boxes.shape[2:] == (4,) and scores.rank == 3, "the operands must have three axes")
    require(most is None or most.dtype is DType.INT64, "the number of boxes must be int64")
    first, second = (tosa.slice_axis(boxes, 2, at, at + 2) for at in (0, 2))
    if center_point_box:
        half = tosa.mul(second, 0.5)
        corners = tosa.sub(first, half), tosa.add(first, half)
    else:
        corners = tosa.minimum(first, second), tosa.maximum(first, second)

    ranked = tosa.maximum(scores, np.finfo(np.float32).min)  # minus infinity marks a dropped box
    if score_limit is not None:
        ranked = tosa.select(tosa.greater(scores, tosa.reshape(score_limit, ())), ranked, -np.inf)
    limit = tosa.reshape(overlap_limit or constant(0, DType.FLOAT32), ())
    is_valid = tosa.logical_and(tosa.greater_equal(limit, 0), tosa.greater_equal(1, limit))
    limit = checks.holds(limit, is_valid, "iou_threshold must be from 0 to 1")
    most = tosa.maximum(tosa.reshape(most or constant(0, DType.INT64), ()), 0)
    most = tosa.cast(tosa.minimum(most, DType.INT32.max), DType.INT32)
    kept = tosa.Suppress()(tosa.concat(corners, 2), ranked, limit, most)
    if most.literal is not None:
        kept = tosa.slice_axis(kept, 2, 0, minimum(int(most.literal), kept.shape[2]))

    at, count = counted.positions(tosa.greater_equal(kept, 0))
    box = arrays.gather(tosa.reshape(kept, (kept.type.size,)), at, 0)
    batch, label, _ = counted.coordinates(at, kept.shape)
    return counted.counted(counted.stacked([batch, label, box], 1), count)
