"""Index arithmetic: sums of bounded terms, kept simple enough for a compiler to vectorise.

Any factor, offset or bound may be a size that varies. Nothing here adds a guard: where a comparison
cannot be proved, the index is only less simple.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final, Generic, Literal, TypeVar

from samebits.ir import DType
from samebits.ir.sizes import (
    as_size,
    common_factor,
    degree,
    exact_quotient,
    maximum,
    minimum,
    structure,
    surely_equal,
    surely_le,
    typical,
    varies,
    whole_part,
)
from samebits.numerics.scalar import Expr, clamp, const, leaf

T = TypeVar("T")


class _Cached(Generic[T]):
    """`functools.cached_property`, without the lock that makes it slow before Python 3.12."""

    def __init__(self, function: Callable[..., T]):
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: object, owner: object = None) -> T:
        found = vars(instance)[self._function.__name__] = self._function(instance)
        return found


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


class _Structural:
    """Equal if their `key`s are. Comparing the sizes themselves would add guards."""

    key: Hashable

    @_Cached
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structural) and self.key == other.key


@dataclass(frozen=True, eq=False)
class Derived(_Structural):
    """A division, remainder or clamp of an index. A divided `operand` is never negative."""

    op: Literal["div", "mod", "min", "max"]
    operand: Index
    amount: int
    low: int
    high: int

    @_Cached
    def key(self) -> Hashable:
        return self.op, self.operand, structure(self.amount)


Atom = Counter | Computed | Derived


@dataclass(eq=False)  # a frozen one takes longer to make
class Index(_Structural):
    terms: Final[tuple[tuple[Atom, int], ...]] = ()
    offset: Final[int] = 0

    @_Cached
    def key(self) -> Hashable:
        return tuple([(atom, structure(n)) for atom, n in self.terms]), structure(self.offset)

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        if not isinstance(value, Atom):
            return Index((), as_size(value))
        return Index((), value.low) if surely_equal(value.low, value.high) else Index(((value, 1),))

    @staticmethod
    def within(expr: Expr, size: int) -> Index:
        """An int32 from data, clamped to an axis of `size`."""
        return Index.of(Computed(clamp(expr, 0, Index.of(size - 1).expr), 0, size - 1))

    @_Cached
    def low(self) -> int:
        return self.offset + sum(_least(n, atom) for atom, n in self.terms)

    @_Cached
    def high(self) -> int:
        return self.offset - sum(_least(-n, atom) for atom, n in self.terms)

    def factor(self, atom: Atom) -> int:
        return dict(self.terms).get(atom, 0)

    def __add__(self, other: Index | int) -> Index:
        if type(other) is int:
            return Index(self.terms, self.offset + other) if other else self
        other = Index.of(other)
        if not other.terms:
            return Index(self.terms, self.offset + other.offset)
        return _sum(self.terms + other.terms, self.offset + other.offset)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        if type(factor) is int and factor == 1:
            return self
        terms = tuple([(atom, n * factor) for atom, n in self.terms])
        return Index(terms, self.offset * factor) if structure(factor) else Index()

    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + Index.of(other) * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        """Python's `divmod`, with the multiples of `divisor` taken out first."""
        parts = [(atom, n, exact_quotient(n, divisor)) for atom, n in self.terms]
        whole = Index(tuple((atom, times) for atom, _, times in parts if times is not None))
        rest = Index(tuple((atom, n) for atom, n, times in parts if times is None), self.offset)
        carry = rest._multiples_below(divisor)
        whole, rest = whole + carry, rest - carry * divisor
        if surely_le(rest.high, divisor - 1):
            return whole, rest
        # If the high-order terms share a factor with the divisor, and the low-order terms vary by
        # less than that factor, then the low-order terms do not change the quotient.
        for count in range(1, len(rest.terms) + 1):
            unit = common_factor(divisor, *(n for _, n in rest.terms[:count]))
            if surely_equal(unit, 1) or not surely_le(1, unit):
                break
            head = Index(tuple((a, n // unit) for a, n in rest.terms[:count]))
            tail = Index(rest.terms[count:], rest.offset)
            carry = tail._multiples_below(unit)
            if surely_le(tail.high, (carry + 1) * unit - 1):
                high, low = divmod(head + carry, divisor // unit)
                return whole + high, low * unit + tail - carry * unit
        quotient = Derived("div", rest, divisor, 0, rest.high // maximum(divisor, 1))
        return whole + Index.of(quotient), Index.of(Derived("mod", rest, divisor, 0, divisor - 1))

    def _multiples_below(self, divisor: int) -> int:
        """A count of `divisor`s that this index is never below. With fixed sizes, the greatest."""
        if varies(self.low, divisor):
            for count in (whole_part(self.low, divisor), 0):
                if surely_le(count * divisor, self.low):
                    return count
        return self.low // maximum(divisor, 1)  # no element is computed if it is 0

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def at_most(self, limit: int) -> Index:
        if surely_le(self.high, limit):
            return self
        return Index.of(Derived("min", self, limit, minimum(self.low, limit), limit))

    def at_least(self, limit: int) -> Index:
        if surely_le(limit, self.low):
            return self
        return Index.of(Derived("max", self, limit, limit, maximum(self.high, limit)))

    def clamped(self, size: int) -> Index:
        """The nearest index into an axis of `size`."""
        return self.at_least(0).at_most(size - 1)

    @property
    def expr(self) -> Expr:
        if self.terms or varies(self.offset):
            return leaf(self, DType.INT32)
        return const(int(self.offset), DType.INT32)

    def below(self, limit: int) -> Expr:
        """Range analysis has only numbers, so where sizes vary it is given the difference."""
        return (self - limit).expr < 0 if varies(limit, self.low, self.high) else self.expr < limit

    def inside(self, size: int) -> Expr:
        return (self.expr >= 0) & self.below(size)

    def substitute(self, values: Mapping[Atom, Index]) -> Index:
        if self.atoms.isdisjoint(values):
            return self
        result = Index((), self.offset)
        for atom, n in self.terms:
            term = values.get(atom, Index.of(atom))
            if isinstance(atom, Derived) and not atom.operand.atoms.isdisjoint(values):
                term = _DERIVE[atom.op](atom.operand.substitute(values), atom.amount)
            result += term * n
        return result

    def distances(self, counter: Counter, values: Sequence[int]) -> list[int] | None:
        """How much it grows as `counter` goes from 0 to each of `values`, if nothing else matters.

        None may only mean that this needs `substitute`, which is far slower.
        """
        moving = [(atom, n) for atom, n in self.terms if counter in _atoms_of(atom)]
        if (found := Index(tuple(moving))._evaluated(counter, [0, *values])) is None:
            return None
        return [number - found[0] for number in found[1:]]

    def _evaluated(self, counter: Counter, values: list[int]) -> list[int] | None:
        total = [self.offset] * len(values)
        for atom, n in self.terms:
            if atom is counter:
                part = values
            elif (
                isinstance(atom, Derived)
                and not varies(atom.amount, atom.operand.offset, *dict(atom.operand.terms).values())
                and (operands := atom.operand._evaluated(counter, values))
            ):
                part = [_ON_NUMBERS[atom.op](x, atom.amount) for x in operands]
            else:
                return None
            total = [before + x * n for before, x in zip(total, part)]
        return total

    @_Cached
    def atoms(self) -> frozenset[Atom]:
        """The counters and computed indices that this depends on."""
        return frozenset().union(*[_atoms_of(atom) for atom, _ in self.terms])


_DERIVE = {
    "div": Index.__floordiv__,
    "mod": Index.__mod__,
    "min": Index.at_most,
    "max": Index.at_least,
}
_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
}
Position = tuple[Index, ...]


def _atoms_of(atom: Atom) -> Collection[Atom]:
    return atom.operand.atoms if isinstance(atom, Derived) else (atom,)


def _least(n: int, atom: Atom) -> int:
    if surely_le(0, n):
        return n * atom.low
    return n * atom.high if surely_le(n, 0) else minimum(n * atom.low, n * atom.high)


def _sum(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    factors: dict[Atom, int] = {}
    for atom, n in terms:
        factors[atom] = factors.get(atom, 0) + n
    for atom, n in factors.items():
        if isinstance(atom, Derived) and atom.op == "mod":  # x // d * d + x % d is x
            quotient = replace(atom, op="div")
            if quotient in factors and surely_equal(factors[quotient], n * atom.amount):
                others = (term for term in factors.items() if term[0] not in (atom, quotient))
                return _sum([*others, *(atom.operand * n).terms], offset + atom.operand.offset * n)
    kept = (term for term in factors.items() if structure(term[1]))
    return Index(tuple(sorted(kept, key=lambda x: (-abs(typical(x[1])), -degree(x[1])))), offset)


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
