"""The executables that a model has been compiled to, and the choice of one for a call."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from samebits.backends import TAKE_SYMBOLS, backend_named
from samebits.backends.executable import Executable
from samebits.backends.toolchain import cache
from samebits.errors import (
    InputError,
    InvalidModelError,
    SizeLimitError,
    SizesError,
    UnsupportedError,
)
from samebits.formats.ops.operands import NeedsValuesError
from samebits.formats.refusals import RefusedError
from samebits.inputs.state import AsState
from samebits.ir import Array, Shape
from samebits.session.configuration import ConfiguredModel
from samebits.session.specialization import Specialization, with_resized_axes

log = logging.getLogger("samebits")

MAX_SPECIALIZATIONS = 16  # executables that a session keeps; the least recently used one is dropped


class _Served(NamedTuple):
    """The calls with this `Specialization.key`. If there are `sizes`, it serves no others."""

    key: object
    sizes: Sequence[int] | None


class ExecutableCache:
    def __init__(self, model: ConfiguredModel):
        self._model, self._backend = model, backend_named(model.options.backend)
        self._takes_symbols = model.options.backend in TAKE_SYMBOLS and model.source.takes_symbols
        self.executables: dict[Executable, _Served] = {}  # the most recently used one is last

    def specialization(
        self,
        shapes: Mapping[str, Shape],
        frozen: Mapping[str, Array],
        state: AsState | None,
        zeros_vary: bool = False,
    ) -> Specialization:
        inputs = with_resized_axes(self._model.interface, self._model.inputs, shapes)
        return Specialization(inputs, shapes, frozen, self._takes_symbols, zeros_vary, state)

    def is_general(self, executable: Executable, call: Specialization) -> bool:
        """Whether it was compiled with all of the call's symbols, and none of them fixed."""
        served = self.executables[executable]
        return served.key == call.key and not served.sizes

    def bound_to(self, call: Specialization) -> Executable:
        """An executable that is bound to the call's sizes. It is compiled if none serves them."""
        assumed: list[str] = []
        if found := self._find(call, assumed) or self._find_for_empty_counts(call, assumed):
            return found
        if self.executables:
            reason = f", since the code so far assumes {' or '.join(assumed)}" if assumed else ""
            log.info("specialising the model again, for %s%s", call, reason)
        try:
            executable, sizes = self._compile(call)
        except (InvalidModelError, SizeLimitError, RefusedError) as error:
            if blamed := self._blamed_on_sizes(error, call):
                raise blamed from None
            raise
        self._model.warn_once(executable.signature.notices)
        self.executables[executable] = _Served(call.key, sizes)
        if len(self.executables) > MAX_SPECIALIZATIONS:
            del self.executables[next(iter(self.executables))]
        return executable

    def _find(self, call: Specialization, assumed: list[str]) -> Executable | None:
        """The guards that the call breaks are added to `assumed`."""
        for executable, (key, sizes) in reversed(self.executables.items()):
            if key == call.key and sizes in (None, call.sizes):
                if not (guard := executable.bind(call.sizes)):
                    self.executables[executable] = self.executables.pop(executable)
                    return executable
                assumed.append(guard)
        return None

    def _find_for_empty_counts(self, call: Specialization, assumed: list[str]) -> Executable | None:
        """A symbol cannot be 0 while compiling, but the code for another count may serve 0 too."""
        general = self.specialization(call.shapes, call.frozen, call.state, zeros_vary=True)
        if general.key == call.key:
            return None
        if found := self._find(general, []):
            return found
        with suppress(InputError, InvalidModelError, UnsupportedError):  # it refuses that count
            self.bound_to(self.specialization(general.without_zeros(), call.frozen, call.state))
        return self._find(general, assumed)

    def _compile(self, call: Specialization) -> tuple[Executable, Sequence[int] | None]:
        """Also gives the call's sizes, if they had to be fixed."""
        if call.sizes:
            try:
                return self._load(call), None
            except (InvalidModelError, UnsupportedError) as error:
                if isinstance(error, RefusedError) and error.waiting:
                    raise
                # If fixed sizes fail too, the message gives numbers and not expressions.
                log.debug("fixing the sizes, since %s", error)
        inputs = self._model.inputs
        fixed = Specialization(inputs, call.shapes, call.frozen, free=False, state=call.state)
        return self._load(fixed), call.sizes

    def _blamed_on_sizes(self, error: Exception, call: Specialization) -> InputError | None:
        """The error with the call's sizes in it, if other sizes might have avoided it."""
        model = self._model
        if not call.frozen and all(
            x.shape == call.shapes.get(x.name, x.static_shape or ()) for x in model.interface.inputs
        ):
            return None
        kind, cause = type(error) if isinstance(error, InputError) else SizesError, str(error)
        if isinstance(error, RefusedError):
            # Without symbols, a reader cannot tell that the inputs made a tensor too large.
            is_handled = self._takes_symbols or model.is_stage or model.options.fallback
            if is_handled or not error.too_large:
                return None
            kind, cause = SizeLimitError, f"it needs {error.too_large[0]}"
        given = "That part of the model reads" if model.is_stage else "The inputs are"
        return kind(f"{cause.removesuffix('.')}. {given} {call}. Pass sizes that the model takes.")

    def _load(self, call: Specialization) -> Executable:
        """The cache remembers which values or stages a model needs, to save reading it to ask."""
        model = self._model
        recipe, threads = call.recipe(model.source, model.constants), model.options.thread_count
        if not self._takes_symbols:
            return self._backend(recipe, threads)
        key = f"needed values {recipe.key}"
        if found := cache.find_json(key):
            raise NeedsValuesError(found["names"]) if "names" in found else RefusedError(**found)

        def remember(**needs: object) -> None:
            cache.cached_json(key, lambda: needs)

        try:
            return self._backend(recipe, threads)
        except NeedsValuesError as needed:
            remember(names=needed.names)
            raise
        except RefusedError as refusal:
            if refusal.waiting and not model.is_stage:  # a stage's refusal may be final
                remember(message=str(refusal), locations=refusal.locations, waiting=refusal.waiting)
            raise
