"""Range analysis, and the simplifications that it allows. None of them changes a result."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from samebits.codegen.index import Index
from samebits.codegen.loops import Buffer, Load, LocalVariable
from samebits.ir import Array, DType
from samebits.numerics.evaluate import evaluate
from samebits.numerics.scalar import Expr, const, postorder, transform


class Range(NamedTuple):
    """Inclusive. `nan` says whether a float may also be NaN."""

    low: float
    high: float
    nan: bool = False

    @staticmethod
    def of(dtype: DType) -> Range:
        return Range(-math.inf, math.inf, True) if dtype.is_float else Range(dtype.min, dtype.max)

    def fits(self, dtype: DType) -> bool:
        return dtype.min <= self.low and self.high <= dtype.max

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


# Each of these is monotonic in every operand, so its extremes lie at corners.
_AT_CORNERS: dict[str, Callable[..., float]] = {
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
_ROUNDING_SLACK = 2.0**-10  # covers the rounding of any float type, float16 included
_MAX_SCANNED = 1 << 16  # elements; larger constants are weights, whose range decides nothing
_OPAQUE = ("constant", "leaf", "vector", "shuffle", "call")


class Ranges:
    """Remembers the range of each expression that it has seen."""

    def __init__(self) -> None:
        self._known: dict[Expr, Range] = {}
        self._of_data: dict[int, Range] = {}  # by id; the expressions above keep the arrays alive

    def __getitem__(self, root: Expr) -> Range:
        if root not in self._known:
            if all(arg in self._known for arg in root.args):
                self._known[root] = self._range(root)
            else:
                for expr in postorder([root]):
                    self[expr]
        return self._known[root]

    def _range(self, expr: Expr) -> Range:
        args, anything = [self._known[arg] for arg in expr.args], Range.of(expr.dtype)
        match expr.op, expr.value:
            case (("constant" | "lookup"), np.generic() | np.ndarray() as data):
                return self._range_of_data(data)
            case "leaf", Load(Buffer(data=np.ndarray() as data)) if data.dtype == expr.dtype.numpy:
                return self._range_of_data(data) if expr.lanes == 1 else anything
            case "leaf", Index() as index:
                return Range(index.low, index.high)
            case "leaf", LocalVariable(bounds=(low, high)):
                return Range(low, high)
            case "select", _:
                return self._range_of_select(*expr.args)
            case "and", _ if min(arg.low for arg in args) >= 0 or args[1].low >= 0:
                return Range(0, min(arg.high for arg in args if arg.low >= 0))
            case "clz", _:
                return Range(0, expr.dtype.bits)
        if expr.op not in _AT_CORNERS or any(a.nan or math.isinf(a.magnitude) for a in args):
            return anything
        corners = [_AT_CORNERS[expr.op](*c) for c in itertools.product(*(a[:2] for a in args))]
        least, most = min(corners), max(corners)
        if not expr.dtype.is_float:
            found = Range(math.trunc(least), math.trunc(most))
            return found if found.fits(expr.dtype) else anything
        slack = max(-least, most) * _ROUNDING_SLACK + float(np.finfo(expr.dtype.numpy).tiny)
        finite = max(-least, most) + slack < float(np.finfo(expr.dtype.numpy).max)
        return Range(least - slack, most + slack) if finite else anything

    def _range_of_data(self, data: Array | np.generic) -> Range:
        if id(data) not in self._of_data:
            usable = 0 < data.size <= _MAX_SCANNED and not np.isnan(data).any()
            found = (
                Range(data.min().item(), data.max().item())
                if usable
                else Range.of(DType.of(data.dtype))
            )
            self._of_data[id(data)] = found
        return self._of_data[id(data)]

    def _range_of_select(self, condition: Expr, then: Expr, otherwise: Expr) -> Range:
        a, b = self._known[then], self._known[otherwise]
        if condition.op == "not" and condition.args[0].args == (otherwise, otherwise):
            b = b._replace(nan=b.nan and condition.args[0].op != "eq")
        elif condition.op == "lt" and condition.args[0] is otherwise:  # a lower clamp
            if not (bound := self._known[condition.args[1]]).nan:
                b = b._replace(low=max(b.low, bound.low), high=max(b.high, bound.low))
        elif condition.op == "lt" and condition.args[1] is otherwise:  # an upper clamp
            if not (bound := self._known[condition.args[0]]).nan:
                b = b._replace(low=min(b.low, bound.high), high=min(b.high, bound.high))
        return Range(min(a.low, b.low), max(a.high, b.high), a.nan or b.nan)

    def simplify(self, root: Expr) -> Expr:
        return transform(root, self._simpler)

    def _simpler(self, expr: Expr) -> Expr:
        if expr.op in _OPAQUE:
            return expr
        if all(arg.op == "constant" for arg in expr.args):
            return const(evaluate(expr).flat[0], expr.dtype, expr.lanes)
        if (decided := self._decided(expr)) is not None:
            return const(decided, DType.BOOL, expr.lanes)
        first, last = expr.args[0], expr.args[-1]
        a, b, exact = self[first], self[last], not expr.dtype.is_float
        match expr.op:
            case "select" if first.op == "constant":
                return expr.args[1] if first.value else last
            case "add" | "sub" | "shl" | "shr" | "or" | "xor" if exact and b[:2] == (0, 0):
                return first
            case "mul" if exact and b[:2] == (1, 1):
                return first
            case "and" | "or" if expr.dtype is DType.BOOL and "constant" in (first.op, last.op):
                known, other = (first, last) if first.op == "constant" else (last, first)
                return other if known.value == (expr.op == "and") else known
            case "min" | "max" if a.high <= b.low or b.high <= a.low:
                return first if (a.high <= b.low) == (expr.op == "min") else last
            case "min" | "max" if last.op == "constant" and (wide := self._before_narrowing(first)):
                return self._simpler(wide[0].apply(expr.op, int(last.value))).cast(expr.dtype)
            case "add" | "sub" if (
                exact
                and last.op == "constant"
                and first.op == "add"
                and first.args[1].op == "constant"
            ):
                return self._simpler(
                    first.args[0] + self._simpler(first.args[1].apply(expr.op, last))
                )
            case "cast" if wide := self._before_narrowing(first):
                return wide[0].cast(expr.dtype)
        return expr

    def _before_narrowing(self, expr: Expr) -> list[Expr]:
        """The operand of a cast to a smaller integer type that loses nothing, if `expr` is one."""
        if expr.op != "cast" or not (expr.dtype.is_integer and expr.args[0].dtype.is_signed):
            return []
        (wide,) = expr.args
        return [wide] if wide.dtype.bits > expr.dtype.bits and self[wide].fits(expr.dtype) else []

    def _decided(self, expr: Expr) -> bool | None:
        if expr.op not in ("eq", "lt", "le"):
            return None
        a, b = (self[arg] for arg in expr.args)
        if a.low > b.high or (expr.op == "lt" and a.low >= b.high):
            return False
        if expr.op == "eq":
            return True if expr.args[0] is expr.args[1] and not a.nan else None
        holds = a.high < b.low or (expr.op == "le" and a.high <= b.low)
        return True if holds and not (a.nan or b.nan) else None
