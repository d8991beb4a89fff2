"""The weights that a model's programs share, in the cache and in memory.

The first program to be compiled stores its large constants. Later ones find theirs there by
content, and keep any that they do not find.
"""

from __future__ import annotations

import gc
import hashlib
import json
import weakref
from pathlib import Path

import numpy as np

from samebits.backends.native import aligned_bytes
from samebits.backends.toolchain import cache
from samebits.codegen.memory import Blob, MemoryBlock, digest_of
from samebits.content import Mapped, release_heap, release_pages
from samebits.ir import Array

# A larger blob is mapped, so that sessions and processes share it. A smaller one gets huge pages.
_READ_BYTES = 256 << 20
_READ_SHARED_BYTES = 64 << 20  # several processes often serve one model of varying sizes
_loaded: weakref.WeakValueDictionary[tuple[Path, str], SharedWeights] = (
    weakref.WeakValueDictionary()
)


def release_compilers_memory(weights: Blob) -> None:
    """A graph that was just compiled has cycles, and holds the same weights."""
    if weights.size > _READ_SHARED_BYTES:
        gc.collect()
        release_heap()
    release_pages()


def read_blob(path: Path, is_shared: bool = False, is_mapped: bool = False) -> Array:
    size = path.stat().st_size
    if size > (0 if is_mapped else _READ_SHARED_BYTES if is_shared else _READ_BYTES):
        return np.frombuffer(Mapped(path.open("rb")), np.uint8)
    memory = aligned_bytes(size)
    with path.open("rb") as file:
        file.readinto(memory.data)
    return memory


def _index_of(blob: Blob) -> bytes:
    return json.dumps({digest: x.offset for digest, x in blob.by_content.items()}).encode()


def identity_of(blob: Blob) -> str:
    return hashlib.sha256(_index_of(blob)).hexdigest()


class SharedWeights:
    """`identity` differs between any two with other contents, or in another order."""

    def __init__(self, folder: Path):
        index = (folder / "index.json").read_bytes()
        self.identity, self._offsets = hashlib.sha256(index).hexdigest(), json.loads(index)
        self.memory = read_blob(folder / "shared_weights", is_shared=True)

    @staticmethod
    def find(key: str) -> SharedWeights | None:
        place = cache.directory(), key
        if found := _loaded.get(place) or cache.find(key, SharedWeights):
            _loaded[place] = found
        return found

    @staticmethod
    def store(key: str, blob: Blob) -> SharedWeights:
        """The weights under `key`, which are not `blob` if another process stored some first."""

        def write(folder: Path) -> None:
            (folder / "index.json").write_bytes(_index_of(blob))
            blob.save(folder / "shared_weights")

        found = _loaded[cache.directory(), key] = cache.cached(key, write, SharedWeights)
        return found

    def block_of(self, region: int, data: Array) -> MemoryBlock | None:
        offset = self._offsets.get(digest_of(data))
        return None if offset is None else MemoryBlock(data.nbytes, region, offset)
