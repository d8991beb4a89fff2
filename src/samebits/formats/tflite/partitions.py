"""Cutting a TFLite model into smaller ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from samebits.content import Content
from samebits.errors import require, support
from samebits.formats.partitions import Branch, Choice, Partitioner, SourceNode
from samebits.formats.tflite.schema import integers, item, operator_name, schema
from samebits.formats.tflite.serialization import opened, pack
from samebits.formats.tflite.surgery import submodel, tensor_names, with_first_graph

_OPAQUE = ("COMPLEX64", "COMPLEX128", "STRING", "VARIANT")


class TflitePartitioner(Partitioner):
    runtime, runner = "LiteRT", "litert-ref"

    def __init__(self, content: Content, callers: tuple[int, ...] = (0,)):
        """The last of `callers` is the subgraph that `content` has in place of its first."""
        self._file, all_names = opened(content), tensor_names(content)
        table = self._file.subgraphs[0]
        self._content, self._names, self._callers = content, all_names, callers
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
            traits = kind in ("UNIQUE", "WHERE"), kind == "SHAPE"
            self.nodes.append(
                SourceNode(position, kind, locations, inputs, outputs, state, *traits)
            )
        inner = [tensor for graph in self._file.subgraphs[1:] for tensor in graph.tensors or ()]
        support(
            all(tensor.type != schema.TensorType.RESOURCE for tensor in (*table.tensors, *inner)),
            "a model with resource variables cannot be split. Run all of it in LiteRT.",
        )
        support(
            not any(tensor.isVariable for tensor in inner),
            "a model with state in a branch or loop cannot be split. Run all of it in LiteRT.",
        )

    @cached_property
    def opaque(self) -> set[str]:
        types = [getattr(schema.TensorType, name) for name in _OPAQUE]
        tensors = self._file.subgraphs[0].tensors
        return {name for name, x in zip(self._names, tensors) if x.type in types}

    def _named(self, indices: Any) -> list[str]:
        return [item(self._names, at, "tensor") for at in integers(indices)]

    def choice(self, node: SourceNode) -> Choice | None:
        if node.operator != "IF":
            return None
        table = self._operators[node.position]
        options, operands, branches = table.builtinOptions, self._named(table.inputs), []
        require(isinstance(options, schema.IfOptionsT), "an IF lacks its options")
        for index in (options.elseSubgraphIndex, options.thenSubgraphIndex):
            require(index not in self._callers, f"subgraph {index} calls itself")
            content = with_first_graph(self._content, index)
            inner = TflitePartitioner(content, (*self._callers, index))
            graph = inner._file.subgraphs[0]
            inputs, outputs = inner._named(graph.inputs), inner._named(graph.outputs)
            fits = (len(inputs), len(outputs)) == (len(operands) - 1, len(node.outputs))
            require(fits, "an IF and its branch differ in inputs or outputs")
            branches.append(Branch(inner, dict(zip(inputs, operands[1:])), outputs))
        return Choice(operands, node.outputs, branches)

    def extract(
        self, nodes: Sequence[SourceNode], inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> Content:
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
