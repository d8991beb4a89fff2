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

from samebits.errors import SamebitsError

P = ParamSpec("P")
T = TypeVar("T")

OPTION = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")

# An option is the keyword of the same name, with underscores. These are the exceptions.
_KEYWORDS = {
    "--const": "constants",
    "--for": "target",  # `for` is a word of Python's own
    "--input": "inputs",
    "--shape": "shapes",
    "--tensor": "tensors",
    **dict.fromkeys(
        ("--mean", "--std", "--scale", "--bgr", "--layout", "--fit", "--background"),
        "preprocessing",
    ),
}
# How to write a keyword's value, where the option does not show that.
_VALUES = {
    "constants": "{NAME: VALUE}",
    "fallback": "True",
    "inputs": "{NAME: ARRAY}",
    "keep_failed": "True",
    "raw": "True",
    "shapes": "{NAME: (1, 2, 3)}",
    "state": "{INPUT: OUTPUT}",
    "tensors": "[NAME, ...]",
    "weights": '"int8"',
}
_IN_PYTHON = "In Python,"
_PLUGIN = "--plugin"  # Python needs no keyword for it, since a program defines operators itself


def keyword_of(option: str) -> str:
    return _KEYWORDS.get(option, option.removeprefix("--").replace("-", "_"))


def _in_python(option: str) -> str:
    if option == _PLUGIN:
        return "samebits.custom_operator"
    if (keyword := keyword_of(option)) == "preprocessing":
        return f"preprocessing=Preprocessing({option.removeprefix('--')}=...)"
    return f"{keyword}={_VALUES.get(keyword, '...')}"


def _keywords_for(options: Iterable[str]) -> str:
    spellings = (f"{option} is `{_in_python(option)}`" for option in dict.fromkeys(options))
    return f"{_IN_PYTHON} {', and '.join(spellings)}."


class Caller(NamedTuple):
    """The command that is running and its options, or the public function and its keywords."""

    options: frozenset[str]
    is_python: bool = False

    def offers(self, option: str) -> bool:
        if self.is_python:
            return option == _PLUGIN or keyword_of(option) in self.options
        return option in self.options


# `Session` is the caller unless another is declared, so that its runs pay nothing for this.
SESSION = Caller(
    frozenset(["backend", "threads", "numerics", "floats", "fallback", "seed"])
    | {"shapes", "constants", "state", "signature"},
    is_python=True,
)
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
    """Its errors advise only keywords that it has, and say which keyword each option is."""
    caller = Caller(frozenset(inspect.signature(function).parameters), is_python=True)

    @functools.wraps(function)
    def declared(*arguments: P.args, **keywords: P.kwargs) -> T:
        with called_by(caller):
            try:
                return function(*arguments, **keywords)
            except SamebitsError as error:
                options = list(filter(caller.offers, OPTION.findall(message := str(error))))
                if options and current_caller() is caller and _IN_PYTHON not in message:
                    error.add_note(_keywords_for(options))
                raise

    return declared


def advice(*steps: str | None) -> str:
    """A sentence that joins `steps` with "or", leaving out those whose options the caller lacks.

    Steps are searched for options, so they must hold none of the user's text.
    """
    caller = current_caller()
    possible = [x for x in steps if x and all(map(caller.offers, OPTION.findall(x)))]
    if not (sentence := ", or ".join(possible)):
        return ""
    sentence = f"{sentence[0].upper()}{sentence[1:]}."
    if caller.is_python and (options := OPTION.findall(sentence)):
        return f"{sentence} {_keywords_for(options)}"
    return sentence
