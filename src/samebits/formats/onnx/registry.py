"""The table of ONNX operators. Each is a function whose keywords are the attributes it honours."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from samebits import tosa
from samebits.errors import InvalidModelError, require, support
from samebits.ir import Value

Reader = Callable[..., Value | Sequence[Value]]
F = TypeVar("F", bound=Reader)
Floats = tuple[float, ...]
Strings = tuple[str, ...]

READERS: dict[str, dict[int, Reader]] = {}
"""By qualified operator name, then by the first opset in which the reader's meaning holds."""

_KEEP_SCALES: set[Reader] = set()
_FOLD_ONLY: set[Reader] = set()


@dataclass(frozen=True)
class Context:
    """What a reader is given if it has the keyword `context`."""

    opset: int
    outputs: int = 1


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it reads its nodes anew, on the given values."""

    read: Callable[[Sequence[Value]], list[Value]]
    outputs: int

    def __call__(self, *arguments: Value) -> list[Value]:
        return self.read(arguments)


def reads(*names: str, since: int = 1) -> Callable[[F], F]:
    """Register a reader. A name has a prefix outside the default domain: `com.microsoft.Gelu`."""

    def register(reader: F) -> F:
        for name in names:
            READERS.setdefault(name, {})[since] = reader
        return reader

    return register


def keeps_scales(reader: F) -> F:
    """Let a reader see the scale that QuantizeLinear gave its operands.

    To ONNX those are plain integers, and so they are to every other reader. Operators that only
    move them pass the scale on, so that the model graph stays quantised from layer to layer.
    """
    _KEEP_SCALES.add(reader)
    return reader


def folds_only(reader: F) -> F:
    """For an operator whose last operand decides the result's shape, and so must be a constant."""
    _FOLD_ONLY.add(reader)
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
_SCALARS: dict[str, type | tuple[type, ...]] = {
    "int": int,
    "float": (int, float),
    "str": str,
    "Value": Value,
    "Subgraph": Subgraph,
}
_LISTS = {"Shape": "int", "Floats": "float", "Strings": "str"}


def _has_type(attribute: object, annotation: object) -> bool:
    kind = str(annotation).removesuffix(" | None")
    if kind in _LISTS:
        return isinstance(attribute, tuple) and all(_has_type(x, _LISTS[kind]) for x in attribute)
    return isinstance(attribute, _SCALARS.get(kind, object))


def attribute_names(reader: Reader) -> list[str]:
    parameters = _signature(reader).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "context"]


def check_node(reader: Reader, computed: Sequence[bool], attributes: Iterable[str]) -> None:
    """The refusals that need no operand, only whether each is computed at run time."""
    takes_any = any(p.kind is p.VAR_KEYWORD for p in _signature(reader).parameters.values())
    for name in attributes:
        honoured = name in attribute_names(reader) or (takes_any and name != "context")
        support(honoured, f"the attribute {name}")
    if reader in _FOLD_ONLY:
        support(not any(computed[-1:]), "a result whose shape depends on the data")


def call_reader(
    reader: Reader,
    context: Context,
    operands: Sequence[Value | None],
    attributes: Mapping[str, Any],
) -> Sequence[Value]:
    """Check a node's operands and attributes against the signature of `reader`, and call it."""
    check_node(reader, [x is not None and x.data is None for x in operands], attributes)
    signature = _signature(reader)
    parameters = signature.parameters
    for name in attributes.keys() & parameters.keys():
        fits = _has_type(attributes[name], parameters[name].annotation)
        require(fits, f"its attribute {name} has the wrong type")
    if "context" in parameters:
        attributes = {**attributes, "context": context}
    operands = [x and _as_seen_by(reader, x) for x in operands]
    try:
        bound = signature.bind(*operands, **attributes)
    except TypeError as error:
        raise InvalidModelError(str(error).replace("positional arguments", "inputs")) from None
    for name, given in bound.arguments.items():
        optional = "None" in str(parameters[name].annotation)
        missing = any(x is None for x in (given if isinstance(given, tuple) else [given]))
        require(optional or not missing, f"its operand {name} is missing")
    found = reader(*operands, **attributes)
    return [found] if isinstance(found, Value) else found


def _as_seen_by(reader: Reader, x: Value) -> Value:
    if x.quantization is None or (reader in _KEEP_SCALES and x.quantization.axis is None):
        return x
    return tosa.annotate(x, None)
