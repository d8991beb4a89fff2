"""Convolutions and matrix products."""

from __future__ import annotations

from typing import Any

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.onnx.operators import windows
from samebits.formats.onnx.operators.windows import at_least_2d, convolution_window
from samebits.formats.onnx.registry import check_choice, passes_attributes_to, reads
from samebits.formats.ops.arithmetic import add, matmul, mul, scaled, sub, widened
from samebits.formats.ops.arrays import gather, move_axis, swap_last_axes, without_axis
from samebits.formats.ops.einsum import einsum
from samebits.ir import Shape, Value, constant
from samebits.passes.layout import is_constant


@reads("Conv")
@passes_attributes_to(convolution_window)
def conv(
    x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, **attributes: Any
) -> Value:
    window = convolution_window(x, weights, **attributes)
    parameters = windows.channels_last(weights), bias or layers.zero_bias(x, weights.shape[0])
    return windows.with_channels_last(
        lambda x: layers.Convolution(window, group)(x, *parameters), x
    )


@reads("ConvTranspose")
@passes_attributes_to(convolution_window)
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Shape = (),
    output_shape: Shape = (),
    **attributes: Any,
) -> Value:
    check_choice("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    explicit = "NOTSET" if auto_pad == "NOTSET" else "VALID"
    window = convolution_window(x, weights, auto_pad=explicit, **attributes)
    sizes, spans = at_least_2d(x.shape[2:]), window.spans(at_least_2d(weights.shape[2:]))
    extra = ((0,) * len(sizes) + output_padding)[-len(sizes) :]
    wanted = at_least_2d(output_shape[2 - x.rank :])
    crop = []
    for axis, (size, stride, span) in enumerate(zip(sizes, window.stride, spans)):
        before, after = window.padding[axis]
        if wanted or auto_pad.startswith("SAME"):
            total = (size - 1) * stride + span + extra[axis]
            total -= wanted[axis] if wanted else min(size * stride, total)
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        crop.append((before, after - extra[axis]))

    # From [C, O / groups, *kernel] to [O, C / groups, *kernel].
    inputs, each, *kernel = weights.shape
    require(group > 0 and inputs % group == 0, "the groups must divide the channels")
    filters = weights if group == 1 else tosa.reshape(weights, (group, -1, each, *kernel))
    filters = move_axis(filters, int(group > 1), 1 + (group > 1))
    filters = tosa.reshape(filters, (group * each, inputs // group, *kernel))
    layer = layers.TransposeConvolution(window.stride, window.dilation, tuple(crop), group)
    parameters = windows.channels_last(filters), bias or layers.zero_bias(x, group * each)
    return windows.with_channels_last(lambda x: layer(x, *parameters), x)


reads("MatMul")(matmul)


@reads("Einsum")
def einsum_node(first: Value, *others: Value, equation: str) -> Value:
    return einsum(equation, first, *others)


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
    require(a.rank >= 1 and b.rank == 2, "the second operand must be a matrix")
    a = swap_last_axes(a) if transA and a.rank > 1 else a
    b = swap_last_axes(b) if transB else b
    if c is not None and alpha == beta == 1 and a.dtype.is_float and is_constant(b) and b.shape[0]:
        if c.shape in (b.shape[1:], (1, b.shape[1])):
            return layers.FullyConnected()(a, swap_last_axes(b), tosa.reshape(c, b.shape[1:]))
    support(a.dtype.is_float or alpha % 1 == beta % 1 == 0, "fractions of integers")
    y = scaled(matmul(a, b), alpha)
    return y if c is None or beta == 0 else add(y, scaled(c, beta))


@reads("Det")
def determinant(x: Value) -> Value:
    """By Laplace's expansion, which needs no pivots, and suits the matrices of geometry."""
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2] > 0, "the matrices must be square")
    size, batch = x.shape[-1], x.shape[:-2]
    support(size <= 4, "matrices larger than 4 by 4")
    flat = tosa.reshape(widened(x), (*batch, size * size))

    def minor(row: int, columns: Shape) -> Value:
        total = None
        for at, column in enumerate(columns):
            term = gather(flat, constant(row * size + column), len(batch))
            term = mul(term, minor(row + 1, without_axis(columns, at))) if columns[1:] else term
            total = (sub if at % 2 else add)(total, term) if total else term
        assert total is not None
        return total

    return tosa.cast(minor(0, tuple(range(size))), x.dtype)
