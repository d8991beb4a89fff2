"""A compiled program in the cache: `program.so`, its weight and state blobs, and `program.json`."""

from __future__ import annotations

import _ctypes
import ctypes
import itertools
import json
import logging
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from samebits.backends.binding import BoundProgram
from samebits.backends.executable import GraphSignature
from samebits.backends.fed_back import lent_facts
from samebits.backends.native import SbFailure, load_library
from samebits.backends.toolchain.cache import cached
from samebits.backends.weights import read_blob
from samebits.codegen.memory import STATE
from samebits.errors import CheckError, Requirement
from samebits.ir import Array, Graph
from samebits.ir.sizes import hint, varies

if TYPE_CHECKING:
    from samebits.codegen.program import Launch, Program

log = logging.getLogger("samebits")

_SEARCHED = 8  # programs of one recipe whose guards are tried. Later ones are found by their sizes
JUMPS_BETWEEN_SIGNALS = 64  # how often a loop returns to Python, which lets Ctrl-C through


def write_entry(
    graph: Graph,
    program: Program,
    folder: Path,
    passes: int = 1,
    sizes: dict[str, Any] | None = None,
) -> None:
    """Write everything but `program.so`, which must define the symbol `program`.

    One run of the program computes one of `passes` equal pieces of the graph's batch. If its
    sizes vary, `sizes` are the facts for a `BoundProgram`.
    """
    from samebits.codegen.program import Launch

    for name, blob in (("weights", program.weights), ("state", program.state)):
        blob.save(folder / name)
    facts = {
        "signature": GraphSignature.of(graph).to_json(),
        "state_offsets": [x.offset for x in program.state_blocks if x.region == STATE],
        "arena": 0 if sizes else program.arena_size,
        "scratch": 0 if sizes else program.scratch_size,
        "sizes": sizes,
        "passes": passes,
        "lent": sizes["lent"] if sizes else lent_facts(graph, program),
        "requirements": program.requirements,
        "instructions": [
            _kernel_facts(x, passes) if isinstance(x, Launch) else None
            for x in program.instructions
        ],
    }
    text = json.dumps(facts, default=lambda size: str(size) if varies(size) else int(size))
    (folder / "program.json").write_text(text)


def _kernel_facts(launch: Launch, passes: int) -> dict[str, object]:
    from samebits.codegen.operators.plain import multiply_adds

    group, kernel = launch.group, launch.kernel
    is_float = (group.anchor or group.root).outputs[0].dtype.is_float
    return {
        "operators": group.title,
        "sources": group.sources,
        "result": str(group.root.outputs[0].type),
        "arithmetic": "float" if is_float else "integer",
        "shared_cost": kernel.cost * kernel.is_parallel,
        "macs": passes * hint(sum(map(multiply_adds, group.all_nodes))),
    }


class ProgramEntry:
    """A loaded cache entry. `address` is that of its `program`, valid while this object lives.

    If its sizes vary, that is the address of `bound`.
    """

    def __init__(self, folder: Path, maps_weights: bool = False):
        facts = json.loads((folder / "program.json").read_text())
        self.signature = GraphSignature.from_json(facts["signature"])
        self.instructions = facts["instructions"]
        self.arena_size, self.scratch_size = facts["arena"], facts["scratch"]
        self.passes: int = facts["passes"]
        self.lent = facts["lent"]
        self._requirements = [Requirement(*fields) for fields in facts["requirements"]]
        self.weights = read_blob(folder / "weights", is_mapped=maps_weights)
        self.state = read_blob(folder / "state")
        self._state_offsets = facts["state_offsets"]
        library = load_library(folder / "program.so")
        self.unbound = self.address = ctypes.addressof(ctypes.c_char.in_dll(library, "program"))
        self.sizes, self.bound = facts["sizes"], None
        if self.sizes:
            sized = ctypes.addressof(ctypes.c_char.in_dll(library, "program_sized"))
            self.bound = BoundProgram(sized, self.sizes)
            self.address = self.bound.address
        if unload := getattr(_ctypes, "dlclose", None) or getattr(_ctypes, "FreeLibrary", None):
            weakref.finalize(self, unload, library._handle).atexit = False

    def states_in(self, memory: Array) -> list[Array]:
        """Views of the signature's `states`, in `memory` that is laid out as `state` is."""
        return [
            np.ndarray(x.static_shape or (), x.dtype, memory, offset)
            for x, offset in zip(self.signature.states, self._state_offsets, strict=True)
        ]

    def error_for(self, failure: SbFailure) -> CheckError:
        requirement = self._requirements[number := failure.check[0]]
        if self.bound:
            requirement = self.bound.requirement(number, requirement)
        return CheckError(requirement, failure.value)


def entry_for(
    key: str,
    sizes: Sequence[int],
    write: Callable[[Path], None],
    load: Callable[[Path], ProgramEntry],
) -> ProgramEntry:
    """The first program under `key` whose guards pass, or else a new one, bound to the sizes."""
    written = False

    def write_new(folder: Path) -> None:
        nonlocal written
        write(folder)
        written = True

    for number in itertools.count():
        entry = cached(f"{key} {number} {sizes if number >= _SEARCHED else ''}", write_new, load)
        assert entry.bound
        if (assumed := entry.bound.bind(sizes)) is None:
            break
        assert not written, assumed
        log.info("passing over program %d in the cache, which assumes %s", number, assumed)
    return entry
