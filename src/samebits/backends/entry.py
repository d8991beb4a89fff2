"""A compiled program in the cache: `program.so`, its two blobs, and what there is to say of it."""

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
    from samebits.codegen.program import Program

JUMPS_BETWEEN_SIGNALS = 64  # how often a loop returns to Python, which lets Ctrl-C through
# A larger blob is mapped, so that sessions and processes share it. A smaller one gets huge pages.
_READ_BYTES = 256 << 20


def write_entry(graph: Graph, program: Program, folder: Path, passes: int = 1) -> None:
    """Everything but `program.so`, which is to define the symbol `program`.

    The program computes one of `passes` equal parts of the graph's batch.
    """
    from samebits.codegen.portable import multiply_adds
    from samebits.codegen.program import Launch

    for name, blob in (("weights", program.weights), ("state", program.state)):
        with (folder / name).open("wb") as file:
            file.writelines(blob.chunks())
    instructions = [
        {
            "operators": instruction.group.title,
            "sources": instruction.group.sources,
            "result": str(instruction.group.root.outputs[0].type),
            "arithmetic": "float"
            if (instruction.group.anchor or instruction.group.root).outputs[0].dtype.is_float
            else "integer",
            "shared_cost": instruction.kernel.cost * instruction.kernel.is_parallel,
            "macs": passes * sum(map(multiply_adds, instruction.group.all_nodes)),
        }
        if isinstance(instruction, Launch)
        else None
        for instruction in program.instructions
    ]
    facts = {
        "arena": program.arena_size,
        "scratch": program.scratch_size,
        "instructions": instructions,
    }
    facts |= {"signature": GraphSignature.of(graph).to_json(), "passes": passes}
    facts["requirements"] = program.requirements
    (folder / "program.json").write_text(json.dumps(facts))


def _read_aligned(path: Path) -> Array:
    if (size := path.stat().st_size) > _READ_BYTES:
        gc.collect()  # a graph that was just compiled has cycles, and holds the same weights
        return np.memmap(path, mode="r")
    memory = aligned_bytes(size)
    with path.open("rb") as file:
        file.readinto(memory.data)
    return memory


class Entry:
    """`address` is that of `program`, and is valid for as long as this object lives."""

    def __init__(self, folder: Path):
        facts = json.loads((folder / "program.json").read_text())
        self.signature, self.instructions = (
            GraphSignature.from_json(facts["signature"]),
            facts["instructions"],
        )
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
