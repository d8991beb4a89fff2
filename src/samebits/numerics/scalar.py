"""The scalar language in which all arithmetic is written once.

NumPy evaluates these expressions and the printers turn them into C and OpenCL. Each primitive has
exactly one result on every target: integers wrap, and floats follow IEEE 754 with ties to even.

The portable float contract is applied here, as an expression is built: "flush" goes around each
float32 operation, so that its result is the same whatever a processor does with denormals.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, Final, Literal, cast

import numpy as np

from samebits.ir import Array, DType
from samebits.ir.floats import is_portable

Primitive = Literal[
    "constant",  # `value` is a NumPy scalar
    "leaf",  # `value` is whatever the consumer binds: an array, a variable, a load
    "add",
    "sub",
    "mul",
    "div",  # integers truncate; never by 0, and never the smallest integer by -1
    "neg",
    "abs",
    "min",  # of integers only: for floats, `minimum` and `maximum` below use "select"
    "max",
    "fma",
    "flush",  # +0 if the magnitude is below the second operand, which is a constant
    "sqrt",
    "floor",
    "ceil",
    "rint",
    "and",
    "or",
    "xor",
    "not",
    "shl",  # the count is below the width, here and for "shr"
    "shr",  # arithmetic on signed types, logical on unsigned ones
    "clz",
    "eq",
    "lt",
    "le",
    "select",
    "cast",  # float to integer truncates, and the value must fit
    "bitcast",
    "lookup",  # `value` is a one-dimensional table, and the index lies inside it
    # Only code generators make the primitives below.
    "mul_high",  # the upper half of the product of two int32
    "vector",  # a vector of its scalar operands, or of one operand repeated
    "shuffle",  # `value` lists the lanes to take from the operands, concatenated
    "gather",  # `value` is a load, and each lane adds its operand to the index
    "call",  # `value` names a function in the target's header
]
Number = bool | int | float | np.generic

LEAST_NORMAL = 2.0**-126
LEAST_PRODUCT = LEAST_NORMAL + 2.0**-149
"""Just under the least normal, x86 rounds up before it would flush, and Arm flushes first."""
LEAST_FACTOR = 2.0**-50
"""A product of two such floats is a multiple of 2^-123, so no sum of products is denormal."""
_ABSORBING = 2.0**-99  # adding a denormal cannot change such a float, nor cancelling make it one
_FLUSHED = "flushed"  # the `value` of an operation whose result is never a denormal or -0


@dataclass(eq=False, slots=True, repr=False)  # a frozen one takes four times as long to make
class Expr:
    """A typed expression. Python numbers mixed into one take the type of the other operand.

    float16 and bfloat16 are only stored, cast to and from float32, and selected.
    `lanes` above one makes a vector, and only code generators do that.
    """

    op: Final[Primitive]
    dtype: Final[DType]
    args: Final[tuple[Expr, ...]] = ()
    value: Final[Any] = None
    lanes: Final[int] = 1

    __array_ufunc__ = None  # a NumPy scalar on the left defers to the reflected operators

    def like(self, other: Operand) -> Expr:
        """`other` as an expression of this type."""
        if not isinstance(other, Expr):
            return const(other, self.dtype, self.lanes)
        assert other.dtype is self.dtype, f"{other.dtype} mixed with {self.dtype}"
        return other

    def apply(self, op: Primitive, *others: Operand, dtype: DType | None = None) -> Expr:
        expr = Expr(op, dtype or self.dtype, (self, *map(self.like, others)), lanes=self.lanes)
        return _without_denormals(expr) if is_portable() else expr

    def __add__(self, other: Operand) -> Expr:
        return self.apply("add", other)

    def __radd__(self, other: Operand) -> Expr:
        return self.like(other) + self

    def __sub__(self, other: Operand) -> Expr:
        return self.apply("sub", other)

    def __rsub__(self, other: Operand) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Expr:
        return self.apply("mul", other)

    def __rmul__(self, other: Operand) -> Expr:
        return self.like(other) * self

    def __truediv__(self, other: Operand) -> Expr:
        return self.apply("div", other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return self.like(other) / self

    def __neg__(self) -> Expr:
        return self.apply("neg")

    def __abs__(self) -> Expr:
        return self.apply("abs")

    def __and__(self, other: Operand) -> Expr:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Expr:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Expr:
        return self.apply("xor", other)

    def __invert__(self) -> Expr:
        return self.apply("not")

    def __lshift__(self, count: Operand) -> Expr:
        return self.apply("shl", count)

    def __rlshift__(self, other: Operand) -> Expr:
        return self.like(other) << self

    def __rshift__(self, count: Operand) -> Expr:
        return self.apply("shr", count)

    def __lt__(self, other: Operand) -> Expr:
        return self.apply("lt", other, dtype=DType.BOOL)

    def __le__(self, other: Operand) -> Expr:
        return self.apply("le", other, dtype=DType.BOOL)

    def __gt__(self, other: Operand) -> Expr:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Expr:
        return self.like(other) <= self

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value yet: use select()")

    def eq(self, other: Operand) -> Expr:
        return self.apply("eq", other, dtype=DType.BOOL)

    def is_nan(self) -> Expr:
        return ~self.eq(self)

    def fma(self, factor: Operand, addend: Operand) -> Expr:
        """`self * factor + addend`, rounded once."""
        return self.apply("fma", factor, addend)

    def muladd(self, factor: Operand, addend: Operand) -> Expr:
        """`self * factor + addend`, rounded once or twice, as the float contract says."""
        return self * factor + addend if is_portable_float(self) else self.fma(factor, addend)

    def sqrt(self) -> Expr:
        return self.apply("sqrt")

    def floor(self) -> Expr:
        return self.apply("floor")

    def ceil(self) -> Expr:
        return self.apply("ceil")

    def rint(self) -> Expr:
        """The nearest whole number, with ties to even."""
        return self.apply("rint")

    def clz(self) -> Expr:
        """The count of leading zero bits."""
        return self.apply("clz")

    def cast(self, dtype: DType) -> Expr:
        if dtype.storage is self.dtype:
            return self
        if (self.dtype.is_half or dtype.is_half) and DType.FLOAT32 not in (self.dtype, dtype):
            return self.cast(DType.FLOAT32).cast(dtype)
        if self.dtype is DType.BFLOAT16:
            return (self.bitcast(DType.UINT16).cast(DType.UINT32) << 16).bitcast(dtype)
        if dtype is DType.BFLOAT16:
            return _upper_half(self.bitcast(DType.UINT32)).cast(DType.UINT16).bitcast(dtype)
        return self.apply("cast", dtype=dtype.storage)

    def bitcast(self, dtype: DType) -> Expr:
        assert dtype.size == self.dtype.size
        return self if dtype is self.dtype else self.apply("bitcast", dtype=dtype)


Operand = Expr | Number


def is_portable_float(x: Expr) -> bool:
    """Where there is float64, it has denormals and fma, so both contracts treat it alike."""
    return x.dtype is DType.FLOAT32 and is_portable()


def flushed(x: Expr, least: float = LEAST_NORMAL) -> Expr:
    """Under the portable contract, +0 in place of a float32 whose magnitude is below `least`."""
    if not is_portable_float(x) or (least == LEAST_NORMAL and is_flushed(x)):
        return x
    if x.op == "constant":
        return x.like(0) if abs(x.value) < least else x
    if x.op == "flush":
        x, least = x.args[0], max(least, x.args[1].value)
    return Expr("flush", x.dtype, (x, x.like(least)), lanes=x.lanes)


def is_flushed(x: Expr) -> bool:
    """Whether the float is known to be neither a denormal nor -0."""
    if x.op == "constant":
        return not abs(x.value) < LEAST_NORMAL or not any(x.value.tobytes())
    return x.op == "flush" or x.value is _FLUSHED


def add_term(total: Expr, a: Expr, b: Expr | None = None) -> Expr:
    """The next step of a float dot product: `total + a * b`, or `total + a` for the bias.

    Under the portable contract, `a` and `b` must have been flushed below `LEAST_FACTOR`.
    """
    if not is_portable_float(total):
        return total + a if b is None else a.fma(b, total)
    term = a if b is None else Expr("mul", a.dtype, (a, b), lanes=a.lanes)
    return Expr("add", a.dtype, (total, term), _FLUSHED, a.lanes)


def _without_denormals(expr: Expr) -> Expr:
    """One operation under the portable contract, with no flush that could not change its result."""
    op, args, source = expr.op, expr.args, expr.args[0].dtype
    if op == "bitcast" or DType.FLOAT32 not in (expr.dtype, source):
        return expr
    if op == "eq" and args[0] is args[1]:
        return expr
    absorbs = any(x.op == "constant" and abs(float(x.value)) >= _ABSORBING for x in args)
    if absorbs and op in ("add", "sub", "eq", "lt", "le"):
        bare = (
            x.args[0] if x.op == "flush" and x.args[1].value <= LEAST_PRODUCT else x for x in args
        )
        return Expr(op, expr.dtype, tuple(bare), _FLUSHED, expr.lanes)
    is_safe = op in ("abs", "sqrt", "floor") or not source.is_float
    result = Expr(op, expr.dtype, tuple(map(flushed, args)), _FLUSHED * is_safe or None, expr.lanes)
    if op in ("mul", "div", "fma") or source is DType.FLOAT64:
        return flushed(result, LEAST_PRODUCT)
    return flushed(result) if op in ("add", "sub") else result


def _upper_half(bits: Expr) -> Expr:
    """A float32 rounded to bfloat16, with ties to even. It uses integers, so any device can."""
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, rounded)


def const(number: Number, dtype: DType, lanes: int = 1) -> Expr:
    return Expr("constant", dtype.storage, value=dtype.numpy.type(number), lanes=lanes)


def leaf(value: object, dtype: DType, lanes: int = 1) -> Expr:
    return Expr("leaf", dtype.storage, value=value, lanes=lanes)


def lookup(table: Array, index: Expr) -> Expr:
    return Expr("lookup", DType.of(table.dtype), (index,), table, index.lanes)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """One of two values, both of which are computed. At least one must be an expression."""
    typed = then if isinstance(then, Expr) else otherwise
    assert isinstance(typed, Expr) and condition.dtype is DType.BOOL
    arms = typed.like(then), typed.like(otherwise)
    fact = _FLUSHED if is_portable_float(typed) and all(map(is_flushed, arms)) else None
    return Expr("select", typed.dtype, (condition, *arms), fact, typed.lanes)


def clamp(x: Expr, low: Operand | None, high: Operand | None) -> Expr:
    """`x` itself unless it lies beyond a bound, so NaN and the sign of zero pass through."""
    if not x.dtype.is_float:
        x = x if low is None else maximum(x, low)
        return x if high is None else minimum(x, high)
    x = flushed(x)
    x = x if low is None else select(x < low, flushed(x.like(low)), x)
    return x if high is None else select(x > high, flushed(x.like(high)), x)


def maximum(a: Expr, b: Operand, ignore_nan: bool = False) -> Expr:
    """The larger operand, or `a` if they compare equal. NaN wins unless it is to be ignored."""
    return _prefer(a, b, Expr.__lt__, ignore_nan) if a.dtype.is_float else a.apply("max", b)


def minimum(a: Expr, b: Operand, ignore_nan: bool = False) -> Expr:
    """The smaller operand, with the rules of `maximum`."""
    return _prefer(a, b, Expr.__gt__, ignore_nan) if a.dtype.is_float else a.apply("min", b)


def _prefer(a: Expr, b: Operand, loses: Callable[[Expr, Expr], Expr], ignore_nan: bool) -> Expr:
    a, b = flushed(a), flushed(a.like(b))
    ordered = select(loses(a, b), b, a)  # one instruction on x86
    return select((a if ignore_nan else b).is_nan(), b, ordered)


def postorder(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Each distinct subexpression once, after its operands. It does not enter the `known` ones."""
    done: dict[Expr, None] = {}
    pending: list[Expr | None] = [*reversed([*roots])]  # below a None, the operands are done
    while pending:
        if (expr := pending.pop()) is None:
            done[cast(Expr, pending.pop())] = None
        elif expr in done or expr in known:
            pass
        elif expr.args:
            pending += expr, None, *expr.args[::-1]
        else:
            done[expr] = None
    return list(done)


def transform(
    root: Expr, change: Callable[[Expr], Expr], new: dict[Expr, Expr] | None = None
) -> Expr:
    """Rebuild `root` from the leaves up. `change` sees each expression with its new operands.

    `new` keeps what each has become, so that a later call need not change it again.
    """
    new = {} if new is None else new
    for expr in postorder([root], new):
        args = tuple([new[arg] for arg in expr.args])
        new[expr] = change(
            expr if args == expr.args else Expr(expr.op, expr.dtype, args, expr.value, expr.lanes)
        )
    return new[root]
