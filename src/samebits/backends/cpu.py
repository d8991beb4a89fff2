"""The `cpu` back end: generated C, compiled once and then loaded from the cache."""

from __future__ import annotations

import ctypes
import itertools
import logging
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from samebits.backends import native
from samebits.backends.entry import JUMPS_BETWEEN_SIGNALS, Entry, write_entry
from samebits.backends.executable import Executable, Recipe
from samebits.backends.toolchain.cache import cached
from samebits.backends.toolchain.zig import build_host_library, usable_cores
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.memory import FIRST_TENSOR, centre_blocks
from samebits.errors import BackendError
from samebits.ir import Array

log = logging.getLogger("samebits")

THREADED_COST = 600_000  # cycles; in a shorter run, moving data between cores costs more
_COPIED_BYTES = 1 << 14  # copying a tensor this small is quicker than asking for its address
_CHARACTERS_PER_UNIT = 40_000  # less source than this is not worth a compiler process of its own


def _compile(recipe: Recipe, isa: Isa, folder: Path) -> None:
    from samebits.codegen.batches import split_batch
    from samebits.codegen.cpu.target import CpuTarget
    from samebits.codegen.program import build_program
    from samebits.codegen.source import program_source

    graph, target = recipe.lower(), CpuTarget(isa)
    one_pass, passes = split_batch(graph)
    program = build_program(one_pass, target)
    program.arena_size = centre_blocks(program.arena, program.arena_size)
    log.info("compiling %d kernels for %s", len(program.launches), isa.name)
    characters = sum(map(len, {launch.code for launch in program.launches}))
    units = min(usable_cores(), characters // _CHARACTERS_PER_UNIT + 1)
    sources = []
    for number, text in enumerate(program_source(program, "program", target.headers, units)):
        sources.append(folder / f"kernels{number}.c")
        sources[-1].write_text(text)
    build_host_library(sources, isa.flags, folder / "program.so")
    write_entry(graph, program, folder, passes)


class _Pool:
    """Worker threads. They do not survive `fork`, so a pool knows which process it belongs to."""

    def __init__(self, threads: int, scratch_size: int):
        library = native.runtime_library()
        self.process, self.address = os.getpid(), library.sb_pool_create(threads, scratch_size)
        if not self.address:
            raise BackendError(f"cannot start {threads} threads. Ask for fewer.")
        weakref.finalize(self, self._destroy, library, self.process, self.address).atexit = False

    @staticmethod
    def _destroy(library: ctypes.CDLL, process: int, address: int) -> None:
        if process == os.getpid():
            library.sb_pool_destroy(address)


class CpuExecutable(Executable):
    def __init__(self, recipe: Recipe, threads: int = 1, isa: Isa | None = None):
        self.isa = chosen = isa or native.chosen_isa()
        key = f"{recipe.key} {native.host_key()} {chosen.name} {chosen.flags}"
        self._entry = entry = cached(key, lambda folder: _compile(recipe, chosen, folder), Entry)
        self.signature, self.instructions = entry.signature, entry.instructions
        self._state = native.aligned_bytes(entry.state.size)
        self._arena = native.aligned_bytes(entry.arena_size)
        self._scratch = native.aligned_bytes(entry.scratch_size)
        self.reset()
        shared_cost = entry.passes * sum(x["shared_cost"] for x in entry.instructions if x)
        self._threads = threads if shared_cost >= THREADED_COST else 1
        self._pool: _Pool | None = None
        self._execute = native.runtime_library()["sb_execute"]  # without `argtypes`, which are slow

        # A small tensor is copied to a fixed buffer. A large one is used where the caller has it.
        tensors = [*self.signature.inputs, *self.signature.outputs]
        count = len(self.signature.inputs)
        empties = (np.empty(x.static_shape or (), x.dtype) for x in tensors)
        buffers = [x if x.nbytes <= _COPIED_BYTES and entry.passes == 1 else None for x in empties]
        io = list(zip(itertools.count(FIRST_TENSOR), buffers, tensors))
        self._inputs, self._outputs = io[:count], io[count:]
        regions = entry.weights, self._arena, self._state, *buffers
        addresses = (None if region is None else region.ctypes.data for region in regions)
        self._regions = (ctypes.c_void_p * len(regions))(*addresses)
        self._run = native.SbRun(
            entry.address, ctypes.addressof(self._regions), self._scratch.ctypes.data
        )
        self._run_address, self._passes = ctypes.byref(self._run), range(entry.passes)

    def _start_threads(self) -> None:
        self._pool = _Pool(self._threads, self._scratch.size)
        self._run.launch = native.address_of(native.runtime_library().sb_pool_launch)
        self._run.launcher = self._pool.address

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if self._threads > 1 and (self._pool is None or self._pool.process != os.getpid()):
            self._start_threads()
        lent = {}
        for (region, buffer, _), x in zip(self._inputs, inputs):
            if buffer is None:
                lent[region] = x if x.flags.c_contiguous and x.flags.aligned else x.copy(order="C")
            else:
                buffer[...] = x
        for region, buffer, info in self._outputs:
            if buffer is None:
                lent[region] = np.empty(info.static_shape or (), info.dtype)
        self._run.next_instruction = 0  # Ctrl-C or a fork may have cut the last run short
        for piece in self._passes:
            for region, x in lent.items():
                self._regions[region] = x.ctypes.data + x.nbytes // len(self._passes) * piece
            while progress := self._execute(self._run_address, JUMPS_BETWEEN_SIGNALS):
                if progress == native.CHECK_FAILED:
                    raise self._entry.error_for(self._run.failure)
        return [lent[region] if y is None else y.copy() for region, y, _ in self._outputs]

    def reset(self) -> None:
        self.set_state([self._entry.state])

    def get_state(self) -> list[Array]:
        return [self._state.copy()]

    def set_state(self, state: Sequence[Array]) -> None:
        (self._state[:],) = state

    def instruction_seconds(self, inputs: Sequence[Array], runs: int) -> Array:
        """The median time of each instruction."""
        self.run(inputs)
        totals = np.zeros((runs, len(self.instructions)), np.int64)
        untimed = self._run.launch, self._run.launcher
        try:
            for row in totals:
                timer = (ctypes.c_void_p * 2)(row.ctypes.data, untimed[1])  # an `sb_timer`
                self._run.launch = native.address_of(native.runtime_library().sb_timed_launch)
                self._run.launcher = ctypes.addressof(timer)
                self.run(inputs)
        finally:
            self._run.launch, self._run.launcher = untimed
        return np.asarray(np.median(totals, axis=0) / 1e9)
