"""Helpers that the legalisation rules share."""

from __future__ import annotations

from numpy.typing import ArrayLike

from samebits import tosa
from samebits.ir import DType, Value


def clip(x: Value, low: ArrayLike, high: ArrayLike) -> Value:
    """TOSA has no CLAMP for int32."""
    return tosa.minimum(tosa.maximum(x, low), high)


def centred(x: Value, zero_point: int) -> Value:
    """`x` less its zero point, as int32."""
    x = tosa.cast(x, DType.INT32)
    return tosa.sub(x, zero_point) if zero_point else x


def saturated(x: Value, zero_point: int, dtype: DType) -> Value:
    """The int32 `x` plus a zero point, as the nearest value of `dtype`."""
    low, high = dtype.min - zero_point, dtype.max - zero_point
    x = tosa.Clamp(max(low, x.dtype.min), min(high, x.dtype.max))(x)
    return tosa.cast(tosa.add(x, zero_point) if zero_point else x, dtype)
