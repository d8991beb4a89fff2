"""The next step in an error message, which names only options that the user can pass.

The code that raises cannot know whether `run` called it, which has `--fallback`, or `convert`,
which does not. So each command and each public function declares its options while it runs.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

OPTION = re.compile(r"(?<![\w-])--[a-z][a-z-]*")

# For each option that advice may name: the keyword that a Python function must have to offer it
# (None if all do), and how to write it in Python.
IN_PYTHON = {
    "--const": ("constants", "constants={NAME: VALUE}"),
    "--data": ("data", "data="),
    "--dump-form": ("dump_form", "dump_form="),
    "--fallback": ("fallback", "fallback=True"),
    "--input": ("inputs", "inputs={NAME: ARRAY}"),
    "--labels": ("labels", "labels=[NAME, ...]"),
    "--plugin": (None, "samebits.custom_operator"),
    "--raw": ("raw", "raw=True"),
    "--shape": ("shapes", "shapes={NAME: (1, 2, 3)}"),
    "--tensor": ("tensors", "tensors=[NAME, ...]"),
    "--weights": ("weights", 'weights="int8"'),
    "--signature": ("signature", "signature=KEY"),
    **{
        f"--{name}": ("preprocessing", f"Preprocessing({name}=...)")
        for name in ("background", "layout", "scale")
    },
}


class Caller(NamedTuple):
    """The command or public function that is running, with the options that it has."""

    options: frozenset[str]
    is_python: bool = False

    @staticmethod
    def with_keywords(keywords: Iterable[str]) -> Caller:
        known = {None, *keywords}
        return Caller(frozenset(x for x, (key, _) in IN_PYTHON.items() if key in known), True)


# `Session` is the caller unless another is declared, so that its runs pay nothing for this.
SESSION = Caller.with_keywords(["shapes", "constants", "fallback", "signature"])
_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


def current_caller() -> Caller:
    return _caller.get() or SESSION


@contextmanager
def called_by(caller: Caller) -> Iterator[None]:
    """The outermost caller counts, since that is the one that the user called."""
    token = _caller.set(_caller.get() or caller)
    try:
        yield
    finally:
        _caller.reset(token)


def offers_its_keywords(function: Callable[P, T]) -> Callable[P, T]:
    caller = Caller.with_keywords(inspect.signature(function).parameters)

    @functools.wraps(function)
    def declared(*arguments: P.args, **keywords: P.kwargs) -> T:
        with called_by(caller):
            return function(*arguments, **keywords)

    return declared


def advice(*steps: str | None) -> str:
    """A sentence that joins `steps` with "or", leaving out those whose options the caller lacks.

    Steps are searched for options, so they must hold none of the user's text.
    """
    caller = current_caller()
    possible = [x for x in steps if x and caller.options.issuperset(OPTION.findall(x))]
    if not (sentence := ", or ".join(possible)):
        return ""
    sentence = f"{sentence[0].upper()}{sentence[1:]}."
    if caller.is_python and (options := dict.fromkeys(OPTION.findall(sentence))):
        spellings = ", and ".join(f"{option} is `{IN_PYTHON[option][1]}`" for option in options)
        return f"{sentence} In Python, {spellings}."
    return sentence
