"""Short spellings of the layers that many operators are made of."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from numpy.typing import ArrayLike

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.ops.arrays import truncating_cast
from samebits.formats.ops.operands import normalized_axis
from samebits.ir import DType, Shape, Value, constant

T = TypeVar("T")

_NOT_IN_FLOAT64 = ("atan2", "cos", "erf", "gelu", "sin")


def binary(function: str, a: Value | ArrayLike, b: Value | ArrayLike) -> Value:
    """A number or an array takes the type of the other operand."""
    dtype = next(x.dtype for x in (a, b) if isinstance(x, Value))
    _check_type(function, dtype)
    return layers.binary(
        function, *(x if isinstance(x, Value) else constant(x, dtype) for x in (a, b))
    )


add, sub, mul, div = (partial(binary, name) for name in ("add", "sub", "mul", "div"))
maximum, minimum = partial(binary, "maximum"), partial(binary, "minimum")


def unary(function: str, x: Value, /, *parameters: float) -> Value:
    _check_type(function, x.dtype)
    return layers.Unary(function, parameters)(x)


def _check_type(function: str, dtype: DType) -> None:
    """Lowering would refuse these too, but only one at a time."""
    support(dtype is not DType.FLOAT64 or function not in _NOT_IN_FLOAT64, "float64 operands")


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else mul(x, factor)


def clip(x: Value, low: float, high: float) -> Value:
    return layers.Clip(activation=layers.Bounds(low, high))(x)


def widened(x: Value) -> Value:
    """Operators of several steps compute float16 in float32, and round only their results."""
    return tosa.cast(x, DType.FLOAT32) if x.dtype is DType.FLOAT16 else x


def in_floats(function: Callable[[Value], Value], x: Value) -> Value:
    """For the few operators that ONNX allows on integers, although they need fractions."""
    real = widened(x) if x.dtype.is_float else tosa.cast(x, DType.FLOAT64)
    return truncating_cast(function(real), x.dtype)


def pieces(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    length = x.shape[axis]
    require(sum(sizes) == length, f"the parts {list(sizes)} do not add up to {length}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [tosa.slice_axis(x, axis, start, stop) for start, stop in edges]


def normalized_axes(axes: Iterable[int], rank: int) -> Shape:
    found = tuple(normalized_axis(axis, rank) for axis in axes)
    require(len(set(found)) == len(found), f"the axes {list(found)} repeat")
    return found


def chosen(options: Mapping[str, T], attribute: str, choice: str) -> T:
    support(choice in options, f"{attribute} {choice!r}")
    return options[choice]


def check_choice(attribute: str, choice: str, *options: str) -> None:
    chosen(dict.fromkeys(options), attribute, choice)
