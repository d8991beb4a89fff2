"""The C runtime as Python sees it: its structures, its functions, and the processor's features."""

from __future__ import annotations

import ctypes
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

import numpy as np

from samebits import runtime
from samebits.backends.toolchain import cache, zig
from samebits.backends.toolchain.zig import architecture, build_host_library, operating_system
from samebits.codegen.cpu.isa import ISAS, Isa, feature_detection
from samebits.errors import InputError
from samebits.ir import Array

FINISHED, PAUSED, CHECK_FAILED = 0, 1, 4  # of `sb_progress`
_PAGE = 4096


class SbFailure(ctypes.Structure):
    """`sb_failure`. An `sb_check` starts with its number."""

    _fields_ = (("check", ctypes.POINTER(c_uint32)), ("value", c_int64))


class SbRun(ctypes.Structure):
    """`sb_run`."""

    _fields_ = (
        *((name, c_void_p) for name in ("program", "regions", "scratch", "launch", "launcher")),
        ("next_instruction", c_uint32),
        ("cancel", c_int),
        ("failure", SbFailure),
    )


def host_key() -> str:
    """The part of a cache key that tells apart the machines that share a cache."""
    return f"{operating_system()} {architecture()}"


def load_library(path: Path) -> ctypes.CDLL:
    """Loaded code is mapped, so a tool that rewrote the cache in place would crash the process.

    Linux therefore loads a private copy if it can. Windows locks the file, and macOS would spend
    time scanning each new copy.
    """
    if operating_system() == "linux":
        with suppress(OSError), tempfile.NamedTemporaryFile(prefix="samebits-") as copy:
            shutil.copyfile(path, copy.name)
            return ctypes.CDLL(copy.name)
    return ctypes.CDLL(str(path))


def cached_library(
    name: str, files: Callable[[], Mapping[str, str]], flags: Sequence[str] = ()
) -> ctypes.CDLL:
    """A library for this process. `files()` gives its sources by name, if it has to be built."""

    def write(folder: Path) -> None:
        _write_files(files(), folder)
        build_host_library(sorted(folder.glob("*.c")), flags, folder / f"{name}.so")

    key = _library_key(name, flags)
    return cache.cached(key, write, lambda entry: load_library(entry / f"{name}.so"))


def _library_key(name: str, flags: Sequence[str]) -> str:
    return f"{name} {host_key()} {flags}"


def _write_files(files: Mapping[str, str], folder: Path) -> None:
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")


def runtime_files() -> dict[str, str]:
    """One source, since a compiler takes longer to start than to read these."""
    parts = map(runtime.text_of, ("threads.c", "binding.c", "execute.c", "timing.c", "features.c"))
    return {"runtime.c": "".join(parts), "config.h": feature_detection(ISAS.values())}


@contextmanager
def building_runtime() -> Iterator[None]:
    """If the cache lacks the runtime library, compile it while the block runs.

    If the cache could not keep the result, that is left to `runtime_library`.
    """
    key, compiler = _library_key("runtime", ()), None
    with ExitStack() as stack:
        if not (runtime_library.cache_info().currsize or cache.has(key)) and cache.is_writable():
            with suppress(OSError):  # `runtime_library` will try again, and say what is wrong
                folder = tempfile.TemporaryDirectory(prefix="samebits-", ignore_cleanup_errors=True)
                _write_files(runtime_files(), work := Path(stack.enter_context(folder)))
                files = "-c", str(work / "runtime.c"), "-o", str(compiled := work / "runtime.o")
                compiler = zig.Process([*zig.host_compiler([]), *files], work)
                stack.callback(compiler.close)
        yield
        if compiler:
            compiler.finish()
            cache.cached(
                key, lambda at: zig.link_for_host([compiled], at / "runtime.so", work), str
            )


@functools.cache
def runtime_library() -> ctypes.CDLL:
    library = cached_library("runtime", runtime_files)
    library.sb_execute.argtypes = c_void_p, c_uint32
    library.sb_bind.argtypes, library.sb_bind.restype = (c_void_p,) * 4, c_uint32
    library.sb_bound_size.argtypes, library.sb_bound_size.restype = (c_void_p,), c_size_t
    library.sb_pool_create.argtypes, library.sb_pool_create.restype = (c_int, c_size_t), c_void_p
    library.sb_pool_destroy.argtypes, library.sb_pool_destroy.restype = (c_void_p,), None
    return library


def address_of(function: object) -> int | None:
    return ctypes.cast(function, c_void_p).value  # type: ignore[arg-type]


def host_isas() -> list[Isa]:
    """The instruction sets that this processor has, with the best last."""
    features = runtime_library().sb_cpu_features()
    return [
        isa
        for isa in ISAS.values()
        if isa.architecture in (None, architecture()) and isa.features & ~features == 0
    ]


def chosen_isa() -> Isa:
    """The best instruction set that the processor has and `SAMEBITS_ISA` allows."""
    cap = os.environ.get("SAMEBITS_ISA")
    if not cap:
        return host_isas()[-1]
    if cap not in ISAS:
        raise InputError(f"SAMEBITS_ISA is {cap!r}. Set it to one of {', '.join(ISAS)}.")
    order = list(ISAS)
    return [
        isa
        for isa in host_isas()
        if isa.architecture in (None, ISAS[cap].architecture)
        and order.index(isa.name) <= order.index(cap)
    ][-1]


def data_address(x: Array) -> int:
    """`x.ctypes.data`, ten times as quickly. NumPy's ABI puts it first in the object."""
    return ctypes.c_size_t.from_address(id(x) + object.__basicsize__).value


def aligned_bytes(size: int) -> Array:
    memory = np.zeros(size + _PAGE, np.uint8)
    start = -memory.ctypes.data % _PAGE
    return memory[start : start + size]
