"""Arithmetic on sizes, as a program records it: in SymPy's notation, in Python's, or as nodes.

PyTorch passes such text to `eval`. Here it is parsed, and only the functions below are applied.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from samebits.errors import InvalidModelError, UnsupportedError, require
from samebits.ir.sizes import as_size, maximum, minimum, varies

Path = tuple[str | int, ...]
"""The keys that lead from a call's arguments to one tensor."""

# Python's parser gives up on deep nesting with a MemoryError or a RecursionError.
_NO_VALUE = (
    *(SyntaxError, MemoryError, RecursionError),
    *(InvalidModelError, ArithmeticError, LookupError, TypeError, ValueError),
)


def _power(base: Any, exponent: Any) -> Any:
    require(abs(exponent) <= 64, "an exponent is too large")
    return math.prod([base] * exponent) if varies(base) and exponent in (2, 3) else base**exponent


def _float(x: Any) -> float:
    return float(x if isinstance(x, float | str) else int(x))


def _rounding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *digits: function(x, *digits) if isinstance(x, float) else x


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "add Add": lambda *terms: sum(terms),
    "sub Sub": operator.sub,
    "mul Mul Mult": lambda *factors: math.prod(factors),
    "floordiv FloorDiv CleanDiv": operator.floordiv,
    "truediv Div Rational IntTrueDiv FloatTrueDiv": operator.truediv,
    "mod Mod PythonMod": operator.mod,
    "pow Pow PowByNatural FloatPow": _power,
    "neg USub": operator.neg,
    "pos UAdd": lambda x: x,
    "abs Abs": abs,
    "lshift LShift": lambda x, n: x * _power(2, n),
    "rshift RShift": lambda x, n: x // _power(2, n),
    "and_ BitAnd": operator.and_,
    "or_ BitOr": operator.or_,
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
    "sym_not Not": operator.not_,
    "sym_ite IfExp": lambda condition, a, b: a if condition else b,
    "eq Eq": operator.eq,
    "ne Ne NotEq": operator.ne,
    "lt Lt": operator.lt,
    "le LtE": operator.le,
    "gt Gt": operator.gt,
    "ge GtE": operator.ge,
    "max Max sym_max": lambda *xs: (max if float in map(type, xs) else maximum)(*xs),
    "min Min sym_min": lambda *xs: (min if float in map(type, xs) else minimum)(*xs),
    "sym_sum": sum,
    "int Integer sym_int trunc TruncToInt": as_size,
    "float Float sym_float ToFloat": _float,
    "floor FloorToInt": _rounding(math.floor),
    "ceil ceiling CeilToInt": _rounding(math.ceil),
    "round RoundToInt": _rounding(round),
    "sqrt sym_sqrt _sym_sqrt": lambda x: math.sqrt(_float(x)),
}
FUNCTIONS = {name: function for names, function in _SPELLINGS.items() for name in names.split()}


def apply(name: str, *operands: Any) -> Any:
    if name not in FUNCTIONS:
        raise UnsupportedError(f"the function {name} of sizes")
    result = FUNCTIONS[name](*operands)
    require(type(result) is not int or abs(result) <= 2**64, "a size is too large")
    return result


def evaluate(
    text: str, symbol: Callable[[str], Any], shapes: Mapping[Path, Any] | None = None
) -> Any:
    """`shapes` has the shape of each input that a guard may name, or a number's value."""

    def argument(node: ast.expr, path: Path = ()) -> Any:
        match node:
            case ast.Subscript(inner, ast.Constant(str() | int() as key)) | ast.Attribute(
                inner, key
            ):
                return argument(inner, (key, *path))
            case ast.Name("L") if shapes and path:
                # An item of `*args` is an argument called `args_0`, and one of `**kwargs` its key.
                for spelling in path, ("_".join(map(str, path[:2])), *path[2:]), path[1:]:
                    if spelling in shapes:
                        return shapes[spelling]
        raise UnsupportedError(f"the expression {text[:200]!r}")

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name("inf" | "oo" | "int_oo") | ast.Attribute(ast.Name("math"), "inf"):
                return math.inf
            case ast.Name(name) if name != "L":
                return symbol(name)
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str() as name)]):
                return symbol(name)
            case ast.Call(ast.Name("Float"), [ast.Constant(str() as digits)]):
                return float(digits)
            case ast.Subscript(ast.Call(ast.Attribute(x, "size"), []), ast.Constant(int() as axis)):
                return argument(x)[axis]
            case ast.Subscript(ast.Call(ast.Attribute(x, "stride"), []), ast.Constant(int() as at)):
                return math.prod(argument(x)[at + 1 :])
            case ast.Call(ast.Attribute(_, "storage_offset"), []):
                return 0
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands, []):
                return apply(name, *map(visit, operands))
            case ast.BinOp(left, op, right):
                return apply(type(op).__name__, visit(left), visit(right))
            case ast.UnaryOp(op, operand):
                return apply(type(op).__name__, visit(operand))
            case ast.BoolOp(op, conditions):
                return (all if isinstance(op, ast.And) else any)(map(visit, conditions))
            case ast.IfExp(condition, a, b):
                return visit(a if visit(condition) else b)
            case ast.Compare(first, ops, others):
                values = list(map(visit, (first, *others)))
                return all(map(apply, (type(op).__name__ for op in ops), values, values[1:]))
        found = argument(node)
        require(not isinstance(found, tuple), "a tensor is used as a number")
        return found

    try:
        return visit(ast.parse(text.strip(), mode="eval").body)
    except _NO_VALUE:
        raise InvalidModelError(
            f"the size or guard {text[:200]!r} has no value. Export the model again."
        ) from None
