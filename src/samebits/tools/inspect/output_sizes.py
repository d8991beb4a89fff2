"""The size of each output, as an expression of the inputs' sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samebits import tosa
from samebits.errors import SamebitsError
from samebits.formats.model import Model
from samebits.formats.writing.sizes import Conditions
from samebits.ir import Array, TensorInfo
from samebits.ir.sizes import polynomial_of, varies
from samebits.tools.convert.free_sizes import FreeSizes, free_dimensions, trial_shapes


@dataclass(frozen=True)
class OutputSizes:
    """Each output's shape in the inputs' sizes, where none is 0 and `conditions` hold."""

    shapes: Mapping[str, tuple[int | str, ...]]
    conditions: Sequence[str]


def output_sizes(
    model: Model,
    inputs: Sequence[TensorInfo],
    shapes: Mapping[str, Sequence[int]],
    constants: Mapping[str, Array],
) -> OutputSizes | None:
    """None if no size is free, or if the model takes none of the sizes that are tried."""
    dimensions = free_dimensions(model, inputs, shapes)
    for nominal in trial_shapes(inputs, dimensions):
        with contextlib.suppress(SamebitsError):
            return _output_sizes(FreeSizes(model, constants, nominal, dimensions))
    return None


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
