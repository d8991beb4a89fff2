"""Small changes to a TFLite file that leave its operators as they are."""

from __future__ import annotations

import copy
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from samebits.content import Content, joined
from samebits.errors import support
from samebits.formats.model import fits_one_message
from samebits.formats.tflite.schema import (
    TYPE_NAMES,
    distinct_names,
    integers,
    item,
    operator_name,
    schema,
)
from samebits.formats.tflite.serialization import opened, pack
from samebits.ir import Array, Shape

_MAY_BE_HYBRID = {
    *("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "SVDF"),
    *(f"{kind}DIRECTIONAL_SEQUENCE_{cell}" for kind in ("UNI", "BI") for cell in ("LSTM", "RNN")),
    *("LSTM", "RNN"),
}
_ROLES = ("inputs", "outputs", "intermediates")
_OUTPUTS_FIELD = 8  # where a SubGraph's vtable has the offset of `outputs`


def tensor_names(content: Content) -> list[str]:
    """The main graph's tensors by index, named as the reader names them."""
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    return distinct_names(graph.Tensors(index).Name() for index in range(graph.TensorsLength()))


def output_indices(content: Content) -> list[int]:
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    return [graph.Outputs(position) for position in range(graph.OutputsLength())]


def with_outputs(content: Content, outputs: Sequence[int]) -> Content:
    """The file with these tensors as its outputs.

    The new list is appended and pointed to, so every other byte stays where it was.
    """
    if not fits_one_message(len(content)):  # its end is out of an offset's reach
        model = opened(content)
        model.subgraphs[0].outputs = list(outputs)
        return pack(model)
    table = schema.Model.GetRootAs(content).Subgraphs(0)._tab
    pointer, padding = table.Pos + table.Offset(_OUTPUTS_FIELD), -len(content) % 4
    offset, view = struct.pack("<I", len(content) + padding - pointer), memoryview(content)
    vector = struct.pack(f"<{padding}xI{len(outputs)}i", len(outputs), *outputs)
    return joined([view[:pointer], offset, view[pointer + 4 :], vector])


def with_first_graph(content: Content, position: int) -> Content:
    """The file with this graph in place of its first. The others keep their positions."""
    model = opened(content)
    model.subgraphs[0] = item(model.subgraphs, position, "subgraph")
    model.signatureDefs = None
    return pack(model)


def without_hybrid_operators(content: Content) -> Content:
    """The file with a DEQUANTIZE before each quantised constant that a float operator reads."""
    model, code = opened(content), schema.BuiltinOperator.DEQUANTIZE
    model.operatorCodes.append(schema.OperatorCodeT(code, None, 1, code))
    for graph in model.subgraphs:
        given, graph.operators = graph.operators or (), []
        for node in given:
            node.inputs, results = list(integers(node.inputs)), integers(node.outputs)
            is_hybrid = operator_name(model.operatorCodes[node.opcodeIndex]) in _MAY_BE_HYBRID
            is_hybrid = is_hybrid and graph.tensors[results[0]].type == schema.TensorType.FLOAT32
            for position, index in enumerate(node.inputs if is_hybrid else ()):
                stored = graph.tensors[index]
                if index >= 0 and TYPE_NAMES[stored.type] in ("INT2", "INT4", "INT8", "UINT8"):
                    blocks = stored.quantization and stored.quantization.details
                    if blocks and blocks.blockShape is None:  # DEQUANTIZE lacks the older form
                        blocks.blockShape = [*[1] * (len(stored.shape) - 1), blocks.blockSize]
                    node.inputs[position] = len(graph.tensors)
                    graph.tensors.append(schema.TensorT(shape=stored.shape))
                    ends = [index], [node.inputs[position]]
                    graph.operators.append(schema.OperatorT(len(model.operatorCodes) - 1, *ends))
            graph.operators.append(node)
    return pack(model)


def submodel(
    model: Any, operators: Sequence[Any], inputs: Mapping[int, Shape], outputs: Sequence[int]
) -> Any:
    """An opened model with only these operators in its main graph, and inputs of these shapes."""
    part, main = copy.copy(model), copy.copy(model.subgraphs[0])
    names = distinct_names(tensor.name for tensor in main.tensors)
    used = (at for node in operators for role in _ROLES for at in integers(getattr(node, role)))
    kept = sorted({*inputs, *outputs, *used} - {-1})
    renumbered = {old: new for new, old in enumerate(kept)} | {-1: -1}

    main.tensors = [copy.copy(item(main.tensors, index, "tensor")) for index in kept]
    for index, tensor in zip(kept, main.tensors):
        tensor.name, tensor.shape = names[index], inputs.get(index, tensor.shape)
    main.operators = list(map(copy.copy, operators))
    for node in main.operators:
        for role in _ROLES:
            setattr(node, role, [renumbered[at] for at in integers(getattr(node, role))])
    main.inputs, main.outputs = ([renumbered[at] for at in side] for side in (inputs, outputs))

    part.subgraphs = [main, *model.subgraphs[1:]]
    read = {tensor.buffer for graph in part.subgraphs for tensor in graph.tensors or ()}
    part.buffers = [x if at in read else schema.BufferT() for at, x in enumerate(model.buffers)]
    part.signatureDefs = part.metadata = part.metadataBuffer = None
    return part


def extract(content: Content, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Content:
    """The operators between these tensors, as a model. The arrays give the inputs' shapes."""
    model, names = opened(content), tensor_names(content)
    main, shapes = model.subgraphs[0], {}
    for name, x in inputs.items():
        declared = integers(main.tensors[index := names.index(name)].shape)
        shapes[index] = declared if math.prod(declared) == x.size else x.shape
    ends = [names.index(name) for name in outputs]
    needed, operators = set(ends) - shapes.keys(), []
    for operator in reversed(main.operators):
        if not needed.isdisjoint(integers(operator.outputs)):
            operators.append(operator)
            needed.update(at for at in integers(operator.inputs) if at not in shapes)
    support(
        needed.isdisjoint(integers(main.inputs)), "cutting out a layer that needs another input"
    )
    return pack(submodel(model, operators[::-1], shapes, ends))
