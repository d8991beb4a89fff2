"""Edits to an ONNX file that keep its operators: for running it, or parts of it, elsewhere."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from samebits.content import Content
from samebits.errors import support
from samebits.formats.onnx import embedded
from samebits.formats.onnx.structure import all_nodes, all_tensors, operands_of
from samebits.formats.onnx.tensors import Tensors
from samebits.ir import Array

FREE_INITIALIZERS = 4  # the first IR version in which an initialiser need not be an input
_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger", "QGemm", "QLinearConv", "QLinearMatMul")
_ESTABLISHED_OPSET = 21  # every release of ONNX Runtime that we use takes it
_MERGED_ROUNDINGS = "DoubleQDQRemoved"
_FUSED_INTO_A_LAYER = ("Relu", "Clip", "Add", "QuantizeLinear")


def opened(content: Content, path: Path | None) -> tuple[onnx.ModelProto, Tensors]:
    """The model to edit, and the reader of its tensors, since the large ones stay outside it."""
    model = embedded.parse_in_place(content)
    return model, Tensors(path, all_tensors(model), content)


def serialized(model: onnx.ModelProto, tensors: Tensors) -> Content:
    """In one piece, with any external data inside it."""
    return embedded.serialized(model, tensors.external_data)


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Replace the graph's nodes. They are copied first, as `nodes` may include the old ones."""
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def with_named_nodes(content: bytes) -> bytes:
    """Each node is named by its position. ONNX Runtime passes a name on to the fused node."""
    model = onnx.ModelProto.FromString(content)
    for position, node in enumerate(model.graph.node):
        node.name = f"#{position}"
    # Old files list their constants as inputs, and those that were folded away would be missed.
    read = {name for node in model.graph.node for name in operands_of(node)}
    read.update(output.name for output in model.graph.output)
    constants = {tensor.name for tensor in model.graph.initializer}
    for listed in [x for x in model.graph.input if x.name in constants or x.name not in read]:
        model.graph.input.remove(listed)
    model.ir_version = max(model.ir_version, FREE_INITIALIZERS)
    return bytes(model.SerializeToString())


def with_late_weights(content: bytes) -> bytes:
    """A node that reads only constants comes just before its reader, so its result is short-lived.

    Quantisers put all the weights' DequantizeLinear first, and their results are four times as big.
    """
    model = onnx.ModelProto.FromString(content)
    constants = {"", *(tensor.name for tensor in model.graph.initializer)}
    nodes, waiting = list[onnx.NodeProto](), dict[str, onnx.NodeProto]()
    for node in model.graph.node:
        operands = list(operands_of(node))
        if operands and len(node.output) == 1 and constants.issuperset(operands):
            waiting[node.output[0]] = node
        else:
            nodes += *(waiting.pop(name) for name in operands if name in waiting), node
    set_nodes(model.graph, [*nodes, *waiting.values()])
    return bytes(model.SerializeToString())


def expose_optimized(
    original: bytes, optimized: bytes, watch: Collection[str]
) -> tuple[bytes, dict[str, str]]:
    """ONNX Runtime's optimised model, with the surviving tensors of `watch` as extra outputs.

    Also returns the name that each watched tensor has there. One that has a new name is the uint8
    form of an int8 tensor.
    """
    nodes = {node.name: node for node in onnx.ModelProto.FromString(original).graph.node}
    readers = {name: node for node in nodes.values() for name in node.input}
    model, found = onnx.ModelProto.FromString(optimized), dict[str, str]()
    for node in model.graph.node:
        # A node that stands for two roundings in a row keeps its name, but has another scale.
        if not any(name.startswith(_MERGED_ROUNDINGS) for name in node.input):
            found |= {name: name for name in node.output if name in watch}
        elif node.op_type == "QuantizeLinear":
            continue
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
    content: Content, path: Path | None, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> Content:
    """The nodes between these tensors, as a model. The arrays give their shapes and types."""
    model, tensors = opened(content, path)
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
    model.ir_version = max(model.ir_version, FREE_INITIALIZERS)
    return serialized(model, tensors)


def with_private_weights(content: Content, path: Path | None) -> Content:
    """A copy in which no two nodes share an int8 constant, or its DequantizeLinear."""
    model, tensors = opened(content, path)
    graph = model.graph
    weights = {x.name: x for x in graph.initializer if x.data_type == onnx.TensorProto.INT8}
    dequantized = {
        node.output[0]: node
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in weights
    }
    originals = {name: list(node.input) for name, node in dequantized.items()}
    nodes: list[onnx.NodeProto] = []
    read: set[str] = set()

    def add(node: onnx.NodeProto) -> None:
        for position, name in enumerate(node.input):
            private = f"{name}#{len(nodes)}.{position}"
            if name in read and name in weights:
                graph.initializer.append(weights[name])
                graph.initializer[-1].name = node.input[position] = private
            elif name in read and name in dequantized:
                twin = onnx.helper.make_node(
                    "DequantizeLinear", originals[name], [private], domain=dequantized[name].domain
                )
                twin.attribute.extend(dequantized[name].attribute)
                add(twin)
                node.input[position] = private
            read.add(name)
        nodes.append(node)

    for node in graph.node:
        add(node)
    set_nodes(graph, nodes)
    return serialized(model, tensors)


def with_unsigned_activations(content: Content) -> Content | None:
    """A QDQ model with uint8 activations, which ONNX Runtime runs fastest. None if impossible."""
    model = onnx.ModelProto.FromString(content[:])
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    activations = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    users = [node for node in graph.node if not activations.isdisjoint([*node.input, *node.output])]
    if not users or any(y.name in activations for y in graph.output):
        return None
    for node in users:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or len(node.input) < 3:
            return None
        if (zero := stored.get(node.input[2])) is None or zero.data_type != onnx.TensorProto.INT8:
            return None
    for name in dict.fromkeys(node.input[2] for node in users):
        raised = (numpy_helper.to_array(stored[name]).astype(np.int16) + 128).astype(np.uint8)
        graph.initializer.append(numpy_helper.from_array(np.asarray(raised), f"{name}/unsigned"))
    for node in users:
        node.input[2] += "/unsigned"
    del graph.value_info[:]
    return bytes(model.SerializeToString())


@dataclass(frozen=True)
class CutModel:
    """`feeds` names, for each cut tensor, the new flat input that its consumers read instead.

    The values that the producers compute become extra outputs, in the order of `feeds`.
    """

    content: Content
    feeds: dict[str, str]
    has_integer_products: bool


def cut(
    content: Content, path: Path | None, tensors: Mapping[str, np.dtype[np.generic]]
) -> CutModel:
    """Cut the main graph at `tensors`, so that each layer can be run on inputs of our choosing."""
    (model, stored), feeds = opened(content, path), {}
    graph, nodes = model.graph, []
    for node in graph.node:
        nodes.append(node)
        for position, name in enumerate(node.output):
            if name not in tensors:
                continue
            own, shape, feed = (f"samebits:{role}:{name}" for role in ("own", "shape", "feed"))
            node.output[position], feeds[name] = own, feed
            nodes.append(onnx.helper.make_node("Shape", [own], [shape]))
            nodes.append(onnx.helper.make_node("Reshape", [feed, shape], [name]))
            kind = onnx.helper.np_dtype_to_tensor_dtype(tensors[name])
            graph.input.append(onnx.helper.make_tensor_value_info(feed, kind, [None]))
            graph.output.add(name=own)
    set_nodes(graph, nodes)
    return _to_run(model, stored, feeds)


def exposed(content: Content, path: Path | None, names: Collection[str]) -> CutModel:
    """As `cut`, but each layer reads its own inputs. `feeds` only lists the extra outputs."""
    model, stored = opened(content, path)
    found = {name: "" for node in model.graph.node for name in node.output if name in names}
    nodes = [onnx.helper.make_node("Identity", [name], [f"samebits:own:{name}"]) for name in found]
    model.graph.node.extend(nodes)
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in nodes)
    return _to_run(model, stored, found)


def _to_run(model: onnx.ModelProto, stored: Tensors, feeds: dict[str, str]) -> CutModel:
    _lower_opset(model)
    has_products = any(node.op_type in _INTEGER_PRODUCTS for node in model.graph.node)
    return CutModel(serialized(model, stored), feeds, has_products)


def _lower_opset(model: onnx.ModelProto) -> None:
    """ONNX Runtime refuses an opset newer than itself, even if no operator here changed in it."""
    standard = {node.op_type for node in all_nodes(model) if not node.domain}
    for opset in model.opset_import:
        if not opset.domain and opset.version > _ESTABLISHED_OPSET and not model.functions:
            known = (name for name in standard if onnx.defs.has(name, opset.version))
            changes = (onnx.defs.get_schema(name, opset.version).since_version for name in known)
            opset.version = max([_ESTABLISHED_OPSET, *changes])
