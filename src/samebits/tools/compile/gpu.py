"""What `compile --gpu` adds to a library: the OpenCL host, and each model's kernels for it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from samebits import runtime
from samebits.backends.toolchain.opencl_host import host_files
from samebits.codegen.memory import WEIGHTS
from samebits.codegen.opencl.capabilities import Capability
from samebits.codegen.opencl.source import DeviceProgram
from samebits.codegen.program import Launch
from samebits.errors import InputError
from samebits.ir import Graph
from samebits.ir.symbols import Symbols
from samebits.progress import activity
from samebits.tools.compile.boxes import Sizes
from samebits.tools.compile.models import LibraryModel
from samebits.tools.compile.platforms import PLATFORMS, Platform
from samebits.tools.compile.text import Files, render
from samebits.tools.compile.weights import LibraryWeights

# The device is unknown, so the instructions are put in the order that suits a phone's GPU.
_EXPECTED = ~(Capability.DENORMALS | Capability.FLOAT64 | Capability.ANY_OPERANDS)
_SOURCES = ("gpu_delegate.c", "gpu_kernels.h")
_PUBLIC_HEADER = "include/samebits_gpu.h"


def check_gpu(model: LibraryModel, platform: Platform) -> None:
    if not platform.has_threads:
        able = ", ".join(name for name, other in PLATFORMS.items() if other.has_threads)
        raise InputError(f"--gpu does not work with --target {platform.name}. Use host, {able}.")
    if model.staged:
        raise InputError(f"the data decides a size in {model.name}. Leave out --gpu.")


class GpuProgram:
    """An `sb_gpu_piece`. With `symbols`, it serves the sizes that pass their guards."""

    def __init__(self, name: str, graph: Graph, symbols: Symbols | None = None):
        self.name, self.symbols = f"gpu_{name}", symbols
        self.tuning_sizes: Sizes | None = None  # of the symbols. Without them it is not tuned
        with activity("building kernels for the GPU"):
            self._device = DeviceProgram(graph, _EXPECTED)
            self._device.add_cpu_kernels()
        self.program = self._device.program

    @property
    def has_constant_condition(self) -> bool:
        tests = (x for x in self.program.instructions if not isinstance(x, Launch))
        return any(x.region == WEIGHTS for test in tests for x in test.operands)

    def source(self) -> str:
        if self.symbols:
            self._device.bind(self.symbols)
        return self._device.c_source(f"sb_{self.name}")


def gpu_files(
    models: Sequence[Sequence[GpuProgram]], platform: Platform, weights: LibraryWeights
) -> Files:
    """Call this once `weights` has those of the CPU, whose layouts are the ones to store."""
    sources = host_files() | runtime.files(*_SOURCES)
    files: Files = {f"src/{name}": text for name, text in sources.items()}
    files[_PUBLIC_HEADER] = runtime.text_of(_PUBLIC_HEADER)
    if platform.system == "android":
        files["AndroidManifest.xml"] = runtime.text_of("AndroidManifest.xml")
    pieces = []
    for piece in itertools.chain(*models):
        files[f"src/{piece.name}.c"] = piece.source()
        pieces.append((piece, weights.add_for_device(piece.program)))
    starts = itertools.accumulate(map(len, models), initial=0)
    files["src/gpu_models.c"] = render("gpu_models.c", pieces=pieces, starts=starts)
    return files
