"""samebits' back ends as runners."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace

from samebits import tosa
from samebits.backends import backend_named
from samebits.backends.executable import Executable, Recipe
from samebits.errors import support
from samebits.formats.model import Model
from samebits.formats.ops.operands import NeedsValuesError
from samebits.formats.ops.random import without_randomness
from samebits.ir import Array, Graph, Shape
from samebits.runners.runtime import Job, Runtime


def read_for(model: Model, inputs: Mapping[str, Array], constants: Collection[str] = ()) -> Graph:
    """The model graph for these inputs. `constants`, and those that decide a shape, are frozen."""
    shapes = {name: x.shape for name, x in inputs.items()}
    frozen = {name: inputs[name] for name in constants}
    while True:
        try:
            return without_randomness(model.read(shapes, frozen))
        except NeedsValuesError as needed:
            frozen |= {name: inputs[name] for name in needed.names}


class BackendRuntime(Runtime):
    """It compiles the model for a run's input shapes, and again whenever those change.

    So it does for the values of inputs that decide a shape, which are compiled in.
    """

    def __init__(self, job: Job, backend: str):
        self._job, self._backend = job, backend_named(backend)
        self._source = job.open()
        self._executable: Executable | None = None
        self._shapes: list[Shape] = []
        self._frozen: dict[str, bytes] = {}
        self._has_state = False
        self._watched: list[str] = []
        self._last: list[Array] = []

    def _build(self, inputs: Mapping[str, Array]) -> Executable:
        graph = read_for(self._source.model, inputs, self._job.constants)
        watch, self._has_state = set(self._job.watch), bool(graph.states)
        exposed = {
            y.label.name: tosa.transpose(y, y.label.perm or range(y.rank))
            for node in graph.nodes
            for y in node.outputs
            if y.label and y.label.name in watch
        }
        self._watched = list(exposed)
        results = [*graph.outputs.values(), *exposed.values()]
        graph = replace(graph, outputs={str(at): y for at, y in enumerate(results)})
        frozen = {name: x for name, x in inputs.items() if name not in graph.inputs}
        self._frozen = {name: x.tobytes() for name, x in frozen.items()}
        key = self._source.recipe({name: x.shape for name, x in inputs.items()}, frozen).key
        digest = hashlib.sha256(repr((key, self._watched)).encode()).hexdigest()
        return self._backend(Recipe(digest, lambda: self._source.to_tosa(graph)), 1)

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        shapes = [x.shape for x in inputs.values()]
        has_new_values = any(inputs[name].tobytes() != x for name, x in self._frozen.items())
        if self._executable is None or shapes != self._shapes or has_new_values:
            support(not self._has_state, "a model with state cannot change its input shapes here")
            self._executable = None  # in case building fails
            self._executable, self._shapes = self._build(inputs), shapes
        executable = self._executable
        results = executable.run([inputs[x.name] for x in executable.signature.inputs])
        count = len(results) - len(self._watched)
        self._last = results[count:]
        return results[:count]

    def watched(self) -> dict[str, Array]:
        return dict(zip(self._watched, self._last))
