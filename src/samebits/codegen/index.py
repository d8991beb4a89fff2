"""Index arithmetic: sums of bounded terms, kept simple enough for a compiler to vectorise."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from samebits.ir import DType
from samebits.numerics.scalar import Expr, clamp, const, leaf


@dataclass(frozen=True, eq=False)
class Counter:
    """A loop's variable. `low` and `high` are inclusive, here and in every other term."""

    low: int
    high: int


@dataclass(frozen=True, eq=False)
class Computed:
    """An index that comes from data, and has been clamped."""

    expr: Expr
    low: int
    high: int


@dataclass(frozen=True)
class Derived:
    """A division, remainder or clamp of an index. A divided `operand` is never negative."""

    op: Literal["div", "mod", "min", "max"]
    operand: Index
    amount: int
    low: int
    high: int


Atom = Counter | Computed | Derived


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        if not isinstance(value, Atom):
            return Index((), int(value))
        return Index((), value.low) if value.low == value.high else Index(((value, 1),))

    @staticmethod
    def within(expr: Expr, size: int) -> Index:
        """An int32 from data, clamped to an axis of `size`."""
        return Index.of(Computed(clamp(expr, 0, size - 1), 0, size - 1))

    @cached_property
    def low(self) -> int:
        return self.offset + sum(n * (atom.low if n > 0 else atom.high) for atom, n in self.terms)

    @cached_property
    def high(self) -> int:
        return self.offset + sum(n * (atom.high if n > 0 else atom.low) for atom, n in self.terms)

    def __add__(self, other: Index | int) -> Index:
        other = Index.of(other)
        if not other.terms:
            return Index(self.terms, self.offset + other.offset)
        return _sum(self.terms + other.terms, self.offset + other.offset)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        terms = tuple((atom, n * factor) for atom, n in self.terms)
        return Index(terms, self.offset * factor) if factor else Index()

    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + Index.of(other) * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        """Python's `divmod`, with the multiples of `divisor` taken out first."""
        whole = Index(tuple((atom, n // divisor) for atom, n in self.terms if n % divisor == 0))
        rest = Index(tuple(term for term in self.terms if term[1] % divisor), self.offset)
        whole, rest = whole + rest.low // divisor, rest - rest.low // divisor * divisor
        if rest.high < divisor:
            return whole, rest
        # If the high-order terms share a factor with the divisor, and the low-order terms vary by
        # less than that factor, then the low-order terms do not change the quotient.
        for count in range(1, len(rest.terms) + 1):
            unit = math.gcd(divisor, *(n for _, n in rest.terms[:count]))
            head = Index(tuple((a, n // unit) for a, n in rest.terms[:count]))
            tail = Index(rest.terms[count:], rest.offset)
            if unit > 1 and (carry := tail.low // unit) == tail.high // unit:
                high, low = divmod(head + carry, divisor // unit)
                return whole + high, low * unit + tail - carry * unit
        quotient = Derived("div", rest, divisor, 0, rest.high // divisor)
        return whole + Index.of(quotient), Index.of(Derived("mod", rest, divisor, 0, divisor - 1))

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def at_most(self, limit: int) -> Index:
        if self.high <= limit:
            return self
        return Index.of(Derived("min", self, limit, min(self.low, limit), limit))

    def at_least(self, limit: int) -> Index:
        if self.low >= limit:
            return self
        return Index.of(Derived("max", self, limit, limit, max(self.high, limit)))

    def clamped(self, size: int) -> Index:
        """The nearest index into an axis of `size`."""
        return self.at_least(0).at_most(size - 1)

    @property
    def expr(self) -> Expr:
        return leaf(self, DType.INT32) if self.terms else const(self.offset, DType.INT32)

    def inside(self, size: int) -> Expr:
        return (self.expr >= 0) & (self.expr < size)

    def substitute(self, values: Mapping[Atom, Index]) -> Index:
        result = Index((), self.offset)
        for atom, n in self.terms:
            term = values.get(atom, Index.of(atom))
            if isinstance(atom, Derived):
                term = _DERIVE[atom.op](atom.operand.substitute(values), atom.amount)
            result += term * n
        return result

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        """The counters and computed indices that this depends on."""
        inner = (a.operand.atoms if isinstance(a, Derived) else {a} for a, _ in self.terms)
        return frozenset().union(*inner)


_DERIVE = {
    "div": Index.__floordiv__,
    "mod": Index.__mod__,
    "min": Index.at_most,
    "max": Index.at_least,
}
Position = tuple[Index, ...]


def _sum(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    factors: dict[Atom, int] = {}
    for atom, n in terms:
        factors[atom] = factors.get(atom, 0) + n
    for atom, n in factors.items():
        if n and isinstance(atom, Derived) and atom.op == "mod":  # x // d * d + x % d is x
            highest = atom.operand.high // atom.amount
            quotient = Derived("div", atom.operand, atom.amount, 0, highest)
            if factors.get(quotient) == n * atom.amount:
                others = (term for term in factors.items() if term[0] not in (atom, quotient))
                return _sum([*others, *(atom.operand * n).terms], offset + atom.operand.offset * n)
    kept = (term for term in factors.items() if term[1])
    return Index(tuple(sorted(kept, key=lambda term: -abs(term[1]))), offset)


def inside(position: Sequence[Index], shape: Sequence[int]) -> Expr:
    tests = map(Index.inside, position, shape)
    return functools.reduce(operator.and_, tests, const(True, DType.BOOL))


def flatten(position: Sequence[Index | int], shape: Sequence[int]) -> Index:
    """The row-major offset of `position`."""
    offset = Index()
    for index, size in zip(position, shape, strict=True):
        offset = offset * size + index
    return offset


def unflatten(offset: Index, shape: Sequence[int]) -> Position:
    position = []
    for size in reversed(shape[1:]):
        offset, index = divmod(offset, size)
        position.append(index)
    return (offset, *reversed(position)) if shape else ()
