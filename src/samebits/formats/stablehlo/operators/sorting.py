"""Sorting, which is always stable, and top-k."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from samebits import tosa
from samebits.formats.ops import arrays
from samebits.formats.ops.operands import normalized_axis
from samebits.formats.stablehlo.module import HloBlock
from samebits.formats.stablehlo.operators.elementwise import is_negative_zero, orderable
from samebits.formats.stablehlo.tensor import HloCall, Tensor, reads
from samebits.ir import DType, Value, constant
from samebits.ir.sizes import structure
from samebits.layers.arranging import take


class Sorted(NamedTuple):
    """The note on a sorted tensor. `first(k)` finds its start along `axis` without the rest."""

    axis: int
    first: Callable[[int], Value]


def _total_key(x: Value) -> Value:
    """TOP_K takes the two zeros for equal, so -0 becomes the negative number that is next to it."""
    if not x.dtype.is_float:
        return x
    x = orderable(x)
    wide = x if x.dtype is DType.FLOAT64 else tosa.cast(x, DType.FLOAT32)
    return tosa.select(is_negative_zero(wide), -np.finfo(wide.dtype.numpy).smallest_subnormal, wide)


def _key(
    call: HloCall, comparator: HloBlock, operands: Sequence[Value]
) -> tuple[Value, bool] | None:
    """What to sort by, and whether it descends, if the comparator compares one key of each side."""
    last = next((op for op in comparator.operations if op.results == comparator.results), None)
    if last is None or last.attributes.get("comparison_direction") not in ("LT", "GT"):
        return None
    # The parameters alternate between the sides, so one side is the other moved on by one.
    (left,), (right,) = (comparator.expressions([x], at) for at, x in enumerate(last.operands))
    if left != right or not _reads_only_even(left):
        return None
    twice = [x for x in operands for _ in range(2)]
    (key,) = call.mapped(replace(comparator, results=last.operands[:1]), twice)
    key = tosa.cast(key, DType.INT8) if key.dtype is DType.BOOL else key
    is_total = last.attributes.get("compare_type") == "TOTALORDER"
    return _total_key(key) if is_total else key, last.attributes["comparison_direction"] == "GT"


def _reads_only_even(expression: object) -> bool:
    if isinstance(expression, tuple):
        return all(map(_reads_only_even, expression[1:]))
    return expression % 2 == 0 if isinstance(expression, int) else True


def _network(call: HloCall, comparator: HloBlock, operands: Sequence[Value], axis: int) -> Value:
    """The sorted order under any comparator, from a bitonic network with a loop over its stages.

    Each stage pairs a position with its exclusive or by a mask. In this form of the network, the
    smaller element always goes first, so a length that is no power of two needs no padding.
    """
    shape, masks, block = operands[0].shape, list[int](), 1
    while block < shape[axis]:
        masks += [2 * block - 1, *(block >> shift for shift in range(1, block.bit_length()))]
        block *= 2
    own = tosa.arange(shape[axis])
    along = partial(tosa.reshape, shape=[n if at == axis else 1 for at, n in enumerate(shape)])

    def stage(number: Value, order: Value) -> list[Value]:
        partner = tosa.bitwise_xor(own, take(constant(masks, DType.INT32), 0, number))
        partner = tosa.select(tosa.greater(shape[axis], partner), partner, own)
        other = take(order, axis, partner)
        pairs = [[arrays.gather_elements(x, at, axis) for at in (order, other)] for x in operands]
        (is_less,) = call.mapped(comparator, [x for pair in pairs for x in pair])
        is_greater = take(is_less, axis, partner)
        is_decided = tosa.logical_xor(is_less, is_greater)
        goes_first = tosa.select(is_decided, is_less, tosa.greater(other, order))
        moves = tosa.logical_xor(goes_first, along(tosa.greater(partner, own)))
        return [tosa.add(number, 1), tosa.select(moves, other, order)]

    start = [constant(0, DType.INT32), tosa.broadcast_to(along(own), shape)]
    if not masks:
        return start[1]
    return tosa.while_loop(lambda number, _: [tosa.greater(len(masks), number)], stage, start)[1]


@reads("sort")
def sort(call: HloCall, *operands: Tensor, dimension: int = -1) -> Sequence[Tensor | Value]:
    (comparator,), values = call.regions, [x.value for x in operands]
    axis = normalized_axis(dimension, operands[0].rank)

    def picked(x: Tensor, order: Value) -> Value:
        is_order = x.is_iota(axis)
        return (
            tosa.cast(order, x.dtype) if is_order else arrays.gather_elements(x.value, order, axis)
        )

    if (found := _key(call, comparator, values)) is None:
        order = _network(call, comparator, values, axis)
        return [picked(x, order) for x in operands]
    key, descends = found
    orders: dict[Hashable, Value] = {}

    def first(x: Tensor, count: int) -> Value:
        if structure(count) not in orders:
            orders[structure(count)] = tosa.TopK(count, axis, descends).apply(key)[1]
        return picked(x, orders[structure(count)])

    return [Tensor.of(first(x, x.shape[axis]), Sorted(axis, partial(first, x))) for x in operands]


@reads("@mhlo.topk", "@stablehlo.dynamic_top_k")
def top_k(
    call: HloCall, x: Tensor, count: Tensor | None = None, *, k: int = 0, largest: bool = True
) -> list[Value]:
    k, axis = count.integers("a count")[0] if count else k, x.rank - 1
    _, order = tosa.TopK(k, axis, largest).apply(_total_key(x.value))
    return [arrays.gather_elements(x.value, order, axis), order]
