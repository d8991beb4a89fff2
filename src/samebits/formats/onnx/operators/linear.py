"""Convolutions and matrix products."""

from __future__ import annotations

from samebits import layers, tosa
from samebits.errors import require
from samebits.formats.onnx.operators.windows import channels_last, window_of, with_channels_last
from samebits.formats.onnx.registry import reads
from samebits.ir import Shape, Value, constant
from samebits.passes.layout import is_constant


@reads("Conv")
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Value:
    require(kernel_shape in ((), weights.shape[2:]), "kernel_shape differs from the weights")
    window = window_of(x, weights.shape[2:], auto_pad, strides, dilations, pads)
    parameters = channels_last(weights), bias or layers.zero_bias(x, weights.shape[0])
    return with_channels_last(lambda x: layers.Convolution(window, group)(x, *parameters), x)


@reads("MatMul")
def matmul(a: Value, b: Value) -> Value:
    require(a.rank and b.rank, "the operands must not be scalars")
    if b.rank == 1:
        return tosa.reshape(matmul(a, tosa.reshape(b, (*b.shape, 1))), a.shape[:-1])
    if b.rank == 2 and is_constant(b) and a.dtype.is_float:
        return layers.FullyConnected()(
            a, tosa.transpose(b, (1, 0)), layers.zero_bias(a, b.shape[1])
        )
    y = layers.BatchMatMul()(*tosa.align_ranks(a, b))
    return tosa.reshape(y, y.shape[:-2] + y.shape[-1:]) if a.rank == 1 else y


@reads("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(a.rank == b.rank == 2, "both operands must be matrices")
    a = tosa.transpose(a, (1, 0)) if transA else a
    b = tosa.transpose(b, (1, 0)) if transB else b
    if c is not None and alpha == beta == 1 and c.shape == b.shape[1:] and is_constant(b):
        return layers.FullyConnected()(a, tosa.transpose(b, (1, 0)), c)

    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else layers.binary("mul", x, constant(factor, x.dtype))

    y = scaled(matmul(a, b), alpha)
    return y if c is None else layers.binary("add", y, scaled(c, beta))
