"""From the command line's files, shapes and constants to the models of a library."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from samebits.errors import InputError, UnsupportedError
from samebits.formats.model import Model
from samebits.formats.ops.operands import NeedsValuesError
from samebits.formats.refusals import NeedsSessionError
from samebits.inputs.checking import by_input_name, listed, unfrozen_inputs
from samebits.inputs.files import default_shape, parse_constants, parse_shapes
from samebits.inputs.state import StatePair, names_input, parse_state, state_pairs
from samebits.ir import Array, Shape
from samebits.ir.types import MAX_ELEMENTS
from samebits.loader import Source
from samebits.progress import activity
from samebits.tools.compile.models import (
    LibraryModel,
    prepare,
    prepare_ranged,
    prepare_staged,
    prepare_stateful,
)
from samebits.tools.compile.ranges import RangedModel, RangedShape, at_end
from samebits.tools.compile.signatures import among, entries, unless_refused, with_obstacles
from samebits.tools.compile.state import StatefulModel, library_state
from samebits.tools.compile.text import numbered


def requested_models(
    paths: Sequence[Path],
    shapes: Sequence[str] = (),
    constants: Sequence[str] = (),
    numerics: str | None = None,
    trace: bool = False,
    state: Sequence[str] = (),
    signatures: Sequence[str] = (),
    floats: str | None = None,
) -> list[LibraryModel]:
    """One for each signature and set of shapes. An option applies to all that have its input."""
    graphs = entries(paths, [Source(path, numerics, floats) for path in paths], signatures)
    sources = [x.source for x in graphs]
    for argument in (*shapes, *constants):
        if "=" in argument and not any(_meant_for(x.model, [argument]) for x in sources):
            inputs = listed([info for source in sources for info in source.model.inputs])
            raise InputError(f"{argument} names no input. The inputs are {inputs}.")
    pairs = _pairs_for(sources, parse_state(state), constants)
    wanted = [
        (x, fixed) for x in graphs for fixed in _shape_sets(_meant_for(x.source.model, shapes))
    ]
    names, models = numbered(x.name for x, _ in wanted), dict[str, LibraryModel]()
    # How a first graph is read depends on whether others are compiled, so those come before it.
    for name, (entry, fixed) in sorted(zip(names, wanted), key=lambda x: x[1][0].is_first):
        source = among(entry.source, list(models.values())) if entry.is_first else entry.source
        with activity(f"preparing {name}"), unless_refused(name, entry.optional):
            frozen = parse_constants(_meant_for(source.model, constants), source.model)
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
    for info in unfrozen_inputs(source.model, at_end(fixed, 0), frozen):
        with suppress(InputError):  # reading the model says which shape is missing
            sizes[info.name] = default_shape(info)
    return _with_fixed_inputs(name, source, sizes, frozen, trace)


def _pairs_for(
    sources: Sequence[Source], state: Mapping[str, str], constants: Sequence[str]
) -> dict[Source, list[StatePair]]:
    """A pair that no model has is an error, which the first model explains."""
    found = {x: {key: y for key, y in state.items() if names_input(x.model, key)} for x in sources}
    found[sources[0]] |= {
        key: y for key, y in state.items() if not any(key in x for x in found.values())
    }
    frozen = {argument.rpartition("=")[0] for argument in constants}
    return {source: state_pairs(source.model, own, frozen) for source, own in found.items()}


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


def _parse_shape(argument: str) -> tuple[str, RangedShape]:
    """`NAME=1x1..512`, where any size may be a range."""
    name, equals, text = argument.rpartition("=")
    if ".." not in text:
        return parse_shapes([argument]).popitem()
    ends = [re.fullmatch(r" *(\d+)(?:\.\.(\d+))? *", x) for x in re.split("[xX,]", text)]
    ranges = [range(int(x[1]), int(x[2] or x[1]) + 1) if x else range(0) for x in ends]
    if not (name and equals and all(x and x.stop <= MAX_ELEMENTS + 1 for x in ranges)):
        raise InputError(
            f"cannot read --shape {argument}. Write it as NAME=1x1..512, with the lowest size "
            f"first and none over {MAX_ELEMENTS:,}."
        )
    return name, tuple(x if len(x) > 1 else x.start for x in ranges)


def _meant_for(model: Model, arguments: Sequence[str]) -> list[str]:
    """The arguments that name an input of the model, and malformed ones, which fail to parse."""
    names = {"", *(info.name for info in model.inputs), *model.aliases}
    return [argument for argument in arguments if argument.rpartition("=")[0] in names]


def _shape_sets(arguments: Sequence[str]) -> list[dict[str, RangedShape]]:
    """The nth set has the nth shape given for each input. A single shape is in every set."""
    given: defaultdict[str, list[RangedShape]] = defaultdict(list)
    for argument in arguments:
        name, shape = _parse_shape(argument)
        given[name].append(shape)
    count = max(map(len, given.values()), default=1)
    for name, found in given.items():
        if len(found) not in (1, count):
            raise InputError(f"input {name!r} has {len(found)} shapes. Give it one, or {count}.")
    return [{name: found[at % len(found)] for name, found in given.items()} for at in range(count)]
