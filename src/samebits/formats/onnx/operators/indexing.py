"""Gathers and scatters."""

from __future__ import annotations

from samebits import tosa
from samebits.errors import require
from samebits.formats.onnx.registry import Context, keeps_scales, reads
from samebits.formats.ops import arrays, checks
from samebits.formats.ops.arithmetic import binary
from samebits.formats.ops.operands import check_choice, chosen, normalized_axis, size_value
from samebits.formats.ops.reductions import for_type
from samebits.ir import DType, Value
from samebits.ir.sizes import as_size
from samebits.layers.arranging import positions_along
from samebits.tosa.reduction import Reduction

_REDUCTIONS: dict[str, Reduction] = {"add": "SUM", "mul": "PRODUCT", "max": "MAX", "min": "MIN"}


def _reduction(x: Value, name: str) -> Reduction | None:
    return None if name == "none" else for_type(chosen(_REDUCTIONS, "reduction", name), x.dtype)


def _along(x: Value, indices: Value, axis: int) -> tuple[Value, int]:
    """The checked indices, and their axis from zero up."""
    axis = normalized_axis(axis, x.rank)
    return checks.indices(indices, x.shape[axis], from_end=True), axis


@reads("Gather")
@keeps_scales
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return arrays.gather(x, *_along(x, indices, axis))


@reads("GatherElements")
@keeps_scales
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return arrays.gather_elements(x, *_along(x, indices, axis))


@reads("GatherND", "com.microsoft.GatherND")
@keeps_scales
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    indices = checks.coordinates(indices, x.shape[batch_dims:], from_end=True)
    return arrays.gather_nd(x, indices, batch_dims)


@reads("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    indices, axis = _along(x, indices, axis)
    return arrays.scatter_elements(x, indices, updates, axis, _reduction(x, reduction))


@reads("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    indices = checks.coordinates(indices, x.shape, from_end=True)
    return arrays.scatter_nd(x, indices, updates, _reduction(x, reduction))


@reads("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    check_choice("mode", mode, "linear", "circular")
    axis = normalized_axis(axis, cache.rank)
    positions = positions_along(axis, cache.rank, update.shape[axis], DType.INT64)
    if starts is not None:
        if mode == "circular":
            starts = checks.at_least(starts, 0, "a write index")
        else:
            room = cache.shape[axis] - update.shape[axis]
            starts = checks.within(starts, 0, room, "a write index")
        positions = tosa.add(positions, tosa.reshape(starts, (-1, *[1] * (cache.rank - 1))))
    if mode == "circular":
        positions = binary("floor_mod", positions, cache.shape[axis])
    return arrays.scatter_elements(cache, tosa.broadcast_to(positions, update.shape), update, axis)


@reads("OneHot")
def one_hot(
    indices: Value, depth: Value, values: Value, *, context: Context, axis: int = -1
) -> Value:
    require(values.shape == (2,), "the values must be a pair")
    count = as_size(size_value(depth, "a depth").item())
    whole = arrays.truncating_cast(indices, DType.INT64)
    if context.opset >= 11:
        whole = arrays.from_start(whole, count)
    off, on = (tosa.slice_axis(values, 0, at, at + 1) for at in (0, 1))
    return arrays.one_hot(whole, count, on, off, normalized_axis(axis, indices.rank + 1))


@reads("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    require({batch_axis, time_axis} == {0, 1} and x.rank >= 2, "the axes must be 0 and 1")
    lengths = checks.within(lengths, 0, x.shape[time_axis], "a sequence length")
    y = arrays.reverse_sequence(arrays.move_axis(x, time_axis, 0), lengths)
    return arrays.move_axis(y, 0, time_axis)
