"""Small steps that the rules share."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from samebits import tosa
from samebits.ir import Array, DType, Value, constant
from samebits.numerics.rounding import fixed_point


def rescale(x: Value, ratio: ArrayLike, dtype: DType, output_zp: int = 0) -> Value:
    """With single rounding."""
    multiplier, shift = fixed_point(ratio)
    return tosa.Rescale(dtype, 0, output_zp)(x, constant(multiplier), constant(shift))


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


def look_up(table: Array, index: Value) -> Value:
    """Entries of the flattened `table`, in the shape of the int32 `index`."""
    rows = tosa.Gather()(constant(table.reshape(1, -1, 1)), tosa.reshape(index, (1, -1)))
    return tosa.reshape(rows, index.shape)


def take(x: Value, axis: int, positions: Value) -> Value:
    """The slices of `x` along `axis` at the int32 vector `positions`."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    rows = tosa.reshape(x, (math.prod(before), x.shape[axis], math.prod(after)))
    indices = tosa.broadcast_to(positions, (rows.shape[0], *positions.shape))
    return tosa.reshape(tosa.Gather()(rows, indices), (*before, *positions.shape, *after))


def counting(size: int, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, 2 and so on as int32, along one axis."""
    return constant(
        np.arange(size).reshape([-1 if at == axis else 1 for at in range(rank)]), DType.INT32
    )
