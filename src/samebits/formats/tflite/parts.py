"""Cutting a TFLite model into smaller ones."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np

from samebits.errors import support
from samebits.formats.parts import Parts, SourceNode
from samebits.formats.tflite.schema import integers, item, operator_name, schema, unpack
from samebits.formats.tflite.subgraph import Subgraph

_OPAQUE = ("COMPLEX64", "COMPLEX128", "STRING", "VARIANT", "BFLOAT16")


class TfliteParts(Parts):
    def __init__(self, content: bytes):
        self._content, self._file = content, unpack(content, "the model")
        self._main = table = self._file.subgraphs[0]
        main = Subgraph(content, self._file, table)
        self._indices = {name: index for index, name in enumerate(main.names)}
        operators = table.operators or ()
        computed = {*main.inputs, *(at for node in operators for at in integers(node.outputs))}

        def names(indices: Any) -> tuple[str, ...]:
            return tuple(
                item(main.names, at, "tensor") for at in integers(indices) if at in computed
            )

        self.nodes = []
        for position, node in enumerate(operators):
            kind = operator_name(item(self._file.operatorCodes, node.opcodeIndex, "operator code"))
            inputs, outputs = names(node.inputs), names(node.outputs)
            self.nodes.append(SourceNode(position, kind, outputs[:1] or (kind,), inputs, outputs))
        support(
            all(tensor.type != schema.TensorType.RESOURCE for tensor in table.tensors),
            "a model with resource variables cannot be split. Run all of it in LiteRT.",
        )
        opaque = [getattr(schema.TensorType, name) for name in _OPAQUE]
        self.opaque = {name for name, x in zip(main.names, table.tensors) if x.type in opaque}

    def extract(
        self, nodes: Sequence[SourceNode], inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> bytes:
        file, main = copy.copy(self._file), copy.copy(self._main)
        main.operators = [self._main.operators[node.position] for node in nodes]
        main.inputs, main.outputs = ([self._indices[x] for x in xs] for xs in (inputs, outputs))
        used = {*main.outputs, *(at for node in main.operators for at in integers(node.inputs))}
        main.tensors = list(map(copy.copy, main.tensors))
        for name, index in self._indices.items():
            tensor = main.tensors[index]
            tensor.name, tensor.isVariable = name, tensor.isVariable and index in used
            if name in inputs:
                tensor.shape = list(inputs[name].shape)
                tensor.shapeSignature = [-1] * len(tensor.shape)
            elif index not in used:
                tensor.buffer = 0
        file.subgraphs = [main, *file.subgraphs[1:]]
        kept = {tensor.buffer for graph in file.subgraphs for tensor in graph.tensors or ()}
        file.buffers = [self._buffer(at, at in kept) for at in range(len(file.buffers))]
        file.signatureDefs = file.metadata = file.metadataBuffer = None
        builder = flatbuffers.Builder()
        builder.Finish(file.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _buffer(self, index: int, kept: bool) -> Any:
        old, new = self._file.buffers[index], schema.BufferT()
        if kept and old.offset > 1:
            new.data = np.frombuffer(self._content, np.uint8, old.size, old.offset)
        elif kept:
            new.data = old.data
        return new
