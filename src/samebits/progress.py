"""Reporting how far long work has come.

The listener is held in a context variable, so code at any depth reports without a parameter for it.
With no listener, a report costs next to nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from samebits.errors import InputError
from samebits.numerics.float_mode import ieee_mode

T = TypeVar("T")

Progress = Callable[[str, int, int], object]
"""Called as `progress(activity, done, total)`.

An activity begins with `done` at 0, and ends with `done` at `total`, even if it stops early. Others
may begin and end in between. One that cannot be counted has a total of 1.
"""

_listener: ContextVar[Progress | None] = ContextVar("progress", default=None)


class _CallbackError(Exception):
    """Carries a callback's `OSError` past the code that would blame a file or the cache for it."""


@contextmanager
def reporting_progress(progress: Progress | None) -> Iterator[None]:
    """Tell `progress` of the work that samebits does in this block. None changes nothing."""
    token = _listener.set(_listener.get() if progress is None else _as_listener(progress))
    try:
        yield
    except _CallbackError as carrier:
        raise carrier.args[0] from None
    finally:
        _listener.reset(token)


def _as_listener(progress: Progress) -> Progress:
    if not callable(progress):
        raise InputError(f"`progress` is {progress!r:.60}. Pass a function, such as `print`.")

    @ieee_mode()  # the callback is foreign code, which may change the floating-point mode
    def listener(name: str, done: int, total: int) -> None:
        try:
            progress(name, done, total)
        except OSError as error:
            raise _CallbackError(error) from error

    return listener


@contextmanager
def activity(name: str, total: int = 1) -> Iterator[Callable[[int], None]]:
    """Report the block as one activity. It yields a function that adds to what is done."""
    report, done, total = _listener.get() or (lambda *_: None), 0, max(total, 1)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if count and done < total:
            report(name, done, total)

    report(name, 0, total)
    try:
        yield advance
    finally:
        report(name, total, total)


def tracked(name: str, items: Iterable[T], total: int | None = None) -> Iterator[T]:
    """`items`, with the loop over them reported as an activity. A lazy one needs its `total`."""
    with activity(name, total or operator.length_hint(items)) as advance:
        for item in items:
            yield item
            advance(1)
