"""Reading and writing users' files, with errors that say what to do."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from samebits.errors import InputError

StrPath = str | os.PathLike[str]


def read_file(path: StrPath) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def write_file(path: StrPath, content: bytes) -> None:
    """Write `path` whole or not at all."""
    target = Path(path)
    partial = target.parent / f".samebits-{secrets.token_hex(8)}.partial"
    try:
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another path.") from None


def check_not_an_input(output: StrPath, inputs: Iterable[StrPath]) -> None:
    target = Path(output)
    for given in map(Path, inputs):
        if target.exists() and given.exists() and target.samefile(given):
            raise InputError(f"writing {output} would overwrite an input. Choose another path.")
