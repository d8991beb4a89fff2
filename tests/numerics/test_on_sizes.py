"""Float arithmetic on sizes against NumPy's: an answer is right wherever its guards hold."""

import itertools

import numpy as np
import pytest

from samebits.ir import DType
from samebits.ir.sizes import hint, symbol
from samebits.ir.symbols import Symbols
from samebits.numerics.evaluate import compute
from samebits.numerics.on_sizes import evaluate_on_sizes
from samebits.numerics.rounding import round_to_integer
from samebits.numerics.scalar import Expr, leaf, select

STEPS = [
    lambda x: x / 3,
    lambda x: x / 8,
    lambda x: x / 1.5,
    lambda x: x * 49,
    lambda x: x / 49,
    lambda x: x * 0.75,
    lambda x: x * 0.1,
    lambda x: 7.5 - x,
    lambda x: select(x < 2, -x, abs(x)),
    lambda x: x.cast(DType.FLOAT16).cast(x.dtype),
]
SIZES = [1, 2, 5, 6, 49, 70, 2049, 2**22 + 1, 2**24 - 1, 2**24, 2**24 + 1]


def followed(function, size):
    symbols = Symbols()
    found = evaluate_on_sizes(function(leaf(symbol(symbols, "n", size, 1, 2**31), DType.INT64)))
    return None if found is None else hint(found)


@pytest.mark.parametrize("whole", [Expr.floor, Expr.ceil, Expr.rint])
def test_a_size_that_passes_through_floats_is_exact_or_is_left_alone(whole):
    answered = 0
    for first, second in itertools.product(STEPS, repeat=2):

        def function(n, first=first, second=second):
            return round_to_integer(whole(second(first(n.cast(DType.FLOAT32)))), DType.INT64)

        with np.errstate(over="ignore", invalid="ignore"):
            expected = compute(function, np.array(SIZES))
        for size, right in zip(SIZES, expected):
            found = followed(function, size)
            assert found in (None, right)
            answered += found is not None
    assert answered > 20
