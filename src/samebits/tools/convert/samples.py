"""The shapes that a conversion fixes, and the inputs that it is verified on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from samebits import layers
from samebits.formats.model import Model
from samebits.inputs.accepted import accepted, check_given
from samebits.inputs.checking import (
    checked_constants,
    checked_inputs,
    sharing_sizes,
    unfrozen_inputs,
)
from samebits.inputs.files import default_shape, random_inputs
from samebits.ir import Array, Graph, kind_of
from samebits.numerics.profiles import profile_named
from samebits.tools.convert.free_sizes import free_dimensions


class Samples:
    """`shapes` and `constants` are checked against the model, and complete."""

    def __init__(
        self,
        model: Model,
        inputs: Mapping[str, ArrayLike] | None,
        shapes: Mapping[str, Sequence[int]],
        constants: Mapping[str, ArrayLike],
    ):
        self._model = model
        self.constants = checked_constants(model, constants)
        infos = unfrozen_inputs(model, shapes, self.constants)
        self.free_dimensions = free_dimensions(model, infos, shapes)
        self._given = None if inputs is None else checked_inputs(model, infos, inputs)
        if self._given is None:
            self.shapes = {info.name: default_shape(info) for info in sharing_sizes(model, infos)}
        else:
            self.shapes = {name: x.shape for name, x in self._given.items()}
        self._infos = [replace(info, shape=self.shapes[info.name]) for info in infos]

    @property
    def are_random(self) -> bool:
        return self._given is None

    def arrays(self, graph: Graph, positive: bool = False) -> list[dict[str, Array]]:
        """Every input in the model's order, for each run. Two runs test the state too.

        `positive` makes the random floats positive.
        """
        profile = profile_named(self._model.default_numerics)
        if self._given is not None:
            check_given(graph, profile, self._given)
            runs = [self._given] * (2 if graph.states else 1)
        else:
            runs = [random_inputs(self._infos), random_inputs(self._infos, 1) | _full_range(graph)]
            for run in runs if positive else ():
                run |= {
                    name: np.asarray(abs(x)) for name, x in run.items() if kind_of(x.dtype) == "f"
                }
            runs = [accepted(graph, profile, run, seed) for seed, run in enumerate(runs)]
        return [
            {x.name: (run | self.constants)[x.name] for x in self._model.inputs} for run in runs
        ]


def _full_range(graph: Graph) -> dict[str, Array]:
    """Float inputs that the model quantises, spread over the whole range that it expects."""
    generator, arrays = np.random.default_rng(0), {}
    names = {x: name for name, x in graph.inputs.items()}
    for node in graph.nodes:
        x, q = node.inputs[0], node.outputs[0].quantization
        if isinstance(node.op, layers.Quantize) and x in names and q and q.axis is None:
            steps = generator.uniform(q.dtype.min, q.dtype.max, x.shape) - q.zero_point
            arrays[names[x]] = np.asarray(steps * q.scale, x.dtype.numpy)
    return arrays
