"""Putting channels first again, as ONNX's convolutions, pools and Resize want them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from samebits import layers, tosa
from samebits.ir import Graph, Node, Shape, TensorType, Value
from samebits.ir.rewrite import rebuild, rewrite
from samebits.passes import share_views
from samebits.passes.layout import SINK, TIDY
from samebits.passes.merging import merge_flatten_order


@dataclass(frozen=True)
class ChannelsFirst(layers.Activated):
    """`layer` on `x[N, C, *spatial]`, with a result of `shape`. Other operands are as they were."""

    layer: layers.Layer
    shape: Shape

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return self.result(self.shape, x)

    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> None:
        return None


def channels_first(rank: int) -> Shape:
    return (0, rank - 1, *range(1, rank - 1))


def with_channels_first(graph: Graph) -> Graph:
    graph = rewrite(rebuild(graph, _wrapped), SINK)
    graph = rewrite(graph, {layers.FullyConnected: [merge_flatten_order]})
    return share_views(rewrite(graph, TIDY))


def _wrapped(node: Node, inputs: list[Value]) -> Sequence[Value]:
    op = node.op
    if not isinstance(op, layers.Layer) or not _has_onnx_form(op, inputs[0]):
        return op.apply(*inputs)
    perm = channels_first(inputs[0].rank)
    shape = tuple(node.output.shape[axis] for axis in perm)
    wrapper = ChannelsFirst(op, shape, output=op.output)
    if isinstance(op, layers.Activated):
        wrapper = replace(wrapper, activation=op.activation)
    y = wrapper(tosa.transpose(inputs[0], perm), *inputs[1:])
    return [tosa.transpose(y, tosa.inverse(perm))]


def _has_onnx_form(op: layers.Layer, x: Value) -> bool:
    if not (x.dtype.is_float or x.quantization):
        return False
    match op:
        case layers.Pooling():
            return all(max(pair) < size for pair, size in zip(op.window.padding, op.kernel))
        case layers.ImageResize(mode="nearest"):  # at other ratios, rounding decides which pixel
            is_whole = all(size % n == 0 for n, size in zip(x.shape[1:3], op.size))
            return is_whole and not op.align_corners
    return isinstance(op, layers.Convolution | layers.TransposeConvolution | layers.ImageResize)
