"""Reading a subgraph: its operators in order, each by its function in `operators`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

import samebits.formats.tflite.operators  # noqa: F401  (fills READERS)
from samebits import tosa
from samebits.errors import InvalidModelError, UnsupportedError, require, support
from samebits.errors.advice import advice
from samebits.formats.ops.counted import Counted
from samebits.formats.ops.loops import NodeBudget
from samebits.formats.refusals import Refusals, RefusedError
from samebits.formats.staging import DataSizeError, staged
from samebits.formats.tflite.call import READERS, Call, Complex, OpenSlice, Operand, Reading
from samebits.formats.tflite.schema import integers, is_in_litert, item
from samebits.formats.tflite.tensors import StoredSubgraph, is_packed, tensor_type
from samebits.formats.tflite.variables import StateVariable
from samebits.ir import Label, Value

MAX_NESTING = 8  # a body is read several times, so the work multiplies with each level
MAX_INNER_OPERATORS = 100_000  # read in subgraphs, counting each call and unrolled iteration
_CALLS = {
    "decompositionSubgraphIndex": 1,
    **{f"{role}SubgraphIndex": 2 for role in ("then", "else", "cond", "body")},
}
"""The options that name a subgraph, and how often `operators.control` reads that."""
_MOVING = "CONCATENATION EXPAND_DIMS GATHER PACK PAD RESHAPE SLICE SQUEEZE STRIDED_SLICE TRANSPOSE"
"""Operators that only move data, and so apply to each part of a complex tensor separately."""
_WRONG_OPERAND: dict[type, str] = {
    Value: "an ordinary tensor as its operand",
    StateVariable: "a resource as its operand",
    Complex: "complex operands",
    OpenSlice: "an operand whose size is computed from the input's data",
}


def new_budget() -> NodeBudget:
    refusal = f"subgraphs that expand to more than {MAX_INNER_OPERATORS} operators"
    return NodeBudget(MAX_INNER_OPERATORS, refusal)


def _inner_operators(subgraphs: Sequence[StoredSubgraph], index: int) -> int:
    """How many are read in all that a subgraph calls, if no loop is unrolled."""

    @cache
    def called_by(index: int, depth: int) -> int:
        total = 0
        for table in subgraphs[index].operators if depth < MAX_NESTING else ():
            for name, reads in _CALLS.items():
                callee = getattr(table.builtinOptions or table.builtinOptions2, name, -1)
                if 0 <= callee < len(subgraphs):
                    inside = len(subgraphs[callee].operators) + called_by(callee, depth + 1)
                    total += reads * (inside + 1)
        return total

    return called_by(index, 0)


@dataclass(frozen=True)
class SubgraphReader(Reading):
    def enter(self, index: int, arguments: Sequence[Operand]) -> list[Operand]:
        require(index not in self.callers, f"subgraph {index} calls itself")
        support(len(self.callers) <= MAX_NESTING, f"more than {MAX_NESTING} nested subgraphs")
        if not self.budget.spent:  # calls can expand exponentially
            self.budget.expect(_inner_operators(self.subgraphs, self.callers[0]))
        self.budget.spend(len(self.subgraph(index).operators))
        try:
            with staged(False):  # so no result is `Counted`
                results = replace(self, callers=(*self.callers, index)).read(arguments)
                return cast(list[Operand], results)
        except RefusedError as refusal:  # only the calling operator can fall back, so name that
            kind = DataSizeError if refusal.waiting else UnsupportedError
            raise kind(f"{' and '.join(refusal.locations)} inside it") from None

    def read(self, arguments: Sequence[Operand]) -> list[Operand | Counted]:
        """Read the innermost of `callers`, which is at first the main subgraph."""
        subgraph = self.subgraph(self.callers[-1])
        require(len(arguments) == len(subgraph.inputs), "a subgraph has the wrong number of inputs")
        values = {at: _as_declared(subgraph, at, x) for at, x in zip(subgraph.inputs, arguments)}
        refusals, refused = Refusals(), set[int]()

        def operand(index: int) -> Operand:
            if isinstance(found := values.get(index), Counted):
                raise DataSizeError("an operand whose shape depends on the data")
            if found is not None:
                return found
            if variable := subgraph.variable(index):
                return self.variables.read(variable, subgraph.type(index))
            return subgraph.constant(index)

        for table in subgraph.operators:
            kind = subgraph.kind_of(table)
            inputs, outputs = integers(table.inputs), integers(table.outputs)
            location = item(subgraph.names, outputs[0], "tensor") if outputs else kind
            results = None
            if kind not in READERS:
                refusals.add(kind, location)
            elif refused.isdisjoint(inputs):
                with refusals.reading(kind, location):
                    operands = [None if at < 0 else operand(at) for at in inputs]
                    found = _read_operator(kind, Call(location, table, subgraph, self), operands)
                    require(len(found) == len(outputs), f"it must have {len(found)} result(s)")
                    results = {at: _as_declared(subgraph, at, y) for at, y in zip(outputs, found)}
            if results is None:
                refused.update(outputs)
                continue
            values |= results
            for index, result in results.items():
                # Only the main subgraph's tensors are labelled: a loop's have many values in a run.
                if isinstance(result, Value) and len(self.callers) == 1:
                    result.set_label(Label(subgraph.names[index], shape=result.shape))
        can_fall_back = all(map(is_in_litert, refusals.operators))
        refusals.check(
            advice(
                "run them in LiteRT with --fallback" if can_fall_back else None,
                "export the model without them",
            )
        )
        return [values.get(index) or operand(index) for index in subgraph.outputs]


def _as_declared(
    subgraph: StoredSubgraph, index: int, value: Operand | Counted
) -> Operand | Counted:
    """Operators that only move data never read the scales, so the declared ones apply."""
    if isinstance(value, Counted):
        return replace(value, padded=cast(Value, _as_declared(subgraph, index, value.padded)))
    if not isinstance(value, Value):
        return value
    declared = tensor_type(subgraph.tensor(index))
    support(value.is_constant or not is_packed(subgraph.tensor(index)), "a packed result")
    require(
        value.dtype is declared.dtype,
        f"tensor {subgraph.names[index]!r} is declared as {declared.dtype}, but gets {value.dtype}",
    )
    return tosa.annotate(value, declared.quantization)


@cache
def _signature(kind: str) -> inspect.Signature:
    return inspect.signature(READERS[kind], eval_str=True)


def _ignores_scales(kind: str, call: Call, operands: Sequence[Operand | None]) -> bool:
    """Whether the kernel ignores scales, as all do whose input and output are int32 or int64."""
    if kind in ("FLOOR_DIV", "FLOOR_MOD", "NEG"):
        return True
    first = operands[0] if operands else None
    if kind == "QUANTIZE" or not (isinstance(first, Value) and first.quantization):
        return False
    return first.dtype.bits >= 32 and call.results[0].dtype is first.dtype


def _read_operator(
    kind: str, call: Call, operands: Sequence[Operand | None]
) -> Sequence[Operand | Counted]:
    if kind in _MOVING.split() and isinstance(operands[0] if operands else None, Complex):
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
            support(fits, _WRONG_OPERAND.get(type(x), ""))
    found = READERS[kind](call, *operands)
    call.check_all_consumed()
    return found if isinstance(found, Sequence) else [found]
