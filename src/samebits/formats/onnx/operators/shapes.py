"""Constants, and operators that rearrange elements."""

from __future__ import annotations

import itertools
import math

from samebits import tosa
from samebits.errors import require
from samebits.formats.model import known, normalized_axis
from samebits.formats.onnx.registry import Context, reads
from samebits.ir import Shape, Value


@reads("Constant")
def constant_node(*, value: Value) -> Value:
    return value


@reads("Identity")
def identity(x: Value) -> Value:
    return x


@reads("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = known(shape, "a shape").ravel().tolist()
    if not allowzero:
        require(0 not in sizes[x.rank :], "a size of 0 copies an axis that does not exist")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return tosa.reshape(x, sizes)


@reads("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} does not exist")
    return tosa.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@reads("Transpose")
def transpose(x: Value, *, perm: Shape = ()) -> Value:
    return tosa.transpose(x, perm or reversed(range(x.rank)))


@reads("Concat")
def concat(first: Value, *others: Value, axis: int) -> Value:
    parts = [first, *others]
    if len({part.quantization for part in parts}) > 1:
        parts = [tosa.annotate(part, None) for part in parts]
    return tosa.concat(parts, normalized_axis(axis, first.rank))


@reads("Split")
def split_node(
    x: Value,
    sizes: Value | None = None,
    *,
    context: Context,
    axis: int = 0,
    num_outputs: int | None = None,
    split: Shape = (),
) -> list[Value]:
    axis = normalized_axis(axis, x.rank)
    length, count = x.shape[axis], num_outputs or context.outputs
    if sizes is not None:
        split = tuple(known(sizes, "sizes").ravel().tolist())
    if not split:
        each = -(-length // count)
        split = tuple(max(min(each, length - each * part), 0) for part in range(count))
    require(sum(split) == length, f"the parts {list(split)} do not add up to {length}")
    edges = itertools.pairwise(itertools.accumulate(split, initial=0))
    return [tosa.slice_axis(x, axis, start, stop) for start, stop in edges]
