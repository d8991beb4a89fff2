"""The normalisations. Those that work by channel take `x[N, C, ...]`."""

from __future__ import annotations

import math

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.ops import arithmetic
from samebits.formats.ops.arithmetic import add, div, in_floats, mean_of, mul, sub, unary, widened
from samebits.formats.ops.operands import normalized_axis
from samebits.ir import DType, Shape, Value, constant
from samebits.passes.merging import real_constant


def per_channel(parameter: Value, x: Value) -> Value:
    """A parameter that broadcasts against `x[N, C, ...]`, in the type of `x`."""
    if (numbers := real_constant(parameter)) is not None:
        parameter = constant(numbers)
    shape = (*parameter.shape, *[1] * (x.rank - 1 - parameter.rank))
    return tosa.reshape(tosa.cast(parameter, x.dtype), shape)


def moments(x: Value, axes: Shape) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance."""
    mean = mean_of(x, axes)
    deviation = sub(x, mean)
    return mean, deviation, mean_of(unary("square", deviation), axes)


def _standardized(x: Value, axes: Shape, epsilon: float) -> Value:
    _, deviation, variance = moments(x, axes)
    return mul(deviation, unary("rsqrt", add(variance, epsilon)))


def _in_precision(x: Value, precision: DType) -> Value:
    """`x` in the type for the statistics, which is never narrower than float32 or than `x`."""
    return tosa.cast(x, DType.FLOAT64) if precision is DType.FLOAT64 else widened(x)


def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    epsilon: float,
    momentum: float | None = None,
) -> list[Value]:
    """With a `momentum`, it uses the batch's statistics and also returns the new running ones."""
    wide, running = widened(x), []
    gain, offset, centre, spread = (per_channel(p, wide) for p in (scale, bias, mean, variance))
    if momentum is not None:
        found = moments(wide, (0, *range(2, x.rank)))[::2]
        for declared, old, new in zip((mean, variance), (centre, spread), found):
            blended = add(mul(old, momentum), tosa.reshape(mul(new, 1 - momentum), old.shape))
            running.append(tosa.cast(tosa.reshape(blended, declared.shape), declared.dtype))
        centre, spread = found
    # One product and one sum, so that a pass can fold them into the preceding layer.
    gain = div(gain, unary("sqrt", add(spread, epsilon)))
    return [tosa.cast(add(mul(wide, gain), sub(offset, mul(centre, gain))), x.dtype), *running]


def instance_norm(x: Value, scale: Value, bias: Value, epsilon: float) -> Value:
    require(x.rank >= 3, "the input must have a batch, a channel and a spatial axis")
    y = _standardized(widened(x), tuple(range(2, x.rank)), epsilon)
    return tosa.cast(add(mul(y, per_channel(scale, y)), per_channel(bias, y)), x.dtype)


def group_norm(
    x: Value, scale: Value, bias: Value, groups: int, epsilon: float, precision: DType
) -> Value:
    require(x.rank >= 2 and x.shape[1] % groups == 0, "the groups must divide the channels")
    each = x.shape[1] // groups
    shape = (x.shape[0], groups, each, math.prod(x.shape[2:]))
    y = _standardized(tosa.reshape(_in_precision(x, precision), shape), (2, 3), epsilon)
    gain, offset = (tosa.reshape(tosa.cast(p, y.dtype), (groups, -1, 1)) for p in (scale, bias))
    return tosa.reshape(tosa.cast(add(mul(y, gain), offset), x.dtype), x.shape)


def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None,
    epsilon: float,
    axis: int = -1,
    precision: DType = DType.FLOAT32,
) -> list[Value]:
    """Over all axes from `axis` on. Also returns the mean and 1 / the standard deviation."""
    axes = tuple(range(normalized_axis(axis, x.rank), x.rank))
    mean, deviation, variance = moments(_in_precision(x, precision), axes)
    reciprocal = unary("rsqrt", add(variance, epsilon))
    y = mul(mul(deviation, reciprocal), tosa.cast(scale, mean.dtype))
    y = add(y, tosa.cast(bias, y.dtype)) if bias else y
    statistics = (tosa.cast(value, precision) for value in (mean, reciprocal))
    return [tosa.cast(y, x.dtype), *statistics]


def rms_norm(
    x: Value, scale: Value, epsilon: float, axis: int = -1, precision: DType = DType.FLOAT32
) -> list[Value]:
    """Over all axes from `axis` on. Also returns 1 / the root mean square."""
    wide, axes = _in_precision(x, precision), tuple(range(normalized_axis(axis, x.rank), x.rank))
    reciprocal = unary("rsqrt", add(mean_of(unary("square", wide), axes), epsilon))
    y = mul(mul(wide, reciprocal), tosa.cast(scale, wide.dtype))
    return [tosa.cast(y, scale.dtype), tosa.cast(reciprocal, precision)]


def lp_normalize(x: Value, p: int, axis: int) -> Value:
    support(p in (1, 2), f"p = {p}")
    axes = (normalized_axis(axis, x.rank),)

    def normalized(x: Value) -> Value:
        norm = arithmetic.sum_of(unary("abs", x), axes) if p == 1 else arithmetic.l2_norm(x, axes)
        return div(x, tosa.select(tosa.equal(norm, 0), 1, norm))

    return in_floats(normalized, x)


def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    require(x.rank >= 2 and size > 0, "it needs channels and a positive size")

    def normalized(x: Value) -> Value:
        last = (0, *range(2, x.rank), 1)
        rows = tosa.transpose(unary("square", x), last)
        lines = tosa.reshape(rows, (1, math.prod(rows.shape[:-1]), x.shape[1], 1))
        padded = tosa.pad(lines, ((0, 0), (0, 0), ((size - 1) // 2, size // 2), (0, 0)))
        means = tosa.reshape(layers.AveragePooling((1, size))(padded), rows.shape)
        factor = arithmetic.binary("pow", add(mul(means, alpha), bias), -beta)
        return mul(x, tosa.transpose(factor, tosa.inverse(last)))

    return in_floats(normalized, x) if x.type.size else x
