"""Operators that walk along axes: reductions, softmax, sums, sorting and the FFT."""

from __future__ import annotations

from dataclasses import replace

from samebits import layers, tosa
from samebits.formats.onnx.writer.file import OnnxBuilder
from samebits.formats.onnx.writer.rules import Written, write
from samebits.formats.ops.arrays import pad_axis
from samebits.formats.writing.fft import fft_in_stages
from samebits.formats.writing.primitives import widest
from samebits.ir import DType, Value, constant
from samebits.layers.row_functions import LogSoftmax
from samebits.layers.sums import AddN, CumulativeSum, ReducedProduct, Sum

_REDUCTIONS = {"SUM": "ReduceSum", "PRODUCT": "ReduceProd", "MAX": "ReduceMax", "MIN": "ReduceMin"}
_LAYERS = {layers.Mean: "ReduceMean", Sum: "ReduceSum", ReducedProduct: "ReduceProd"}


def _widened(x: Value) -> Value:
    """In a type that runtimes have kernels for."""
    return tosa.cast(x, DType.INT32 if x.dtype is DType.BOOL else widest(x.dtype))


def _without_nan(x: Value, kind: tosa.reduction.Reduction) -> Value:
    if not x.dtype.is_float:
        return x
    return tosa.select(tosa.equal(x, x), x, tosa.Reduce(kind, 0).identity(x.dtype))


@write.register
def _reduce(op: tosa.Reduce, file: OnnxBuilder, x: Value) -> Written:
    if not x.type.size:
        shape = op.infer(x.type).shape
        return tosa.broadcast_to(constant(op.identity(x.dtype), x.dtype), shape)
    if op.kind in ("ALL", "ANY"):
        on_numbers = replace(op, kind="MIN" if op.kind == "ALL" else "MAX")
        return tosa.cast(on_numbers(_widened(x)), x.dtype)
    if x.dtype.storage is not widest(x.dtype):
        return tosa.cast(op(_widened(x)), x.dtype)
    if x.dtype.is_integer and op.kind in ("SUM", "PRODUCT"):
        return _exact(op, x)
    x = _without_nan(x, op.kind) if op.ignore_nan else x
    return file.add(_REDUCTIONS[op.kind], x, file.integers([op.axis]))


def _exact(op: tosa.Reduce, x: Value) -> Value:
    """ONNX Runtime reduces integers in float64 and saturates, where they should wrap."""
    size = x.shape[op.axis]
    if op.kind == "SUM":
        return tosa.slice_axis(tosa.CumSum(op.axis)(x), op.axis, size - 1, size)
    while (size := x.shape[op.axis]) > 1:
        x = pad_axis(x, op.axis, 0, size % 2, 1)
        half = x.shape[op.axis] // 2
        x = tosa.mul(*(tosa.slice_axis(x, op.axis, at, at + half) for at in (0, half)))
    return x


@write.register
def _reduction(op: layers.Mean | Sum | ReducedProduct, file: OnnxBuilder, x: Value) -> Written:
    if not op.axes:
        return x
    return file.add(_LAYERS[type(op)], x, file.integers(op.axes)) if x.dtype.is_float else None


@write.register
def _add_n(op: AddN, file: OnnxBuilder, *xs: Value) -> str:
    return file.add("Sum", *xs)


@write.register
def _cumulative_sum(op: tosa.CumSum | CumulativeSum, file: OnnxBuilder, x: Value) -> Written:
    if x.dtype.storage is not widest(x.dtype):
        return tosa.cast(op(_widened(x)), x.dtype)
    return file.add("CumSum", x, file.constant(op.axis, DType.INT64))


@write.register
def _softmax(op: layers.Softmax, file: OnnxBuilder, x: Value) -> str:
    return file.add("Softmax", x if op.beta == 1 else tosa.mul(x, op.beta), axis=op.axis)


@write.register
def _log_softmax(op: LogSoftmax, file: OnnxBuilder, x: Value) -> str:
    return file.add("LogSoftmax", x, axis=-1)


@write.register
def _arg_max(op: tosa.ArgMax, file: OnnxBuilder, x: Value) -> str:
    x = _without_nan(x, "MAX") if op.ignore_nan else x
    return file.cast(file.add("ArgMax", _widened(x), axis=op.axis, keepdims=0), DType.INT32)


@write.register
def _top_k(op: tosa.TopK, file: OnnxBuilder, x: Value) -> Written:
    if x.dtype.storage is not widest(x.dtype):
        wide, order = op.apply(_widened(x))
        return [tosa.cast(wide, x.dtype), order]
    if x.dtype is DType.UINT64:  # int64 has the same order once the highest bit is flipped
        signed, order = op.apply(tosa.add(tosa.cast(x, DType.INT64), DType.INT64.min))
        return [tosa.cast(tosa.add(signed, DType.INT64.min), x.dtype), order]
    count = file.integers([op.k])
    values, positions = file.add_many(2, "TopK", x, count, axis=op.axis, largest=int(op.largest))
    return [values, file.cast(positions, DType.INT32)]


@write.register
def _fft(op: tosa.Fft, file: OnnxBuilder, real: Value, imaginary: Value) -> Written:
    """In real arithmetic. Few runtimes have DFT, and ONNX Runtime's loses digits."""
    return fft_in_stages(op, real, imaginary)
