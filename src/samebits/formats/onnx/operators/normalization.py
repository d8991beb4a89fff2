"""The normalisations."""

from __future__ import annotations

import math

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.onnx.operators.common import (
    add,
    binary,
    div,
    in_floats,
    mul,
    normalized_axes,
    sub,
    unary,
    widened,
)
from samebits.formats.onnx.operators.reductions import mean_of, sum_of, sum_of_squares
from samebits.formats.onnx.registry import Floats, reads
from samebits.formats.onnx.tensors import dtype_of
from samebits.formats.ops.operands import normalized_axis
from samebits.ir import DType, Shape, Value, constant
from samebits.passes.merging import real_constant


def _per_channel(parameter: Value, x: Value) -> Value:
    """A parameter that broadcasts against `x[N, C, ...]`, in the type of `x`."""
    if (numbers := real_constant(parameter)) is not None:
        parameter = constant(numbers)
    shape = (*parameter.shape, *[1] * (x.rank - 1 - parameter.rank))
    return tosa.reshape(tosa.cast(parameter, x.dtype), shape)


def _moments(x: Value, axes: Shape) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance."""
    mean = mean_of(x, axes)
    deviation = sub(x, mean)
    return mean, deviation, mean_of(unary("square", deviation), axes)


def _standardized(x: Value, axes: Shape, epsilon: float) -> Value:
    _, deviation, variance = _moments(x, axes)
    return mul(deviation, unary("rsqrt", add(variance, epsilon)))


@reads("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,  # the parameters' shapes show it
    training_mode: int = 0,
) -> list[Value]:
    wide, running = widened(x), []
    gain, offset, centre, spread = (_per_channel(p, wide) for p in (scale, bias, mean, variance))
    if training_mode:
        found = _moments(wide, (0, *range(2, x.rank)))[::2]
        for declared, old, new in zip((mean, variance), (centre, spread), found):
            blended = add(mul(old, momentum), tosa.reshape(mul(new, 1 - momentum), old.shape))
            running.append(tosa.cast(tosa.reshape(blended, declared.shape), declared.dtype))
        centre, spread = found
    # As a product and a sum, which the layer before can absorb.
    gain = div(gain, unary("sqrt", add(spread, epsilon)))
    return [tosa.cast(add(mul(wide, gain), sub(offset, mul(centre, gain))), x.dtype), *running]


@reads("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    require(x.rank >= 3, "the input must have a batch, a channel and a spatial axis")
    y = _standardized(widened(x), tuple(range(2, x.rank)), epsilon)
    return tosa.cast(add(mul(y, _per_channel(scale, y)), _per_channel(bias, y)), x.dtype)


@reads("GroupNormalization")
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """The parameters are for each group in opset 18, and for each channel after it."""
    require(x.rank >= 2 and x.shape[1] % num_groups == 0, "the groups must divide the channels")
    each = x.shape[1] // num_groups
    shape = (x.shape[0], num_groups, each, math.prod(x.shape[2:]))
    y = _standardized(tosa.reshape(_stashed(x, stash_type), shape), (2, 3), epsilon)
    gain, offset = (tosa.reshape(tosa.cast(p, y.dtype), (num_groups, -1, 1)) for p in (scale, bias))
    return tosa.reshape(tosa.cast(add(mul(y, gain), offset), x.dtype), x.shape)


def _stashed(x: Value, stash_type: int) -> Value:
    """`x` in the type for the statistics, which is never narrower than float32 or than `x`."""
    return tosa.cast(x, DType.FLOAT64) if dtype_of(stash_type) is DType.FLOAT64 else widened(x)


@reads("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = tuple(range(normalized_axis(axis, x.rank), x.rank))
    mean, deviation, variance = _moments(_stashed(x, stash_type), axes)
    reciprocal = unary("rsqrt", add(variance, epsilon))
    y = mul(mul(deviation, reciprocal), tosa.cast(scale, mean.dtype))
    y = add(y, tosa.cast(bias, y.dtype)) if bias else y
    statistics = (tosa.cast(value, dtype_of(stash_type)) for value in (mean, reciprocal))
    return [tosa.cast(y, x.dtype), *statistics]


@reads("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    wide, axes = _stashed(x, stash_type), tuple(range(normalized_axis(axis, x.rank), x.rank))
    reciprocal = unary("rsqrt", add(mean_of(unary("square", wide), axes), epsilon))
    y = mul(mul(wide, reciprocal), tosa.cast(scale, wide.dtype))
    return [tosa.cast(y, scale.dtype), tosa.cast(reciprocal, dtype_of(stash_type))]


@reads("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Value, *, axes: Shape = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    reduced = tuple(sorted(normalized_axes(axes or range(x.rank), x.rank)))
    _, deviation, variance = _moments(widened(x), reduced)
    return tosa.cast(div(deviation, add(unary("sqrt", variance), epsilon)), x.dtype)


@reads("MeanVarianceNormalization")
def mean_variance_normalization_1(
    x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    axes = tuple(axis for axis in range(x.rank) if across_channels or axis != 1)
    if normalize_variance:
        return mean_variance_normalization(x, axes=axes)
    return sub(x, mean_of(x, axes))


@reads("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    support(p in (1, 2), f"p = {p}")
    axes = (normalized_axis(axis, x.rank),)

    def normalized(x: Value) -> Value:
        norm = sum_of(unary("abs", x), axes) if p == 1 else unary("sqrt", sum_of_squares(x, axes))
        return div(x, tosa.select(tosa.equal(norm, 0), 1, norm))

    return in_floats(normalized, x)


@reads("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(x.rank >= 2 and size > 0, "it needs channels and a positive size")

    def normalized(x: Value) -> Value:
        last = (0, *range(2, x.rank), 1)
        rows = tosa.transpose(unary("square", x), last)
        lines = tosa.reshape(rows, (1, math.prod(rows.shape[:-1]), x.shape[1], 1))
        padded = tosa.pad(lines, ((0, 0), (0, 0), ((size - 1) // 2, size // 2), (0, 0)))
        means = tosa.reshape(layers.AveragePooling((1, size))(padded), rows.shape)
        factor = binary("pow", add(mul(means, alpha), bias), -beta)
        return mul(x, tosa.transpose(factor, tosa.inverse(last)))

    return in_floats(normalized, x) if x.type.size else x


@reads("ImageScaler")
def image_scaler(x: Value, *, bias: Floats = (), scale: float = 1.0) -> Value:
    y = mul(x, scale)
    return add(y, _per_channel(constant(bias), x)) if bias else y


@reads("Scale")
def scale_node(x: Value, *, scale: float = 1.0) -> Value:
    return mul(x, scale)
