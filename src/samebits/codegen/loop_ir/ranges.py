"""Range analysis of a kernel's expressions, and the simplifications that it proves safe."""

from __future__ import annotations

import functools
import math

import numpy as np

from samebits.codegen.loop_ir.index import Index
from samebits.codegen.loop_ir.loops import Buffer, Load, LocalVariable
from samebits.ir import Array, DType
from samebits.ir.sizes import bounds, surely_le, varies
from samebits.numerics.evaluate import evaluate
from samebits.numerics.ranges import Range, primitive_range
from samebits.numerics.scalar import Expr, const, postorder, transform

_ROUNDING_SLACK = 2.0**-10  # covers the rounding of any float type, float16 included
_MAX_SCANNED = 1 << 16  # elements. Larger constants are weights, whose range is seldom of use
_OPAQUE = ("constant", "leaf", "vector", "shuffle", "gather", "call")
_range_of_type = functools.cache(Range.of)


def _range_of_index(index: Index) -> Range[float]:
    if not varies(index.low, index.high):
        return Range(int(index.low), int(index.high))
    floor = 0 if surely_le(0, index.low) else DType.INT32.min
    ceiling = -1 if surely_le(index.high, -1) else DType.INT32.max
    return Range(max(bounds(index.low)[0], floor), min(bounds(index.high)[1], ceiling))


class Ranges:
    """Remembers the range of each expression that it has seen."""

    def __init__(self) -> None:
        self._known: dict[Expr, Range[float]] = {}
        self._simplified: dict[Expr, Expr] = {}
        self._of_data: dict[int, Range[float]] = {}  # by `id`: `_known` keeps the arrays alive

    def __getitem__(self, root: Expr) -> Range[float]:
        if root not in self._known:
            for expr in postorder([root], self._known):
                self._known[expr] = self._range(expr)
        return self._known[root]

    def _range(self, expr: Expr) -> Range[float]:
        args, anything = [self._known[arg] for arg in expr.args], _range_of_type(expr.dtype)
        match expr.op, expr.value:
            case "constant", np.generic() as number:
                return anything if math.isnan(n := number.item()) else Range(n, n)
            case (("constant" | "lookup"), np.ndarray() as data):
                return self._range_of_data(data)
            case "leaf", Load(Buffer(data=np.ndarray() as data)) if data.dtype == expr.dtype.numpy:
                return self._range_of_data(data) if expr.lanes == 1 else anything
            case "leaf", Index() as index:
                return _range_of_index(index)
            case "leaf", LocalVariable(bounds=(low, high)):
                return Range(low, high)
            case "flush", _:
                return Range.union(args[0], Range(0, 0))
            case "select", _:
                return self._range_of_select(*expr.args)
        if (exact := primitive_range(expr.op, expr.dtype, args)) is None:
            return anything
        if not expr.dtype.is_float:
            found = Range(math.trunc(exact.low), math.trunc(exact.high))
            return found if found.fits(expr.dtype) else anything
        slack = exact.magnitude * _ROUNDING_SLACK + float(expr.dtype.limits.tiny)
        finite = exact.magnitude + slack < float(expr.dtype.limits.max)
        return Range(exact.low - slack, exact.high + slack) if finite else anything

    def _range_of_data(self, data: Array) -> Range[float]:
        if id(data) not in self._of_data:
            usable = 0 < data.size <= _MAX_SCANNED and not np.isnan(data).any()
            found = (
                Range(data.min().item(), data.max().item())
                if usable
                else Range.of(DType.of(data.dtype))
            )
            self._of_data[id(data)] = found
        return self._of_data[id(data)]

    def _range_of_select(self, condition: Expr, then: Expr, otherwise: Expr) -> Range[float]:
        a, b = self._known[then], self._known[otherwise]
        if condition.op == "not" and condition.args[0].args == (otherwise, otherwise):
            b = b._replace(nan=b.nan and condition.args[0].op != "eq")
        elif condition.op == "lt" and condition.args[0] is otherwise:  # a lower clamp
            if not (bound := self._known[condition.args[1]]).nan:
                b = b._replace(low=max(b.low, bound.low), high=max(b.high, bound.low))
        elif condition.op == "lt" and condition.args[1] is otherwise:  # an upper clamp
            if not (bound := self._known[condition.args[0]]).nan:
                b = b._replace(low=min(b.low, bound.high), high=min(b.high, bound.high))
        return Range.union(a, b)

    def simplify(self, root: Expr) -> Expr:
        return transform(root, self._simpler, self._simplified) if root.args else root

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
            case "add" | "sub" | "shl" | "shr" | "or" | "xor" if exact and b.ends == (0, 0):
                return first
            case "flush" if a.low >= b.high or a.high <= -b.high:
                return first
            case "mul" if exact and b.ends == (1, 1):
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
        """The result of a comparison, if the ranges of its operands decide it."""
        if expr.op not in ("eq", "lt", "le"):
            return None
        a, b = (self[arg] for arg in expr.args)
        if a.low > b.high or (expr.op == "lt" and a.low >= b.high):
            return False
        if expr.op == "eq":
            return True if expr.args[0] is expr.args[1] and not a.nan else None
        holds = a.high < b.low or (expr.op == "le" and a.high <= b.low)
        return True if holds and not (a.nan or b.nan) else None
