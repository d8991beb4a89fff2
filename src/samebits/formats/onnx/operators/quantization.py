"""Quantising and dequantising, with given parameters or those of the data's range."""

from __future__ import annotations

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.onnx.operands import Narrow, numbers_of, tensor_of
from samebits.formats.onnx.protos import TensorProto
from samebits.formats.onnx.registry import keeps_scales, reads
from samebits.formats.onnx.tensors import SUB_BYTE_RANGES, converted, dtype_of
from samebits.formats.ops.quantization import dequantize, quantize, stored
from samebits.ir import DType, Value, constant
from samebits.ir.sizes import common_factor, typical
from samebits.tosa.reduction import Reduction

_PARTS, _LARGE = 16, 1 << 14  # of a tensor whose range is found at run time, and its elements


@reads("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_node(
    x: Value,
    scale: Value,
    zero_point: Value | Narrow | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns only float8
) -> Value | Narrow:
    support(not precision or dtype_of(precision) is DType.FLOAT32, "a precision below float32")
    zero_point = zero_point or converted(np.zeros(()), output_dtype or TensorProto.UINT8)
    if isinstance(zero_point, Narrow) and zero_point.type_name in SUB_BYTE_RANGES:
        y = tosa.annotate(quantize(x, scale, zero_point.value, axis, block_size), None)
        return Narrow(tosa.Clamp(*SUB_BYTE_RANGES[zero_point.type_name])(y), zero_point.type_name)
    return quantize(x, scale, tensor_of(zero_point), axis, block_size)


@reads("DequantizeLinear", "com.microsoft.DequantizeLinear")
@keeps_scales
def dequantize_node(
    x: Value | Narrow,
    scale: Value,
    zero_point: Value | Narrow | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    x, zero_point = numbers_of(x), numbers_of(zero_point) if zero_point else None
    dtype = dtype_of(output_dtype) if output_dtype else None
    return dequantize(x, scale, zero_point, axis, block_size, dtype)


@reads("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> list[Value]:
    require(x.dtype is DType.FLOAT32, "the operand must be float32")
    # Threads can share the parts. That may change the sign of a zero bound, which no result shows.
    parts = common_factor(x.type.size, _PARTS) if typical(x.type.size) >= _LARGE else 1
    rows = tosa.reshape(x, (parts, x.type.size // parts))

    def extreme(kind: Reduction) -> Value:
        each = tosa.Reduce(kind, 1)(rows)
        return tosa.reshape(tosa.Reduce(kind, 0)(each) if parts > 1 else each, ())

    low, high = tosa.minimum(extreme("MIN"), 0), tosa.maximum(extreme("MAX"), 0)
    scale = tosa.divide(tosa.sub(high, low), 255)
    scale = tosa.select(tosa.equal(high, low), constant(1, DType.FLOAT32), scale)
    zero_point = tosa.cast(tosa.negate(tosa.divide(low, scale)), DType.UINT8)
    return [stored(tosa.divide(x, scale), zero_point), scale, zero_point]
