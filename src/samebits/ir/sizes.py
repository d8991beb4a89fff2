"""Sizes that are not known until the model runs.

A size is an `int`, or a `Symbolic` that stands in for one and is annotated as one. Code that was
written for integers stays right: whenever it learns something about a `Symbolic`, by comparing,
hashing or converting it, that becomes a guard of the program. The functions here are for code that
wants to add no guard.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from samebits.ir.polynomials import Polynomial, common_term
from samebits.ir.symbols import Operation, Symbols

Method = Callable[["Symbolic", Any], Any]


def _method(
    function: Callable[[Symbols, Polynomial, Polynomial], Any] | None,
    on_numbers: Callable[[Any, Any], Any],
    reflected: bool = False,
) -> Method:
    """A binary operator. Without `function`, or with a float or an array, it needs the value."""

    def method(self: Symbolic, other: Any) -> Any:
        if function and isinstance(other, int | Symbolic | np.integer):
            symbols, a = self.symbols, self.polynomial
            if (found := symbols.results.get(key := (method, a, structure(other)))) is None:
                b = polynomial_of(other)
                found = function(symbols, b, a) if reflected else function(symbols, a, b)
                found = _size(symbols, found) if isinstance(found, Polynomial) else found
                symbols.results[key] = found
            return found
        if isinstance(other, int | float | Symbolic | np.generic | np.ndarray):
            return on_numbers(other, int(self)) if reflected else on_numbers(int(self), other)
        return NotImplemented

    return method


def _both_ways(
    function: Callable[[Symbols, Polynomial, Polynomial], Any] | None,
    on_numbers: Callable[[Any, Any], Any],
) -> tuple[Method, Method]:
    return _method(function, on_numbers), _method(function, on_numbers, reflected=True)


def _quotient(symbols: Symbols, a: Polynomial, b: Polynomial) -> Polynomial:
    if symbols.is_not_negative(b - 1):
        return symbols.derive("div", a, b)
    if symbols.is_zero(b):
        raise ZeroDivisionError("integer division or modulo by zero")
    return symbols.derive("div", -a, -b)


class Symbolic:
    """An integer expression in symbols. It becomes simpler as guards equate its symbols."""

    __slots__ = ("_polynomial", "_replacements", "symbols")

    def __init__(self, symbols: Symbols, polynomial: Polynomial, replacements: int = 0):
        self.symbols, self._polynomial, self._replacements = symbols, polynomial, replacements

    @property
    def polynomial(self) -> Polynomial:
        if self._replacements < (count := len(self.symbols.replacements)):
            self._polynomial = self.symbols.updated(self._polynomial, self._replacements)
            self._replacements = count
        return self._polynomial

    __add__, __radd__ = _both_ways(lambda _, a, b: a + b, operator.add)
    __sub__, __rsub__ = _both_ways(lambda _, a, b: a - b, operator.sub)
    __mul__, __rmul__ = _both_ways(lambda _, a, b: a * b, operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(_quotient, operator.floordiv)
    __mod__, __rmod__ = _both_ways(lambda s, a, b: a - _quotient(s, a, b) * b, operator.mod)
    __ge__, __le__ = _both_ways(lambda s, a, b: s.is_not_negative(a - b), operator.ge)
    __gt__, __lt__ = _both_ways(lambda s, a, b: s.is_not_negative(a - b - 1), operator.gt)
    __eq__ = _method(lambda s, a, b: s.is_zero(a - b), operator.eq)

    __truediv__, __rtruediv__ = _both_ways(None, operator.truediv)
    __pow__, __rpow__ = _both_ways(None, operator.pow)
    __lshift__, __rlshift__ = _both_ways(None, operator.lshift)
    __rshift__, __rrshift__ = _both_ways(None, operator.rshift)
    __and__, __rand__ = _both_ways(None, operator.and_)
    __or__, __ror__ = _both_ways(None, operator.or_)
    __xor__, __rxor__ = _both_ways(None, operator.xor)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> int:
        return maximum(cast(int, self), -self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        value = self.symbols.hint(self.polynomial)
        self.symbols.is_zero(self.polynomial - value)
        return value

    def __hash__(self) -> int:
        """Guards the value, since a dict would take two sizes with unequal hashes to differ."""
        return hash(int(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """NumPy gets a Python integer, since an int64 array would widen the result's type."""
        return getattr(ufunc, method)(*map(_number, operands), **options)

    def format(self, name_of: Callable[[int], str]) -> str:
        """A sum of products, with these names for its factors, which are sizes too."""
        return self.polynomial.format(
            lambda at: name_of(_size(self.symbols, Polynomial.variable(at)))
        )

    def __repr__(self) -> str:
        return self.symbols.text(self.polynomial)


def _number(x: Any) -> Any:
    return int(x) if isinstance(x, Symbolic) else x


def _size(symbols: Symbols, p: Polynomial) -> int:
    return (
        p.constant if p.is_constant else cast(int, Symbolic(symbols, p, len(symbols.replacements)))
    )


def symbol(symbols: Symbols, name: str, hint: int, low: int, high: int, typical: int = 0) -> int:
    """A new symbol from `low` to `high`. Code is tuned for the larger of `hint` and `typical`."""
    return _size(symbols, symbols.declare(name, hint, low, high, max(hint, typical)))


def polynomial_of(size: Any) -> Polynomial:
    return size.polynomial if isinstance(size, Symbolic) else Polynomial.of(int(size))


def as_size(size: Any) -> int:
    """Like `int`, but a size that still varies stays as it is."""
    return cast(int, size) if isinstance(size, Symbolic) and varies(size) else int(size)


def _varying_sizes(things: Iterable[object]) -> Iterator[Symbolic]:
    for thing in things:
        if type(thing) is int:
            continue
        if isinstance(thing, Symbolic):
            yield from () if thing.polynomial.is_constant else (thing,)
        elif isinstance(thing, tuple | list):
            yield from _varying_sizes(thing)
        elif dataclasses.is_dataclass(thing):
            yield from _varying_sizes(vars(thing).values())


def varies(*things: object) -> bool:
    """Whether any of these is a size that is not fixed, or a sequence or dataclass with one."""
    for thing in things:
        if isinstance(thing, Symbolic):
            if not thing.polynomial.is_constant:
                return True
        elif type(thing) is not int and next(_varying_sizes([thing]), None) is not None:
            return True
    return False


def depends_on(factor: int, *things: object) -> bool:
    """Like `varies`, but with the factor of this number."""
    return any(x.symbols.mentions(x.polynomial, factor) for x in _varying_sizes(things))


def structure(size: Any) -> Hashable:
    """A key that adds no guard. Sizes with equal keys are equal, and others may be too."""
    if not isinstance(size, Symbolic):
        return cast(Hashable, size)
    return p.constant if (p := size.polynomial).is_constant else p


def check_once(check: Callable[[tuple[int, ...]], None], sizes: tuple[int, ...]) -> None:
    """Run `check` unless these sizes vary and have passed it, which their guards keep true."""
    given: Sequence[object] = sizes
    known = next((size.symbols.results for size in given if isinstance(size, Symbolic)), None)
    if known is None:
        check(sizes)
    elif (key := (check, *map(structure, sizes))) not in known:
        check(sizes)
        known[key] = True


def hint(size: int) -> int:
    """The value in the call that is being compiled for. Use it for choices of speed alone."""
    return size.symbols.hint(size.polynomial) if isinstance(size, Symbolic) else size


def typical(size: int) -> int:
    """Like `hint`, but no small first call misleads it."""
    return size.symbols.typical(size.polynomial) if isinstance(size, Symbolic) else size


def bounds(size: int) -> tuple[int, int]:
    return size.symbols.bounds(size.polynomial) if isinstance(size, Symbolic) else (size, size)


def surely_le(a: int, b: int) -> bool:
    """Whether `a <= b` in every call. False may only mean that this could not be shown."""
    gap = b - a
    return gap.symbols.proves(gap.polynomial) if isinstance(gap, Symbolic) else gap >= 0


def may_be_zero(size: int) -> bool:
    """Whether it is positive in the call being compiled for, but perhaps not in others."""
    return (
        isinstance(size, Symbolic)
        and hint(size) > 0
        and bounds(size)[0] < 1
        and not surely_le(1, size)
    )


def is_zero(size: int) -> bool:
    """`size == 0`, for a shortcut that code which serves empty tensors can do without."""
    return not may_be_zero(size) and size == 0


def surely_equal(a: int, b: int) -> bool:
    gap = b - a
    return surely_le(0, gap) and surely_le(gap, 0) if isinstance(gap, Symbolic) else gap == 0


def surely_same(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(surely_equal, a, b))


def equal_shapes(a: Sequence[int], b: Sequence[int]) -> bool:
    """`a == b`. Where they differ, it guards only that some size does, and not which."""
    if len(a) != len(b):
        return False
    if all(hint(x) == hint(y) for x, y in zip(a, b)):
        return all(x == y for x, y in zip(a, b))
    return sum(abs(x - y) for x, y in zip(a, b)) == 0


def with_sizes(
    shapes: Mapping[str, Sequence[int]],
    groups: Iterable[Iterable[tuple[str, int]]],
    sizes: Iterable[int],
) -> dict[str, tuple[int, ...]]:
    """`shapes`, with one of `sizes` at all the (name, axis) pairs of each group."""
    changed = {name: list(shape) for name, shape in shapes.items()}
    for axes, size in zip(groups, sizes):
        for name, axis in axes:
            changed[name][axis] = size
    return {name: tuple(shape) for name, shape in changed.items()}


def _extreme(op: Operation, a: int, b: int) -> int:
    for size in (a, b):
        if isinstance(size, Symbolic):
            return _size(size.symbols, size.symbols.derive(op, polynomial_of(a), polynomial_of(b)))
    return min(a, b) if op == "min" else max(a, b)


def minimum(*sizes: int) -> int:
    return functools.reduce(functools.partial(_extreme, "min"), sizes)


def maximum(*sizes: int) -> int:
    return functools.reduce(functools.partial(_extreme, "max"), sizes)


def at_least(size: int, limit: int) -> int:
    """1 where `size >= limit`, and elsewhere 0."""
    return minimum(maximum(size - limit + 1, 0), 1)


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def exact_quotient(size: int, divisor: int) -> int | None:
    """`size // divisor`, if the expressions show that it leaves no remainder."""
    whole = whole_part(size, divisor)
    return None if structure(size - whole * divisor) else whole


def common_factor(*sizes: int) -> int:
    """Like `math.gcd`. For symbols it may not be the greatest, and its sign may be unknown."""
    symbolic = list(_varying_sizes(sizes))
    if not symbolic:
        return math.gcd(*sizes)
    symbols, whole = symbolic[0].symbols, list(map(polynomial_of, sizes))
    for size in symbolic:
        sums = size.polynomial.divided(common_term([size.polynomial]))[0]
        parts = [p.divided(sums) for p in whole]
        if not any(rest.terms for _, rest in parts):
            return _size(symbols, sums * common_term(quotient for quotient, _ in parts))
    return _size(symbols, common_term(whole))


def degree(size: int) -> int:
    """How many sizes that vary are multiplied in it."""
    return max(map(len, polynomial_of(size).terms), default=0) if isinstance(size, Symbolic) else 0


def whole_part(size: int, divisor: int) -> int:
    """The quotient of those terms of `size` that `divisor` divides."""
    for x in (size, divisor):
        if isinstance(x, Symbolic):
            return _size(x.symbols, polynomial_of(size).divided(polynomial_of(divisor))[0])
    return 0 if size % divisor else size // divisor
