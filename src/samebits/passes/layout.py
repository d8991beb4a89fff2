"""Layout: move transposes towards the outputs until they meet and cancel.

A reader wraps each layer that wants channels last in a pair of transposes, and leaves the rest to
these rules.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from samebits import tosa
from samebits.ir import Node, Op, Shape, Value
from samebits.ir.rewrite import Rule
from samebits.ir.sizes import degree, surely_equal, surely_same, typical

_CONSTANT_CHAIN = 4  # nodes; enough for weights that are quantised, dequantised, cast and moved


def _equal(a: int, b: int) -> bool:
    return surely_equal(a, b) if tosa.form_is_free() else a == b


def _weight(size: int) -> tuple[int, int]:
    """A key that orders sizes. Under `in_any_form` it is a guess, which adds no guard."""
    return (typical(size), degree(size)) if tosa.form_is_free() else (size, 0)


def keeps_order(shape: Shape, perm: Sequence[int]) -> bool:
    """Whether the transpose leaves every element where it is in memory."""
    swapped = ((a, b) for a, b in itertools.combinations(perm, 2) if a > b)
    return _equal(sum(abs(shape[a] - 1) * abs(shape[b] - 1) for a, b in swapped), 0)


def compose_transposes(node: Node) -> Value | None:
    assert isinstance(node.op, tosa.Transpose)
    (x,) = node.inputs
    if isinstance(x.op, tosa.Transpose) or node.op.perm == tuple(range(x.rank)):
        return tosa.transpose(x, node.op.perm)
    return None


def compose_reshapes(node: Node) -> Value | None:
    """`tosa.reshape` has already guarded, where it matters, that a reshape changes the shape."""
    (x,) = node.inputs
    if isinstance(x.op, tosa.Reshape) or surely_same(x.shape, node.output.shape):
        return tosa.reshape(x, node.output.shape)
    return None


def _precedence(x: Value) -> tuple[bool, tuple[int, int], int]:
    """The operand that ranks highest decides the layout.

    Sinking a transpose does not change this ranking, so no later sweep undoes the choice.
    """
    source = x.operands[0] if isinstance(x.op, tosa.Transpose) else x
    return not is_constant(x), _weight(x.type.size), source.serial


def sink_transposes(node: Node) -> Sequence[Value] | None:
    """op(transpose(x), y) -> transpose(op(x, untranspose(y))), unless that moves more data."""
    transposed = [x for x in node.inputs if isinstance(x.op, tosa.Transpose)]
    if not transposed or node.op.permuted(tuple(range(transposed[0].rank))) is None:
        return None
    largest = max(node.inputs, key=_precedence).op
    if not isinstance(largest, tosa.Transpose):
        return None
    perm, undo = largest.perm, tosa.inverse(largest.perm)
    if (op := node.op.permuted(perm)) is None:
        return None
    saved = sum(x.type.size for x in transposed if x.op == largest)
    added = sum(
        x.type.size
        for x in node.inputs
        if x.op != largest and not is_constant(x) and not keeps_order(x.shape, undo)
    )
    if _weight(added)[0] > _weight(saved)[0]:
        return None
    results = op.apply(*(tosa.transpose(x, undo) for x in node.inputs))
    return [tosa.transpose(result, perm) for result in results]


def is_constant(x: Value) -> bool:
    """Whether `x` is a constant, or is a few unary nodes after one.

    A quantised layer of a constant stays a node until it is lowered.
    """
    for _ in range(_CONSTANT_CHAIN):
        if len(x.operands) == 1:
            (x,) = x.operands
    return x.is_constant


def _matching_runs(before: Shape, after: Shape) -> list[tuple[range, range]]:
    """Split a reshape into the shortest runs of axes that it maps to each other."""
    runs, i, j = [], 0, 0
    while i < len(before) or j < len(after):
        if before[i:] and after[j:] and surely_equal(before[i], after[j]):
            ones = True, True  # a run of its own, whether it is one or not
        else:
            ones = i < len(before) and _equal(before[i], 1), j < len(after) and _equal(after[j], 1)
        end_i, end_j = (i + ones[0], j + ones[1]) if any(ones) else (i + 1, j + 1)
        while not _equal(left := math.prod(before[i:end_i]), right := math.prod(after[j:end_j])):
            is_short = _weight(left) < _weight(right)
            end_i, end_j = end_i + is_short, end_j + (not is_short)
            if end_i > len(before) or end_j > len(after):
                break
        if end_i > len(before) or end_j > len(after):  # a guess missed, so take all the rest
            end_i, end_j = len(before), len(after)
        runs.append((range(i, end_i), range(j, end_j)))
        i, j = end_i, end_j
    return runs


def sink_through_reshape(node: Node) -> Value | None:
    """reshape(transpose(x)) -> transpose(reshape(x)), so that the transpose can go on sinking.

    Axes that the reshape merges out of order, as a channel shuffle does, are put in order first.
    """
    (y,), shape = node.inputs, node.output.shape
    if not isinstance(y.op, tosa.Transpose) or (y.quantization and y.quantization.axis is not None):
        return None
    perm, (x,) = y.op.perm, y.operands
    if keeps_order(x.shape, perm):
        return tosa.reshape(x, shape)
    runs, position = [], -1
    for before, after in _matching_runs(y.shape, shape):
        position = min((perm[axis] for axis in before), default=position)
        runs.append((position, [perm[axis] for axis in before], after))
    runs.sort(key=lambda run: run[0])
    order = [axis for *_, after in runs for axis in after]
    if keeps_order(shape, order):
        return None
    gathered = [axis for _, before, _ in runs for axis in before]
    x = x if keeps_order(x.shape, gathered) else tosa.transpose(x, gathered)
    return tosa.transpose(tosa.reshape(x, [shape[axis] for axis in order]), tosa.inverse(order))


def transpose_as_reshape(node: Node) -> Value | None:
    assert isinstance(node.op, tosa.Transpose)
    (x,) = node.inputs
    return tosa.reshape(x, node.output.shape) if keeps_order(x.shape, node.op.perm) else None


def join_across_reshape(node: Node) -> Value | None:
    """transpose(reshape(transpose(x))) -> reshape(transpose(x)), if the reshape merges axes."""
    assert isinstance(node.op, tosa.Transpose)
    (merged,) = node.inputs
    if not isinstance(merged.op, tosa.Reshape) or merged.shared:
        return None
    (split,) = merged.operands
    runs = _matching_runs(split.shape, merged.shape)
    if not isinstance(split.op, tosa.Transpose) or any(len(after) > 1 for _, after in runs):
        return None
    parts = {after[0]: before for before, after in runs if after}
    order = [axis for whole in node.op.perm for axis in parts[whole]]
    order += [axis for before, after in runs if not after for axis in before]
    return tosa.reshape(tosa.transpose(split, order), node.output.shape)


SINK: dict[type[Op], list[Rule]] = {
    tosa.Transpose: [compose_transposes],
    tosa.Reshape: [compose_reshapes, sink_through_reshape],
    Op: [sink_transposes],
}
TIDY: dict[type[Op], list[Rule]] = {
    tosa.Transpose: [compose_transposes, transpose_as_reshape, join_across_reshape],
    tosa.Reshape: [compose_reshapes],
}
