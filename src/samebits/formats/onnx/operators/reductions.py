"""Reductions, and other operators that walk along an axis."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from samebits import tosa
from samebits.formats.onnx.registry import reads
from samebits.formats.ops import arithmetic, arrays, reductions
from samebits.formats.ops.arithmetic import in_floats, sum_of, unary
from samebits.formats.ops.operands import constant_integer, constant_integers, normalized_axis
from samebits.ir import DType, Shape, Value
from samebits.ir.sizes import is_zero

_REDUCTIONS: dict[str, Callable[[Value, Shape], Value]] = {
    "Sum": sum_of,
    "Mean": arithmetic.mean_of,
    "Prod": partial(tosa.reduce, "PRODUCT"),
    "Max": partial(reductions.extreme, "MAX"),
    "Min": partial(reductions.extreme, "MIN"),
    "SumSquare": arithmetic.sum_of_squares,
    "L1": lambda x, axes: sum_of(unary("abs", x), axes),
    "L2": lambda x, axes: in_floats(lambda x: arithmetic.l2_norm(x, axes), x),
    "LogSum": lambda x, axes: in_floats(lambda x: unary("log", sum_of(x, axes)), x),
    "LogSumExp": lambda x, axes: in_floats(lambda x: reductions.log_sum_exp(x, axes), x),
}


def _reduce(
    function: Callable[[Value, Shape], Value],
    x: Value,
    axes_operand: Value | None = None,
    *,
    axes: Shape = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    if axes_operand is not None:
        axes = constant_integers(axes_operand, "axes")
    if not axes and not noop_with_empty_axes:
        axes = tuple(range(x.rank))
    reduced = tuple(sorted({normalized_axis(axis, x.rank) for axis in axes}))
    y = function(x, reduced)
    return y if keepdims else arrays.squeeze(y, reduced)


for _name, _function in _REDUCTIONS.items():
    reads(f"Reduce{_name}")(partial(_reduce, _function))


def _position(
    find: Callable[[Value, int], Value],
    x: Value,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Value:
    axis = normalized_axis(axis, x.rank)
    if any(map(is_zero, others := arrays.without_axis(x.shape, axis))):
        found = arrays.zeros(others, DType.INT64)
    elif select_last_index:
        found = tosa.sub(x.shape[axis] - 1, find(tosa.Reverse(axis)(x), axis))
    else:
        found = find(x, axis)
    found = tosa.cast(found, DType.INT64)
    return arrays.expand_dims(found, axis) if keepdims else found


reads("ArgMax")(partial(_position, lambda x, axis: tosa.ArgMax(axis)(x)))
reads("ArgMin")(partial(_position, reductions.arg_min))


@reads("TopK")
def top_k_1(x: Value, *, k: int, axis: int = -1, largest: int = 1) -> list[Value]:
    return reductions.top_k(x, k, normalized_axis(axis, x.rank), largest != 0)


@reads("TopK", since=10)
def top_k_10(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """`sorted=0` allows any order, so the results are always sorted."""
    return top_k_1(x, k=constant_integer(k, "k"), axis=axis, largest=largest)


def _cumulative(
    run: Callable[[Value, int], Value],
    identity: int,
    x: Value,
    axis_operand: Value,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Value:
    axis = normalized_axis(constant_integer(axis_operand, "an axis"), x.rank)
    return reductions.cumulative(
        lambda x: run(x, axis), x, axis, exclusive != 0, reverse != 0, identity
    )


reads("CumSum")(partial(_cumulative, lambda x, axis: tosa.CumSum(axis)(x), 0))
reads("CumProd")(partial(_cumulative, reductions.running_product, 1))
