"""Small changes to a TFLite file that leave its operators as they are."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from samebits.errors import support
from samebits.formats.tflite.schema import integers, schema, unpack
from samebits.ir import Array

_ROLES = ("inputs", "outputs", "intermediates")
_OUTPUTS_FIELD = 8  # where a SubGraph's vtable has the offset of `outputs`


def tensor_names(content: bytes) -> list[str]:
    """The main graph's tensors by index, named as the reader names them."""
    graph, names, taken = schema.Model.GetRootAs(content).Subgraphs(0), [], {""}
    for index in range(graph.TensorsLength()):
        name = (graph.Tensors(index).Name() or b"").decode(errors="replace")
        names.append(f"{name or 'tensor'}#{index}" if name in taken else name)
        taken.add(name)
    return names


def output_indices(content: bytes) -> list[int]:
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    return [graph.Outputs(position) for position in range(graph.OutputsLength())]


def with_outputs(content: bytes, outputs: Sequence[int]) -> bytes:
    """The file with these tensors as its outputs.

    The new list is appended and pointed to, so every other byte stays where it was.
    """
    table = schema.Model.GetRootAs(content).Subgraphs(0)._tab
    pointer = table.Pos + table.Offset(_OUTPUTS_FIELD)
    patched = bytearray(content) + bytes(-len(content) % 4)
    struct.pack_into("<I", patched, pointer, len(patched) - pointer)
    return bytes(patched + struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs))


class AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    def Pack(self, builder: flatbuffers.Builder) -> Any:
        builder.Prep(16, len(self.data))  # kernels read weights through typed pointers
        return super().Pack(builder)


def opened(content: bytes) -> Any:
    """The file as a `ModelT` that can be changed and packed again."""
    model = unpack(content, "the model")
    for position, buffer in enumerate(model.buffers or ()):
        outside = content[buffer.offset : buffer.offset + buffer.size] if buffer.offset > 1 else b""
        data = np.frombuffer(outside, np.uint8) if buffer.data is None else buffer.data
        model.buffers[position] = AlignedBuffer(data) if len(data) else schema.BufferT()
    return model


def pack(model: Any) -> bytes:
    builder = flatbuffers.Builder(1 << 20)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def extract(
    content: bytes, path: Path | None, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> bytes:
    """The part of a model between these tensors, which are given by example."""
    model, names = opened(content), tensor_names(content)
    graph = model.subgraphs[0]
    starts, ends = ([names.index(name) for name in side] for side in (inputs, outputs))
    needed, operators = {*starts, *ends}, []
    for operator in reversed(graph.operators):
        if not (needed - {*starts}).isdisjoint(integers(operator.outputs)):
            operators.append(operator)
            needed.update(at for role in _ROLES for at in integers(getattr(operator, role)))
    others = {*integers(graph.inputs)} - {*starts}
    support(needed.isdisjoint(others), "cutting out a layer that needs another input")

    kept = sorted(needed - {-1})
    renumbered = {old: new for new, old in enumerate(kept)} | {-1: -1}
    for index, x in zip(starts, inputs.values()):
        if x.size != math.prod(integers(graph.tensors[index].shape)):
            graph.tensors[index].shape = list(x.shape)
    for index in kept:
        graph.tensors[index].name = names[index]
    for operator in operators:
        for role in _ROLES:
            setattr(operator, role, [renumbered[at] for at in integers(getattr(operator, role))])
    graph.tensors, graph.operators = [graph.tensors[at] for at in kept], operators[::-1]
    graph.inputs, graph.outputs = ([renumbered[at] for at in side] for side in (starts, ends))
    used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors or ()}
    model.buffers = [x if at in used else schema.BufferT() for at, x in enumerate(model.buffers)]
    model.signatureDefs = model.metadata = model.metadataBuffer = None
    return pack(model)
