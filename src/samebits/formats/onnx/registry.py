"""The table of ONNX operators. Each is a function whose keywords are the attributes it honours."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from samebits.errors import InvalidModelError, require, support
from samebits.ir import Value

Reader = Callable[..., Value | Sequence[Value]]
F = TypeVar("F", bound=Reader)

READERS: dict[str, dict[int, Reader]] = {}
"""By qualified operator name, then by the first opset in which the reader's meaning holds."""


@dataclass(frozen=True)
class Context:
    """What a reader is given if it has the keyword `context`."""

    opset: int
    outputs: int


def reads(name: str, since: int = 1) -> Callable[[F], F]:
    """Register a reader. `name` has a prefix outside the default domain: `com.microsoft.Gelu`."""

    def register(reader: F) -> F:
        READERS.setdefault(name, {})[since] = reader
        return reader

    return register


def find_reader(name: str, opset: int) -> Reader | None:
    versions = [since for since in READERS.get(name, ()) if since <= opset]
    return READERS[name][max(versions)] if versions else None


def call_reader(
    reader: Reader,
    context: Context,
    operands: Sequence[Value | None],
    attributes: Mapping[str, Any],
) -> Sequence[Value]:
    signature = inspect.signature(reader)
    keywords = {name for name, p in signature.parameters.items() if p.kind is p.KEYWORD_ONLY}
    passes_on = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for name in attributes:
        support(name != "context" and (passes_on or name in keywords), f"the attribute {name}")
    if "context" in keywords:
        attributes = {**attributes, "context": context}
    try:
        bound = signature.bind(*operands, **attributes)
    except TypeError as error:
        raise InvalidModelError(str(error)) from None
    for name, given in bound.arguments.items():
        optional = "None" in str(signature.parameters[name].annotation)
        missing = any(x is None for x in (given if isinstance(given, tuple) else [given]))
        require(optional or not missing, f"its operand {name} is missing")
    found = reader(*operands, **attributes)
    return [found] if isinstance(found, Value) else found
