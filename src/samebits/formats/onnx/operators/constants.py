"""Operators whose results are known before the model runs."""

from __future__ import annotations

import math

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.formats.onnx.operands import Narrow
from samebits.formats.onnx.registry import Floats, keeps_scales, reads
from samebits.formats.onnx.tensors import dtype_of
from samebits.formats.ops import arrays
from samebits.formats.ops.operands import constant_integers, constant_value, size_value
from samebits.ir import DType, Shape, TensorType, Value, constant
from samebits.ir.sizes import as_size, varies
from samebits.layers.arranging import positions_along


@reads("Constant")
def constant_node(
    *,
    value: Value | Narrow | None = None,
    sparse_value: Value | Narrow | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Shape | None = None,
) -> Value | Narrow:
    given = [
        *(x for x in (value, sparse_value) if x is not None),
        *(constant(x, DType.FLOAT32) for x in (value_float, value_floats) if x is not None),
        *(constant(x, DType.INT64) for x in (value_int, value_ints) if x is not None),
    ]
    require(len(given) == 1, "it must have one value")
    return given[0]


@reads("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    fill = tosa.reshape(value or constant(0, DType.FLOAT32), ())
    return tosa.broadcast_to(fill, constant_integers(shape, "a shape"))


@reads("Shape")
@keeps_scales
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return tosa.sized(x.shape[start:end], DType.INT64)


@reads("Size")
@keeps_scales
def size_of(x: Value) -> Value:
    return tosa.sized(x.type.size, DType.INT64)


@reads("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.rank == 2, "the operand must be a matrix")
    rows, columns = (positions_along(axis, 2, x.shape[axis], DType.INT64) for axis in (0, 1))
    ones = tosa.equal(tosa.sub(columns, rows), k)
    return tosa.cast(ones, dtype_of(dtype) if dtype else x.dtype)


@reads("Range", "com.microsoft.Range")
def range_node(
    start: Value, limit: Value, delta: Value | None = None, *, stash_type: int = 1
) -> Value:
    first, end = (size_value(x, "a bound").item() for x in (start, limit))
    step = 1 if delta is None else constant_value(delta, "a step").item()
    require(step, "the step must not be zero")
    numbers = (n for n in (first, end, step) if not varies(n))
    if varies(first, end) and all(abs(n) < 2**31 and n % 1 == 0 for n in numbers):
        return arrays.integer_range(as_size(first), as_size(end), as_size(step), start.dtype)
    require(math.isfinite((end - first) / step), "the range must be finite")
    count = -((first - end) // step) if start.dtype.is_integer else math.ceil((end - first) / step)
    (count,) = TensorType(start.dtype, (max(count, 0),)).shape
    return constant(first + step * np.arange(count), start.dtype)
