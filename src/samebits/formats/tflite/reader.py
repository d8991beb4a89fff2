"""From a TFLite file to the model graph."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

import samebits.formats.tflite.operators  # noqa: F401  (fills READERS)
from samebits import tosa
from samebits.errors import InvalidModelError, require, support
from samebits.formats.model import Model, Refusals
from samebits.formats.tflite.call import READERS, Call
from samebits.formats.tflite.schema import DTYPES, TYPE_NAMES, operator_name, unpack
from samebits.ir import DType, Graph, Label, Quantization, Shape, TensorInfo, TensorType, Value
from samebits.passes import canonicalize

T = TypeVar("T")


def _item(items: Sequence[T] | None, index: int, kind: str) -> T:
    if items is None or not 0 <= index < len(items):
        raise InvalidModelError(f"the file refers to {kind} {index}, which it does not have")
    return items[index]


def _integers(vector: Any) -> Shape:
    return () if vector is None else tuple(map(int, vector))


class TfliteModel(Model):
    format = "tflite"
    default_numerics = "micro"

    def __init__(self, content: bytes, name: str):
        self._content, self._file = content, unpack(content, name)
        self._main = main = _Subgraph(self, _item(self._file.subgraphs, 0, "subgraph"))
        self.inputs = [TensorInfo.of(main.names[at], main.type(at)) for at in main.inputs]
        self.outputs = [TensorInfo.of(main.names[at], main.type(at)) for at in main.outputs]
        self.resizable = {
            main.names[at]: frozenset(
                axis
                for axis, size in enumerate(_integers(main.tensor(at).shapeSignature))
                if size < 0
            )
            for at in main.inputs
        }
        self.aliases = {
            (entry.name or b"").decode(errors="replace"): _item(
                main.names, entry.tensorIndex, "tensor"
            )
            for signature in self._file.signatureDefs or ()
            if signature.subgraphIndex == 0
            for entry in (*(signature.outputs or ()), *(signature.inputs or ()))
        }

    def operator_name(self, operator: Any) -> str:
        return operator_name(_item(self._file.operatorCodes, operator.opcodeIndex, "operator code"))

    def buffer(self, index: int) -> memoryview:
        buffer = _item(self._file.buffers, index, "buffer")
        if buffer.offset > 1:  # large models keep their weights after the flatbuffer
            return memoryview(self._content)[buffer.offset : buffer.offset + buffer.size]
        return memoryview(b"" if buffer.data is None else buffer.data)

    def build(self, inputs: Mapping[str, Value]) -> Graph:
        refusals = Refusals()
        notices: list[str] = []
        results = self._main.read(list(inputs.values()), refusals, notices)
        refusals.check()
        graph = Graph(
            {name: value for name, value in inputs.items() if value.data is None},
            {info.name: result for info, result in zip(self.outputs, results, strict=True)},
            notices=tuple(notices),
        )
        return canonicalize(graph, fuse_qdq=False)


class _Subgraph:
    def __init__(self, model: TfliteModel, table: Any):
        self.model, self.table = model, table
        self.inputs, self.outputs = _integers(table.inputs), _integers(table.outputs)
        self.names: list[str] = []
        taken = {""}
        for index, tensor in enumerate(table.tensors or ()):
            name = (tensor.name or b"").decode(errors="replace")
            self.names.append(f"{name or 'tensor'}#{index}" if name in taken else name)
            taken.add(name)
        for index in self.inputs + self.outputs:
            self.tensor(index)

    def tensor(self, index: int) -> Any:
        return _item(self.table.tensors, index, "tensor")

    def type(self, index: int) -> TensorType:
        tensor = self.tensor(index)
        support(tensor.type in DTYPES, f"tensors of type {TYPE_NAMES.get(tensor.type, 'unknown')}")
        dtype, shape, q = DTYPES[tensor.type], _integers(tensor.shape), tensor.quantization
        if q is None or q.scale is None or not np.any(q.scale) or not dtype.is_integer:
            return TensorType(dtype, shape)
        # Old converters gave a depthwise bias the axis of its weights.
        axis = 0 if len(shape) == 1 else q.quantizedDimension
        zero_point = 0 if q.zeroPoint is None or not len(q.zeroPoint) else q.zeroPoint
        return TensorType(dtype, shape, Quantization.of(dtype, q.scale, zero_point, axis))

    def constant(self, index: int) -> Value:
        tensor, declared = self.tensor(index), self.type(index)
        support(not tensor.isVariable, "a variable tensor")
        support(tensor.sparsity is None, "a sparse tensor")
        support(declared.dtype is not DType.INT4, "int4 weights")
        data = self.model.buffer(tensor.buffer)
        require(
            len(data) == declared.nbytes,
            f"tensor {self.names[index]!r} has {len(data)} bytes, but needs {declared.nbytes}",
        )
        return Value(
            declared, data=np.frombuffer(data, declared.dtype.numpy).reshape(declared.shape)
        )

    def read(self, inputs: Sequence[Value], refusals: Refusals, notices: list[str]) -> list[Value]:
        values = dict(zip(self.inputs, inputs, strict=True))
        refused: set[int] = set()

        def operand(index: int) -> Value:
            if index not in values:
                values[index] = self.constant(index)
            return values[index]

        for operator in self.table.operators or ():
            kind, outputs = self.model.operator_name(operator), _integers(operator.outputs)
            place = _item(self.names, outputs[0], "tensor") if outputs else kind
            if kind not in READERS:
                refusals.add(kind, place)
            elif refused.isdisjoint(indices := _integers(operator.inputs)):
                with refusals.reading(kind, place):
                    options = operator.builtinOptions or operator.builtinOptions2
                    call = Call(place, [self.type(at) for at in outputs], options, notices)
                    results = _read_operator(
                        kind, call, [None if at < 0 else operand(at) for at in indices]
                    )
                    for index, result in zip(outputs, results):
                        result.set_label(Label(self.names[index]))
                        values[index] = result
            refused.update(index for index in outputs if index not in values)
        return [operand(index) for index in self.outputs if index not in refused]


def _read_operator(kind: str, call: Call, operands: list[Value | None]) -> list[Value]:
    reader = READERS[kind]
    try:
        bound = inspect.signature(reader).bind(call, *operands)
    except TypeError:
        raise InvalidModelError(f"it cannot have {len(operands)} operands") from None
    for name, given in bound.arguments.items():
        missing = None in given if isinstance(given, tuple) else given is None
        require(
            not missing or bound.signature.parameters[name].default is None, f"it has no {name}"
        )
    require(call.results, "it has no result")
    found = reader(call, *operands)
    call.check_all_consumed()
    results = [found] if isinstance(found, Value) else found
    require(
        [result.dtype for result in results] == [declared.dtype for declared in call.results],
        "its results do not have the declared types",
    )
    # Operators that only move data never read the scales, so the declared ones simply apply.
    return [tosa.annotate(y, declared.quantization) for y, declared in zip(results, call.results)]
