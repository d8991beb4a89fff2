"""A library's folder, which changes only once everything in it has been built."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from samebits.content import chunks_of
from samebits.errors import InputError
from samebits.files import in_the_way, move_into_place
from samebits.ir.floats import DEFAULT, PORTABLE
from samebits.tools.compile.binaries import Footprint, build_binaries
from samebits.tools.compile.models import LibraryModel
from samebits.tools.compile.platforms import Platform
from samebits.tools.compile.sources import library_sources
from samebits.tools.compile.text import Files, identifier

_MANIFEST = "samebits.json"  # lists our files, so that the next build replaces those alone
_TAKEN_NAMES = ("c", "m", "dl", "log", "pthread", "rt", "z", "gcc", "android", "static", "system")
_MAX_NAME = 64


@dataclass(frozen=True)
class Package:
    files: dict[str, int]  # sizes, by path
    arena_sizes: list[int]
    weights_size: int
    footprint: Footprint | None
    floats: str


def library_name(given: str | None, models: Sequence[str]) -> str:
    """The NAME of libNAME.so, which is also that of a CMake package."""
    if given is None:
        name = identifier(models[0])[:_MAX_NAME] if len(models) == 1 else "models"
        return f"{name}_model" if name.lower() in _TAKEN_NAMES else name
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]*", given) or len(given) > _MAX_NAME:
        raise InputError(
            f"cannot name a library {given!r}. Use up to {_MAX_NAME} letters, digits, _ and -."
        )
    if given.lower() in _TAKEN_NAMES:
        raise InputError(f"the name {given!r} belongs to the toolchain. Choose another --name.")
    return given


def write_package(
    models: Sequence[LibraryModel], platform: Platform, name: str, folder: Path, gpu: bool = False
) -> Package:
    floats = PORTABLE if all(model.graph.is_portable for model in models) else DEFAULT
    platform = platform.with_flushing_vectors() if floats == PORTABLE else platform
    sources = library_sources(models, platform, name, gpu)
    try:
        _check_replaceable(folder, list(sources.files))  # before the slow part, and again after it
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        with tempfile.TemporaryDirectory(prefix=".samebits-", dir=nearest) as temporary:
            built = Path(temporary).absolute()
            write_files(sources.files, built)
            footprint = build_binaries(built, platform, name)
            sizes = {x: (built / x).stat().st_size for x in _files_under(built)}
            manifest = {"target": platform.name, "floats": floats, "files": sizes}
            (built / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
            _move_in(built, folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}. Choose another path.") from None
    return Package(sizes, sources.arena_sizes, sources.weights_size, footprint, floats)


def write_files(files: Files, folder: Path) -> None:
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with (folder / path).open("wb") as file:
            for piece in [content.encode()] if isinstance(content, str) else content:
                file.writelines(chunks_of(piece))


def _files_under(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _check_replaceable(folder: Path, paths: Sequence[str]) -> set[str]:
    """The files that an earlier build wrote. No other may be in the way of `paths`."""
    ours: set[str] = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((folder / _MANIFEST).read_bytes())["files"]
        inside = (x for x in listed if (folder / x).resolve().is_relative_to(folder.resolve()))
        ours = {_MANIFEST, *inside}
    for path in (_MANIFEST, *paths):
        obstacles = [x for x in Path(path).parents if (folder / x).is_file()]
        if path not in ours and os.path.lexists(folder / path):
            obstacles.append(Path(path))
        if obstacles:
            raise in_the_way(folder / obstacles[0])
    return ours


def _move_in(built: Path, folder: Path) -> None:
    paths = _files_under(built)
    for stale in _check_replaceable(folder, paths).difference(paths):
        (folder / stale).unlink(missing_ok=True)
        with suppress(OSError):  # other files are there
            for parent in Path(stale).parents[:-1]:
                (folder / parent).rmdir()
    for path in sorted(paths, key=lambda path: path != _MANIFEST):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        move_into_place(built / path, folder / path)
