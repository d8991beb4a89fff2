"""Compiling for the `cpu` back end, and finding the program in the cache that serves a call."""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from samebits.backends import native
from samebits.backends.binding import binding_facts
from samebits.backends.entry import ProgramEntry, entry_for, write_entry
from samebits.backends.executable import Recipe
from samebits.backends.toolchain.cache import cached
from samebits.backends.toolchain.pipeline import Pipeline, pipeline
from samebits.backends.toolchain.zig import kernel_compiler, only_intrinsics
from samebits.backends.weights import SharedWeights, identity_of, release_compilers_memory
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.memory import FIRST_TENSOR, Blob, centre_blocks
from samebits.content import release_pages
from samebits.ir.symbols import Symbols

if TYPE_CHECKING:
    from samebits.codegen.binding import Binding
    from samebits.codegen.program import Launch, Program

log = logging.getLogger("samebits")

_COLLECTED_AFTER = 50_000  # new objects
_NEW_WEIGHTS = "new_weights"  # in a program's entry, until they move to their own


def load_program(recipe: Recipe, isa: Isa) -> tuple[ProgramEntry, SharedWeights | None]:
    """A program for the recipe's sizes or hints, and the weights that it shares with others."""
    machine = f"{native.host_key()} {isa.name} {isa.flags}"

    def compile(folder: Path) -> None:
        release_compilers_memory(_compile(recipe, isa, folder))

    if recipe.symbols is None:
        load = partial(ProgramEntry, maps_weights=recipe.maps_weights)
        return cached(f"{recipe.key} {machine}", compile, load), None
    family = _Family(recipe, recipe.symbols, isa, machine)
    entry = entry_for(f"{recipe.key} {machine}", recipe.symbols.hints, family.compile, family.load)
    return entry, family.weights


def _compile(recipe: Recipe, isa: Isa, folder: Path) -> Blob:
    with library_builder(isa, folder) as library:
        from samebits.codegen.cpu.target import CpuTarget
        from samebits.codegen.graph.batches import split_batch
        from samebits.codegen.program import build_program

        graph = recipe.lower()
        one_pass, passes = split_batch(graph)
        target = CpuTarget(isa, expands_weights=True)
        program = build_program(one_pass, target, None, library.add, folder / "weights")
        program.arena_size = centre_blocks(program.arena, program.arena_size)
        library.finish(program)
    write_entry(graph, program, folder, passes)
    return program.weights


class _Family:
    """The programs of a recipe with symbols. They differ in their guards, and share `weights`."""

    def __init__(self, recipe: Recipe, symbols: Symbols, isa: Isa, machine: str):
        self.recipe, self.symbols, self.isa = recipe, symbols, isa
        self.weights_key = f"weights {recipe.model_key or recipe.key} {machine}"
        self.weights = SharedWeights.find(self.weights_key)

    def load(self, folder: Path) -> ProgramEntry:
        entry = ProgramEntry(folder)
        self.weights = self.weights or SharedWeights.find(self.weights_key)
        if self.weights is None or self.weights.identity != entry.sizes["weights"]:
            raise ValueError("its weights have left the cache")
        return entry

    def compile(self, folder: Path) -> None:
        """The weights are loaded last, when the graph that also holds them has been freed."""
        if self.weights is None:
            release_compilers_memory(blob := self._compile(folder))
            self.weights = SharedWeights.store(self.weights_key, blob)
            blob.discard()  # it is still here if another process stored its own first
            (folder / _NEW_WEIGHTS).unlink(missing_ok=True)
            if self.weights.identity == identity_of(blob):
                return
        self._compile(folder)
        release_pages()

    def _compile(self, folder: Path) -> Blob:
        """Returns the large constants, if there are no `weights` yet in which to find them."""
        with library_builder(self.isa, folder) as library:
            from samebits.codegen.binding import Binding
            from samebits.codegen.cpu.target import CpuTarget
            from samebits.codegen.program import build_program

            graph = self.recipe.lower()
            target = CpuTarget(self.isa, shares_weights=True, expands_weights=True)
            region = FIRST_TENSOR + len(graph.inputs) + len(graph.outputs)
            blob = Blob(region, path=folder / _NEW_WEIGHTS)
            share = partial(self.weights.block_of, blob.region) if self.weights else blob.intern
            program = build_program(graph, target, share, library.add)
            binding = Binding(program, self.symbols, target.alignment)
            identity = self.weights.identity if self.weights else identity_of(blob)
            facts = binding_facts(binding, graph) | {"weights": identity}
            library.finish(program, binding)
        write_entry(graph, program, folder, sizes=facts)
        assert len(self.symbols.guards) == binding.guard_count
        return blob


class LibraryBuilder:
    """Builds `program.so`, compiling each kernel as soon as it is added."""

    def __init__(self, compilers: Pipeline, isa: Isa, folder: Path):
        from samebits.codegen.source import KernelFunctions

        self._compilers, self._isa, self._folder = compilers, isa, folder
        self._kernels = KernelFunctions("program")

    def add(self, launch: Launch) -> None:
        if function := self._kernels.define(launch):
            self._compilers.add(function)

    def finish(self, program: Program, binding: Binding | None = None) -> None:
        from samebits.codegen.source import program_tables

        log.info("compiling %d kernels for %s", len(program.launches), self._isa.name)
        tables = program_tables(program, self._kernels, binding)
        self._compilers.link(tables, self._folder / "program.so")


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Looking for garbage among a compiler's objects would take a sixth of its time."""
    young, *older = gc.get_threshold()
    if not 0 < young < _COLLECTED_AFTER:  # perhaps another thread is compiling
        yield
        return
    gc.set_threshold(_COLLECTED_AFTER, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@contextmanager
def library_builder(isa: Isa, folder: Path) -> Iterator[LibraryBuilder]:
    """Enter it before importing the code generator: the header may be precompiled meanwhile."""
    command = [*kernel_compiler(isa.flags, isa.gcc_flags), *only_intrinsics(isa.extensions)]
    with pipeline(command, isa.main_header, folder) as compilers, _fewer_collections():
        yield LibraryBuilder(compilers, isa, folder)
