"""The `gpu` back end: OpenCL kernels, run by the same C host that a compiled library carries."""

from __future__ import annotations

import _ctypes
import ctypes
import json
import logging
import os
import timeit
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from samebits.backends import native, opencl
from samebits.backends.executable import Executable, Recipe, Signature
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.opencl.capabilities import Capability
from samebits.deploy.cache import cached
from samebits.deploy.toolchain import build_host_library
from samebits.ir import Array

log = logging.getLogger("samebits")

_JUMPS_BETWEEN_SIGNALS = 64  # how often a loop returns to Python, which lets Ctrl-C through


@dataclass(frozen=True)
class Part:
    """Consecutive kernels on one side. The bytes are those copied while it runs."""

    where: str
    kernels: int
    operators: tuple[str, ...]
    layers: tuple[str, ...]
    reason: str
    bytes_to_device: int
    bytes_from_device: int


@dataclass(frozen=True)
class Times:
    """Seconds in one run. `launch` is what remains of it once the other three are taken away."""

    copy: float
    launch: float
    compute: float
    cpu: float


def _write_entry(recipe: Recipe, expected: Capability, isa: Isa, folder: Path) -> None:
    from samebits.codegen.cpu.target import CpuTarget
    from samebits.codegen.opencl.source import DeviceProgram
    from samebits.codegen.portable import multiply_adds
    from samebits.codegen.program import Launch
    from samebits.deploy.opencl_host import DIRECTORY

    graph = recipe.lower()
    compiled = DeviceProgram(graph, expected)
    log.info("compiling %d kernels for OpenCL", len(compiled.program.launches))
    headers = CpuTarget(isa).headers if compiled.leaves_device else []
    text = compiled.c_source("program", compiled.leaves_device, headers, isa.natives)
    (folder / "program.c").write_text(text)
    build_host_library(
        [folder / "program.c"], [*isa.flags, f"-I{DIRECTORY}"], folder / "program.so"
    )
    for name, image in (("weights", compiled.program.weights), ("state", compiled.program.state)):
        with (folder / name).open("wb") as file:
            file.writelines(image.chunks())
    steps = [
        {
            "operators": step.group.title,
            "sources": step.group.sources,
            "result": str(step.group.root.outputs[0].type),
            "macs": sum(map(multiply_adds, step.group.nodes)),
        }
        if isinstance(step, Launch)
        else None
        for step in compiled.program.steps
    ]
    facts = {"steps": steps, "signature": Signature.of(graph).to_json()}
    (folder / "program.json").write_text(json.dumps(facts))


class Placement:
    """A graph planned for this process's device. Nothing is built on the device yet."""

    def __init__(self, recipe: Recipe, allow_flush: bool = False):
        self.device, isa = opencl.chosen_device(), native.chosen_isa()
        expected = self.device.capabilities | (Capability.DENORMALS if allow_flush else 0)
        self.key = f"opencl {recipe.key} {expected:d} {native.host_key()} {isa.name} {isa.flags}"
        cached(self.key, lambda folder: _write_entry(recipe, expected, isa, folder), self._load)
        self.program = ctypes.addressof(ctypes.c_char.in_dll(self._library, "program"))
        host, error = opencl.host(), opencl.Error()
        self.plan = host.sb_gpu_plan_create(
            self.program, self.device.capabilities, allow_flush, error
        )
        if not self.plan:
            error.throw()
        weakref.finalize(self, host.sb_gpu_plan_destroy, self.plan).atexit = False
        plan = self.plan.contents
        self.waives_promise = bool(plan.waives_promise)
        self.on_device = np.array(plan.on_device[: len(self.steps)], bool)
        self.parts = tuple(map(self._part, plan.parts[: plan.part_count]))

    def _load(self, folder: Path) -> None:
        facts = json.loads((folder / "program.json").read_text())
        self.signature, self.steps = Signature.from_json(facts["signature"]), facts["steps"]
        self.weights, self.state = (np.fromfile(folder / n, np.uint8) for n in ("weights", "state"))
        self._library = ctypes.CDLL(str(folder / "program.so"))
        if unload := getattr(_ctypes, "dlclose", None):
            weakref.finalize(self, unload, self._library._handle).atexit = False

    def _part(self, part: opencl.Part) -> Part:
        steps = list(filter(None, self.steps[part.first_step :]))[: part.kernel_count]
        return Part(
            "gpu" if part.on_device else "cpu",
            part.kernel_count,
            tuple(dict.fromkeys(name for step in steps for name in step["operators"].split("+"))),
            tuple(dict.fromkeys(name for step in steps for name in step["sources"])),
            part.reason.decode(),
            part.bytes_to_device,
            part.bytes_from_device,
        )

    @property
    def notices(self) -> list[str]:
        """What a user who asked for the GPU and for the same bits would not expect."""
        notices, name = [], self.device.name
        if left := [part for part in self.parts if part.where == "cpu"]:
            count, total = (sum(part.kernels for part in parts) for parts in (left, self.parts))
            reasons = "; ".join(dict.fromkeys(part.reason for part in left))
            notices.append(
                f"{count} of {total} kernels run on the CPU and not on {name}: {reasons}. "
                "`samebits inspect --backend gpu` shows each part."
            )
        if self.waives_promise:
            notices.append(
                f"{name} flushes denormals to zero, and allow_flush keeps floats on it. "
                "That waives the promise: the bits may differ from those of other back ends."
            )
        return notices


def _destroy(address: int, placement: Placement) -> None:
    """Holding `placement` keeps the program and the plan alive until now."""
    if not opencl.is_inherited():
        opencl.host().sb_gpu_destroy(address)


class GpuExecutable(Executable):
    def __init__(self, recipe: Recipe, threads: int = 1, allow_flush: bool = False):
        self.placement = placed = Placement(recipe, allow_flush)
        self.steps, notices = placed.steps, (*placed.signature.notices, *placed.notices)
        self.signature = replace(placed.signature, notices=notices)
        self._host, self._error, self._address = opencl.host(), opencl.Error(), 0

        def create_with_cache_in(folder: Path) -> None:
            images = (x.ctypes.data for x in (placed.weights, placed.state))
            arguments = placed.device.address, placed.program, placed.plan, *images, threads
            self._address = (
                self._address
                or self._host.sb_gpu_create(*arguments, os.fsencode(folder), self._error)
                or self._error.throw()
            )

        key = f"{placed.key} on {placed.device.name} {placed.device.driver}"
        cached(key, create_with_cache_in, create_with_cache_in)
        weakref.finalize(self, _destroy, self._address, placed).atexit = False

    def run(self, inputs: Sequence[Array], times: opencl.Times | None = None) -> list[Array]:
        opencl.refuse_if_inherited()
        outputs = [np.empty(y.static_shape or (), y.dtype) for y in self.signature.outputs]
        tensors = [*(np.require(x, None, ["C", "A"]) for x in inputs), *outputs]
        addresses = (ctypes.c_void_p * len(tensors))(*(x.ctypes.data for x in tensors))
        self._host.sb_gpu_start(self._address, addresses, times)
        progress = native.PAUSED
        while progress == native.PAUSED:
            progress = self._host.sb_gpu_execute(self._address, _JUMPS_BETWEEN_SIGNALS, self._error)
        return outputs if progress == native.FINISHED else self._error.throw()

    def reset(self) -> None:
        self._host.sb_gpu_reset(self._address)

    def _timed(self, inputs: Sequence[Array], runs: int) -> tuple[Array, float]:
        """The median seconds of each step, and of copying."""
        self.run(inputs)
        steps, copying = np.zeros((runs, len(self.steps)), np.int64), []
        for row in steps:
            self.run(inputs, timer := opencl.Times(row.ctypes.data))
            copying.append(timer.copying)
        return np.median(steps, axis=0) / 1e9, float(np.median(copying)) / 1e9

    def step_seconds(self, inputs: Sequence[Array], runs: int) -> Array:
        """The median time of each step."""
        return self._timed(inputs, runs)[0]

    def times(self, inputs: Sequence[Array], runs: int) -> Times:
        """Waiting for each step slows a run, so whole runs are timed apart."""
        (steps, copy), on_device = self._timed(inputs, runs), self.placement.on_device
        whole = float(np.median(timeit.repeat(lambda: self.run(inputs), number=1, repeat=runs)))
        compute, cpu = float(steps[on_device].sum()), float(steps[~on_device].sum())
        return Times(copy, max(whole - copy - compute - cpu, 0.0), compute, cpu)
