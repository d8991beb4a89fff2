"""Quantising and dequantising.

With constant parameters they are layers, which the QDQ pass fuses with their neighbours.
Otherwise they are plain arithmetic.
"""

from __future__ import annotations

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.onnx.operands import Narrow, numbers_of, tensor_of
from samebits.formats.onnx.protos import TensorProto
from samebits.formats.onnx.registry import keeps_scales, reads
from samebits.formats.onnx.tensors import SUB_BYTE_RANGES, converted, dtype_of
from samebits.formats.ops import arrays
from samebits.formats.ops.operands import normalized_axis
from samebits.ir import DType, Quantization, Value, constant
from samebits.ir.sizes import common_factor, typical
from samebits.layers.arranging import take
from samebits.layers.layer import data_of
from samebits.tosa.reduction import Reduction

_PARTS, _LARGE = 16, 1 << 14  # of a tensor whose range is found at run time, and its elements


def static_parameters(
    x: Value, dtype: DType, scale: Value, zero_point: Value | None, axis: int
) -> Quantization | None:
    """The scale and zero point as a `Quantization`, if they are constants that it can hold."""
    zero = np.asarray(0) if zero_point is None else zero_point.data
    if scale.data is None or zero is None or not dtype.is_integer:
        return None
    if scale.type.size != max(scale.shape, default=1) or zero.size not in (1, scale.type.size):
        return None
    if not np.all(np.isfinite(scale.data) & (scale.data > 0)):
        return None  # quantisers give a channel of zeros the scale zero
    along = normalized_axis(axis, x.rank) if scale.type.size > 1 else None
    return Quantization.of(dtype, scale.data, zero, along)


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if parameter.type.size == 1:
        return tosa.reshape(parameter, ())
    axis = normalized_axis(axis, x.rank)
    if block_size:
        blocks = -(-x.shape[axis] // block_size)
        require(parameter.shape == arrays.with_size(x.shape, axis, blocks), "the blocks do not fit")
        return take(parameter, axis, np.arange(x.shape[axis]) // block_size)
    if parameter.rank > 1:
        return parameter
    require(parameter.shape == (x.shape[axis],), f"the scales do not fit axis {axis}")
    return tosa.reshape(parameter, (-1, *[1] * (x.rank - 1 - axis)))


def _float(x: Value) -> Value:
    return tosa.cast(tosa.annotate(x, None), DType.FLOAT32)


def stored(steps: Value, zero_point: Value) -> Value:
    """Round a number of quantisation steps half to even, add the zero point, and saturate."""
    return tosa.cast(tosa.add(tosa.rint(steps), _float(zero_point)), zero_point.dtype)


def quantize(
    x: Value, scale: Value, zero_point: Value, axis: int = 1, block_size: int = 0
) -> Value:
    dtype = zero_point.dtype
    require(dtype.is_integer, f"{dtype} is not a type to quantise to")
    if not block_size and (q := static_parameters(x, dtype, scale, zero_point, axis)):
        return layers.Quantize(output=q)(x if x.dtype.is_float else _float(x))
    steps = tosa.divide(_float(x), _float(spread(scale, x, axis, block_size)))
    return stored(steps, spread(zero_point, x, axis, block_size))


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
def dequantize(
    x: Value | Narrow,
    scale: Value,
    zero_point: Value | Narrow | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    x, zero_point = numbers_of(x), numbers_of(zero_point) if zero_point else None
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    require(dtype.is_float, f"the scale must be a float, not {dtype}")
    if not block_size and (q := static_parameters(x, x.dtype, scale, zero_point, axis)):
        return layers.Dequantize(dtype)(tosa.annotate(x, q))
    if weights := _block_quantized(x, scale, zero_point, axis, block_size, dtype):
        return weights
    steps = _float(x)
    if zero_point is not None:
        steps = tosa.sub(steps, _float(spread(zero_point, x, axis, block_size)))
    return tosa.cast(tosa.mul(steps, _float(spread(scale, x, axis, block_size))), dtype)


def _block_quantized(
    x: Value, scale: Value, zero_point: Value | None, axis: int, block_size: int, dtype: DType
) -> Value | None:
    """Constant weights with a scale for each block, or for each slice of an axis."""
    zeros = np.zeros((), np.int8) if zero_point is None else zero_point.literal
    if not layers.BlockQuantized.suits(x, dtype) or scale.literal is None or zeros is None:
        return None
    if scale.dtype.bits > 32 or scale.type.size == 1 or zeros.shape not in ((), scale.shape):
        return None
    axis, parts = normalized_axis(axis, x.rank), (data_of(x), scale.literal, zeros)
    if not block_size:
        is_vector = scale.shape == (x.shape[axis],)
        return layers.BlockQuantized.per_axis(*parts, axis, dtype) if is_vector else None
    blocks = -(-x.shape[axis] // block_size)
    require(scale.shape == arrays.with_size(x.shape, axis, blocks), "the blocks do not fit")
    return layers.BlockQuantized(*parts, arrays.with_size((1,) * x.rank, axis, block_size), dtype)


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
