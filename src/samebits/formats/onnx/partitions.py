"""Cutting an ONNX model into smaller ones."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from samebits.content import Content
from samebits.errors import UnsupportedError, require
from samebits.formats.onnx import structure
from samebits.formats.onnx.structure import node_name, operands_of, qualified
from samebits.formats.onnx.surgery import serialized, submodel
from samebits.formats.onnx.tensors import Tensors, check_type
from samebits.formats.partitions import Branch, Choice, Partitioner, SourceNode
from samebits.ir import kind_of

_COUNTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_REPEATED = (
    *("Shape", "Size"),  # their results stay sizes
    "DequantizeLinear",  # it must stay with the layer that it feeds
    *("SequenceConstruct", "SequenceErase", "SequenceInsert", "SplitToSequence"),  # not tensors
)


def _is_opaque(declared: onnx.TypeProto) -> bool:
    try:
        check_type(declared)
    except UnsupportedError:
        return True
    return False


class OnnxPartitioner(Partitioner):
    runtime, runner = "ONNX Runtime", "onnxruntime"

    def __init__(self, proto: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], tensors: Tensors):
        self._proto, self._tensors = proto, tensors
        self._constants = structure.initializers(proto.graph)
        self._set_nodes(nodes)

    @cached_property
    def opaque(self) -> dict[str, onnx.TypeProto]:
        typed = self._proto
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            typed = onnx.shape_inference.infer_shapes(typed)
        declared = (*typed.graph.value_info, *typed.graph.output, *typed.graph.input)
        return {x.name: x.type for x in declared if _is_opaque(x.type)}

    def _set_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        self._nodes, self.nodes = nodes, list[SourceNode]()
        for position, node in enumerate(nodes):
            kind, nested = qualified(node.domain, node.op_type), [*structure.nested_nodes([node])]
            self.nodes.append(
                SourceNode(
                    position,
                    kind,
                    tuple(map(node_name, nested)),
                    tuple(name for name in operands_of(node) if name not in self._constants),
                    tuple(filter(None, node.output)),
                    counts=any(x.op_type in _COUNTING for x in nested),
                    is_repeated=kind in _REPEATED,
                )
            )

    def choice(self, node: SourceNode) -> Choice | None:
        source = self._nodes[node.position]
        graphs = {attribute.name: attribute.g for attribute in source.attribute}
        if node.operator != "If" or graphs.keys() != {"else_branch", "then_branch"}:
            return None
        branches = []
        for graph in (graphs["else_branch"], graphs["then_branch"]):
            inner, outputs = copy.copy(self), [y.name for y in graph.output]
            require(len(outputs) == len(source.output), "an If and its branch differ in outputs")
            inner._constants = self._constants | structure.initializers(graph)
            inner._set_nodes(structure.ordered(graph.node, outputs))
            branches.append(Branch(inner, {name: name for name in node.inputs}, outputs))
        return Choice([*source.input[:1], *node.inputs], source.output, branches)

    def _type(self, name: str, sample: Any) -> onnx.TypeProto:
        is_plain = isinstance(sample, np.ndarray) and kind_of(sample.dtype) in "biuf"
        if not is_plain and name in self.opaque:
            return self.opaque[name]
        if isinstance(sample, list):
            return helper.make_sequence_type_proto(self._type("", (*sample, np.float32(0))[0]))
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(sample.dtype), None)

    def extract(
        self, nodes: Sequence[SourceNode], inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> Content:
        part = submodel(
            self._proto,
            [self._nodes[node.position] for node in nodes],
            [helper.make_value_info(name, self._type(name, x)) for name, x in inputs.items()],
            list(map(helper.make_empty_tensor_value_info, outputs)),
            self._constants,
        )
        return serialized(part, self._tensors)
