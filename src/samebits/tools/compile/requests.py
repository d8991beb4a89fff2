"""From the models, shapes and constants that were asked for, to the models of a library."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import InputError, UnsupportedError
from samebits.formats.model import Model
from samebits.formats.ops.operands import NeedsValuesError
from samebits.formats.refusals import NeedsSessionError
from samebits.inputs.checking import (
    by_input_name,
    checked_constants,
    listed,
    sharing_sizes,
    unfrozen_inputs,
)
from samebits.inputs.files import default_shape
from samebits.inputs.state import StatePair, state_pairs_of
from samebits.ir import Array, Shape
from samebits.ir.types import MAX_ELEMENTS
from samebits.loader import Source
from samebits.progress import activity
from samebits.tools.compile.covering import RangedShape, at_end
from samebits.tools.compile.models import (
    LibraryModel,
    prepare,
    prepare_ranged,
    prepare_staged,
    prepare_stateful,
)
from samebits.tools.compile.ranges import RangedModel
from samebits.tools.compile.signatures import among, entries, unless_refused, with_obstacles
from samebits.tools.compile.state import StatefulModel, library_state
from samebits.tools.compile.text import numbered

T = TypeVar("T")
RequestedShape = Sequence[int | range]
RequestedShapes = Mapping[str, RequestedShape | Sequence[RequestedShape]]
"""For some inputs by name, one shape or a list of shapes."""


def requested_models(
    files: Sequence[Source],
    shapes: RequestedShapes,
    constants: Mapping[str, ArrayLike],
    state: Mapping[str, str],
    signatures: Sequence[str] = (),
    trace: bool = False,
) -> list[LibraryModel]:
    """One for each signature and set of shapes. An option applies to all that have its input."""
    graphs = entries(files, signatures)
    sources = [x.source for x in graphs]
    for name in (*shapes, *constants):
        if not any(name in source.model.input_names for source in sources):
            inputs = listed([info for source in sources for info in source.model.inputs])
            raise InputError(f"{name!r} names no input. The inputs are {inputs}.")
    pairs = dict(zip(sources, state_pairs_of([x.model for x in sources], state, constants)))
    wanted = [
        (x, fixed) for x in graphs for fixed in _shape_sets(_meant_for(x.source.model, shapes))
    ]
    names, models = numbered(x.name for x, _ in wanted), dict[str, LibraryModel]()
    # How a first graph is read depends on whether others are compiled, so those come before it.
    for name, (entry, fixed) in sorted(zip(names, wanted), key=lambda x: x[1][0].is_first):
        source = among(entry.source, list(models.values())) if entry.is_first else entry.source
        with activity(f"preparing {name}"), unless_refused(name, entry.optional):
            frozen = checked_constants(source.model, _meant_for(source.model, constants))
            model = _prepared(name, source, pairs[entry.source], fixed, frozen, trace)
            models[name] = model.read_from(source, frozen)
    return list(with_obstacles([models[name] for name in names if name in models]))


def _prepared(
    name: str,
    source: Source,
    pairs: Sequence[StatePair],
    fixed: Mapping[str, RangedShape],
    frozen: Mapping[str, Array],
    trace: bool,
) -> LibraryModel:
    if pairs:
        return _with_state(name, source, pairs, fixed, frozen, trace)
    if any(isinstance(size, range) for shape in fixed.values() for size in shape):
        if trace:
            raise InputError("--trace does not take ranges. Trace one fixed --shape.")
        try:
            ranged = RangedModel(source, _completed(source.model, fixed, frozen), frozen)
        except NeedsSessionError:
            raise InputError(
                f"the data decides a size in {name}, so its inputs take no ranges. "
                "Repeat --shape for each size."
            ) from None
        return prepare_ranged(name, ranged)
    sizes = {}
    free = unfrozen_inputs(source.model, at_end(fixed, 0), frozen)
    for info in sharing_sizes(source.model, free):
        with suppress(InputError):  # reading the model says which shape is missing
            sizes[info.name] = default_shape(info)
    return _with_fixed_inputs(name, source, sizes, frozen, trace)


def _with_fixed_inputs(
    name: str, source: Source, shapes: Mapping[str, Shape], frozen: Mapping[str, Array], trace: bool
) -> LibraryModel:
    try:
        return prepare(name, source, shapes, frozen, trace)
    except NeedsValuesError:  # of small inputs. Where stages fail, freezing them is the next step
        if source.model.can_be_staged and not trace:
            with suppress(UnsupportedError):
                return prepare_staged(name, source, shapes, frozen)
        raise
    except NeedsSessionError:
        if trace:
            raise InputError(f"the data decides a size in {name}. Leave out --trace.") from None
    return prepare_staged(name, source, shapes, frozen)


def _with_state(
    name: str,
    source: Source,
    pairs: Sequence[StatePair],
    shapes: Mapping[str, RangedShape],
    frozen: Mapping[str, Array],
    trace: bool,
) -> LibraryModel:
    held = {x.name for x, _ in pairs}
    inputs = _completed(source.model, shapes, {*frozen, *held})
    given = {x: shape for x, shape in by_input_name(source.model, shapes).items() if x in held}
    try:
        state = library_state(source, pairs, inputs, given, frozen)
        sizes = {**inputs, **state.shapes}
        if not any(isinstance(size, range) for shape in sizes.values() for size in shape):
            return prepare(name, source, at_end(sizes, 0), frozen, trace, state)
        if trace:
            raise InputError("--trace takes no ranges, and no state that grows. Fix each --shape.")
        return prepare_stateful(name, StatefulModel(source, inputs, frozen, state))
    except NeedsSessionError:
        raise InputError(f"the data decides a size in {name}. Leave out --state.") from None


def _completed(
    model: Model, shapes: Mapping[str, RangedShape], frozen: Container[str]
) -> dict[str, RangedShape]:
    """A shape for each input. An axis that the file names follows a given one of that name."""
    for end in (0, -1):
        unfrozen_inputs(model, at_end(shapes, end), frozen)
    given, found = by_input_name(model, shapes), {}
    pairs = (pair for x in model.inputs for pair in zip(x.shape or (), given.get(x.name, ())))
    named = {name: size for name, size in pairs if isinstance(name, str) and name != "?"}
    for info in (x for x in model.inputs if x.name not in frozen):
        if info.name in given:
            found[info.name] = given[info.name]
            continue
        rest = info.shape and tuple(1 if size in named else size for size in info.shape)
        usual = zip(default_shape(replace(info, shape=rest)), info.shape or ())
        found[info.name] = tuple(named.get(str(name), size) for size, name in usual)
    return found


def _meant_for(model: Model, given: Mapping[str, T]) -> dict[str, T]:
    return {name: item for name, item in given.items() if name in model.input_names}


def _listed_shapes(name: str, given: Any) -> list[RangedShape]:
    """`given` is one shape or a list of them. A range of one size becomes that size."""

    def is_size(size: object) -> bool:
        if isinstance(size, range):
            return size.step == 1 and 0 <= size.start < size.stop <= MAX_ELEMENTS + 1
        return isinstance(size, Integral)

    def is_list(x: object) -> bool:
        return isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.ndim > 0)

    def is_shape(shape: Any) -> bool:
        return is_list(shape) and all(map(is_size, shape))

    def plain(size: int | range) -> int | range:
        return int(size) if not isinstance(size, range) else size if size[1:] else size.start

    shapes = [given] if is_shape(given) or not is_list(given) else given
    if not all(map(is_shape, shapes)):
        raise InputError(
            f"the shape for input {name!r} is {given!r}. Pass one like (1, range(1, 513)), or a "
            f"list of them. A range needs a step of 1, and sizes from 0 to {MAX_ELEMENTS:,}."
        )
    return [tuple(map(plain, shape)) for shape in shapes]


def _shape_sets(shapes: RequestedShapes) -> list[dict[str, RangedShape]]:
    """The nth set has the nth shape given for each input. A single shape is in every set."""
    given = {name: _listed_shapes(name, each) for name, each in shapes.items()}
    count = max(map(len, given.values()), default=1)
    for name, found in given.items():
        if len(found) not in (1, count):
            raise InputError(f"input {name!r} has {len(found)} shapes. Give it one, or {count}.")
    return [{name: found[at % len(found)] for name, found in given.items()} for at in range(count)]
