"""The `gpu` back end: OpenCL kernels, run by the same C host that a compiled library carries."""

from __future__ import annotations

import ctypes
import logging
import os
import timeit
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from samebits.backends import native, opencl
from samebits.backends.binding import binding_facts
from samebits.backends.entry import JUMPS_BETWEEN_SIGNALS, ProgramEntry, entry_for, write_entry
from samebits.backends.executable import Executable, Recipe
from samebits.backends.toolchain.cache import cached
from samebits.backends.toolchain.zig import build_host_library
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.opencl.capabilities import Capability
from samebits.ir import Array
from samebits.progress import activity

log = logging.getLogger("samebits")


@dataclass(frozen=True)
class GpuPartition:
    """Consecutive kernels that run on the GPU, or on the CPU, and the bytes copied for them."""

    where: str
    kernels: int
    operators: tuple[str, ...]
    layers: tuple[str, ...]
    reason: str
    bytes_to_device: int
    bytes_from_device: int


@dataclass(frozen=True)
class GpuTimes:
    """Seconds in one run. `launch` is what remains of it once the other three are taken away."""

    copy: float
    launch: float
    compute: float
    cpu: float


def _compile(recipe: Recipe, expected: Capability, isa: Isa, folder: Path) -> None:
    from samebits.backends.toolchain.opencl_host import DIRECTORY
    from samebits.codegen.opencl.source import DeviceProgram

    graph = recipe.lower()
    compiled = DeviceProgram(graph, expected)
    log.info("compiling %d kernels for OpenCL", len(compiled.program.launches))
    source = folder / "program.c"
    if compiled.leaves_device:
        compiled.add_cpu_kernels(isa)
    facts = None
    if recipe.symbols:  # a whole batch makes better use of a device than passes over it
        facts = binding_facts(compiled.bind(recipe.symbols), graph) | {"batch": None}
    source.write_text(compiled.c_source("program"), "utf-8")
    with activity("compiling code"):
        build_host_library([source], [*isa.flags, f"-I{DIRECTORY}"], folder / "program.so")
    write_entry(graph, compiled.program, folder, sizes=facts)


class Placement:
    """A graph planned for this process's device. Nothing is built on the device yet."""

    def __init__(self, recipe: Recipe):
        self.device, isa = opencl.chosen_device(), native.chosen_isa()
        expected = self.device.capabilities
        self.key = f"opencl {recipe.key} {expected:d} {native.host_key()} {isa.name} {isa.flags}"
        write = partial(_compile, recipe, expected, isa)
        if recipe.symbols:
            self.entry = entry_for(self.key, recipe.symbols.hints, write, ProgramEntry)
            self.key += f" {self.entry.sizes['guards']}"
        else:
            self.entry = cached(self.key, write, ProgramEntry)
        host, error = opencl.host(), opencl.SbGpuError()
        self.plan = host.sb_gpu_plan_create(self.entry.unbound, expected, error)
        if not self.plan:
            error.throw()
        weakref.finalize(self, host.sb_gpu_plan_destroy, self.plan).atexit = False
        plan = self.plan.contents
        self.on_device = np.array(plan.on_device[: len(self.entry.instructions)], bool)
        self.partitions = tuple(map(self._partition, plan.partitions[: plan.partition_count]))

    def _partition(self, partition: opencl.SbGpuPartition) -> GpuPartition:
        onwards = filter(None, self.entry.instructions[partition.first_instruction :])
        kernels = list(onwards)[: partition.kernel_count]
        return GpuPartition(
            "gpu" if partition.on_device else "cpu",
            partition.kernel_count,
            tuple(dict.fromkeys(name for x in kernels for name in x["operators"].split("+"))),
            tuple(dict.fromkeys(name for x in kernels for name in x["sources"])),
            partition.reason.decode(),
            partition.bytes_to_device,
            partition.bytes_from_device,
        )

    @property
    def notices(self) -> list[str]:
        """What a user who asked for the GPU would not expect."""
        if not (left := [partition for partition in self.partitions if partition.where == "cpu"]):
            return []
        count, total = sum(x.kernels for x in left), sum(x.kernels for x in self.partitions)
        reasons = "; ".join(dict.fromkeys(partition.reason for partition in left))
        return [
            f"{count} of {total} kernels run on the CPU and not on {self.device.name}: {reasons}. "
            "`samebits inspect --backend gpu` shows each partition."
        ]


def _destroy(address: int, placement: Placement) -> None:
    """Holding `placement` keeps the program and the plan alive until now."""
    if not opencl.is_inherited():
        opencl.host().sb_gpu_destroy(address)


class GpuExecutable(Executable):
    """A `candidate` number is forced on every kernel, modulo its count, in place of tuning."""

    def __init__(self, recipe: Recipe, threads: int = 1, candidate: int = opencl.USUAL):
        milliseconds = opencl.tuning_milliseconds()
        self.placement = placed = Placement(recipe)
        self.instructions = placed.entry.instructions
        notices = (*placed.entry.signature.notices, *placed.notices)
        self.signature = replace(placed.entry.signature, notices=notices)
        self._host, self._error = opencl.host(), opencl.SbGpuError()
        blobs = (x.ctypes.data for x in (placed.entry.weights, placed.entry.state))
        arguments = placed.device.address, placed.entry.unbound, placed.plan, *blobs, threads
        self._address = self._host.sb_gpu_create(*arguments, self._error) or self._error.throw()
        destroy = weakref.finalize(self, _destroy, self._address, placed)
        destroy.atexit = False
        self._sizes: Sequence[int] | None = None
        with ExitStack() as on_failure:  # a traceback would keep the device's memory
            on_failure.callback(destroy)
            if recipe.symbols:
                self.bind(recipe.symbols.hints)
            self._prepare(milliseconds, candidate)
            on_failure.pop_all()

    @activity("building and tuning the GPU's kernels")
    def _prepare(self, *tuning: int) -> None:
        """The host fills a new entry of the cache, or else reads an old one."""
        is_prepared = False

        def prepare_in(folder: Path) -> None:
            nonlocal is_prepared
            arguments = self._address, os.fsencode(folder), *tuning, self._error
            is_prepared = (
                is_prepared or self._host.sb_gpu_prepare(*arguments) or self._error.throw()
            )

        cached(
            f"{self.placement.key} on {self.placement.device.key} {tuning}", prepare_in, prepare_in
        )

    @property
    def choices(self) -> list[str | None]:
        """For each instruction on the device, the name of the candidate that it runs."""
        names = (
            self._host.sb_gpu_choice(self._address, at) for at in range(len(self.instructions))
        )
        return [name and name.decode() for name in names]

    def bind(self, sizes: Sequence[int]) -> str | None:
        if (bound := self.placement.entry.bound) is None or sizes == self._sizes:
            return None
        opencl.refuse_if_inherited()
        before, self._sizes = self._sizes, None  # until the memory fits the bound program
        if assumed := bound.bind(sizes):
            self._sizes = before
            return assumed
        if not self._host.sb_gpu_bind(
            self._address, bound.address, bound.slots_address, self._error
        ):
            self._error.throw()
        self.signature, self._sizes = bound.signature(self.signature), sizes
        return None

    def run(self, inputs: Sequence[Array], times: opencl.SbGpuTimes | None = None) -> list[Array]:
        opencl.refuse_if_inherited()
        outputs = [np.empty(y.static_shape or (), y.dtype) for y in self.signature.outputs]
        tensors = [*(np.require(x, None, ["C", "A"]) for x in inputs), *outputs]
        addresses = (ctypes.c_void_p * len(tensors))(*(x.ctypes.data for x in tensors))
        self._host.sb_gpu_start(self._address, addresses, None, times)
        progress = native.PAUSED
        while progress == native.PAUSED:
            progress = self._host.sb_gpu_execute(self._address, JUMPS_BETWEEN_SIGNALS, self._error)
        if progress == native.CHECK_FAILED:
            failure = self._host.sb_gpu_last_failure(self._address).contents
            raise self.placement.entry.error_for(failure)
        return outputs if progress == native.FINISHED else self._error.throw()

    def reset(self) -> None:
        self._host.sb_gpu_reset(self._address)

    def get_state(self) -> list[Array]:
        opencl.refuse_if_inherited()
        state = np.zeros_like(self.placement.entry.state)
        if not self._host.sb_gpu_get_state(self._address, state.ctypes.data, self._error):
            self._error.throw()
        return self.placement.entry.states_in(state)

    def set_state(self, state: Sequence[Array]) -> None:
        blob = np.zeros_like(self.placement.entry.state)
        for view, value in zip(self.placement.entry.states_in(blob), state, strict=True):
            view[...] = value
        self._host.sb_gpu_set_state(self._address, blob.ctypes.data)

    def _timed(self, inputs: Sequence[Array], runs: int) -> tuple[Array, float]:
        """The median seconds of each instruction, and of copying."""
        self.run(inputs)
        instructions, copying = np.zeros((runs, len(self.instructions)), np.int64), []
        for row in instructions:
            self.run(inputs, timer := opencl.SbGpuTimes(row.ctypes.data))
            copying.append(timer.copying)
        return np.median(instructions, axis=0) / 1e9, float(np.median(copying)) / 1e9

    def instruction_seconds(self, inputs: Sequence[Array], runs: int) -> Array:
        """The median time of each instruction."""
        return self._timed(inputs, runs)[0]

    def times(self, inputs: Sequence[Array], runs: int) -> GpuTimes:
        """Waiting for each kernel slows a run, so whole runs are timed separately."""
        (instructions, copy), on_device = self._timed(inputs, runs), self.placement.on_device
        whole = float(np.median(timeit.repeat(lambda: self.run(inputs), number=1, repeat=runs)))
        compute, cpu = float(instructions[on_device].sum()), float(instructions[~on_device].sum())
        return GpuTimes(copy, max(whole - copy - compute - cpu, 0.0), compute, cpu)
