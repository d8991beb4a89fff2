"""Parsing the compiler's intrinsics once for each set of flags, and not for each C file.

`immintrin.h` takes clang half a second, which is most of the time for a test's small kernels. With
a precompiled header the object file is the same, as tests/backends/test_precompiled.py checks.
"""

import fcntl
import hashlib
import re
from pathlib import Path

from samebits.backends.toolchain import zig as toolchain
from samebits.backends.toolchain.zig import zig as plain_zig
from samebits.tools.compile import binaries

_HEADER = Path(__file__).with_name("intrinsics.h")


def precompile_intrinsics_in(folder):
    """For the rest of this process and those that it forks. Processes may share the folder."""

    def zig(arguments, cache, lasting=None):
        match arguments:
            case ["cc", *flags, "-c", source, "-o", _] if _uses_intrinsics(source):
                header = _precompiled(flags, Path(folder), cache)
                arguments = [*arguments, "-Xclang", "-include-pch", "-Xclang", header]
        plain_zig(arguments, cache, lasting)

    toolchain.zig = binaries.zig = zig


def _uses_intrinsics(source):
    return re.search(rb'#include "(avx\w+|neon)\.h"', source.read_bytes())


def _precompiled(flags, folder, cache):
    # These differ from one library to the next, and matter only to samebits' own headers.
    flags = [flag for flag in flags if not re.match("-I.|-DSB_WITH_", flag)]
    header = folder / f"{hashlib.sha256(repr(flags).encode()).hexdigest()}.pch"
    with header.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not header.exists():
            plain_zig(["cc", *flags, "-x", "c-header", _HEADER, "-o", header], cache)
    return header
