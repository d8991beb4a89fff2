"""Sending arrays through a pipe. All of a model's tensors can go to disk on the way."""

from __future__ import annotations

import mmap
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any
from weakref import WeakSet

from samebits.errors import BackendError

_FITS_IN_MEMORY = 16 << 20  # bytes
_PIECE = 1 << 20
_ALIGNMENT = 64

_maps = WeakSet[mmap.mmap]()
_used = 0


def send(item: object, pipe: IO[bytes]) -> None:
    """The arrays' bytes follow the pickle, so that the reader can choose where they go."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(item, 5, buffer_callback=buffers.append)
    pickle.dump((pickled, [x.raw().nbytes for x in buffers]), pipe)
    pipe.writelines(x.raw() for x in buffers)
    pipe.flush()


def receive(pipe: IO[bytes], may_spill: bool = False) -> Any:
    """With `may_spill`, large arrays are read-only views of a temporary file. See `using`."""
    pickled, sizes = pickle.load(pipe)
    if may_spill and sum(sizes) > _FITS_IN_MEMORY:
        return pickle.loads(pickled, buffers=_spilled(pipe, sizes))
    return pickle.loads(pickled, buffers=[bytearray().join(_pieces(pipe, x)) for x in sizes])


def using(size: int) -> None:
    """Counts bytes of received arrays that are about to be read, and evicts those read earlier."""
    global _used
    _used += size
    if _used > _FITS_IN_MEMORY and hasattr(mmap, "MADV_DONTNEED"):
        _used = size
        for mapped in list(_maps):
            mapped.madvise(mmap.MADV_DONTNEED)


def _pieces(pipe: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        if not (piece := pipe.read(min(size, _PIECE))):
            raise EOFError
        size -= len(piece)
        yield piece


def _spilled(pipe: IO[bytes], sizes: Sequence[int]) -> list[memoryview]:
    starts = []
    try:
        with tempfile.TemporaryFile() as file:
            for size in sizes:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                starts.append(file.tell())
                file.writelines(_pieces(pipe, size))
            file.flush()
            _maps.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise BackendError(
            f"the model's tensors need {sum(sizes) / 1e6:.0f} MB in {tempfile.gettempdir()}: "
            f"{error.strerror}. Set TMPDIR to a folder with more room."
        ) from error
    return [memoryview(mapped)[start : start + size] for start, size in zip(starts, sizes)]
