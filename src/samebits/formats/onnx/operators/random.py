"""Operators that draw random numbers. A node's `seed` chooses among the session's sequences."""

from __future__ import annotations

from samebits import tosa
from samebits.errors import require
from samebits.formats.onnx.registry import Context, keeps_scales, reads
from samebits.formats.onnx.tensors import dtype_of
from samebits.formats.ops.random import Stream
from samebits.ir import DType, Shape, Value, constant

ALWAYS_RANDOM = frozenset(
    [
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    ]
)


def _stream(context: Context, seed: float | None) -> Stream:
    return context.stream if seed is None else context.stream.within(f"seed {seed}")


@reads("RandomUniform")
def random_uniform(
    *,
    context: Context,
    shape: Shape,
    dtype: int = 1,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Value:
    return _stream(context, seed).uniform(shape, dtype_of(dtype), low, high)


@reads("RandomUniformLike")
def random_uniform_like(
    x: Value,
    *,
    context: Context,
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Value:
    return _stream(context, seed).uniform(x.shape, dtype_of(dtype) if dtype else x.dtype, low, high)


@reads("RandomNormal")
def random_normal(
    *,
    context: Context,
    shape: Shape,
    dtype: int = 1,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    return _stream(context, seed).normal(shape, dtype_of(dtype), mean, scale)


@reads("RandomNormalLike")
def random_normal_like(
    x: Value,
    *,
    context: Context,
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    result = dtype_of(dtype) if dtype else x.dtype
    return _stream(context, seed).normal(x.shape, result, mean, scale)


@reads("Bernoulli")
def bernoulli(
    x: Value, *, context: Context, dtype: int | None = None, seed: float | None = None
) -> Value:
    require(x.dtype.is_float, "the probabilities must be floats")
    ones = _stream(context, seed).bernoulli(x, x.shape)
    return tosa.cast(ones, dtype_of(dtype) if dtype else x.dtype)


@reads("Multinomial")
def multinomial(
    x: Value, *, context: Context, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    return _stream(context, seed).multinomial(x, sample_size, dtype_of(dtype))


def _may_be_nonzero(x: Value) -> bool:
    return x.data is None or bool(x.data.any())


@reads("Dropout")
@keeps_scales
def dropout(
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    context: Context,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[Value]:
    rate = rate or constant(ratio, DType.FLOAT32)
    if training is not None and _may_be_nonzero(training) and _may_be_nonzero(rate):
        require(x.dtype.is_float and rate.dtype.is_float, "the data and the ratio must be floats")
        share = tosa.select(tosa.reshape(training, ()), tosa.sub(1, tosa.reshape(rate, ())), 1)
        kept = _stream(context, seed).bernoulli(share, x.shape)
        scaled = tosa.mul(x, tosa.cast(tosa.reciprocal(share), x.dtype))
        return [tosa.mul(scaled, tosa.cast(kept, x.dtype)), kept]
    if context.outputs < 2:
        return [x]
    kept = constant(1, x.dtype if context.opset < 10 else DType.BOOL)
    return [x, tosa.broadcast_to(kept, x.shape)]
