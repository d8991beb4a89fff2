"""The inputs of a comparison: the user's, a data set's, a dump's own, or generated ones."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.formats.interface import ModelInterface
from samebits.inputs import checking
from samebits.inputs.accepted import accepted
from samebits.inputs.datasets import Data, open_data
from samebits.inputs.files import random_inputs
from samebits.inputs.images import Preprocessing
from samebits.inputs.samples import (
    InputBuilder,
    Unreadable,
    advising_image_size,
    sharing_image_size,
)
from samebits.ir import Array, Shape, kind_of
from samebits.runners import RunResult
from samebits.tools.diagnose.capture.dumps.reading import read_inputs
from samebits.tools.diagnose.capture.generated import Distribution, InputRole
from samebits.tools.diagnose.capture.sides import Feed, RunSpec, Side
from samebits.tools.diagnose.capture.sizes import OTHER_SIZES, any_shapes, guessed_shapes
from samebits.tools.diagnose.graph.input_mapping import (
    InputMapping,
    input_mappings,
    is_numeric,
    map_inputs,
    shapes_of,
)
from samebits.tools.diagnose.report.text import capitalized


@dataclass(frozen=True, eq=False)
class TestInput:
    """One input for A. `results` keeps what each side gave for it, so that none runs twice."""

    feed: Feed
    name: str
    generated: bool = False
    extreme: bool = False
    results: dict[Side, RunResult] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class InputRequest:
    """What the user said about A's inputs. See `diff`."""

    inputs: Mapping[str, ArrayLike] | None = None
    data: Data | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    constants: Mapping[str, ArrayLike] = field(default_factory=dict)
    steps: int | None = None


class InputSource:
    """Where A's inputs come from.

    Attributes:
        feed: an array for each input of A, including those `frozen` into constants.
        guessed: the shapes in it that neither the files nor the user gave.
    """

    def __init__(self, specs: Sequence[RunSpec], request: InputRequest):
        file, self._model = specs[0].source.model, specs[0].interface
        self.steps, self._shapes = request.steps, request.shapes
        self.guessed: dict[str, Shape] = {}
        self.frozen = checking.checked_constants(file, request.constants)
        self._file, self._kept = file, {*self.frozen, *(x.input for x in specs[0].feedback)}
        self._free = checking.unfrozen_inputs(file, request.shapes, self._kept)
        files = [spec.source.model for spec in specs[1:]]
        sides = (file, self._free), *((x, x.inputs) for x in files)
        builders = [InputBuilder(*side, request.preprocessing) for side in sides]
        self._builder = sharing_image_size(builders, request.shapes)[0]
        self.dataset = None if request.data is None else open_data(request.data, file.input_names)
        self.unreadable: dict[int, Unreadable] = {}
        self.notes: list[str] = []
        dumped = next((spec for spec in specs if spec.dump), None)
        self.is_generated = request.inputs is None and dumped is None and self.dataset is None
        if self.dataset:
            self._builder.warn_of_large_images(self.dataset.samples())
            if (first := next(self.data_inputs(), None)) is None:
                raise min(self.unreadable.values()).no_sample_error()
            self.feed = dict(first.feed)
            notices = [*self.dataset.notices, *self._builder.notices(self.dataset.samples())]
            self.notes += map(capitalized, notices)
        elif request.inputs is not None:
            self.feed = self._completed(checking.by_input_name(file, request.inputs))
        elif dumped:
            self.feed = self._completed(self._from_dump(dumped, specs[0]))
        else:
            shapes = self._shapes_for(specs[-1].interface)
            self.feed, self.guessed = self._random(shapes), guessed_shapes(file, self._free, shapes)

    def _shapes_for(self, other: ModelInterface) -> dict[str, Shape]:
        """Shapes for A's inputs. If the `other` model does not take those, it gives the sizes."""
        shapes = any_shapes(self._file, self._shapes, self._kept)
        theirs, free = any_shapes(other, {}, ()), copy.copy(self._model)
        free.inputs = self._free
        if len(shapes) < len(free.inputs) or len(theirs) < len(other.inputs):  # a rank is unknown
            return shapes
        if input_mappings(self._model, other, shapes | shapes_of(self.frozen), self.frozen):
            return shapes
        mappings = input_mappings(other, free, theirs, theirs)
        return {x.b.name: x.layout.b_shape for x in mappings[0]} if mappings else shapes

    def _random(self, shapes: Mapping[str, Shape]) -> dict[str, Array]:
        inputs = [replace(x, shape=shapes.get(x.name, x.shape)) for x in self._free]
        return self._completed(random_inputs(inputs))

    def at_other_sizes(self) -> Iterator[InputSource]:
        """Generated inputs with another batch, and with other lengths, where those are free."""
        first = any_shapes(self._file, self._shapes, self._kept)
        for sizes in OTHER_SIZES if self.is_generated else ():
            shapes = any_shapes(self._file, self._shapes, self._kept, sizes)
            # An axis that these `sizes` leave alone keeps what it has, which may be B's size.
            shapes = {
                name: tuple(
                    now if new == old else new
                    for now, old, new in zip(self.feed[name].shape, first[name], shape)
                )
                for name, shape in shapes.items()
            }
            if any(shape != self.feed[name].shape for name, shape in shapes.items()):
                other = copy.copy(self)
                other.feed = self._random(shapes)
                yield other

    def _completed(self, given: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if missing := [info for info in self._free if info.name not in given]:
            names = checking.listed(missing)
            raise InputError(f"no value was given for {names}. Pass every input.")
        arrays = {x.name: checking.checked_value(self._model, x, given[x.name]) for x in self._free}
        return {info.name: (arrays | self.frozen)[info.name] for info in self._model.inputs}

    def _from_dump(self, dumped: RunSpec, first: RunSpec) -> Feed:
        dump, model = dumped.open_dump(), dumped.source.model
        is_first = dumped.has_file_of(first)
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
        mappings = input_mappings(model, self._model, shapes_of(feed), ())
        return map_inputs(mappings[0], feed) if mappings else {}

    @property
    def keeps_image_sizes(self) -> bool:
        first = self.dataset.samples({0}) if self.dataset else ()
        return any(map(self._builder.keeps_size_of, first))

    def advising_image_size(self) -> AbstractContextManager[None]:
        return advising_image_size(self._builder, self.dataset.samples() if self.dataset else ())

    def data_inputs(self) -> Iterator[TestInput]:
        """Each sample of the data set that can be used. The others are added to `unreadable`."""
        for sample in self.dataset.samples() if self.dataset else ():
            try:
                yield TestInput(self._completed(self._builder(sample)), sample.name)
            except InputError as error:
                self.unreadable[sample.index] = Unreadable.of(sample, error)


class InputGenerator:
    """Makes inputs with the shapes of `like`, which suit both sides."""

    def __init__(self, a: Side, b: Side, matches: InputMapping, like: Feed):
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

    def drawn(self, distributions: Iterable[Distribution]) -> list[TestInput]:
        return [
            TestInput(self.feed(x), f"generated {x.name}", True, x.extreme) for x in distributions
        ]

    def blended(self, distribution: Distribution, share: float) -> TestInput:
        """`like`, with this share of generated data mixed into its measurements."""
        feed, other = dict(self._like), self.feed(distribution)
        for name, role in self.roles.items():
            if is_numeric(role.info) and not (role.is_mask or role.indices):
                mixed = (1 - share) * feed[name] + share * other[name]
                feed[name] = np.asarray(mixed, role.info.dtype)
        return TestInput(feed, f"your input mixed with {distribution.name}", generated=True)

    def feed(self, distribution: Distribution) -> dict[str, Array]:
        self._seed += 1
        feed, rng = dict(self._like), np.random.default_rng(self._seed)
        has_ids = any(role.indices for role in self.roles.values())
        for name, role in self.roles.items():
            x, match = role.draw(distribution, rng, has_ids), self._matches.get(name)
            feed[name] = match.reversed(match(x)) if match and match.b.quantization else x
        network = self._a.network
        return accepted(network.checked, network.profile, feed, self._seed) if network else feed
