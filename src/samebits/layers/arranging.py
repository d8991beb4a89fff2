"""Ways to rearrange elements that several layers need, in TOSA."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from samebits import tosa
from samebits.ir import Array, DType, Value, constant


def take(x: Value, axis: int, positions: Array | Value) -> Value:
    """`np.take`. Positions that are not constant must be int32."""
    size, shape = x.shape[axis], (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    if not isinstance(positions, Value):
        times = positions.size // max(size, 1)
        if np.array_equal(positions.ravel(), np.repeat(np.arange(size), times)):
            return tosa.reshape(repeated(as_rows(x, axis), 1, times), shape)
        positions = constant(positions, DType.INT32)
    rows, count = as_rows(x, axis), positions.type.size
    indices = tosa.broadcast_to(tosa.reshape(positions, (1, count)), (rows.shape[0], count))
    return tosa.reshape(tosa.Gather()(rows, indices), shape)


def as_rows(x: Value, axis: int) -> Value:
    """With three axes, of which `axis` is the middle one."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return tosa.reshape(x, (math.prod(before), x.shape[axis], math.prod(after)))


def look_up(table: Array, index: Value) -> Value:
    """Entries of the flattened `table`, in the shape of the int32 `index`."""
    return take(constant(table.ravel()), 0, index)


def repeated(x: Value, axis: int, times: int) -> Value:
    """`np.repeat`."""
    before, after = math.prod(x.shape[: axis + 1]), math.prod(x.shape[axis + 1 :])
    copies = tosa.broadcast_to(tosa.reshape(x, (before, 1, after)), (before, times, after))
    return tosa.reshape(copies, (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :]))


def along(axis: int, rank: int, values: ArrayLike) -> Array:
    """A vector shaped to broadcast along `axis`."""
    return np.reshape(values, [-1 if at == axis else 1 for at in range(rank)])


def positions_along(axis: int, rank: int, count: int, dtype: DType = DType.INT32) -> Value:
    """The numbers below `count`, shaped to broadcast along `axis`."""
    return tosa.reshape(
        tosa.arange(count, dtype), [count if at == axis else 1 for at in range(rank)]
    )


def shuffled(x: Value, split: Sequence[int], perm: Sequence[int], shape: Sequence[int]) -> Value:
    """Reshape to `split`, transpose and reshape to `shape`, merging axes that move together."""
    moving = [axis for axis in range(len(split)) if split[axis] != 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in perm if axis in moving):
        if runs and moving.index(axis) == moving.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged = tosa.reshape(x, (math.prod(split[axis] for axis in run) for run in sorted(runs)))
    return tosa.reshape(tosa.transpose(merged, map(sorted(runs).index, runs)), shape)
