"""The cache of compiled code: a folder for each entry, which appears whole or not at all."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import logging
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import platformdirs

from samebits.errors import BackendError

T = TypeVar("T")
log = logging.getLogger("samebits")

MAX_BYTES = 4 << 30  # the least recently used entries go once there is more
SWEEP_INTERVAL = 20  # seconds; a sweep looks at every entry
_CHECKSUMS = "checksums.json"
_ABANDONED_AFTER = 24 * 3600  # seconds; an unfinished entry this old belongs to a dead process


def directory() -> Path:
    return (
        Path(os.environ.get("SAMEBITS_CACHE") or platformdirs.user_cache_dir("samebits")) / "code"
    )


@functools.cache
def _compiler_digest() -> bytes:
    """Covers everything besides the model that shapes the code: our source, and clang's version."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(package.rglob("*.*")):
        if path.suffix in (".py", ".c", ".h", ".cl"):
            digest.update(path.read_bytes())
    if (ziglang := importlib.util.find_spec("ziglang")) and ziglang.origin:
        versions = Path(ziglang.origin).parent.parent.glob("ziglang-*.dist-info")
        digest.update(repr(sorted(path.name for path in versions)).encode())
    return digest.digest()


def cached(key: str, write: Callable[[Path], None], load: Callable[[Path], T]) -> T:
    """`load(folder)` of the entry for `key`, which `write(folder)` makes if absent or damaged.

    The folder may be deleted as soon as `load` returns.
    """
    root = directory()
    entry = root / hashlib.sha256(_compiler_digest() + key.encode()).hexdigest()[:40]
    with suppress(OSError, ValueError):
        if _is_private(root) and json.loads((entry / _CHECKSUMS).read_bytes()) == _checksums(entry):
            with suppress(OSError):
                os.utime(entry)
            return load(entry)
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(root):
            raise PermissionError("other users can write to it")
        return _build(root, write, load, keep_as=entry)
    except OSError as error:
        log.warning("cannot use the cache in %s (%s). Set SAMEBITS_CACHE to move it.", root, error)
    try:
        return _build(None, write, load, keep_as=None)
    except OSError as error:
        raise BackendError(f"cannot store compiled code: {error}. Check TMPDIR.") from None


def _build(
    root: Path | None,
    write: Callable[[Path], None],
    load: Callable[[Path], T],
    keep_as: Path | None,
) -> T:
    folder = Path(tempfile.mkdtemp(prefix="unfinished-", dir=root))
    try:
        write(folder)
        loaded = load(folder)
        if root and keep_as:
            (folder / _CHECKSUMS).write_text(json.dumps(_checksums(folder)))
            shutil.rmtree(keep_as, ignore_errors=True)
            with suppress(OSError):  # another process has just stored the same entry
                folder.rename(keep_as)
                _evict(root)
        return loaded
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_private(root: Path) -> bool:
    """Code is loaded from here, so nobody else may be able to put any in."""
    status = root.stat()
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _checksums(entry: Path) -> dict[str, int]:
    sums = {}
    for path in entry.iterdir():
        if path.name != _CHECKSUMS:
            sums[path.name] = 0
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    sums[path.name] = zlib.crc32(chunk, sums[path.name])
    return sums


def _evict(root: Path) -> None:
    stamp = root.with_name("last-sweep")
    if stamp.exists() and 0 <= time.time() - stamp.stat().st_mtime < SWEEP_INTERVAL:
        return
    stamp.touch()
    total = 0
    entries = sorted(((entry.stat().st_mtime, entry) for entry in root.iterdir()), reverse=True)
    for rank, (used, entry) in enumerate(entries):
        if entry.name.startswith("unfinished-"):
            expired = time.time() - used > _ABANDONED_AFTER
        else:
            total += sum(file.stat().st_size for file in os.scandir(entry))
            expired = total > MAX_BYTES and rank > 0
        if expired:
            shutil.rmtree(entry, ignore_errors=True)
