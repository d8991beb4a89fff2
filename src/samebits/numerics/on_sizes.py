"""The scalar language on sizes that vary, for a model's arithmetic on shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from samebits.ir import DType
from samebits.ir.sizes import maximum, minimum
from samebits.numerics.scalar import Expr, postorder


def _truncated(a: int, b: int) -> int:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _truncated,
    "neg": operator.neg,
    "abs": abs,
    "min": minimum,
    "max": maximum,
    "cast": lambda x: x + 0,
    "eq": operator.eq,
    "lt": operator.lt,
    "le": operator.le,
    "select": lambda condition, a, b: a if condition else b,
}
_ON_BOOLS: dict[str, Callable[..., Any]] = {
    **_ON_INTEGERS,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
}


def evaluate_on_sizes(root: Expr) -> int | None:
    """The value of an expression whose leaves hold sizes. Its comparisons may add guards.

    None if it would wrap, or computes with floats. It may end in an exact cast to a float.
    """
    values: dict[Expr, Any] = {}
    for expr in postorder([root]):
        functions = _ON_BOOLS if expr.dtype is DType.BOOL else _ON_INTEGERS
        if expr.dtype.is_float and not (expr is root and expr.op == "cast"):
            return None
        if expr.op in ("constant", "leaf"):
            values[expr] = expr.value.item() if expr.op == "constant" else expr.value
        elif expr.op in functions:
            values[expr] = functions[expr.op](*(values[arg] for arg in expr.args))
            if not _holds_exactly(expr.dtype, values[expr]):
                return None
        else:
            return None
    found: int = values[root]
    return found


def _holds_exactly(dtype: DType, value: int) -> bool:
    if dtype.is_float:
        return abs(value) <= 2 << np.finfo(dtype.numpy).nmant
    return dtype.min <= value <= dtype.max
