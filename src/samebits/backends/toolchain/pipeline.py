"""Compiling a program's kernels on the other cores, while Python generates the next ones.

The compilers are polled whenever a kernel arrives. A thread that tended them would wait for the
interpreter's lock after each system call.
"""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from samebits import runtime
from samebits.backends.toolchain import cache, zig
from samebits.progress import activity

# Starting a compiler costs as much as 5,000 characters of source.
_UNIT_CHARACTERS = 40_000
_LAST_UNIT_CHARACTERS = 10_000  # less is not worth a core that would otherwise be idle
_POLL_SECONDS = 0.001
_QUICKER = "-Xclang", "-disable-lifetime-markers"  # a kernel's arrays live as long as it runs


class Pipeline:
    """Builds a shared library from C functions that need only `header`, one of the runtime's.

    It groups them into translation units, which it writes to `folder`. Parsing the processor's
    intrinsics takes longer than most units, so the header is precompiled, and kept in the cache.
    """

    def __init__(self, command: Sequence[str], header: str, folder: Path, work: Path):
        self._folder, self._work, self._cores = folder.absolute(), work, zig.usable_cores()
        self._include, self._command = f'#include "{header}"\n', [*command, *_QUICKER]
        self._pending: list[str] = []
        self._running: dict[zig.Process, int] = {}  # each with the number of its functions
        self._objects: list[Path] = []
        # A precompiled header names the files that it was made from.
        self._key = f"{header} {self._command} {zig.zig_directory()}"
        self._precompiled, self._precompiler = work / "header.pch", None
        if not cache.find(self._key, lambda entry: shutil.copy(entry / "header.pch", work)):
            source = "-x", "c-header", runtime.path_of(header), "-Xclang", "-fno-pch-timestamp"
            self._precompiler = self._start(*source, "-o", self._precompiled)

    def add(self, function: str) -> None:
        self._pending.append(function)
        if self._has_idle_core() and self._backlog() >= _UNIT_CHARACTERS:
            self._start_unit(_UNIT_CHARACTERS)

    def link(self, last: str, library: Path) -> None:
        """Finish the library, with the `last` of its source."""
        self._pending.append(last)
        with activity("compiling code", self._unfinished()) as advance:
            while self._pending or self._running:
                before = self._unfinished()
                if self._has_idle_core() and self._pending:
                    self._start_unit(min(_UNIT_CHARACTERS, self._fair_share()))
                elif self._running:
                    time.sleep(_POLL_SECONDS)
                advance(before - self._unfinished())
            zig.link_for_host(self._objects, library, self._work)

    def stop(self) -> None:
        for process in self._running:
            process.close()

    def _start(self, *arguments: str | Path, functions: int = 0) -> zig.Process:
        process = zig.Process([*self._command, *arguments], self._work, cwd=self._work)
        self._running[process] = functions
        return process

    def _unfinished(self) -> int:
        return len(self._pending) + sum(self._running.values())

    def _has_idle_core(self) -> bool:
        for process in [x for x in self._running if x.has_ended()]:
            del self._running[process]
            process.finish()
            if process is self._precompiler:
                cache.cached(self._key, lambda entry: shutil.copy(self._precompiled, entry), str)
        return len(self._running) < self._cores and self._precompiler not in self._running

    def _backlog(self) -> int:
        return sum(map(len, self._pending))

    def _fair_share(self) -> int:
        return max(self._backlog() // self._cores, _LAST_UNIT_CHARACTERS)

    def _start_unit(self, least: int) -> None:
        """Units are large while much is pending, and then smaller, so that all end together."""
        wanted, taken = max(least, self._fair_share() // 2), list[str]()
        self._pending.sort(key=len)
        while self._pending and (wanted > 0 or self._backlog() < _LAST_UNIT_CHARACTERS):
            taken.append(self._pending.pop())
            wanted -= len(taken[-1])
        source = self._folder / f"kernels{len(self._objects)}.c"
        source.write_text("\n".join([self._include, *taken]))
        self._objects.append(self._work / f"{source.stem}.o")
        header = "-Xclang", "-include-pch", "-Xclang", self._precompiled
        self._start(*header, "-c", source, "-o", self._objects[-1], functions=len(taken))


@contextmanager
def pipeline(command: Sequence[str], header: str, folder: Path) -> Iterator[Pipeline]:
    """No compiler outlives the block."""
    with tempfile.TemporaryDirectory(prefix="samebits-", ignore_cleanup_errors=True) as work:
        found = Pipeline(command, header, folder, Path(work).absolute())
        try:
            yield found
        finally:
            found.stop()
