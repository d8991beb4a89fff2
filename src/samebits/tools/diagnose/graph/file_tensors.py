"""The tensors of the model's file, and the values of the model graph that hold them."""

from __future__ import annotations

from collections.abc import Container

from samebits import tosa
from samebits.ir import Array, Graph, TensorType, Value
from samebits.tools.diagnose.graph.network import EditableNetwork


def labelled(graph: Graph) -> dict[str, list[Value]]:
    """For each tensor name in the file, the values that hold it. Views share their input's name."""
    found: dict[str, list[Value]] = {}
    for node in graph.nodes:
        for value in node.outputs:
            if value.label:
                found.setdefault(value.label.name, []).append(value)
    return found


def type_in_file(value: Value) -> TensorType:
    if (label := value.label) is None:
        return value.type
    tensor = tosa.transpose(value, label.perm).type if label.perm else value.type
    if label.shape is None or (tensor.quantization and tensor.quantization.axis is not None):
        return tensor
    return TensorType(tensor.dtype, label.shape, tensor.quantization)


def as_value(tensor: Array, value: Value) -> Array:
    """Lays out a tensor from the file, or from its runtime, as `value` is in the model graph."""
    perm = value.label.perm if value.label else None
    if perm is None:
        return tensor.reshape(value.shape)
    return tensor.reshape([value.shape[axis] for axis in perm]).transpose(tosa.inverse(perm))


def as_in_file(array: Array, value: Value) -> Array:
    """The inverse of `as_value`, but for a last reshape."""
    return array.transpose(value.label.perm) if value.label and value.label.perm else array


def nearest_before(network: EditableNetwork, value: Value, known: Container[Value]) -> list[Value]:
    """The nearest `known` values or graph inputs from which `value` is computed."""
    operands = (x for x in value.operands if x in network.readers)
    return [*{source: None for x in operands for source in network.subgraph(x, known).inputs}]
