"""The C compiler: the clang that the ziglang wheel carries."""

from __future__ import annotations

import importlib.util
import math
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from samebits import runtime
from samebits.backends.toolchain import windows
from samebits.backends.toolchain.cache import directory, is_private
from samebits.errors import BackendError, InputError

EXACT_FLAGS = ("-std=c99", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
"""What every build of generated code needs."""

_TIME_LIMIT = 1800  # seconds for one command. Most take a few, but LLVM has hung for ever
_OPERATING_SYSTEMS = {"linux": "linux-gnu", "macos": "macos.11.0", "windows": "windows-gnu"}
_CLANG_SYSTEMS = _OPERATING_SYSTEMS | {"macos": "apple-macos11"}
_ARCHITECTURES = ("x86_64", "aarch64")


def operating_system() -> str:
    return {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)


def architecture() -> str:
    """The architecture of this process. `platform.machine` ignores emulation on Windows."""
    on_windows = sys.platform == "win32"
    machine = sysconfig.get_platform().removeprefix("win-") if on_windows else platform.machine()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def triple_of(system: str, architecture: str) -> str:
    """Given a triple, zig uses its own headers. Only for "native" does it need the system's."""
    known = system in _OPERATING_SYSTEMS and architecture in _ARCHITECTURES
    return f"{architecture}-{_OPERATING_SYSTEMS[system]}" if known else "native"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def zig_directory() -> Path:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise BackendError("the C compiler is missing. Install it with `pip install ziglang`.")
    return Path(package.origin).parent


def lasting_cache() -> Path | None:
    """A folder for zig beside our own cache, if that can be had and nobody else can write to it."""
    folder = directory().with_name("zig")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and is_private(folder):
            return folder
    return None


def _time_limit() -> float:
    if not (text := os.environ.get("SAMEBITS_COMPILER_TIMEOUT")):
        return _TIME_LIMIT
    with suppress(ValueError):
        if 0 < (seconds := float(text)) <= threading.TIMEOUT_MAX:
            return seconds
    raise InputError(f"SAMEBITS_COMPILER_TIMEOUT is {text!r}. Set it to a number of seconds.")


def _limit_processor_time(process: int, seconds: float) -> None:
    """`zig cc` runs clang in a child, which killing zig would leave running. It inherits this."""
    if sys.platform == "linux":
        import resource

        with suppress(OSError, ValueError):  # it has ended, or has a lower limit already
            resource.prlimit(process, resource.RLIMIT_CPU, (math.ceil(seconds),) * 2)


class Process:
    """A zig command, which keeps its own intermediate files in `cache`.

    A target's support libraries take seconds to build, and go to `lasting` if there is one.
    """

    def __init__(
        self,
        arguments: Sequence[str | Path],
        cache: Path,
        lasting: Path | None = None,
        cwd: Path | None = None,
    ):
        self._limit, self._is_overdue = _time_limit(), False
        caches = {"ZIG_LOCAL_CACHE_DIR": str(cache), "ZIG_GLOBAL_CACHE_DIR": str(lasting or cache)}
        command, environment = [zig_directory() / "zig", *arguments], os.environ | caches
        environment.pop("CPATH", None)  # its headers would come before the compiler's own
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115  (a pipe could fill, and block it)
        try:
            self._process = subprocess.Popen(
                command, cwd=cwd, env=environment, stdout=self._messages, stderr=self._messages
            )
        except OSError as error:
            self._messages.close()
            raise BackendError(
                f"cannot start the C compiler: {error}. Reinstall ziglang."
            ) from None
        _limit_processor_time(self._process.pid, self._limit * usable_cores())
        # `wait` with a timeout would poll, and so add up to 50 ms to each command.
        self._timer = threading.Timer(self._limit, self._give_up)
        self._timer.daemon = True
        self._timer.start()

    def _give_up(self) -> None:
        self._is_overdue = True
        self._process.kill()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def finish(self) -> None:
        """Wait for it, and raise if it failed."""
        try:
            if status := self._process.wait():
                if self._is_overdue:
                    raise BackendError(
                        f"the C compiler did not finish in {self._limit:g} s. If the model is huge "
                        "or the machine slow, set SAMEBITS_COMPILER_TIMEOUT to more seconds. If it "
                        "hangs, another instruction set gives other code and the same bits: "
                        "set SAMEBITS_ISA=generic, or for a library pass --isa generic."
                    )
                self._messages.seek(0)
                messages = self._messages.read().decode(errors="replace")
                silent = f"it ended with status {status}. Check that enough memory is free."
                raise BackendError(f"the C compiler failed:\n{messages[-2000:] or silent}")
        finally:
            self.close()

    def close(self) -> None:
        """Stop it, if it still runs."""
        self._timer.cancel()
        self._timer.join()
        self._process.kill()
        self._process.wait()
        self._messages.close()


def zig(arguments: Sequence[str | Path], cache: Path, lasting: Path | None = None) -> None:
    Process(arguments, cache, lasting).finish()


def system_libraries(triple: str, work: Path) -> list[str | Path]:
    """The linker arguments that give a shared library the C library, without building zig's own.

    Linux finds the functions in the process, and on macOS zig always links libSystem.
    """
    inputs: list[str | Path] = ["-nostdlib"]
    machine, _, system = triple.partition("-")
    if system.startswith("windows"):
        start_up, source = work / "windows_dll.o", runtime.path_of("windows_dll.c")
        zig(["cc", "-target", triple, "-O2", "-g0", "-c", source, "-o", start_up], work)
        inputs.append(start_up)
        for name in windows.IMPORTS:
            listing, library = work / f"{name}.def", work / f"{name}.lib"
            listing.write_text(windows.definition(name))
            zig(["dlltool", "-m", windows.MACHINES[machine], "-d", listing, "-l", library], work)
            inputs.append(library)
    return inputs


def host_triple() -> str:
    return triple_of(operating_system(), architecture())


def host_compiler(flags: Sequence[str]) -> list[str]:
    """The start of a zig command that compiles or links for this process."""
    target = "-target", host_triple(), "-mcpu=baseline"
    return ["cc", *target, *EXACT_FLAGS, *flags, "-fPIC", "-g0", *runtime.INCLUDE_FLAGS]


def kernel_compiler(flags: Sequence[str], clang_flags: str) -> list[str]:
    """Like `host_compiler`, for code that needs no C library. Both sets of flags mean the same.

    Where it can, this runs clang itself, since `zig cc` takes longer than a small kernel does.
    """
    if host_triple() == "native":
        return host_compiler(flags)
    target = "-target", f"{architecture()}-{_CLANG_SYSTEMS[operating_system()]}"
    alone = "-ffreestanding", "-fbuiltin", "-fno-stack-protector", "-fPIC", "-nostdinc"
    includes = "-isystem", str(zig_directory() / "lib" / "include"), *runtime.INCLUDE_FLAGS
    frames = "-fno-omit-frame-pointer"  # or else clang spills vectors to an unaligned stack
    options = *target, *EXACT_FLAGS, *alone, frames, *includes, *shlex.split(clang_flags)
    return ["clang", "--no-default-config", *options]


def only_intrinsics(extensions: Sequence[str]) -> list[str]:
    """Flags to read only these parts of `immintrin.h`, since all of it takes thrice as long.

    `-include` takes no path with a double quote in it, so these are bare names. It looks for them
    in the working directory first, so run the compiler in a folder of our own.
    """
    parts = [flag for x in extensions for flag in ("-include", f"{x}intrin.h")]
    return ["-D__IMMINTRIN_H", *parts] if parts else []


def build_host_library(sources: Sequence[Path], flags: Sequence[str], library: Path) -> None:
    """A shared library for this process. Every system loads one whatever its suffix."""
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        work = Path(folder)
        objects = [work / f"{number}.o" for number in range(len(sources))]

        def compile_one(source: Path, target: Path) -> None:
            zig([*host_compiler(flags), "-c", source, "-o", target], work)

        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(compile_one, sources, objects))
        link_for_host(objects, library, work)


def link_for_host(objects: Sequence[Path], library: Path, work: Path) -> None:
    linked, system = work / library.name, system_libraries(host_triple(), work)
    zig([*host_compiler([]), "-shared", *objects, *system, "-o", linked], work)
    shutil.copy(linked, library)  # so that a full disk is an OSError, which `cached` handles
