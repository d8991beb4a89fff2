"""Running a large batch in several passes, so that its tensors stay in the cache.

Every tensor that depends on the inputs is cut into equal pieces, along its first axis longer than
one. That is valid only if each piece is computed from the matching piece of the inputs alone.
"""

from __future__ import annotations

import math
from dataclasses import replace

from samebits import tosa
from samebits.ir import Graph, Node, Op, Shape, Value
from samebits.ir.rewrite import inline, with_values

_CACHED_BYTES = 1 << 20  # for the largest tensor of a pass


class _MixesPiecesError(Exception):
    pass


def split_batch(graph: Graph) -> tuple[Graph, int]:
    """The graph of one pass, and the number of passes, which is 1 unless more would be quicker."""
    passes = _worthwhile_passes(graph)
    try:
        return (_one_pass(graph, passes), passes) if passes > 1 else (graph, 1)
    except _MixesPiecesError:
        return graph, 1


def _worthwhile_passes(graph: Graph) -> int:
    if graph.states or not all(x.rank for x in graph.inputs.values()):
        return 1
    batch = math.gcd(*(x.shape[0] for x in graph.inputs.values()))
    computed = [y.type.nbytes for node in graph.nodes for y in node.outputs]
    weights = sum(x.type.nbytes for n in graph.nodes for x in n.inputs if x.data is not None)
    wanted = min(max(computed, default=0) // _CACHED_BYTES, batch)
    passes = next(n for n in range(max(wanted, 1), 0, -1) if batch % n == 0)
    return passes if sum(computed) > weights * passes else 1  # each pass reads all the weights


def _one_pass(graph: Graph, passes: int) -> Graph:
    def translate(node: Node, operands: list[Value]) -> list[Value]:
        if len(node.outputs) > 1:
            raise _MixesPiecesError
        shape = _piece(node.output.shape, passes)
        return [_for_one_piece(node, shape)(*operands)]

    if any(y.data is not None for y in graph.results):
        raise _MixesPiecesError
    pieces = [Value(x.type.with_shape(_piece(x.shape, passes))) for x in graph.parameters]
    return with_values(graph, pieces, inline(graph, pieces, translate))


def _cut_axis(shape: Shape) -> int:
    return next((axis for axis, size in enumerate(shape) if size != 1), len(shape))


def _piece(shape: Shape, passes: int) -> Shape:
    axis = _cut_axis(shape)
    if axis == len(shape) or shape[axis] % passes:
        raise _MixesPiecesError
    return (*shape[:axis], shape[axis] // passes, *shape[axis + 1 :])


def _for_one_piece(node: Node, piece: Shape) -> Op:
    """The operator that computes one piece of the node's result, whose shape is `piece`."""
    op, full, axis = node.op, node.output.shape, _cut_axis(node.output.shape)
    is_cut = [x.data is None for x in node.inputs]
    first_only = is_cut[0] and not any(is_cut[1:])
    # Whether each operand is either cut just as the result is, or the same for every piece.
    cut_alike = all(
        x.shape[: axis + 1] == (full[: axis + 1] if cut else (1,) * (axis + 1))
        for x, cut in zip(node.inputs, is_cut)
    )
    same_rows = first_only and node.inputs[0].shape[: axis + 1] == full[: axis + 1]
    match op:
        case tosa.Reshape():
            return replace(op, shape=piece)
        case tosa.Slice() if same_rows:
            return replace(op, size=piece)
        case tosa.Elementwise() if cut_alike:
            return op
        case tosa.Transpose() if op.perm[axis] == _cut_axis(node.inputs[0].shape):
            return op
        case tosa.Concat() | tosa.Reduce() | tosa.ArgMax() | tosa.Reverse():
            if cut_alike and all(is_cut) and op.axis > axis:
                return op
        case tosa.Pad() | tosa.Tile() if same_rows:
            return op
        case (
            tosa.Conv() | tosa.DepthwiseConv() | tosa.TransposeConv() | tosa.Pool() | tosa.Resize()
        ):
            if first_only and axis == 0:
                return op
        case tosa.MatMul() if (all(is_cut) and axis == 0) or (first_only and axis == 1):
            return op
    raise _MixesPiecesError
