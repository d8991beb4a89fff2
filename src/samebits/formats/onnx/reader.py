"""From an ONNX file to the model graph. What edits a file is imported late: see `protos`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from google.protobuf.message import DecodeError

from samebits import tosa
from samebits.content import Content
from samebits.errors import InvalidModelError, UnsupportedError, require, support
from samebits.errors.advice import advice
from samebits.formats.hosted import HostedFile
from samebits.formats.model import (
    OWN_OUTPUTS,
    SOURCE_FORMAT,
    AddedOutputs,
    Model,
    after_own_outputs,
    repeated,
)
from samebits.formats.onnx import structure
from samebits.formats.onnx.custom import CUSTOM_OPERATORS, CustomOperator, is_definable
from samebits.formats.onnx.embedded import parse_in_place
from samebits.formats.onnx.functions import local_functions
from samebits.formats.onnx.io_scales import IoScales
from samebits.formats.onnx.operands import tensor_of
from samebits.formats.onnx.operators.random import ALWAYS_RANDOM
from samebits.formats.onnx.protos import ModelProto, NodeProto, TensorProto
from samebits.formats.onnx.scope import Environment, Scope, opsets_of
from samebits.formats.onnx.tensors import Tensors, check_type, tensor_info
from samebits.formats.ops.counted import Counted, as_outputs
from samebits.formats.refusals import Refusals
from samebits.formats.rounded_weights import Rounder
from samebits.formats.stored import BatchNorm, StoredBias
from samebits.ir import Array, Graph, Shape, TensorType, Value
from samebits.passes import canonicalize

if TYPE_CHECKING:
    from samebits.formats.onnx.partitions import OnnxPartitioner

OPSETS = range(7, 30)

# The domains whose operators ONNX Runtime has.
_RUNTIME_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
# What only its last level of optimisation writes, for the processor that it ran on.
_FOR_ONE_PROCESSOR = tuple(f"com.microsoft.{x}" for x in ("nchwc.", "Nhwc", "QLinearConv"))
_LESS_OPTIMISED = "use the original file, or one that ONNX Runtime saved at ORT_ENABLE_EXTENDED"
_TEXT = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*+<\s*[a-z_]+\s*:")


def parse_proto(content: Content, name: str) -> ModelProto:
    """A model in ONNX's binary or text format. Large weights stay in `content`."""
    if _TEXT.match(content):
        import onnx.parser

        try:
            return onnx.parser.parse_model(str(content, "utf-8-sig").replace("\r\n", "\n"))
        except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
            detail = error.args[0] if isinstance(error, onnx.parser.ParseError) else str(error)
            detail = detail.decode(errors="replace") if isinstance(detail, bytes) else detail
            raise InvalidModelError(f"{name} is not valid ONNX text: {detail[:500]}") from None
    try:
        return parse_in_place(content)
    except DecodeError:
        return ModelProto()


class OnnxModel(Model):
    format = "onnx"
    default_numerics = "onnx"
    may_have_state = False
    can_add_outputs = can_be_staged = True

    def __init__(self, content: Content, path: Path | None):
        super().__init__(content, path)
        self.operator_definitions = dict(CUSTOM_OPERATORS)
        self.proto = proto = parse_proto(content, self.name)
        graph = proto.graph
        require(
            graph.output and proto.opset_import,
            f"{self.name} is not a model that samebits reads, or it is truncated. "
            "Pass a whole ONNX, TFLite, TOSA, StableHLO or .pt2 file.",
        )
        self.content = proto.SerializeToString() if _TEXT.match(content) else content
        constants = structure.initializers(graph)
        self._inputs = [x for x in graph.input if x.name not in constants]
        names = [x.name for x in self._inputs]
        require(
            all(isinstance(x.name, str) and x.name for x in (*self._inputs, *graph.output))
            and len(set(names)) == len(names),
            f"the names of the inputs and outputs of {self.name} are damaged. Export it again.",
        )
        require(  # protobuf gives bytes for a string that is not UTF-8
            all(isinstance(part, str) for operator in self._operators() for part in operator),
            f"the name of an operator in {self.name} is damaged. Export it again.",
        )
        self.inputs = [tensor_info(x) for x in self._inputs]
        self.outputs = [tensor_info(y) for y in {y.name: y for y in graph.output}.values()]
        self.tensors = Tensors(self.path, structure.all_tensors(proto), content)
        self.external, self.external_names = self.tensors.snapshot, self.tensors.locations
        self.stores_float16 = any(x.data_type == x.FLOAT16 for x in structure.all_tensors(proto))
        self.repeated_outputs = repeated(y.name for y in graph.output)
        self.metadata = {str(x.key): str(x.value) for x in proto.metadata_props}
        self.is_from_tflite = self.metadata.get(SOURCE_FORMAT) == "tflite"
        recorded = self.metadata.get(OWN_OUTPUTS, "")
        self.added_outputs = after_own_outputs([y.name for y in self.outputs], recorded)
        if any(x.dtype.kind in "iu" and x.dtype.itemsize < 4 for x in self.inputs + self.outputs):
            scales = IoScales(graph, self.tensors)
            self.inputs = list(map(scales.input, self.inputs))
            self.outputs = list(map(scales.output, self.outputs))

    def scope(self, values: Mapping[str, Value]) -> Scope:
        """The main graph's scope, in which nothing but `values` has been computed yet."""
        opsets = {"": OPSETS[0]} | opsets_of(self.proto.opset_import)
        support(
            opsets[""] in OPSETS,
            f"the model has opset {opsets['']}. Export with one from {OPSETS[0]} to {OPSETS[-1]}, "
            "or change it with onnx.version_converter.",
        )
        functions = local_functions(self.proto.functions, opsets[""])
        environment = Environment(self.tensors, opsets, functions, self.operator_definitions)
        return Scope(environment, values, self.proto.graph)

    def check_interface(self) -> None:
        scope = self.scope({})
        for declared in self._inputs:
            require(declared.type.WhichOneof("value"), f"input {declared.name!r} has no type")
        for side, values in (("an input", self._inputs), ("an output", self.proto.graph.output)):
            for declared in values:
                with scope.refusals.reading(side, declared.name):
                    check_type(declared.type)
        if scope.refusals.locations:  # nothing can be read, but unknown operators can be named
            scope.unknown.update(info.name for info in self.inputs)
            scope.walk(self.nodes())
            self._refuse(scope.refusals)

    def _refuse(self, refusals: Refusals) -> None:
        if not refusals.locations:
            return
        refused = [x for x in self._operators() if structure.qualified(*x) in refusals.operators]
        can_fall_back = all(domain in _RUNTIME_DOMAINS for domain, _ in refused)
        can_define = any(is_definable(*x) for x in refused)
        is_tuned = any(structure.qualified(*x).startswith(_FOR_ONE_PROCESSOR) for x in refused)
        refusals.check(
            advice(
                _LESS_OPTIMISED if is_tuned else None,
                "run them in ONNX Runtime with --fallback" if can_fall_back else None,
                "define your own with --plugin" if can_define and not is_tuned else None,
                None if is_tuned else "export the model without them",
            )
        )

    def operator_names(self) -> list[str]:
        return [
            structure.qualified(node.domain, node.op_type)
            for node in structure.all_nodes(self.proto)
        ]

    def fingerprint(self, shapes: Mapping[str, Shape], constants: Mapping[str, Array]) -> str:
        """The nodes that custom operators expand to. Their code could depend on anything."""
        if not self.custom_operators:
            return ""
        scope = self.scope(self.input_values(shapes, constants))
        scope.walk(self.nodes())
        return scope.expansions

    @property
    def extensible(self) -> bool:
        """Whether a custom operator could define any of the model's nodes."""
        return any(is_definable(*operator) for operator in self._operators())

    def _operators(self) -> set[tuple[str, str]]:
        return {(node.domain, node.op_type) for node in structure.all_nodes(self.proto)}

    @property
    def custom_operators(self) -> dict[str, CustomOperator]:
        if not (defined := self.operator_definitions):
            return {}
        used = (structure.qualified(*operator) for operator in self._operators())
        return {name: defined[name] for name in sorted(defined.keys() & used)}

    def nodes(self) -> list[NodeProto]:
        return structure.ordered(self.proto.graph.node, [info.name for info in self.outputs])

    def build(self, inputs: Mapping[str, Value]) -> Graph:
        scope = self.scope(inputs)
        scope.walk(self.nodes())
        self._refuse(scope.refusals)
        outputs: dict[str, Value | Counted] = {}
        for info in self.outputs:
            with scope.refusals.reading("an output", info.name):
                cut = scope.counted.get(info.name)
                y = cut.padded if cut else tensor_of(scope.required(info.name))
                if info.dtype not in (y.dtype.numpy, np.dtype(object)):
                    raise UnsupportedError(f"the declared type {info.dtype} for {y.dtype} values")
                y = tosa.annotate(y, info.quantization or y.quantization)
                outputs[info.name] = replace(cut, padded=y) if cut else y
        scope.refusals.check()
        computed = {name: value for name, value in inputs.items() if not value.is_constant}
        # The state must last through calls whose sizes skip every random operator.
        is_random = scope.generator.is_used or ALWAYS_RANDOM.intersection(self.operator_names())
        states = (scope.generator.state(),) if is_random else ()
        return canonicalize(Graph(computed, as_outputs(outputs), states), fuse_qdq=True)

    def partitioner(self) -> OnnxPartitioner:
        from samebits.formats.onnx.partitions import OnnxPartitioner

        return OnnxPartitioner(self.proto, self.nodes(), self.tensors)

    def hosted(self) -> HostedFile:
        names = [x for x in structure.initializers(self.proto.graph) if isinstance(x, str)]
        return HostedFile(external=self.tensors.file_hashes(), initializers=names)

    def tensor_names(self, graph: Graph | None) -> list[str]:
        computed = (name for node in self.proto.graph.node for name in node.output)
        return [*super().tensor_names(None), *computed]

    def extract(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Content:
        from samebits.formats.onnx import surgery

        return surgery.extract(self.proto, self.tensors, inputs, outputs)

    def _types(
        self, shapes: Mapping[str, Shape], constants: Mapping[str, Array], names: Sequence[str]
    ) -> list[TensorType]:
        scope = self.scope(self.input_values(shapes, constants))
        scope.walk(structure.ordered(self.proto.graph.node, names))
        self._refuse(scope.refusals)
        return [tensor_of(scope.required(name)).type for name in names]

    def output_shape(
        self, name: str, shapes: Mapping[str, Shape], constants: Mapping[str, Array]
    ) -> Shape:
        return self._types(shapes, constants, [name])[0].shape

    def with_added_outputs(self, request: AddedOutputs) -> Content:
        from samebits.formats.onnx import instrument

        read_types = partial(self._types, request.shapes, request.constants)
        is_static = all(info.static_shape is not None for info in self.inputs)
        declared = instrument.declarations(self.proto, request.names, read_types, is_static)
        return instrument.with_outputs(self, declared, request.folder)

    def batch_norms(self) -> dict[str, BatchNorm]:
        from samebits.formats.onnx import listing

        return listing.batch_norms(self.proto.graph, self.tensors)

    def channel_factors(self) -> dict[str, Array]:
        from samebits.formats.onnx import listing

        return listing.channel_factors(self.proto.graph, self.tensors)

    def stored_biases(self) -> Iterable[StoredBias]:
        from samebits.formats.onnx import listing

        return listing.stored_biases(self.proto.graph, self.tensors)

    def with_rounded_weights(self, bits: int, rounder: Rounder) -> Content:
        from samebits.formats.onnx.rounded_weights import with_rounded_weights

        return with_rounded_weights(self.content, self.path, bits, rounder)

    def with_biases(self, biases: Mapping[StoredBias, Array]) -> Content:
        from samebits.formats.onnx import listing

        return listing.with_biases(self.content, self.path, biases)

    def may_saturate_pairs(self) -> bool:
        """Only int8 weights do. The model graph cannot tell: it may hold uint8 ones as int8."""
        constants = structure.dense_constants(self.proto.graph).values()
        return any(tensor.data_type == TensorProto.INT8 for tensor in constants)
