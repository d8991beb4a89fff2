"""Polynomials with integer coefficients, in variables that are numbered."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

Monomial = tuple[int, ...]
"""The numbers of its variables, highest first. A power repeats its variable."""


class Polynomial:
    """Immutable, and in a normal form, so `==` says whether two are the same function."""

    __slots__ = ("_hash", "is_constant", "terms")

    def __init__(self, terms: Mapping[Monomial, int]):
        self.terms = {monomial: n for monomial, n in terms.items() if n}
        self.is_constant = len(self.terms) == (() in self.terms)
        self._hash: int | None = None

    @staticmethod
    def of(value: Polynomial | int) -> Polynomial:
        return value if isinstance(value, Polynomial) else Polynomial({(): value})

    @staticmethod
    def variable(number: int) -> Polynomial:
        return Polynomial({(number,): 1})

    @property
    def constant(self) -> int:
        return self.terms.get((), 0)

    @property
    def variables(self) -> set[int]:
        return {variable for monomial in self.terms for variable in monomial}

    @property
    def ordered(self) -> list[tuple[Monomial, int]]:
        """The terms, from the highest degree to the constant."""
        return sorted(self.terms.items(), key=lambda term: (len(term[0]), term[0]), reverse=True)

    @property
    def content(self) -> int:
        """The greatest common divisor of the coefficients, leaving out the constant."""
        return math.gcd(*(n for monomial, n in self.terms.items() if monomial))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __add__(self, other: Polynomial | int) -> Polynomial:
        terms = dict(self.terms)
        for monomial, n in Polynomial.of(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + n
        return Polynomial(terms)

    def __neg__(self) -> Polynomial:
        return self * -1

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        if not isinstance(other, Polynomial):
            return self if other == 1 else Polynomial({m: n * other for m, n in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, reverse=True))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Polynomial(terms)

    def divided(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """A quotient and a remainder, by long division. The remainder is 0 if it can be."""
        (leading, scale), pending = divisor.ordered[0], self
        quotient, remainder = {}, {}
        while pending.terms:
            monomial, n = pending.ordered[0]
            if n % scale == 0 and (rest := _without(monomial, leading)) is not None:
                quotient[rest] = n // scale
                pending -= divisor * Polynomial({rest: n // scale})
            else:
                remainder[monomial] = n
                pending -= Polynomial({monomial: n})
        return Polynomial(quotient), Polynomial(remainder)

    def evaluate(self, value_of: Callable[[int], int]) -> int:
        return sum(n * math.prod(map(value_of, monomial)) for monomial, n in self.terms.items())

    def substitute(self, value_of: Callable[[int], Polynomial]) -> Polynomial:
        total = Polynomial({})
        for monomial, n in self.terms.items():
            total += math.prod(map(value_of, monomial), start=Polynomial.of(n))
        return total

    def format(self, name_of: Callable[[int], str]) -> str:
        """As Python and C both write it."""
        terms = (
            " * ".join([*map(name_of, monomial[::-1]), *[str(abs(n))] * (abs(n) != 1)]) or "1"
            for monomial, n in self.ordered
        )
        signs = (" - " if n < 0 else " + " for _, n in self.ordered)
        text = "".join(sign + term for sign, term in zip(signs, terms))
        return ("-" * text.startswith(" - ") + text[3:]) or "0"


def common_term(polynomials: Iterable[Polynomial]) -> Polynomial:
    """The largest single term that divides each of these, not all of which are 0."""
    (shared, scale), *others = (term for each in polynomials for term in each.terms.items())
    for monomial, n in others:
        distinct = dict.fromkeys(shared)
        shared = tuple(v for v in distinct for _ in range(min(shared.count(v), monomial.count(v))))
        scale = math.gcd(scale, n)
    return Polynomial({shared: abs(scale)})


def _without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for variable in factor:
        if variable not in rest:
            return None
        rest.remove(variable)
    return tuple(rest)
