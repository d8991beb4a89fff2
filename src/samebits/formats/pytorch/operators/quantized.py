"""What PT2E quantisation leaves: float layers between conversions, which a pass then fuses."""

from __future__ import annotations

from samebits import tosa
from samebits.formats.ops import arithmetic, quantization
from samebits.formats.pytorch.registry import Operand, as_type, reads
from samebits.ir import DType, Value

_PREFIX = "quantized_decomposed::"


def _parameters(scale: Operand, zero_point: Operand | None, dtype: DType) -> tuple[Value, Value]:
    return as_type(scale, DType.FLOAT32), as_type(zero_point or 0, dtype)


@reads(f"{_PREFIX}quantize_per_channel")
def quantize(
    x: Value,
    /,
    scales: Operand,
    zero_points: Operand,
    axis: int,
    quant_min: Operand,
    quant_max: Operand,
    dtype: DType,
) -> Value:
    """A range narrower than the type's is a clamp before the conversion, which a layer absorbs."""
    scale, zero_point = _parameters(scales, zero_points, dtype)
    x = tosa.cast(x, DType.FLOAT32)
    if (quant_min, quant_max) != (dtype.min, dtype.max):
        step, zero = (
            tosa.cast(quantization.spread(p, x, axis), x.dtype) for p in (scale, zero_point)
        )
        ends = (tosa.mul(tosa.sub(as_type(n, x.dtype), zero), step) for n in (quant_min, quant_max))
        low, high = ends
        if not (low.rank or low.literal is None or high.literal is None):
            x = arithmetic.clip(x, low.literal.item(), high.literal.item())
        else:
            x = arithmetic.minimum(arithmetic.maximum(x, low), high)
    return quantization.quantize(x, scale, zero_point, axis)


@reads(f"{_PREFIX}dequantize_per_channel")
def dequantize(
    x: Value,
    /,
    scales: Operand,
    zero_points: Operand | None,
    axis: int,
    quant_min: Operand,
    quant_max: Operand,
    dtype: DType,
    out_dtype: object = None,
) -> Value:
    """`dtype` is the recorded `out_dtype`. The interpreter rounds to one narrower than float32."""
    if dtype is DType.FLOAT64:
        scale, zero = (
            quantization.spread(as_type(p, dtype), x, axis) for p in (scales, zero_points or 0)
        )
        return tosa.mul(tosa.sub(tosa.cast(x, dtype), zero), scale)
    return quantization.dequantize(x, *_parameters(scales, zero_points, x.dtype), axis=axis)


reads(f"{_PREFIX}quantize_per_tensor")(
    lambda x, scale, zero_point, quant_min, quant_max, dtype: quantize(
        x, scale, zero_point, 0, quant_min, quant_max, dtype
    )
)
reads(f"{_PREFIX}dequantize_per_tensor")(
    lambda x, scale, zero_point, quant_min, quant_max, dtype, out_dtype=None: dequantize(
        x, scale, zero_point, 0, quant_min, quant_max, dtype
    )
)


@reads(f"{_PREFIX}choose_qparams")
def choose_parameters(x: Value, /, quant_min: int, quant_max: int, eps: float) -> list[Value]:
    """Dynamic quantisation, for the range of `x` and zero."""
    flat = tosa.cast(tosa.reshape(x, (x.type.size,)), DType.FLOAT32)
    low, high = (
        tosa.minimum(tosa.Reduce("MIN", 0)(flat), 0),
        tosa.maximum(tosa.Reduce("MAX", 0)(flat), 0),
    )
    scale = tosa.maximum(tosa.divide(tosa.sub(high, low), quant_max - quant_min), eps)
    zero_point = tosa.sub(quant_min, tosa.rint(tosa.divide(low, scale)))
    return [scale, tosa.Clamp(quant_min, quant_max)(zero_point)]
