"""What readers require of the operands that are data: indices, lengths and divisors.

A check returns its operand, which the reader must use in place of the unchecked one.
"""

from __future__ import annotations

from samebits import tosa
from samebits.errors import Requirement, require
from samebits.ir import DType, Shape, Value
from samebits.ir.graph import current_sources
from samebits.ir.sizes import is_zero, surely_equal, surely_le


def _checked(
    x: Value, tested: Value, rule: str, low: int, high: int, excluded: int | None = None
) -> Value:
    dtype = tested.dtype
    require(dtype.is_integer, f"{rule}, so it cannot be {dtype}")
    low, high = max(low, dtype.min), min(high, dtype.max)
    if (excluded, low, high) == (None, dtype.min, dtype.max) or is_zero(tested.type.size):
        return x
    if surely_le(high + 1, low):  # no value passes. Use an empty range whose bounds fit every type
        low, high = 1, 0
    check = tosa.Check(Requirement(next(iter(current_sources()), ""), rule, low, high, excluded))
    known = tested.literal if x.is_constant else tested.data
    return x if known is not None and check.passes(known) else check(x, tested)


def within(x: Value, low: int, high: int, role: str, tested: Value | None = None) -> Value:
    """Every element of `tested`, which is `x` by default, must be from `low` to `high`."""
    return _checked(x, tested or x, f"{role} must be from {low} to {high}", low, high)


def at_least(x: Value, low: int, role: str) -> Value:
    return _checked(x, x, f"{role} must be at least {low}", low, DType.UINT64.max)


def at_most(x: Value, high: int, role: str) -> Value:
    return _checked(x, x, f"{role} must be at most {high}", DType.INT64.min, high)


def holds(x: Value, condition: Value, rule: str) -> Value:
    """Every element of `condition` must be true."""
    return _checked(x, tosa.cast(condition, DType.INT8), rule, 1, 1)


def indices(x: Value, size: int, *, from_end: bool = False, role: str = "an index") -> Value:
    """Check indices into an axis of `size`. `from_end` allows negative ones."""
    return within(x, -size if from_end else 0, size - 1, role)


def coordinates(x: Value, sizes: Shape, *, from_end: bool = False, role: str = "an index") -> Value:
    """The last axis of `x` holds an index for each of the first `sizes`."""
    require(x.rank, "the indices need an axis of coordinates")
    sizes, result = sizes[: x.shape[-1]], x
    if sizes and all(surely_equal(size, sizes[0]) for size in sizes):
        return indices(x, sizes[0], from_end=from_end, role=role)
    for at, size in enumerate(sizes):
        column = tosa.slice_axis(x, x.rank - 1, at, at + 1)
        result = within(result, -size if from_end else 0, size - 1, role, column)
    return result


def divisor(x: Value) -> Value:
    """No element may be zero, or the zero point if `x` is quantised."""
    tested, zero, rule = x, 0, "a divisor must not be zero"
    if x.dtype.is_float:
        tested = tosa.cast(tosa.logical_not(tosa.equal(x, 0)), DType.INT8)
    elif x.quantization and x.quantization.axis is None:
        zero = x.quantization.zero_point
        rule += f", which is stored as {zero}"
    return _checked(x, tested, rule, tested.dtype.min, tested.dtype.max, zero)


def integer_divisor(x: Value) -> Value:
    """Floats may be zero."""
    return divisor(x) if x.dtype.is_integer else x
