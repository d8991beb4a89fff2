"""Running a TOSA graph in float64, or in its own types, to see what rounding does to it.

No such run has the bits of a back end. Each uses NumPy's functions and matrix products, for speed.
Weights stay as they are stored, and are widened a few at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from samebits import tosa
from samebits.ir import Array, DType, Graph, Node, Op, TensorType, Value, kind_of
from samebits.ir.regions import map_regions
from samebits.ir.rewrite import rebuild

_WIDENED_WEIGHTS = 1 << 20

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "COS": np.cos,
    "ERF": np.vectorize(math.erf, otypes=[np.float64]),
    "EXP": np.exp,
    "LOG": np.log,
    "POW": np.power,
    "SIGMOID": lambda x: 1 / (1 + np.exp(-x)),
    "SIN": np.sin,
    "TANH": np.tanh,
    "atan": np.arctan,
    "expm1": np.expm1,
    "fma": lambda a, b, c: a * b + c,
    "fmod": np.fmod,
    "log1p": np.log1p,
}
_PRODUCTS: tuple[type[Op], ...] = (
    tosa.Conv,
    tosa.DepthwiseConv,
    tosa.TransposeConv,
    tosa.MatMul,
    tosa.PackedMatMul,
)
_TAKE_ANY_FLOAT = (
    *(tosa.Elementwise, tosa.Movement, tosa.Reduce, tosa.Pool, tosa.Resize, tosa.CumSum),
    *(tosa.DynamicSlice, tosa.Scatter, tosa.TopK, tosa.ArgMax, tosa.Check, tosa.ControlFlow),
    *(tosa.Conv, tosa.DepthwiseConv, tosa.MatMul, tosa.TransposeConv, tosa.Fft, tosa.Gather),
)


class Arithmetic(Enum):
    FLOAT64 = auto()
    PAIRWISE = auto()
    """The graph's own types. A reduction adds in pairs, as a careful runtime does."""
    SEQUENTIAL = auto()
    """Likewise, but one term after another: the least accurate order that a runtime may choose."""


def with_arithmetic(graph: Graph, arithmetic: Arithmetic) -> Graph:
    """A graph that only `interpret` can run."""
    in_float64 = arithmetic is Arithmetic.FLOAT64

    def widened(kind: TensorType) -> TensorType:
        return TensorType(DType.FLOAT64, kind.shape) if in_float64 and kind.dtype.is_float else kind

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = map_regions(node.op, lambda region: with_arithmetic(region, arithmetic))
        operands, results = [x.type for x in node.inputs], [widened(y.type) for y in node.outputs]
        stays_narrow = isinstance(op, tosa.Function) and DType.FLOAT64 not in op.accepts
        if isinstance(op, _TAKE_ANY_FLOAT) and not stays_narrow:
            weights = 1 if isinstance(op, _PRODUCTS) else 0 if isinstance(op, tosa.Gather) else None
            operands = [
                x.type if at == weights and x.is_constant else widened(x.type)
                for at, x in enumerate(node.inputs)
            ]
        if isinstance(op, tosa.Cast):
            op = tosa.Cast(results[0].dtype)
        return Node(_Estimated(op, operands, results, arithmetic), inputs, results).outputs

    return rebuild(graph, translate)


@dataclass(frozen=True, eq=False)
class _Estimated(Op):
    op: Op
    operands: Sequence[TensorType]
    results: Sequence[TensorType]
    arithmetic: Arithmetic

    def evaluate(self, *operands: Array) -> list[Array]:
        def typed(arrays: Iterable[Array], kinds: Sequence[TensorType]) -> list[Array]:
            return [np.asarray(x, kind.dtype.numpy) for x, kind in zip(arrays, kinds, strict=True)]

        return typed(
            _evaluate(self.op, self.arithmetic, *typed(operands, self.operands)), self.results
        )


def _evaluate(op: Op, arithmetic: Arithmetic, *operands: Array) -> Sequence[Array]:
    if not operands or kind_of((x := operands[0]).dtype) != "f":
        return op.run(*operands)
    if isinstance(op, tosa.MatMul):
        return [_summed([(_at_least_float32(x), operands[1])])]
    if isinstance(op, _PRODUCTS):
        return [np.asarray(op.evaluate(*operands, summed=_summed))]
    if isinstance(op, tosa.Function) and op.name in _FUNCTIONS:
        return [_FUNCTIONS[op.name](*map(_at_least_float32, operands))]
    if isinstance(op, tosa.Reduce) and op.kind == "SUM" and x.size:
        rows = np.ascontiguousarray(np.moveaxis(_at_least_float32(x), op.axis, -1))
        total = rows.cumsum(-1)[..., -1] if arithmetic is Arithmetic.SEQUENTIAL else rows.sum(-1)
        return [np.expand_dims(total, op.axis)]
    if isinstance(op, tosa.Fft) and x.dtype == np.float64:
        z = x + 1j * operands[1]
        z = np.fft.ifft2(z, norm="forward") if op.inverse else np.fft.fft2(z)
        return [z.real, z.imag]
    return op.run(*operands)


def _at_least_float32(x: Array) -> Array:
    return x.astype(np.float32) if x.itemsize < 4 else x


def _summed(terms: Iterable[tuple[Array, Array]]) -> Array:
    """`accumulate` of floats, in the order that NumPy chooses."""
    total = None
    for a, b in terms:
        if total is None:
            total = np.zeros((*a.shape[:2], b.shape[2]), a.dtype)
        multiply = np.multiply if b.shape[1] == 1 else np.matmul
        count = max(_WIDENED_WEIGHTS // max(b.shape[0] * b.shape[1], 1), 1)
        for columns in (slice(at, at + count) for at in range(0, b.shape[2], count)):
            total[..., columns] += multiply(a, b[..., columns].astype(a.dtype, copy=False))
    assert total is not None
    return total
