"""float64, for formats that have no such arithmetic.

In float32 a chain of operators can overflow, or cancel to nothing where the source has digits left.
So only what gives the same numbers, or rounds its result once, is kept. The rest is refused.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samebits import layers, tosa
from samebits.formats.refusals import Refusals
from samebits.ir import DType, Graph, Node, Op, Value
from samebits.ir.regions import all_nodes
from samebits.ir.rewrite import rewrite

_FLOAT32, _FLOAT64 = DType.FLOAT32, DType.FLOAT64

# Operators and layers, by their names in upper case. These pick an operand, so rounding the
# operands gives the same as rounding the result.
_PICKING = {"ABS", "MAXIMUM", "MINIMUM", "NEG", "NEGATE", "REDUCE_MAX", "REDUCE_MIN", "SELECT"}
# These round nothing.
_EXACT = {"ARGMAX", "CEIL", "EQUAL", "FLOOR", "GREATER", "GREATER_EQUAL", "RINT", "ROUND", "TOP_K"}
# These pass the relative error of an operand on unchanged.
_SCALING = {"DIV", "DIVIDE", "MUL"}


def without_float64(graph: Graph, format: str) -> Graph:
    """The graph with float64 left only in casts, reshapes and what control flow carries."""
    if not any(map(_has_float64, all_nodes(graph))):
        return graph
    graph = rewrite(graph, {tosa.Cast: [_round_earlier], Op: [_narrow_exact_operator]})
    refusals = Refusals()
    for node in filter(_has_float64, all_nodes(graph)):
        if not isinstance(node.op, tosa.Cast | tosa.Reshape | tosa.Annotate | tosa.ControlFlow):
            refusals.add(f"float64 arithmetic, which {format} lacks", next(iter(node.sources), ""))
    refusals.check(
        "In float32 it could overflow or cancel. If your data cannot, export the model in float32."
    )
    return graph


def _has_float64(node: Node) -> bool:
    return any(x.dtype is _FLOAT64 for x in node.inputs + node.outputs)


def _picks(op: Op) -> bool:
    return isinstance(op, tosa.Movement) or op.name.upper() in _PICKING


def _fits(x: Value, roughly: bool = False) -> bool:
    """Whether float32 holds `x`. `roughly` lets a constant be rounded, within the normal range."""
    if x.dtype is not _FLOAT64:
        return True
    if x.data is not None:
        error = float(np.finfo(np.float32).eps) * roughly
        with np.errstate(over="ignore"):
            return np.allclose(x.data.astype(np.float32), x.data, error, 0, equal_nan=True)
    source = x.operands[0].dtype if isinstance(x.op, tosa.Cast) else _FLOAT64
    return source is _FLOAT32 or source.bits <= 16


def _rounded(x: Value) -> Value:
    if x.dtype is not _FLOAT64:
        return x
    return tosa.cast(x.operands[0] if isinstance(x.op, tosa.Cast) else x, _FLOAT32)


def _narrow_exact_operator(node: Node) -> Sequence[Value] | None:
    is_exact = _picks(node.op) or node.op.name.upper() in _EXACT
    if not (is_exact and _has_float64(node) and all(map(_fits, node.inputs))):
        return None
    results = node.op.apply(*map(_rounded, node.inputs))
    return [tosa.cast(new, old.dtype) for new, old in zip(results, node.outputs)]


def _round_earlier(node: Node) -> Value | None:
    """Move a cast from float64 above the operator that feeds it, which then runs in float32."""
    (x,), target = node.inputs, node.output.dtype
    if x.dtype is not _FLOAT64 or (op := x.op) is None:
        return None
    if isinstance(op, tosa.Cast):
        return tosa.cast(_rounded(x), target) if _fits(x) or target is _FLOAT32 else None
    rounds_once = isinstance(op, tosa.Elementwise | layers.Unary | layers.Binary) and all(
        _fits(operand, op.name.upper() in _SCALING) for operand in x.operands
    )
    if target.is_float and (_picks(op) or rounds_once):
        return tosa.cast(op(*map(_rounded, x.operands)), target)
    return None
