"""Gathers, scatters and NumPy's advanced indexing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from samebits import tosa
from samebits.errors import support
from samebits.formats.ops import arrays, checks, counted
from samebits.formats.ops.arithmetic import add, binary, mul
from samebits.formats.ops.operands import chosen
from samebits.formats.ops.reductions import for_type
from samebits.formats.pytorch.operators import shapes
from samebits.formats.pytorch.operators.pointwise import promoted
from samebits.formats.pytorch.registry import Operand, as_type, axis_of, reads
from samebits.formats.staging import staged
from samebits.ir import DType, Shape, Value, constant
from samebits.layers.arranging import take
from samebits.tosa.reduction import Reduction

Indices = Sequence[Value | None]
_REDUCTIONS: dict[str, Reduction] = {
    "sum": "SUM",
    "add": "SUM",
    "prod": "PRODUCT",
    "multiply": "PRODUCT",
    "amax": "MAX",
    "amin": "MIN",
}


def _reduction(x: Value, name: str | None) -> Reduction | None:
    return for_type(chosen(_REDUCTIONS, "the reduction", name), x.dtype) if name else None


@reads("embedding")
def embedding(
    weight: Value, /, indices: Value, padding_idx: int = -1, sparse: bool = False
) -> Value:
    """`padding_idx` and `sparse` concern only the gradient."""
    return arrays.gather(weight, checks.indices(indices, weight.shape[0]), 0)


@reads("index_select")
def index_select(x: Value, /, dim: int, index: Value) -> Value:
    return arrays.gather(x, checks.indices(shapes.flatten(index), x.shape[dim]), axis_of(x, dim))


@reads("gather")
def gather(x: Value, /, dim: int, index: Value) -> Value:
    return arrays.gather_elements(x, checks.indices(index, x.shape[dim]), axis_of(x, dim))


@reads("take_along_dim")
def take_along_dim(x: Value, /, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return gather(shapes.flatten(x), 0, shapes.flatten(indices))
    axis = axis_of(x, dim)
    common = arrays.broadcast_shapes(*(arrays.with_size(y.shape, axis, 1) for y in (x, indices)))
    x, indices = (
        tosa.broadcast_to(y, arrays.with_size(common, axis, y.shape[axis])) for y in (x, indices)
    )
    return arrays.gather_elements(x, checks.indices(indices, x.shape[axis], from_end=True), axis)


@reads("scatter scatter_reduce")
def scatter(
    x: Value,
    /,
    dim: int,
    index: Value,
    src: Value | None = None,
    value: float = 0,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if src:
        updates = tosa.Slice((0,) * src.rank, index.shape)(src) if src.shape != index.shape else src
    else:
        updates = tosa.broadcast_to(as_type(value, x.dtype), index.shape)
    index, axis = checks.indices(index, x.shape[dim]), axis_of(x, dim)
    reduction = _reduction(x, reduce)
    if not include_self:  # an extreme can start from any of its candidates
        start = {"SUM": 0, "PRODUCT": 1}.get(reduction or "")
        x = scatter(x, dim, index, updates if start is None else None, start or 0)
    return arrays.scatter_elements(x, index, updates, axis, reduction)


reads("scatter_add")(lambda x, dim, index, src: scatter(x, dim, index, src, reduce="add"))


@reads("nonzero")
def nonzero(x: Value, /) -> Value:
    with staged(False):  # so the count must be a constant
        found = counted.non_zero(x, 1)
    assert isinstance(found, Value)
    return found


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.UINT8)


class _Indexed(NamedTuple):
    """`x` is transposed by `perm`, so that the axes from `start` to `end` are the indexed ones."""

    x: Value
    perm: Shape
    start: int
    end: int
    offsets: Value

    @property
    def shape(self) -> Shape:
        return (*self.x.shape[: self.start], *self.offsets.shape, *self.x.shape[self.end :])


def _indexed(x: Value, indices: Indices) -> _Indexed:
    """Indexed axes that are apart move to the front, as in NumPy."""
    each: list[Value | None] = []
    for index in indices:
        each += shapes.unbind(nonzero(index), 1) if index and _is_mask(index) else [index]
    given = {axis: index for axis, index in enumerate(each) if index}
    axes, perm = list(given), tuple(range(x.rank))
    if axes[-1] - axes[0] >= len(axes):
        perm = (*axes, *(axis for axis in perm if axis not in axes))
    offsets = None
    for axis, index in given.items():
        size = x.shape[axis]
        index = checks.indices(index, size, from_end=True)
        if len(given) > 1:
            index = arrays.from_start(tosa.cast(index, DType.INT32), size)
        offsets = tosa.add(tosa.mul(offsets, size), index) if offsets else index
    assert offsets
    start = perm.index(axes[0])
    return _Indexed(tosa.transpose(x, perm), perm, start, start + len(axes), offsets)


@reads("index.Tensor _unsafe_index")
def index(x: Value, /, indices: Indices) -> Value:
    found = _indexed(x, indices)
    rows = shapes.flatten(found.x, found.start, found.end - 1)
    if found.end - found.start > 1:  # asking whether these offsets make a slice would fix sizes
        return take(rows, found.start, found.offsets)
    return arrays.gather(rows, found.offsets, found.start)


@reads("masked_select")
def masked_select(x: Value, /, mask: Value) -> Value:
    x, mask = shapes.broadcast_tensors([x, mask])
    return index(x, [mask])


@reads("index_put _unsafe_index_put")
def index_put(x: Value, /, indices: Indices, values: Value, accumulate: bool = False) -> Value:
    values, (*skipped, last) = as_type(values, x.dtype), indices
    if last and _is_mask(last) and not any(skipped):
        # The same values for every position need no count of the positions.
        rest = x.rank - len(skipped) - last.rank
        if math.prod(values.shape[: max(values.rank - rest, 0)]) == 1:
            mask = tosa.reshape(tosa.cast(last, DType.BOOL), (*last.shape, *[1] * rest))
            values = arrays.squeeze(values, range(values.rank - rest))
            return tosa.select(mask, add(x, values) if accumulate else values, x)
    found = _indexed(x, indices)
    shape, count = found.x.shape, found.offsets.type.size
    outer, size, inner = map(
        math.prod, (shape[: found.start], shape[found.start : found.end], shape[found.end :])
    )
    values = arrays.squeeze(values, range(values.rank - len(found.shape)))
    updates = tosa.reshape(tosa.broadcast_to(values, found.shape), (outer, count, inner))
    offsets = tosa.reshape(tosa.cast(found.offsets, DType.INT32), (1, count))
    offsets = arrays.from_start(offsets, size)
    rows = tosa.Scatter(_reduction(x, "add" if accumulate else None))(
        tosa.reshape(found.x, (outer, size, inner)),
        tosa.broadcast_to(offsets, (outer, count)),
        updates,
    )
    return tosa.transpose(tosa.reshape(rows, shape), tosa.inverse(found.perm))


def _along(x: Value, dim: int, index: Value) -> Indices:
    return [*[None] * axis_of(x, dim), checks.indices(shapes.flatten(index), x.shape[dim])]


reads("index_copy")(lambda x, dim, index, source: index_put(x, _along(x, dim, index), source))


@reads("index_add")
def index_add(x: Value, /, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    return index_put(x, _along(x, dim, index), source if alpha == 1 else mul(source, alpha), True)


@reads("index_fill")
def index_fill(x: Value, /, dim: int, index: Value, value: Operand) -> Value:
    return index_put(x, [*[None] * axis_of(x, dim), index], as_type(value, x.dtype))


@reads("masked_scatter")
def masked_scatter(x: Value, /, mask: Value, source: Value) -> Value:
    x, mask = shapes.broadcast_tensors([x, mask])
    counts = tosa.CumSum(0)(tosa.cast(shapes.flatten(mask), DType.INT32))
    counts = checks.at_most(counts, source.type.size, "the number of masked elements")
    at = binary("maximum", tosa.sub(counts, 1), 0)
    return tosa.select(mask, tosa.reshape(arrays.gather(shapes.flatten(source), at, 0), x.shape), x)


@reads("one_hot")
def one_hot(x: Value, /, dtype: DType, num_classes: int = -1) -> Value:
    support(num_classes >= 0, "a number of classes that the data decides")
    on, off = constant(1, dtype), constant(0, dtype)
    return arrays.one_hot(checks.indices(x, num_classes), num_classes, on, off, x.rank)


def _count_below(x: Operand, boundaries: Value, right: bool) -> Value:
    values, edges = promoted(x, boundaries)
    edges = arrays.expand_dims(edges, edges.rank - 1) if edges.rank > 1 else edges
    above = (tosa.greater if right else tosa.greater_equal)(edges, shapes.unsqueeze(values, -1))
    below = tosa.cast(tosa.logical_not(above), DType.INT32)  # a NaN comes last
    return arrays.squeeze(tosa.reduce("SUM", below, (values.rank,)), [values.rank])


@reads("bucketize")
def bucketize(
    x: Operand, /, boundaries: Value, out_int32: bool = False, right: bool = False
) -> Value:
    return _count_below(x, boundaries, right)


@reads("searchsorted")
def searchsorted(
    boundaries: Value,
    /,
    self: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Value:
    return _count_below(self, boundaries, right or side == "right")
