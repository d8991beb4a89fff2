"""The facts about a model that `samebits inspect` reports."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from samebits import tosa
from samebits.codegen.cpu.isa import GENERIC
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.operators.plain import multiply_adds
from samebits.codegen.program import build_program
from samebits.errors import SamebitsError, UnsupportedError
from samebits.formats.model import Model
from samebits.formats.tosa.export import export_module
from samebits.formats.tosa.reader import TosaModel
from samebits.formats.tosa.validator import Requirements, validate
from samebits.formats.writing.sizes import Conditions
from samebits.ir import Array, Graph, TensorInfo
from samebits.ir.regions import all_nodes
from samebits.ir.sizes import polynomial_of, varies
from samebits.tools.convert.free_sizes import FreeSizes, free_dimensions, is_batch

_FIRST_HINT, _HINT_STEP = 64, 32  # image models often need multiples of 32


@dataclass(frozen=True)
class Costs:
    """`macs` counts each region once. The sizes are bytes, for portable code."""

    macs: int
    kernels: int
    weights: int
    arena: int
    state: int


@dataclass(frozen=True)
class OutputSizes:
    """Each output's shape in the inputs' sizes, where none is 0 and `conditions` hold."""

    shapes: Mapping[str, tuple[int | str, ...]]
    conditions: Sequence[str]


def by_frequency(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


def operator_counts(graph: Graph) -> dict[str, int]:
    return by_frequency(node.op.name for node in all_nodes(graph))


def costs(lowered: Graph) -> Costs:
    program = build_program(lowered, CpuTarget(GENERIC))
    macs = sum(map(multiply_adds, all_nodes(lowered)))
    return Costs(
        macs, len(program.launches), program.weights.size, program.arena_size, program.state.size
    )


def output_sizes(
    model: Model,
    inputs: Sequence[TensorInfo],
    shapes: Mapping[str, Sequence[int]],
    constants: Mapping[str, Array],
) -> OutputSizes | None:
    """None if no size is free, or if the model takes none of the sizes that are tried."""
    dimensions = free_dimensions(model, inputs, shapes)
    if not dimensions or any(info.shape is None for info in inputs):
        return None
    for lengths in _trial_lengths(sum(not is_batch(axes) for axes in dimensions.values())):
        trial = {info.name: list(info.shape or ()) for info in inputs}
        for axes in dimensions.values():
            length = 1 if is_batch(axes) else lengths.pop(0)
            for name, axis in axes:
                trial[name][axis] = length
        if any(isinstance(size, str) for shape in trial.values() for size in shape):
            return None  # --shape has fixed it in another input only
        nominal = {name: tuple(map(int, shape)) for name, shape in trial.items()}
        with contextlib.suppress(SamebitsError):
            return _output_sizes(FreeSizes(model, constants, nominal, dimensions))
    return None


def _trial_lengths(count: int) -> Iterator[list[int]]:
    """Unlike ones first, so that none is equated by chance."""
    unlike = [_FIRST_HINT + _HINT_STEP * at for at in range(count)]
    yield unlike.copy()
    yield [_FIRST_HINT] * count
    for at in range(count) if 3 <= count <= 4 else ():  # a decoder's mask also covers its cache
        yield [*unlike[:at], unlike[0] + unlike[1], *unlike[at:-1]]


def _output_sizes(free: FreeSizes) -> OutputSizes:
    with tosa.in_any_form():
        outputs = free.read().outputs
    shapes = {
        name: tuple(_expression(size) if varies(size) else int(size) for size in y.shape)
        for name, y in outputs.items()
    }
    return OutputSizes(shapes, Conditions.of(free.symbols, outputs=()).texts())


def _expression(size: int) -> str:
    """Without the brackets around a lone quotient."""
    text = str(size)
    is_lone = sum(map(len, polynomial_of(size).terms)) == len(polynomial_of(size).terms) == 1
    return text[1:-1] if is_lone and " // " in text and text[0] + text[-1] == "()" else text


def tosa_requirements(model: Model, lowered: Graph) -> Requirements | UnsupportedError:
    """What a TOSA file needs, or what the model's export would need, or why it has none."""
    if isinstance(model, TosaModel):
        return model.requirements
    try:
        return validate(export_module(lowered))
    except UnsupportedError as error:
        return error
