"""Quantising and dequantising.

With constant parameters they are layers, which the QDQ pass fuses with their neighbours.
Otherwise they are plain arithmetic.
"""

from __future__ import annotations

import numpy as np

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.ops import arrays
from samebits.formats.ops.operands import normalized_axis
from samebits.ir import DType, Quantization, Value
from samebits.layers.arranging import take
from samebits.layers.layer import data_of


def _static_parameters(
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
    if not block_size and (q := _static_parameters(x, dtype, scale, zero_point, axis)):
        return layers.Quantize(output=q)(x if x.dtype.is_float else _float(x))
    steps = tosa.divide(_float(x), _float(spread(scale, x, axis, block_size)))
    return stored(steps, spread(zero_point, x, axis, block_size))


def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    dtype: DType | None = None,
) -> Value:
    """The result has the type `dtype`, or else that of the scale."""
    dtype = dtype or scale.dtype
    require(dtype.is_float, f"the scale must be a float, not {dtype}")
    if not block_size and (q := _static_parameters(x, x.dtype, scale, zero_point, axis)):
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
