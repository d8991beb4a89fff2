"""Writing any elementwise operator, from the primitives in its `numerics.scalar` expression."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from samebits import tosa
from samebits.errors import support
from samebits.ir import Array, DType, Value, constant
from samebits.numerics.evaluate import compute
from samebits.numerics.scalar import Expr, leaf, postorder


def widest(dtype: DType) -> DType:
    """The type with arithmetic kernels that holds every value of `dtype`."""
    if not dtype.is_integer or dtype is DType.UINT64:
        return dtype
    return DType.INT32 if dtype.max <= DType.INT32.max else DType.INT64


def has_plain_meaning(op: tosa.Elementwise, x: Value) -> bool:
    """Whether the operator has no shift, saturation or NaN mode, which a format's own lacks."""
    if isinstance(op, tosa.Negate):
        return x.dtype not in (DType.INT8, DType.INT16)
    return not getattr(op, "shift", 0) and not getattr(op, "ignore_nan", False)


def times(a: Value, b: Value) -> Value:
    return tosa.cast(tosa.mul(a, b), a.dtype)


def _leading_zeros(x: Value) -> Value:
    """How many powers of two lie above `x`."""
    powers = constant([1 << bit for bit in range(x.dtype.bits - x.dtype.is_signed)], x.dtype)
    above = tosa.cast(tosa.greater(powers, tosa.reshape(x, (-1, 1))), DType.INT32)
    count = tosa.cast(tosa.reshape(tosa.Reduce("SUM", 1)(above), x.shape), x.dtype)
    return tosa.select(tosa.greater(0, x), 0, tosa.add(count, int(x.dtype.is_signed)))


def negated(x: Value) -> Value:
    return tosa.negate(x) if x.dtype.is_float else tosa.sub(0, x)


def _absolute(x: Value) -> Value:
    if x.dtype.is_float:
        return tosa.absolute(x)
    return tosa.maximum(x, negated(x)) if x.dtype.is_signed else x


_AS_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": tosa.add,
    "sub": tosa.sub,
    "mul": times,
    "neg": negated,
    "abs": _absolute,
    "min": tosa.minimum,
    "max": tosa.maximum,
    "fma": tosa.fma,
    "sqrt": tosa.sqrt,
    "floor": tosa.floor,
    "ceil": tosa.ceil,
    "rint": tosa.rint,
    "clz": _leading_zeros,
    "eq": tosa.equal,
    "lt": lambda a, b: tosa.greater(b, a),
    "le": lambda a, b: tosa.greater_equal(b, a),
    "select": tosa.select,
}
"""The primitives that become operators which every writer has a rule for."""


@dataclass(frozen=True)
class Primitives:
    """How a format spells the primitives that formats differ in.

    `cast` is as in C: integers wrap, and floats are truncated. `others` has division, the bit
    operations and the shifts.
    """

    format: str
    cast: Callable[[Value, DType], Value]
    bitcast: Callable[[Value, DType], Value]
    lookup: Callable[[Array, Value], Value]
    others: Mapping[str, Callable[..., Value]]

    def spelled_out(self, function: Callable[..., Expr], *operands: Value) -> Value:
        """`function` of each element, with one operator or a few for each primitive in it."""
        root = function(*(leaf(x, x.dtype) for x in operands))
        values: dict[Expr, Value] = {}
        for expr in postorder([root]):
            values[expr] = self._primitive(expr, [values[arg] for arg in expr.args])
        return values[root]

    def _primitive(self, expr: Expr, operands: list[Value]) -> Value:
        if expr.op == "leaf":
            return self.cast(expr.value, expr.dtype)
        if expr.op == "constant":
            return constant(expr.value, expr.dtype)
        if all(x.data is not None for x in operands):
            arrays = [x.data for x in operands if x.data is not None]
            return constant(compute(lambda *args: replace(expr, args=args), *arrays), expr.dtype)
        match expr.op:
            case "cast":
                return self.cast(operands[0], expr.dtype)
            case "bitcast":
                return self.bitcast(operands[0], expr.dtype)
            case "lookup":
                return self.lookup(expr.value, operands[0])
        known = {**_AS_OPERATORS, **self.others}
        support(expr.op in known, f"the primitive {expr.op} in {self.format}")
        return known[expr.op](*operands)
