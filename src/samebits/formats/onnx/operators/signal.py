"""Fourier transforms."""

from __future__ import annotations

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.formats.onnx.registry import Context, reads
from samebits.formats.onnx.tensors import dtype_of
from samebits.formats.ops.arithmetic import add, div, mul, sub
from samebits.formats.ops.operands import constant_integer, constant_value
from samebits.formats.ops.signal import fourier_transform, short_time_transform
from samebits.ir import DType, TensorType, Value, constant


@reads("DFT")
def dft(
    x: Value,
    dft_length: Value | None = None,
    axis_operand: Value | None = None,
    *,
    context: Context,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    if axis is None:
        default = -2 if context.opset >= 20 else 1
        axis = constant_integer(axis_operand, "an axis") if axis_operand else default
    length = constant_integer(dft_length, "a length") if dft_length else None
    return fourier_transform(x, axis, length, inverse != 0, onesided != 0)


@reads("STFT")
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = tosa.reshape(signal, (*signal.shape, 1)) if signal.rank == 2 else signal
    require(signal.rank == 3, "the signal must have rank 3")
    length = window.type.size if window else signal.shape[1]
    length = constant_integer(frame_length, "a length") if frame_length else length
    step = constant_integer(frame_step, "a step")
    return short_time_transform(signal, length, step, window, onesided != 0)


@reads("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    """Triangles between whole bins, whose corners are evenly spaced in `log(1 + hertz / 700)`."""
    count, size, hertz = (constant_integer(x, "a size") for x in (bands, length, rate))
    shape = TensorType(DType.FLOAT32, (size // 2 + 1, count)).shape
    edges = (
        constant(constant_value(x, "a frequency").reshape(()), DType.FLOAT64) for x in (low, high)
    )
    first, last = (tosa.log1p(div(edge, 700)) for edge in edges)
    mels = add(first, mul(sub(last, first), np.arange(count + 2) / (count + 2)))
    corners = constant_value(mul(tosa.expm1(mels), 700), "corners") * (size + 1) // hertz
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(shape[0])[:, None]
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.maximum(np.where(bins < centre, rising, falling), 0))
    return constant(weights, dtype_of(output_datatype))
