"""`Session`: a model, ready to run. `stages` and `fallback` cut a model into several."""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from samebits.backends import TAKE_SYMBOLS, backend_named, native
from samebits.backends.executable import Executable
from samebits.backends.toolchain import cache
from samebits.backends.toolchain.zig import usable_cores
from samebits.errors import (
    OUT_OF_MEMORY,
    BackendError,
    InputError,
    InvalidModelError,
    SamebitsWarning,
    SizeLimitError,
    SizesError,
    StateLostError,
    UnsupportedError,
)
from samebits.formats.ops.operands import NeedsValuesError
from samebits.formats.refusals import RefusedError
from samebits.formats.staging import with_counted_axes, without_padding
from samebits.inputs.checking import checked_constants, checked_inputs, listed, unfrozen_inputs
from samebits.inputs.state import AsState, state_pairs
from samebits.ir import Array, Shape, TensorInfo
from samebits.ir.state import NotInPlaceError
from samebits.loader import ModelSource, Source
from samebits.numerics.float_mode import ieee_mode
from samebits.session.specialization import Specialization, with_resized_axes
from samebits.session.state import HeldState
from samebits.session.variables import Variables

if TYPE_CHECKING:
    from samebits.backends.cpu import CpuExecutable
    from samebits.backends.steps import Steps
    from samebits.session.fallback import Fallback, SplitModel
    from samebits.session.stages import StagedModel

log = logging.getLogger("samebits")

MAX_SPECIALIZATIONS = 16  # executables that a session keeps; the least recently used one is dropped
MAX_THREADS = 256
_DEFAULT_THREADS = 8  # at most; small networks gain nothing from more
_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class Session:
    """Runs a model. The bits depend only on the model, `numerics`, `floats`, `seed` and inputs.

    Args:
        model: a path, the contents of a model file, a `ModelProto` or an `ExportedProgram`.
        backend: "cpu", "gpu", "reference", or "auto" for the faster of the first two.
        threads: for the "cpu" back end. By default, one for each core, up to eight.
        numerics: the profile whose arithmetic to follow. By default, the format's own.
        floats: "portable" for the float contract that phones' GPUs and WebAssembly keep at speed.
        shapes: fixed sizes for inputs with symbolic dimensions, for a little more speed. Other such
            inputs may change shape from run to run.
        constants: values for inputs, which then stop being inputs.
        fallback: run the nodes that samebits refuses in ONNX Runtime or LiteRT. A warning and
            `fallbacks` say which. Their results are outside the promise of the same bits.
        seed: for the model's random operators. Each run draws new numbers, until `reset`.
        state: for some inputs, the output that gives each its value in the next run. A `*` in both
            names stands for any text. These tensors start empty or at zero, and are left out of
            `inputs`, `outputs` and `run`.
        signature: the key of the TFLite signature to run. By default, the file's first graph.
        variables: given to sessions of several signatures, it holds the variables that they share.
    """

    @ieee_mode()
    def __init__(
        self,
        model: ModelSource | Source,
        *,
        backend: str = "cpu",
        threads: int | None = None,
        numerics: str | None = None,
        floats: str | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        constants: Mapping[str, ArrayLike] | None = None,
        fallback: bool = False,
        seed: int = 0,
        state: Mapping[str, str] | None = None,
        signature: str | None = None,
        variables: Variables | None = None,
    ):
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
            raise InputError(f"the seed is {seed!r}. Pass a whole number from 0 to 2**64 - 1.")
        self._seed, self._runs = seed, 0
        if threads is not None and threads not in range(1, MAX_THREADS + 1):
            raise InputError(f"threads is {threads!r}. Pass a number from 1 to {MAX_THREADS}.")
        self._backend = backend_named(backend)
        self._threads = int(threads) if threads else min(usable_cores(), _DEFAULT_THREADS)
        with native.building_runtime() if backend == "cpu" else nullcontext():
            source = model if isinstance(model, Source) else Source(model, numerics, floats)
        self._source = source = source.for_signature(signature, variables is not None)
        self._variables = variables
        if variables is not None:
            if fallback or not isinstance(variables, Variables):
                raise InputError("`variables` takes a samebits.Variables, and no `fallback`.")
            variables.admit(source)
        source.digest()  # so that a later compilation notices if the files have changed
        self._interface = interface = source.interface
        self._lock = threading.Lock()
        self._takes_symbols = backend in TAKE_SYMBOLS and source.takes_symbols
        # Each with the key of its `Specialization`, and the sizes if it serves no others.
        self._executables: dict[Executable, tuple[object, Sequence[int] | None]] = {}
        self._current_values: dict[str, Array] = {}  # the frozen inputs that `_current` is for
        self._shape_inputs: list[str] = []  # those whose values decide a shape
        self._warned: set[str] = set()
        self._current: Executable | None = None
        self._last_run: Executable | None = None  # holds the model's state; None after a reset
        _sessions.add(self)
        self._split: SplitModel | None = None
        options: dict[str, Any] = {"backend": backend, "threads": threads, "seed": seed}
        options |= {"numerics": source.profile.name, "floats": source.floats}
        self._open_part, self._may_fall_back = partial(Session, **options), fallback
        self._stages: StagedModel | None = None
        self._has_fixed_shapes = False

        self._constants = checked_constants(interface, constants or {})
        pairs = state_pairs(interface, state or {}, self._constants)
        self._held = HeldState(source, pairs, shapes or {}, self._constants) if pairs else None
        # Only `cpu` works on the session's own memory.
        self._lent = self._held if backend == "cpu" and not variables else None
        self._steps: Steps | None = None  # for runs like the last one, on state that is lent
        held = {x.name: x for x, _ in pairs}
        self._fed_back = {y.name for _, y in pairs}
        unfrozen = unfrozen_inputs(interface, shapes or {}, self._constants)
        self.inputs = tuple(x for x in unfrozen if x.name not in held)
        # These two include the state.
        self._inputs = tuple(held.get(x.name, x) for x in unfrozen)
        self._outputs: tuple[TensorInfo, ...] = tuple(interface.outputs)
        try:
            source.check_interface()
            self._compile_if_static()
        except RefusedError as refusal:
            self._cut(refusal)
        if self._current and source is not model and not any(interface.resizable.values()):
            self._interface = source.release()  # it will hardly be compiled again

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return tuple(y for y in self._outputs if y.name not in self._fed_back)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of what `state=` holds, by the inputs' names. It is empty before the first run."""
        with self._lock:
            return {name: x.copy() for name, x in self._held.values().items()} if self._held else {}

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        """The nodes that run in another runtime. A run may add more, as it learns their shapes."""
        return tuple(self._split.fallbacks) if self._split else ()

    @ieee_mode()
    def _cut(self, refusal: RefusedError) -> None:
        """Run the model in stages from now on, if that is all it needs, or else fall back."""
        from samebits.session.stages import Axes, StagedModel, StageOptions

        source = self._source
        may_stage = refusal.waiting and not (self._stages or source.is_stage)
        if not (may_stage and source.model.can_be_staged and (file := source.model.partitioner())):
            self._fall_back(refusal)
            return
        axes: dict[str, Axes] = {x.name: x.shape or "?" for x in self._inputs}
        axes |= {name: x.shape for name, x in self._constants.items()}
        if self._interface.can_resize:  # such a file has placeholders for the sizes that vary
            self._outputs = tuple(
                replace(y, shape=("?",) * len(y.shape or ())) for y in self._outputs
            )
        outputs = [y.name for y in self._outputs]
        options = StageOptions(self._open_part, source.profile.name, source.floats)
        self._stages = StagedModel(file, axes, outputs, options, self._constants, refusal.waiting)
        self._stop_lending()

    def _fall_back(self, refusal: RefusedError) -> None:
        from samebits.session.fallback import SplitModel

        if not self._may_fall_back or (file := self._source.model.partitioner()) is None:
            raise refusal
        if self._holds_state():
            raise StateLostError("some nodes would have to run in another runtime")
        outputs = [info.name for info in self._outputs]
        self._split = SplitModel(file, outputs, refusal, self._open_part, self._threads)
        self._stages = None
        self._stop_lending()
        self._warn([self._split.notice])

    def _warn(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self._warned:
                self._warned.add(notice)
                warnings.warn(notice, SamebitsWarning, stacklevel=_callers_level())

    def _compile_if_static(self) -> None:
        shapes = {x.name: x.static_shape for x in self._inputs if x.static_shape is not None}
        if len(shapes) < len(self._inputs):
            return
        try:
            self._current = self._specialized(shapes, {})
        except MemoryError:
            raise BackendError(OUT_OF_MEMORY) from None
        except NeedsValuesError as needed:
            self._shape_inputs += needed.names
        except NotInPlaceError:
            self._stop_lending()
            self._compile_if_static()
        else:
            found = with_counted_axes(self._current.signature.outputs, len(self._outputs))
            known = {y.name: y.shape for y in found}
            self._outputs = tuple(
                replace(y, shape=known.get(y.name, y.shape)) for y in self._outputs
            )
            self._has_fixed_shapes = True

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The outputs by name, in the model's order. The caller owns the arrays."""
        with self._lock:
            try:
                outputs = self._run_held(self._held, inputs) if self._held else self._run(inputs)
            except MemoryError:
                raise BackendError(OUT_OF_MEMORY) from None
            self._runs += 1
        return outputs

    def _run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        return self._run_parts(inputs) if self._split or self._stages else self._run_whole(inputs)

    def _run_held(self, held: HeldState, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if self._lent:
            try:
                return self._run_in_place(held, inputs)
            except RefusedError as refusal:
                self._cut(refusal)
            except NotInPlaceError:
                self._stop_lending()
        with ieee_mode():
            arrays = checked_inputs(self._interface, self.inputs, inputs, held.inputs)
            before = held.for_run(self.inputs, arrays)
        outputs = self._run(arrays | before)
        held.take(before, outputs)
        return {name: y for name, y in outputs.items() if name not in self._fed_back}

    def _stop_lending(self) -> None:
        self._lent = self._current = self._steps = None

    def _run_in_place(self, held: HeldState, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        steps, contents, arguments = self._steps, held.contents, None
        if steps and contents and type(inputs) is dict and len(inputs) == len(self.inputs):
            if not self._current_values or self._has_current_values(inputs):
                arguments, buffers = steps.bind(inputs, contents), contents.buffers
        if steps is None or arguments is None:
            steps, arguments, buffers = self._prepare_steps(held, inputs)
        try:
            outputs, held.contents = steps.run(arguments, buffers)
        except BaseException:  # Ctrl-C, or whatever another signal's handler raises
            held.contents = steps.overwritten or held.contents  # half a step would be worse
            raise
        self._steps, self._last_run = steps, steps.program
        return outputs

    @ieee_mode()
    def _prepare_steps(
        self, held: HeldState, inputs: Mapping[str, ArrayLike]
    ) -> tuple[Steps, list[Array], list[Array]]:
        """For a run that is unlike the last: also its arguments, and the buffers of its state."""
        from samebits.backends.steps import Steps

        self._steps = None
        arrays = checked_inputs(self._interface, self.inputs, inputs, held.inputs)
        state = held.for_run(self.inputs, arrays)
        shapes = {name: x.shape for name, x in (arrays | state).items()}
        program = cast("CpuExecutable", self._make_current(shapes, arrays))
        if held.is_outgrown_by(program):
            program = cast("CpuExecutable", self._make_current(shapes, arrays))
        names, call = (
            [x.name for x in program.signature.inputs],
            self._call(shapes, self._current_values),
        )
        is_general = self._executables[program] in ((call.key, None), (call.key, []))
        patterns = [call.patterns[name] for name in (*names, *held.inputs)] if is_general else None
        steps = Steps(program, patterns, call.other_sizes, held.capacity)
        return steps, [arrays[name] for name in names], held.lend(state, program)

    def _run_whole(
        self, inputs: Mapping[str, ArrayLike], runs: int | None = None
    ) -> dict[str, Array]:
        """A stage is told how many `runs` came before, since it may have missed some."""
        try:
            executable, arrays = self._prepare(inputs)
        except RefusedError as refusal:
            self._cut(refusal)
            return self._run_parts(inputs)
        if runs is not None:
            executable.set_seed(self._seed, runs)
        shared = self._variables
        results = shared.run(executable, arrays) if shared else executable.run(arrays)
        outputs = dict(zip(executable.signature.output_names, results))
        self._last_run = executable
        if len(outputs) > len(self._outputs):
            return without_padding(outputs, len(self._outputs))
        return outputs

    @ieee_mode()
    def _run_parts(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        arrays = checked_inputs(self._interface, self._inputs, inputs) | self._constants
        if self._stages:
            try:
                return self._stages.run(arrays, self._runs)
            except RefusedError as refusal:
                self._fall_back(refusal)
        assert self._split
        outputs = self._split.run(arrays)
        self._warn([self._split.notice])
        return outputs

    @ieee_mode()
    def reset(self, state: Mapping[str, ArrayLike] | None = None) -> None:
        """Return a stateful model to its initial state, and start its random numbers again.

        Inputs that `state=` holds may start from given values instead, such as an earlier `state`.
        """
        if not isinstance(state, Mapping | None):
            raise InputError("pass `state` as a dict from an input's name to an array.")
        with self._lock:
            if self._held:
                self._held.reset(state or {})
                self._steps = None
            elif state:
                raise InputError("this session holds no inputs as state. Open it with `state=`.")
            if self._split:
                self._split.reset()
            if self._variables:
                self._variables.reset()
            for executable in filter(None, {*self._executables, self._current}):
                executable.reset()
                executable.set_seed(self._seed)
            self._last_run, self._runs = None, 0

    def _holds_state(self) -> bool:
        return bool(self._last_run and self._last_run.signature.states)

    def _checkpoint(self) -> Callable[[], None]:
        """A function that brings back the present state."""
        if (holder := self._last_run) is None:
            return self.reset
        state = holder.get_state()

        def restore() -> None:
            holder.set_state(state)
            self._last_run, self._current = holder, None

        return restore

    def _prepare(self, inputs: Mapping[str, ArrayLike]) -> tuple[Executable, list[Array]]:
        """The executable for these inputs, and its arguments."""
        # Most runs look like the last one, and a small model takes only microseconds.
        if (current := self._current) and type(inputs) is dict and len(inputs) == len(self._inputs):
            arguments = []
            for info in current.signature.inputs:
                x = inputs.get(info.name)
                if type(x) is not np.ndarray or x.shape != info.shape or x.dtype != info.dtype:
                    break
                arguments.append(x)
            else:
                if not self._current_values or self._has_current_values(inputs):
                    return current, arguments
        return self._prepare_checked(inputs)

    def _has_current_values(self, inputs: Mapping[str, ArrayLike]) -> bool:
        for name, known in self._current_values.items():
            x = inputs.get(name)
            if type(x) is not np.ndarray or x.dtype != known.dtype or x.shape != known.shape:
                return False
            if x.tobytes() != known.tobytes():
                return False
        return True

    @ieee_mode()
    def _prepare_checked(self, inputs: Mapping[str, ArrayLike]) -> tuple[Executable, list[Array]]:
        arrays = checked_inputs(self._interface, self._inputs, inputs)
        executable = self._make_current({name: x.shape for name, x in arrays.items()}, arrays)
        return executable, [arrays[info.name] for info in executable.signature.inputs]

    def _make_current(self, shapes: Mapping[str, Shape], arrays: Mapping[str, Array]) -> Executable:
        """An executable that is bound to this call. `arrays` leave out any state that is lent."""
        self._current = None  # it may be bound to other sizes from here on
        while arrays.keys() >= set(self._shape_inputs):
            frozen = {name: arrays[name].copy() for name in self._shape_inputs}
            try:
                executable = self._specialized(shapes, frozen)
            except NeedsValuesError as needed:
                self._shape_inputs += needed.names
            else:
                self._pass_state_to(executable)
                self._current, self._current_values = executable, frozen
                return executable
        raise NotInPlaceError

    def _call(
        self, shapes: Mapping[str, Shape], frozen: Mapping[str, Array], zeros_vary: bool = False
    ) -> Specialization:
        inputs = with_resized_axes(self._interface, self._inputs, shapes)
        state = AsState(self._lent.pairs, self._lent.capacity) if self._lent else None
        return Specialization(inputs, shapes, frozen, self._takes_symbols, zeros_vary, state)

    def _pass_state_to(self, executable: Executable) -> None:
        """A session has one state, whatever the shapes of its inputs."""
        last = self._last_run
        if last is None or last is executable or not last.signature.states:
            return
        have, want = last.signature.states, executable.signature.states
        if have != want:
            raise StateLostError(f"it is {listed(have)}, and would have to be {listed(want)}")
        executable.set_state(last.get_state())

    def _specialized(self, shapes: Mapping[str, Shape], frozen: Mapping[str, Array]) -> Executable:
        """An executable that is bound to this call. The least recently used one makes room."""
        call, assumed = self._call(shapes, frozen), list[str]()
        if found := self._bound(call, assumed):
            return found
        general = self._call(shapes, frozen, zeros_vary=True)
        if general.key != call.key:  # a count is 0, and code cannot be compiled with that as a hint
            if found := self._bound(general, []):
                return found
            with suppress(InputError, InvalidModelError, UnsupportedError):
                self._specialized(general.without_zeros(), frozen)
            if found := self._bound(general, assumed):
                return found
        if self._executables:
            reason = f", since the code so far assumes {' or '.join(assumed)}" if assumed else ""
            log.info("specialising the model again, for %s%s", call, reason)
        executable, is_fixed = self._compiled(call)
        executable.set_seed(self._seed)
        self._warn(executable.signature.notices)
        self._executables[executable] = call.key, call.sizes if is_fixed else None
        if len(self._executables) > MAX_SPECIALIZATIONS:
            del self._executables[next(iter(self._executables))]
        return executable

    def _bound(self, call: Specialization, assumed: list[str]) -> Executable | None:
        """An executable that serves the call. What the others assume is added to `assumed`."""
        for executable, (key, sizes) in reversed(self._executables.items()):
            if key == call.key and sizes in (None, call.sizes):
                if not (guard := executable.bind(call.sizes)):
                    self._executables[executable] = self._executables.pop(executable)
                    return executable
                assumed.append(guard)
        return None

    def _compiled(self, call: Specialization) -> tuple[Executable, bool]:
        """Also whether the call's symbols had to be fixed."""
        try:
            if call.sizes:
                try:
                    return self._load(call), False
                except (InvalidModelError, UnsupportedError) as error:
                    if isinstance(error, RefusedError) and error.waiting:
                        raise
                    # With fixed sizes, the message gives numbers and not expressions.
                    log.debug("fixing the sizes, since %s", error)
            fixed = Specialization(self._inputs, call.shapes, call.frozen, False, state=call.state)
            return self._load(fixed), True
        except (InvalidModelError, SizeLimitError, RefusedError) as error:
            if not call.frozen and all(
                x.shape == call.shapes.get(x.name, x.static_shape or ())
                for x in self._interface.inputs
            ):
                raise
            kind, cause = type(error) if isinstance(error, InputError) else SizesError, str(error)
            if isinstance(error, RefusedError):
                # Without symbols, a reader cannot tell that the inputs made a tensor too large.
                is_handled = self._takes_symbols or self._source.is_stage or self._may_fall_back
                if is_handled or not error.too_large:
                    raise
                kind, cause = SizeLimitError, f"it needs {error.too_large[0]}"
            given = "That part of the model reads" if self._source.is_stage else "The inputs are"
            found = f"{cause.removesuffix('.')}. {given} {call}."
            raise kind(f"{found} Pass sizes that the model takes.") from None

    def _load(self, call: Specialization) -> Executable:
        """The cache remembers which values or stages a model needs, to save reading it to ask."""
        recipe = call.recipe(self._source, self._constants)
        if not self._takes_symbols:
            return self._backend(recipe, self._threads)
        key = f"needed values {recipe.key}"
        if found := cache.find(key, lambda folder: json.loads((folder / "needs").read_text())):
            raise NeedsValuesError(found["names"]) if "names" in found else RefusedError(**found)

        def remember(**needs: object) -> None:
            cache.cached(key, lambda folder: (folder / "needs").write_text(json.dumps(needs)), str)

        try:
            return self._backend(recipe, self._threads)
        except NeedsValuesError as needed:
            remember(names=needed.names)
            raise
        except RefusedError as refusal:
            if refusal.waiting and not self._source.is_stage:  # a stage's refusal may be final
                remember(message=str(refusal), locations=refusal.locations, waiting=refusal.waiting)
            raise


def _callers_level() -> int:
    """The `stacklevel` at which a warning names the line that called samebits."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "contextlib"):
        frame, level = frame.f_back, level + 1
    return level


def _unlock_after_fork() -> None:
    """The thread that held a session's lock does not exist in the child."""
    for session in _sessions:
        session._lock = threading.Lock()
        if session._variables:
            session._variables.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)
