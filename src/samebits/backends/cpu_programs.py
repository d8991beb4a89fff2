"""Compiling for the `cpu` back end, and finding the program in the cache that serves a call."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from samebits.backends import native
from samebits.backends.binding import binding_facts
from samebits.backends.entry import Entry, entry_for, write_entry
from samebits.backends.executable import Recipe
from samebits.backends.toolchain.cache import cached
from samebits.backends.toolchain.zig import build_host_library, usable_cores
from samebits.backends.weights import SharedWeights, identity_of
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.memory import FIRST_TENSOR, Blob, centre_blocks
from samebits.ir.symbols import Symbols

if TYPE_CHECKING:
    from samebits.codegen.binding import Binding
    from samebits.codegen.cpu.target import CpuTarget
    from samebits.codegen.program import Program

log = logging.getLogger("samebits")

_CHARACTERS_PER_UNIT = 40_000  # less source than this is not worth a compiler process of its own


def load_program(recipe: Recipe, isa: Isa) -> tuple[Entry, SharedWeights | None]:
    """A program for the recipe's sizes or hints, and the weights that it shares with others."""
    machine = f"{native.host_key()} {isa.name} {isa.flags}"
    if recipe.symbols is None:
        return cached(f"{recipe.key} {machine}", partial(_compile, recipe, isa), Entry), None
    family = _Family(recipe, recipe.symbols, isa, machine)
    entry = entry_for(f"{recipe.key} {machine}", recipe.symbols.hints, family.compile, family.load)
    return entry, family.weights


def _compile(recipe: Recipe, isa: Isa, folder: Path) -> None:
    from samebits.codegen.batches import split_batch
    from samebits.codegen.cpu.target import CpuTarget
    from samebits.codegen.program import build_program

    graph, target = recipe.lower(), CpuTarget(isa)
    one_pass, passes = split_batch(graph)
    program = build_program(one_pass, target)
    program.arena_size = centre_blocks(program.arena, program.arena_size)
    _build_library(program, target, folder)
    write_entry(graph, program, folder, passes)


class _Family:
    """The programs of a recipe with symbols. They differ in their guards, and share `weights`."""

    def __init__(self, recipe: Recipe, symbols: Symbols, isa: Isa, machine: str):
        self.recipe, self.symbols, self.isa = recipe, symbols, isa
        self.weights_key = f"weights {recipe.model_key or recipe.key} {machine}"
        self.weights = SharedWeights.find(self.weights_key)

    def load(self, folder: Path) -> Entry:
        entry = Entry(folder)
        self.weights = self.weights or SharedWeights.find(self.weights_key)
        if self.weights is None or self.weights.identity != entry.sizes["weights"]:
            raise ValueError("its weights have left the cache")
        return entry

    def compile(self, folder: Path) -> None:
        """The weights are loaded last, when the graph that also holds them has been freed."""
        if self.weights is None:
            blob = self._compile(folder)
            self.weights = SharedWeights.store(self.weights_key, blob)
            if self.weights.identity == identity_of(blob):
                return
        self._compile(folder)

    def _compile(self, folder: Path) -> Blob:
        """Returns the large constants, if there are no `weights` yet in which to find them."""
        from samebits.codegen.binding import Binding
        from samebits.codegen.cpu.target import CpuTarget
        from samebits.codegen.program import build_program

        graph, target = self.recipe.lower(), CpuTarget(self.isa, shares_weights=True)
        blob = Blob(FIRST_TENSOR + len(graph.inputs) + len(graph.outputs))
        share = partial(self.weights.block_of, blob.region) if self.weights else blob.intern
        program = build_program(graph, target, share)
        binding = Binding(program, self.symbols, target.alignment)
        identity = self.weights.identity if self.weights else identity_of(blob)
        facts = binding_facts(binding, graph) | {"weights": identity}
        _build_library(program, target, folder, binding)
        write_entry(graph, program, folder, sizes=facts)
        assert len(self.symbols.guards) == binding.guard_count
        return blob


def _build_library(
    program: Program, target: CpuTarget, folder: Path, binding: Binding | None = None
) -> None:
    from samebits.codegen.source import program_source

    log.info("compiling %d kernels for %s", len(program.launches), target.isa.name)
    characters = sum(map(len, {launch.code for launch in program.launches}))
    units = min(usable_cores(), characters // _CHARACTERS_PER_UNIT + 1)
    sources: list[Path] = []
    for text in program_source(program, "program", target.headers, units, binding):
        sources.append(folder / f"kernels{len(sources)}.c")
        sources[-1].write_text(text)
    build_host_library(sources, target.isa.flags, folder / "program.so")
