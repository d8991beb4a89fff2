"""Operators that compute each element alone. Each is one expression in the scalar language."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from samebits.errors import require
from samebits.ir import Array, DType, Op, Shape, TensorType, Value, constant
from samebits.numerics import functions, rounding, scalar
from samebits.numerics.evaluate import compute
from samebits.numerics.scalar import Expr, leaf
from samebits.tosa.movement import reshape

FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS
BOOLEANS = frozenset([DType.BOOL])


def broadcast_shape(*shapes: Shape) -> Shape:
    require(len({len(shape) for shape in shapes}) == 1, "the operands must have equal rank")
    sizes = [set(column) - {1} for column in zip(*shapes)]
    require(all(len(size) <= 1 for size in sizes), "the shapes do not broadcast")
    return tuple(size.pop() if size else 1 for size in sizes)


def align_ranks(*values: Value) -> list[Value]:
    """Add leading axes of size one, as NumPy's broadcasting does and TOSA's does not."""
    rank = max(value.rank for value in values)
    return [reshape(value, (1,) * (rank - value.rank) + value.shape) for value in values]


def unsigned(dtype: DType) -> DType:
    return DType(f"uint{dtype.bits}")


def widened(x: Expr) -> Expr:
    """float16 is computed in float32."""
    return x.cast(DType.FLOAT32) if x.dtype is DType.FLOAT16 else x


@dataclass(frozen=True)
class Elementwise(Op):
    """Operands have equal rank and broadcast. A subclass defines `scalar`."""

    def scalar(self, *operands: Any, **_: Any) -> Expr:
        """One element of the result. float16 operands arrive as float32."""
        raise NotImplementedError

    def result_dtype(self, *dtypes: DType) -> DType:
        """Checks the operands' element types, and returns that of the result."""
        require(len(set(dtypes)) == 1, "the operands must have one element type")
        return dtypes[0]

    def element(self, *operands: Expr) -> Expr:
        """One element of the result as it is stored."""
        dtype = self.result_dtype(*(operand.dtype for operand in operands))
        return self.scalar(*map(widened, operands)).cast(dtype)

    def infer(self, *operands: TensorType) -> TensorType:
        dtype = self.result_dtype(*(operand.dtype for operand in operands))
        self.element(*(leaf(None, operand.dtype) for operand in operands))  # may refuse a type
        return TensorType(dtype, broadcast_shape(*(operand.shape for operand in operands)))

    def evaluate(self, *operands: Array) -> Array:
        return compute(self.element, *operands)

    def permuted(self, perm: Shape) -> Op | None:
        return self

    def __call__(self, *operands: Value | ArrayLike) -> Value:
        """Numbers and arrays become constants of the last value's type, and ranks are aligned."""
        dtype = [operand.dtype for operand in operands if isinstance(operand, Value)][-1]
        values = (x if isinstance(x, Value) else constant(x, dtype) for x in operands)
        return super().__call__(*align_ranks(*values))


@dataclass(frozen=True)
class Function(Elementwise):
    """An elementwise operator without attributes, whose operands have one type."""

    title: str = field(repr=False)
    accepts: frozenset[DType] = field(repr=False, compare=False)
    body: Callable[..., Expr] = field(repr=False, compare=False)
    result: DType | None = field(default=None, repr=False, compare=False)

    @property
    def name(self) -> str:
        return self.title

    def result_dtype(self, *dtypes: DType) -> DType:
        dtype = super().result_dtype(*dtypes)
        require(dtype in self.accepts, f"{dtype} operands are not allowed")
        return self.result or dtype

    def scalar(self, *operands: Expr) -> Expr:
        return self.body(*operands)


def _shift_count(count: Expr) -> Expr:
    """TOSA leaves a count beyond the width unpredictable. Here only its low bits matter."""
    return count & (count.dtype.bits - 1)


def _logical_right_shift(x: Expr, count: Expr) -> Expr:
    return x.cast(unsigned(x.dtype)) >> _shift_count(count).cast(unsigned(x.dtype))


def _integer_divide(a: Expr, b: Expr) -> Expr:
    """Truncates. TOSA leaves two cases unpredictable: here x / 0 is 0, and MIN / -1 wraps."""
    negates = b.eq(-1) if b.dtype.is_signed else scalar.const(False, DType.BOOL)
    quotient = a / scalar.select(b.eq(0) | negates, 1, b)
    return scalar.select(b.eq(0), 0, scalar.select(negates, -a, quotient))


add = Function("ADD", NUMBERS, operator.add)
sub = Function("SUB", NUMBERS, operator.sub)
intdiv = Function("INTDIV", INTEGERS, _integer_divide)
absolute = Function("ABS", NUMBERS, abs)
floor = Function("FLOOR", FLOATS, Expr.floor)
ceil = Function("CEIL", FLOATS, Expr.ceil)
clz = Function("CLZ", INTEGERS, Expr.clz)
reciprocal = Function("RECIPROCAL", FLOATS, lambda x: 1 / x)
rsqrt = Function("RSQRT", FLOATS, lambda x: 1 / x.sqrt())
exp = Function("EXP", FLOATS, functions.exp)
log = Function("LOG", FLOATS, functions.log)
power = Function("POW", FLOATS, functions.power)
sigmoid = Function("SIGMOID", FLOATS, functions.sigmoid)
tanh = Function("TANH", FLOATS, functions.tanh)
erf = Function("ERF", FLOATS, functions.erf)
sin = Function("SIN", FLOATS, functions.sin)
cos = Function("COS", FLOATS, functions.cos)
bitwise_and = Function("BITWISE_AND", INTEGERS, operator.and_)
bitwise_or = Function("BITWISE_OR", INTEGERS, operator.or_)
bitwise_xor = Function("BITWISE_XOR", INTEGERS, operator.xor)
bitwise_not = Function("BITWISE_NOT", INTEGERS, operator.invert)
logical_and = Function("LOGICAL_AND", BOOLEANS, operator.and_)
logical_or = Function("LOGICAL_OR", BOOLEANS, operator.or_)
logical_xor = Function("LOGICAL_XOR", BOOLEANS, operator.xor)
logical_not = Function("LOGICAL_NOT", BOOLEANS, operator.invert)
logical_left_shift = Function("LOGICAL_LEFT_SHIFT", INTEGERS, lambda x, n: x << _shift_count(n))
logical_right_shift = Function("LOGICAL_RIGHT_SHIFT", INTEGERS, _logical_right_shift)
equal = Function("EQUAL", NUMBERS | BOOLEANS, Expr.eq, DType.BOOL)
greater = Function("GREATER", NUMBERS, operator.gt, DType.BOOL)
greater_equal = Function("GREATER_EQUAL", NUMBERS, operator.ge, DType.BOOL)

# Extensions, which TOSA 1.0 lacks. They are in lower case wherever a graph is printed.
fma = Function("fma", FLOATS, Expr.fma)
divide = Function("divide", FLOATS, operator.truediv)
fmod = Function("fmod", FLOATS, functions.fmod)
sqrt = Function("sqrt", FLOATS, Expr.sqrt)
rint = Function("rint", FLOATS, Expr.rint)
round_away = Function("round_away", FLOATS, rounding.ties_away)
expm1 = Function("expm1", FLOATS, functions.expm1)
log1p = Function("log1p", FLOATS, functions.log1p)
atan = Function("atan", FLOATS, functions.atan)


@dataclass(frozen=True)
class _Numeric(Elementwise):
    def result_dtype(self, *dtypes: DType) -> DType:
        require(DType.BOOL not in dtypes, "bool operands are not allowed")
        return super().result_dtype(*dtypes)


@dataclass(frozen=True)
class Mul(_Numeric):
    """int8 and int16 operands give int32. An int32 product is rounded and shifted right."""

    NAME: ClassVar = "MUL"
    shift: int = 0

    def result_dtype(self, *dtypes: DType) -> DType:
        dtype = super().result_dtype(*dtypes)
        require(0 <= self.shift <= 63, "the shift must lie between 0 and 63")
        require(dtype is DType.INT32 or not self.shift, "only an int32 product may be shifted")
        return DType.INT32 if dtype in (DType.INT8, DType.INT16) else dtype

    def scalar(self, a: Expr, b: Expr) -> Expr:
        dtype = DType.INT64 if self.shift else self.result_dtype(a.dtype)
        product = a.cast(dtype) * b.cast(dtype)
        return (product + (1 << self.shift - 1)) >> self.shift if self.shift else product


@dataclass(frozen=True)
class Maximum(_Numeric):
    NAME: ClassVar = "MAXIMUM"
    ignore_nan: bool = False

    def scalar(self, a: Expr, b: Expr) -> Expr:
        return scalar.maximum(a, b, self.ignore_nan)


@dataclass(frozen=True)
class Minimum(_Numeric):
    NAME: ClassVar = "MINIMUM"
    ignore_nan: bool = False

    def scalar(self, a: Expr, b: Expr) -> Expr:
        return scalar.minimum(a, b, self.ignore_nan)


@dataclass(frozen=True)
class ArithmeticRightShift(Elementwise):
    NAME: ClassVar = "ARITHMETIC_RIGHT_SHIFT"
    round: bool = False

    def scalar(self, x: Expr, count: Expr) -> Expr:
        require(x.dtype.is_signed, "the operands must be signed integers")
        count = _shift_count(count)
        return rounding.shift_right_rounding(x, count) if self.round else x >> count


@dataclass(frozen=True)
class Negate(_Numeric):
    NAME: ClassVar = "NEGATE"
    input_zp: int = 0
    output_zp: int = 0

    def scalar(self, x: Expr) -> Expr:
        if x.dtype not in (DType.INT8, DType.INT16):
            return -x
        return rounding.saturate(self.output_zp - (x.cast(DType.INT32) - self.input_zp), x.dtype)


@dataclass(frozen=True)
class Clamp(_Numeric):
    """With `ignore_nan`, NaN becomes `low`."""

    NAME: ClassVar = "CLAMP"
    low: float
    high: float
    ignore_nan: bool = False

    def result_dtype(self, *dtypes: DType) -> DType:
        require(self.low <= self.high, f"the bounds {self.low} and {self.high} are not in order")
        return super().result_dtype(*dtypes)

    def bounds(self, dtype: DType) -> tuple[float, float]:
        """Held to the range of an integer type."""
        if dtype.is_float:
            return self.low, self.high
        low, high = (min(max(bound, dtype.min), dtype.max) for bound in (self.low, self.high))
        return low, high

    def scalar(self, x: Expr) -> Expr:
        low, high = self.bounds(x.dtype)
        if self.ignore_nan and x.dtype.is_float:
            x = scalar.select(x.is_nan(), low, x)
        return scalar.clamp(
            x, None if self.low == -math.inf else low, None if self.high == math.inf else high
        )


@dataclass(frozen=True)
class Select(Elementwise):
    NAME: ClassVar = "SELECT"

    def result_dtype(self, *dtypes: DType) -> DType:
        require(dtypes[0] is DType.BOOL, "the condition must be bool")
        return super().result_dtype(*dtypes[1:])

    def scalar(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        return scalar.select(condition, then, otherwise)


mul = Mul()
maximum = Maximum()
minimum = Minimum()
negate = Negate()
select = Select()
