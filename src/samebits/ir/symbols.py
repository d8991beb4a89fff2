"""The symbols of one compilation: what is known about them, and the guards that were assumed.

An expression is a polynomial in *factors*. A factor is a symbol, or else the floor quotient, the
minimum or the maximum of two such polynomials. `sizes.py` makes expressions act as integers.
"""

from __future__ import annotations

import logging
import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal

from samebits.ir.polynomials import Polynomial, common_term

log = logging.getLogger("samebits.guards")

_LARGEST_CONSTANT = 2**62
Operation = Literal["div", "min", "max"]
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.floordiv,
    "min": min,
    "max": max,
}


@dataclass
class Factor:
    """It lies from `low` to `high`. `hint` is its value in the call that is being compiled for.

    `typical` is the value to tune for. A symbol has no `op` and no `operands`.
    """

    name: str
    hint: int
    typical: int
    low: int
    high: int
    op: Operation | None = None
    operands: tuple[Polynomial, ...] = ()


class Symbols:
    """Each of `guards` must not be negative. The first ones are the symbols' own ranges."""

    def __init__(self) -> None:
        self.factors: list[Factor] = []
        self.guards: list[Polynomial] = []
        self.replacements: list[tuple[int, Polynomial]] = []  # factors that an equality removed
        self._derived: dict[tuple[Operation, Polynomial, Polynomial], int] = {}
        self._least: dict[Polynomial, int] = {}  # what guards say about more than one factor
        self._proofs: dict[Polynomial, bool] = {}
        self._bounds: dict[Polynomial, tuple[int, int]] = {}
        self._typical: dict[Polynomial, int] = {}
        self.results: dict[Hashable, Any] = {}  # of operators on sizes; a guard keeps each true

    @property
    def hints(self) -> tuple[int, ...]:
        """One for each symbol, in the order in which a program takes their values."""
        return tuple(factor.hint for factor in self.factors if factor.op is None)

    def declare(self, name: str, hint: int, low: int, high: int, typical: int) -> Polynomial:
        assert low <= hint <= high
        symbol = Polynomial.variable(len(self.factors))
        self.factors.append(Factor(name, hint, min(typical, high), low, high))
        self.guards += symbol - low, -symbol + high
        return symbol

    def hint(self, p: Polynomial) -> int:
        return p.evaluate(lambda at: self.factors[at].hint)

    def typical(self, p: Polynomial) -> int:
        if p not in self._typical:
            found = p.evaluate(lambda at: self.factors[at].typical)
            self._typical[p] = found if found > 0 else self.hint(p)
        return self._typical[p]

    def text(self, p: Polynomial) -> str:
        return p.format(lambda at: self.factors[at].name)

    def guard_text(self, guard: Polynomial) -> str:
        larger = Polynomial({monomial: n for monomial, n in guard.terms.items() if n > 0})
        return f"{self.text(larger)} >= {self.text(larger - guard)}"

    # Building expressions

    def derive(self, op: Operation, a: Polynomial, b: Polynomial) -> Polynomial:
        """`op(a, b)` in its simplest form. A divisor must be positive."""
        found = self._simplified(op, a, b)
        replaced = (
            at for at, (factor, _) in enumerate(self.replacements) if factor in found.variables
        )
        return self.updated(found, next(replaced, len(self.replacements)))

    def _simplified(self, op: Operation, a: Polynomial, b: Polynomial) -> Polynomial:
        if op == "div":
            whole, rest = a.divided(b)
            return whole + (
                self._by_number(rest, b.constant) if b.is_constant else self._by(rest, b)
            )
        for smaller, larger in ((a, b), (b, a)):
            if self.proves(larger - smaller):
                return smaller if op == "min" else larger
        return self._factor(op, *sorted((a, b), key=lambda p: p.ordered, reverse=True))

    def _by(self, a: Polynomial, divisor: Polynomial) -> Polynomial:
        for quotient in (0, -1):
            if self.proves(rest := a - divisor * quotient) and self.proves(divisor - rest - 1):
                return Polynomial.of(quotient)
        return self._factor("div", a, divisor)

    def _by_number(self, a: Polynomial, divisor: int) -> Polynomial:
        """Equal quotients get one form, such as `(n + 3) // 4` for `((n - 1) // 2 + 2) // 2`."""
        low, high = self.bounds(a)
        if low // divisor == high // divisor:
            return Polynomial.of(low // divisor)
        if a.ordered[0][1] < 0:
            return -self._by_number(-a + divisor - 1, divisor)
        common = math.gcd(a.content, divisor)
        a, divisor = Polynomial({m: n // common for m, n in a.terms.items()}), divisor // common
        whole, rest = divmod(a.constant, divisor)
        if (inner := self._lone_factor(a - a.constant)) and inner.op == "div":
            dividend, first = inner.operands
            return self._simplified("div", dividend + first * rest, first * divisor) + whole
        return self._factor("div", a - whole * divisor, Polynomial.of(divisor)) + whole

    def _lone_factor(self, p: Polynomial) -> Factor | None:
        number = min(p.variables, default=0)
        return self.factors[number] if p == Polynomial.variable(number) else None

    def _factor(self, op: Operation, a: Polynomial, b: Polynomial) -> Polynomial:
        if (op, a, b) not in self._derived:
            function, texts = OPERATIONS[op], [self.text(a), self.text(b)]
            left, right = self.bounds(a), self.bounds(b)
            name = f"{op}({texts[0]}, {texts[1]})"
            if op == "div":
                right = max(right[0], 1), right[1]
                name = "({} // {})".format(*(f"({x})" if " " in x else x for x in texts))
            corners = [function(x, y) for x in left for y in right]
            hint, typical = (function(at(a), at(b)) for at in (self.hint, self.typical))
            self._derived[op, a, b] = len(self.factors)
            self.factors.append(Factor(name, hint, typical, min(corners), max(corners), op, (a, b)))
        return Polynomial.variable(self._derived[op, a, b])

    def updated(self, p: Polynomial, done: int) -> Polynomial:
        """`p` after all the replacements, of which it has had the first `done`."""
        for factor, value in self.replacements[done:]:
            p = self._replaced(p, factor, value)
        return p

    def _replaced(self, p: Polynomial, old: int, new: Polynomial) -> Polynomial:
        def value_of(number: int) -> Polynomial:
            factor, unchanged = self.factors[number], Polynomial.variable(number)
            if factor.op is None or number == old or not self.mentions(unchanged, old):
                return new if number == old else unchanged
            return self._simplified(factor.op, *(x.substitute(value_of) for x in factor.operands))

        return p.substitute(value_of) if self.mentions(p, old) else p

    def mentions(self, p: Polynomial, wanted: int) -> bool:
        inner = (x for at in p.variables if at > wanted for x in self.factors[at].operands)
        return wanted in p.variables or any(self.mentions(x, wanted) for x in inner)

    # What is known

    def bounds(self, p: Polynomial) -> tuple[int, int]:
        """Measuring each factor from its lower end shows, for example, that `a * b - a >= 0`."""
        if p in self._bounds:
            return self._bounds[p]
        shifted = p.substitute(lambda at: Polynomial.variable(at) + self.factors[at].low)
        low = high = shifted.constant
        for monomial, n in shifted.terms.items():
            if monomial:
                reach = n * math.prod(
                    self.factors[at].high - self.factors[at].low for at in monomial
                )
                low, high = low + min(reach, 0), high + max(reach, 0)
        self._bounds[p] = low, high
        return low, high

    def proves(self, p: Polynomial) -> bool:
        """Whether `p >= 0` follows from the ranges and the guards. False may mean "unknown"."""
        if p.is_constant:
            return p.constant >= 0
        if p not in self._proofs:
            self._proofs[p] = self.hint(p) >= 0 and (
                self.bounds(p)[0] >= 0 or self._was_guarded(p) or self._holds_by_definition(p)
            )
        return self._proofs[p]

    def _was_guarded(self, p: Polynomial) -> bool:
        varying, least = self._as_lower_bound(p)
        return varying in self._least and self._least[varying] >= least

    def _holds_by_definition(self, p: Polynomial) -> bool:
        """Remove the newest quotient, minimum or maximum, using what it is in terms of others."""
        number = max((at for at in p.variables if self.factors[at].op), default=None)
        if number is None:
            return False
        scale, rest = p.divided(Polynomial.variable(number))
        if number in scale.variables:
            return False
        op, (a, b) = self.factors[number].op, self.factors[number].operands
        rises, falls = self.proves(scale), self.proves(-scale)
        if op == "div":  # b * (a // b) is from a - b + 1 to a, and p >= 0 if b * p > -b
            worst = a - b + 1 if rises else a
            return (rises or falls) and self.proves(scale * worst + b * rest + b - 1)
        one_will_do = rises if op == "max" else falls
        return (any if one_will_do else all)(self.proves(scale * x + rest) for x in (a, b))

    def _as_lower_bound(self, p: Polynomial) -> tuple[Polynomial, int]:
        """`p >= 0` as `varying >= least`, with common factors taken out."""
        common = p.content
        varying = Polynomial({m: n // common for m, n in p.terms.items() if m})
        return varying, -(p.constant // common)

    # Deciding, by the hints if nothing else does

    def is_not_negative(self, p: Polynomial) -> bool:
        holds = self.hint(p) >= 0
        self._assume(p if holds else -p - 1)
        return holds

    def is_zero(self, p: Polynomial) -> bool:
        if p.is_constant:
            return not p.constant
        common = common_term([p])
        if self.proves(common - 1):
            p = p.divided(common)[0]
        if self.hint(p):
            self._assume(self.derive("max", p, -p) - 1)
            return False
        done = len(self.replacements)
        self._assume(p)
        self._assume(-self.updated(p, done))
        self._eliminate(self.updated(p, done))
        return True

    def _assume(self, p: Polynomial) -> None:
        if not self.proves(p):
            # A test against the ends of int64 gets a stricter guard, which int64 can compute.
            stricter = p - max(p.constant - _LARGEST_CONSTANT, 0)
            self.guards.append(stricter if self.hint(stricter) >= 0 else p)
            if log.isEnabledFor(logging.DEBUG):
                log.debug("assuming %s", self.guard_text(p), stack_info=True)
            self._learn(p)

    def _learn(self, p: Polynomial) -> None:
        """Take `p >= 0` as known."""
        if p.is_constant:
            return
        self._proofs = {known: True for known, holds in self._proofs.items() if holds}
        self._bounds.clear()
        varying, least = self._as_lower_bound(p)
        self._least[varying] = max(self._least.get(varying, least), least)
        if factor := self._lone_factor(varying):
            factor.low = max(factor.low, least)
        elif factor := self._lone_factor(-varying):
            factor.high = min(factor.high, -least)
        else:
            return
        if factor.low == factor.high:
            self.replacements.append((min(varying.variables), Polynomial.of(factor.low)))
        if factor.op == "div":
            a, b = factor.operands
            self._learn(a - b * factor.low)
            self._learn(b * (factor.high + 1) - a - 1)

    def _eliminate(self, zero: Polynomial) -> None:
        """Use an equality to replace a factor, so that sizes that are equal look alike."""
        for number in sorted(zero.variables, reverse=True):
            sign = zero.terms.get((number,), 0)
            value = Polynomial.variable(number) - zero * sign
            grows = all(n > 0 for monomial, n in value.terms.items() if monomial)
            if abs(sign) == 1 and grows and not self.mentions(value, number):
                self.replacements.append((number, value))
                self._learn(value - self.factors[number].low)
                self._learn(-value + self.factors[number].high)
                return
