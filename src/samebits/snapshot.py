"""Files as they were when a model was opened, whatever happens to them afterwards.

A map of the user's file would show every later write, and crash the process if the file shrank.
So what is mapped is a private copy, which is made only when the contents are needed. A start from
the cache needs just the digest.
"""

from __future__ import annotations

import hashlib
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from io import BufferedReader
from pathlib import Path
from typing import IO, NamedTuple

from samebits.content import Content, Spool, path_of, sha256_of, stays_in_memory
from samebits.errors import BackendError, InputError
from samebits.files import Stamp, reading, stamp_of

_CHUNK_BYTES = 1 << 20
_ALIGNMENT = 64  # of each file's copy, so that its tensors are aligned as they were


class Hashed(NamedTuple):
    """A file's SHA-256. If there is a `stamp`, the file has these contents while it has that."""

    digest: bytes
    stamp: Stamp | None = None


Recall = Callable[[IO[bytes], Callable[[], bytes]], tuple[bytes, Stamp | None]]
"""Gives an open file's `Hashed` from an earlier process, or else from the function."""


def changed(path: Path | str) -> InputError:
    return InputError(f"{path} has changed since the model was opened. Open it again.")


def _copy(file: IO[bytes], spool: Spool) -> None:
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        spool.write(chunk)


def _digest(file: BufferedReader) -> bytes:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").digest()


def _is_as_hashed(file: IO[bytes], known: Hashed | None) -> bool:
    return known is not None and known.stamp is not None and known.stamp == stamp_of(file)


class ModelFile:
    """A model's own file. `read` gives the contents that `digest` stands for, or raises."""

    def __init__(self, path: Path, recall: Recall):
        self._name, self._path = path, path.absolute()  # the process may change its folder
        self._unclaimed: Content | None = None
        self._held: IO[bytes] | None = None

        def compute() -> bytes:
            self._unclaimed = _contents(file)
            return sha256_of(self._unclaimed)

        with reading(path) as file:
            self._hashed = Hashed(*recall(file, compute))
            self.digest = self._hashed.digest
            if self._unclaimed is None:  # it may be deleted or replaced before it is read
                self._held = os.fdopen(os.dup(file.fileno()), "rb")
                weakref.finalize(self, self._held.close)

    def claim(self) -> Content | None:
        """Hand over the contents, if they were read to find the digest."""
        content, self._unclaimed = self._unclaimed, None
        return content

    def read(self) -> Content:
        with reading((self._held and path_of(self._held)) or self._path) as file:
            content = _contents(file)
            if not _is_as_hashed(file, self._hashed) and sha256_of(content) != self.digest:
                raise changed(self._name)
        return content


def _contents(file: IO[bytes]) -> Content:
    if not stays_in_memory(os.fstat(file.fileno()).st_size):
        with suppress(BackendError):  # if there is no room for a copy, it stays in memory
            _copy(file, spool := Spool())
            return spool.content()
    if file.seekable():
        file.seek(0)
    return file.read()


def _version(path: Path) -> tuple[int, int, int]:
    with reading(path) as file:
        status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


class Snapshot:
    """The other files that hold part of a model. `contents` matches `digest`, or raises."""

    def __init__(self, paths: Iterable[Path] = ()):
        self._versions = {path: _version(path) for path in paths}
        self._hashed: dict[Path, Hashed] = {}

    @property
    def paths(self) -> list[Path]:
        return list(self._versions)

    @property
    def was_read(self) -> bool:
        return "_copies" in vars(self)

    def digest(self, recall: Recall = lambda _, compute: (compute(), None)) -> bytes:
        """A hash of each file. It is remembered, since the files may be gigabytes."""
        for path in self._versions.keys() - self._hashed.keys():
            with reading(path) as file:
                hashed = Hashed(*recall(file, partial(_digest, file)))
            self._check_version(path)
            self._hashed[path] = hashed
        self.check()
        return b"".join(self._hashed[path].digest for path in self._versions)

    def digest_of(self, path: Path) -> bytes:
        """One file's SHA-256."""
        self.digest()
        return self._hashed[path].digest

    def check(self) -> None:
        for path in self._versions:
            self._check_version(path)

    def follow(self, earlier: Snapshot) -> None:
        """Accept only the contents that an `earlier` snapshot of the same files stands for."""
        for path, version in self._versions.items():
            if earlier._versions.get(path) != version:
                raise changed(path)
        for path, hashed in self._hashed.items():
            earlier._agree(path, hashed.digest)
        self._hashed = earlier._hashed

    def contents(self, path: Path) -> memoryview:
        return self._copies[path]

    def _check_version(self, path: Path) -> None:
        if _version(path) != self._versions[path]:
            raise changed(path)

    def _agree(self, path: Path, digest: bytes) -> None:
        """A write may leave the file's version as it was, so the hashes are compared too."""
        if self._hashed.setdefault(path, Hashed(digest)).digest != digest:
            raise changed(path)

    @cached_property
    def _copies(self) -> dict[Path, memoryview]:
        """They share one temporary file, since a model may have a file for each tensor."""
        spool, ranges, doubtful = Spool(), {}, []
        for path in self._versions:
            spool.pad(_ALIGNMENT)
            with reading(path) as file:
                start = spool.size
                _copy(file, spool)
                ranges[path] = slice(start, spool.size)
                if not _is_as_hashed(file, self._hashed.get(path)):
                    doubtful.append(path)
        self.check()
        whole = memoryview(spool.content())
        for path in doubtful:
            self._agree(path, sha256_of(whole[ranges[path]]))
        return {path: whole[part] for path, part in ranges.items()}
