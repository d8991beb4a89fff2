"""Operators that ONNX Runtime's optimiser and quantisers fuse from standard ones."""

from __future__ import annotations

from typing import Any

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.onnx.operators import linear
from samebits.formats.onnx.operators.activations import named
from samebits.formats.onnx.operators.integer import matmul_integer
from samebits.formats.onnx.operators.quantization import dynamic_quantize
from samebits.formats.onnx.registry import Floats, passes_attributes_to, reads
from samebits.formats.ops import activations, arrays, checks, normalization
from samebits.formats.ops.arithmetic import add, matmul, mul, scaled, widened
from samebits.formats.ops.quantization import dequantize, spread
from samebits.ir import DType, Value, constant


@reads("com.microsoft.BiasGelu")
def bias_gelu(x: Value, bias: Value) -> Value:
    return activations.gelu(add(x, bias))


@reads("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(add(x, bias) if bias else x, approximate="tanh")


@reads("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


@reads("com.microsoft.FusedConv")
@passes_attributes_to(linear.conv)
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **attributes: Any,
) -> Value:
    y = linear.conv(x, weights, bias, **attributes)
    y = add(y, residual) if residual else y
    return named(activation, *activation_params)(y) if activation else y


@reads("com.microsoft.FusedGemm")
@passes_attributes_to(linear.gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    given = [x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None]
    support(activation_alpha is not None or not given, "an activation without its alpha")
    y = linear.gemm(a, b, c, **attributes)
    return named(activation, *given)(y) if activation else y


@reads("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch_first: int, transposed: int) -> Value:
        x = arrays.move_axis(x, 0, x.rank - 2) if batch_first else x
        return arrays.swap_last_axes(x) if transposed and x.rank > 1 else x

    product = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return scaled(product, alpha)


def _residual(x: Value, skip: Value, bias: Value | None) -> Value:
    total = add(widened(x), widened(skip))
    return add(total, widened(bias)) if bias else total


@reads("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _residual(x, skip, bias)
    y, *statistics = normalization.layer_norm(total, gamma, beta, epsilon)
    return [tosa.cast(y, x.dtype), *statistics, tosa.cast(total, x.dtype)]


@reads("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _residual(x, skip, bias)
    y, reciprocal = normalization.rms_norm(total, gamma, epsilon)
    mean = arrays.zeros(reciprocal.shape, reciprocal.dtype)
    return [y, mean, reciprocal, tosa.cast(total, x.dtype)]


@reads("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,  # only says whether the second output is used
) -> list[Value]:
    require(ids.rank == 2, "the ids must have rank 2")
    position_ids = position_ids or tosa.arange(ids.shape[1], DType.INT64)

    def rows(table: Value, picks: Value, role: str) -> Value:
        return arrays.gather(table, checks.indices(picks, table.shape[0], role=role), 0)

    segment = segments and rows(segments, segment_ids or constant(0), "a segment id")
    total = _residual(
        rows(words, ids, "an id"), rows(positions, position_ids, "a position"), segment
    )
    y = normalization.layer_norm(total, gamma, beta, epsilon)[0]
    lengths = arrays.zeros(ids.shape[:1], DType.INT32)
    if mask:
        ones = tosa.cast(tosa.equal(mask, 1), DType.INT32)
        lengths = tosa.reshape(tosa.Reduce("SUM", 1)(ones), lengths.shape)
    return [tosa.cast(y, words.dtype), lengths, tosa.cast(total, words.dtype)]


@reads("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    ids: Value, segment_ids: Value | None, *operands: Value | None, epsilon: float = 1e-12
) -> list[Value]:
    """After the ids come five 8-bit tables, a mask, and the tables' scales and zero points."""
    tables, mask, scales, zeros = operands[:5], operands[5], operands[6:11], operands[11:]
    words, positions, segments, gamma, beta = (
        dequantize(table, scale, zero) if table and scale else None
        for table, scale, zero in zip(tables, scales, zeros, strict=True)
    )
    require(words and positions and gamma and beta, "a table or its scale is missing")
    assert words and positions and gamma and beta
    return embed_layer_normalization(
        ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )[:2]


@reads("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    total = tosa.cast(matmul_integer(a, b, a_zero, b_zero), DType.FLOAT32)
    y = mul(total, mul(widened(spread(a_scale, total, -1)), widened(spread(b_scale, b, -1))))
    return tosa.cast(add(y, widened(bias)) if bias else y, a_scale.dtype)


@reads("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    stored, scale, zero_point = dynamic_quantize(a)
    return matmul_integer_to_float(stored, b, scale, b_scale, zero_point, b_zero, bias)
