"""Small changes to an ONNX file that leave its operators as they are."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from samebits.errors import UnsupportedError, support
from samebits.formats.onnx.structure import all_tensors, operands_of
from samebits.formats.onnx.tensors import Tensors
from samebits.ir import Array

_FREE_INITIALIZERS = 4  # the first IR version in which an initialiser need not be an input
_TOO_LARGE = "this needs the model in one piece, which ONNX limits to 2 GB. Cut out a part of it."
_FUSED_INTO_A_LAYER = ("Relu", "Clip", "Add", "QuantizeLinear")


def load(content: bytes, path: Path | None) -> onnx.ModelProto:
    """The model, with any external data inside it."""
    model = onnx.ModelProto.FromString(content)
    tensors = Tensors(path, all_tensors(model))
    for tensor in all_tensors(model):
        tensors.internalize(tensor)
    return model


def serialized(model: onnx.ModelProto) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError):
        raise UnsupportedError(_TOO_LARGE) from None


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """`nodes` may be the graph's own."""
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def with_named_nodes(content: bytes, path: Path | None) -> bytes:
    """Each node is named by its position. ONNX Runtime passes a name on to the fused node."""
    model = load(content, path)
    for position, node in enumerate(model.graph.node):
        node.name = f"#{position}"
    # Old files list their constants as inputs, and those that were folded away would be missed.
    read = {name for node in model.graph.node for name in operands_of(node)}
    read.update(output.name for output in model.graph.output)
    constants = {tensor.name for tensor in model.graph.initializer}
    for listed in [x for x in model.graph.input if x.name in constants or x.name not in read]:
        model.graph.input.remove(listed)
    model.ir_version = max(model.ir_version, _FREE_INITIALIZERS)
    return serialized(model)


def expose_optimized(
    original: bytes, optimized: bytes, watch: Collection[str]
) -> tuple[bytes, dict[str, str]]:
    """ONNX Runtime's rewrite of a model, with what is left of `watch` as further outputs.

    Also returns the name that each watched tensor has there. One that has a new name is the uint8
    form of an int8 tensor.
    """
    nodes = {node.name: node for node in onnx.ModelProto.FromString(original).graph.node}
    readers = {name: node for node in nodes.values() for name in node.input}
    model, found = onnx.ModelProto.FromString(optimized), dict[str, str]()
    for node in model.graph.node:
        found |= {name: name for name in node.output if name in watch}
        if "s8_to_u8" not in node.output[0] or (source := nodes.get(node.name)) is None:
            continue
        while source.op_type != "QuantizeLinear":
            following = readers.get(source.output[0])
            if following is None or following.op_type not in _FUSED_INTO_A_LAYER:
                break
            source = following
        if source.op_type == "QuantizeLinear" and source.output[0] in watch:
            found.setdefault(source.output[0], node.output[0])
    outputs = {output.name for output in model.graph.output}
    for name in dict.fromkeys(found.values()):
        if name not in outputs:
            model.graph.output.add(name=name)
    return model.SerializeToString(), found


def extract(
    content: bytes, path: Path | None, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> bytes:
    """The part of a model between these tensors, which are given by example."""
    model = load(content, path)
    old, needed, nodes = model.graph, set(outputs), []
    for node in reversed(old.node):
        if not (needed - inputs.keys()).isdisjoint(node.output):
            nodes.append(node)
            needed.update(operands_of(node))
    kept = [tensor for tensor in old.initializer if tensor.name in needed]
    others = {x.name for x in old.input} - inputs.keys() - {tensor.name for tensor in kept}
    support(needed.isdisjoint(others), "cutting out a layer that needs another input")

    def declared(arrays: Mapping[str, Array]) -> list[onnx.ValueInfoProto]:
        kinds = map(onnx.helper.np_dtype_to_tensor_dtype, (x.dtype for x in arrays.values()))
        shapes = (x.shape for x in arrays.values())
        return list(map(onnx.helper.make_tensor_value_info, arrays, kinds, shapes))

    part = onnx.helper.make_graph(nodes[::-1], old.name, declared(inputs), declared(outputs), kept)
    model.graph.CopyFrom(part)
    model.ir_version = max(model.ir_version, _FREE_INITIALIZERS)
    return serialized(model)
