"""Whether two sides choose the same class, for the outputs that are scores."""

from __future__ import annotations

import numpy as np

from samebits import layers
from samebits.ir import Array
from samebits.layers.row_functions import LogSoftmax
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.graph.nodes import EditableNode


def _keeps_order(node: EditableNode) -> bool:
    """Whether a row's best class stays the same, as when a log-softmax subtracts from each."""
    is_shift = getattr(node.op, "function", node.op.name.lower()) == "sub"
    return not node.is_anchor or (is_shift and node.inputs[1].type.size < node.output.type.size)


def class_axis(network: EditableNetwork, name: str) -> int | None:
    """The axis along which an output scores classes, if it looks like probabilities or logits."""
    output = value = network.graph.outputs[name]
    while (node := value.node and network.nodes.get(value.node)) and _keeps_order(node):
        value = node.variables[0]
    op, shape = value.op, output.shape
    if isinstance(op, layers.Softmax | LogSoftmax):
        classes = value.shape[op.axis if isinstance(op, layers.Softmax) else -1]
    elif any(x.shape == shape for x in network.graph.inputs.values()):
        return None  # it rebuilds its input
    elif isinstance(op, layers.FullyConnected):
        classes = value.shape[-1]
    elif isinstance(op, layers.Convolution | layers.Pooling | layers.Mean) and value.rank > 2:
        classes = value.shape[-1] * (value.type.size == value.shape[0] * value.shape[-1])
    else:
        return None
    axes = [axis for axis, size in enumerate(shape) if size == classes > 1]
    return axes[-1] if axes else None


def top1_agreement(x: Array, y: Array, axis: int | None) -> tuple[float | None, int]:
    """The share of rows with the same best class, and their number. Runs are along axis 0."""
    if axis is None or x.shape != y.shape or not x.size or axis + 1 >= x.ndim:
        return None, 0
    same = x.argmax(axis + 1) == y.argmax(axis + 1)
    same &= np.isnan(x).any(axis + 1) == np.isnan(y).any(axis + 1)
    return float(same.mean()), same.size
