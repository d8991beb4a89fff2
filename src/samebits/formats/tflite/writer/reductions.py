"""Operators that walk along axes: reductions, softmax, sums, sorting and the FFT."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.formats.tflite.writer.builtin import PORTABLE_RANK, Builtin, builtin, int32, writes
from samebits.formats.tflite.writer.ranks import along, on_last_axis
from samebits.formats.writing.fft import fft_in_stages
from samebits.formats.writing.primitives import widest
from samebits.ir import DType, Shape, TensorType, Value, constant
from samebits.ir.sizes import varies
from samebits.layers.arranging import as_rows
from samebits.layers.row_functions import L2Normalization, LogSoftmax
from samebits.layers.sums import Sum

_REDUCTIONS = {"SUM": "SUM", "PRODUCT": "REDUCE_PROD"}
_LONG_SUM = 1024  # terms


def is_long_sum(x: Value, axes: Shape) -> bool:
    count = math.prod(x.shape[axis] for axis in axes)
    return x.dtype.is_float and (varies(count) or count > _LONG_SUM)


def _in_two_stages(x: Value, axis: int, reduced: Callable[[Value, int], Value]) -> Value | None:
    """The kernels add one term after another, so a long sum loses digits that shorter ones keep.

    An instance normalisation then magnifies that error of its mean.
    """
    size = x.shape[axis]
    if varies(size) or not is_long_sum(x, (axis,)):
        return None
    if (rows := max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)) == 1:
        return None
    before, _, after = as_rows(x, axis).shape
    y = reduced(reduced(tosa.reshape(x, (before, rows, size // rows, after)), 1), 2)
    return tosa.reshape(y, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))


@writes(tosa.Reduce)
def reduce(op: tosa.Reduce, y: Value, x: Value) -> Value:
    x = tosa.annotate(x, None)
    if not x.type.size:
        return constant(np.full(y.shape, op.identity(y.dtype)), y.dtype)
    if x.rank > PORTABLE_RANK:
        return along(x, op.axis, replace(op, axis=1))
    if op.kind == "SUM" and (
        staged := _in_two_stages(x, op.axis, lambda x, at: tosa.Reduce("SUM", at)(x))
    ):
        return staged
    code, axis = _REDUCTIONS.get(op.kind, op.name), int32([op.axis])
    if op.kind in ("MAX", "MIN") and isinstance(x.op, tosa.Annotate) and x.dtype is DType.INT8:
        (stored,) = x.operands  # the int8 kernel needs a scale, which it leaves as it is
        if stored.quantization and stored.quantization.axis is None:
            picked = builtin(code, stored.type.with_shape(y.shape), stored, axis, keepDims=True)
            return tosa.annotate(picked, None)
    if x.dtype is not widest(x.dtype):
        return tosa.cast(op(tosa.cast(x, widest(x.dtype))), y.dtype)
    if op.ignore_nan and x.dtype.is_float:
        x = tosa.select(tosa.equal(x, x), x, replace(op, ignore_nan=False).identity(x.dtype))
    return builtin(code, y.type, x, axis, keepDims=True)


@writes(layers.Mean)
def mean(op: layers.Mean, y: Value, x: Value) -> Value | None:
    if not (op.output or x.dtype.is_float) or not x.type.size:
        return None
    runs = [list(run) for _, run in itertools.groupby(range(x.rank), op.axes.__contains__)]
    if len(runs) <= PORTABLE_RANK < x.rank:
        folded = tosa.reshape(x, [math.prod(x.shape[axis] for axis in run) for run in runs])
        axes = tuple(at for at, run in enumerate(runs) if run[0] in op.axes)
        return tosa.reshape(replace(op, axes=axes)(folded), y.shape)
    if is_long_sum(x, op.axes):
        if op.axes[1:]:
            return replace(op, axes=op.axes[1:])(replace(op, axes=op.axes[:1])(x))
        if staged := _in_two_stages(x, op.axes[0], lambda x, at: layers.Mean((at,))(x)):
            return staged
    if x.rank <= PORTABLE_RANK:
        return builtin("MEAN", y.type, x, int32(op.axes), keepDims=True)
    kept = [axis for axis in range(x.rank) if axis not in op.axes]
    first = min(op.axes, default=0)
    order = [*kept[:first], *op.axes, *kept[first:]]
    before, _, after = as_rows(y, first).shape
    rows = tosa.reshape(tosa.transpose(x, order), (before, -1, after))
    return tosa.reshape(replace(op, axes=(1,))(rows), y.shape)


@writes(Sum)
def quantized_sum(op: Sum, y: Value, x: Value) -> Value | None:
    if not x.type.size or x.rank > PORTABLE_RANK:
        return None
    return builtin("SUM", y.type, x, int32(op.axes), keepDims=True)


@writes(L2Normalization, LogSoftmax)
def row_function(op: layers.Layer, y: Value, x: Value) -> Value:
    code = "LOG_SOFTMAX" if isinstance(op, LogSoftmax) else "L2_NORMALIZATION"
    rows, restore = on_last_axis(x, x.rank - 1)
    return restore(builtin(code, y.type.with_shape(rows.shape), rows))


@writes(layers.Softmax)
def softmax(op: layers.Softmax, y: Value, x: Value) -> Value:
    rows, restore = on_last_axis(x, op.axis)
    return restore(builtin("SOFTMAX", y.type.with_shape(rows.shape), rows, beta=op.beta))


@writes(tosa.ArgMax)
def arg_max(op: tosa.ArgMax, y: Value, x: Value) -> Value:
    if x.rank > PORTABLE_RANK:
        return tosa.reshape(replace(op, axis=1)(as_rows(x, op.axis)), y.shape)
    if widest(x.dtype) is DType.INT64:  # no kernel takes it
        x = tosa.cast(tosa.equal(x, tosa.Reduce("MAX", op.axis)(x)), DType.INT32)
    elif x.dtype.bits == 16:
        x = tosa.cast(x, DType.INT32)
    return builtin("ARG_MAX", y.type, x, int32(op.axis), outputType=DType.INT32)


@writes(tosa.CumSum)
def cumulative_sum(op: tosa.CumSum, y: Value, x: Value) -> Value:
    wide = tosa.cast(tosa.annotate(x, None), widest(x.dtype))
    return tosa.cast(builtin("CUMSUM", wide.type, wide, int32(op.axis)), y.dtype)


@writes(tosa.TopK)
def top_k(op: tosa.TopK, y: Value, x: Value) -> list[Value]:
    def ordered(values: Value) -> Value:
        """Reverses the order if the smallest are wanted. Applied twice, it changes nothing."""
        if op.largest:
            return values
        return tosa.negate(values) if x.dtype.is_float else tosa.sub(-1, values)

    wide = tosa.cast(tosa.annotate(x, None), widest(x.dtype))
    rows, restore = on_last_axis(ordered(wide), op.axis)
    shape = (*rows.shape[:-1], op.k)
    results = [rows.type.with_shape(shape), TensorType(DType.INT32, shape)]
    values, positions = map(restore, Builtin("TOPK_V2", results, {}).apply(rows, int32(op.k)))
    return [tosa.annotate(tosa.cast(ordered(values), y.dtype), y.quantization), positions]


@writes(tosa.Fft)
def fft(op: tosa.Fft, y: Value, real: Value, imaginary: Value) -> list[Value]:
    """In real arithmetic, which every runtime has."""
    return fft_in_stages(op, real, imaginary)
