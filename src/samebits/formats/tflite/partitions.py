"""Cutting a TFLite model into smaller ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from samebits.errors import support
from samebits.formats.partitions import Partitioner, SourceNode
from samebits.formats.tflite.schema import integers, item, operator_name, schema
from samebits.formats.tflite.surgery import opened, pack, submodel, tensor_names

_OPAQUE = ("COMPLEX64", "COMPLEX128", "STRING", "VARIANT", "BFLOAT16")


class TflitePartitioner(Partitioner):
    runtime, runner = "LiteRT", "litert-ref"

    def __init__(self, content: bytes):
        self._file, all_names = opened(content), tensor_names(content)
        table = self._file.subgraphs[0]
        self._indices = {name: index for index, name in enumerate(all_names)}
        self._operators = operators = table.operators or ()
        computed = {at for node in operators for at in integers(node.outputs)}
        computed.update(integers(table.inputs))

        variables = {at for at, tensor in enumerate(table.tensors) if tensor.isVariable}

        def names(indices: Any, among: set[int] = computed) -> tuple[str, ...]:
            return tuple(item(all_names, at, "tensor") for at in integers(indices) if at in among)

        self.nodes = []
        for position, node in enumerate(operators):
            kind = operator_name(item(self._file.operatorCodes, node.opcodeIndex, "operator code"))
            inputs, outputs = names(node.inputs), names(node.outputs)
            locations, state = outputs[:1] or (kind,), names(node.inputs, variables)
            self.nodes.append(SourceNode(position, kind, locations, inputs, outputs, state))
        inner = [tensor for graph in self._file.subgraphs[1:] for tensor in graph.tensors or ()]
        support(
            all(tensor.type != schema.TensorType.RESOURCE for tensor in (*table.tensors, *inner)),
            "a model with resource variables cannot be split. Run all of it in LiteRT.",
        )
        support(
            not any(tensor.isVariable for tensor in inner),
            "a model with state in a branch or loop cannot be split. Run all of it in LiteRT.",
        )
        opaque = [getattr(schema.TensorType, name) for name in _OPAQUE]
        self.opaque = {name for name, x in zip(all_names, table.tensors) if x.type in opaque}

    def extract(
        self, nodes: Sequence[SourceNode], inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> bytes:
        part = submodel(
            self._file,
            [self._operators[node.position] for node in nodes],
            {self._indices[name]: x.shape for name, x in inputs.items()},
            [self._indices[name] for name in outputs],
        )
        main = part.subgraphs[0]
        for index in main.inputs:
            main.tensors[index].shapeSignature = [-1] * len(main.tensors[index].shape)
        return pack(part)
