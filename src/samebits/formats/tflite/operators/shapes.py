"""Operators that give shapes, or make tensors from them. Most fold to constants."""

from __future__ import annotations

import math

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.ops import arrays, counted
from samebits.formats.ops.counted import Counted
from samebits.formats.ops.operands import constant_integer, constant_integers, constant_value
from samebits.formats.tflite.call import Call, reads
from samebits.ir import DType, TensorType, Value, constant
from samebits.ir.sizes import varies


@reads("SHAPE")
def shape(call: Call, x: Value) -> Value:
    call.consumed.add("outType")  # the result has its own type
    dtype = call.results[0].dtype
    require(dtype in (DType.INT32, DType.INT64), "the result must be int32 or int64")
    return tosa.sized(x.shape, dtype)


@reads("RANK")
def rank(call: Call, x: Value) -> Value:
    return constant(x.rank, DType.INT32)


@reads("BROADCAST_ARGS")
def broadcast_args(call: Call, a: Value, b: Value) -> Value:
    shapes = [constant_integers(x, "a shape") for x in (a, b)]
    return tosa.sized(arrays.broadcast_shapes(*shapes), a.dtype)


@reads("BROADCAST_TO")
def broadcast_to(call: Call, x: Value, shape: Value) -> Value:
    return tosa.broadcast_to(x, constant_integers(shape, "a shape"))


@reads("FILL")
def fill(call: Call, shape: Value, value: Value) -> Value:
    return broadcast_to(call, tosa.reshape(value, ()), shape)


@reads("ZEROS_LIKE")
def zeros_like(call: Call, x: Value) -> Value:
    """The kernels store zeros, whatever the zero point."""
    return arrays.zeros(x.shape, x.dtype)


@reads("RANGE")
def range_(call: Call, start: Value, limit: Value, delta: Value) -> Value:
    operands = start, limit, delta
    require(
        {(x.dtype, x.type.size) for x in operands} == {(start.dtype, 1)}
        and start.dtype in (DType.INT32, DType.INT64, DType.FLOAT32),
        "the operands must be three numbers of one type",
    )
    if start.dtype.is_integer:
        first, last, step = (constant_integer(x, "a range") for x in operands)
        require(step and (last - first) * step >= 0, "the steps never reach the limit")
        if varies(first, last, step):
            return arrays.integer_range(first, last, step, start.dtype)
    first, last, step = (constant_value(x, "a range").ravel()[0] for x in operands)
    with np.errstate(all="ignore"):
        steps = (last - first) / step
    require(0 <= steps < math.inf, "the steps never reach the limit")
    terms = np.full(TensorType(start.dtype, (math.ceil(steps),)).shape, step)
    terms[:1] = first
    return constant(np.cumsum(terms, dtype=terms.dtype))  # the kernel adds, and does not multiply


@reads("WHERE")
def where(call: Call, condition: Value) -> Value | Counted:
    support(condition.rank, "a scalar condition")
    return counted.non_zero(condition, 1)


@reads("UNIQUE")
def unique(call: Call, x: Value) -> list[Value | Counted]:
    call.consumed.add("idxOutType")  # the result has its own type
    require(x.rank == 1 and len(call.results) == 2, "it takes a vector, and gives two")
    firsts, _, inverse, count = counted.unique(x, is_sorted=False)
    values = counted.counted(arrays.gather(x, firsts, 0), count)
    return [values, tosa.cast(inverse, call.results[1].dtype)]


@reads("DENSIFY")
def densify(call: Call, x: Value) -> Value:
    return x  # sparse constants are made dense as they are read
