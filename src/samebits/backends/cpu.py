"""The `cpu` back end: generated C, compiled once and then loaded from the cache."""

from __future__ import annotations

import ctypes
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from samebits.backends import native
from samebits.backends.cpu_programs import load_program
from samebits.backends.entry import JUMPS_BETWEEN_SIGNALS
from samebits.backends.executable import Executable, GraphSignature, Recipe
from samebits.backends.fed_back import forms_from
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.memory import ARENA, FIRST_TENSOR
from samebits.errors import BackendError
from samebits.ir import Array, Shape

THREADED_COST = 600_000  # cycles; in a shorter run, moving data between cores costs more
_COPIED_BYTES = 1 << 15  # copying a tensor this small is quicker than asking for its address
_COPY_STRIDE = _COPIED_BYTES + 64  # so that the copies do not compete for one set of the cache
_Tensor = tuple[int, Array | None, Shape, np.dtype[Any]]  # its region, and its fixed buffer


class _ThreadPool:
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
        self.isa = isa or native.chosen_isa()
        self.entry, self._shared = entry, _ = load_program(recipe, self.isa)
        self.instructions, self._most_threads = entry.instructions, threads
        self._state = native.aligned_bytes(entry.state.size)
        self._arena = self._scratch = native.aligned_bytes(0)
        self.arena_size = self.scratch_size = 0
        self.reset()
        self._pool: _ThreadPool | None = None
        self._process: int | None = None  # in which the run has been given the pool
        self.execute = native.runtime_library()["sb_execute"]  # without `argtypes`, which are slow
        self.sb_run = native.SbRun(entry.address)
        self._run_address, self._passes = ctypes.byref(self.sb_run), range(entry.passes)
        self._sizes: Sequence[int] | None = None
        self.threads = 1
        self.state_form_of: list[int] = entry.lent["form_of"]
        self._make_regions()
        if recipe.symbols:
            self.bind(recipe.symbols.hints)
        else:
            shared_cost = entry.passes * sum(x["shared_cost"] for x in entry.instructions if x)
            self._lay_out(entry.signature, entry.arena_size, entry.scratch_size, shared_cost)

    def _make_regions(self) -> None:
        count = len(self.entry.signature.inputs + self.entry.signature.outputs)
        self._copies = native.aligned_bytes(count * _COPY_STRIDE)
        self._copies_address = self._copies.ctypes.data
        self._first_lent = FIRST_TENSOR + count + 1
        self.regions = (ctypes.c_void_p * (self._first_lent + 2 * len(self.state_form_of)))()
        self.regions[:FIRST_TENSOR] = [
            x.ctypes.data for x in (self.entry.weights, self._arena, self._state)
        ]
        self.regions[FIRST_TENSOR + count] = self._shared.memory.ctypes.data if self._shared else 0
        self.sb_run.regions = ctypes.addressof(self.regions)
        self.sb_run.scratch = self._scratch.ctypes.data

    def bind(self, sizes: Sequence[int]) -> str | None:
        if (bound := self.entry.bound) is None or (sizes == self._sizes and not self.state_form_of):
            return None
        before, self._sizes = self._sizes, None  # until the memory fits the bound program
        if assumed := bound.bind(sizes):
            self._sizes = before
            return assumed
        self._passes = range(bound.passes)
        self._lay_out(bound.signature(self.entry.signature), *bound.needs)
        self._sizes = sizes
        return None

    def _lay_out(self, signature: GraphSignature, arena: int, scratch: int, cost: float) -> None:
        """Memory grows by doubling, since a decoder needs a little more for every token."""
        if arena > self._arena.size:
            self._arena = native.aligned_bytes(max(arena, 2 * self._arena.size))
            self.regions[ARENA], self.arena_size = self._arena.ctypes.data, self._arena.size
        if scratch > self._scratch.size:
            self._scratch = native.aligned_bytes(max(scratch, 2 * self._scratch.size))
            self.sb_run.scratch, self.scratch_size = self._scratch.ctypes.data, self._scratch.size
            self._pool = None  # its threads have scratch of the old size
        threads = self._most_threads if cost >= THREADED_COST else 1
        if threads != self.threads or self._pool is None:
            self.threads, self.sb_run.launch, self.sb_run.launcher = threads, None, None
            self._process = None

        # A small tensor is copied to a fixed buffer. A large one is used where the caller has it.
        limit, io = _COPIED_BYTES if len(self._passes) == 1 else -1, list[_Tensor]()
        for at, x in enumerate(signature.inputs + signature.outputs):
            region, shape, buffer = FIRST_TENSOR + at, cast(Shape, x.shape), None
            if math.prod(shape) * x.dtype.itemsize <= limit:
                buffer = np.ndarray(shape, x.dtype, self._copies, at * _COPY_STRIDE)
                self.regions[region] = self._copies_address + at * _COPY_STRIDE
            io.append((region, buffer, shape, x.dtype))
        count, bound = len(signature.inputs), self.entry.bound
        self.signature, self._inputs, self._outputs = signature, io[:count], io[count:]
        self.state_forms = forms_from(self.entry.lent, bound.values if bound else None)

    def release_arena(self) -> None:
        """A new arena takes no memory until a run writes to it."""
        self._arena = native.aligned_bytes(self._arena.size)
        self.regions[ARENA] = self._arena.ctypes.data

    def lent_region(self, state: int) -> int:
        """The region of a lent state before a run. The next region has its value afterwards."""
        return self._first_lent + 2 * state

    def _start_threads(self) -> None:
        if self._pool is None or self._pool.process != os.getpid():
            self._pool = _ThreadPool(self.threads, self._scratch.size)
        self.sb_run.launch = native.address_of(native.runtime_library().sb_pool_launch)
        self.sb_run.launcher, self._process = self._pool.address, os.getpid()

    def launch(self) -> bool:
        """Run the program once on the tensors in `regions`. False if a check failed."""
        if self.threads > 1 and self._process != os.getpid():
            self._start_threads()
        self.sb_run.next_instruction = 0  # Ctrl-C or a fork may have cut the last run short
        while progress := self.execute(self._run_address, JUMPS_BETWEEN_SIGNALS):
            if progress == native.CHECK_FAILED:
                return False
        return True

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        lent = {}
        for (region, buffer, _, _), x in zip(self._inputs, inputs):
            if buffer is None:
                lent[region] = x if x.flags.c_contiguous and x.flags.aligned else x.copy(order="C")
            else:
                buffer[...] = x
        for region, buffer, shape, dtype in self._outputs:
            if buffer is None:
                lent[region] = np.empty(shape, dtype)
        for piece in self._passes:
            for region, x in lent.items():
                self.regions[region] = (
                    native.data_address(x) + x.nbytes // len(self._passes) * piece
                )
            if not self.launch():
                raise self.entry.error_for(self.sb_run.failure)
        return [lent[region] if y is None else y.copy() for region, y, _, _ in self._outputs]

    def reset(self) -> None:
        self._state[:] = self.entry.state

    def get_state(self) -> list[Array]:
        return self.entry.states_in(self._state.copy())

    def set_state(self, state: Sequence[Array]) -> None:
        for view, value in zip(self.entry.states_in(self._state), state, strict=True):
            view[...] = value

    def instruction_seconds(self, call: Callable[[], object], runs: int) -> Array:
        """The median time of each instruction, where `call` runs this program once."""
        call()
        totals = np.zeros((runs, len(self.instructions)), np.int64)
        untimed = self.sb_run.launch, self.sb_run.launcher
        try:
            for row in totals:
                timer = (ctypes.c_void_p * 2)(row.ctypes.data, untimed[1])  # an `sb_timer`
                self.sb_run.launch = native.address_of(native.runtime_library().sb_timed_launch)
                self.sb_run.launcher = ctypes.addressof(timer)
                call()
        finally:
            self.sb_run.launch, self.sb_run.launcher = untimed
        return np.asarray(np.median(totals, axis=0) / 1e9)
