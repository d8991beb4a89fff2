"""From a TFLite file to the model graph."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from samebits.content import Content
from samebits.errors import UnsupportedError, require
from samebits.formats.hosted import HostedFile
from samebits.formats.model import (
    OWN_OUTPUTS,
    AddedOutputs,
    Model,
    SignatureKeys,
    after_own_outputs,
)
from samebits.formats.ops.counted import Counted, as_outputs
from samebits.formats.rounded_weights import Rounder
from samebits.formats.stored import StoredBias
from samebits.formats.tflite import instrument, listing, metadata, micro, signatures, surgery
from samebits.formats.tflite.anchor import anchors_of
from samebits.formats.tflite.biases import stored_biases, with_biases
from samebits.formats.tflite.operators.control import initialize
from samebits.formats.tflite.operators.random import RANDOM_OPERATORS, next_generator
from samebits.formats.tflite.partitions import TflitePartitioner
from samebits.formats.tflite.schema import buffer_content, integers, item, schema, text, unpack
from samebits.formats.tflite.subgraph import SubgraphReader, new_budget
from samebits.formats.tflite.tensors import StoredSubgraph, tensor_type
from samebits.formats.tflite.variables import StateVariable, VariableTable
from samebits.ir import Array, Graph, TensorInfo, Value
from samebits.passes import canonicalize


class TfliteModel(Model):
    format = "tflite"
    is_legalized = has_tensor_indices = can_add_outputs = can_resize = True

    def __init__(self, content: Content, path: Path | None):
        super().__init__(content, path)
        file = unpack(content, self.name)
        if any(entry.name == b"COMPRESSION_METADATA" for entry in file.metadata or ()):
            raise UnsupportedError(
                f"{self.name} has weights that TFLite Micro's tools compressed. Pass the original."
            )
        self._subgraphs = [StoredSubgraph(content, file, table) for table in file.subgraphs or ()]
        self._main = main = item(self._subgraphs, 0, "subgraph")
        # One of several signatures may only assign variables.
        require(main.outputs or len(file.signatureDefs or ()) > 1, f"{self.name} has no outputs")
        require(len(set(main.inputs)) == len(main.inputs), f"{self.name} lists an input twice")
        self.inputs = [self._info(main.names[at], at) for at in main.inputs]
        # Two outputs may be one tensor, and each keeps its position.
        self.outputs = [
            self._info(main.names[at] + (f"#{n}" if at in main.outputs[:n] else ""), at)
            for n, at in enumerate(main.outputs)
        ]
        for entry in (x for x in file.metadata or () if text(x.name) == OWN_OUTPUTS):
            recorded = text(
                bytes(buffer_content(item(file.buffers, entry.buffer, "buffer"), content))
            )
            self.added_outputs = after_own_outputs([y.name for y in self.outputs], recorded)
        self.resizable = {
            main.names[at]: frozenset(
                axis
                for axis, size in enumerate(integers(main.tensor(at).shapeSignature))
                if size < 0
            )
            for at in main.inputs
        }
        self.signatures = [
            SignatureKeys(text(s.signatureKey), self._keys(s.inputs), self._keys(s.outputs))
            for s in file.signatureDefs or ()
            if s.subgraphIndex == 0
        ]
        self.aliases = {
            key: name for s in self.signatures for key, name in {**s.outputs, **s.inputs}.items()
        }
        self.other_signatures = others = {
            text(s.signatureKey): s.subgraphIndex
            for s in file.signatureDefs or ()
            if s.subgraphIndex
        }
        notice = f"only the model's first signature is run, and not {', '.join(map(repr, others))}."
        self._notices = [notice] if others else []
        self._in_file: HostedFile | None = None  # set if its graph was not the first there
        tensors = [x for table in file.subgraphs for x in table.tensors or ()]
        self.stores_float16 = any(x.type == schema.TensorType.FLOAT16 for x in tensors)
        self.can_be_staged = len(set(main.outputs)) == len(main.outputs) and not any(
            x.isVariable or x.type == schema.TensorType.RESOURCE for x in tensors
        )
        is_for_micro = micro.is_home_of(listing.operators_of(file, main.names))
        self.default_numerics = "micro" if is_for_micro else "litert-ref"

    def _keys(self, entries: Sequence[Any] | None) -> dict[str, str]:
        names = self._main.names
        return {text(each.name): item(names, each.tensorIndex, "tensor") for each in entries or ()}

    def _info(self, name: str, index: int) -> TensorInfo:
        try:
            tensor_type(self._main.tensor(index))  # only tensors inside the model may be complex
            return TensorInfo.of(name, self._main.type(index))
        except UnsupportedError as error:
            raise UnsupportedError(
                f"the model has {error}, at {name!r}. Export it with other inputs and outputs."
            ) from None

    def for_signature(self, key: str | None, shares_variables: bool) -> Model:
        super().for_signature(key, shares_variables)
        if key is not None and key in self.other_signatures:
            model = TfliteModel(self.with_signature_first(key), self.path)
            model._in_file = replace(self.hosted(), graph=self.other_signatures[key])
        else:
            model = copy.copy(self)
        model._notices = []
        if shares_variables:
            model.shared_variables = signatures.changing_variables(self._subgraphs)
        return model

    def operator_names(self) -> list[str]:
        return [graph.kind_of(table) for graph in self._subgraphs for table in graph.operators]

    def build(self, inputs: Mapping[str, Value]) -> Graph:
        graph, constants = self._read(inputs, {})
        if constants:  # weights may sit in variables, and are worth folding and packing
            graph, _ = self._read(inputs, constants)
        return canonicalize(graph, fuse_qdq=False)

    def _read(
        self, inputs: Mapping[str, Value], constants: Mapping[StateVariable, Value]
    ) -> tuple[Graph, dict[StateVariable, Value]]:
        """The graph, and the variables that it turned out never to write."""
        reading = SubgraphReader(
            self._subgraphs, VariableTable(constants), new_budget(), dict.fromkeys(self._notices)
        )
        if RANDOM_OPERATORS.intersection(self.operator_names()):
            next_generator(reading.variables)  # so that it is the first state, on any branch
        if self.other_signatures and not signatures.initializers([self._main]):
            others = map(reading.subgraph, self.other_signatures.values())
            for subgraph in signatures.initializers(others)[:1]:  # as if one had run before
                initialize(reading, subgraph)
        results = reading.read(list(inputs.values()))
        values = [result for result in results if isinstance(result, Value | Counted)]
        require(len(values) == len(results), "an output is not a tensor")
        graph = Graph(
            {name: value for name, value in inputs.items() if not value.is_constant},
            as_outputs({info.name: value for info, value in zip(self.outputs, values)}),
            reading.variables.states(),
            tuple(reading.notices),
        )
        return graph, reading.variables.constants(self.shared_variables)

    def partitioner(self) -> TflitePartitioner:
        return TflitePartitioner(self.content)

    def hosted(self) -> HostedFile:
        main, names = self._main, (x.name for x in (*self.inputs, *self.outputs))
        variables = {name: at for at, name in enumerate(main.names) if main.variable(at)}
        indices = variables | dict(zip(names, main.inputs + main.outputs))
        if self._in_file:
            return replace(self._in_file, indices=indices)
        anchors, size = anchors_of(self.content), len(self.content)
        return HostedFile(indices, anchors, size, signature_graphs=self.signature_graphs)

    def copy_metadata_to(self, tflite: Content) -> tuple[Content, list[str]]:
        return metadata.with_metadata_of(self.content, tflite)

    def tensor_names(self, graph: Graph | None) -> list[str]:
        return surgery.tensor_names(self.content)

    def extract(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Content:
        return surgery.extract(self.content, inputs, outputs)

    def with_added_outputs(self, request: AddedOutputs) -> Content:
        return instrument.with_added_outputs(self.content, request.names)

    def with_signature_first(self, key: str) -> Content:
        return signatures.with_swapped_graphs(self.content, self.other_signatures[key])

    def stored_biases(self) -> Iterable[StoredBias]:
        return stored_biases(self.content)

    def with_rounded_weights(self, bits: int, rounder: Rounder) -> Content:
        from samebits.formats.tflite.rounded_weights import with_rounded_weights

        return with_rounded_weights(self.content, bits, rounder)

    def with_biases(self, biases: Mapping[StoredBias, Array]) -> Content:
        return with_biases(self.content, biases)
