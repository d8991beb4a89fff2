"""The cache of compiled code: a folder for each entry, which appears whole or not at all."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import logging
import os
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from samebits.errors import BackendError

T = TypeVar("T")
log = logging.getLogger("samebits")

MAX_BYTES, MAX_ENTRIES = 4 << 30, 10_000  # beyond either, the least recently used entries go
SWEEP_INTERVAL = 20  # seconds between sweeps for small entries; a sweep looks at every entry
_PACKAGE = Path(sys.modules["samebits"].__path__[0])  # not relative to this file, which may move
_SMALL_BYTES = 1 << 20
_REREAD_BYTES = 128 << 20  # a larger file is checked by its times, and read only if those differ
_CHECKSUMS, _VALUE = "checksums.json", "value.json"
_UNFINISHED = "samebits-unfinished-"
_ABANDONED_AFTER = 3 * 3600  # seconds; an unfinished entry this old belongs to a dead process
_ENTRY_NAME = re.compile("[0-9a-f]{40}")
# They compile the C, fold constants, and define ONNX's functions and TFLite's defaults.
_TOOLS = ("ziglang", "numpy", "ml_dtypes", "onnx", "ai_edge_litert")


def directory() -> Path:
    chosen = os.environ.get("SAMEBITS_CACHE") or platformdirs.user_cache_dir("samebits")
    return Path(chosen, "code")


@functools.cache
def _compiler_digest() -> bytes:
    """Covers everything besides the model that shapes the code: our source, and our tools."""
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(_PACKAGE)):
        for name in sorted(names) if not folder.endswith("__pycache__") else ():
            digest.update(name.encode() + b"\0" + Path(folder, name).read_bytes())
    digest.update(repr(_tool_versions()).encode())
    return digest.digest()


def _tool_versions() -> list[str]:
    """From their `.dist-info` folders' names, since `importlib.metadata` is slow to import."""
    specs = filter(None, map(importlib.util.find_spec, _TOOLS))
    sites = {Path(spec.origin).parent.parent for spec in specs if spec.origin}
    names = (path.name for site in sites for path in site.iterdir())
    return sorted(name for name in names if name.startswith(_TOOLS) and name.endswith("-info"))


def cached(key: str, write: Callable[[Path], object], load: Callable[[Path], T]) -> T:
    """`load(folder)` of the entry for `key`, which `write(folder)` makes if absent or damaged.

    The folder may be deleted as soon as `load` returns.
    """
    root, entry = directory(), _folder_of(key)
    try:
        _prepare(root)
        if entry.exists():
            with suppress(OSError, ValueError):
                return _load_checked(entry, load)
            _remove(entry)
        return _build(write, load, keep_as=entry)
    except OSError as error:
        _warn_once(root, error.strerror or str(error))
    try:
        return _build(write, load, keep_as=None)
    except OSError as error:
        raise BackendError(f"cannot store compiled code: {error}. Check TMPDIR.") from None


def cached_json(key: str, compute: Callable[[], object]) -> Any:
    """`compute()`, from now or from an earlier process, after a round trip through JSON."""
    return cached(key, lambda entry: (entry / _VALUE).write_text(json.dumps(compute())), _value_in)


def find_json(key: str) -> Any:
    """What `cached_json` stored under `key`, or None."""
    return find(key, _value_in)


def _value_in(entry: Path) -> Any:
    return json.loads((entry / _VALUE).read_bytes())


def _prepare(root: Path) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private(root):
        raise PermissionError("other users can write to it")


def is_writable() -> bool:
    try:
        _prepare(directory())
    except OSError:
        return False
    return os.access(directory(), os.W_OK)


def find(key: str, load: Callable[[Path], T]) -> T | None:
    """Like `cached`, but None if there is no whole entry."""
    with suppress(OSError, ValueError):
        if is_private(directory()):
            return _load_checked(_folder_of(key), load)
    return None


def has(key: str) -> bool:
    """Whether there is an entry, which may be damaged."""
    return os.path.exists(_folder_of(key))  # noqa: PTH110  (`exists` raises if it may not look)


def _folder_of(key: str) -> Path:
    return directory() / hashlib.sha256(_compiler_digest() + key.encode()).hexdigest()[:40]


def _load_checked(entry: Path, load: Callable[[Path], T]) -> T:
    if not _is_whole(entry, json.loads((entry / _CHECKSUMS).read_bytes())):
        raise ValueError("the entry is damaged")
    with suppress(OSError):
        os.utime(entry)
    return load(entry)


@functools.cache
def _warn_once(root: Path, reason: str) -> None:
    log.warning("cannot use the cache in %s (%s). Set SAMEBITS_CACHE to move it.", root, reason)


def _build(write: Callable[[Path], object], load: Callable[[Path], T], keep_as: Path | None) -> T:
    folder = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=keep_as and keep_as.parent))
    try:
        write(folder)
        return load(keep_as if keep_as and _publish(folder, keep_as) else folder)
    finally:
        _remove(folder)


def _publish(folder: Path, entry: Path) -> bool:
    """This comes before loading, since Windows cannot rename a folder that is in use."""
    try:
        records = {path.name: _record(path) for path in folder.iterdir()}
        (folder / _CHECKSUMS).write_text(json.dumps(records))
        folder.rename(entry)
    except OSError:  # the disk is full, or another process stored the entry first
        return False
    with suppress(OSError):
        _make_room_for(entry)
    return True


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def is_private(root: Path) -> bool:
    """Code is loaded from here, so nobody else may be able to put any in."""
    status = root.stat()
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _version(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _record(path: Path) -> dict[str, object]:
    if (status := path.stat()).st_size <= _REREAD_BYTES:
        return {"checksum": _checksum(path)}
    os.utime(path, (status.st_atime, status.st_mtime - 2))  # so that any write changes that time
    with path.open("r+b") as file:
        os.fsync(file.fileno())  # or a power cut could leave the times without the contents
    return {"checksum": _checksum(path), "version": _version(path)}


def _is_whole(entry: Path, records: Any) -> bool:
    with suppress(KeyError, TypeError, AttributeError):  # the records may be damaged too
        return {path.name for path in entry.iterdir()} == {_CHECKSUMS, *records} and all(
            x.get("version") == _version(entry / name) or x["checksum"] == _checksum(entry / name)
            for name, x in records.items()
        )
    return False


def _size(entry: Path) -> int:
    return sum(path.stat().st_size for path in entry.iterdir())


def _make_room_for(newest: Path) -> None:
    """Only what the cache itself named is ever deleted, wherever the user has put it."""
    root, now, total = newest.parent, time.time(), _size(newest)
    stamp = root / "last-sweep"
    swept_lately = stamp.exists() and abs(now - stamp.stat().st_mtime) < SWEEP_INTERVAL
    if total < _SMALL_BYTES and swept_lately:
        return
    stamp.touch()
    entries = []
    for path in root.iterdir():
        with suppress(OSError):  # another process may be sweeping too
            used = path.stat().st_mtime
            if path.name.startswith(_UNFINISHED) and now - used > _ABANDONED_AFTER:
                _remove(path)
            elif _ENTRY_NAME.fullmatch(path.name) and path != newest:
                entries.append((used, _size(path), path))
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 2):
        if (total := total + size) > MAX_BYTES or count > MAX_ENTRIES:
            _remove(path)
