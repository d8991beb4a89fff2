"""What `compile --gpu` adds to a library: the OpenCL host, and each model's kernels for it."""

from __future__ import annotations

from collections.abc import Sequence

from samebits import runtime
from samebits.backends.toolchain.opencl_host import host_files
from samebits.codegen.memory import WEIGHTS
from samebits.codegen.opencl.capabilities import Capability
from samebits.codegen.opencl.source import DeviceProgram
from samebits.codegen.program import Launch
from samebits.errors import InputError
from samebits.tools.compile.models import LibraryModel
from samebits.tools.compile.platforms import PLATFORMS, Platform
from samebits.tools.compile.text import Files, embedded
from samebits.tools.compile.weights import LibraryWeights

# The device is unknown, so the instructions are put in the order that suits a phone's GPU.
_EXPECTED = ~(Capability.DENORMALS | Capability.FLOAT64 | Capability.ANY_OPERANDS)
_SOURCES = ("gpu_delegate.c", "gpu_kernels.h")
_PUBLIC_HEADER = "include/samebits_gpu.h"


def check_gpu(models: Sequence[LibraryModel], platform: Platform) -> None:
    if not platform.has_threads:
        able = ", ".join(name for name, other in PLATFORMS.items() if other.has_threads)
        raise InputError(f"--gpu does not work with --target {platform.name}. Use host, {able}.")
    if any(model.ranged for model in models):
        raise InputError("--gpu takes no ranges. Repeat --shape for each size.")
    if staged := [model.name for model in models if model.staged]:
        raise InputError(f"the data decides a size in {staged[0]}. Leave out --gpu.")


def gpu_files(models: Sequence[LibraryModel], platform: Platform, weights: LibraryWeights) -> Files:
    sources = host_files() | runtime.files(*_SOURCES)
    files: Files = {f"src/{name}": text for name, text in sources.items()}
    files[_PUBLIC_HEADER] = runtime.text_of(_PUBLIC_HEADER)
    if platform.system == "android":
        files["AndroidManifest.xml"] = runtime.text_of("AndroidManifest.xml")
    declarations, rows = [], []
    for index, model in enumerate(models):
        compiled, name = DeviceProgram(model.untraced, _EXPECTED), f"sb_gpu_model{index}"
        compiled.add_cpu_kernels()
        files[f"src/gpu_model{index}.c"] = compiled.c_source(name)
        program, state = compiled.program, f"{name}_state"
        files |= embedded(state, program.state.pieces())
        declarations.append(f"SB_HIDDEN extern const uint8_t {state}[];\n")
        declarations.append(f"extern const sb_gpu_program {name};\n")
        blocks = weights.add_for_device(program)
        tests = (x for x in program.instructions if not isinstance(x, Launch))
        tests_weights = any(x.region == WEIGHTS for test in tests for x in test.operands)
        rows.append(f"  {{&{name}, {state}, {blocks.start}, {len(blocks)}, {tests_weights:d}}},\n")
    table = f"const sb_gpu_model sb_gpu_models[] = {{\n{''.join(rows)}}};\n"
    files["src/gpu_models.c"] = "\n".join(['#include "gpu.h"\n', "".join(declarations), table])
    return files
