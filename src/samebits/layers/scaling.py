"""The steps that quantised layers share: centring, scaling and clamping, in TOSA."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from samebits import tosa
from samebits.errors import support
from samebits.ir import Array, DType, Quantization, Value, constant
from samebits.layers.layer import UNBOUNDED, Bounds, quantization_of
from samebits.numerics.profiles import Profile, Scaling
from samebits.numerics.rounding import fixed_point, round_away


def rescale(
    x: Value,
    fixed: tuple[ArrayLike, ArrayLike],
    dtype: DType,
    input_zp: int = 0,
    output_zp: int = 0,
    double_round: bool = False,
) -> Value:
    """RESCALE by a (multiplier, shift) pair, which may have one entry for each last-axis slice."""
    multiplier, shift = constant(fixed[0], DType.INT32), constant(fixed[1], DType.INT8)
    return tosa.Rescale(dtype, input_zp, output_zp, double_round)(x, multiplier, shift)


def rebase(x: Value, dtype: DType, input_zp: int = 0, output_zp: int = 0) -> Value:
    """`x - input_zp + output_zp`, saturated to `dtype`."""
    return rescale(x, fixed_point(1.0), dtype, input_zp, output_zp)


def centred(x: Value) -> Value:
    """A quantised tensor less its zero point, as int32."""
    quantization = quantization_of(x)
    if not any(quantization.zero_points):
        return tosa.cast(tosa.annotate(x, None), DType.INT32)
    if x.dtype is DType.INT8 and quantization.axis is None:
        return rebase(x, DType.INT32, input_zp=quantization.zero_point)
    return tosa.sub(tosa.cast(x, DType.INT32), quantization.arrays(x.rank)[1])


def narrowed(x: Value, output: Quantization) -> Value:
    """A small int32 value with the zero point added, saturated to the output's type."""
    if output.dtype is DType.INT8 and output.axis is None:
        return rebase(x, DType.INT8, output_zp=output.zero_point)
    if any(output.zero_points):
        x = tosa.add(x, output.arrays(x.rank)[1])
    return rebase(x, output.dtype)


def rounded(real: Value, output: Quantization) -> Value:
    """A float32 count of output steps, rounded with ties to even and stored."""
    reach = float(1 << min(output.dtype.bits + 1, 29))  # keeps RESCALE's operand in its domain
    return narrowed(tosa.cast(tosa.Clamp(-reach, reach)(real), DType.INT32), output)


def scale_ratio(rule: Scaling, a: ArrayLike, b: ArrayLike, divisor: ArrayLike) -> Array:
    """`a * b / divisor` from float32 scales, in the precision that runtimes with `rule` use."""
    precision = np.float32 if rule == "fp32" else np.float64
    with np.errstate(all="ignore"):
        return np.asarray(np.multiply(a, b, dtype=precision) / np.asarray(divisor, precision))


def scale_accumulator(total: Value, rule: Scaling, ratio: Array, output: Quantization) -> Value:
    """Bring an int32 accumulator to the output's scale."""
    support(total.dtype is DType.INT32, "a quantised product of 16-bit operands")
    if rule != "fp32":
        return rescale(
            total, fixed_point(ratio), output.dtype, 0, output.zero_point, rule == "double"
        )
    steps = tosa.mul(tosa.cast(total, DType.FLOAT32), ratio)
    if ratio.max() < 1 / 8:  # then no int32 can leave RESCALE's domain
        return narrowed(tosa.cast(steps, DType.INT32), output)
    return rounded(steps, output)


def activate(y: Value, bounds: Bounds, output: Quantization | None, profile: Profile) -> Value:
    """Clamp a layer's stored result to real-valued `bounds`."""
    if bounds == UNBOUNDED:
        return y
    if y.dtype.is_float:
        return tosa.Clamp(*bounds)(y)
    with np.errstate(all="ignore"):
        steps = np.array(bounds, np.float32) / np.float32(output.scale) if output else bounds
    steps = np.clip(steps, -(2.0**62), 2.0**62)
    whole = round_away(steps) if profile.quantize == "tflite" else np.rint(steps)
    zero_point = output.signed.zero_point if output else 0
    low, high = (min(max(int(n) + zero_point, y.dtype.min), y.dtype.max) for n in whole)
    return y if (low, high) == (y.dtype.min, y.dtype.max) else tosa.Clamp(low, high)(y)


def in_float32(function: Callable[..., Value], *operands: Value) -> Value:
    """float16 operands are widened, so that only the result of `function` is rounded."""
    if operands[0].dtype is not DType.FLOAT16:
        return function(*operands)
    return tosa.cast(function(*(tosa.cast(x, DType.FLOAT32) for x in operands)), DType.FLOAT16)


def tabulated(function: Callable[[Value], Value], x: Value) -> Value:
    """An elementwise `function` of `x`. For int8 it runs now, on every value, to fill a TABLE."""
    if x.dtype is not DType.INT8 or (x.quantization and x.quantization.axis is not None):
        return function(x)
    table = function(constant(np.arange(-128, 128), DType.INT8, x.quantization)).data
    assert table is not None
    return tosa.Table(table)(x)
