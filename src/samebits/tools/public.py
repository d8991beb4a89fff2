"""What the public functions have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from samebits.errors import OUT_OF_MEMORY, BackendError
from samebits.errors.advice import offers_its_keywords
from samebits.numerics.float_mode import ieee_mode
from samebits.progress import Progress, activity, reporting_progress

P = ParamSpec("P")
T = TypeVar("T")


def public_function(doing: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function an entry point of samebits.

    It then computes in IEEE 754's default mode, its messages advise only keywords that it has, and
    the callback in its `progress` keyword hears of all its work, as the activity `doing`.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        declared = offers_its_keywords(function)

        @functools.wraps(function)
        def entered(*arguments: P.args, **keywords: P.kwargs) -> T:
            progress = cast("Progress | None", keywords.get("progress"))
            with ieee_mode(), reporting_progress(progress), activity(doing):
                try:
                    return declared(*arguments, **keywords)
                except MemoryError:
                    raise BackendError(OUT_OF_MEMORY) from None

        return entered

    return decorate
