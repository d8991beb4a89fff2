"""The sources of the OpenCL host, which a session and a compiled library both build."""

from __future__ import annotations

from samebits import runtime
from samebits.codegen.opencl.source import text_array

DIRECTORY = runtime.DIRECTORY / "gpu"
_SOURCES = (
    "opencl.c",
    "gpu_device.c",
    "gpu_build.c",
    "gpu_plan.c",
    "gpu_launch.c",
    "gpu_tune.c",
    "gpu_run.c",
)


def host_files() -> dict[str, str]:
    """By name. They need `execute.c` and `threads.c` beside them."""
    files = runtime.files(*_SOURCES)
    texts = {
        "arithmetic": files["capabilities.h"] + runtime.text_of("arithmetic.cl"),
        "probe": runtime.text_of("probe.cl"),
    }
    arrays = (text_array(f"const char *const sb_gpu_{n}_source", text) for n, text in texts.items())
    return files | {"gpu_sources.c": "\n".join(['#include "gpu.h"', *arrays, ""])}
