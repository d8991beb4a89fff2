"""Opening an ONNX file to edit it, and cutting it so that its parts can run on their own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from samebits.content import Content
from samebits.errors import support
from samebits.formats.onnx import embedded
from samebits.formats.onnx.structure import (
    all_nodes,
    all_tensors,
    initializers,
    operands_of,
    ordered,
)
from samebits.formats.onnx.tensors import Tensors
from samebits.ir import Array

FREE_INITIALIZERS = 4  # the first IR version in which an initialiser need not be an input
_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger", "QGemm", "QLinearConv", "QLinearMatMul")
_ESTABLISHED_OPSET = 21  # every release of ONNX Runtime that we use takes it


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


def remove_named(listing: MutableSequence[Any], is_removed: Callable[[str], object]) -> None:
    """Remove entries from a graph's inputs, initialisers or `value_info`, by their names."""
    for at in reversed(range(len(listing))):
        if is_removed(listing[at].name):
            del listing[at]


def unlist_constants(model: onnx.ModelProto) -> None:
    """Old files must list each initialiser as an input too. After this, `model` lists none."""
    remove_named(model.graph.input, initializers(model.graph).__contains__)
    model.ir_version = max(model.ir_version, FREE_INITIALIZERS)


def submodel(
    whole: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    constants: Mapping[str, onnx.TensorProto | onnx.SparseTensorProto],
) -> onnx.ModelProto:
    """A model of some nodes of `whole`, with those of the `constants` that it needs."""
    part = onnx.ModelProto(
        ir_version=max(whole.ir_version, FREE_INITIALIZERS),
        opset_import=whole.opset_import,
        functions=whole.functions,
        graph=onnx.GraphProto(name="part", node=nodes, input=inputs, output=outputs),
    )
    used = dict.fromkeys([*(y.name for y in outputs), *(x for y in nodes for x in operands_of(y))])
    for tensor in (constants[name] for name in used if name in constants):
        if isinstance(tensor, onnx.TensorProto):
            part.graph.initializer.append(tensor)
        else:
            part.graph.sparse_initializer.append(tensor)
    return part


def extract(
    model: onnx.ModelProto,
    tensors: Tensors,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
) -> Content:
    """The nodes between these tensors, as a model. The arrays give their shapes and types."""
    nodes, constants = ordered(model.graph.node, outputs, inputs), initializers(model.graph)
    needed = {*outputs, *(name for node in nodes for name in operands_of(node))}
    others = {x.name for x in model.graph.input} - inputs.keys() - constants.keys()
    support(needed.isdisjoint(others), "cutting out a layer that needs another input")

    def declared(arrays: Mapping[str, Array]) -> list[onnx.ValueInfoProto]:
        kinds = map(onnx.helper.np_dtype_to_tensor_dtype, (x.dtype for x in arrays.values()))
        shapes = (x.shape for x in arrays.values())
        return list(map(onnx.helper.make_tensor_value_info, arrays, kinds, shapes))

    return serialized(
        submodel(model, nodes, declared(inputs), declared(outputs), constants), tensors
    )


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
