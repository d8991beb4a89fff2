"""Bytes that may be gigabytes: a model's file, or its packed weights.

Large contents lie in a temporary file that has no name, so that nothing can change them, and are
mapped from there. The pages of a map count as the process's memory once they have been read, so
whoever reads a lot says so with `using`, which gives the earlier pages back. They stay in the
system's file cache, and reading them again costs little.
"""

from __future__ import annotations

import ctypes
import hashlib
import io
import itertools
import math
import mmap
import os
import platform
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from samebits.errors import BackendError

HELD_BYTES = 16 << 20  # more than this goes to a file
_RESIDENT_BYTES = 32 << 20  # of maps, between two releases
_CHUNK_BYTES = 2 << 20  # Linux can map a file in huge pages if it was written in pieces that large
_SLICE_ELEMENTS = 1 << 17  # that NumPy takes at a time
_START_BYTES = 4096  # by which most arrays of one size are told apart

_maps = weakref.WeakValueDictionary[int, "Mapped"]()
_serials = itertools.count()
_lends = ContextVar("lends", default=False)
_used = 0


class Mapped(mmap.mmap):
    """A read-only map, which compares, slices and pickles as `bytes` do. It closes `file`."""

    file: IO[bytes]
    serial: int

    def __new__(cls, file: IO[bytes]) -> Mapped:
        self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
        self.file, self.serial = file, next(_serials)
        _maps[self.serial] = self
        weakref.finalize(self, file.close)
        return self

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, bytes | Mapped) or len(self) != len(other):
            return self is other
        return all(bytes(a) == bytes(b) for a, b in zip(chunks_of(self), chunks_of(other)))

    def __hash__(self) -> int:
        return len(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if _lends.get() and (path := path_of(self.file)):
            return _map_again, (path, path.stat().st_ino, self.serial)
        return bytes, (self[:],)

    def seekable(self) -> bool:
        return True


Content = bytes | Mapped
Piece = Content | memoryview | NDArray[Any]
"""An array stands for its elements' bytes in row-major order."""


def path_of(file: IO[bytes]) -> Path | None:
    """By which Linux opens a file again, even if it has no name."""
    with suppress(OSError):  # /proc may count processes in another namespace than `os.getpid`
        path = Path("/proc", Path("/proc/self").readlink(), "fd", str(file.fileno()))
        return path if os.access(path, os.R_OK) else None
    return None


@contextmanager
def lending_maps() -> Iterator[None]:
    """For a child process: a map is pickled as a way to its file, and must outlive the pickle."""
    token = _lends.set(True)
    try:
        yield
    finally:
        _lends.reset(token)


def _map_again(path: Path, inode: int, _serial: int) -> Mapped:
    """The serial number makes the pickles of two maps differ, since inodes are reused."""
    assert path.stat().st_ino == inode, "the map did not outlive its pickle"
    return Mapped(path.open("rb"))


def as_file(content: Content) -> IO[bytes]:
    """For reading, with a position of its own."""
    if isinstance(content, bytes):
        return io.BytesIO(content)
    return cast(IO[bytes], Mapped(os.fdopen(os.dup(content.file.fileno()), "rb")))


def using(size: int) -> None:
    """Counts bytes that may be read from maps, and now and then gives back all their pages."""
    global _used
    _used += size
    if _used > _RESIDENT_BYTES:
        release_pages()


def release_pages() -> None:
    global _used
    _used = 0
    for mapped in filter(None, (x() for x in _maps.valuerefs())):
        with suppress(OSError, AttributeError):  # the memory is locked, or this is Windows
            mapped.madvise(mmap.MADV_DONTNEED)


def release_heap() -> None:
    if platform.libc_ver()[0] == "glibc":  # which keeps what was freed amid its heap
        ctypes.CDLL(None).malloc_trim(0)


def stays_in_memory(size: int) -> bool:
    return size <= HELD_BYTES


def row_slices(data: NDArray[Any], multiple: int = 1) -> Iterator[slice]:
    """Slices of the first axis, each of a `multiple` of rows, since one tensor may be gigabytes."""
    row = math.prod(data.shape[1:])
    rows = multiple * max(_SLICE_ELEMENTS // max(multiple * row, 1), 1)
    for at in range(0, len(data), rows):
        using(min(rows, len(data)) * row * data.itemsize)
        yield slice(at, at + rows)


def size_of(piece: Piece) -> int:
    return piece.nbytes if isinstance(piece, np.ndarray | memoryview) else len(piece)


def chunks_of(piece: Piece) -> Iterator[memoryview]:
    """Its bytes, a few megabytes at a time. No more than that is ever copied."""
    data = piece if isinstance(piece, np.ndarray) else np.frombuffer(piece, np.uint8)
    data = data.reshape(-1) if data.flags.c_contiguous else data
    row = math.prod(data.shape[1:]) * data.itemsize
    if row > _CHUNK_BYTES:
        yield from itertools.chain.from_iterable(map(chunks_of, data))
        return
    step = _CHUNK_BYTES // row
    for at in range(0, len(data), step):
        chunk = np.ascontiguousarray(data[at : at + step]).reshape(-1).view(np.uint8)
        using(chunk.size)
        yield chunk.data


def sha256_of(piece: Piece) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks_of(piece):
        digest.update(chunk)
    return digest.digest()


class Spool:
    """Contents that are being written. Once large they go to `path`, or to a temporary file."""

    def __init__(self, path: Path | None = None):
        self.size, self._path = 0, path
        self._held = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, piece: Piece) -> None:
        for chunk in chunks_of(piece):
            self._held += chunk
            self.size += len(chunk)
            if not stays_in_memory(self.size):
                self._store(len(self._held) // _CHUNK_BYTES * _CHUNK_BYTES)

    def pad(self, multiple: int) -> None:
        self.write(bytes(-self.size % multiple))

    def content(self) -> Content:
        """All that has been written so far."""
        if self._file is None:
            return bytes(self._held)
        return Mapped(os.fdopen(os.dup(self._store(len(self._held)).fileno()), "rb"))

    def save(self, path: Path) -> None:
        """Leave the contents at `path`. If they have a file of their own, it is moved there."""
        if self._file and self._path:
            self._store(len(self._held)).close()
            shutil.move(self._path, path)
        else:
            with path.open("wb") as file:
                file.writelines(chunks_of(self.content()))

    def _store(self, count: int) -> IO[bytes]:
        try:
            if self._file is None:
                self._file = self._path.open("w+b", 0) if self._path else _temporary_file()
                weakref.finalize(self, self._file.close)
            while count:
                written = self._file.write(memoryview(self._held)[:count])
                self._held, count = self._held[written:], count - written
        except OSError as error:
            if self._path:  # whoever chose it may know another place
                raise
            raise BackendError(
                f"cannot keep a model's tensors in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from None
        return self._file


def _temporary_file() -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0, prefix="samebits-")


def joined(pieces: Iterable[Piece]) -> Content:
    spool = Spool()
    for piece in pieces:
        spool.write(piece)
    return spool.content()


class DistinctPieces:
    """Numbers pieces by their bytes. It copies none, and reads one whole only to be sure."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._alike: dict[tuple[int, bytes], list[int]] = {}
        self._digests: dict[int, bytes] = {}

    def number(self, piece: Piece) -> int:
        data = piece if isinstance(piece, np.ndarray) else np.frombuffer(piece, np.uint8)
        start = data.flat[: _START_BYTES // data.itemsize].tobytes()
        using(0 if data.flags.c_contiguous else data.nbytes)  # a column spans all the pages
        alike = self._alike.setdefault((data.nbytes, start), [])
        if alike and len(start) == data.nbytes:
            return alike[0]
        digest = sha256_of(data) if alike else None
        for number in alike:
            if number not in self._digests:
                self._digests[number] = sha256_of(self.pieces[number])
            if self._digests[number] == digest:
                return number
        alike.append(len(self.pieces))
        self.pieces.append(data)
        return alike[-1]
