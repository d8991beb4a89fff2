"""`Session`: a model, ready to run. `planner` is the place to start reading how it runs."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

from numpy.typing import ArrayLike

from samebits.backends import native
from samebits.errors import OUT_OF_MEMORY, BackendError, InputError
from samebits.inputs.checking import checked_constants, unfrozen_inputs
from samebits.inputs.state import state_pairs
from samebits.ir import Array, TensorInfo
from samebits.loader import ModelSource, Source
from samebits.numerics.float_mode import ieee_mode
from samebits.session.configuration import ConfiguredModel, SessionOptions
from samebits.session.locking import LockOwner
from samebits.session.plan import Fallback, Plan
from samebits.session.planner import RunPlanner
from samebits.session.state import HeldState
from samebits.session.variables import Variables


class Session(LockOwner):
    """Runs a model. The bits depend only on the model, `numerics`, `floats`, `seed` and inputs.

    A session can be pickled or copied. The copy goes on from the same state, with the same bits.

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
        super().__init__()
        options = SessionOptions(backend, threads, seed, fallback)
        with native.building_runtime() if backend == "cpu" else nullcontext():
            source = model if isinstance(model, Source) else Source(model, numerics, floats)
        source = source.for_signature(signature, variables is not None)
        if variables is not None:
            if fallback or not isinstance(variables, Variables):
                raise InputError("`variables` takes a samebits.Variables, and no `fallback`.")
            variables.admit(source)
        source.digest()  # so that a later compilation notices if the files have changed

        frozen = checked_constants(source.interface, constants or {})
        pairs = state_pairs(source.interface, state or {}, frozen)
        declared = {x.name: x for x, _ in pairs}  # for these, `shapes` has only the first shape
        unfrozen = unfrozen_inputs(source.interface, shapes or {}, frozen)
        inputs = tuple(declared.get(x.name, x) for x in unfrozen)
        configured = ConfiguredModel(source, options, inputs, frozen)
        held = HeldState(configured, pairs, shapes or {}) if pairs else None
        self._variables, self._runs = variables, 0
        self._planner: RunPlanner | None = RunPlanner(configured, held, variables)
        self._pickled = b""  # what a copy makes its planner from
        if source is not model:
            self._planner.release_source()

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        planner = self._opened()
        return planner.held.other_inputs if planner.held else planner.model.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        planner = self._opened()
        hidden = planner.held.outputs if planner.held else ()
        return tuple(y for y in planner.outputs if y.name not in hidden)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of what `state=` holds, by the inputs' names. It is empty before the first run."""
        held = self._opened().held
        with self._lock:
            return {name: x.copy() for name, x in held.values().items()} if held else {}

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        """The nodes that run in another runtime. A run may add more, as it learns their shapes."""
        return tuple(self.plan.fallbacks)

    @property
    def plan(self) -> Plan:
        """How the model runs at present. This is for samebits' own tools, and may change."""
        return self._opened().plan

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The outputs by name, in the model's order. The caller owns the arrays."""
        planner = self._planner or self._opened()
        with self._lock:
            try:
                outputs = planner.run(inputs, self._runs)
            except MemoryError:
                raise BackendError(OUT_OF_MEMORY) from None
            self._runs += 1
        return outputs

    @ieee_mode()
    def reset(self, state: Mapping[str, ArrayLike] | None = None) -> None:
        """Return a stateful model to its initial state, and start its random numbers again.

        Inputs that `state=` holds may start from given values instead, such as an earlier `state`.
        """
        if not isinstance(state, Mapping | None):
            raise InputError("pass `state` as a dict from an input's name to an array.")
        planner = self._opened()
        with self._lock:
            if planner.held:
                planner.held.reset(state or {})
            elif state:
                raise InputError("this session holds no inputs as state. Open it with `state=`.")
            if self._variables:
                self._variables.reset()
            planner.reset()
            self._runs = 0

    def __getstate__(self) -> tuple[bytes, Variables | None, int]:
        """`Variables` stay outside the inner pickle, so that sessions sent together share them."""
        import cloudpickle  # unlike pickle, it takes a custom operator from anywhere

        with self._lock:
            if (planner := self._planner) is None:
                return self._pickled, self._variables, self._runs
            parts = planner.model, planner.held, planner.get_state()
            try:
                return cloudpickle.dumps(parts), self._variables, self._runs
            except (pickle.PicklingError, TypeError) as error:
                raise InputError(
                    f"a custom operator of this session cannot be pickled: {error}. "
                    "Define it, and open the session, in the other process."
                ) from None

    def __setstate__(self, state: tuple[bytes, Variables | None, int]) -> None:
        """The model is opened on first use, since an error here would kill a pool's worker."""
        super().__init__()
        self._planner, (self._pickled, self._variables, self._runs) = None, state

    def _opened(self) -> RunPlanner:
        if self._planner is None:
            with self._lock, ieee_mode():
                if self._planner is None:  # or another thread has opened it meanwhile
                    model, held, state = pickle.loads(self._pickled)
                    planner = RunPlanner(model, held, self._variables)
                    planner.reset(state)
                    planner.release_source()
                    self._planner, self._pickled = planner, b""
        return self._planner
