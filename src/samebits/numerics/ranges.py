"""Interval arithmetic, shared by the range analyses of tensors and of a kernel's expressions."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from samebits.content import row_slices
from samebits.ir import Array, DType, kind_of

N = TypeVar("N", bound=float, covariant=True)


class Range(NamedTuple, Generic[N]):
    """The numbers from `low` to `high`, inclusive. `nan` says whether a float may also be NaN."""

    low: N
    high: N
    nan: bool = False

    @staticmethod
    def of(dtype: DType) -> Range[Any]:
        return Range(-math.inf, math.inf, True) if dtype.is_float else Range(dtype.min, dtype.max)

    @staticmethod
    def around(numbers: Iterable[float]) -> Range[Any]:
        found = list(numbers)
        return Range(min(found, default=0), max(found, default=0))

    @staticmethod
    def union(*ranges: Range[Any]) -> Range[Any]:
        low, high, _ = Range.around(end for each in ranges for end in each.ends)
        return Range(low, high, any(each.nan for each in ranges))

    @property
    def ends(self) -> tuple[N, N]:
        return self.low, self.high

    @property
    def magnitude(self) -> N:
        return cast(N, max(-self.low, self.high))

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high

    def fits(self, dtype: DType) -> bool:
        return self.within(dtype.min, dtype.max)


def at_corners(function: Callable[..., float], *operands: Range[Any]) -> Range[Any]:
    """The range of a function that is monotonic in each operand: its extremes are at their ends."""
    corners = itertools.product(*(operand.ends for operand in operands))
    return Range.around(itertools.starmap(function, corners))


_MONOTONIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": min,
    "max": max,
    "fma": lambda a, b, c: a * b + c,
    "rint": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "shl": lambda x, n: x << min(max(n, 0), 64),
    "shr": lambda x, n: x >> min(max(n, 0), 64),
    "mul_high": lambda a, b: a * b >> 32,
    "cast": lambda x: x,
}


def primitive_range(op: str, dtype: DType, operands: Sequence[Range[Any]]) -> Range[Any] | None:
    """The range of a scalar primitive before its result wraps or rounds, or None if unknown."""
    if op == "and" and operands[1].low >= 0:  # a mask
        return Range(0, min(x.high for x in operands if x.low >= 0))
    if op == "clz":
        return Range(0, dtype.bits)
    if op not in _MONOTONIC or any(x.nan or math.isinf(x.magnitude) for x in operands):
        return None
    return at_corners(_MONOTONIC[op], *operands)


def dot_product_ranges(weights: Array, low: float, high: float) -> tuple[Array, Array]:
    """The least and the greatest dot product of each `weights[i]` with values in `[low, high]`."""
    wide = np.float64 if kind_of(weights.dtype) == "f" else np.int64
    positive, negative = np.empty((2, len(weights)), wide)
    for part in row_slices(weights):
        rows = (some := weights[part]).reshape(len(some), -1)
        rows = rows.astype(wide, copy=False) if wide is np.float64 else rows
        positive[part], negative[part] = (f(rows, 0).sum(1, wide) for f in (np.maximum, np.minimum))
    return positive * low + negative * high, positive * high + negative * low
