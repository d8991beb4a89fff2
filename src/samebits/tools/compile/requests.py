"""From the command line's files, shapes and constants to the models of a library."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from samebits.errors import InputError
from samebits.formats.model import Model
from samebits.inputs.checking import listed, unfrozen_inputs
from samebits.inputs.files import default_shape, parse_constants, parse_shapes
from samebits.ir import Shape
from samebits.loader import Source
from samebits.tools.compile.models import LibraryModel, prepare
from samebits.tools.compile.text import numbered

log = logging.getLogger("samebits")


def requested_models(
    paths: Sequence[Path],
    shapes: Sequence[str] = (),
    constants: Sequence[str] = (),
    numerics: str | None = None,
    trace: bool = False,
) -> list[LibraryModel]:
    """One for each file and set of shapes. An option applies to every model with that input."""
    sources = [Source(path, numerics) for path in paths]
    for argument in (*shapes, *constants):
        if "=" in argument and not any(_meant_for(x.model, [argument]) for x in sources):
            inputs = listed([info for source in sources for info in source.model.inputs])
            raise InputError(f"{argument} names no input. The inputs are {inputs}.")
    wanted = [
        (path.stem, source, fixed)
        for path, source in zip(paths, sources)
        for fixed in _shape_sets(_meant_for(source.model, shapes))
    ]
    models = []
    for name, (_, source, fixed) in zip(numbered(stem for stem, _, _ in wanted), wanted):
        log.info("reading %s", name)
        frozen, sizes = parse_constants(_meant_for(source.model, constants), source.model), {}
        for info in unfrozen_inputs(source.model, fixed, frozen):
            with suppress(InputError):  # reading the model says which shape is missing
                sizes[info.name] = default_shape(info)
        models.append(prepare(name, source, sizes, frozen, trace))
    return models


def _meant_for(model: Model, arguments: Sequence[str]) -> list[str]:
    """The arguments that name an input of the model, and malformed ones, which fail to parse."""
    names = {"", *(info.name for info in model.inputs), *model.aliases}
    return [argument for argument in arguments if argument.rpartition("=")[0] in names]


def _shape_sets(arguments: Sequence[str]) -> list[dict[str, Shape]]:
    """The nth set has the nth shape given for each input. A single shape is in every set."""
    given: defaultdict[str, list[Shape]] = defaultdict(list)
    for argument in arguments:
        ((name, shape),) = parse_shapes([argument]).items()
        given[name].append(shape)
    count = max(map(len, given.values()), default=1)
    for name, found in given.items():
        if len(found) not in (1, count):
            raise InputError(f"input {name!r} has {len(found)} shapes. Give it one, or {count}.")
    return [{name: found[at % len(found)] for name, found in given.items()} for at in range(count)]
