"""Reading a program's calls, one after another, into values of the model graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from samebits import tosa
from samebits.errors import InvalidModelError, SizesError, UnsupportedError, require, support
from samebits.formats.ops import checks
from samebits.formats.ops.operands import size_value
from samebits.formats.pytorch import expressions
from samebits.formats.pytorch.aliasing import MutableTensor
from samebits.formats.pytorch.archive import numpy_type
from samebits.formats.pytorch.operators.complex_numbers import ComplexPair, as_pairs, from_pairs
from samebits.formats.pytorch.operators.pointwise import on_scalars
from samebits.formats.pytorch.program import (
    AtenBlock,
    AtenCall,
    AtenProgram,
    Opaque,
    Reference,
    TensorMeta,
    references,
)
from samebits.formats.pytorch.registry import (
    IGNORED,
    CallContext,
    Reader,
    as_type,
    check_arguments,
    find_reader,
    number_dtype,
    parameters_of,
)
from samebits.formats.refusals import Refusals
from samebits.ir import DType, Label, Value

ASSERTIONS = ("aten._assert_scalar", "aten._assert_async")
# Facts for PyTorch's own compiler, which tracing has established already.
ANNOTATIONS = (
    *("aten._assert_tensor_metadata", "aten.sym_constrain_range"),
    "aten.sym_constrain_range_for_size",
)
CONTROL_FLOW = ("higher_order.cond", "higher_order.while_loop")


def scalar_function(call: AtenCall) -> str | None:
    """The name of the function on numbers that `call` applies, if it is one."""
    module, _, name = call.operator.rpartition(".")
    is_python = module in ("_operator", "builtins", "math", "torch")
    return name if is_python and name in expressions.FUNCTIONS else None


def dtype_of(recorded: TensorMeta) -> DType:
    support(not numpy_type(recorded.dtype).hasobject, f"tensors of type {recorded.dtype}")
    return DType.of(recorded.dtype)


def as_tensor(x: Value | float) -> Value:
    return x if isinstance(x, Value) else as_type(x, number_dtype(x))


def viewed(program: AtenProgram, call: AtenCall, reader: Reader) -> list[Reference]:
    """For each result, the tensor whose memory it shares. Empty if the results are new."""
    if reader.aliasing == "each":
        return call.operands
    if reader.aliasing == "if_not_summed":
        tensors = [program.tensors[x.name] for x in (*call.operands, *call.results) if x]
        if len(tensors) != 2:
            return []
        letters = [c for c in str(call.first).partition("->")[0] if c.isalpha()]
        diagonals = len(letters) - len(set(letters))
        return call.operands if len(tensors[0].shape) - diagonals == len(tensors[1].shape) else []
    return [call.first] * len(call.results) if _is_view(program, call, reader) else []


def _is_view(program: AtenProgram, call: AtenCall, reader: Reader) -> bool:
    """Whether the results share memory with the first argument, as they did during tracing."""
    names = [x.name for x in (call.first, *call.results[:1]) if isinstance(x, Reference)]
    if reader.aliasing == "never" or len(names) < 2 or not {*names} <= program.tensors.keys():
        return False
    x, y = (program.tensors[name] for name in names)
    if reader.aliasing == "if_unchanged":
        is_copy = dict(call.arguments).get("copy")
        return (x.dtype, x.strides) == (y.dtype, y.strides) and not is_copy
    if reader.aliasing == "if_viewable":
        try:  # no element is read
            layout = np.lib.stride_tricks.as_strided(np.zeros(1, "i1"), x.example, x.strides)
            layout.reshape(y.example, copy=False)
        except (ValueError, OverflowError):
            return False
    return True


def written_roots(program: AtenProgram) -> set[str]:
    """The tensors that the program writes to, directly or through a view."""
    roots, written = dict[str, str](), set[str]()
    for call in program.main.calls:
        reader = find_reader(call)
        bases = viewed(program, call, reader) if reader else []
        if call.is_in_place and not bases and isinstance(call.first, Reference):
            written.add(roots.get(call.first.name, call.first.name))
            bases = [call.first]
        roots |= {y.name: roots.get(x.name, x.name) for y, x in zip(call.results, bases) if y}
    return written


def _needed(block: AtenBlock) -> list[AtenCall]:
    """Tracing keeps calls whose results nothing reads."""
    live, calls = {y.name for y in block.results if isinstance(y, Reference)}, []
    for call in reversed(block.calls):
        if _has_effect(call) or any(y and y.name in live for y in call.results):
            live.update(x.name for x in call.operands)
            calls.append(call)
    return calls[::-1]


def _has_effect(call: AtenCall) -> bool:
    """An unknown operator from another library might write to its arguments."""
    is_foreign = not (call.operator.startswith("aten.") or scalar_function(call))
    is_training = call.operator.endswith("_norm") and dict(call.arguments).get("training") is True
    has_out = any(name == "out" for name, _ in call.arguments)
    effect = call.is_in_place or not any(call.results) or has_out or is_training
    return call.operator not in ANNOTATIONS and (effect or (is_foreign and not find_reader(call)))


class Interpreter:
    """`values` holds a `MutableTensor` or a number for each name.

    A number that the data decides is a `Value`.
    """

    def __init__(self, program: AtenProgram, refusals: Refusals, is_nested: bool = False):
        self._program, self._refusals, self._is_nested = program, refusals, is_nested
        self.values: dict[str, Any] = {}
        self._assertions: list[tuple[Value, str]] = []

    def run(self, block: AtenBlock) -> list[Value]:
        """The block's results. Reading goes on after a refusal, so that all are reported."""
        for call in _needed(block):
            if self._refuse_if_unknown(call):
                continue
            with self._refusals.reading(call.operator, call.name):
                if reader := find_reader(call):
                    check_arguments(reader, call)
                if all(x.name in self.values for x in call.operands):
                    self._read(call, reader)
                else:
                    for inner in AtenBlock(calls=[call]).all_calls():
                        self._refuse_if_unknown(inner)
        self._refusals.check(
            "Call `model.eval()` before exporting."
            if any("training" in feature for feature in self._refusals.locations)
            else "Export the model without them, or save `program.run_decompositions()`."
        )
        for y in references(block.results):
            require(y.name in self.values, f"nothing computes {y.name!r}")
        results = [as_tensor(self._resolved(y, True)) for y in block.results]
        for condition, rule in self._assertions if results else ():
            results[0] = checks.holds(results[0], condition, rule)
        return results

    def _refuse_if_unknown(self, call: AtenCall) -> bool:
        is_special = call.operator in (*ASSERTIONS, *ANNOTATIONS, *CONTROL_FLOW)
        if (is_special and not call.is_complex) or scalar_function(call) or find_reader(call):
            return False
        self._refusals.add(call.operator + " with complex tensors" * call.is_complex, call.name)
        return True

    def _resolved(self, argument: Any, takes_scalars: bool) -> Any:
        if isinstance(argument, list):
            return [self._resolved(item, False) for item in argument]
        if isinstance(argument, Opaque):
            raise UnsupportedError(f"an argument of the kind {argument.kind}")
        if not isinstance(argument, Reference):
            return argument
        if isinstance(x := self.values[argument.name], MutableTensor):
            return self._unpacked(tosa.annotate(x.read(), None), argument)
        return size_value(x, "a size").item() if isinstance(x, Value) and not takes_scalars else x

    def _unpacked(self, x: Value, name: object) -> Value | ComplexPair:
        return from_pairs(x) if self._program.is_complex(name) else x

    def _packed(self, y: Value | ComplexPair, name: object) -> Value:
        """A complex tensor is kept with a last axis of two, so views and writes work as for any."""
        if self._program.is_complex(name):
            return as_pairs(ComplexPair.of(y))
        return y.real if isinstance(y, ComplexPair) else y

    def _read(self, call: AtenCall, reader: Reader | None) -> None:
        try:
            results = self._apply(call, reader) if reader else self._special(call)
            for y, value in zip(call.results, results):
                if y and value is not None:
                    self._define(y, value)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidModelError(f"its arguments do not fit ({error})") from error
        missing = [y for y in call.results if y and y.name not in self.values]
        support(not any(y.name in self._program.used for y in missing), "its further results")

    def _define(self, y: Reference, value: Any) -> None:
        if not y.is_tensor:
            self.values[y.name] = value
            return
        tensor = value if isinstance(value, MutableTensor) else MutableTensor(value)
        found, recorded = tensor.read(), self._program.tensors[y.name]
        shape = recorded.shape + (2,) * (is_complex := self._program.is_complex(y))
        require(
            (found.dtype, found.rank) == (self._dtype(y), len(shape))
            and all(isinstance(size, str) or size == own for size, own in zip(shape, found.shape)),
            f"it gives {found.type}, where the file has {recorded.dtype}{list(recorded.example)}",
        )
        if not (self._is_nested or is_complex):
            found.set_label(Label(y.name, shape=found.shape))
        self.values[y.name] = tensor

    def _recorded(self, x: object) -> TensorMeta | None:
        return self._program.tensors.get(x.name) if isinstance(x, Reference) else None

    def _dtype(self, y: object) -> DType | None:
        if (recorded := self._recorded(y)) is None:
            return None
        return DType.FLOAT32 if self._program.is_complex(y) else dtype_of(recorded)

    def _keywords(self, call: AtenCall, reader: Reader, dtype: DType | None) -> dict[str, Any]:
        wanted = parameters_of(reader.function)
        keywords = {
            name: self._resolved(x, reader.takes_scalars)
            for name, x in call.arguments[1:]
            if name not in IGNORED and name != "dtype"
        }
        if "dtype" in wanted:
            keywords["dtype"] = dtype
        if "context" in wanted:
            used = (at for at, y in enumerate(call.results) if y and y.name in self._program.used)
            keywords["context"] = CallContext(max(used, default=0) + 1, self._recorded(call.first))
        return keywords

    def _apply(self, call: AtenCall, reader: Reader) -> Sequence[Any]:
        dtypes = list(map(self._dtype, names := call.results or [call.first]))
        keywords = self._keywords(call, reader, dtypes[0])

        def apply(first: Any, **others: Any) -> Sequence[Any]:
            found = reader.function(first, **keywords | others)
            return list(map(self._packed, found if isinstance(found, Sequence) else [found], names))

        def view(at: int, x: Value) -> Any:
            operand = self._unpacked(x, bases[at])
            if reader.aliasing == "each":
                return apply([*first[:at], operand, *first[at + 1 :]])[at]
            is_einsum = reader.aliasing == "if_not_summed"
            return (apply(first, tensors=[operand]) if is_einsum else apply(operand))[at]

        found = apply(first := self._resolved(call.first, reader.takes_scalars))
        results = [as_type(y, dtype) if dtype else y for y, dtype in zip(found, dtypes)]
        if bases := viewed(self._program, call, reader):
            pairs = enumerate(zip(results, bases))
            return [
                MutableTensor(y, self.values[x.name], partial(view, at)) for at, (y, x) in pairs
            ]
        if not call.is_in_place:
            return results
        target = self.values[call.first.name]
        require(results[0].shape == target.read().shape, "it would change its operand's shape")
        target.write(results[0])
        return [target]

    def _special(self, call: AtenCall) -> Sequence[Any]:
        arguments = [self._resolved(x, True) for _, x in call.arguments if not isinstance(x, list)]
        if name := scalar_function(call):
            if any(isinstance(x, Value) for x in arguments):
                return [on_scalars(name, *map(as_tensor, arguments))]
            return [expressions.apply(name, *(self._resolved(x, False) for _, x in call.arguments))]
        if call.operator in ASSERTIONS:
            condition, rule = [*arguments, "an assertion of the model must hold"][:2]
            if isinstance(condition, Value):
                self._assertions.append((tosa.cast(condition, DType.BOOL), rule))
            elif not condition:
                raise SizesError(rule)
            return []
        lists = [x for _, x in call.arguments if isinstance(x, list)]
        operands = [[self._resolved(x, True) for x in items] for items in lists]
        if call.operator == "higher_order.cond":
            condition, *blocks = arguments
            branches = (partial(self._nested, block, *operands[0]) for block in blocks)
            return tosa.cond_if(tosa.cast(as_tensor(condition), DType.BOOL), *branches)
        carried, captured = operands
        test, body = (partial(self._nested, x, after=captured) for x in arguments)
        return tosa.while_loop(test, body, list(map(as_tensor, carried)))

    def _nested(self, block: AtenBlock, *operands: Any, after: Sequence[Any] = ()) -> list[Value]:
        inner = Interpreter(self._program, Refusals(), is_nested=True)
        pairs = list(zip(block.parameters, [*operands, *after], strict=True))
        inner.values = {p.name: MutableTensor(x) if p.is_tensor else x for p, x in pairs}
        results = inner.run(block)
        are_intact = all(inner.values[p.name].read() is x for p, x in pairs if p.is_tensor)
        support(are_intact, "a branch or a loop that writes to its operands")
        return results
