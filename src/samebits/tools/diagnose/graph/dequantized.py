"""Tensors and operators on dequantised values, with nothing rounded.

Two files that quantise one network differently can be compared in this form. It is also fast:
sums may run in any order, because these results are never compared bit for bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.errors import SamebitsError
from samebits.ir import (
    Array,
    DType,
    Graph,
    Node,
    Op,
    Shape,
    TensorType,
    Value,
    constant,
    interpret,
    kind_of,
)
from samebits.ir.regions import regions_of
from samebits.layers import UNBOUNDED, Bounds
from samebits.layers.quantize import QuantizationChange
from samebits.numerics.profiles import ONNX, Profile
from samebits.tosa import Window

_LOWERINGS = 512  # that are kept
_REDUCTIONS: dict[str, Callable[..., Array]] = {"SUM": np.sum, "MAX": np.max, "MIN": np.min}
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "divide": np.divide,
    "MATMUL": np.matmul,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "EXP": np.exp,
    "LOG": np.log,
    "POW": np.power,
    "SIN": np.sin,
    "COS": np.cos,
    "TANH": np.tanh,
    "SIGMOID": lambda x: 1 / (1 + np.exp(-x)),
}


def _is_half(x: Array) -> bool:
    return kind_of(x.dtype) == "f" and x.itemsize == 2


def dequantize(stored: Array, tensor: TensorType) -> Array:
    """Also widens 16-bit floats. Integers that have no scale, such as indices, stay as they are."""
    if tensor.quantization is None:
        return stored.astype(np.float32) if _is_half(stored) else stored
    return tensor.quantization.real(stored)


def quantize(values: Array, tensor: TensorType) -> Array:
    with np.errstate(all="ignore"):
        if tensor.quantization is not None:
            scales, zero_points = tensor.quantization.arrays(values.ndim)
            values = np.rint(values / scales) + zero_points
        if tensor.dtype.is_integer and kind_of(values.dtype) == "f":
            values = np.clip(np.rint(values), tensor.dtype.min, tensor.dtype.max)
        return np.asarray(values, tensor.dtype.numpy)


def scale_of(value: Value) -> float:
    """The size of one quantisation step of `value`, or zero for a float."""
    while value.quantization is None and isinstance(value.op, layers.Dequantize | tosa.Movement):
        value = value.operands[0]
    return max(value.quantization.scales) if value.quantization else 0.0


def limits_of(tensor: TensorType) -> Bounds:
    """The dequantised values at which a quantised tensor saturates."""
    if (q := tensor.quantization) is None or q.axis is not None:
        return UNBOUNDED
    return Bounds(*((end - q.zero_point) * q.scale for end in (q.dtype.min, q.dtype.max)))


class _OnFirstUse:
    """A field that may be given as a function, which is called when the field is first read."""

    def __set__(self, owner: object, values: Array | Callable[[], Array]) -> None:
        vars(owner)["compute" if callable(values) else "values"] = values

    def __get__(self, owner: object, _: object) -> Array:
        if owner is None:
            raise AttributeError  # so the field has no default
        if "values" not in (fields := vars(owner)):
            fields["values"] = fields["compute"]()
        return np.asarray(fields["values"])


@dataclass(frozen=True, eq=False)
class ConstantOperand:
    """A dequantised constant. `scale` is zero for floats, and `origin` is the stored tensor.

    `error` is the share of each value that it may have lost by being stored as float16.
    """

    values: _OnFirstUse = _OnFirstUse()  # so that it takes no memory while the runtimes run
    scale: Array  # type: ignore[misc]
    origin: Value  # type: ignore[misc]
    error: float = 0.0

    @staticmethod
    def of(value: Value, profile: Profile) -> ConstantOperand:
        """Evaluates a value that depends on no input."""
        if isinstance(value.op, layers.Dequantize):
            return ConstantOperand.of(value.operands[0], profile)
        if isinstance(value.op, tosa.Reshape | tosa.Transpose):
            op, inner = value.op, ConstantOperand.of(value.operands[0], profile)

            def moved() -> Array:
                values = op.run(inner.values)[0]
                inner.release()
                return values

            scale = np.broadcast_to(inner.scale, value.operands[0].shape)
            return ConstantOperand(moved, op.run(scale)[0], inner.origin)
        if (stored := value.data) is None:
            (stored,) = interpret(layers.lower(Graph.of([], [value]), profile), [])
        scale = value.quantization.arrays(value.rank)[0] if value.quantization else np.zeros(())
        return ConstantOperand(lambda: dequantize(stored, value.type), scale, value)

    def release(self) -> None:
        """Frees the values, if they can be computed again."""
        if "compute" in vars(self):
            vars(self).pop("values", None)

    @property
    def integers(self) -> Array:
        """The stored integers minus their zero point."""
        return np.asarray(np.rint(self.values / self.scale))

    @property
    def quantized(self) -> bool:
        return self.origin.quantization is not None

    def reshaped(self, shape: Sequence[int]) -> ConstantOperand:
        if tuple(shape) == self.values.shape:
            return self
        scale = np.broadcast_to(self.scale, self.values.shape)
        return replace(self, values=self.values.reshape(shape), scale=scale.reshape(shape))


def convolve(x: Array, weights: Array, window: Window, groups: int) -> Array:
    outputs, *kernel, inputs = weights.shape
    total = np.zeros((len(x), *window.output_sizes(x.shape[1:-1], kernel), outputs), x.dtype)
    for tap, met in window.taps(x, kernel, 0):
        slab = np.moveaxis(weights, 0, -2)[tap]
        if inputs == 1 and groups == outputs:
            total += met * slab[:, 0]
        else:
            rows = met.reshape(-1, groups, inputs).swapaxes(0, 1)
            products = rows @ slab.reshape(groups, -1, inputs).swapaxes(1, 2)
            total += products.swapaxes(0, 1).reshape(total.shape)
    return total


@dataclass(frozen=True)
class HypotheticalOp(Op):
    """An operator that only a hypothesis uses: any NumPy function of dequantised operands."""

    formula: Callable[..., Array]

    def evaluate(self, *operands: Array) -> Array:
        return self.formula(*operands)


def compute(node: Node, op: Op, operands: Sequence[Array], profile: Profile) -> list[Array]:
    """Applies `op`, in place of the node's own operator, to dequantised operands. No clamp."""
    first = operands[0]
    if isinstance(op, QuantizationChange | layers.Clip):
        return [first]
    if isinstance(op, tosa.Movement | HypotheticalOp):
        return op.run(*operands)
    if isinstance(op, tosa.Annotate):
        return [dequantize(quantize(first, node.inputs[0].type), node.output.type)]
    if isinstance(op, tosa.Cast) and kind_of(first.dtype) == "f" and op.dtype.is_half:
        return [first]
    if kind_of(first.dtype) == "f" and isinstance(op, layers.Convolution):
        return [convolve(first, operands[1], op.window, op.groups) + operands[2]]
    if kind_of(first.dtype) == "f" and isinstance(op, layers.FullyConnected):
        return [first @ operands[1].T + operands[2]]
    if first.dtype == np.float32 and isinstance(op, layers.BatchMatMul):
        return [first @ operands[1]]
    if isinstance(op, layers.Layer) and len(node.outputs) == 1:
        try:
            graph = _in_floats(op, tuple((x.dtype, x.shape) for x in operands))
            return _interpret_quickly(graph, operands)
        except SamebitsError:
            pass  # the layer exists only in quantised form, or needs constant operands
    if isinstance(op, layers.Activated):
        op = replace(op, activation=UNBOUNDED)
    types = [x.type for x in node.inputs]
    if not (isinstance(op, layers.Layer) or regions_of(op) or any(x.quantization for x in types)):
        arrays = [x if t.dtype.is_half else quantize(x, t) for x, t in zip(operands, types)]
        return [dequantize(y, value.type) for y, value in zip(_quickly(op, arrays), node.outputs)]
    return _apply(op, node, types, list(map(quantize, operands, types)), profile)


@functools.lru_cache(_LOWERINGS)
def _in_floats(op: layers.Layer, operands: tuple[tuple[np.dtype[Any], Shape], ...]) -> Graph:
    """The TOSA graph of a layer without quantisation or clamp."""
    if isinstance(op, layers.Activated):
        op = replace(op, activation=UNBOUNDED)
    values = [Value(TensorType(DType.of(dtype), shape)) for dtype, shape in operands]
    return layers.lower(Graph.of(values, replace(op, output=None).apply(*values)), ONNX)


def _apply(
    op: Op, node: Node, types: Sequence[TensorType], arrays: Sequence[Array], profile: Profile
) -> list[Array]:
    values = [
        Value(tensor) if original.data is None else constant(x, tensor.dtype, tensor.quantization)
        for original, tensor, x in zip(node.inputs, types, arrays)
    ]
    results = op.apply(*values)
    given = {value: x for value, x in zip(values, arrays) if value.data is None}
    graph = layers.lower(Graph.of(given, results), profile)
    stored = _interpret_quickly(graph, list(given.values()))
    return [dequantize(y, result.type) for y, result in zip(stored, results)]


def _interpret_quickly(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    arrays = dict(zip(graph.parameters, arguments))

    def read(value: Value) -> Array:
        return arrays[value] if value.data is None else value.data

    for node in graph.nodes:
        arrays.update(zip(node.outputs, _quickly(node.op, [read(x) for x in node.inputs])))
    return [read(value) for value in graph.results]


def _quickly(op: Op, operands: Sequence[Array]) -> list[Array]:
    """As `op.run`, but float32 arithmetic is left to NumPy, whose last bits may differ."""
    if isinstance(op, tosa.WhileLoop):
        while _interpret_quickly(op.condition, operands)[0].item():
            operands = _interpret_quickly(op.body, operands)
        return list(operands)
    if all(x.dtype == np.float32 for x in operands):
        if isinstance(op, tosa.Conv):
            return [convolve(operands[0], operands[1], op.window, op.groups) + operands[2]]
        if isinstance(op, tosa.Reduce) and op.kind in _REDUCTIONS and not op.ignore_nan:
            if operands[0].size:
                return [_REDUCTIONS[op.kind](operands[0], op.axis, keepdims=True)]
        if op.name in _FUNCTIONS and not getattr(op, "ignore_nan", False):
            return [np.asarray(_FUNCTIONS[op.name](*operands))]
    return op.run(*operands)
