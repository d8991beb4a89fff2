"""Tensors and operators on dequantised values, with nothing rounded.

Two files that quantise one network differently can be compared in this form. It is also fast:
sums may run in any order, because these results are never compared bit for bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits import layers, tosa
from samebits.errors import SamebitsError
from samebits.ir import Array, DType, Graph, Node, Op, TensorType, Value, constant, interpret
from samebits.layers import UNBOUNDED, Bounds
from samebits.layers.quantize import QuantizationChange
from samebits.numerics.profiles import ONNX, Profile
from samebits.tosa import Window


def dequantize(stored: Array, tensor: TensorType) -> Array:
    """Also widens float16. Integers that have no scale, such as indices, stay as they are."""
    if tensor.quantization is None:
        return stored.astype(np.float32) if stored.dtype == np.float16 else stored
    return tensor.quantization.real(stored)


def quantize(values: Array, tensor: TensorType) -> Array:
    with np.errstate(all="ignore"):
        if tensor.quantization is not None:
            scales, zero_points = tensor.quantization.arrays(values.ndim)
            values = np.rint(values / scales) + zero_points
        if tensor.dtype.is_integer and values.dtype.kind == "f":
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


def rms(x: Array) -> float:
    return math.sqrt(np.mean(np.square(x, dtype=np.float64))) if x.size else 0.0


@dataclass(frozen=True, eq=False)
class Constant:
    """A dequantised constant. `scale` is zero for floats, and `origin` is the stored tensor."""

    values: Array
    scale: Array
    origin: Value

    @staticmethod
    def of(value: Value, profile: Profile) -> Constant:
        """Evaluates a value that depends on no input."""
        if isinstance(value.op, layers.Dequantize):
            return Constant.of(value.operands[0], profile)
        if isinstance(value.op, tosa.Reshape | tosa.Transpose):
            inner = Constant.of(value.operands[0], profile)
            scale = np.broadcast_to(inner.scale, inner.values.shape)
            return Constant(value.op.run(inner.values)[0], value.op.run(scale)[0], inner.origin)
        stored = value.data if value.data is not None else run_exact([], [value], [], profile)[0]
        scale = value.quantization.arrays(value.rank)[0] if value.quantization else np.zeros(())
        return Constant(dequantize(stored, value.type), scale, value)

    @property
    def integers(self) -> Array:
        """The stored integers minus their zero point."""
        return np.asarray(np.rint(self.values / self.scale))

    @property
    def quantized(self) -> bool:
        return self.origin.quantization is not None

    def reshaped(self, shape: Sequence[int]) -> Constant:
        scale = np.broadcast_to(self.scale, self.values.shape)
        return Constant(self.values.reshape(shape), scale.reshape(shape), self.origin)


def run_exact(
    inputs: Sequence[Value], outputs: Sequence[Value], stored: Sequence[Array], profile: Profile
) -> list[Array]:
    """Runs part of a model graph on stored values, bit for bit as `profile` defines it."""
    return interpret(layers.lower(Graph.of(inputs, outputs), profile), stored)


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
    if first.dtype.kind == "f" and isinstance(op, layers.Convolution):
        return [convolve(first, operands[1], op.window, op.groups) + operands[2]]
    if first.dtype.kind == "f" and isinstance(op, layers.FullyConnected):
        return [first @ operands[1].T + operands[2]]
    if isinstance(op, layers.Activated):
        op = replace(op, activation=UNBOUNDED)
    if isinstance(op, layers.Layer) and len(node.outputs) == 1:
        try:
            types = [TensorType(DType.of(x.dtype), x.shape) for x in operands]
            return _apply(replace(op, output=None), node, types, operands, ONNX)
        except SamebitsError:
            pass  # the layer exists only in quantised form
    types = [x.type for x in node.inputs]
    return _apply(op, node, types, list(map(quantize, operands, types)), profile)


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
    """As `interpret`, but with the float dot products left to BLAS."""
    arrays = dict(zip(graph.parameters, arguments))

    def read(value: Value) -> Array:
        return arrays[value] if value.data is None else value.data

    for node in graph.nodes:
        op, operands = node.op, [read(x) for x in node.inputs]
        if isinstance(op, tosa.MatMul) and node.output.dtype is DType.FLOAT32:
            results = [np.matmul(*operands, dtype=np.float32)]
        elif isinstance(op, tosa.Conv) and node.output.dtype is DType.FLOAT32:
            results = [convolve(operands[0], operands[1], op.window, op.groups) + operands[2]]
        else:
            results = op.run(*operands)
        arrays.update(zip(node.outputs, results))
    return [read(value) for value in graph.results]
