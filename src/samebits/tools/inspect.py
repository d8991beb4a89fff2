"""The facts about a model that `samebits inspect` reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from samebits.codegen.cpu.isa import GENERIC
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.portable import multiply_adds
from samebits.codegen.program import build_program
from samebits.errors import UnsupportedError
from samebits.formats.model import Model
from samebits.formats.tosa.export import export_module
from samebits.formats.tosa.reader import TosaModel
from samebits.formats.tosa.validator import Requirements, validate
from samebits.ir import Graph
from samebits.ir.regions import all_nodes


@dataclass(frozen=True)
class Costs:
    """`macs` counts each region once. The sizes are bytes, for portable code."""

    macs: int
    kernels: int
    weights: int
    arena: int
    state: int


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


def tosa_requirements(model: Model, lowered: Graph) -> Requirements | UnsupportedError:
    """What a TOSA file needs, or what the model's export would need, or why it has none."""
    if isinstance(model, TosaModel):
        return model.requirements
    try:
        return validate(export_module(lowered))
    except UnsupportedError as error:
        return error
