"""Constants, and operators that move elements. A `dynamic_` form takes its sizes as operands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.formats.ops import arrays, slices
from samebits.formats.ops.slices import SliceAxes
from samebits.formats.ops.windows import padded
from samebits.formats.stablehlo.operators.sorting import Sorted
from samebits.formats.stablehlo.tensor import HloCall, Tensor, declared_shape, reads
from samebits.ir import Array, DType, Shape, TensorType, Value, constant
from samebits.ir.sizes import surely_equal, surely_same
from samebits.layers.arranging import positions_along


@reads("constant")
def constant_(call: HloCall, *, value: Array | None) -> Tensor | Value:
    support(value is not None, "a value that is sparse, or is kept outside the operation")
    (y,), shape, data = call.results, declared_shape(call), np.asarray(value)
    TensorType(y.dtype, shape)  # checks the size
    if y.uniform:
        return constant(np.broadcast_to(data, shape).astype(y.dtype.numpy), None, y.quantization)
    return constant(data) if data.ndim else Tensor.filled(constant(data), shape)


@reads("iota", "dynamic_iota")
def iota(call: HloCall, sizes: Tensor | None = None, *, iota_dimension: int) -> Tensor:
    shape = sizes.integers("a shape") if sizes else declared_shape(call)
    steps = positions_along(iota_dimension, len(shape), shape[iota_dimension])
    return Tensor(tosa.cast(steps, call.results[0].real_dtype), shape)


@reads("get_dimension_size")
def get_dimension_size(call: HloCall, x: Tensor, *, dimension: int) -> Value:
    return tosa.sized(x.shape[dimension], DType.INT32)


@reads("set_dimension_size")
def set_dimension_size(call: HloCall, x: Tensor, size: Tensor, *, dimension: int) -> Tensor | Value:
    (length,) = size.integers("a size")
    return x if length == x.shape[dimension] else tosa.slice_axis(x.value, dimension, 0, length)


@reads("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast_in_dim(
    call: HloCall, x: Tensor, sizes: Tensor | None = None, *, broadcast_dimensions: Shape
) -> Tensor:
    shape = sizes.integers("a shape") if sizes else declared_shape(call)
    TensorType(x.dtype, shape)  # checks the sizes
    if broadcast_dimensions == tuple(range(len(shape))) and surely_same(x.shape, shape):
        return x
    return x.expanded(dict(enumerate(broadcast_dimensions)), shape)


@reads("broadcast")
def broadcast(call: HloCall, x: Tensor, *, broadcast_sizes: Shape) -> Tensor:
    axes = dict(enumerate(range(len(broadcast_sizes), len(broadcast_sizes) + x.rank)))
    return x.expanded(axes, broadcast_sizes + x.shape)


@reads("reshape", "dynamic_reshape")
def reshape(call: HloCall, x: Tensor, sizes: Tensor | None = None) -> Tensor | Value:
    shape = sizes.integers("a shape") if sizes else declared_shape(call)
    require(TensorType(x.dtype, shape).size == math.prod(x.shape), "the element count changes")
    if surely_same(x.shape, shape):
        return x
    old, new = (
        [at for at, n in enumerate(each) if not surely_equal(n, 1)] for each in (x.shape, shape)
    )
    if not surely_same([x.shape[at] for at in old], [shape[at] for at in new]):
        is_scalar = surely_equal(x.compact.type.size, 1)
        return Tensor.filled(x.compact, shape) if is_scalar else tosa.reshape(x.value, shape)
    return x.expanded(dict(zip(old, new)), shape)


@reads("transpose")
def transpose(call: HloCall, x: Tensor, *, permutation: Shape) -> Tensor:
    if permutation == tuple(range(x.rank)):
        return x
    axes = {old: new for new, old in enumerate(permutation)}
    return x.expanded(axes, tuple(x.shape[axis] for axis in permutation))


@reads("reverse")
def reverse(call: HloCall, x: Tensor, *, dimensions: Shape) -> Tensor:
    y = x.compact
    for axis in dimensions:
        y = tosa.Reverse(axis)(y)
    return Tensor(y, x.shape)


@reads("concatenate")
def concatenate(call: HloCall, *parts: Tensor, dimension: int) -> Value:
    return tosa.concat([x.value for x in parts], dimension)


@reads("pad")
def pad(
    call: HloCall,
    x: Tensor,
    fill: Tensor,
    *,
    edge_padding_low: Shape,
    edge_padding_high: Shape,
    interior_padding: Shape,
) -> Value:
    edges = tuple(zip(edge_padding_low, edge_padding_high))
    return padded(x.value, fill.value, edges, interior_padding)


@reads("dynamic_pad")
def dynamic_pad(call: HloCall, x: Tensor, fill: Tensor, *amounts: Tensor) -> Value:
    low, high, interior = (each.integers("padding") for each in amounts)
    return padded(x.value, fill.value, tuple(zip(low, high)), interior)


@reads("slice")
def slice_(
    call: HloCall, x: Tensor, *, start_indices: Shape, limit_indices: Shape, strides: Shape
) -> Value:
    note = x.note
    if isinstance(note, Sorted) and set(strides) == {1} and not any(start_indices):
        count = limit_indices[note.axis]
        if surely_same(limit_indices, arrays.with_size(x.shape, note.axis, count)):
            return note.first(count)
    y = x.value
    for axis, (start, limit, step) in enumerate(zip(start_indices, limit_indices, strides)):
        require(0 <= start <= limit <= x.shape[axis] and step > 0, "the slice lies outside")
        if not (surely_equal(limit - start, x.shape[axis]) and step == 1):
            y = arrays.evenly_spaced(y, axis, start, -((start - limit) // step), step)
    return y


@reads("real_dynamic_slice")
def real_dynamic_slice(
    call: HloCall, x: Tensor, start: Tensor, limit: Tensor, step: Tensor
) -> Value:
    strides = step.integers("a stride")
    if not start.compact.is_constant and limit.kind == "add" and limit.operands[0] is start:
        support(all(n == 1 for n in strides), "strides from a computed start")
        sizes = limit.operands[1].integers("a size")
        return tosa.DynamicSlice(sizes)(x.value, slices.clamped(start.value, 0, DType.INT32.max))
    starts, limits = start.integers("a start"), limit.integers("a limit")
    return slice_(call, x, start_indices=starts, limit_indices=limits, strides=strides)


def _starts(indices: Sequence[Tensor]) -> Value:
    each = [tosa.reshape(at.value, (1,)) for at in indices]
    narrow = [
        at if at.dtype is DType.INT32 else slices.clamped(at, 0, DType.INT32.max) for at in each
    ]
    return tosa.concat(narrow, 0)


@reads("dynamic_slice")
def dynamic_slice(call: HloCall, x: Tensor, *indices: Tensor, slice_sizes: Shape) -> Value:
    if not indices:
        return x.value
    starts = _starts(indices)
    if starts.literal is None:
        return tosa.DynamicSlice(slice_sizes)(x.value, starts)
    axes = zip(starts.literal.tolist(), x.shape, slice_sizes)
    return tosa.Slice(tuple(min(max(at, 0), end - n) for at, end, n in axes), slice_sizes)(x.value)


@reads("dynamic_update_slice")
def dynamic_update_slice(call: HloCall, x: Tensor, update: Tensor, *indices: Tensor) -> Value:
    return slices.update_slice(x.value, update.value, _starts(indices)) if indices else update.value


@reads("gather", "dynamic_gather")
def gather(
    call: HloCall,
    x: Tensor,
    indices: Tensor,
    sizes: Tensor | None = None,
    *,
    dimension_numbers: Mapping[str, Any],
    slice_sizes: Shape = (),
) -> Value:
    axes = SliceAxes(
        tuple(dimension_numbers["offset_dims"]),
        tuple(dimension_numbers["collapsed_slice_dims"]),
        tuple(dimension_numbers["start_index_map"]),
        dimension_numbers["index_vector_dim"],
        tuple(dimension_numbers["operand_batching_dims"]),
        tuple(dimension_numbers["start_indices_batching_dims"]),
    )
    extents = sizes.integers("a size") if sizes else slice_sizes
    return slices.gather(x.value, indices.value, extents, axes)
