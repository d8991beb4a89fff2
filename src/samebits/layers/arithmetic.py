"""The integer kernels that runtimes have for two quantised tensors.

Each takes the output's declared quantisation, which may be uint8, and returns the stored result,
with uint8 in its int8 form. It returns None where its runtime computes in floats.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from samebits import tosa
from samebits.ir import DType, Quantization, Value
from samebits.layers import fixed_point as fixed
from samebits.layers.layer import quantization_of
from samebits.layers.quantize import Requantize
from samebits.layers.scaling import (
    centred,
    narrowed,
    rounded_raw,
    rounded_with_zero_point,
    scale_ratio,
    scaled,
    uint8_offset,
)
from samebits.numerics.evaluate import fma
from samebits.numerics.profiles import Profile, Scaling
from samebits.numerics.rounding import fixed_point

Kernel = Callable[[Profile, Value, Value, Quantization], Value | None]


def _scales(*operands: Value) -> list[float]:
    return [quantization_of(x).scale for x in operands]


def _are_bytes(a: Value, b: Value, output: Quantization) -> bool:
    return a.dtype is b.dtype is output.signed.dtype is DType.INT8


def _at_common_scale(x: Value, rule: Scaling, headroom: int, common: float) -> Value:
    ratio = quantization_of(x).scale / common
    if x.dtype is not DType.INT8:  # RESCALE cannot shift 16 bits so far
        return scaled(fixed.shift_left(centred(x), headroom), rule, ratio)
    if rule == "single" or ratio == 0.5:  # one rounding at most, so the two rescales merge
        return scaled(x, "single", ratio * 2**headroom)
    return scaled(scaled(x, "single", 2.0**headroom), rule, ratio)


def _sum(sign: int, profile: Profile, a: Value, b: Value, output: Quantization) -> Value | None:
    combine, scales = tosa.add if sign > 0 else tosa.sub, _scales(a, b)
    if profile.add == "onnx":
        return _add_with_fma(a, b, output) if sign > 0 and _are_bytes(a, b, output) else None
    if profile.add == "xnnpack" and _are_bytes(a, b, output):
        ratios = scale_ratio("fp32", scales, 1, output.scale).tolist()
        if all(2**-10 <= ratio < 2**8 for ratio in ratios):
            unit = 2.0 ** (math.frexp(max(ratios))[1] - 21)
            terms = (tosa.mul(centred(x), round(r / unit)) for x, r in zip((a, b), ratios))
            return scaled(combine(*terms), "single", unit, output.signed)
    headroom, common = 20 if a.dtype is b.dtype is DType.INT8 else 15, 2 * max(scales)
    terms = (_at_common_scale(x, profile.rescale, headroom, common) for x in (a, b))
    ratio = common / (2**headroom * output.scale)
    return scaled(combine(*terms), profile.rescale, ratio, output.signed)


def _add_with_fma(a: Value, b: Value, output: Quantization) -> Value:
    """ONNX Runtime's QLinearAdd. It adds stored values, so uint8 and int8 round differently."""
    pairs = zip(a.shape[::-1], b.shape[::-1])  # from the end, so that a batch is seldom asked
    if next((size for size, other in pairs if size * other > 1), 1) == 1:
        a, b = b, a  # an operand that is constant along a row takes the inner fma
    operands, lift = [quantization_of(x) for x in (a, b)], uint8_offset(output)
    ra, rb = (scale_ratio("fp32", q.scale, 1, output.scale) for q in operands)
    za, zb = (np.asarray(q.zero_point + lift, np.float32) for q in operands)
    offset = np.float32(output.zero_point) - fma(ra, za, np.asarray(rb * zb))

    def raw(x: Value) -> Value:
        real = tosa.cast(x, DType.FLOAT32)
        return tosa.add(real, lift) if lift else real

    return rounded_raw(tosa.fma(raw(a), ra, tosa.fma(raw(b), rb, offset)), output)


def _mul(profile: Profile, a: Value, b: Value, output: Quantization) -> Value | None:
    product, scales = tosa.mul(centred(a), centred(b)), (*_scales(a, b), output.scale)
    ratio, rule = scale_ratio("fp32", *scales), profile.mul
    if profile.kernels == "onnx" and rule == "fp32":
        if not _are_bytes(a, b, output):
            return None
        return rounded_with_zero_point(tosa.mul(tosa.cast(product, DType.FLOAT32), ratio), output)
    if rule == "fp32" and not (_are_bytes(a, b, output) and 2**-16 <= ratio < 2**8):
        rule = profile.rescale  # XNNPACK's kernel does not take this case
    return scaled(product, rule, scale_ratio(rule, *scales), output.signed)


def _prelu(profile: Profile, x: Value, slope: Value, output: Quantization) -> Value:
    scale, slope_scale = _scales(x, slope)
    value = centred(x)
    below, above = (
        scaled(y, profile.rescale, scale * by / output.scale, output.signed)
        for y, by in ((tosa.mul(value, centred(slope)), slope_scale), (value, 1))
    )
    return tosa.select(tosa.greater(0, value), below, above)


def _squared_difference(profile: Profile, a: Value, b: Value, output: Quantization) -> Value:
    headroom, common = 7 if a.dtype is b.dtype is DType.INT8 else 0, 2 * max(_scales(a, b))
    difference = tosa.sub(*(_at_common_scale(x, profile.rescale, headroom, common) for x in (a, b)))
    ratio = common * common / (4**headroom * output.scale)
    return scaled(tosa.mul(difference, difference), profile.rescale, ratio, output.signed)


def _div(profile: Profile, a: Value, b: Value, output: Quantization) -> Value:
    """Multiplies by a reciprocal, after normalising both operands. Division by zero saturates."""
    top, bottom = centred(a), centred(b)
    top = tosa.select(tosa.greater(0, bottom), tosa.negate(top), top)
    size = tosa.maximum(tosa.absolute(bottom), 1)
    zeros = tosa.clz(size)
    headroom = tosa.sub(tosa.clz(tosa.bitwise_xor(top, fixed.shift_right(top, 31))), 1)
    inverse = fixed.reciprocal(fixed.shift_left(size, zeros))
    quotient = fixed.high_multiply(fixed.shift_left(top, headroom), inverse)

    above, below = _scales(a, b)
    multiplier, shift = map(int, fixed_point(above / (below * output.scale)))
    right = tosa.select(tosa.equal(bottom, 0), 8, tosa.add(tosa.sub(headroom, zeros), shift))
    # With a shift below eight the result saturates anyway, so eight will do.
    steps = fixed.shift_away(
        fixed.high_multiply(quotient, multiplier), tosa.minimum(tosa.maximum(right, 8), 31)
    )
    return narrowed(tosa.select(tosa.greater(right, 31), 0, steps), output.signed)


def _pick(
    op: tosa.Elementwise, profile: Profile, a: Value, b: Value, output: Quantization
) -> Value:
    return op(*(Requantize(output=output).lower(profile, x) for x in (a, b)))


KERNELS: dict[str, Kernel] = {"add": partial(_sum, 1), "sub": partial(_sum, -1), "mul": _mul}
"""The functions that have an integer kernel in ONNX Runtime as well as in TFLite."""

TFLITE_KERNELS: dict[str, Kernel] = KERNELS | {
    "div": _div,
    "prelu": _prelu,
    "squared_difference": _squared_difference,
    "maximum": partial(_pick, tosa.maximum),
    "minimum": partial(_pick, tosa.minimum),
}
