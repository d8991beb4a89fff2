"""Operators with a body that combines scalars: reductions and scatters."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.formats.ops import arrays, reductions, windows
from samebits.formats.ops.slices import SliceAxes, Slices
from samebits.formats.ops.windows import Combine, Windows, fold, identity
from samebits.formats.stablehlo.module import HloBlock
from samebits.formats.stablehlo.tensor import HloCall, Reduced, Tensor, reads
from samebits.ir import Array, DType, Shape, Value, constant
from samebits.tosa.reduction import Reduction

_ON_NUMBERS: dict[str, Reduction] = {
    "add": "SUM",
    "multiply": "PRODUCT",
    "maximum": "MAX",
    "minimum": "MIN",
}
_ON_BOOLS: dict[str, Reduction] = {
    **dict.fromkeys(("add", "maximum", "or"), "ANY"),
    **dict.fromkeys(("multiply", "minimum", "and"), "ALL"),
}


class Summed(NamedTuple):
    """The note on the sums of windows of `x`, which a division may make an average pool."""

    x: Value
    windows: Windows


def _kind(body: HloBlock) -> Reduction | None:
    """The name of what the body does, if it has one."""
    names = _ON_BOOLS if body.parameters[0].dtype is DType.BOOL else _ON_NUMBERS
    match body.expressions(body.results):
        case [(str(kind), 0, 1) | (str(kind), 1, 0)]:
            return names.get(kind)
    return None


def _combine(call: HloCall, body: HloBlock) -> Combine:
    return lambda earlier, later: call.mapped(body, [*earlier, *later])


def _promoted(tensors: Sequence[Tensor], body: HloBlock) -> list[Value]:
    """A body may compute in a wider type than its operands have."""
    return [tosa.cast(x.value, y.real_dtype) for x, y in zip(tensors, body.results, strict=True)]


def _halves(operands: Sequence[Tensor], body: HloBlock) -> tuple[list[Value], list[Value]]:
    count = len(body.results)
    require(len(operands) == 2 * count, "each operand needs an initial value")
    return _promoted(operands[:count], body), _promoted(operands[count:], body)


def _arg_extreme(body: HloBlock) -> Reduction | None:
    """Recognises the bodies with which JAX and TensorFlow find the first extreme element."""
    found = body.expressions(body.results)
    extremes: list[tuple[Reduction, str, str]] = [("MAX", "GT", "GE"), ("MIN", "LT", "LE")]
    for kind, beats, matches in extremes:
        wins, keeps = ("or", (beats, 0, 2), ("NE", 0, 0)), (matches, 0, 2)
        is_first = ("or", wins, ("and", ("EQ", 0, 2), ("LT", 1, 3)))
        lowest = ("select", ("EQ", 0, 2), ("minimum", 1, 3), ("select", keeps, 1, 3))
        if found in (
            [("select", wins, 0, 2), ("select", is_first, 1, 3)],
            [("select", keeps, 0, 2), lowest],
        ):
            is_total = any("TOTALORDER" in op.attributes.values() for op in body.operations)
            return None if is_total else kind
    return None


@reads("reduce")
def reduce(call: HloCall, *operands: Tensor, dimensions: Shape) -> Sequence[Tensor | Value]:
    (body,), axes = call.regions, tuple(sorted(dimensions))
    tensors, initial = _halves(operands, body)
    x, start = tensors[0], operands[len(tensors)].number
    kept = [axis for axis in range(x.rank) if axis not in axes]
    if kind := _kind(body):
        y = arrays.squeeze(tosa.reduce(kind, x, axes), axes)
        if start != identity(kind, x.dtype):
            return call.mapped(body, [*initial, y])
        places = {axis: at for at, axis in enumerate(kept)}
        is_promoted = x.dtype is not operands[0].dtype
        return [Tensor.of(y, None if is_promoted else Reduced(kind, operands[0], axes, places))]
    if len(axes) == 1 and x.dtype is not DType.BOOL and (kind := _arg_extreme(body)):
        (axis,), counts = axes, operands[1]
        is_neutral = start == identity(kind, x.dtype) and operands[3].number == 0
        if is_neutral and counts.is_iota(axis) and 0 < x.shape[axis] <= counts.dtype.max:
            best = tosa.ArgMax(axis)(x) if kind == "MAX" else reductions.arg_min(x, axis)
            extreme = arrays.squeeze(tosa.Reduce(kind, axis)(x), axes)
            return [extreme, tosa.cast(best, tensors[1].dtype)]
    groups = [*([axis] for axis in kept), axes]
    return fold(_combine(call, body), [Tensor.of(x).merged(groups) for x in tensors], initial)


def _windows(kernel: Shape, *steps: Shape | None, padding: Array | Sequence[int] | None) -> Windows:
    stride, dilation, base = (each or (1,) * len(kernel) for each in steps)
    edges = [0] * 2 * len(kernel) if padding is None else padding
    flat = edges.ravel().tolist() if isinstance(edges, np.ndarray) else edges
    return Windows(kernel, stride, dilation, base, tuple(zip(flat[::2], flat[1::2])))


def _reduce_window(call: HloCall, operands: Sequence[Tensor], sliding: Windows) -> list[Tensor]:
    (body,), x = call.regions, operands[0]
    require(len(sliding.kernel) == x.rank, "each axis needs a window")
    kind = _kind(body)
    if kind and x.kind == "pad" and x.operands[1].number == operands[1].number:
        edges = tuple(zip(x.attributes["edge_padding_low"], x.attributes["edge_padding_high"]))
        is_plain = not any(x.attributes["interior_padding"]) and set(sliding.base_dilation) == {1}
        if is_plain and all(pair == (0, 0) for pair in sliding.padding):  # as TensorFlow pools
            operands, sliding = [x.operands[0], operands[1]], replace(sliding, padding=edges)
    tensors, initial = _halves(operands, body)
    results = windows.reduce_window(_combine(call, body), tensors, initial, sliding, kind)
    is_sum = kind == "SUM" and operands[1].number == 0
    return [Tensor.of(y, Summed(tensors[0], sliding) if is_sum else None) for y in results]


@reads("reduce_window")
def reduce_window(
    call: HloCall,
    *operands: Tensor,
    window_dimensions: Shape,
    window_strides: Shape | None = None,
    window_dilations: Shape | None = None,
    base_dilations: Shape | None = None,
    padding: Array | None = None,
) -> list[Tensor]:
    steps = window_strides, window_dilations, base_dilations
    return _reduce_window(call, operands, _windows(window_dimensions, *steps, padding=padding))


@reads("@stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(call: HloCall, *operands: Tensor) -> list[Tensor]:
    require(len(operands) >= 7 and len(call.regions) == 1, "it needs a window and a body")
    kernel, stride, base, dilation, padding = (x.integers("a window") for x in operands[-5:])
    sliding = _windows(kernel, stride, dilation, base, padding=padding)
    return _reduce_window(call, operands[:-5], sliding)


def _scattered(
    call: HloCall,
    body: HloBlock,
    tensors: Sequence[Value],
    indices: Value,
    updates: Sequence[Value],
    axes: SliceAxes,
    is_unique: bool = False,
) -> list[Value]:
    shape = tensors[0].shape
    if tensors[0].type.size == 0 or updates[0].type.size == 0:
        return list(tensors)
    slices, count = Slices.written(shape, indices, updates[0], axes), len(tensors)
    rows, new = list(map(slices.rows, tensors)), list(map(slices.as_rows, updates))
    kind = _kind(body)
    if kind or body.expressions(body.results) == list(range(count, 2 * count)):
        found = [slices.scatter(x, update, kind) for x, update in zip(rows, new)]
    elif is_unique:
        old = [tosa.Gather()(x, slices.offsets) for x in rows]
        found = list(map(slices.scatter, rows, call.mapped(body, [*old, *new])))
    else:
        found = _one_at_a_time(_combine(call, body), slices, rows, new)
    return [tosa.reshape(y, shape) for y in found]


def _one_at_a_time(
    combine: Combine, slices: Slices, rows: Sequence[Value], updates: Sequence[Value]
) -> list[Value]:
    """Each update of a row must see those before it."""

    def iteration(number: Value, *current: Value) -> list[Value]:
        def entry(x: Value) -> Value:
            return tosa.Gather()(x if x.rank == 3 else arrays.expand_dims(x, 2), number)

        offset = tosa.reshape(entry(slices.offsets), (1, 1))
        old = [tosa.Gather()(x, offset) for x in current]
        new = combine(old, list(map(entry, updates)))
        if slices.inside is not None:
            new = [tosa.select(entry(slices.inside), *pair) for pair in zip(new, old)]
        return [tosa.add(number, 1), *(tosa.Scatter()(x, offset, y) for x, y in zip(current, new))]

    count, first = slices.offsets.shape[1], constant([[0]], DType.INT32)
    return [
        *tosa.while_loop(lambda at, *_: [tosa.greater(count, at)], iteration, [first, *rows])[1:]
    ]


@reads("scatter")
def scatter(
    call: HloCall,
    *operands: Tensor,
    scatter_dimension_numbers: Mapping[str, Any],
    unique_indices: bool = False,
) -> list[Value]:
    numbers, (body,), count = scatter_dimension_numbers, call.regions, len(operands) // 2
    axes = SliceAxes(
        tuple(numbers["update_window_dims"]),
        tuple(numbers["inserted_window_dims"]),
        tuple(numbers["scattered_dims_to_operand_dims"]),
        numbers["index_vector_dim"],
        tuple(numbers["input_batching_dims"]),
        tuple(numbers["scatter_indices_batching_dims"]),
    )
    tensors, updates = _halves([*operands[:count], *operands[count + 1 :]], body)
    return _scattered(call, body, tensors, operands[count].value, updates, axes, unique_indices)


@reads("select_and_scatter")
def select_and_scatter(
    call: HloCall,
    x: Tensor,
    source: Tensor,
    initial: Tensor,
    *,
    window_dimensions: Shape | None = None,
    window_strides: Shape | None = None,
    padding: Array | None = None,
) -> Value:
    (select, body), size = call.regions, math.prod(x.shape)
    kernel = window_dimensions or (1,) * x.rank
    sliding = _windows(kernel, window_strides, None, None, padding=padding)

    def choose(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        """Padding, whose position is -1, is never chosen over an element."""
        (is_preferred,) = call.mapped(select, [earlier[0], later[0]])
        stays = tosa.logical_and(is_preferred, tosa.greater_equal(earlier[1], 0))
        stays = tosa.logical_or(stays, tosa.greater(0, later[1]))
        return [tosa.select(stays, *pair) for pair in zip(earlier, later)]

    positions = sliding.taps(tosa.reshape(tosa.arange(size), x.shape), constant(-1, DType.INT32))
    _, chosen = fold(choose, [sliding.taps(x.value, constant(0, x.dtype)), positions])
    (updates,), (fill,) = _halves([source, initial], body)
    target, axes = tosa.broadcast_to(fill, (size,)), SliceAxes((), (0,), (0,), chosen.rank)
    return tosa.reshape(_scattered(call, body, [target], chosen, [updates], axes)[0], x.shape)
