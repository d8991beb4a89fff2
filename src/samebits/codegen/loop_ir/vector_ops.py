"""The expressions that only code generators make: calls of intrinsics, and moves between lanes."""

from __future__ import annotations

from collections.abc import Iterable

from samebits.ir import DType
from samebits.numerics.scalar import Expr


def call(name: str, dtype: DType, *args: Expr, lanes: int = 1) -> Expr:
    """The function `sb_NAME` of the target's header.

    Inside `Vectors.over` it must work on each lane alone, and it becomes `sb_NAME_i32x8` or alike.
    """
    return Expr("call", dtype, args, f"sb_{name}", lanes)


def shuffle(picks: Iterable[int], *vectors: Expr) -> Expr:
    """A vector of these lanes of one or two vectors, counting on from the first into the second."""
    lanes = list(picks)
    return Expr("shuffle", vectors[0].dtype, vectors, lanes, len(lanes))


def splat(x: Expr, lanes: int, lane: int = 0) -> Expr:
    """A scalar, or one `lane` of a vector, in each of `lanes`."""
    if x.lanes > 1:
        return shuffle([lane] * lanes, x)
    return x if lanes == 1 else Expr("vector", x.dtype, (x,), lanes=lanes)
