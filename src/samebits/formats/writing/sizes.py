"""Sizes that stay free in a written file, which computes them from the shapes of its inputs.

A session compiles again when a call breaks a guard. A file cannot, so it checks the guards itself.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Generic, TypeVar

from samebits.errors import UnsupportedError
from samebits.ir import Shape, Value
from samebits.ir.polynomials import Polynomial
from samebits.ir.sizes import Symbolic, maximum, minimum, polynomial_of, symbol, varies
from samebits.ir.symbols import OPERATIONS, Symbols
from samebits.ir.types import MAX_ELEMENTS

T = TypeVar("T")
Axis = tuple[str, int]  # an input's name, and a position in its shape

_OPERATIONS = OPERATIONS | {"min": minimum, "max": maximum}
_LIMIT = 1 << 30  # a guard with so large a constant only keeps a count within int32
_MILLIONS = 2_000_000  # a bound above this is checked, but not worth telling users


def evaluator(symbols: Symbols, values: Sequence[int]) -> Callable[[Polynomial], int]:
    """Evaluates expressions where the symbols have these values, which may be other symbols."""

    @cache
    def factor_value(at: int) -> int:
        if (factor := symbols.factors[at]).op is None:
            return values[at]
        return _OPERATIONS[factor.op](*map(evaluate, factor.operands))

    def evaluate(p: Polynomial) -> int:
        return p.evaluate(factor_value)

    return evaluate


def shape_at(shape: Iterable[int | Symbolic], values: Sequence[int]) -> Shape:
    """`shape` where the symbols have these values. It adds no guard."""
    return tuple(
        evaluator(size.symbols, values)(size.polynomial) if isinstance(size, Symbolic) else size
        for size in shape
    )


def with_wildcard(shape: Shape) -> Shape:
    """The operand of a reshape, which works out one size itself if that is -1."""
    if sum(map(varies, shape)) != 1:
        return shape
    return tuple(-1 if varies(size) else size for size in shape)


@dataclass(frozen=True)
class Conditions:
    """What a graph assumes: none of `guards`, which are expressions in `symbols`, is negative."""

    symbols: Symbols
    guards: Sequence[Polynomial]

    @staticmethod
    def of(symbols: Symbols, outputs: Iterable[Value]) -> Conditions:
        """The guards so far, without those that the limits or the symbols' final ranges imply.

        A size of 0 needs no guard if it leaves no element in any output.
        """
        fresh, hints, shapes = Symbols(), symbols.hints, [y.shape for y in outputs]
        declared = symbols.factors[: len(hints)]

        def least(at: int) -> int:
            point = [*hints[:at], 0, *hints[at + 1 :]]
            try:
                return int(not any(math.prod(shape_at(shape, point)) for shape in shapes))
            except ZeroDivisionError:
                return 0

        sizes = [
            symbol(fresh, x.name, x.hint, least(at), MAX_ELEMENTS) for at, x in enumerate(declared)
        ]
        given, evaluate = len(fresh.guards), evaluator(symbols, sizes)
        variables = list(map(Polynomial.variable, range(len(declared))))
        lows = (variable - x.low for variable, x in zip(variables, declared))
        highs = (-variable + x.high for variable, x in zip(variables, declared))
        limits = (guard for guard in symbols.guards if guard.constant >= _LIMIT)
        for guard in (*lows, *limits, *highs, *symbols.guards):
            fresh.is_not_negative(polynomial_of(evaluate(guard)))
        return Conditions(fresh, [x for x in fresh.guards[given:] if x.constant < _LIMIT])

    def hold_at(self, values: Sequence[int]) -> bool:
        evaluate = evaluator(self.symbols, values)
        return all(evaluate(guard) >= 0 for guard in self.guards)

    def without(self, ignored: Sequence[int]) -> Conditions:
        """Those that depend on none of the `ignored` symbols."""
        mentions = self.symbols.mentions
        guards = [x for x in self.guards if not any(mentions(x, at) for at in ignored)]
        return Conditions(self.symbols, guards)

    def texts(self) -> list[str]:
        """Without the bounds that only millions break, such as where float32 counts inexactly."""
        found: dict[Polynomial, str] = {}
        for guard in (x for x in self.guards if x.constant < _MILLIONS):
            if -guard in found:
                found[-guard] = found[-guard].replace(" >= ", " == ")
            else:
                found[guard] = self.symbols.guard_text(guard)
        return list(found.values())


@dataclass(frozen=True)
class FreeShapes:
    """For each of the `symbols`: an axis that has it, and the value that the file declares."""

    symbols: Symbols
    axes: Sequence[Axis]
    nominal: Sequence[int]


class SizeWriter(ABC, Generic[T]):
    """Computes each size once, in a vector of one integer. `T` identifies a tensor of the file."""

    def __init__(self, inputs: Mapping[str, Value]):
        self._inputs = inputs
        self._axes = {
            polynomial_of(size): (x, axis)
            for x in reversed(list(inputs.values()))
            for axis, size in enumerate(x.shape)
            if varies(size)
        }
        self._written: dict[Polynomial, T] = {}

    @abstractmethod
    def number(self, value: int) -> T: ...

    @abstractmethod
    def size_of(self, x: Value, axis: int) -> T: ...

    @abstractmethod
    def apply(self, operation: str, a: T, b: T) -> T:
        """`operation` is a key of `OPERATIONS`."""

    @abstractmethod
    def stop_unless_one(self, count: T, name: str) -> T:
        """The number 1, reshaped to `count` elements."""

    def write(self, size: int | Symbolic) -> T:
        if isinstance(size, Symbolic):
            return self._expression(size.symbols, size.polynomial)
        return self.number(size)

    def write_check(self, free: FreeShapes, outputs: Iterable[Value]) -> T | None:
        """A tensor that holds 1, and whose computation fails at sizes that break a guard.

        None if there is no guard. No size may be written after it, since it uses other symbols.
        """
        conditions = Conditions.of(free.symbols, outputs)
        if not conditions.guards:
            return None
        self._written = {}
        self._axes = {
            Polynomial.variable(at): (self._inputs[name], axis)
            for at, (name, axis) in enumerate(free.axes)
        }
        counts = (self._expression(conditions.symbols, -guard + 1) for guard in conditions.guards)
        worst = reduce(partial(self.apply, "max"), counts, self.number(1))
        return self.stop_unless_one(worst, " and ".join(["the sizes fit", *conditions.texts()]))

    def _expression(self, symbols: Symbols, p: Polynomial) -> T:
        if p not in self._written:
            self._written[p] = self._computed(symbols, p)
        return self._written[p]

    def _computed(self, symbols: Symbols, p: Polynomial) -> T:
        part = partial(self._expression, symbols)
        if p.is_constant:
            return self.number(p.constant)
        if p in self._axes:
            return self.size_of(*self._axes[p])
        (monomial, scale), *others = p.ordered
        if others:
            return reduce(
                partial(self.apply, "add"), (part(Polynomial({m: n})) for m, n in p.ordered)
            )
        factors = [*map(Polynomial.variable, monomial), *[Polynomial.of(scale)] * (scale != 1)]
        if factors[1:]:
            return reduce(partial(self.apply, "mul"), map(part, factors))
        if (factor := symbols.factors[monomial[0]]).op is None:
            raise UnsupportedError("a loop or a branch needs a size that its operands do not have")
        return self.apply(factor.op, *map(part, factor.operands))
