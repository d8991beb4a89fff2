"""Operators that work along whole axes."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.ops import arrays, reductions
from samebits.formats.ops.operands import constant_integer, constant_integers, normalized_axis
from samebits.formats.tflite.call import READERS, Call, reads
from samebits.formats.tflite.operators.elementwise import notice_micros_offset
from samebits.ir import DType, Value
from samebits.layers.row_functions import L2Normalization, LogSoftmax
from samebits.layers.sums import CumulativeSum, ReducedProduct, Sum
from samebits.tosa.reduction import Reduction


def _reduce(kind: Reduction | None, call: Call, x: Value, axes: Value) -> Value:
    """A `kind` of None is the mean."""
    listed = constant_integers(axes, "axes") if x.rank else []
    reduced = tuple(sorted({normalized_axis(axis, x.rank) for axis in listed}))
    if kind is None:
        y = layers.Mean(reduced, output=call.output)(x)
    elif call.output and kind in ("SUM", "PRODUCT"):
        y = (Sum if kind == "SUM" else ReducedProduct)(reduced, output=call.output)(x)
    else:
        y = tosa.reduce(kind, tosa.annotate(x, None), reduced)
    return y if call.option("keepDims", False) else arrays.squeeze(y, reduced)


READERS |= {
    "MEAN": partial(_reduce, None),
    "SUM": partial(_reduce, "SUM"),
    "REDUCE_PROD": partial(_reduce, "PRODUCT"),
    "REDUCE_MAX": partial(_reduce, "MAX"),
    "REDUCE_MIN": partial(_reduce, "MIN"),
    "REDUCE_ALL": partial(_reduce, "ALL"),
    "REDUCE_ANY": partial(_reduce, "ANY"),
}


def _arg_extreme(largest: bool, call: Call, x: Value, axis: Value) -> Value:
    call.consumed.add("outputType")  # the result has its own type
    along = normalized_axis(constant_integer(axis, "an axis"), x.rank)
    x = tosa.cast(x, DType.INT8) if x.dtype is DType.BOOL else x
    position = tosa.ArgMax(along)(x) if largest else reductions.arg_min(x, along)
    return tosa.cast(position, call.results[0].dtype)


READERS |= {"ARG_MAX": partial(_arg_extreme, True), "ARG_MIN": partial(_arg_extreme, False)}


@reads("TOPK_V2")
def top_k(call: Call, x: Value, k: Value) -> list[Value]:
    require(len(call.results) == 2, "it must have two results")
    values, positions = tosa.TopK(constant_integer(k, "a count"), x.rank - 1).apply(x)
    return [values, tosa.cast(positions, call.results[1].dtype)]


@reads("CUMSUM")
def cumsum(call: Call, x: Value, axis: Value) -> Value:
    along = normalized_axis(constant_integer(axis, "an axis"), x.rank)
    notice_micros_offset(call, x)
    run = CumulativeSum(along, output=call.output) if call.output else tosa.CumSum(along)
    exclusive, reverse = call.option("exclusive", False), call.option("reverse", False)
    return reductions.cumulative(run, x, along, exclusive, reverse)


@reads("SOFTMAX")
def softmax(call: Call, x: Value) -> Value:
    return layers.Softmax(x.rank - 1, call.option("beta"), output=call.output)(x)


@reads("LOG_SOFTMAX")
def log_softmax(call: Call, x: Value) -> Value:
    return LogSoftmax(output=call.output)(x)


@reads("L2_NORMALIZATION")
def l2_normalization(call: Call, x: Value) -> Value:
    return call.activated(L2Normalization(output=call.output)(x))


@reads("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(call: Call, x: Value) -> Value:
    """This sums in TFLite's order. The one in `ops.normalization` would give other bits."""
    support(x.dtype.is_float, f"{x.dtype} input")
    require(x.rank == 4 and call.option("radius") >= 0, "it needs rank 4 and a radius")
    channels = x.shape[3]
    radius = min(call.option("radius"), channels)
    squares = tosa.pad(tosa.mul(x, x), [(0, 0)] * 3 + [(radius, radius)])
    total = reduce(
        tosa.add, (tosa.slice_axis(squares, 3, at, at + channels) for at in range(2 * radius + 1))
    )
    base = tosa.add(tosa.mul(total, call.option("alpha")), call.option("bias"))
    return tosa.mul(x, tosa.power(base, -np.float32(call.option("beta"))))
