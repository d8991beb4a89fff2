"""The normalisations."""

from __future__ import annotations

from samebits import tosa
from samebits.formats.onnx.registry import Floats, reads
from samebits.formats.onnx.tensors import dtype_of
from samebits.formats.ops import normalization
from samebits.formats.ops.arithmetic import add, div, mean_of, mul, sub, unary, widened
from samebits.formats.ops.operands import normalized_axes
from samebits.ir import Shape, Value, constant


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
    kept = momentum if training_mode else None
    return normalization.batch_norm(x, scale, bias, mean, variance, epsilon, kept)


@reads("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return normalization.instance_norm(x, scale, bias, epsilon)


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
    return normalization.group_norm(x, scale, bias, num_groups, epsilon, dtype_of(stash_type))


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
    return normalization.layer_norm(x, scale, bias, epsilon, axis, dtype_of(stash_type))


@reads("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    return normalization.rms_norm(x, scale, epsilon, axis, dtype_of(stash_type))


@reads("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Value, *, axes: Shape = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    reduced = tuple(sorted(normalized_axes(axes or range(x.rank), x.rank)))
    _, deviation, variance = normalization.moments(widened(x), reduced)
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
    return normalization.lp_normalize(x, p, axis)


@reads("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return normalization.local_response_norm(x, size, alpha, beta, bias)


@reads("ImageScaler")
def image_scaler(x: Value, *, bias: Floats = (), scale: float = 1.0) -> Value:
    y = mul(x, scale)
    return add(y, normalization.per_channel(constant(bias), x)) if bias else y


@reads("Scale")
def scale_node(x: Value, *, scale: float = 1.0) -> Value:
    return mul(x, scale)
