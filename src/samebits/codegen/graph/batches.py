"""Running a large batch in several passes, so that its tensors stay in the cache.

Every tensor that depends on the inputs is cut into equal pieces, along its first axis longer than
one. That is valid only if each piece is computed from the matching piece of the inputs alone.
The same rule lets a graph compute just the last piece of an output.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from samebits import tosa
from samebits.codegen.memory import worthwhile_passes
from samebits.ir import Graph, Node, Op, Shape, Value
from samebits.ir.polynomials import Polynomial
from samebits.ir.rewrite import attributed_to, inline, with_values
from samebits.ir.sizes import depends_on, exact_quotient, polynomial_of, surely_equal, surely_same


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
    computed, weights = bytes_used(graph)
    return worthwhile_passes(batch, max(computed, default=0), sum(computed), weights)


def bytes_used(graph: Graph) -> tuple[list[int], int]:
    """The bytes of each computed tensor, and of all the weights."""
    weights = (x.type.nbytes for node in graph.nodes for x in node.inputs if x.is_constant)
    return [y.type.nbytes for node in graph.nodes for y in node.outputs], sum(weights)


def batch_symbol(graph: Graph) -> int | None:
    """The number of a symbol that counts independent pieces, so that a run may take fewer."""
    first = next((x.shape[0] for x in graph.parameters if x.rank), 0)
    batch = min(polynomial_of(first).variables, default=0)
    if polynomial_of(first) != Polynomial.variable(batch) or graph.states:
        return None

    def is_cut(x: Value) -> bool:
        size, *others = x.shape[_cut_axis(x.shape) :] or (1,)
        each = exact_quotient(size, first)
        return not x.is_constant and each is not None and not depends_on(batch, each, others)

    if not all(map(is_cut, [*graph.parameters, *graph.results])):
        return None
    for node in graph.nodes:
        op, (y, *others) = node.op, node.outputs
        attributes = op.start if isinstance(op, tosa.Slice) else op
        if others or not is_cut(y) or any(x.formula for x in node.inputs):
            return None
        if not isinstance(op, tosa.Reshape) and depends_on(batch, attributes):
            return None
        try:
            _for_one_piece(node, y.shape)
        except _MixesPiecesError:
            return None
    return batch


def with_last_piece(graph: Graph, name: str, pieces: int) -> Graph:
    """A graph that computes only the last of that many pieces of output `name`, if that saves work.

    The cut moves up through every node that keeps pieces apart, and that nothing else needs whole.
    """

    def piece_of(x: Value) -> Shape:
        axis = _cut_axis(x.shape)
        if axis == x.rank or (size := exact_quotient(x.shape[axis], pieces)) is None:
            raise _MixesPiecesError
        return (*x.shape[:axis], size, *x.shape[axis + 1 :])

    def cut(x: Value) -> Value:
        size = piece_of(x)
        return tosa.Slice(tuple(whole - part for whole, part in zip(x.shape, size)), size)(x)

    needed_whole = {y for key, y in graph.outputs.items() if key != name}
    needed_whole.update(state.update for state in graph.states)
    ops: dict[Node, Op] = {}
    for node in reversed(graph.nodes):
        with suppress(_MixesPiecesError):
            if len(node.outputs) == 1 and node.output not in needed_whole:
                piece, *_ = [piece_of(x) for x in (node.output, *node.inputs) if not x.is_constant]
                ops[node] = _for_one_piece(node, piece, pointwise=True)
                continue
        needed_whole.update(node.inputs)
    last: dict[Value, Value] = {}
    for node, op in reversed(ops.items()):
        with attributed_to(node):
            last |= {x: cut(x) for x in node.inputs if not (x.is_constant or x in last)}
            last[node.output] = op(*(last.get(x, x) for x in node.inputs))
    output = graph.outputs[name]
    return replace(graph, outputs={**graph.outputs, name: last.get(output, output)})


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
    return next((axis for axis, size in enumerate(shape) if not surely_equal(size, 1)), len(shape))


def _piece(shape: Shape, passes: int) -> Shape:
    axis = _cut_axis(shape)
    if axis == len(shape) or shape[axis] % passes:
        raise _MixesPiecesError
    return (*shape[:axis], shape[axis] // passes, *shape[axis + 1 :])


def _for_one_piece(node: Node, piece: Shape, pointwise: bool = False) -> Op:
    """The operator that computes one piece of the node's result, whose shape is `piece`.

    With `pointwise`, the pieces may also be rows of a fully connected layer.
    """
    op, full, axis = node.op, node.output.shape, _cut_axis(node.output.shape)
    is_cut = [not x.is_constant for x in node.inputs]
    first_only = is_cut[0] and not any(is_cut[1:])
    # Whether each operand is either cut just as the result is, or the same for every piece.
    cut_alike = all(
        surely_same(x.shape[: axis + 1], full[: axis + 1] if cut else (1,) * (axis + 1))
        for x, cut in zip(node.inputs, is_cut)
    )
    same_rows = first_only and surely_same(node.inputs[0].shape[: axis + 1], full[: axis + 1])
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
        case tosa.Conv() if pointwise and same_rows and 0 < axis < len(full) - 1:
            if op.window == tosa.Window() and surely_same(node.inputs[1].shape[1:3], (1, 1)):
                return op
        case (
            tosa.Conv() | tosa.DepthwiseConv() | tosa.TransposeConv() | tosa.Pool() | tosa.Resize()
        ):
            if first_only and axis == 0:
                return op
        case tosa.PackedMatMul() if first_only and axis < node.inputs[0].rank - 1:
            return op
        case tosa.MatMul() if (all(is_cut) and axis == 0) or (first_only and axis == 1):
            return op
    raise _MixesPiecesError
