"""Putting channels first again, as ONNX's convolutions, pools and Resize want them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import AlongAxis, Array, Graph, Node, Op, Shape, TensorType, Value, constant
from samebits.ir.rewrite import Rule, rewrite
from samebits.ir.sizes import surely_equal, surely_same
from samebits.passes import share_views
from samebits.passes.layout import SINK, TIDY, compose_reshapes
from samebits.passes.merging import merge_flatten_order


@dataclass(frozen=True)
class ChannelsFirst(layers.Activated):
    """`layer` on `x[N, C, *spatial]` and weights in ONNX's order, with a result of `shape`."""

    layer: layers.Layer
    shape: Shape

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return self.result(self.shape, x)

    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> None:
        return None


@dataclass(frozen=True)
class Take(AlongAxis, tosa.Movement):
    """`np.take` at clamped positions, which lie along `axis` too. Transposes can move past it."""

    axis: int

    def infer(self, x: TensorType, positions: TensorType) -> TensorType:
        return self.moved(x, (*x.shape[: self.axis], positions.size, *x.shape[self.axis + 1 :]))

    def evaluate(self, x: Array, positions: Array) -> Array:
        return x.take(positions.ravel(), self.axis, mode="clip")


def channels_first(rank: int) -> Shape:
    return (0, rank - 1, *range(1, rank - 1))


def with_channels_first(graph: Graph) -> Graph:
    wrap: dict[type[Op], list[Rule]] = {
        layers.Layer: [_wrapped],
        tosa.Gather: [_as_take],
        tosa.Reshape: [compose_reshapes],
    }
    graph = rewrite(rewrite(graph, wrap), SINK)
    graph = rewrite(graph, {layers.FullyConnected: [merge_flatten_order], layers.Mean: [_pooled]})
    return share_views(rewrite(graph, TIDY))


def is_windowed(op: Op) -> bool:
    kinds = layers.Convolution | layers.TransposeConvolution | layers.Pooling | layers.ImageResize
    return isinstance(op, kinds)


def has_channels_first_form(op: Op, x: Value) -> bool:
    if not (x.dtype.is_float or x.quantization):
        return False
    match op:
        case layers.Pooling():
            return op.window.pads_less_than(op.kernel)
        case layers.ImageResize(mode="nearest"):  # at other ratios, rounding decides which pixel
            is_whole = all(size % n == 0 for n, size in zip(x.shape[1:3], op.size))
            return is_whole and not op.align_corners
    return is_windowed(op)


def _wrapped(node: Node) -> Value | None:
    op, (x, *parameters) = node.op, node.inputs
    assert isinstance(op, layers.Layer)
    if not has_channels_first_form(op, x):
        return None
    perm = channels_first(x.rank)
    if isinstance(op, layers.Convolution):
        parameters[0] = tosa.transpose(parameters[0], perm)
    elif isinstance(op, layers.TransposeConvolution):
        parameters[0] = _inputs_first(parameters[0], op.groups)
    wrapper = ChannelsFirst(op, tuple(node.output.shape[axis] for axis in perm), output=op.output)
    if isinstance(op, layers.Activated):
        wrapper = replace(wrapper, activation=op.activation)
    return tosa.transpose(wrapper(tosa.transpose(x, perm), *parameters), tosa.inverse(perm))


def _inputs_first(weights: Value, groups: int) -> Value:
    """`[C, O / groups, *kernel]`. With several groups, no axis of it is that of the scales."""
    _, *kernel, each = weights.shape
    if groups == 1:
        return tosa.transpose(weights, (weights.rank - 1, *range(weights.rank - 1)))
    if weights.quantization and weights.quantization.axis is not None:
        weights = layers.Dequantize()(weights)
    split = tosa.reshape(weights, (groups, -1, *kernel, each))
    return tosa.reshape(
        tosa.transpose(split, channels_first(split.rank)), (groups * each, -1, *kernel)
    )


def _pooled(node: Node) -> Value | None:
    """A mean over an image as a pool, since runtimes have no quantised kernel for a mean.

    A quantised mean that keeps its scale stays one. Converted back to TFLite, that pool would get
    another kernel, with other rounding.
    """
    op, (x,) = node.op, node.inputs
    assert isinstance(op, layers.Mean)
    if x.rank != 4 or op.axes != (2, 3) or not (x.dtype.is_float or x.quantization != op.output):
        return None
    return ChannelsFirst(layers.AveragePooling(x.shape[2:]), node.output.shape, output=op.output)(x)


def shared_positions(indices: Value) -> Value | None:
    """The one row of a GATHER's indices, if all its batches have the same."""
    source = indices.formula or indices
    if isinstance(source.op, tosa.Tile) and surely_equal(source.op.multiples[1], 1):
        (indices,) = source.operands
    if surely_equal(indices.shape[0], 1):
        return indices
    known = indices.literal
    return constant(known[:1]) if known is not None and np.all(known == known[0]) else None


def _is_float_table(rows: Value) -> bool:
    is_plain = rows.dtype.is_float and not isinstance(rows, layers.BlockQuantized)
    return is_plain and rows.literal is not None and rows.shape[0] == 1


def _as_take(node: Node) -> Value | None:
    """GATHER has three axes. The reshape to those would stop a transpose, or disguise a table."""
    rows, indices = node.inputs
    if isinstance(rows.op, tosa.Reshape):
        (x,) = rows.operands
    elif _is_float_table(rows):
        x = tosa.reshape(rows, rows.shape[1:])
    else:
        return None
    if not (positions := shared_positions(indices)):
        return None
    for axis, size in enumerate(x.shape):
        if surely_same((math.prod(x.shape[:axis]), size), rows.shape[:2]):
            shape = [positions.type.size if at == axis else 1 for at in range(x.rank)]
            return tosa.reshape(Take(axis)(x, tosa.reshape(positions, shape)), node.output.shape)
    return None
