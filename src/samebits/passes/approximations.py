"""A record of the rewrites that could not keep a model's meaning exactly."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from samebits.ir import Node


@dataclass(frozen=True)
class Approximation:
    """`steps` bounds the difference from the source's result, in quantisation steps."""

    sources: tuple[str, ...]
    description: str
    steps: int | None = None


_record: ContextVar[dict[Approximation, None] | None] = ContextVar("approximations", default=None)


@contextmanager
def recording() -> Iterator[Collection[Approximation]]:
    """Collect the approximations that are made in this block, each once and in order."""
    found: dict[Approximation, None] = {}
    token = _record.set(found)
    try:
        yield found.keys()
    finally:
        _record.reset(token)


def approximated(node: Node | None, description: str, steps: int | None = None) -> None:
    if (found := _record.get()) is not None:
        found[Approximation(node.sources if node else (), description, steps)] = None


def recorded() -> list[Approximation]:
    """What the innermost `recording` has collected so far."""
    return list(_record.get() or ())
