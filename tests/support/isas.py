"""The instruction sets that tests can run on this machine."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from samebits.backends.native import host_isas
from samebits.codegen.cpu.isa import AVX2, AVX_VNNI, ISAS

X86 = {name: isa for name, isa in ISAS.items() if isa.architecture == "x86_64"}
NAMES = ["generic", *X86]
_SIMDE = Path("/usr/include/simde")


def is_native(name):
    return name in {isa.name for isa in host_isas()}


def can_run(name):
    return is_native(name) or (is_native("avx2") and _SIMDE.is_dir())


def runnable(name):
    """The named set. One that the processor lacks is emulated by SIMDe, or else skipped."""
    if is_native(name):
        return ISAS[name]
    if not can_run(name):
        pytest.skip(f"{name} needs a processor that has it, or AVX2 and Debian's libsimde-dev")
    here = Path(__file__).parent
    shim = ("-include", here / "dpbusd.h") if name == AVX_VNNI.name else ("-I", here / "simde")
    shim = "-w", *map(str, shim), "-idirafter", str(_SIMDE.parent)
    hosted = "-fhosted", "-idirafter", str(_SIMDE.parent / "x86_64-linux-gnu")
    gcc_flags = f"{AVX2.gcc_flags} {shlex.join([*shim, *hosted])}"
    return replace(X86[name], flags=(*AVX2.flags, *shim), gcc_flags=gcc_flags, extensions=())
