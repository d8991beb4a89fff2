"""Quantisation. A QOperator is read as its QDQ form, which the same pass then fuses."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.model import known, normalized_axis
from samebits.formats.onnx.operators import arithmetic, linear, pooling, shapes
from samebits.formats.onnx.registry import Context, Reader, call_reader, reads
from samebits.formats.onnx.tensors import dtype_of
from samebits.ir import DType, Quantization, Shape, Value, constant


def _quantization(
    x: Value, dtype: DType, scale: Value, zero_point: Value | None, axis: int
) -> Quantization:
    support(scale.data is not None and (zero_point or scale).data is not None, "a computed scale")
    zero = 0 if zero_point is None else known(zero_point, "a zero point")
    along = normalized_axis(axis, x.rank) if scale.type.size > 1 else None
    return Quantization.of(dtype, known(scale, "a scale"), zero, along)


@reads("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,  # concerns only float8
) -> Value:
    support(not block_size, "blocks")
    dtype = (
        zero_point.dtype if zero_point else dtype_of(output_dtype) if output_dtype else DType.UINT8
    )
    return layers.Quantize(output=_quantization(x, dtype, scale, zero_point, axis))(x)


@reads("DequantizeLinear")
def dequantize(
    x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, block_size: int = 0
) -> Value:
    support(not block_size, "blocks")
    stored = tosa.annotate(x, _quantization(x, x.dtype, scale, zero_point, axis))
    return layers.Dequantize(scale.dtype)(stored)


def _real_bias(bias: Value, x_scale: Value, w_scale: Value) -> Value:
    steps = np.asarray(known(x_scale, "a scale") * known(w_scale, "a scale"), np.float32)
    return dequantize(bias, constant(steps), axis=-1)


@reads("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Value:
    y = linear.conv(
        dequantize(x, x_scale, x_zero),
        dequantize(w, w_scale, w_zero, axis=0),
        bias and _real_bias(bias, x_scale, w_scale),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return quantize(y, y_scale, y_zero)


@reads("QLinearMatMul")
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    operands = dequantize(a, a_scale, a_zero, axis=-2), dequantize(b, b_scale, b_zero, axis=-1)
    return quantize(linear.matmul(*operands), y_scale, y_zero)


def _quantize_like(x: Value, y: Value, scale: Value, zero_point: Value | None) -> Value:
    """Microsoft's operators keep the type of their input, with or without a zero point."""
    return quantize(y, scale, zero_point or constant(0, x.dtype))


def _qlinear_binary(
    function: str,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Value:
    y = layers.binary(function, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return _quantize_like(a, y, y_scale, y_zero)


reads("com.microsoft.QLinearAdd")(partial(_qlinear_binary, "add"))
reads("com.microsoft.QLinearMul")(partial(_qlinear_binary, "mul"))


def _qlinear_unary(
    function: Reader,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    y = call_reader(function, Context(1, 1), [dequantize(x, x_scale, x_zero)], attributes)
    return _quantize_like(x, y[0], y_scale, y_zero)


def _pool(pool: Reader, x: Value, *, channels_last: int = 0, **attributes: Any) -> Value:
    perm = (0, x.rank - 1, *range(1, x.rank - 1)) if channels_last else tuple(range(x.rank))
    (y,) = call_reader(pool, Context(1, 1), [tosa.transpose(x, perm)], attributes)
    return tosa.transpose(y, tosa.inverse(perm))


def _softmax(x: Value, *, opset: int, **attributes: Any) -> Value:
    reader = arithmetic.softmax_13 if opset >= 13 else arithmetic.softmax_1
    return call_reader(reader, Context(opset, 1), [x], attributes)[0]


def _leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return layers.Unary("leaky_relu", (alpha,))(x)


_UNARY: dict[str, Reader] = {
    "AveragePool": partial(_pool, pooling.average_pool),
    "GlobalAveragePool": partial(_pool, pooling.global_average_pool),
    "LeakyRelu": _leaky_relu,
    "Sigmoid": arithmetic.sigmoid,
    "Softmax": _softmax,
}
for _name, _function in _UNARY.items():
    reads(f"com.microsoft.QLinear{_name}")(partial(_qlinear_unary, _function))


@reads("com.microsoft.QLinearConcat")
def qlinear_concat(y_scale: Value, y_zero: Value, *operands: Value, axis: int) -> Value:
    require(operands and len(operands) % 3 == 0, "each operand needs a scale and a zero point")
    parts = (dequantize(*operands[at : at + 3]) for at in range(0, len(operands), 3))
    return quantize(shapes.concat(*parts, axis=axis), y_scale, y_zero)


@reads("com.microsoft.QGemm")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = linear.gemm(
        dequantize(a, a_scale, a_zero),
        dequantize(b, b_scale, b_zero, axis=0 if transB else 1),
        c and _real_bias(c, a_scale, b_scale),
        alpha=alpha,
        beta=alpha,  # the bias is in steps of the accumulator, which alpha scales as a whole
        transA=transA,
        transB=transB,
    )
    return y if y_scale is None else _quantize_like(a, y, y_scale, y_zero)


reads("com.microsoft.QuantizeLinear")(quantize)
reads("com.microsoft.DequantizeLinear")(dequantize)
