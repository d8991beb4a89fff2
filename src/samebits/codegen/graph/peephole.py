"""Peephole rewrites: cheaper forms of some operators, which give the same bits."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samebits import tosa
from samebits.ir import Array, DType, Graph, Node, Value, constant
from samebits.ir.graph import readers_of
from samebits.ir.rewrite import attributed_to, reapplied, rebuild, rewrite
from samebits.ir.sizes import surely_equal, surely_same, typical

_Scaling = tuple[tosa.Rescale, int, int]  # with its multiplier and shift
_ALL_INT8 = np.arange(-128, 128)
_PASS_COST = 3  # of storing a tensor and loading it again, in comparisons for each element
_NEARBY = (0, 1, -1, 2, -2)
_MOST_COPIES = 4
_LONGEST_FORMULA = 64  # nodes; keeps the search for tables linear in the graph


def apply_peepholes(graph: Graph) -> Graph:
    graph = rewrite(
        graph,
        {
            tosa.Rescale: [sum_with_one_rounding],
            tosa.Elementwise: [one_table, before_reshape],
            tosa.MaxPool: [rows_then_columns],
        },
    )
    return _with_deviations_repeated(graph)


def _with_deviations_repeated(graph: Graph) -> Graph:
    """Give each reader of a tensor such as `x - mean` its own copy of that node.

    Each copy is then fused, and the tensor is never stored. `x` is stored in any case, since its
    mean reads it too.
    """
    readers, cheap = readers_of(graph), set[Value]()
    for node in (each for each in graph.nodes if each.op in (tosa.sub, tosa.equal)):
        (x, offset), y = node.inputs, node.output
        is_small = surely_same(x.shape, y.shape) and typical(offset.type.size) < typical(
            x.type.size
        )
        found = set(readers.get(y, ()))
        fuse = all(isinstance(reader.op, tosa.Elementwise | tosa.Reduce) for reader in found)
        if is_small and fuse and 1 < len(found) <= _MOST_COPIES and len(set(readers[x])) > 1:
            cheap |= {y} - set(graph.results)

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        pairs = dict(zip(node.inputs, inputs))
        copies = {old: copy(old, new) for old, new in pairs.items()}
        return reapplied(node, [copies[x] for x in node.inputs])

    def copy(old: Value, new: Value) -> Value:
        if old not in cheap or not (old.node and new.node):
            return new
        with attributed_to(old.node):
            return translate(old.node, list(new.operands))[0]

    return rebuild(graph, translate) if cheap else graph


def one_table(node: Node) -> Value | None:
    """Several nodes from one int8 tensor to another, such as `x * sigmoid(x)`, become one TABLE."""
    y = node.output
    if y.dtype is not DType.INT8 or typical(y.type.size) < _ALL_INT8.size:
        return None
    nodes, operands, pending = {node}, set[Value](), list(node.inputs)
    while pending:
        x = pending.pop()
        if x.literal is not None and x.literal.size == 1:
            continue
        if x.dtype is DType.INT8 and (x.shared or not isinstance(x.op, tosa.Table)):
            operands.add(x)
        elif not (x.node and isinstance(x.op, tosa.Elementwise)) or len(nodes) > _LONGEST_FORMULA:
            return None
        elif x.node not in nodes:
            nodes.add(x.node)
            pending += x.operands
    if len(nodes) == 1 or len(operands) != 1:
        return None
    return tosa.subgraph_as_table(operands.pop(), y)


def before_reshape(node: Node) -> Value | None:
    """A fully connected layer's epilogue moves above its RESHAPE, so that it can be fused."""
    y = node.output
    whole = [x for x in node.inputs if surely_same(x.shape, y.shape)]
    rows = [x.operands[0] for x in whole if isinstance(x.op, tosa.Reshape)]
    rows = [x for x in rows if _follows_product(x) and surely_same(x.shape[-1:], y.shape[-1:])]
    others = (x for x in node.inputs if x not in whole)
    if not (rows and all(surely_equal(math.prod(x.shape[:-1]), 1) for x in others)):
        return None
    shapes = (rows[0].shape if x in whole else (1, 1, 1, x.shape[-1]) for x in node.inputs)
    return tosa.reshape(node.op(*map(tosa.reshape, node.inputs, shapes)), y.shape)


def _follows_product(y: Value) -> bool:
    """Whether `y` is in the epilogue of an integer fully connected layer.

    A float one is so slow that a further pass over its result costs next to nothing.
    """
    found = [y] if y.rank == 4 and surely_same(y.shape[:2], (1, 1)) else []
    for x in itertools.islice(found, _LONGEST_FORMULA):
        if isinstance(x.op, tosa.Conv):
            return x.dtype.is_integer
        if isinstance(x.op, tosa.Elementwise):
            found += (a for a in x.operands if surely_same(a.shape, y.shape) and a not in found)
    return False


def rows_then_columns(node: Node) -> Value | None:
    """A large MAX_POOL2D as one along the rows and one along the columns.

    Among equal maxima, such as 0 and -0, this still finds the first in row-major order.
    """
    assert isinstance(node.op, tosa.MaxPool)
    (height, width), (down, across) = node.op.kernel, node.op.window.stride
    above, beside = node.op.window.padding
    if typical(height * width) <= typical(down * (width + _PASS_COST) + height + _PASS_COST):
        return None
    along_rows = tosa.Window((1, across), padding=((0, 0), beside))
    along_columns = tosa.Window((down, 1), padding=(above, (0, 0)))
    row_maxima = replace(node.op, kernel=(1, width), window=along_rows)(*node.inputs)
    return replace(node.op, kernel=(height, 1), window=along_columns)(row_maxima)


def _scalings(x: Value) -> tuple[Value, tuple[_Scaling, ...]]:
    """Where a chain of per-tensor RESCALEs to int32 starts, and its links in order."""
    chain: tuple[_Scaling, ...] = ()
    while x.dtype is DType.INT32 and x.node and (link := _scaling(x.node)):
        chain, x = (link, *chain), x.operands[0]
    return x, chain


def _scaling(node: Node) -> _Scaling | None:
    if not isinstance(node.op, tosa.Rescale):
        return None
    multiplier, shift = (x.literal for x in node.inputs[1:])
    if multiplier is None or shift is None or multiplier.size * shift.size != 1:
        return None
    return node.op, multiplier.item(), shift.item()


def sum_with_one_rounding(node: Node) -> Value | None:
    """TFLite's int8 ADD and SUB round three times. One rounding of `a * A + b * B` is cheaper.

    It is used only if it gives the same result for every pair of inputs, as it usually does.
    """
    total, last = node.inputs[0], _scaling(node)
    if last is None or node.output.dtype is not DType.INT8 or total.op not in (tosa.add, tosa.sub):
        return None
    (a, a_chain), (b, b_chain) = map(_scalings, total.operands)
    if a.dtype is not DType.INT8 or b.dtype is not DType.INT8 or total.shared:
        return None
    if (form := _linear_form(a_chain, b_chain, 1 if total.op == tosa.add else -1, last)) is None:
        return None
    a_factor, b_factor, offset, shift = form
    terms = (tosa.mul(tosa.cast(x, DType.INT32), n) for x, n in ((a, a_factor), (b, b_factor)))
    rounded = tosa.ArithmeticRightShift()(tosa.add(tosa.add(*terms), offset), shift)
    one = constant(1 << 30, DType.INT32), constant(30, DType.INT8)
    return tosa.Rescale(DType.INT8)(rounded, *one)


@functools.lru_cache(256)
def _linear_form(
    a_chain: tuple[_Scaling, ...], b_chain: tuple[_Scaling, ...], sign: int, last: _Scaling
) -> tuple[int, int, int, int] | None:
    """(A, B, C, n) such that `(a * A + b * B + C) >> n`, saturated, is the sum for all int8."""

    def scaled(x: Array, chain: Sequence[_Scaling]) -> Array:
        for op, multiplier, shift in chain:
            (x,) = op.run(x, np.array(multiplier, np.int32), np.array(shift, np.int8))
        return x

    a, b = _ALL_INT8[:, None], _ALL_INT8[None]
    terms = scaled(a.astype(np.int8), a_chain), scaled(b.astype(np.int8), b_chain)
    wanted = scaled(terms[0] + sign * terms[1], [last]).astype(np.int64)
    slopes = [math.prod(m / 2.0**s for _, m, s in (*chain, last)) for chain in (a_chain, b_chain)]
    shift = min(31 - math.ceil(math.log2(128 * sum(map(abs, slopes)) + 128)), 24)
    if shift < 1:
        return None
    for a_nudge, b_nudge in itertools.product(_NEARBY, repeat=2):
        factors = (
            round(slopes[0] * 2**shift) + a_nudge,
            sign * round(slopes[1] * 2**shift) + b_nudge,
        )
        linear = a * factors[0] + b * factors[1]
        needed = (wanted << shift) - linear  # the least offset that gives each result
        low = needed[wanted > -128].max(initial=-(2**31))
        high = needed[wanted < 127].min(initial=2**31) + (1 << shift)
        if low < high and max(abs(linear + low).max(), abs(low)) < 2**31:
            return *factors, int(low), shift
    return None
