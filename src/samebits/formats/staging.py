"""What readers and `Session` agree on, so that a model can run in stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from samebits.errors import UnsupportedError
from samebits.ir import Array, TensorInfo

ONLY_SESSIONS = (
    "The data decides a size there. samebits can run and compile such a model, but cannot convert, "
    "quantise or check it, or compare its layers. For that, export it only up to these nodes, or "
    "with fixed sizes: `x[mask] = f(x[mask])` can be written as `x = where(mask, f(x), x)`."
)
_staged = ContextVar("staged", default=False)
_COUNT = "\0count "  # no format has this character in a name


class DataSizeError(UnsupportedError):
    """A node needs a size that the data decides. In a later stage, that would be known."""


@contextmanager
def staged(is_on: bool) -> Iterator[None]:
    """Whether the graph being read can be cut between any two of its nodes."""
    token = _staged.set(is_on)
    try:
        yield
    finally:
        _staged.reset(token)


def is_staged() -> bool:
    return _staged.get()


def count_name(output: str, axis: int) -> str:
    """The name of the extra output that says how long an axis of `output` really is."""
    return f"{_COUNT}{axis} {output}"


def is_count(name: str) -> bool:
    return name.startswith(_COUNT)


def counted_axis(name: str) -> tuple[str, int]:
    axis, _, output = name.removeprefix(_COUNT).partition(" ")
    return output, int(axis)


def with_counted_axes(outputs: Sequence[TensorInfo], own: int) -> Iterator[TensorInfo]:
    """The first `own` outputs, with the axes left open that the later ones count."""
    counted = {counted_axis(count.name) for count in outputs[own:]}
    for y in outputs[:own]:
        sizes = ("?" if (y.name, axis) in counted else n for axis, n in enumerate(y.shape or ()))
        yield replace(y, shape=tuple(sizes))


def without_padding(outputs: dict[str, Array], own: int) -> dict[str, Array]:
    """The first `own` outputs, cut to the lengths that the later ones give."""
    for count in list(outputs)[own:]:
        name, axis = counted_axis(count)
        outputs[name] = outputs[name][(*[slice(None)] * axis, slice(outputs.pop(count)))].copy()
    return outputs
