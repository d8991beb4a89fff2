"""The inputs of a comparison: the user's, a data set's, a dump's own, or generated ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.inputs import checking
from samebits.inputs.accepted import accepted
from samebits.inputs.datasets import Data, open_data
from samebits.inputs.files import random_inputs
from samebits.inputs.images import Preprocessing
from samebits.inputs.samples import InputBuilder, Unreadable
from samebits.ir import Array, kind_of
from samebits.runners import RunResult
from samebits.tools.diagnose.capture.dumps.reading import read_inputs
from samebits.tools.diagnose.capture.generated import InputRole, Style
from samebits.tools.diagnose.capture.sides import Feed, ModelRun, RunSpec
from samebits.tools.diagnose.graph import input_mapping
from samebits.tools.diagnose.graph.input_mapping import InputMapping, is_numeric


@dataclass(frozen=True, eq=False)
class Probe:
    """One input for A. `results` keeps what each side gave for it, so that none runs twice."""

    feed: Feed
    name: str
    generated: bool = False
    extreme: bool = False
    results: dict[ModelRun, RunResult] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class InputRequest:
    """What the user said about A's inputs. See `diff`."""

    inputs: Mapping[str, ArrayLike] | None = None
    data: Data | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    constants: Mapping[str, ArrayLike] = field(default_factory=dict)
    steps: int | None = None


class TestInput:
    """`feed` has an array for each input of A, including those `frozen` into constants."""

    def __init__(self, specs: Sequence[RunSpec], request: InputRequest):
        file, self._model = specs[0].source.model, specs[0].interface
        self.steps = request.steps
        self.frozen = checking.checked_constants(file, request.constants)
        kept = {*self.frozen, *(x.input for x in specs[0].feedback)}
        self._free = checking.unfrozen_inputs(file, request.shapes, kept)
        self._builder = InputBuilder(file, self._free, request.preprocessing)
        self.dataset = None if request.data is None else open_data(request.data, file.input_names)
        self.unreadable: dict[int, Unreadable] = {}
        self.notes: list[str] = []
        dumped = next((spec for spec in specs if spec.dump), None)
        self.is_generated = request.inputs is None and dumped is None and self.dataset is None
        if self.dataset:
            if (first := next(self.data_probes(), None)) is None:
                raise min(self.unreadable.values()).no_sample_error()
            self.feed = dict(first.feed)
            notices = [*self.dataset.notices, *self._builder.notices(self.dataset.samples())]
            self.notes += (notice[0].upper() + notice[1:] for notice in notices)
        elif request.inputs is not None:
            self.feed = self._completed(checking.by_input_name(file, request.inputs))
        elif dumped:
            self.feed = self._completed(self._from_dump(dumped, specs[0]))
        else:
            self.feed = self._completed(random_inputs(checking.sharing_sizes(file, self._free)))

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
        feed, doubts = read_inputs(dump, dumped.source, free, frozen, dumped.dump_form)
        self.notes += doubts
        if is_first:
            return feed
        mappings = input_mapping.input_mappings(model, self._model, feed, ())
        return input_mapping.map_inputs(mappings[0], feed) if mappings else {}

    def data_probes(self) -> Iterator[Probe]:
        """Each sample of the data set that can be used. The others are added to `unreadable`."""
        for sample in self.dataset.samples() if self.dataset else ():
            try:
                yield Probe(self._completed(self._builder(sample)), sample.name)
            except InputError as error:
                self.unreadable[sample.index] = Unreadable.of(sample, error)


class InputGenerator:
    """Makes inputs with the shapes of `like`, which suit both sides."""

    def __init__(self, a: ModelRun, b: ModelRun, matches: InputMapping, like: Feed):
        self._a, self._like = a, like
        self._matches = {match.a.name: match for match in matches}
        self.roles: dict[str, InputRole] = {}
        for info in a.spec.interface.inputs:
            match = self._matches.get(info.name)
            names = (a, info.name), (b, match.b.name if match else info.name)
            uses = [(side.network, name) for side, name in names if side.network]
            # An input that is frozen, or that decides a shape, is part of the graph that was read.
            is_free = all(name in network.graph.inputs for network, name in uses)
            if is_free and info.name not in a.frozen and kind_of(info.dtype) in "biuf":
                self.roles[info.name] = InputRole.of(info, like[info.name].shape, uses)
        self._seed = 0

    def probes(self, styles: Iterable[Style]) -> list[Probe]:
        return [Probe(self.feed(x), f"generated {x.name}", True, x.extreme) for x in styles]

    def blended(self, style: Style, share: float) -> Probe:
        """`like`, with this share of generated data mixed into its measurements."""
        feed, other = dict(self._like), self.feed(style)
        for name, role in self.roles.items():
            if is_numeric(role.info) and not (role.is_mask or role.indices):
                mixed = (1 - share) * feed[name] + share * other[name]
                feed[name] = np.asarray(mixed, role.info.dtype)
        return Probe(feed, f"your input mixed with {style.name}", generated=True)

    def feed(self, style: Style) -> dict[str, Array]:
        self._seed += 1
        feed, rng = dict(self._like), np.random.default_rng(self._seed)
        has_ids = any(role.indices for role in self.roles.values())
        for name, role in self.roles.items():
            x, match = role.draw(style, rng, has_ids), self._matches.get(name)
            feed[name] = match.reversed(match(x)) if match and match.b.quantization else x
        network = self._a.network
        return accepted(network.checked, network.profile, feed, self._seed) if network else feed
