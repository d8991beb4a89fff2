"""Constants in the fewest bits that hold them exactly.

This goes by their values, so it does not matter how a file spells them: as float16, behind a cast,
or as the float32 that a bfloat16 checkpoint was exported to.
"""

from __future__ import annotations

import numpy as np

from samebits.content import row_slices
from samebits.ir import Array, DType

LARGE = 1 << 14  # elements. Fewer stay in cache, and are not worth widening


def in_memory_order(data: Array) -> Array:
    """A view whose `row_slices` each lie together, for work that treats all elements alike."""
    return np.atleast_1d(data.transpose(np.argsort(data.strides)[::-1]).squeeze())


def _is_bfloat16(x: Array) -> bool:
    return not np.bitwise_or.reduce(x.view(np.uint32), axis=None) & 0xFFFF


def _is_float16(x: Array) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(x.astype(np.float16), x)


def narrowest(data: Array, large: int = LARGE) -> DType:
    """A 16-bit type for large float32, and int4 for large integers, if that loses nothing."""
    dtype, rows = DType.of(data.dtype), in_memory_order(data)
    if data.size < large:
        return dtype
    if dtype is DType.FLOAT32:
        for half, holds in (DType.BFLOAT16, _is_bfloat16), (DType.FLOAT16, _is_float16):
            if holds(rows.flat[:16]) and all(holds(rows[part]) for part in row_slices(rows)):
                return half
    elif dtype.is_signed and DType.INT4.min <= data.min() and data.max() <= DType.INT4.max:
        return DType.INT4
    return dtype


def as_floats(data: Array, dtype: DType) -> Array:
    """`data` in a float type that holds it exactly."""
    if dtype is DType.BFLOAT16 and data.dtype == np.float32:  # far quicker than rounding
        halves = np.empty_like(data, np.uint16)
        np.right_shift(data.view(np.uint32), 16, out=halves, casting="unsafe")
        return halves.view(dtype.numpy)
    return data.astype(dtype.numpy, copy=False)
