"""Running generated code with every tensor between pages that may not be touched."""

import ctypes
import faulthandler
import mmap
import multiprocessing
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

from samebits.backends import native
from samebits.backends.cpu_programs import library_builder
from samebits.codegen.binding import Binding
from samebits.codegen.memory import ARENA, FIRST_TENSOR, WEIGHTS
from samebits.codegen.program import build_program
from samebits.ir import Graph, kind_of
from tests.support.checks import assert_same_bits

GUARD = 1 << 20  # bytes on each side
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def exit_code_of(function, *arguments, seconds=60):
    """Calls it in a child process. A signal gives a negative code."""

    def quietly():
        faulthandler.disable()
        function(*arguments)

    child = multiprocessing.get_context("fork").Process(target=quietly)
    child.start()
    child.join(seconds)
    child.kill()
    child.join()
    return child.exitcode


def guarded_bytes(size, at_end, alignment=1):
    """Memory that starts at the start of a page, or else ends at the end of one."""
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD), np.uint8)
    for start in (0, GUARD + room):
        assert _protect(memory.ctypes.data + start, GUARD, 0) == 0
    start = GUARD + (room - size) // alignment * alignment * at_end
    memory[GUARD : GUARD + room] = 0xA5  # so that reading what nothing wrote changes the result
    return memory[start:][:size]


def joined(graphs):
    """Side by side, so that the C compiler runs once. State becomes inputs and outputs."""
    return Graph.of(
        [x for graph in graphs for x in graph.parameters],
        [y for graph in graphs for y in graph.results],
    )


class GuardedProgram:
    """A graph without state, compiled as a session would, but with a region for each tensor.

    The constants share one, since kernels find them from a single pointer. If the graph has
    `symbols`, then `bind` must come before a run.
    """

    def __init__(self, graph, target, symbols=None):
        self.graph, self.alignment = graph, target.alignment
        program = build_program(graph, target)
        self.weights = b"".join(program.weights.pieces())
        self.shapes = [y.shape for y in graph.results]
        self.sizes = [0] * FIRST_TENSOR + [x.type.nbytes for x in graph.parameters + graph.results]
        self.sizes[WEIGHTS] = len(self.weights)
        uses = (x.operands for x in program.instructions)
        for block in dict.fromkeys(block for blocks in uses for block in blocks):
            if block.region == ARENA:
                block.region, block.offset = len(self.sizes), 0
                self.sizes.append(block.size)
        self.binding = binding = symbols and Binding(program, symbols, target.alignment)
        if binding:
            self.size_slots = [binding.scratch, *map(binding.table.slot, self.sizes)]
            self.shape_slots = [list(map(binding.table.slot, shape)) for shape in self.shapes]
        else:
            self.scratch_size = program.scratch_size
        with tempfile.TemporaryDirectory() as folder:
            with library_builder(target.isa, Path(folder)) as builder:
                for launch in program.launches:
                    builder.add(launch)
                builder.finish(program, binding)
            self.library = ctypes.CDLL(str(Path(folder, "program.so")))
        self.runtime = native.runtime_library()
        self.program = self._address_of("program")

    def _address_of(self, name):
        return ctypes.addressof(ctypes.c_char.in_dll(self.library, name))

    def bind(self, sizes):
        """Whether the guards hold for these values of the symbols."""
        sized, symbols = self._address_of("program_sized"), np.array(sizes, np.int64)
        slots = np.zeros(len(self.binding.table.rows), np.int64)
        self.bound = guarded_bytes(self.runtime.sb_bound_size(sized), at_end=True)
        self.program = self.bound.ctypes.data
        end = self.runtime.sb_bind(sized, symbols.ctypes.data, slots.ctypes.data, self.program)
        self.scratch_size, *self.sizes = slots[self.size_slots].tolist()
        self.shapes = [slots[each].tolist() for each in self.shape_slots]
        return end == len(slots)

    def run(self, inputs, at_end):
        regions = [
            guarded_bytes(size, at_end, self.alignment if at == WEIGHTS else 1)
            for at, size in enumerate(self.sizes)
        ]
        given = {at: x.tobytes() for at, x in enumerate(inputs, FIRST_TENSOR)}
        for at, content in ({WEIGHTS: self.weights} | given).items():
            regions[at][:] = np.frombuffer(content, np.uint8)
        scratch = guarded_bytes(self.scratch_size, at_end, self.alignment)
        pointers = (ctypes.c_void_p * len(regions))(*(x.ctypes.data for x in regions))
        run = native.SbRun(self.program, ctypes.addressof(pointers), scratch.ctypes.data)
        assert self.runtime.sb_execute(ctypes.addressof(run), 0) == native.FINISHED
        outputs = zip(regions[FIRST_TENSOR + len(inputs) :], self.graph.results, self.shapes)
        return [region.view(y.dtype.numpy).reshape(shape) for region, y, shape in outputs]

    def fault(self, inputs, expected):
        """What went wrong, if the program left its tensors or gave other bits than `expected`."""

        def check():
            for outputs in [self.run(inputs, at_end) for at_end in (False, True)]:
                assert_same_bits(outputs, expected)

        code = exit_code_of(check)
        return None if code == 0 else f"signal {-code}" if code < 0 else "other bits"


def hostile_values(shape, dtype, rng):
    """Ordinary values, among extremes and what would be indices just out of range."""
    if kind_of(dtype) == "f":
        limits = ml_dtypes.finfo(dtype)
        extremes = [np.nan, np.inf, -np.inf, limits.max, limits.min, limits.tiny / 4, -0.0, 6e4]
        ordinary = rng.standard_normal(shape) * 2
    elif dtype.kind in "iu":
        limits = np.iinfo(dtype)
        extremes = [limits.min, limits.max, limits.max // 2 + 1, min(limits.max, 2**32 + 1), 100]
        ordinary = (
            rng.integers(-4, 8, shape) if dtype.itemsize > 2 else rng.integers(2**16, size=shape)
        )
    else:
        return np.asarray(rng.random(shape) < 0.5)
    chosen = rng.choice(np.array(extremes, dtype), shape)
    return np.where(rng.random(shape) < rng.choice([0, 0.1, 0.5]), chosen, ordinary.astype(dtype))
