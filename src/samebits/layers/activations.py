"""The integer kernels that TFLite runtimes have for functions of one quantised tensor.

Each returns None where its runtime has no such kernel, or would ignore the output's scale.
"""

from __future__ import annotations

import numpy as np

from samebits import tosa
from samebits.ir import DType, Quantization, Value, constant
from samebits.layers import fixed_point as fixed
from samebits.layers.layer import quantization_of
from samebits.layers.scaling import centred, move_zero_point, narrowed, reduced_to_16_bits, scaled
from samebits.numerics.profiles import Profile
from samebits.numerics.rounding import fixed_point


def _ratio(x: Value, output: Quantization, factor: float = 1.0) -> float:
    return quantization_of(x).scale * factor / output.scale


def absolute(profile: Profile, x: Value, output: Quantization) -> Value:
    return scaled(tosa.absolute(centred(x)), profile.rescale, _ratio(x, output), output)


def leaky_relu(profile: Profile, x: Value, output: Quantization, slope: float) -> Value:
    value, ratio = centred(x), _ratio(x, output)
    lower = float(np.float32(ratio) * np.float32(slope))
    fits = min(ratio, abs(lower)) >= 2**-8 and max(ratio, abs(lower)) <= 128 and lower != -128
    if profile.activation == "xnnpack" and x.dtype is DType.INT8 and fits:
        factor = tosa.select(
            tosa.greater(0, value),
            constant(round(256 * lower), DType.INT32),
            round(256 * float(np.float32(ratio))),
        )
        return scaled(tosa.mul(value, factor), "single", 2**-8, output)
    below = scaled(value, profile.rescale, abs(_ratio(x, output, slope)))
    below = narrowed(tosa.negate(below) if slope < 0 else below, output)
    return tosa.select(tosa.greater(0, value), below, scaled(x, profile.rescale, ratio, output))


def hard_swish(profile: Profile, x: Value, output: Quantization) -> Value | None:
    """The rescaled input times a gate that maps [-3, 3] to [0, 1], in 16-bit fixed point."""
    fine = np.float32(quantization_of(x).scale) / np.float32(128)
    (to_output, right), (to_gate, gate_right) = (
        map(int, reduced_to_16_bits(*fixed_point(fine / np.float32(scale))))
        for scale in (output.scale, 3 / 32768)
    )
    if x.dtype is not DType.INT8 or right < 15 or gate_right < 0:
        return None
    multiply, value = tosa.Mul(shift=15), fixed.shift_left(centred(x), 7)
    if gate_right < 15:
        gate = multiply(fixed.saturating_left(value, 14 - gate_right, 16), to_gate)
        gate = fixed.saturating_left(gate, 1, 16)
    else:
        gate = fixed.shift_away(multiply(value, to_gate), gate_right - 15)
    gate = fixed.shift_right(tosa.add(gate, 32768), 1)
    product = tosa.intdiv(tosa.mul(gate, multiply(value, to_output)), 32768)
    return narrowed(fixed.shift_away(product, right - 15), output)


def rsqrt(profile: Profile, x: Value, output: Quantization) -> Value | None:
    """Zero gives the largest value. So does a negative input, which the runtimes reject."""
    if x.dtype is not DType.INT8 and profile.activation != "micro":
        return None  # LiteRT interpolates int16 in a table
    value = centred(x)
    root, right = fixed.inverse_sqrt(value)
    fine = fixed.high_multiply(fixed.shift_left(1, tosa.sub(20, right)), root)
    real = np.float64 if profile.activation == "micro" else np.float32
    divisor = np.sqrt(real(quantization_of(x).scale)) * real(output.scale)
    y = scaled(fine, profile.rescale, 2.0**-20 / float(divisor), output)
    return tosa.select(tosa.greater(value, 0), y, output.dtype.max)


def sigmoid(profile: Profile, x: Value, output: Quantization) -> Value | None:
    if _is_q15(x, output):
        return fixed.interpolated_sigmoid(_as_table_input(x, (2.0**-12,)))
    if not _has_gemmlowp_form(profile, x, output, 1 / 256, -128):
        return None
    return move_zero_point(
        fixed.round_right(fixed.sigmoid(_in_q4(x), 4), 23), DType.INT8, output_zp=-128
    )


def tanh(profile: Profile, x: Value, output: Quantization) -> Value | None:
    if _is_q15(x, output):
        return fixed.interpolated_tanh(_as_table_input(x, (2.0**-12, 2.0**-11)))
    if not _has_gemmlowp_form(profile, x, output, 1 / 128, 0):
        return None
    return move_zero_point(fixed.shift_away(fixed.tanh(_in_q4(x), 4), 24), DType.INT8)


def _is_q15(x: Value, output: Quantization) -> bool:
    symmetric = quantization_of(x).zero_point == output.zero_point == 0
    fits = quantization_of(x).scale < 2 and _is_near(output.scale, 2.0**-15)
    return x.dtype is output.dtype is DType.INT16 and symmetric and fits


def _is_near(scale: float, power_of_two: float) -> bool:
    """TFLite takes a scale for a power of two if its log2 is within 0.001 of a whole number."""
    return 0.999307 < scale / power_of_two < 1.000693


def _as_table_input(x: Value, exact_scales: tuple[float, ...]) -> Value:
    """`x` in units of `1 / (3 * 4096)`, which is what the int16 tables take."""
    scale = quantization_of(x).scale
    ratio, shift = 3 * 4096 * next((s for s in exact_scales if _is_near(scale, s)), scale), 0
    while ratio <= 32767 / 2 and shift <= 30:
        ratio, shift = ratio * 2, shift + 1
    return fixed.round_right(tosa.mul(centred(x), int(ratio)), shift)


def _has_gemmlowp_form(
    profile: Profile, x: Value, output: Quantization, scale: float, zero_point: int
) -> bool:
    usual = Quantization.of(DType.INT8, scale, zero_point)
    fits = x.dtype is DType.INT8 and 2.0**-28 <= quantization_of(x).scale < 8
    return profile.activation == "micro" and output == usual and fits


def _in_q4(x: Value) -> Value:
    """`x` in Q4.27. The kernels saturate from their input radius on, just short of the range."""
    value = centred(x)
    fine, radius = fixed.from_steps(value, quantization_of(x).scale, 4)
    end = tosa.select(tosa.greater(value, 0), constant(fixed.ONE, DType.INT32), -fixed.ONE)
    return tosa.select(tosa.greater(radius, tosa.absolute(value)), fine, end)
