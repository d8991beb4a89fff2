"""The elementwise operators that have no attributes, each defined by one scalar expression.

One line here is a whole operator. Every back end runs its expression, and the TFLite and ONNX
writers build it from the primitives in that expression. The TOSA writer refuses it by name, unless
it has a rule for it.
"""

import operator

from samebits.ir import DType
from samebits.numerics import functions as polynomials
from samebits.numerics import rounding, scalar
from samebits.numerics.scalar import Expr
from samebits.numerics.threefry import threefry as _threefry
from samebits.tosa import elementwise
from samebits.tosa.elementwise import Function, shift_count, unsigned

FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS
BOOLEANS = frozenset([DType.BOOL])


def _logical_right_shift(x: Expr, count: Expr) -> Expr:
    return x.cast(unsigned(x.dtype)) >> shift_count(count).cast(unsigned(x.dtype))


def _integer_divide(a: Expr, b: Expr) -> Expr:
    """Truncates. TOSA leaves two cases unpredictable: here x / 0 is 0, and MIN / -1 wraps."""
    negates = b.eq(-1) if b.dtype.is_signed else scalar.const(False, DType.BOOL)
    quotient = a / scalar.select(b.eq(0) | negates, 1, b)
    return scalar.select(b.eq(0), 0, scalar.select(negates, -a, quotient))


def _bits(x: Expr) -> Expr:
    """Processors differ in the sign and payload of a NaN, so every NaN gives those of one."""
    integer, quiet = (
        DType(f"int{x.dtype.bits}"),
        0x7FC << 20 if x.dtype.bits == 32 else 0x7FF8 << 48,
    )
    return scalar.select(x.is_nan(), quiet, x.bitcast(integer))


def _from_bits(x: Expr) -> Expr:
    return x.bitcast(DType(f"float{x.dtype.bits}"))


add = Function("ADD", NUMBERS, operator.add)
sub = Function("SUB", NUMBERS, operator.sub)
intdiv = Function("INTDIV", INTEGERS, _integer_divide)
absolute = Function("ABS", NUMBERS, abs)
floor = Function("FLOOR", FLOATS, Expr.floor)
ceil = Function("CEIL", FLOATS, Expr.ceil)
clz = Function("CLZ", INTEGERS, Expr.clz)
reciprocal = Function("RECIPROCAL", FLOATS, lambda x: 1 / x)
rsqrt = Function("RSQRT", FLOATS, lambda x: 1 / x.sqrt())
exp = Function("EXP", FLOATS, polynomials.exp)
log = Function("LOG", FLOATS, polynomials.log)
power = Function("POW", FLOATS, polynomials.power)
sigmoid = Function("SIGMOID", FLOATS, polynomials.sigmoid)
tanh = Function("TANH", FLOATS, polynomials.tanh)
erf = Function("ERF", FLOATS, polynomials.erf)
sin = Function("SIN", FLOATS, polynomials.sin)
cos = Function("COS", FLOATS, polynomials.cos)
bitwise_and = Function("BITWISE_AND", INTEGERS, operator.and_)
bitwise_or = Function("BITWISE_OR", INTEGERS, operator.or_)
bitwise_xor = Function("BITWISE_XOR", INTEGERS, operator.xor)
bitwise_not = Function("BITWISE_NOT", INTEGERS, operator.invert)
logical_and = Function("LOGICAL_AND", BOOLEANS, operator.and_)
logical_or = Function("LOGICAL_OR", BOOLEANS, operator.or_)
logical_xor = Function("LOGICAL_XOR", BOOLEANS, operator.xor)
logical_not = Function("LOGICAL_NOT", BOOLEANS, operator.invert)
logical_left_shift = Function("LOGICAL_LEFT_SHIFT", INTEGERS, lambda x, n: x << shift_count(n))
logical_right_shift = Function("LOGICAL_RIGHT_SHIFT", INTEGERS, _logical_right_shift)
equal = Function("EQUAL", NUMBERS | BOOLEANS, Expr.eq, DType.BOOL)
greater = Function("GREATER", NUMBERS, operator.gt, DType.BOOL)
greater_equal = Function("GREATER_EQUAL", NUMBERS, operator.ge, DType.BOOL)

# Operators that do have attributes, with their defaults.
mul = elementwise.Mul()
maximum = elementwise.Maximum()
minimum = elementwise.Minimum()
negate = elementwise.Negate()
select = elementwise.Select()

# Extensions: operators that TOSA 1.0 lacks. Their names are in lower case.
fma = Function("fma", FLOATS, Expr.fma)
divide = Function("divide", FLOATS, operator.truediv)
fmod = Function("fmod", FLOATS, polynomials.fmod)
sqrt = Function("sqrt", FLOATS, Expr.sqrt)
rint = Function("rint", FLOATS, Expr.rint)
round_away = Function("round_away", FLOATS, rounding.ties_away)
expm1 = Function("expm1", FLOATS, polynomials.expm1)
log1p = Function("log1p", FLOATS, polynomials.log1p)
atan = Function("atan", FLOATS, polynomials.atan)
threefry = Function("threefry", frozenset([DType.INT64]), _threefry)
float32_bits = Function("float32_bits", frozenset([DType.FLOAT32]), _bits, DType.INT32)
float64_bits = Function("float64_bits", frozenset([DType.FLOAT64]), _bits, DType.INT64)
as_float32 = Function("as_float32", frozenset([DType.INT32]), _from_bits, DType.FLOAT32)
as_float64 = Function("as_float64", frozenset([DType.INT64]), _from_bits, DType.FLOAT64)
