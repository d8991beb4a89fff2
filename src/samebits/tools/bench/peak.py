"""The processor's measured limit: how many multiply-adds one core can do in a second."""

from __future__ import annotations

import ctypes
import time

from samebits import runtime
from samebits.backends import native
from samebits.codegen.cpu.isa import Isa

_TIMED_RUNS, _REPEATS = 40, 1000


def peak_rates(isa: Isa) -> dict[str, float]:
    """Multiply-adds a second, for "float" and for "integer". Scalar code is not measured."""
    if isa.header is None:
        return {}
    group = 4 if isa.dot_bytes else 2
    flags = [
        *isa.flags,
        f'-DSB_HEADER="{isa.header}"',
        f"-DSB_LANES={isa.lanes}",
        f"-DSB_REGISTERS={isa.registers}",
        f"-DSB_GROUP={group}",
    ]
    library = native.cached_library("peak", lambda: runtime.files("peak.c"), flags)
    memory, rates = native.aligned_bytes(1 << 13), {}
    for kind in ("float", "integer"):
        function = getattr(library, f"sb_{kind}_peak")
        function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_int), ctypes.c_double
        rates[kind] = 0.0
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            done = function(memory.ctypes.data, _REPEATS)
            rates[kind] = max(rates[kind], done / (time.perf_counter() - start))
    return rates
