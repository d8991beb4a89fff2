"""Standard output and standard error, either of which may be full, closed or a broken pipe."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO


class OutputLost(BaseException):
    """Standard output failed. Like `KeyboardInterrupt`, it passes libraries' `except Exception`."""

    def __init__(self, cause: OSError):
        self.cause = cause


class _SafeStream:
    """A stream that drops what it cannot write. If it `holds_result`, it raises `OutputLost`."""

    def __init__(self, stream: TextIO, holds_result: bool):
        self._stream, self._holds_result = stream, holds_result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # Python flushes once more as it exits, and would print a second failure.
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._holds_result:
                raise OutputLost(error) from None
        return len(text)


def _stand_in(descriptor: int) -> TextIO:
    """Replaces a closed stream. Writes still fail, but no later file can get its descriptor."""
    if (opened := os.open(os.devnull, os.O_RDONLY)) != descriptor:
        os.dup2(opened, descriptor)
        os.close(opened)
    os.set_inheritable(descriptor, True)
    return open(descriptor, "w", closefd=False)


@contextmanager
def guarded_streams() -> Iterator[None]:
    stdout, stderr = sys.stdout or _stand_in(1), sys.stderr or _stand_in(2)
    if isinstance(stdout, io.TextIOWrapper):  # the locale may lack letters of a tensor's name
        stdout.reconfigure(errors="backslashreplace")
    with redirect_stdout(_SafeStream(stdout, True)), redirect_stderr(_SafeStream(stderr, False)):
        yield
