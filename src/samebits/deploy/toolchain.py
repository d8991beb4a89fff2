"""The C compiler: the clang that the ziglang wheel carries."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from samebits import runtime
from samebits.deploy.cache import directory
from samebits.errors import BackendError

EXACT_FLAGS = ("-std=c99", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
"""What every build of generated code needs."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _zig_directory() -> Path:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise BackendError("the C compiler is missing. Install it with `pip install ziglang`.")
    return Path(package.origin).parent


def lasting_cache() -> Path | None:
    """A folder for zig beside our own cache, if that can be had and nobody else can write to it."""
    folder = directory().with_name("zig")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and not folder.stat().st_mode & 0o022:
            return folder
    return None


def zig(arguments: Sequence[str | Path], cache: Path, lasting: Path | None = None) -> None:
    """Run a zig command, which keeps its own intermediate files in `cache`.

    A target's support libraries take seconds to build, and go to `lasting` if there is one.
    """
    caches = {"ZIG_LOCAL_CACHE_DIR": str(cache), "ZIG_GLOBAL_CACHE_DIR": str(lasting or cache)}
    command = [_zig_directory() / "zig", *arguments]
    try:
        done = subprocess.run(command, env=os.environ | caches, capture_output=True, check=False)
    except OSError as error:
        raise BackendError(f"cannot start the C compiler: {error}. Reinstall ziglang.") from None
    if done.returncode:
        raise BackendError(
            f"the C compiler failed:\n{done.stderr.decode(errors='replace')[-2000:]}"
        )


def build_host_library(sources: Sequence[Path], flags: Sequence[str], library: Path) -> None:
    """A shared library for this process, which already holds whatever it needs of the C library."""
    common = [
        "cc",
        *EXACT_FLAGS,
        "-mcpu=baseline",
        *flags,
        "-fPIC",
        "-g0",
        f"-I{runtime.DIRECTORY}",
    ]
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        cache = Path(folder)
        inputs = list(sources)
        if len(sources) > 1:
            inputs = [cache / f"{number}.o" for number in range(len(sources))]
            commands = [[*common, "-c", str(c), "-o", str(o)] for c, o in zip(sources, inputs)]
            with ThreadPoolExecutor(usable_cores()) as pool:
                list(pool.map(lambda command: zig(command, cache), commands))
        zig([*common, "-shared", "-nostdlib", *inputs, "-o", library], cache)
