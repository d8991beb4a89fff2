"""Sending arrays through a pipe. All of a model's tensors can go to disk on the way."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from typing import IO, Any

from samebits.content import Spool, stays_in_memory

_PIECE = 1 << 20
_ALIGNMENT = 64


def send(item: object, pipe: IO[bytes]) -> None:
    """The arrays' bytes follow the pickle, so that the reader can choose where they go."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(item, 5, buffer_callback=buffers.append)
    pickle.dump((pickled, [x.raw().nbytes for x in buffers]), pipe)
    pipe.writelines(x.raw() for x in buffers)
    pipe.flush()


def receive(pipe: IO[bytes], may_spill: bool = False) -> Any:
    """With `may_spill`, large arrays are read-only views of a temporary file."""
    pickled, sizes = pickle.load(pipe)
    if may_spill and not stays_in_memory(sum(sizes)):
        return pickle.loads(pickled, buffers=_spilled(pipe, sizes))
    return pickle.loads(pickled, buffers=[bytearray().join(_pieces(pipe, x)) for x in sizes])


def _pieces(pipe: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        if not (piece := pipe.read(min(size, _PIECE))):
            raise EOFError
        size -= len(piece)
        yield piece


def _spilled(pipe: IO[bytes], sizes: Sequence[int]) -> list[memoryview]:
    spool, starts = Spool(), []
    for size in sizes:
        spool.pad(_ALIGNMENT)
        starts.append(spool.size)
        for piece in _pieces(pipe, size):
            spool.write(piece)
    view = memoryview(spool.content())
    return [view[start : start + size] for start, size in zip(starts, sizes)]
