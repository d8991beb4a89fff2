"""ConvInteger and MatMulInteger: 8-bit products, summed in wrapping int32.

TOSA's zero points are constants. A computed one is taken out of the sum afterwards, which is exact
and leaves the products at 8 bits: `sum((x - z) * w) = sum(x * w) - z * sum(w)`.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.onnx.operators.windows import convolution_window
from samebits.formats.onnx.registry import passes_attributes_to, reads
from samebits.formats.ops import arrays
from samebits.formats.ops.arithmetic import matmul
from samebits.formats.ops.arrays import swap_last_axes
from samebits.formats.ops.convolution import channels_last, with_channels_last
from samebits.formats.ops.quantization import spread
from samebits.ir import DType, Quantization, Value, constant
from samebits.layers.linear import convolve
from samebits.layers.scaling import move_zero_point
from samebits.tosa import Window


def _signed(x: Value, zero_point: Value | None) -> tuple[Value, Value]:
    """The tensor and its zero point as int8. 128 is subtracted from both if they are uint8."""
    require(x.dtype in (DType.INT8, DType.UINT8), f"the operands must be 8-bit, not {x.dtype}")
    zero_point = zero_point or constant(0, x.dtype)
    require(zero_point.dtype is x.dtype, "a zero point must have the type of its tensor")
    if x.dtype is DType.INT8:
        return x, zero_point
    signed = partial(move_zero_point, dtype=DType.INT8, input_zp=128)
    return signed(x), signed(zero_point)


def _uniform(zero_point: Value) -> int | None:
    values = set() if zero_point.data is None else set(zero_point.data.flat)
    return int(values.pop()) if len(values) == 1 else None


def _wide(x: Value) -> Value:
    return tosa.cast(x, DType.INT32)


def _accumulate(
    x: Value, x_zero: Value, weights: Value, w_zero: Value, window: Window, groups: int = 1
) -> Value:
    """The convolution of int8 operands. `w_zero` has one value, or one for each output channel."""
    outputs, w_zero = weights.shape[0], tosa.reshape(w_zero, (w_zero.type.size,))
    constant_x, constant_w = _uniform(x_zero), _uniform(w_zero)
    if constant_x is None:
        x = tosa.pad(x, ((0, 0), *window.padding, (0, 0)), x_zero) if window.is_padded else x
        window = Window(window.stride, window.dilation, ((0, 0),) * len(window.stride))

    def summed(filters: Value, zero: int) -> Value:
        source, filters = (
            tosa.annotate(operand, Quantization.of(DType.INT8, 1, at))
            for operand, at in ((x, constant_x or 0), (filters, zero))
        )
        return convolve(source, filters, layers.zero_bias(x, filters.shape[0]), window, groups)

    total = summed(weights, constant_w or 0)
    if constant_w is None:
        inputs = summed(constant(np.ones((groups, *weights.shape[1:])), DType.INT8), 0)
        if groups > 1:
            group_of_output = constant(np.arange(outputs) * groups // outputs)
            inputs = arrays.gather(inputs, group_of_output, x.rank - 1)
        total = tosa.sub(total, tosa.mul(inputs, _wide(w_zero)))
    if constant_x is None:
        each = math.prod(weights.shape[1:])
        sums = tosa.Reduce("SUM", 1)(_wide(tosa.reshape(weights, (outputs, each))))
        sums = tosa.sub(tosa.reshape(sums, (outputs,)), tosa.mul(_wide(w_zero), each))
        total = tosa.sub(total, tosa.mul(_wide(x_zero), sums))
    return total


@reads("ConvInteger")
@passes_attributes_to(convolution_window)
def conv_integer(
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    **attributes: Any,
) -> Value:
    window = convolution_window(x, weights, **attributes)
    (x, x_signed), (weights, w_signed) = _signed(x, x_zero), _signed(weights, w_zero)
    parameters = tosa.reshape(x_signed, ()), channels_last(weights), w_signed
    return with_channels_last(lambda x: _accumulate(x, *parameters, window, group), x)


@reads("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    if a.rank and b.rank == 2 and a_zero.type.size == 1 and a.type.size:
        rows = tosa.reshape(a, (1, 1, math.prod(a.shape[:-1]), a.shape[-1]))
        filters = tosa.reshape(swap_last_axes(b), (b.shape[1], 1, 1, b.shape[0]))
        total = _accumulate(rows, tosa.reshape(a_zero, ()), filters, b_zero, Window())
        return tosa.reshape(total, (*a.shape[:-1], b.shape[1]))
    return matmul(
        tosa.sub(_wide(a), _wide(spread(a_zero, a, -2))),
        tosa.sub(_wide(b), _wide(spread(b_zero, b, -1))),
    )
