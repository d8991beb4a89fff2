"""The input of a comparison: the user's, a dump's own, or random data that suits both sides."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from samebits import layers
from samebits.errors import InputError
from samebits.inputs.accepted import accepted, check_given
from samebits.inputs.checking import (
    by_input_name,
    checked_constants,
    checked_value,
    listed,
    unfrozen_inputs,
)
from samebits.inputs.files import default_shape, random_inputs
from samebits.ir import Array, TensorInfo
from samebits.layers import UNBOUNDED, Bounds
from samebits.layers.lstm import Lstm
from samebits.tools.diagnose.capture.sides import Feed, Side, Subject
from samebits.tools.diagnose.graph import input_mapping as wiring
from samebits.tools.diagnose.graph.dequantized import limits_of, to_stored
from samebits.tools.diagnose.graph.input_mapping import Wiring, is_numeric, tensor_type
from samebits.tools.diagnose.graph.subgraphs import Network

_STATEFUL_STEPS = 8


class Stimulus:
    """`feed` has a value for every input of the first subject, in its order, `frozen` or not."""

    def __init__(
        self,
        subjects: Sequence[Subject],
        inputs: Mapping[str, ArrayLike] | None,
        shapes: Mapping[str, Sequence[int]],
        constants: Mapping[str, ArrayLike],
    ):
        self._model = model = subjects[0].source.model
        self.frozen = checked_constants(model, constants)
        self._free = unfrozen_inputs(model, shapes, self.frozen)
        dumped = next((subject for subject in subjects if subject.dump), None)
        self.is_random = inputs is None and dumped is None
        self.notes = ["No input was given, so this used seeded random data."] * self.is_random
        if inputs is not None:
            self.feed = self._completed(by_input_name(model, inputs))
        elif dumped:
            self.feed = self._completed(self._from_dump(dumped, subjects[0]))
        else:
            self.feed = self._completed(random_inputs(self._free))

    def _completed(self, given: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if missing := [info for info in self._free if info.name not in given]:
            raise InputError(f"no value was given for {listed(missing)}. Pass every input.")
        arrays = {x.name: checked_value(self._model, x, given[x.name]) for x in self._free}
        return {info.name: (arrays | self.frozen)[info.name] for info in self._model.inputs}

    def _from_dump(self, dumped: Subject, first: Subject) -> Feed:
        dump, model = dumped.open_dump(), dumped.source.model
        is_first = dumped.source.content == first.source.content
        free = self._free if is_first else unfrozen_inputs(model, {}, self.frozen)
        if missing := [info for info in free if info.name not in dump.files]:
            raise InputError(
                f"{dumped.dump} lacks {listed(missing)}. Add what the device was given to the "
                "dump, or pass it with --input."
            )
        types = {info.name: tensor_type(info, default_shape(info)) for info in free}
        feed = {name: x.reshape(types[name].shape) for name, x in dump.read(types).items()}
        if is_first:
            return feed
        ways = wiring.wirings(model, self._model, feed, ())
        return wiring.through(ways[0], feed) if ways else {}

    def runs(self, a: Side, b: Side, wires: Wiring) -> list[Feed]:
        """A's input for each run. Random data is made to fit the scales of both sides."""
        count = 1 if a.subject.dump or b.subject.dump else max(map(_runs_needed, (a, b)))
        if not self.is_random:
            if a.network:
                check_given(a.network.checked, a.network.profile, self.feed)
            return [self.feed] * count
        return [self._random(a, b, wires, seed) for seed in range(count)]

    def _random(self, a: Side, b: Side, wires: Wiring, seed: int) -> Feed:
        feed = self._completed(random_inputs(self._free, seed))
        for position, info in enumerate(self._model.inputs):
            if info.name in self.frozen:
                continue
            wire = next((wire for wire in wires if wire.a.name == info.name), None)
            theirs = _input_range(b.network, wire.b.name) if wire else UNBOUNDED
            bounds = _input_range(a.network, info.name).then(theirs)
            x = _within(feed[info.name], info, bounds, 1000 * seed + position)
            feed[info.name] = wire.reversed(wire(x)) if wire and wire.b.quantization else x
        return accepted(a.network.checked, a.network.profile, feed, seed) if a.network else feed


def _runs_needed(side: Side) -> int:
    """A fault in how state is used cannot show in the first step, which a long sequence is past."""
    states = side.network.graph.states if side.network else ()
    steps = [x.update.operands[0].shape[0] if isinstance(x.update.op, Lstm) else 1 for x in states]
    return math.ceil(_STATEFUL_STEPS / min(steps)) if steps else 1


def _input_range(network: Network | None, name: str) -> Bounds:
    """The real numbers that an input can hold, or that the model quantises it to at once."""
    value = network and network.graph.inputs.get(name)
    while network and value:
        if value.quantization:
            return limits_of(value.type)
        readers = network.readers[value]
        if not readers or not (readers[0].is_view or isinstance(readers[0].op, layers.Quantize)):
            break
        value = readers[0].node.output
    return UNBOUNDED


def _within(x: Array, info: TensorInfo, bounds: Bounds, seed: int) -> Array:
    """Random data in the place of `x`, which neither side will saturate."""
    if not bounds.low < bounds.high or bounds == UNBOUNDED or not is_numeric(info):
        return x
    if info.quantization is None and info.dtype.kind != "f":
        return x
    real = np.random.default_rng(seed).uniform(*bounds, x.shape).astype(np.float32)
    return to_stored(real, tensor_type(info, x.shape))
