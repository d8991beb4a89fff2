"""Sizes that vary against Python's integers: wherever the guards hold, every answer is right."""

import itertools
import operator

import numpy as np
import pytest

from samebits.codegen.loop_ir.index import Counter, Index
from samebits.ir import sizes
from samebits.ir.sizes import polynomial_of, surely_le, symbol
from samebits.ir.symbols import Symbols

HIGH = 9
POINTS = list(itertools.product(range(1, HIGH + 1), repeat=2))
_FUNCTIONS = {"div": operator.floordiv, "min": min, "max": max}


def declared(*hints):
    symbols = Symbols()
    return symbols, *(symbol(symbols, name, n, 1, HIGH) for name, n in zip("ab", hints))


def value(symbols, p, point):
    def factor(at):
        op, operands = symbols.factors[at].op, symbols.factors[at].operands
        return _FUNCTIONS[op](*(x.evaluate(factor) for x in operands)) if op else point[at]

    return p.evaluate(factor)


def admitted(symbols):
    return [x for x in POINTS if all(value(symbols, g, x) >= 0 for g in symbols.guards)]


STEPS = [
    lambda x, y, n: x + y,
    lambda x, y, n: x - y + n,
    lambda x, y, n: x * y,
    lambda x, y, n: x * n - 3,
    lambda x, y, n: (x + n) // (n + 1),
    lambda x, y, n: x % n,
    lambda x, y, n: x // (y or 1),
    lambda x, y, n: sizes.minimum(x, y),
    lambda x, y, n: sizes.maximum(x, n),
    lambda x, y, n: x if x < y else -y,
    lambda x, y, n: x + 1 if x == y else y,
    lambda x, y, n: x if sizes.equal_shapes((x, n), (y, x)) else y,
]


def computed(seed, a, b):
    rng, values = np.random.default_rng(seed), [a, b]
    for _ in range(7):
        x, y = (values[at] for at in rng.integers(len(values), size=2))
        values.append(STEPS[rng.integers(len(STEPS))](x, y, int(rng.integers(1, 5))))
    return values


def test_arithmetic_and_proofs_are_those_of_integers():
    proved = 0
    for seed in range(150):
        symbols, a, b = declared(*(hints := POINTS[seed * 7 % len(POINTS)]))
        found = computed(seed, a, b)
        pairs = itertools.permutations(range(len(found)), 2)
        ordered = [(i, j) for i, j in pairs if surely_le(found[i], found[j])]
        proved += len(ordered)
        assert hints in admitted(symbols)
        for point in admitted(symbols):
            expected = computed(seed, *point)
            assert [value(symbols, polynomial_of(x), point) for x in found] == expected
            assert all(expected[i] <= expected[j] for i, j in ordered)
    assert proved > 2500


@pytest.mark.parametrize(
    "untaught",
    [
        lambda n: n in {1, 2},
        lambda n: {n: 1}.get(4),
        lambda n: sorted([5, n, 2]).index(5),
        lambda n: len(range(n)),
        lambda n: len([0] * n),
        lambda n: n.bit_length(),
        lambda n: n / 2,
        lambda n: 1 << n,
        lambda n: np.array([n, 1]).tobytes(),
        lambda n: np.zeros((n, 2)).size,
        lambda n: np.float32(n).tobytes(),
        lambda n: np.divide(np.float32([1]), n).tobytes(),
        lambda n: (np.int8([3]) * n).tobytes(),
    ],
)
def test_code_for_integers_guards_what_it_learns(untaught):
    symbols, a, _ = declared(3, 3)
    found = untaught(a)
    assert all(untaught(n) == found for n, _ in admitted(symbols))


def test_what_follows_from_the_ranges_needs_no_guard():
    symbols, a, b = declared(1, 4)
    half = (a - 1) // 2 + 1
    assert a * b >= a and a * b * 6 // (b * 2) == 3 * a and 2 * half >= a and a % 4 < 4
    assert (half - 1) // 2 + 1 == (a + 3) // 4 and (a * b - 1) // b == a - 1
    assert admitted(symbols) == POINTS


def test_an_equality_makes_sizes_alike():
    symbols, a, b = declared(3, 4)
    area = a * b
    assert b == a + 1 and str(area) == "a * a + a"
    assert admitted(symbols) == [(n, n + 1) for n in range(1, HIGH)]


def test_an_index_with_such_sizes_adds_no_guard_and_keeps_its_bounds():
    def compute(seed, i, j, a, b, at_most):
        rng, x = np.random.default_rng(seed), i
        for _ in range(4):
            n = [a, b, a * b, 2 * a, (b + 1) // 2, 3][rng.integers(6)]
            x = [x * n + j, x - n, x // n, x % n, at_most(x, n)][rng.integers(5)]
        return x

    def index_value(index, values):
        def atom_value(atom):
            if isinstance(atom, Counter):
                return values[atom]
            x, n = index_value(atom.operand, values), size(atom.amount)
            assert x >= 0 or atom.op in ("min", "max")
            return (_FUNCTIONS | {"mod": operator.mod})[atom.op](x, n)

        return size(index.offset) + sum(size(n) * atom_value(atom) for atom, n in index.terms)

    def size(n):
        return value(symbols, polynomial_of(n), point)

    for seed in range(40):
        symbols, a, b = declared(4, 5)
        i, j = Counter(0, b - 1), Counter(0, a - 1)
        index = compute(seed, Index.of(i), Index.of(j), a, b, Index.at_most)
        assert admitted(symbols) == POINTS
        for point in [(1, 1), (1, 4), (3, 1), (2, 3), (5, 4)]:
            for at in itertools.product(range(point[1]), range(point[0])):
                expected = compute(seed, *at, *point, min)
                assert index_value(index, dict(zip((i, j), at))) == expected
                assert size(index.low) <= expected <= size(index.high)
