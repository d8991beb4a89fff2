"""Fourier transforms. The last axis of a tensor holds the real part, then any imaginary part."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.ops import arrays
from samebits.formats.ops.arithmetic import add, div, matmul, mul, sub, widened
from samebits.formats.ops.operands import constant_value, normalized_axis
from samebits.ir import Array, DType, TensorType, Value, constant

Complex = list[Value]
"""The real part, and the imaginary part unless that is zero."""

_MATRIX_LIMIT = 2048  # a shorter transform is one matrix product, which vectorises well


def _sines(quarters: Array, length: int) -> Array:
    """`sin(quarters / length * pi / 2)`, with its zeros and symmetries exact."""
    turned = (quarters + length) % (4 * length)
    folded = length - abs(turned - 2 * length)
    angles = constant(folded / length * (math.pi / 2), DType.FLOAT32)
    return constant_value(tosa.sin(angles), "sines")


def _roots(quarters: Array, length: int, inverse: bool) -> Complex:
    """The cosines and sines of `quarters / length * pi / 2`, with the direction's sign."""
    angles = quarters + length, quarters if inverse else -quarters
    return [constant(_sines(angle, length)) for angle in angles]


def _product(z: Complex, w: Complex, multiply: Callable[[Value, Value], Value] = mul) -> Complex:
    real, imaginary = (multiply(z[0], part) for part in w)
    if len(z) == 1:
        return [real, imaginary]
    return [sub(real, multiply(z[1], w[1])), add(imaginary, multiply(z[1], w[0]))]


def _by_fft(z: Complex, inverse: bool, bins: int) -> Complex:
    *batch, length = z[0].shape
    rows = (math.prod(batch), 1, length)
    real, imaginary = (*z, arrays.zeros(rows, z[0].dtype))[:2]
    found = tosa.Fft(inverse).apply(tosa.reshape(real, rows), tosa.reshape(imaginary, rows))
    return [tosa.reshape(tosa.slice_axis(y, 2, 0, bins), (*batch, bins)) for y in found]


def _by_matrix(z: Complex, inverse: bool, bins: int) -> Complex:
    length = z[0].shape[-1]
    turns = np.outer(np.arange(length), np.arange(bins)) % length
    roots = _roots(4 * np.arange(length), length, inverse)
    return _product(z, [constant(constant_value(part, "roots")[turns]) for part in roots], matmul)


def _by_chirps(z: Complex, inverse: bool, bins: int) -> Complex:
    """Bluestein's algorithm, for any length.

    Since `2jk = j^2 + k^2 - (k - j)^2`, the transform is a product with a chirp, a convolution
    with the opposite chirp, and another product. FFTs of a power of two do the convolution.
    """
    length = z[0].shape[-1]
    size = 1 << (length + bins - 2).bit_length()
    padded = [arrays.with_length(part, part.rank - 1, size) for part in z]

    def chirp(positions: Array, inverse: bool) -> Complex:
        return _roots(2 * (positions**2 % (2 * length)), length, inverse)

    at = np.arange(size, dtype=np.int64)
    lags = np.where(at < bins, at, at - size)
    response = [div(part, size) for part in _by_fft(chirp(lags, not inverse), False, size)]
    spectrum = _by_fft(_product(padded, chirp(at, inverse)), False, size)
    return _product(_by_fft(_product(spectrum, response), True, bins), chirp(at[:bins], inverse))


def _transform(z: Complex, inverse: bool, bins: int) -> Complex:
    """The first `bins` of the unnormalised transform along the last axis."""
    length = z[0].shape[-1]
    if length.bit_count() == 1:
        return _by_fft(z, inverse, bins)
    return (_by_matrix if length < _MATRIX_LIMIT else _by_chirps)(z, inverse, bins)


def fourier_transform(
    x: Value, axis: int, length: int | None, inverse: bool, onesided: bool
) -> Value:
    """`np.fft.fft` or `ifft`, or if `onesided`, `rfft` or `irfft`."""
    support(x.dtype is not DType.FLOAT64, "float64 operands")
    axis = normalized_axis(axis, x.rank)
    require(axis < x.rank - 1 and x.shape[-1] in (1, 2), "the last axis must be real or complex")
    rows, last = arrays.move_axis(widened(x), axis, x.rank - 2), x.rank - 1
    parts = [arrays.gather(rows, constant(part), last) for part in range(x.shape[-1])]
    to_real = inverse and onesided
    if length is None:
        length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    require(length > 0, "the length must be positive")
    parts = [arrays.with_length(part, last - 1, length) for part in parts]
    if to_real:  # each bin but the first and the middle one also counts for its conjugate
        shares = 1 + np.sign(length - 2 * np.arange(length))
        parts = [mul(part, [1, *shares[1:]]) for part in parts]
    bins = length // 2 + 1 if onesided and not inverse else length
    found = _transform(parts, inverse, bins)
    y = tosa.concat([tosa.reshape(y, (*y.shape, 1)) for y in found[: 1 if to_real else 2]], last)
    return arrays.move_axis(tosa.cast(div(y, length) if inverse else y, x.dtype), last - 1, axis)


def short_time_transform(
    signal: Value, length: int, step: int, window: Value | None, onesided: bool
) -> Value:
    """The transforms of frames of `signal[batch, time, 1 or 2]` that start `step` samples apart."""
    require(step > 0 and 0 < length <= signal.shape[1], "the frames do not fit the signal")
    count = (signal.shape[1] - length) // step + 1
    TensorType(signal.dtype, (count, length))  # checks the size
    frames = arrays.frames(widened(signal), 1, count, length, step)
    frames = mul(frames, tosa.reshape(widened(window), (length, 1))) if window else frames
    y = fourier_transform(frames, -2, None, False, onesided)
    return tosa.cast(y, signal.dtype)
