"""Reading a subgraph: its operators in order, each by its function in `operators`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import samebits.formats.tflite.operators  # noqa: F401  (fills READERS)
from samebits import tosa
from samebits.errors import InvalidModelError, UnsupportedError, require, support
from samebits.errors.advice import advice
from samebits.formats.refusals import NodeBudget, Refusals, RefusedError
from samebits.formats.tflite.call import READERS, Call, Complex, OpenSlice, Operand
from samebits.formats.tflite.schema import (
    buffer_content,
    distinct_names,
    integers,
    is_in_litert,
    item,
    operator_name,
    schema,
)
from samebits.formats.tflite.tensors import is_packed, tensor_constant, tensor_type
from samebits.formats.tflite.variables import Variable, Variables
from samebits.ir import DType, Label, TensorType, Value

MAX_NESTING = 8  # a body is read several times, so the work multiplies with each level
MAX_INNER_OPERATORS = 100_000  # read in subgraphs, counting each call and unrolled iteration
_MOVERS = "CONCATENATION EXPAND_DIMS GATHER PACK PAD RESHAPE SLICE SQUEEZE STRIDED_SLICE TRANSPOSE"
"""Operators that treat the two parts of a complex tensor alike."""
_MISFITS: dict[type, str] = {
    Value: "an ordinary tensor as its operand",
    Variable: "a resource as its operand",
    Complex: "complex operands",
    OpenSlice: "an operand whose size is computed from the input's data",
}


def _allowance() -> NodeBudget:
    refusal = f"subgraphs that expand to more than {MAX_INNER_OPERATORS} operators"
    return NodeBudget(MAX_INNER_OPERATORS, refusal)


@dataclass(frozen=True)
class Reading:
    """What the subgraphs share while one graph is built. `callers` are those being read."""

    subgraphs: Sequence[Subgraph]
    variables: Variables
    notices: dict[str, None] = field(default_factory=dict)
    callers: tuple[int, ...] = (0,)
    allowance: NodeBudget = field(default_factory=_allowance)

    def subgraph(self, index: int) -> Subgraph:
        return item(self.subgraphs, index, "subgraph")

    def enter(self, index: int, arguments: Sequence[Operand]) -> list[Operand]:
        """The results of another subgraph."""
        require(index not in self.callers, f"subgraph {index} calls itself")
        support(len(self.callers) <= MAX_NESTING, f"more than {MAX_NESTING} nested subgraphs")
        self.allowance.spend(len(self.subgraph(index).operators))
        inner = replace(self, callers=(*self.callers, index))
        try:
            return self.subgraph(index).read(arguments, inner)
        except RefusedError as refusal:  # only the caller can fall back, so it takes the blame
            raise UnsupportedError(f"{' and '.join(refusal.places)} inside it") from None


class Subgraph:
    def __init__(self, content: bytes, file: Any, table: Any):
        self._content, self._file, self._table = content, file, table
        self.inputs, self.outputs = integers(table.inputs), integers(table.outputs)
        self.operators = table.operators or ()
        self.names = distinct_names(tensor.name for tensor in table.tensors or ())
        self._constants: dict[int, Value] = {}
        for index in self.inputs + self.outputs:
            self.tensor(index)

    def tensor(self, index: int) -> Any:
        return item(self._table.tensors, index, "tensor")

    def type(self, index: int) -> TensorType:
        """The type of a tensor that is not a constant, or of each part of a complex one."""
        tensor = self.tensor(index)
        support(not is_packed(tensor), "activations of fewer than 8 bits")
        if tensor.type == schema.TensorType.COMPLEX64:
            return TensorType(DType.FLOAT32, integers(tensor.shape))
        return tensor_type(tensor)

    def variable(self, index: int) -> Variable | None:
        is_variable = self.tensor(index).isVariable
        return Variable(self.names[index], self, is_tensor=True) if is_variable else None

    def constant(self, index: int) -> Value:
        if index not in self._constants:
            tensor = self.tensor(index)
            support(not tensor.externalBuffer, "weights in another file")
            buffer = item(self._file.buffers, tensor.buffer, "buffer")
            content = buffer_content(buffer, self._content)
            self._constants[index] = tensor_constant(tensor, self.names[index], content)
            self._constants[index].set_label(Label(self.names[index]))
        return self._constants[index]

    def kind_of(self, table: Any) -> str:
        return operator_name(item(self._file.operatorCodes, table.opcodeIndex, "operator code"))

    def read(self, arguments: Sequence[Operand], reading: Reading) -> list[Operand]:
        require(len(arguments) == len(self.inputs), "a subgraph has the wrong number of inputs")
        values = {at: self._as_declared(at, x) for at, x in zip(self.inputs, arguments)}
        refusals, refused = Refusals(), set[int]()

        def operand(index: int) -> Operand:
            if index in values:
                return values[index]
            if variable := self.variable(index):
                return reading.variables.read(variable, self.type(index))
            return self.constant(index)

        for table in self.operators:
            kind = self.kind_of(table)
            inputs, outputs = integers(table.inputs), integers(table.outputs)
            place = item(self.names, outputs[0], "tensor") if outputs else kind
            results = None
            if kind not in READERS:
                refusals.add(kind, place)
            elif refused.isdisjoint(inputs):
                with refusals.reading(kind, place):
                    operands = [None if at < 0 else operand(at) for at in inputs]
                    found = _read_operator(kind, Call(place, table, self, reading), operands)
                    require(len(found) == len(outputs), f"it must have {len(found)} result(s)")
                    results = {at: self._as_declared(at, y) for at, y in zip(outputs, found)}
            if results is None:
                refused.update(outputs)
                continue
            values |= results
            for index, result in results.items():
                # A tensor of a loop's body has no one value that its name could stand for.
                if isinstance(result, Value) and len(reading.callers) == 1:
                    result.set_label(Label(self.names[index]))
        can_fall_back = all(map(is_in_litert, refusals.operators))
        refusals.check(
            advice(
                "run them in LiteRT with --fallback" if can_fall_back else None,
                "export the model without them",
            )
        )
        return [operand(index) for index in self.outputs]

    def _as_declared(self, index: int, value: Operand) -> Operand:
        """Operators that only move data never read the scales, so the declared ones apply."""
        if not isinstance(value, Value):
            return value
        declared = tensor_type(self.tensor(index))
        support(value.data is not None or not is_packed(self.tensor(index)), "a packed result")
        require(
            value.dtype is declared.dtype,
            f"tensor {self.names[index]!r} is declared as {declared.dtype}, but gets {value.dtype}",
        )
        return tosa.annotate(value, declared.quantization)


@cache
def _signature(kind: str) -> inspect.Signature:
    return inspect.signature(READERS[kind], eval_str=True)


def _ignores_scales(kind: str, call: Call, operands: Sequence[Operand | None]) -> bool:
    """Whether the kernel computes on stored values, as all do from int32 or int64 to the same."""
    if kind in ("FLOOR_DIV", "FLOOR_MOD", "NEG"):
        return True
    first = operands[0] if operands else None
    if kind == "QUANTIZE" or not (isinstance(first, Value) and first.quantization):
        return False
    return first.dtype.bits >= 32 and call.results[0].dtype is first.dtype


def _read_operator(kind: str, call: Call, operands: Sequence[Operand | None]) -> Sequence[Operand]:
    if kind in _MOVERS.split() and isinstance(operands[0] if operands else None, Complex):
        real = [x.real if isinstance(x, Complex) else x for x in operands]
        imaginary = [x.imaginary if isinstance(x, Complex) else x for x in operands]
        (a,), (b,) = (_read_operator(kind, call, parts) for parts in (real, imaginary))
        assert isinstance(a, Value) and isinstance(b, Value)
        return [Complex(a, b)]
    if _ignores_scales(kind, call, operands):
        call.ignores_scales = True
        operands = [tosa.annotate(x, None) if isinstance(x, Value) else x for x in operands]
    signature = _signature(kind)
    try:
        _, *bound = signature.bind(call, *operands).arguments.items()
    except TypeError:
        raise InvalidModelError(f"it cannot have {len(operands)} operands") from None
    for name, given in bound:
        for x in given if isinstance(given, tuple) else [given]:
            fits = isinstance(x, signature.parameters[name].annotation)
            require(fits or x, f"its operand `{name}` is missing")
            support(fits, _MISFITS.get(type(x), ""))
    found = READERS[kind](call, *operands)
    call.check_all_consumed()
    return found if isinstance(found, Sequence) else [found]
