"""Reading and writing users' files, with errors that say what to do."""

import ctypes
import os
import shutil
import stat
import sys
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, NamedTuple

from samebits.content import Content, Piece, chunks_of
from samebits.errors import InputError

StrPath = str | os.PathLike[str]

SETTLED_NS = 2_000_000_000  # a write soon after another may get the same time
_OVERLAYFS = 0x794C7630
_COARSE_NS = 10_000_000  # FAT and exFAT count in multiples of this, and keep no change time


class Stamp(NamedTuple):
    """A file's identity. Unlike its modification time, its change time cannot be set."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int


def stamp_of(file: IO[bytes]) -> Stamp | None:
    """None unless any later write is known to alter it: on Linux, on a local disk."""
    status = os.fstat(file.fileno())
    if sys.platform != "linux" or not (os.major(status.st_dev) or _is_overlaid(file)):
        return None
    changed = status.st_ctime_ns
    if not changed % _COARSE_NS or time.time_ns() - changed < SETTLED_NS:
        return None
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed)


def _is_overlaid(file: IO[bytes]) -> bool:
    """A container's own files have no device, but the times of the disk beneath."""
    statfs = (ctypes.c_long * 32)()  # which starts with the file system's type
    return not ctypes.CDLL(None).fstatfs(file.fileno(), statfs) and statfs[0] == _OVERLAYFS


@contextmanager
def reading(path: StrPath) -> Iterator[BufferedReader]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def read_file(path: StrPath) -> bytes:
    with reading(path) as file:
        return file.read()


def write_file(path: StrPath, content: Content, private: bool = False) -> None:
    """Write `path` whole or not at all. A link, a pipe or a device stays what it is.

    A file that is replaced keeps its permissions. A new one gets the usual ones, or if it is
    `private`, can be read by this user alone.
    """
    with _staged(Path(path), [content], private) as partial:
        if partial:
            move_into_place(partial, Path(path))


def write_with_data(path: Path, content: Content, data_path: Path, data: Iterable[Piece]) -> None:
    """Write a file and another that it refers to. It is never there beside the wrong data."""
    with _staged(data_path, data) as new_data, _staged(path, [content]) as new:
        if new and path.exists():
            _copy_permissions(path, new)
            Path(os.path.realpath(path)).unlink()
        for partial, final in (new_data, data_path), (new, path):
            if partial:
                move_into_place(partial, final)


@contextmanager
def _staged(path: Path, pieces: Iterable[Piece], private: bool = False) -> Iterator[Path | None]:
    """A finished file to rename to `path`. None if that is no file, and so was written itself."""
    chunks = (chunk for piece in pieces for chunk in chunks_of(piece))
    try:
        if (exists := path.exists()) and not path.is_file():
            with path.open("wb") as file:
                file.writelines(chunks)
            yield None
            return
        partial = Path(os.path.realpath(path)).parent / f".samebits-{os.urandom(8).hex()}.partial"
        mode = 0o600 if private or exists else 0o666
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.writelines(chunks)
            yield partial
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another path.") from None


def move_into_place(new: Path, path: Path) -> None:
    """Rename `new` to `path`, or to that link's target. It gets the old file's permissions."""
    target = Path(os.path.realpath(path))
    with suppress(FileNotFoundError):
        _copy_permissions(target, new)
    new.replace(target)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    if os.name != "posix":
        return
    with suppress(OSError):  # fails unless this user is in that group
        os.chown(new, -1, status.st_gid)
    with suppress(OSError):  # some file systems have no permissions
        if new.stat().st_gid == status.st_gid:
            shutil.copystat(old, new)  # which also copies an access control list
            os.utime(new)
        else:  # the file has another group now, which gets no more rights than all users had
            new.chmod(stat.S_IMODE(status.st_mode) & (~stat.S_IRWXG | (status.st_mode & 0o7) << 3))
    with suppress(OSError):  # only root may give a file away
        os.chown(new, status.st_uid, -1)


def make_folder(path: StrPath, private: bool = False) -> None:
    try:
        Path(path).mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {path}: {error.strerror}. Choose another path.") from None


def write_into(folder: StrPath, files: Mapping[str, Content], ours: Container[str] = ()) -> None:
    """Write files whose names the user did not choose. Only those in `ours` may be replaced."""
    make_folder(folder)
    for name, content in files.items():
        path = Path(folder, name)
        is_free = name in ours or not os.path.lexists(path)
        if not is_free and not (path.is_file() and read_file(path) == content):
            raise in_the_way(path)
    for name, content in files.items():
        write_file(Path(folder, name), content)


def in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} exists, and samebits did not write it. Choose an empty or new folder."
    )


def check_not_an_input(output: StrPath, inputs: Iterable[StrPath]) -> None:
    for given in inputs if os.path.lexists(output) else ():
        with suppress(OSError):  # what cannot be found was not read
            if Path(output).samefile(given):
                raise InputError(f"writing {output} would overwrite an input. Choose another path.")
