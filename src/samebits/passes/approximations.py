"""A record of the rewrites that could not keep a model's meaning exactly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from samebits.ir import Node


@dataclass(frozen=True)
class Approximation:
    """`steps` is how far a quantised result may lie from the source's, rounding included."""

    sources: tuple[str, ...]
    description: str
    steps: int | None = None


_record: ContextVar[list[Approximation] | None] = ContextVar("approximations", default=None)


@contextmanager
def recording() -> Iterator[list[Approximation]]:
    """Collect the approximations that are made in this block."""
    found: list[Approximation] = []
    token = _record.set(found)
    try:
        yield found
    finally:
        _record.reset(token)


def approximated(node: Node | None, description: str, steps: int | None = None) -> None:
    entry = Approximation(node.sources if node else (), description, steps)
    if (found := _record.get()) is not None and entry not in found:
        found.append(entry)


def recorded() -> list[Approximation]:
    """What the innermost `recording` has collected so far."""
    return list(_record.get() or ())
