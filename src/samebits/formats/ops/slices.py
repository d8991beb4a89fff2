"""XLA's general gather and scatter, which StableHLO and TFLite both have.

Either is one GATHER or SCATTER on a reshape of its operand, so a large operand is never transposed
or padded, and can be updated in place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from samebits import tosa
from samebits.errors import require
from samebits.formats.ops.arrays import expand_dims, without_axis
from samebits.formats.ops.reductions import for_type
from samebits.ir import DType, Shape, Value, constant
from samebits.ir.sizes import surely_equal, surely_le
from samebits.layers.arranging import positions_along
from samebits.passes.tensor_ranges import range_of
from samebits.tosa.reduction import Reduction


@dataclass(frozen=True)
class SliceAxes:
    """The dimension numbers of a gather or a scatter, whose result or updates are the *slices*.

    Attributes:
        window: the axes of the slices that run along the operand. The others run over the indices.
        collapsed: the operand's axes along which a slice has one element, and no axis.
        indexed: the operand's axis for each entry of an index vector.
        vector: the axis of the indices that holds those entries, or their rank if there is none.
        operand_batch: the operand's axes that pair up with `indices_batch` of the indices.
    """

    window: Shape
    collapsed: Shape
    indexed: Shape
    vector: int
    operand_batch: Shape = ()
    indices_batch: Shape = ()

    def kept(self, rank: int) -> list[int]:
        """The operand's axis for each of `window`."""
        kept = [at for at in range(rank) if at not in (*self.collapsed, *self.operand_batch)]
        require(len(kept) == len(self.window), "each axis needs a window or must be collapsed")
        return kept


def clamped(index: Value, low: int, high: int) -> Value:
    """An index of any integer type, limited to a range that holds 0, as int32."""
    require(index.dtype.is_integer, f"indices must be integers, not {index.dtype}")
    if index.dtype.bits < 32:
        index = tosa.cast(index, DType.INT32)
    if index.dtype.is_signed:
        index = tosa.maximum(index, low)
    return tosa.cast(tosa.minimum(index, high), DType.INT32)


def _lies_within(index: Value, high: int) -> bool:
    found = range_of(index)
    return found.low >= 0 and found.high < 2**31 and surely_le(int(found.high), high)


class Slices:
    """Where the slices lie in an operand that is seen as rows.

    The trailing axes that every slice covers whole make a row. `offsets[1, count]` are the rows of
    all slices. With `clamp`, a slice is moved so that it fits. Otherwise `inside` says which of its
    rows exist, or is None if all do.
    """

    def __init__(self, shape: Shape, indices: Value, sizes: Shape, axes: SliceAxes, clamp: bool):
        rank, window = len(shape), dict(zip(axes.kept(len(shape)), axes.window))
        require(0 <= axes.vector <= indices.rank, "the axis of the index vectors does not exist")
        vectors = expand_dims(indices, axes.vector) if axes.vector == indices.rank else indices
        batch = without_axis(vectors.shape, axes.vector)
        others = [at for at in range(len(batch) + len(window)) if at not in axes.window]
        _check(shape, vectors, sizes, axes, others)
        extents = dict(zip(others, batch)) | {at: sizes[axis] for axis, at in window.items()}

        def is_whole(axis: int) -> bool:
            is_fixed = clamp or axis not in axes.indexed
            return axis in window and is_fixed and surely_equal(sizes[axis], shape[axis])

        depth = max((axis + 1 for axis in range(rank) if not is_whole(axis)), default=0)
        in_row = [window[axis] for axis in range(depth, rank)]
        grid = [at for at in sorted(extents) if at not in in_row]
        self._shape, self._depth, self._order = shape, depth, [*grid, *in_row]
        self.slices_shape = tuple(extents[at] for at in sorted(extents))

        def steps(at: int) -> Value:
            return positions_along(grid.index(at), len(grid), extents[at])

        def start(axis: int) -> Value:
            entry = axes.indexed.index(axis)
            column = tosa.slice_axis(vectors, axes.vector, entry, entry + 1)
            return tosa.reshape(column, [extents[at] if at in others else 1 for at in grid])

        terms, tests = [], []
        for axis in range(depth):
            parts, room = [], shape[axis] - sizes[axis]
            if axis in axes.operand_batch:
                paired = axes.indices_batch[axes.operand_batch.index(axis)]
                parts.append(steps(others[paired - (paired > axes.vector)]))
            elif axis in window and not surely_equal(sizes[axis], 1):
                parts.append(steps(window[axis]))
            if axis in axes.indexed and not (clamp and surely_equal(room, 0)):
                if _lies_within(first := start(axis), room):
                    parts.append(tosa.cast(first, DType.INT32))
                elif clamp:
                    parts.append(clamped(first, 0, room))
                else:
                    wanted = reduce(tosa.add, parts, clamped(first, -sizes[axis], shape[axis]))
                    parts = [clamped(wanted, 0, shape[axis] - 1)]
                    tests.append(tosa.equal(parts[0], wanted))
            stride = math.prod(shape[axis + 1 : depth])
            terms += [x if surely_equal(stride, 1) else tosa.mul(x, stride) for x in parts]

        def flat(x: Value) -> Value:
            with tosa.in_any_form():
                return tosa.reshape(tosa.broadcast_to(x, whole), (1, math.prod(whole)))

        whole = [extents[at] for at in grid]
        self.offsets = flat(reduce(tosa.add, terms) if terms else constant(0, DType.INT32))
        self.inside = flat(reduce(tosa.logical_and, tests)) if tests else None

    @staticmethod
    def written(shape: Shape, indices: Value, updates: Value, axes: SliceAxes) -> Slices:
        """Those that a scatter writes."""
        require(all(0 <= at < updates.rank for at in axes.window), "a window axis does not exist")
        sizes = dict(zip(axes.kept(len(shape)), (updates.shape[at] for at in axes.window)))
        extents = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
        slices = Slices(shape, indices, extents, axes, clamp=False)
        require(updates.shape == slices.slices_shape, "the updates do not fit the indices")
        return slices

    def rows(self, x: Value) -> Value:
        """The operand as `[1, rows, length]`."""
        parts = self._shape[: self._depth], self._shape[self._depth :]
        with tosa.in_any_form():
            return tosa.reshape(x, (1, *map(math.prod, parts)))

    def as_rows(self, slices: Value) -> Value:
        shape = (*self.offsets.shape, math.prod(self._shape[self._depth :]))
        return tosa.reshape(tosa.transpose(slices, self._order), shape)

    def from_rows(self, rows: Value) -> Value:
        moved = tosa.reshape(rows, [self.slices_shape[at] for at in self._order])
        return tosa.transpose(moved, tosa.inverse(self._order))

    def scatter(self, rows: Value, updates: Value, reduction: Reduction | None = None) -> Value:
        """`rows` after the updates. Any that lies outside becomes one that changes nothing."""
        if self.inside is None:
            return tosa.Scatter(reduction)(rows, self.offsets, updates)
        offsets = self.offsets
        if reduction:
            harmless = constant(_identity(reduction, rows.dtype), rows.dtype)
        else:  # a copy of the last update that lies inside, or else what is there already
            flags = tosa.cast(self.inside, DType.INT32)
            last = tosa.Reduce("MAX", 1)(tosa.mul(flags, tosa.arange(offsets.shape[1])))
            target = tosa.reshape(tosa.Gather()(expand_dims(offsets, 2), last), (1, 1))
            copies = tosa.Gather()(updates, last), tosa.Gather()(rows, target)
            harmless = tosa.select(tosa.Reduce("ANY", 1)(self.inside), *copies)
            offsets = tosa.select(self.inside, offsets, target)
        stored = tosa.select(expand_dims(self.inside, 2), updates, harmless)
        return tosa.Scatter(reduction)(rows, offsets, tosa.annotate(stored, rows.quantization))


def _identity(reduction: Reduction, dtype: DType) -> float:
    if dtype is DType.BOOL:
        return for_type(reduction, dtype) == "ALL"
    if reduction == "SUM" and dtype.is_float:
        return -0.0  # adding +0 would change a -0
    return tosa.Reduce(reduction, 0).identity(dtype)


def _check(shape: Shape, vectors: Value, sizes: Shape, axes: SliceAxes, others: list[int]) -> None:
    def are_distinct(found: Sequence[int], rank: int) -> bool:
        return len(set(found) & set(range(rank))) == len(found)

    require(
        are_distinct((*axes.collapsed, *axes.operand_batch), len(shape))
        and are_distinct((*axes.indexed, *axes.operand_batch), len(shape))
        and are_distinct((*axes.indices_batch, axes.vector), vectors.rank)
        and list(axes.window) == sorted(set(axes.window))
        and len(others) == vectors.rank - 1,
        "the dimension numbers repeat an axis, or name one that does not exist",
    )
    require(vectors.shape[axes.vector] == len(axes.indexed), "each index needs an axis")
    pairs = zip(axes.operand_batch, axes.indices_batch)
    require(
        len(axes.operand_batch) == len(axes.indices_batch)
        and all(shape[own] == vectors.shape[paired] for own, paired in pairs),
        "the batch axes differ",
    )
    require(
        len(sizes) == len(shape)
        and all(0 <= size <= limit for size, limit in zip(sizes, shape))
        and all(sizes[axis] <= 1 for axis in axes.collapsed),
        f"slices of {list(sizes)} do not fit the operand",
    )


def gather(x: Value, indices: Value, sizes: Shape, axes: SliceAxes) -> Value:
    """Slices of `sizes` that start at the indices, which are clamped so that each slice fits."""
    slices = Slices(x.shape, indices, sizes, axes, clamp=True)
    return slices.from_rows(tosa.Gather()(slices.rows(x), slices.offsets))


def scatter(
    x: Value, indices: Value, updates: Value, axes: SliceAxes, reduction: Reduction | None = None
) -> Value:
    """`x` after the updates, in row-major order. Elements that fall outside it are dropped."""
    if x.type.size == 0 or updates.type.size == 0:
        return x
    slices = Slices.written(x.shape, indices, updates, axes)
    return tosa.reshape(slices.scatter(slices.rows(x), slices.as_rows(updates), reduction), x.shape)


def update_slice(x: Value, update: Value, starts: Value) -> Value:
    """`x` with `update` written at `starts`, which are clamped so that it fits."""
    require(update.rank == x.rank and starts.shape == (x.rank,), "each axis needs a start")
    require(all(a <= b for a, b in zip(update.shape, x.shape)), "the update is too large")
    if update.type.size == 0:
        return x
    every = tuple(range(x.rank))
    slices = Slices(x.shape, starts, update.shape, SliceAxes(every, (), every, 0), clamp=True)
    rows = slices.as_rows(tosa.annotate(update, x.quantization))
    return tosa.reshape(slices.scatter(slices.rows(x), rows), x.shape)
