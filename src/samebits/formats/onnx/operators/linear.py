"""Convolutions and matrix products."""

from __future__ import annotations

from typing import Any

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.onnx.operators.windows import convolution_window
from samebits.formats.onnx.registry import passes_attributes_to, reads
from samebits.formats.ops import arithmetic, convolution
from samebits.formats.ops.arithmetic import add, matmul, mul, sub, widened
from samebits.formats.ops.arrays import gather, swap_last_axes, without_axis
from samebits.formats.ops.convolution import at_least_2d
from samebits.formats.ops.einsum import einsum
from samebits.formats.ops.operands import check_choice
from samebits.ir import Shape, Value, constant


@reads("Conv")
@passes_attributes_to(convolution_window)
def conv(
    x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, **attributes: Any
) -> Value:
    return convolution.convolve(
        x, weights, bias, convolution_window(x, weights, **attributes), group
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
    crop = convolution.crop_of(window, output_padding)
    if output_shape or auto_pad.startswith("SAME"):  # these decide the padding
        sizes, spans = at_least_2d(x.shape[2:]), window.spans(at_least_2d(weights.shape[2:]))
        wanted = at_least_2d(output_shape[2 - x.rank :])
        for axis, (size, stride, span) in enumerate(zip(sizes, window.stride, spans)):
            extra = window.padding[axis][1] - crop[axis][1]  # this axis's output_padding
            total = (size - 1) * stride + span + extra
            total -= wanted[axis] if wanted else min(size * stride, total)
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            crop[axis] = before, total - before - extra
    return convolution.convolve_transposed(x, weights, bias, window, crop, group)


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
    return arithmetic.gemm(a, swap_last_axes(b) if transB else b, c, alpha, beta)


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
