"""Reductions, and other operators that walk along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from samebits import tosa
from samebits.errors import support
from samebits.formats.ops import arithmetic, arrays, reductions
from samebits.formats.ops.activations import log_softmax, softmax
from samebits.formats.ops.arithmetic import binary, div, mul, sub, sum_of, unary, widened
from samebits.formats.ops.normalization import moments
from samebits.formats.ops.operands import normalized_axis
from samebits.formats.pytorch.operators import shapes
from samebits.formats.pytorch.registry import (
    Sizes,
    as_type,
    axis_of,
    computing_type,
    reads,
    unrolled,
)
from samebits.ir import DType, Shape, Value
from samebits.tosa.reduction import Reduction

Dims = int | Sizes | None
Reducer = Callable[[Value, Shape], Value]
AlongAxis = Callable[[Value, int], Value]


def _axes(x: Value, dim: Dims) -> Shape:
    """No axes mean all."""
    dims = dim if isinstance(dim, Sequence) else [] if dim is None else [dim]
    return tuple(sorted(axis_of(x, at) for at in dims or range(x.rank))) if x.rank else ()


def _reduced(
    function: Reducer, x: Value, /, dtype: DType, dim: Dims = None, keepdim: bool = False
) -> Value:
    y = function(as_type(x, computing_type(dtype)), axes := _axes(x, dim))
    return y if keepdim else arrays.squeeze(y, axes)


_REDUCERS: dict[str, Reducer] = {
    "sum": sum_of,
    "mean": arithmetic.mean_of,
    "prod": partial(tosa.reduce, "PRODUCT"),
    "logsumexp special_logsumexp": reductions.log_sum_exp,
    "amax max.default": partial(reductions.extreme, "MAX"),
    "amin min.default": partial(reductions.extreme, "MIN"),
}
for _names, _reducer in _REDUCERS.items():
    reads(_names)(partial(_reduced, _reducer))


def _logical(kind: Reduction, x: Value, /, dim: Dims = None, keepdim: bool = False) -> Value:
    truth, reducer = tosa.cast(x, DType.BOOL), partial(tosa.reduce, kind)
    return truth if dim == [] else _reduced(reducer, truth, DType.BOOL, dim, keepdim)


reads("any")(partial(_logical, "ANY"))
reads("all")(partial(_logical, "ALL"))
reads("count_nonzero")(
    lambda x, dtype, dim=None: _reduced(sum_of, tosa.cast(x, DType.BOOL), dtype, dim)
)


def _position(largest: bool, x: Value, /, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first of equal elements."""
    x = tosa.cast(x, DType.INT8) if x.dtype is DType.BOOL else x
    rows, axis = (shapes.flatten(x), 0) if dim is None or not x.rank else (x, axis_of(x, dim))
    found = tosa.ArgMax(axis)(rows) if largest else reductions.arg_min(rows, axis)
    kept = (1 if at in _axes(x, dim) else size for at, size in enumerate(x.shape))
    return tosa.reshape(found, kept) if keepdim else found


def _extreme(largest: bool, x: Value, /, dim: int, keepdim: bool = False) -> list[Value]:
    reducer = partial(reductions.extreme, "MAX" if largest else "MIN")
    values = _reduced(reducer, x, x.dtype, dim, keepdim)
    return [values, _position(largest, x, dim, keepdim)]


for _name, _largest in (("max", True), ("min", False)):
    reads(f"arg{_name}")(partial(_position, _largest))
    reads(f"{_name}.dim")(partial(_extreme, _largest))


def _spread(
    is_root: bool,
    x: Value,
    /,
    dim: Dims = None,
    unbiased: bool = True,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Value]:
    """The variance or the standard deviation, and the mean."""
    mean, _, variance = moments(widened(x), axes := _axes(x, dim))
    if correction := int(unbiased) if correction is None else correction:
        count = as_type(math.prod(x.shape[axis] for axis in axes), variance.dtype)
        variance = mul(variance, div(count, arithmetic.maximum(sub(count, correction), 0)))
    results = unary("sqrt", variance) if is_root else variance, mean
    return [y if keepdim else arrays.squeeze(y, axes) for y in results]


reads("var var_mean")(partial(_spread, False))
reads("std std_mean")(partial(_spread, True))


def norm_of(order: float, x: Value, axes: Shape) -> Value:
    if order == 2:
        return arithmetic.l2_norm(x, axes)
    if order == 0:
        return sum_of(tosa.cast(tosa.cast(x, DType.BOOL), x.dtype), axes)
    size = unary("abs", x)
    if math.isinf(order):
        return tosa.reduce("MAX" if order > 0 else "MIN", size, axes)
    if order == 1:
        return sum_of(size, axes)
    return binary("pow", sum_of(binary("pow", size, order), axes), 1 / order)


@reads("linalg_vector_norm")
def vector_norm(
    x: Value, /, dtype: DType, ord: float = 2, dim: Dims = None, keepdim: bool = False
) -> Value:
    return _reduced(partial(norm_of, ord), x, dtype, dim, keepdim)


@reads("norm frobenius_norm")
def norm(
    x: Value, /, dtype: DType, p: float | None = 2, dim: Dims = None, keepdim: bool = False
) -> Value:
    return vector_norm(x, dtype, 2 if p is None else p, dim, keepdim)


@reads("linalg_norm")
def linalg_norm(
    x: Value,
    /,
    dtype: DType,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
) -> Value:
    order = None if ord == "fro" else ord
    support(order is None or len(_axes(x, dim)) == 1, f"the matrix norm {ord!r}")
    return norm(x, dtype, None if order is None else float(order), dim, keepdim)


def _normalized(
    function: AlongAxis, x: Value, /, dim: int, dtype: DType, half_to_float: bool = False
) -> Value:
    rows = as_type(x if x.rank else shapes.flatten(x), computing_type(dtype))
    return tosa.reshape(function(rows, axis_of(x, dim)), x.shape)


reads("softmax _softmax special_softmax")(partial(_normalized, softmax))
reads("log_softmax _log_softmax special_log_softmax")(partial(_normalized, log_softmax))


@reads("_safe_softmax")
def safe_softmax(x: Value, /, dim: int, dtype: DType) -> Value:
    """A row of minus infinity gives zeros."""
    is_blind = tosa.equal(tosa.Reduce("MAX", axis_of(x, dim))(x), -math.inf)
    return tosa.select(is_blind, 0, _normalized(softmax, x, dim, dtype))


def _running(function: AlongAxis, x: Value, /, dim: int, dtype: DType) -> Value:
    y = as_type(x, computing_type(dtype))
    return function(y, axis_of(x, dim)) if x.rank else y


reads("cumsum")(partial(_running, lambda x, axis: tosa.CumSum(axis)(x)))
reads("cumprod")(partial(_running, reductions.running_product))


@reads("diff")
def diff(
    x: Value,
    /,
    dtype: DType,
    n: int = 1,
    dim: int = -1,
    prepend: Value | None = None,
    append: Value | None = None,
) -> Value:
    y = shapes.cat([part for part in (prepend, x, append) if part], dtype, dim)
    for _ in unrolled(min(n, y.shape[dim])):
        later, earlier = shapes.sliced(y, dim, 1), shapes.sliced(y, dim, 0, -1)
        y = tosa.logical_xor(later, earlier) if dtype is DType.BOOL else sub(later, earlier)
    return y


@reads("topk")
def topk(
    x: Value, /, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    """PyTorch leaves the order of equal elements open. Here the earlier comes first."""
    keys = tosa.cast(x, DType.INT8) if x.dtype is DType.BOOL else x
    return reductions.top_k(keys, k, normalized_axis(dim, x.rank), largest)


@reads("sort")
def sort(
    x: Value, /, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Value]:
    return topk(x, x.shape[dim], dim, descending)


@reads("argsort")
def argsort(x: Value, /, dim: int = -1, descending: bool = False, stable: bool = False) -> Value:
    return sort(x, dim, descending)[1]
