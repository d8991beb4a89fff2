"""A product with packed weights as a dense layer, so that it can be paired with any other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, DType, Graph, Node, Op, Value, interpret
from samebits.layers.packed import INT8_ACTIVATIONS
from samebits.numerics.profiles import ONNX
from samebits.tools.diagnose.graph.views import behind
from samebits.tosa.packed import quantized_blocks


@dataclass(frozen=True, kw_only=True)
class PackedDense(layers.FullyConnected):
    """Like any hybrid layer it is evaluated without its rounding, unless it `shows_rounding`."""

    NAME: ClassVar = "FullyConnected"
    accuracy_level: int
    shows_rounding: bool = False


def as_dense_layer(node: Node) -> Value | None:
    op, (x, *_, bias) = node.op, node.inputs
    assert isinstance(op, layers.PackedFullyConnected)
    weights = layers.BlockQuantized.of_product(op.product, *node.inputs)
    return weights and PackedDense(accuracy_level=INT8_ACTIVATIONS * op.integer)(x, weights, bias)


def join_rounded_input(node: Node) -> Value | None:
    """A converted file spells `accuracy_level=4` out. It is recognised by what it computes."""
    op, (rounded, weights, bias) = node.op, node.inputs
    assert isinstance(op, layers.FullyConnected)
    if type(op) is not layers.FullyConnected or not (length := block_length(weights)):
        return None
    x = rounded
    for expected in (layers.Binary("mul"), layers.Unary("round"), layers.Binary("mul")):
        if (x := behind(x, tosa.Reshape | tosa.Slice)).op != expected:
            return None
        x = x.operands[0]
    x = behind(x, tosa.Reshape | tosa.Pad)
    graph = Graph.of([x], [rounded])
    free = {y for each in graph.nodes for y in each.inputs if not (y.node or y.is_constant)}
    if x.type.size != rounded.type.size or x.dtype is not DType.FLOAT32 or free - {x}:
        return None
    noise = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    (found,) = interpret(layers.lower(graph, ONNX), [noise])
    if not np.array_equal(found, rounded_in_blocks(noise.reshape(found.shape), length)):
        return None
    layer = PackedDense(accuracy_level=INT8_ACTIVATIONS, activation=op.activation)
    return layer(tosa.reshape(x, rounded.shape), weights, bias)


def hides_rounding(op: Op) -> bool:
    """Whether it quantises its input for weights in blocks, and a replay need not do just so."""
    if isinstance(op, PackedDense):
        return op.accuracy_level == INT8_ACTIVATIONS and not op.shows_rounding
    if isinstance(op, layers.PackedFullyConnected):
        return op.integer
    return isinstance(op, layers.BlockwiseFullyConnected)


def block_length(weights: Value) -> int | None:
    """How many weights along a row share a scale."""
    return weights.block[-1] if isinstance(weights, layers.BlockQuantized) else None


def rounded_in_blocks(x: Array, length: int) -> Array:
    """The values that `accuracy_level=4` multiplies in place of `x`."""
    rows = np.pad(x.reshape(-1, x.shape[-1]), ((0, 0), (0, -x.shape[-1] % length)))
    with np.errstate(all="ignore"):
        steps, step_sizes = quantized_blocks(rows, length)
    values = np.reshape(steps * step_sizes, rows.shape)
    return values[:, : x.shape[-1]].reshape(x.shape)
