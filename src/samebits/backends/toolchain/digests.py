"""The hashes of large files, kept in the cache so that a start need not read gigabytes."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from samebits.backends.toolchain import cache
from samebits.content import stays_in_memory
from samebits.errors import BackendError
from samebits.files import Stamp, stamp_of


def recalled_digest(file: IO[bytes], compute: Callable[[], bytes]) -> tuple[bytes, Stamp | None]:
    """`compute()`, from now or from when the file last had these contents, and their stamp."""
    if (stamp := stamp_of(file)) is None or stays_in_memory(stamp.size):
        return compute(), None
    if found := cache.find_json(key := f"digest {stamp}"):
        return bytes.fromhex(found), stamp
    try:  # writing through a map advances the time only if the page is clean, as all are after this
        os.fsync(file.fileno())
    except OSError:
        return compute(), None
    digest = compute()
    if stamp_of(file) != stamp:
        return digest, None
    with suppress(BackendError):
        cache.cached_json(key, digest.hex)
    return digest, stamp
