"""The `cpu` back end: generated C, compiled once and then loaded from the cache."""

from __future__ import annotations

import _ctypes
import ctypes
import json
import logging
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from samebits.backends import native
from samebits.backends.executable import Executable, Recipe, Signature
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.memory import FIRST_TENSOR
from samebits.deploy.cache import cached
from samebits.deploy.toolchain import build_host_library, usable_cores
from samebits.errors import BackendError
from samebits.ir import Array

log = logging.getLogger("samebits")

_JUMPS_BETWEEN_SIGNALS = 64  # how often a loop returns to Python, which lets Ctrl-C through
_COPIED_BYTES = 1 << 14  # copying a tensor this small is quicker than asking for its address
_CHARACTERS_PER_UNIT = 40_000  # less source than this is not worth a compiler process of its own


def _write_entry(recipe: Recipe, isa: Isa, folder: Path) -> None:
    from samebits.codegen.cpu.target import CpuTarget
    from samebits.codegen.portable import multiply_adds
    from samebits.codegen.program import Launch, build_program
    from samebits.codegen.source import program_source

    graph, target = recipe.lower(), CpuTarget(isa)
    program = build_program(graph, target)
    log.info("compiling %d kernels for %s", len(program.launches), isa.name)
    characters = sum(map(len, {launch.code for launch in program.launches}))
    units = min(usable_cores(), characters // _CHARACTERS_PER_UNIT + 1)
    sources = []
    for number, text in enumerate(program_source(program, "program", target.headers, units)):
        sources.append(folder / f"kernels{number}.c")
        sources[-1].write_text(text)
    build_host_library(sources, isa.flags, folder / "program.so")
    for name, image in (("weights", program.weights), ("state", program.state)):
        with (folder / name).open("wb") as file:
            file.writelines(image.chunks())
    steps = [
        {
            "operators": step.group.title,
            "sources": step.group.sources,
            "result": str(step.group.root.outputs[0].type),
            "arithmetic": "float"
            if (step.group.anchor or step.group.root).outputs[0].dtype.is_float
            else "integer",
            "macs": sum(map(multiply_adds, step.group.nodes)),
        }
        if isinstance(step, Launch)
        else None
        for step in program.steps
    ]
    facts = {"arena": program.arena_size, "scratch": program.scratch_size, "steps": steps}
    facts["signature"] = Signature.of(graph).to_json()
    (folder / "program.json").write_text(json.dumps(facts))


def _read_aligned(path: Path) -> Array:
    memory = native.aligned_bytes(path.stat().st_size)
    with path.open("rb") as file:
        file.readinto(memory.data)
    return memory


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
        cached(key, lambda folder: _write_entry(recipe, chosen, folder), self._load)
        self._threads = threads
        self._pool: _Pool | None = None
        self._execute = native.runtime_library().sb_execute

        # A small tensor has a permanent place. A large one is used where the caller has it.
        tensors = [*self.signature.inputs, *self.signature.outputs]
        self._kinds = [(x.static_shape or (), x.dtype) for x in tensors]
        empties = (np.empty(*kind) for kind in self._kinds)
        self._places = [x if x.nbytes <= _COPIED_BYTES else None for x in empties]
        spaces = self._weights, self._arena, self._state, *self._places
        addresses = (None if space is None else space.ctypes.data for space in spaces)
        self._spaces = (ctypes.c_void_p * len(spaces))(*addresses)
        program = ctypes.addressof(ctypes.c_char.in_dll(self._library, "program"))
        self._run = native.Run(program, ctypes.addressof(self._spaces), self._scratch.ctypes.data)
        self._run_address = ctypes.addressof(self._run)

    def _load(self, folder: Path) -> None:
        facts = json.loads((folder / "program.json").read_text())
        self.signature, self.steps = Signature.from_json(facts["signature"]), facts["steps"]
        self._weights, self._state = (_read_aligned(folder / name) for name in ("weights", "state"))
        self._initial_state = self._state.copy()
        self._arena, self._scratch = (native.aligned_bytes(facts[n]) for n in ("arena", "scratch"))
        self._library = ctypes.CDLL(str(folder / "program.so"))
        if unload := getattr(_ctypes, "dlclose", None):
            weakref.finalize(self, unload, self._library._handle).atexit = False

    @property
    def memory(self) -> dict[str, int]:
        """Bytes, by use."""
        return {
            "weights": self._weights.size,
            "arena": self._arena.size,
            "scratch": self._scratch.size,
        }

    def _start_threads(self) -> None:
        self._pool = _Pool(self._threads, self._scratch.size)
        self._run.launch = native.address_of(native.runtime_library().sb_pool_launch)
        self._run.launcher = self._pool.address

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if self._threads > 1 and (self._pool is None or self._pool.process != os.getpid()):
            self._start_threads()
        places, held, count = self._places, [], len(inputs)
        for at, place in enumerate(places):
            if place is None:
                place = (
                    np.require(inputs[at], None, ["C", "A"])
                    if at < count
                    else np.empty(*self._kinds[at])
                )
                self._spaces[FIRST_TENSOR + at] = place.ctypes.data
            elif at < count:
                place[...] = inputs[at]
            held.append(place)
        self._run.next_step = 0
        while self._execute(self._run_address, _JUMPS_BETWEEN_SIGNALS) == native.PAUSED:
            pass
        return [y if place is None else y.copy() for y, place in zip(held[count:], places[count:])]

    def reset(self) -> None:
        self._state[:] = self._initial_state

    def step_seconds(self, inputs: Sequence[Array], runs: int) -> Array:
        """The median time of each step."""
        self.run(inputs)
        totals = np.zeros((runs, len(self.steps)), np.int64)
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
