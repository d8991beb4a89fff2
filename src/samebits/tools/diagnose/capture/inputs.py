"""The test input of a comparison: the user's, a dump's own, or random data for both sides."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from samebits import layers
from samebits.errors import InputError
from samebits.inputs import checking
from samebits.inputs.accepted import accepted, check_given
from samebits.inputs.files import random_inputs
from samebits.ir import Array, TensorInfo
from samebits.layers import UNBOUNDED, Bounds
from samebits.layers.lstm import Lstm
from samebits.tools.diagnose.capture.dumps.recognition import read_inputs
from samebits.tools.diagnose.capture.sides import Feed, ModelRun, RunSpec
from samebits.tools.diagnose.graph import input_mapping
from samebits.tools.diagnose.graph.dequantized import limits_of, quantize
from samebits.tools.diagnose.graph.input_mapping import InputMapping, is_numeric, tensor_type
from samebits.tools.diagnose.graph.subgraphs import EditableNetwork

_TIME_STEPS = 8


class TestInput:
    """`feed` has an array for each input of A, including those `frozen` into constants."""

    def __init__(
        self,
        specs: Sequence[RunSpec],
        inputs: Mapping[str, ArrayLike] | None,
        shapes: Mapping[str, Sequence[int]],
        constants: Mapping[str, ArrayLike],
    ):
        self._model = model = specs[0].source.model
        self.frozen = checking.checked_constants(model, constants)
        self._free = checking.unfrozen_inputs(model, shapes, self.frozen)
        dumped = next((spec for spec in specs if spec.dump), None)
        self.is_random = inputs is None and dumped is None
        self.notes = ["No input was given, so this used seeded random data."] * self.is_random
        if inputs is not None:
            self.feed = self._completed(checking.by_input_name(model, inputs))
        elif dumped:
            self.feed = self._completed(self._from_dump(dumped, specs[0]))
        else:
            self.feed = self._completed(random_inputs(self._free))

    def _completed(self, given: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if missing := [info for info in self._free if info.name not in given]:
            names = checking.listed(missing)
            raise InputError(f"no value was given for {names}. Pass every input.")
        arrays = {x.name: checking.checked_value(self._model, x, given[x.name]) for x in self._free}
        return {info.name: (arrays | self.frozen)[info.name] for info in self._model.inputs}

    def _from_dump(self, dumped: RunSpec, first: RunSpec) -> Feed:
        dump, model = dumped.open_dump(), dumped.source.model
        is_first = dumped.source.content == first.source.content
        free = self._free if is_first else checking.unfrozen_inputs(model, {}, self.frozen)
        if missing := [info for info in free if info.name not in dump.files]:
            raise InputError(
                f"{dumped.dump} lacks {checking.listed(missing)}. Add what the device was given "
                "to the dump, or pass it with --input."
            )
        frozen = {x.name: self.frozen[x.name] for x in model.inputs if x.name in self.frozen}
        feed = read_inputs(dump, dumped.source, free, frozen, dumped.dump_form)
        if is_first:
            return feed
        mappings = input_mapping.input_mappings(model, self._model, feed, ())
        return input_mapping.map_inputs(mappings[0], feed) if mappings else {}

    def feeds(self, a: ModelRun, b: ModelRun, matches: InputMapping) -> list[Feed]:
        """A's input for each run: several if a model has state. Random data fits both sides."""
        count = 1 if a.spec.dump or b.spec.dump else max(map(_feeds_needed, (a, b)))
        if not self.is_random:
            if a.network:
                check_given(a.network.checked, a.network.profile, self.feed)
            return [self.feed] * count
        return [self._random(a, b, matches, seed) for seed in range(count)]

    def _random(self, a: ModelRun, b: ModelRun, matches: InputMapping, seed: int) -> Feed:
        feed = self._completed(random_inputs(self._free, seed))
        for position, info in enumerate(self._model.inputs):
            if info.name in self.frozen:
                continue
            match = next((match for match in matches if match.a.name == info.name), None)
            theirs = _input_range(b.network, match.b.name) if match else UNBOUNDED
            bounds = _input_range(a.network, info.name).then(theirs)
            x = _within(feed[info.name], info, bounds, 1000 * seed + position)
            feed[info.name] = match.reversed(match(x)) if match and match.b.quantization else x
        return accepted(a.network.checked, a.network.profile, feed, seed) if a.network else feed


def _feeds_needed(side: ModelRun) -> int:
    """How many runs take a stateful model through `_TIME_STEPS` time steps.

    A fault in how state is used cannot show in the first one. An LSTM does several in one run.
    """
    updates = [state.update for state in side.network.graph.states] if side.network else []
    lengths = [x.operands[0].shape[0] if isinstance(x.op, Lstm) else 1 for x in updates]
    return math.ceil(_TIME_STEPS / min(lengths)) if lengths else 1


def _input_range(network: EditableNetwork | None, name: str) -> Bounds:
    """The range of a quantised input, or of the type that a float one is first quantised to."""
    value = network and network.graph.inputs.get(name)
    while network and value:
        if value.quantization:
            return limits_of(value.type)
        readers = network.readers[value]
        if not readers or not (readers[0].is_view or isinstance(readers[0].op, layers.Quantize)):
            break
        value = readers[0].output
    return UNBOUNDED


def _within(x: Array, info: TensorInfo, bounds: Bounds, seed: int) -> Array:
    """Random data like `x`, but inside `bounds`, so that neither side saturates it."""
    if not bounds.low < bounds.high or bounds == UNBOUNDED or not is_numeric(info):
        return x
    if info.quantization is None and info.dtype.kind != "f":
        return x
    values = np.random.default_rng(seed).uniform(*bounds, x.shape).astype(np.float32)
    return quantize(values, tensor_type(info, x.shape))
