"""Quantised operators. Each is read as its QDQ form, which the QDQ pass then fuses.

A layer's scales are constants, so a product with computed scales is built from integer operators.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.onnx.operators import activations, linear, pooling, shapes
from samebits.formats.onnx.operators.integer import conv_integer, matmul_integer
from samebits.formats.onnx.registry import Context, Reader, call_reader, passes_attributes_to, reads
from samebits.formats.ops.arithmetic import matmul, widened
from samebits.formats.ops.quantization import dequantize, quantize, spread, stored
from samebits.ir import DType, Value, constant


def _real_bias(bias: Value, x_scale: Value, w_scale: Value) -> Value:
    return dequantize(bias, tosa.mul(tosa.reshape(x_scale, ()), w_scale), axis=-1)


def _are_constant(*parameters: Value) -> bool:
    return all(x.data is not None for x in parameters)


def _rescaled(total: Value, x_scale: Value, w_scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """Requantise an int32 accumulator, by the same float32 operations as ONNX Runtime."""
    ratio = tosa.divide(tosa.mul(x_scale, w_scale), tosa.reshape(y_scale, ()))
    return stored(tosa.mul(tosa.cast(total, DType.FLOAT32), ratio), tosa.reshape(y_zero, ()))


@reads("QLinearConv")
@passes_attributes_to(linear.conv)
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
    **attributes: Any,
) -> Value:
    if not _are_constant(x_scale, x_zero, w_scale, w_zero, y_scale, y_zero):
        total = conv_integer(x, w, x_zero, w_zero, **attributes)
        total = tosa.add(total, spread(bias, total, 1)) if bias else total
        scales = tosa.reshape(x_scale, ()), spread(w_scale, total, 1), y_scale
        return _rescaled(total, *scales, y_zero)
    operands = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, axis=0)
    y = linear.conv(*operands, bias and _real_bias(bias, x_scale, w_scale), **attributes)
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
    a_scale, b_scale, y_scale = map(widened, (a_scale, b_scale, y_scale))
    if not _are_constant(a_scale, a_zero, b_scale, b_zero, y_scale, y_zero):
        scales = spread(a_scale, a, -2), spread(b_scale, b, -1), y_scale
        return _rescaled(matmul_integer(a, b, a_zero, b_zero), *scales, y_zero)
    operands = dequantize(a, a_scale, a_zero, axis=-2), dequantize(b, b_scale, b_zero, axis=-1)
    return quantize(matmul(*operands), y_scale, y_zero)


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


def _applied(function: Reader, x: Value, attributes: dict[str, Any], opset: int = 1) -> Value:
    y = call_reader(function, Context(opset), [x], attributes)[0]
    assert isinstance(y, Value)
    return y


def _qlinear_unary(
    function: Reader,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    y = _applied(function, dequantize(x, x_scale, x_zero), attributes)
    return _quantize_like(x, y, y_scale, y_zero)


def _pool(pool: Reader, x: Value, *, channels_last: int = 0, **attributes: Any) -> Value:
    perm = (0, x.rank - 1, *range(1, x.rank - 1)) if channels_last else tuple(range(x.rank))
    return tosa.transpose(_applied(pool, tosa.transpose(x, perm), attributes), tosa.inverse(perm))


def _softmax(x: Value, *, opset: int, **attributes: Any) -> Value:
    return _applied(activations.softmax, x, attributes, opset)


_UNARY: dict[str, Reader] = {
    "AveragePool": partial(_pool, pooling.average_pool),
    "GlobalAveragePool": partial(_pool, pooling.global_average_pool),
    "LeakyRelu": activations.leaky_relu,
    "Sigmoid": activations.sigmoid,
    "Softmax": _softmax,
}
for _name, _function in _UNARY.items():
    reads(f"com.microsoft.QLinear{_name}")(partial(_qlinear_unary, _function))


@reads("com.microsoft.QLinearConcat")
def qlinear_concat(y_scale: Value, y_zero: Value, *operands: Value, axis: int) -> Value:
    require(operands and len(operands) % 3 == 0, "each operand needs a scale and a zero point")
    parts = map(dequantize, operands[0::3], operands[1::3], operands[2::3])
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
        beta=alpha,  # the bias is added to the accumulator, and alpha scales that sum
        transA=transA,
        transB=transB,
    )
    return y if y_scale is None else _quantize_like(a, y, y_scale, y_zero)


@reads("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = tosa.select(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(y, y_scale, y_zero)
