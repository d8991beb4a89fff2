"""Files as they were when a model was opened, whatever happens to them afterwards.

A map of the user's file would show every later write, and crash the process if the file shrank.
So the files are copied, when first read, into one temporary file that has no name.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from samebits.content import Mapped
from samebits.errors import BackendError, InputError
from samebits.files import reading

_CHUNK_BYTES = 1 << 20
_ALIGNMENT = 64  # of each file's copy, so that its tensors are aligned as they were

Recall = Callable[[Path, Callable[[], bytes]], bytes]
"""Gives a file's hash from an earlier process, or else from the function."""


def _version(path: Path) -> tuple[int, int, int]:
    with reading(path) as file:
        status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _chunks(path: Path) -> Iterator[bytes]:
    with reading(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def changed(path: Path) -> InputError:
    return InputError(f"{path} has changed since the model was opened. Open it again.")


class Snapshot:
    """`contents` matches `digest`, or raises. Starting from the cache needs only the digest."""

    def __init__(self, paths: Iterable[Path] = ()):
        self._versions = {path: _version(path) for path in paths}
        self._digests: dict[Path, bytes] = {}
        self._mapped: Callable[[], mmap.mmap | None] = lambda: None  # alive while an array uses it

    @property
    def paths(self) -> list[Path]:
        return list(self._versions)

    @property
    def was_read(self) -> bool:
        return "_copy" in vars(self)

    def digest(self, recall: Recall = lambda _, compute: compute()) -> bytes:
        """A hash of each file. It is remembered, since the files may be gigabytes."""
        for path in self._versions:
            if path not in self._digests:
                self._digests[path] = recall(path, partial(self._read, path, lambda _: None))
        self.check()
        return b"".join(self._digests[path] for path in self._versions)

    def digest_of(self, path: Path) -> bytes:
        """One file's SHA-256."""
        self.digest()
        return self._digests[path]

    def check(self) -> None:
        for path in self._versions:
            self._check_version(path)

    def follow(self, earlier: Snapshot) -> None:
        """Accept only the contents that an `earlier` snapshot of the same files stands for."""
        for path, version in self._versions.items():
            if earlier._versions.get(path) != version:
                raise changed(path)
        for path, digest in self._digests.items():
            if earlier._digests.setdefault(path, digest) != digest:
                raise changed(path)
        self._digests = earlier._digests

    def contents(self, path: Path) -> memoryview:
        copy, ranges = self._copy
        if (mapped := self._mapped()) is None:
            mapped = Mapped(os.fdopen(os.dup(copy.fileno()), "rb"))
            self._mapped = weakref.ref(mapped)
        return memoryview(mapped)[ranges[path]]

    def _check_version(self, path: Path) -> None:
        if _version(path) != self._versions[path]:
            raise changed(path)

    def _read(self, path: Path, consume: Callable[[bytes], object]) -> bytes:
        """A write may leave the file's timestamp unchanged, so the hashes are compared too."""
        digest = hashlib.sha256()
        for chunk in _chunks(path):
            digest.update(chunk)
            consume(chunk)
        self._check_version(path)
        if self._digests.setdefault(path, digest.digest()) != digest.digest():
            raise changed(path)
        return digest.digest()

    @cached_property
    def _copy(self) -> tuple[IO[bytes], dict[Path, slice]]:
        ranges = {}
        try:
            with ExitStack() as unless_complete:
                copy = unless_complete.enter_context(tempfile.TemporaryFile(prefix="samebits-"))
                for path in self._versions:
                    start = copy.tell()
                    self._read(path, copy.write)
                    ranges[path] = slice(start, copy.tell())
                    copy.write(bytes(_ALIGNMENT - copy.tell() % _ALIGNMENT))  # never empty
                copy.flush()
                weakref.finalize(self, unless_complete.pop_all().close)
        except OSError as error:
            raise BackendError(f"cannot copy the model's weights: {error}. Check TMPDIR.") from None
        return copy, ranges
