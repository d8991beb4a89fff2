"""NumPy-like indexing, rearranging and casting, in TOSA operators.

An index may be negative, to count from the end. One that is out of range is clamped, so a reader
first puts a check from `ops.checks` on the indices that the model gives it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.formats.ops.operands import constant_value
from samebits.ir import DType, Shape, TensorType, Value, constant
from samebits.ir.sizes import is_zero, maximum, may_be_zero, minimum, surely_le, varies
from samebits.layers.arranging import positions_along, shuffled
from samebits.tosa.reduction import Reduction


def without_axis(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    return tosa.transpose(x, [*order[:target], source, *order[target:]])


def swap_last_axes(x: Value) -> Value:
    return move_axis(x, x.rank - 1, x.rank - 2)


def expand_dims(x: Value, axis: int) -> Value:
    return tosa.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, axes: Container[int]) -> Value:
    return tosa.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in axes))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    return tosa.broadcast_shape(*((1,) * (rank - len(shape)) + shape for shape in shapes))


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    length = x.shape[axis]
    require(sum(sizes) == length, f"the parts {list(sizes)} do not add up to {length}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [tosa.slice_axis(x, axis, start, stop) for start, stop in edges]


def pad_axis(
    x: Value, axis: int, before: int, after: int, fill: Value | float | None = None
) -> Value:
    return tosa.pad(x, [(before, after) if at == axis else (0, 0) for at in range(x.rank)], fill)


def with_length(x: Value, axis: int, length: int) -> Value:
    """`x` cut short, or padded with zeros, at the end of `axis`."""
    x = tosa.slice_axis(x, axis, 0, min(length, x.shape[axis]))
    return pad_axis(x, axis, 0, length - x.shape[axis])


def tile(x: Value, multiples: Shape) -> Value:
    y = tosa.Tile(multiples)(x)
    return x if tosa.is_unchanged(x, y.shape) else y


def zeros(shape: Sequence[int], dtype: DType) -> Value:
    declared = TensorType(dtype, tuple(shape))  # refuses a shape that is too large to allocate
    if varies(declared.shape):
        return tosa.broadcast_to(constant(0, dtype), declared.shape)
    return Value(declared, data=np.zeros(declared.shape, dtype.numpy))


def integer_range(first: int, end: int, step: int, dtype: DType) -> Value:
    """`np.arange`, for sizes that may vary."""
    steps = tosa.arange(maximum(-((first - end) // step), 0), DType.INT64)
    return tosa.cast(tosa.add(tosa.mul(steps, step), first), dtype)


def slice_bound(given: int, size: int, low: int, high: int) -> int:
    """A slice's start or end, limited to `low` and `high`. A negative one counts from the end."""
    least, most = (minimum, maximum) if may_be_zero(size) else (min, max)  # a count has any value
    return least(most(given + size if given < 0 else given, low), high)


def strided_slice(x: Value, axis: int, positions: range) -> Value:
    """The elements at `positions`, which all lie inside the axis."""
    return evenly_spaced(x, axis, positions.start, len(positions), positions.step)


def evenly_spaced(x: Value, axis: int, first: int, count: int, step: int) -> Value:
    """`strided_slice` for sizes that may vary, which a `range` cannot hold."""
    if step == 1 or count <= 1:
        start = 0 if is_zero(count) else first
        return tosa.slice_axis(x, axis, start, start + count)
    if step < 0:
        return tosa.Reverse(axis)(evenly_spaced(x, axis, first + (count - 1) * step, count, -step))
    start = min(first, x.shape[axis] - count * step)
    if start < 0:
        return _gathered(x, tosa.add(tosa.mul(tosa.arange(count), step), first), axis)
    blocks = tosa.slice_axis(x, axis, start, start + count * step)
    blocks = tosa.reshape(blocks, with_size(x.shape, axis, count, step))
    picked = tosa.slice_axis(blocks, axis + 1, first - start, first - start + 1)
    return tosa.reshape(picked, with_size(x.shape, axis, count))


def clamped_positions(positions: Value, size: int) -> Value:
    """Each position, or else the nearest one that an axis of `size` has."""
    if varies(size):
        return tosa.minimum(tosa.maximum(positions, 0), size - 1)
    return tosa.Clamp(0, size - 1)(positions)


def from_start(indices: Value, size: int | Shape) -> Value:
    """Negative indices, which count from the end of an axis of `size`, become positive."""
    return tosa.select(tosa.greater(0, indices), tosa.add(indices, size), indices)


def _positions(indices: Value, sizes: int | Shape) -> Value:
    """The indices as non-negative int32. A tuple of `sizes` applies along their last axis."""
    require(indices.dtype.is_integer, f"indices must be integers, not {indices.dtype}")
    narrow = tosa.cast(indices, DType.INT32)
    if (data := indices.literal) is not None and data.size:
        each = sizes if isinstance(sizes, tuple) else (sizes,)
        for size, column in zip(each, data.reshape(-1, len(each)).T):
            inside = -size <= int(column.min()) and int(column.max()) < size
            require(inside, f"an index is out of range for the size {sizes}")
        if data.min() >= 0:
            return narrow
    return from_start(narrow, sizes)


def gather(x: Value, indices: Value, axis: int, batch_dims: int = 0) -> Value:
    """`np.take`. The first `batch_dims` axes of `indices` pair up with those of `x`."""
    batch = x.shape[:batch_dims]
    require(batch_dims <= axis and indices.shape[:batch_dims] == batch, "the batch axes differ")
    positions, count = _positions(indices, x.shape[axis]), indices.type.size
    # Consecutive indices become a slice. The layout pass moves transposes past a slice but not past
    # a GATHER, which can change bits. So indices that vary must be tested too, at the cost of a
    # guard, unless the result is a constant or no layout matters.
    matters = not (x.is_constant or tosa.form_is_free())
    may_slice = positions.is_constant and (matters or not positions.formula)
    start = _run_start(indices, x.shape[axis]) if may_slice and count and not batch_dims else None
    if start is not None:
        run = tosa.slice_axis(x, axis, start, start + count)
        return tosa.reshape(run, with_size(x.shape, axis, *indices.shape))
    return _gathered(x, positions, axis, batch_dims)


def frames(x: Value, axis: int, count: int, length: int, step: int) -> Value:
    """In place of `axis`, `count` runs of `length` elements that start `step` apart."""
    if step == length or count == 1:
        run = tosa.slice_axis(x, axis, 0, count * length)
        return tosa.reshape(run, with_size(x.shape, axis, count, length))
    starts = tosa.mul(positions_along(0, 2, count), step)
    return _gathered(x, tosa.add(starts, tosa.arange(length)), axis)


def _run_start(indices: Value, size: int) -> int | None:
    """The first position of some constant indices, if they are consecutive."""
    if varies(count := indices.type.size) and (found := tosa.progression(indices)):
        start, step = found
        if 0 <= start < size and 0 <= start + step * (count - 1) < size:
            return start if step == 1 or count == 1 else None
    positions = _positions(indices, size)
    if varies(count) and (ends := tosa.first_and_last(positions)) is not None:
        if ends[1] - ends[0] != count - 1:
            return None
    if positions.formula and (sizes := positions.sizes) is not None:
        first: int = sizes.flat[0]
        return first if all(n == first + at for at, n in enumerate(sizes.flat)) else None
    flat = constant_value(positions, "positions").ravel()
    return int(flat[0]) if np.all(np.diff(flat) == 1) else None


def _gathered(x: Value, positions: Value, axis: int, batch_dims: int = 0) -> Value:
    batches, outer = math.prod(x.shape[:batch_dims]), math.prod(x.shape[batch_dims:axis])
    count = math.prod(positions.shape[batch_dims:])
    with tosa.in_any_form():
        each = tosa.reshape(positions, (batches, 1, count))
        each = tosa.broadcast_to(each, (batches, outer, count))
        each = tosa.reshape(each, (batches * outer, count))
        rows = tosa.reshape(x, (batches * outer, x.shape[axis], math.prod(x.shape[axis + 1 :])))
    shape = with_size(x.shape, axis, *positions.shape[batch_dims:])
    return tosa.reshape(tosa.Gather()(rows, each), shape)


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _element_offsets(x: Value, indices: Value, axis: int) -> Value:
    """`[1, W]`: where in flat `x` each index points, if it replaces its coordinate on `axis`."""
    others = zip(without_axis(indices.shape, axis), without_axis(x.shape, axis))
    require(
        indices.rank == x.rank and all(count <= size for count, size in others),
        "the indices do not fit the data",
    )
    strides = _strides(x.shape)
    offsets = tosa.mul(_positions(indices, x.shape[axis]), strides[axis])
    for other, count in enumerate(indices.shape):
        if other != axis and not surely_le(count, 1):
            steps = tosa.mul(positions_along(other, x.rank, count), strides[other])
            offsets = tosa.add(offsets, steps)
    with tosa.in_any_form():
        return tosa.reshape(offsets, (1, indices.type.size))


def _column(x: Value) -> Value:
    return tosa.reshape(x, (1, x.type.size, 1))


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """`np.take_along_axis`."""
    picked = tosa.Gather()(_column(x), _element_offsets(x, indices, axis))
    return tosa.reshape(picked, indices.shape)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, reduction: Reduction | None = None
) -> Value:
    """`np.put_along_axis`, on a copy."""
    require(indices.shape == updates.shape, "each index needs one update")
    offsets = _element_offsets(x, indices, axis)
    return tosa.reshape(_scatter(_column(x), offsets, _column(updates), reduction), x.shape)


def _scatter(rows: Value, offsets: Value, updates: Value, reduction: Reduction | None) -> Value:
    """A SCATTER without updates is left out, so that `rows` can merge with the next layer.

    Where nothing could merge, the count of updates is tested without a guard.
    """
    source = rows.operands[0] if isinstance(rows.op, tosa.Reshape) else rows
    may_stay = rows.literal is None and (
        tosa.is_settled(rows) or isinstance(source.op, tosa.Scatter)
    )
    is_needless = is_zero(updates.type.size) if may_stay else updates.type.size == 0
    return rows if is_needless else tosa.Scatter(reduction)(rows, offsets, updates)


def _addressed_rows(x: Value, indices: Value, batch_dims: int) -> tuple[Value, Value, Shape]:
    """`x` as rows, the row that each tuple of `indices` means, and the shape of those rows."""
    require(0 <= batch_dims < indices.rank, "the indices need an axis of coordinates")
    end = batch_dims + indices.shape[-1]
    require(end <= x.rank, "there are more coordinates than axes")
    batch, indexed, rest = x.shape[:batch_dims], x.shape[batch_dims:end], x.shape[end:]
    require(indices.shape[:batch_dims] == batch, "the batch axes differ")
    terms = tosa.mul(_positions(indices, indexed), _strides(indexed))
    offsets = tosa.Reduce("SUM", indices.rank - 1)(terms)
    with tosa.in_any_form():
        offsets = tosa.reshape(offsets, map(math.prod, (batch, indices.shape[batch_dims:-1])))
        rows = tosa.reshape(x, map(math.prod, (batch, indexed, rest)))
    return rows, offsets, indices.shape[:-1] + rest


def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    rows, offsets, shape = _addressed_rows(x, indices, batch_dims)
    return tosa.reshape(tosa.Gather()(rows, offsets), shape)


def scatter_nd(
    x: Value, indices: Value, updates: Value, reduction: Reduction | None = None
) -> Value:
    rows, offsets, shape = _addressed_rows(x, indices, 0)
    require(updates.shape == shape, f"the updates must have the shape {list(shape)}")
    updates = tosa.reshape(updates, (*offsets.shape, rows.shape[2]))
    return tosa.reshape(_scatter(rows, offsets, updates, reduction), x.shape)


def one_hot(indices: Value, depth: int, on: Value, off: Value, axis: int) -> Value:
    """`on` where the position along the new `axis` equals the index, and elsewhere `off`."""
    spread = expand_dims(indices, axis)
    spread.type.with_shape(with_size(spread.shape, axis, depth))  # checks the size
    wide = spread if spread.dtype.bits >= 32 else tosa.cast(spread, DType.INT32)
    hot = tosa.equal(wide, positions_along(axis, spread.rank, depth, wide.dtype))
    return tosa.select(hot, tosa.reshape(on, ()), tosa.reshape(off, ()))


def triangle(x: Value, diagonal: Value | int, upper: bool) -> Value:
    """`np.triu` or `np.tril`. A `diagonal` that is a tensor has type int64 and rank 0."""
    require(x.rank >= 2, "the operand must hold matrices")
    rows, columns = (tosa.arange(size, DType.INT64) for size in x.shape[-2:])
    edge = tosa.add(tosa.reshape(rows, (*rows.shape, 1)), diagonal)
    kept = tosa.greater_equal(columns, edge) if upper else tosa.greater_equal(edge, columns)
    return tosa.select(kept, x, 0)


def truncated(x: Value) -> Value:
    """`np.trunc`."""
    return tosa.select(tosa.greater(0, x), tosa.ceil(x), tosa.floor(x))


def truncating_cast(x: Value, dtype: DType) -> Value:
    """C's conversion: a float loses its fraction, where TOSA's CAST would round it."""
    return tosa.cast(truncated(x) if x.dtype.is_float and dtype.is_integer else x, dtype)


def reverse_sequence(x: Value, lengths: Value) -> Value:
    """`x[time, batch, ...]` with the first `lengths[batch]` steps of each sequence reversed."""
    require(lengths.shape == x.shape[1:2], "each sequence needs a length")
    steps, batch = x.shape[:2]
    time, ends = positions_along(0, 2, steps), tosa.cast(lengths, DType.INT32)
    source = tosa.select(tosa.greater(ends, time), tosa.sub(tosa.sub(ends, 1), time), time)
    rows = tosa.reshape(x, (steps * batch, *x.shape[2:]))
    return gather(rows, tosa.add(tosa.mul(source, batch), tosa.arange(batch)), 0)


def rearrange(x: Value, source: str, target: str, **sizes: int) -> Value:
    """As in einops, with a word for each axis and a letter for each of its factors.

    Depth to space is `rearrange(x, "n h w ijc", "n hi wj c", i=2, j=2)`.
    """
    for word, size in zip(source.split(), x.shape, strict=True):
        given = math.prod(sizes.get(letter, 1) for letter in word)
        sizes = dict.fromkeys(word, size // given) | sizes
    letters = source.replace(" ", "")
    perm = [letters.index(letter) for letter in target.replace(" ", "")]
    shape = [math.prod(sizes[letter] for letter in word) for word in target.split()]
    return shuffled(x, [sizes[letter] for letter in letters], perm, shape)
