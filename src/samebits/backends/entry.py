"""A compiled program in the cache: `program.so`, its weight and state blobs, and `program.json`."""

from __future__ import annotations

import _ctypes
import ctypes
import gc
import json
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from samebits.backends.executable import GraphSignature
from samebits.backends.native import SbFailure, aligned_bytes, load_library
from samebits.errors import CheckError, Requirement
from samebits.ir import Array, Graph

if TYPE_CHECKING:
    from samebits.codegen.program import Launch, Program

JUMPS_BETWEEN_SIGNALS = 64  # how often a loop returns to Python, which lets Ctrl-C through
# A larger blob is mapped, so that sessions and processes share it. A smaller one gets huge pages.
_READ_BYTES = 256 << 20


def write_entry(graph: Graph, program: Program, folder: Path, passes: int = 1) -> None:
    """Write everything but `program.so`, which must define the symbol `program`.

    One run of the program computes one of `passes` equal pieces of the graph's batch.
    """
    from samebits.codegen.program import Launch

    for name, blob in (("weights", program.weights), ("state", program.state)):
        with (folder / name).open("wb") as file:
            file.writelines(blob.chunks())
    facts = {
        "signature": GraphSignature.of(graph).to_json(),
        "arena": program.arena_size,
        "scratch": program.scratch_size,
        "passes": passes,
        "requirements": program.requirements,
        "instructions": [
            _kernel_facts(x, passes) if isinstance(x, Launch) else None
            for x in program.instructions
        ],
    }
    (folder / "program.json").write_text(json.dumps(facts))


def _kernel_facts(launch: Launch, passes: int) -> dict[str, object]:
    from samebits.codegen.portable import multiply_adds

    group, kernel = launch.group, launch.kernel
    is_float = (group.anchor or group.root).outputs[0].dtype.is_float
    return {
        "operators": group.title,
        "sources": group.sources,
        "result": str(group.root.outputs[0].type),
        "arithmetic": "float" if is_float else "integer",
        "shared_cost": kernel.cost * kernel.is_parallel,
        "macs": passes * sum(map(multiply_adds, group.all_nodes)),
    }


def _read_aligned(path: Path) -> Array:
    if (size := path.stat().st_size) > _READ_BYTES:
        gc.collect()  # a graph that was just compiled has cycles, and holds the same weights
        return np.memmap(path, mode="r")
    memory = aligned_bytes(size)
    with path.open("rb") as file:
        file.readinto(memory.data)
    return memory


class Entry:
    """A loaded cache entry. `address` is that of its `program`, valid while this object lives."""

    def __init__(self, folder: Path):
        facts = json.loads((folder / "program.json").read_text())
        self.signature = GraphSignature.from_json(facts["signature"])
        self.instructions = facts["instructions"]
        self.arena_size, self.scratch_size = facts["arena"], facts["scratch"]
        self.passes: int = facts["passes"]
        self._requirements = [Requirement(*fields) for fields in facts["requirements"]]
        self.weights, self.state = (_read_aligned(folder / name) for name in ("weights", "state"))
        library = load_library(folder / "program.so")
        self.address = ctypes.addressof(ctypes.c_char.in_dll(library, "program"))
        if unload := getattr(_ctypes, "dlclose", None) or getattr(_ctypes, "FreeLibrary", None):
            weakref.finalize(self, unload, library._handle).atexit = False

    def error_for(self, failure: SbFailure) -> CheckError:
        return CheckError(self._requirements[failure.check[0]], failure.value)
