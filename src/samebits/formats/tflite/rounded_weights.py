"""A TFLite file with integer weights. Its operators, signatures and metadata stay."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits.content import Content
from samebits.formats.rounded_weights import BLOCK, Grid, Rounder, bits_for_table
from samebits.formats.tflite.metadata import with_files_of
from samebits.formats.tflite.schema import (
    DTYPES,
    TYPE_NAMES,
    integers,
    item,
    operator_name,
    schema,
    text,
)
from samebits.formats.tflite.serialization import AlignedBuffer, opened, pack
from samebits.ir import Array, DType
from samebits.layers.blocks import pack_bits

# For each operator, the position of its weights.
_WEIGHTS = {
    **dict.fromkeys(("BATCH_MATMUL", "CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED"), 1),
    **dict.fromkeys(("GATHER", "GATHER_ND"), 0),
    "TRANSPOSE_CONV": 1,
}
_TABLES = "EMBEDDING_LOOKUP", "GATHER", "GATHER_ND"
_EXPANDING = "DENSIFY", "DEQUANTIZE"
_VERSIONS = {"DEQUANTIZE": 6, "FULLY_CONNECTED": 12}  # which take these weights
_FEWEST_ROWS = 4  # that LiteRT's own kernel for blocks takes
# Metadata that counts the old tensors or operators, or goes by the old operators' versions.
_OUTDATED = "min_runtime_version", "model_control_dependencies", "OfflineMemoryAllocation"


def with_rounded_weights(content: Content, bits: int, rounder: Rounder) -> Content:
    return with_files_of(content, _Editor(content, bits, rounder).edited())


@dataclass(frozen=True, eq=False)
class _Form:
    """Weights in the file's buffers: int8 with scales along `axis`, or int4 in blocks."""

    bits: int
    axis: int
    scales: Array
    buffer: int
    scales_buffer: int

    @property
    def suits_xnnpack(self) -> bool:
        return self.bits < 8 and self.scales.dtype == np.float16

    def declare(self, graph: Any, like: Any, for_xnnpack: bool = False) -> int:
        """A new tensor. XNNPACK's layer wants no shape for the blocks, and DEQUANTIZE wants one."""
        index = _added(graph, like, f"int{self.bits}", f"INT{self.bits}", self.buffer)
        graph.tensors[index].quantization = q = schema.QuantizationParametersT()
        if self.bits == 8:
            q.scale, q.quantizedDimension = self.scales.ravel().astype(np.float32), self.axis
            q.zeroPoint = np.zeros(len(q.scale), np.int64)
            return index
        scales = _added(graph, like, "scales", self.scales.dtype.name.upper(), self.scales_buffer)
        graph.tensors[scales].shape, block = self.scales.shape, None if for_xnnpack else [1, BLOCK]
        q.detailsType = schema.QuantizationDetails.BlockwiseQuantization
        q.details = schema.BlockwiseQuantizationT(scales, -1, BLOCK, block)
        return index


class _Editor:
    def __init__(self, content: Content, bits: int, rounder: Rounder):
        self.model, self.bits, self.rounder = opened(content), bits, rounder
        self.names = [operator_name(code) for code in self.model.operatorCodes or ()]
        self.codes: dict[str, int] = {}
        self.forms: dict[object, _Form | None] = {}  # graphs share their buffers
        self.replaced: set[int] = set()

    def edited(self) -> Content:
        model = self.model
        for graph in model.subgraphs:
            self._edit(graph)
        for at in self.replaced - {x.buffer for g in model.subgraphs for x in g.tensors or ()}:
            model.buffers[at] = schema.BufferT()
        self._report_floats()
        model.metadata = [x for x in model.metadata or () if text(x.name) not in _OUTDATED]
        return pack(model)

    def _report_floats(self) -> None:
        for graph in self.model.subgraphs:
            readers, operators = dict[int, str](), graph.operators or ()
            for operator in reversed(operators):
                name = self.names[operator.opcodeIndex]
                for output in integers(operator.outputs) if name in _EXPANDING else ():
                    name = readers.get(output, name)
                readers |= dict.fromkeys(integers(operator.inputs), name)
            for at, x in enumerate(graph.tensors or ()):
                is_stored = item(self.model.buffers, x.buffer, "buffer").data is not None
                if is_stored and "FLOAT" in TYPE_NAMES.get(x.type, "") and at in readers:
                    reason = "it is sparse" if x.sparsity else f"{readers[at]} reads it"
                    self.rounder.remains(text(x.name), integers(x.shape), reason)

    def _edit(self, graph: Any) -> None:
        operators, halves, unread, expanded = [], dict[int, int](), set[int](), dict[_Form, int]()
        for operator in graph.operators or ():
            name = item(self.names, operator.opcodeIndex, "operator")
            inputs, outputs = integers(operator.inputs), integers(operator.outputs)
            if name == "DEQUANTIZE":
                halves.update(zip(outputs, inputs))
            if name in _WEIGHTS and outputs:
                given = item(inputs, position := _WEIGHTS[name], "operand")
                weights = item(graph.tensors, halves.get(given, given), "tensor")
                result = item(graph.tensors, outputs[0], "tensor")
                is_kept = self.rounder.keeps(text(weights.name), [text(result.name)])
                is_wanted = DTYPES.get(result.type) is DType.FLOAT32 and not is_kept
                if is_wanted and (form := self._form(weights, name, operator.builtinOptions)):
                    if name == "FULLY_CONNECTED" and form.suits_xnnpack:
                        index = form.declare(graph, weights, for_xnnpack=True)
                        self._make_hybrid(operator)
                    elif (index := expanded.get(form, -1)) < 0:
                        index = expanded[form] = _added(graph, weights, "rounded", "FLOAT32")
                        operands = [form.declare(graph, weights)], [index]
                        operators.append(schema.OperatorT(self._code("DEQUANTIZE"), *operands))
                    operator.inputs = [*inputs[:position], index, *inputs[position + 1 :]]
                    unread.add(given)
            operators.append(operator)
        self._prune(graph, operators, unread)

    def _form(self, tensor: Any, operator: str, options: Any) -> _Form | None:
        """For a float constant. XNNPACK takes blocks only of int4, and with no zero points."""
        shape, dtype = integers(tensor.shape), DTYPES.get(tensor.type)
        data = item(self.model.buffers, tensor.buffer, "buffer").data
        if dtype not in (DType.FLOAT32, DType.FLOAT16) or len(shape) < 2 or tensor.sparsity:
            return None
        if data is None or data.nbytes != math.prod(shape) * dtype.size or min(shape) < 1:
            return None
        bits, axis = 8, 0
        if operator == "BATCH_MATMUL":
            axis = len(shape) - 1 - bool(getattr(options, "adjY", False))
        elif len(shape) == 2 and shape[1] % BLOCK == 0 and shape[0] >= _FEWEST_ROWS:
            bits = bits_for_table(shape[1], self.bits) if operator in _TABLES else self.bits
        if (key := (tensor.buffer, shape, bits, axis)) not in self.forms:
            floats = np.moveaxis(data.view(dtype.numpy).reshape(shape), axis, 0)
            rows, self.forms[key] = floats.reshape(len(floats), -1), None
            if found := self.rounder.round(text(tensor.name), rows, Grid(bits, bits < 8)):
                stored = np.moveaxis(found.stored.reshape(floats.shape), 0, axis)
                buffer = self._buffer(pack_bits(stored, bits) if bits < 8 else stored)
                scales_buffer = self._buffer(found.scales) if bits < 8 else 0
                self.forms[key] = _Form(bits, axis, found.scales, buffer, scales_buffer)
        return self.forms[key]

    def _make_hybrid(self, operator: Any) -> None:
        operator.opcodeIndex = self._code("FULLY_CONNECTED")
        operator.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
        operator.builtinOptions = operator.builtinOptions or schema.FullyConnectedOptionsT()
        operator.builtinOptions.asymmetricQuantizeInputs = True

    def _prune(self, graph: Any, operators: list[Any], unread: set[int]) -> None:
        """Empty those of these tensors that nothing reads any more, and drop what made them."""
        read, kept = set(integers(graph.outputs)), []
        for operator in reversed(operators):
            if (made := set(integers(operator.outputs))) and made <= unread - read:
                unread.update(integers(operator.inputs))
            else:
                kept.append(operator)
                read.update(integers(operator.inputs))
        graph.operators = kept[::-1]
        for tensor in (graph.tensors[at] for at in unread - read):
            self.replaced.add(tensor.buffer)
            tensor.buffer, tensor.shape, tensor.shapeSignature = 0, [0], None

    def _buffer(self, data: Array) -> int:
        self.model.buffers.append(AlignedBuffer(data))
        return len(self.model.buffers) - 1

    def _code(self, name: str) -> int:
        if name not in self.codes:
            number, self.codes[name] = getattr(schema.BuiltinOperator, name), len(self.names)
            self.names.append(name)
            self.model.operatorCodes.append(
                schema.OperatorCodeT(number, None, _VERSIONS[name], number)
            )
        return self.codes[name]


def _added(graph: Any, like: Any, role: str, type_name: str, buffer: int = 0) -> int:
    name, kind = f"{text(like.name)}/{role}", getattr(schema.TensorType, type_name)
    graph.tensors.append(schema.TensorT(like.shape, kind, buffer, name, hasRank=True))
    return len(graph.tensors) - 1
