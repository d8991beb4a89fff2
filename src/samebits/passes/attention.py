"""Attention: two matrix products with a softmax between them, found in the TOSA graph.

Every file's spelling lowers to the same few operators, so it is found here and not in the model
graph. `hide_masked_keys` gives masks the meaning that lets a kernel leave their keys unread.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from samebits import tosa
from samebits.ir import DType, Graph, Node, Value
from samebits.ir.regions import all_nodes, map_regions
from samebits.ir.rewrite import reapplied, rebuild
from samebits.ir.sizes import surely_same
from samebits.tosa.products import as_factor

HIDING = -(2.0**96)
"""A mask at or below this hides its key. Adding any score below 2^71 would not change it."""

_MOVES = tosa.Reshape | tosa.Transpose
_LONGEST_PATH = 32  # nodes from the first product to the softmax


@dataclass(frozen=True)
class Attention:
    """The tensors between the two products. Each in a tuple is an operand of the next."""

    scores: tuple[Value, ...]  # from the first product to the softmax's operand
    largest: Value
    powers: Value
    total: Value
    weights: tuple[Value, ...]  # from the softmax's result to the second product's operand

    @staticmethod
    def ending_in(weights: Value) -> Attention | None:
        path = [weights]
        while (earlier := _before_zeroing(path[0])) is not None:
            path.insert(0, earlier)
        if (found := _as_softmax(path[0])) is None:
            return None
        x, largest, powers, total = found
        scores = _path_from_product(x, set(), _LONGEST_PATH)
        return Attention(scores, largest, powers, total, tuple(path)) if scores else None

    @property
    def is_masked(self) -> bool:
        return any(x.op in (tosa.add, tosa.select) for x in self.scores)


def hide_masked_keys(graph: Graph) -> Graph:
    """A graph in which neither a hidden key nor its value can affect attention's result."""
    masks: dict[Node, int] = {}  # which operand of an addition is the mask
    products: dict[Node, tuple[int, bool]] = {}  # which operand has the weights, and if masked
    for node in all_nodes(graph):
        for side, x in enumerate(node.inputs if isinstance(node.op, tosa.MatMul) else ()):
            if node not in products and (found := Attention.ending_in(x)):
                products[node] = side, found.is_masked
                for scores, y in itertools.pairwise(found.scores):
                    if y.node and y.op == tosa.add:
                        masks[y.node] = int(y.operands[0] is scores)
    hidden: dict[Value, Value] = {}  # layers share a mask

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node in masks:
            mask, scores = inputs[masks[node]], inputs[1 - masks[node]]
            if (old := node.inputs[masks[node]]) not in hidden or old.is_constant:
                limit = -math.inf if mask.dtype is DType.FLOAT16 else HIDING
                hidden[old] = tosa.greater_equal(limit, mask)
            return [tosa.add(tosa.select(hidden[old], 0, scores), mask)]
        if node in products:
            assert isinstance(node.op, tosa.MatMul)
            side, is_masked = products[node]
            op = tosa.WeightedSum(widen=node.op.widen) if is_masked else node.op
            return [_swapped(op(*map(_swapped, reversed(inputs)))) if side else op(*inputs)]
        return reapplied(node, inputs, map_regions(node.op, lambda x: rebuild(x, translate)))

    with tosa.in_any_form():
        return rebuild(graph, translate) if any(map(any, products.values())) else graph


def _is_same(a: Value, b: Value) -> bool:
    """Whether two values are one tensor. Aligning ranks makes a new RESHAPE for each reader."""
    if isinstance(a.op, tosa.Reshape) and isinstance(b.op, tosa.Reshape):
        return a.operands == b.operands and surely_same(a.shape, b.shape)
    return a is b


def _swapped(x: Value) -> Value:
    return tosa.transpose(x, (0, 2, 1))


def _is_all(x: Value, number: float) -> bool:
    while x.formula or isinstance(x.op, _MOVES | tosa.Tile):
        x = x.formula or x.operands[0]
    return x.literal is not None and bool((x.literal == number).all())


def _is_float_cast(y: Value) -> bool:
    return isinstance(y.op, tosa.Cast) and y.dtype.is_float and y.operands[0].dtype.is_float


def _before_zeroing(y: Value) -> Value | None:
    """The operand of a node that moves it, rounds it, or replaces some of it by zeros."""
    if y.op == tosa.select:
        _, a, b = y.operands
        return b if _is_all(a, 0) else a if _is_all(b, 0) else None
    is_unary = isinstance(y.op, _MOVES) or _is_float_cast(y) or y.op == as_factor
    return y.operands[0] if is_unary else None


def _as_softmax(y: Value) -> tuple[Value, Value, Value, Value] | None:
    """A float32 softmax's operand, and its maximum, exponentials and their sum."""
    if y.dtype is not DType.FLOAT32 or y.op not in (tosa.mul, tosa.divide):
        return None
    powers, divisor = y.operands
    if y.op == tosa.mul:
        if divisor.op != tosa.reciprocal:
            return None
        (divisor,) = divisor.operands
    if powers.op != tosa.exp or powers.operands[0].op != tosa.sub:
        return None
    x, offset = powers.operands[0].operands
    largest, total = _reduction(offset, "MAX", x), _reduction(divisor, "SUM", powers)
    if not (largest and total and isinstance(largest.op, tosa.Reduce)):
        return None
    return (x, largest, powers, total) if total.op == tosa.Reduce("SUM", largest.op.axis) else None


def _reduction(y: Value, kind: str, x: Value) -> Value | None:
    """The reduction of `x` that `y` broadcasts back over it. JAX drops the axis in between."""
    y = y.operands[0] if isinstance(y.op, tosa.Tile) else y
    shape = y.shape
    while isinstance(y.op, tosa.Reshape | tosa.Maximum):
        kept = [a for a in y.operands if not (kind == "MAX" and _is_all(a, -math.inf))]
        if len(kept) != 1:
            return None
        (y,) = kept
    is_found = isinstance(y.op, tosa.Reduce) and y.op.kind == kind and _is_same(y.operands[0], x)
    return y if is_found and surely_same(y.shape, shape) else None


def _path_from_product(y: Value, seen: set[Value], room: int) -> tuple[Value, ...]:
    """The tensors from a product to `y`, if they only scale, cap and mask it.

    Each of them keeps a NaN, unless it selects. At most `room` nodes are searched.
    """
    op = y.op
    if isinstance(op, tosa.MatMul) and y.dtype.is_float:
        return (y,)
    keeps_nan = isinstance(op, tosa.Maximum | tosa.Minimum | tosa.Clamp) and not op.ignore_nan
    is_arithmetic = op in (tosa.add, tosa.sub, tosa.mul, tosa.divide, tosa.tanh, tosa.select)
    if room and (keeps_nan or is_arithmetic or isinstance(op, _MOVES) or _is_float_cast(y)):
        for x in y.operands:
            if x not in seen and x.dtype.is_float:
                seen.add(x)
                if path := _path_from_product(x, seen, room - 1):
                    return (*path, y)
    return ()
