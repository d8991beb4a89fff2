"""Quantised types. An operator on them is the float one between conversions, which passes fuse."""

from __future__ import annotations

import numpy as np

from samebits import layers, tosa
from samebits.errors import support
from samebits.formats.ops import arithmetic
from samebits.formats.stablehlo.module import Variable
from samebits.formats.stablehlo.tensor import HloCall, Tensor, reads
from samebits.ir import DType
from samebits.numerics.profiles import STABLEHLO
from samebits.passes.qdq import quantized_constant


def dequantized(x: Tensor) -> Tensor:
    return Tensor.of(layers.Dequantize()(x.value)) if x.compact.quantization else x


def quantized(x: Tensor, declared: Variable) -> Tensor:
    q, uniform, real = declared.quantization, declared.uniform, x.value
    assert q is not None and uniform is not None
    support(q.dtype.bits <= 16 or not any(q.zero_points), "a zero point of 32 bits")
    if (uniform.low, uniform.high) != (q.dtype.min, q.dtype.max):
        low, high = (q.real(np.full((1,) * x.rank, end)) for end in (uniform.low, uniform.high))
        if q.axis is None:
            real = arithmetic.clip(real, low.item(), high.item())
        else:
            real = arithmetic.minimum(arithmetic.maximum(real, low), high)
    if real.literal is not None:
        return Tensor.of(quantized_constant(real, q, STABLEHLO))
    return Tensor.of(layers.Quantize(output=q)(tosa.cast(real, DType.FLOAT32)))


@reads("uniform_quantize", "uniform_dequantize")
def convert(call: HloCall, x: Tensor) -> Tensor:
    """The conversions are those that surround any operator."""
    return Tensor.of(tosa.cast(x.value, call.results[0].real_dtype))
