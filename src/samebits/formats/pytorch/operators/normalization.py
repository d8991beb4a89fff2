"""The normalisations."""

from __future__ import annotations

import numpy as np

from samebits import tosa
from samebits.errors import support
from samebits.formats.ops import normalization
from samebits.formats.ops.arithmetic import div, l2_norm, mul, widened
from samebits.formats.pytorch.registry import Sizes, axis_of, reads
from samebits.ir import DType, Shape, Value


def _given(x: Value | None, default: int, shape: Shape, like: Value) -> Value:
    return x or tosa.broadcast_to(tosa.sized(default, like.dtype), shape)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> tuple[Value, Value]:
    return _given(weight, 1, x.shape[1:2], x), _given(bias, 0, x.shape[1:2], x)


@reads("batch_norm native_batch_norm _native_batch_norm_legit")
@reads("_native_batch_norm_legit_no_training _native_batch_norm_legit_functional")
def batch_norm(
    x: Value,
    /,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    training: bool = False,
    momentum: float = 0,
) -> Value:
    """Without running statistics, it uses the batch's own even in `eval()`."""
    support(not (training and running_mean), "training on")
    weight, bias = _affine(x, weight, bias)
    statistics = running_mean or bias, running_var or weight  # these only lend their shapes
    kept = None if running_mean else 0.0
    return normalization.batch_norm(widened(x), weight, bias, *statistics, eps, kept)[0]


@reads("instance_norm")
def instance_norm(
    x: Value,
    /,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Value:
    if running_mean:
        return batch_norm(x, weight, bias, eps, running_mean, running_var, use_input_stats)
    return normalization.instance_norm(widened(x), *_affine(x, weight, bias), eps)


@reads("group_norm")
def group_norm(
    x: Value,
    /,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    parameters = _affine(x, weight, bias)
    return normalization.group_norm(widened(x), *parameters, num_groups, eps, DType.FLOAT32)


reads("native_group_norm")(
    lambda x, weight, bias, N, C, HxW, group, eps: group_norm(x, group, weight, bias, eps)
)


@reads("layer_norm native_layer_norm")
def layer_norm(
    x: Value,
    /,
    normalized_shape: Sizes,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> list[Value]:
    gain = _given(weight, 1, tuple(normalized_shape), x)
    return normalization.layer_norm(widened(x), gain, bias, eps, -len(normalized_shape))


@reads("rms_norm _fused_rms_norm")
def rms_norm(
    x: Value, /, normalized_shape: Sizes, weight: Value | None = None, eps: float | None = None
) -> Value:
    x, gain = widened(x), _given(weight, 1, tuple(normalized_shape), x)
    eps = float(np.finfo(x.dtype.numpy).eps) if eps is None else eps
    return normalization.rms_norm(x, widened(gain), eps, -len(normalized_shape))[0]


@reads("_weight_norm _weight_norm_interface")
def weight_norm(v: Value, /, g: Value, dim: int = 0) -> Value:
    axes = tuple(axis for axis in range(v.rank) if dim == -1 or axis != axis_of(v, dim))
    return mul(widened(v), div(widened(g), l2_norm(widened(v), axes)))
