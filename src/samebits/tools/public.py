"""What the public functions have in common."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, ParamSpec, TypeVar, cast

from samebits.errors import OUT_OF_MEMORY, BackendError, InputError
from samebits.errors.advice import offers_its_keywords
from samebits.numerics.float_mode import ieee_mode
from samebits.progress import Progress, activity, reporting_progress

P = ParamSpec("P")
T = TypeVar("T")

# A parameter has one meaning in every function, and so one type. The command line parses to these.
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("output", "fix", "save_worst"), (str | os.PathLike, "a path")),
    **dict.fromkeys(("shapes", "constants"), (Mapping, "a dict by the inputs' names")),
    **dict.fromkeys(("target", "runner", "name", "isa"), (str, "a string")),
    "seconds": (Real, "a number"),
}


def public_function(doing: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function an entry point of samebits.

    It then computes in IEEE 754's default mode, its messages advise only keywords that it has, and
    the callback in its `progress` keyword hears of all its work, as the activity `doing`.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        declared, parameters = offers_its_keywords(function), inspect.signature(function).parameters

        @functools.wraps(function)
        def entered(*arguments: P.args, **keywords: P.kwargs) -> T:
            _check_types(parameters, dict(zip(parameters, arguments)) | keywords)
            progress = cast("Progress | None", keywords.get("progress"))
            with ieee_mode(), reporting_progress(progress), activity(doing):
                try:
                    return declared(*arguments, **keywords)
                except MemoryError:
                    raise BackendError(OUT_OF_MEMORY) from None

        return entered

    return decorate


def _check_types(parameters: Mapping[str, inspect.Parameter], call: Mapping[str, Any]) -> None:
    for name, given in call.items():
        if name in _TYPES and name in parameters and given is not parameters[name].default:
            kind, wanted = _TYPES[name]
            if not isinstance(given, kind):
                are_inputs = isinstance(given, Mapping) and "inputs" in parameters
                step = ", and give the inputs as `inputs=`" * are_inputs
                raise InputError(f"`{name}` cannot be {given!r:.60}. Pass {wanted}{step}.")
