"""Reading and writing users' files, with errors that say what to do."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from samebits.errors import InputError

StrPath = str | os.PathLike[str]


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


def write_file(path: StrPath, content: bytes) -> None:
    """Write `path` whole or not at all. A link, a pipe or a device stays what it is."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(content)
            return
        target = Path(os.path.realpath(path))
        partial = target.parent / f".samebits-{os.urandom(8).hex()}.partial"
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another path.") from None


def make_folder(path: StrPath) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {path}: {error.strerror}. Choose another path.") from None


def check_not_an_input(output: StrPath, inputs: Iterable[StrPath]) -> None:
    target = Path(output)
    for given in map(Path, inputs):
        if target.exists() and given.exists() and target.samefile(given):
            raise InputError(f"writing {output} would overwrite an input. Choose another path.")
