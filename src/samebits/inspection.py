"""The facts about a model that `samebits inspect` reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from samebits.codegen.cpu.isa import GENERIC
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.portable import multiply_adds
from samebits.codegen.program import build_program
from samebits.ir import Graph, Node
from samebits.ir.regions import regions_of


@dataclass(frozen=True)
class Costs:
    """`macs` counts each region once. The sizes are bytes, for portable code."""

    macs: int
    kernels: int
    weights: int
    arena: int
    state: int


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for region in regions_of(node.op).values():
            yield from all_nodes(region)


def operator_counts(graph: Graph) -> dict[str, int]:
    return dict(Counter(node.op.name for node in all_nodes(graph)).most_common())


def costs(lowered: Graph) -> Costs:
    program = build_program(lowered, CpuTarget(GENERIC))
    macs = sum(map(multiply_adds, all_nodes(lowered)))
    return Costs(
        macs, len(program.launches), program.weights.size, program.arena_size, program.state.size
    )
