"""The table of ONNX operators. Each is a function whose keywords are the attributes it honours."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import UnionType
from typing import Any, TypeVar

from samebits import tosa
from samebits.errors import InvalidModelError, support
from samebits.formats.onnx.operands import Narrow, Operand, TensorList, refusal_of, tensor_of
from samebits.formats.ops.counted import Counted
from samebits.formats.ops.loops import NodeBudget
from samebits.formats.ops.random import Generator, Stream
from samebits.ir import Value

Reader = Callable[..., Operand | Counted | Sequence[Operand | Counted]]
F = TypeVar("F", bound=Reader)
Floats = tuple[float, ...]
Strings = tuple[str, ...]

READERS: dict[str, dict[int, Reader]] = {}
"""By qualified operator name, then by the first opset in which the reader's meaning holds."""

_KEEP_SCALES: set[Reader] = set()


@dataclass(frozen=True)
class Context:
    """What a reader is given if it has the keyword `context`."""

    opset: int
    outputs: int = 1
    stream: Stream = field(default_factory=lambda: Stream(Generator()))


@dataclass(frozen=True)
class OnnxGraph:
    """An attribute that is a graph. Each call reads its nodes again, on the given values."""

    reader: Callable[[Sequence[Operand], Stream], list[Operand]]
    outputs: int
    stream: Stream
    budget: NodeBudget
    condition_slice: Callable[[], OnnxGraph | None]  # of a loop's body

    def at(self, iteration: Value) -> OnnxGraph:
        """The graph in one iteration of a loop, which has random numbers of its own."""
        return replace(self, stream=self.stream.within(iteration))

    def read(self, arguments: Sequence[Operand]) -> list[Operand]:
        return self.reader(arguments, self.stream)

    def __call__(self, *arguments: Value) -> list[Value]:
        return list(map(tensor_of, self.read(arguments)))


def reads(*names: str, since: int = 1) -> Callable[[F], F]:
    """Register a reader. A name has a prefix outside the default domain: `com.microsoft.Gelu`."""

    def register(reader: F) -> F:
        for name in names:
            READERS.setdefault(name, {})[since] = reader
        return reader

    return register


def keeps_scales(reader: F) -> F:
    """Let a reader see the scale that QuantizeLinear gave its operands.

    Other readers get plain integers, as ONNX defines them. An operator that only moves data passes
    the scale on, so that the model graph stays quantised from layer to layer.
    """
    _KEEP_SCALES.add(reader)
    return reader


def passes_attributes_to(shared: Callable[..., object]) -> Callable[[F], F]:
    """Declare that a reader's `**attributes` are the keywords of `shared`."""

    def declare(reader: F) -> F:
        own = inspect.signature(reader)
        parameters = [p for p in own.parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters += (
            p
            for p in inspect.signature(shared).parameters.values()
            if p.kind is p.KEYWORD_ONLY and p.name not in own.parameters
        )
        reader.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        return reader

    return declare


def find_reader(name: str, opset: int) -> Reader | None:
    versions = [since for since in READERS.get(name, ()) if since <= opset]
    return READERS[name][max(versions)] if versions else None


_signature = functools.lru_cache(1024)(inspect.signature)
_KINDS: dict[str, type | UnionType] = {
    "int": int,
    "float": int | float,
    "str": str,
    "None": type(None),
    "Operand": Operand,
    **{kind.__name__: kind for kind in (Narrow, OnnxGraph, TensorList, Value)},
}
_LISTS = {"Shape": "int", "Floats": "float", "Strings": "str"}


def _has_type(given: object, annotation: str) -> bool:
    return any(
        isinstance(given, tuple) and all(_has_type(x, _LISTS[kind]) for x in given)
        if kind in _LISTS
        else isinstance(given, _KINDS[kind])
        for kind in annotation.split(" | ")
    )


def _check_argument(parameter: inspect.Parameter, given: object) -> None:
    """A reader's annotations are its schema. A parameter without one is a tensor."""
    annotation = "Value" if parameter.annotation is parameter.empty else parameter.annotation
    if _has_type(given, annotation):
        return
    if isinstance(given, Narrow):
        raise refusal_of(given)
    role = "attribute" if parameter.kind is parameter.KEYWORD_ONLY else "operand"
    fault = "is missing" if given is None else "has the wrong type"
    raise InvalidModelError(f"its {role} {parameter.name} {fault}")


def attribute_names(reader: Reader) -> list[str]:
    parameters = _signature(reader).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "context"]


def check_node(reader: Reader, attributes: Iterable[str]) -> None:
    """The checks that need no operand values."""
    takes_any = any(p.kind is p.VAR_KEYWORD for p in _signature(reader).parameters.values())
    for name in attributes:
        honoured = name in attribute_names(reader) or (takes_any and name != "context")
        support(honoured, f"the attribute {name}")


def call_reader(
    reader: Reader,
    context: Context,
    operands: Sequence[Operand | None],
    attributes: Mapping[str, Any],
) -> Sequence[Operand | Counted]:
    """Check a node's operands and attributes against the signature of `reader`, and call it."""
    check_node(reader, attributes)
    signature = _signature(reader)
    extra = {"context": context} if "context" in signature.parameters else {}
    try:
        bound = signature.bind(*operands, **attributes, **extra)
    except TypeError as error:
        raise InvalidModelError(str(error).replace("positional arguments", "inputs")) from None
    for name, given in bound.arguments.items():
        parameter = signature.parameters[name]
        if name not in extra and parameter.kind is not parameter.VAR_KEYWORD:
            for x in given if parameter.kind is parameter.VAR_POSITIONAL else [given]:
                _check_argument(parameter, x)
    found = reader(*(x and _as_seen_by(reader, x) for x in operands), **attributes, **extra)
    return found if isinstance(found, Sequence) else [found]


def _as_seen_by(reader: Reader, x: Operand) -> Operand:
    if not isinstance(x, Value) or x.quantization is None:
        return x
    return x if reader in _KEEP_SCALES and x.quantization.axis is None else tosa.annotate(x, None)
