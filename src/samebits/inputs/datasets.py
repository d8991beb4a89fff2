"""Data sets: arrays in an archive or files in a folder, read one sample at a time."""

from __future__ import annotations

import math
import os
import unicodedata
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.files import StrPath
from samebits.inputs.files import DAMAGED_ARRAYS
from samebits.inputs.samples import Sample
from samebits.ir import Array

Data = StrPath | Mapping[str, ArrayLike]

_SUFFIXES = {".npy", ".npz", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_SUFFIXES |= {".avif", ".jfif", ".pbm", ".pgm", ".ppm"}
_CHUNK_SAMPLES, _CHUNK_BYTES = 32, 4 << 20
_CHUNKS_PER_WORKER = 4  # so that none stands idle for long at the end


class DataSet(ABC):
    """`classes` names the subfolders, where their order is all that numbers them."""

    count: int
    files: Sequence[Path] = ()
    notices: Sequence[str] = ()
    classes: Sequence[str] = ()

    @abstractmethod
    def samples(self, wanted: Container[int] | None = None) -> Iterator[Sample]:
        """All samples in order, or those at the `wanted` positions."""

    def chunks(self, workers: int, wanted: Collection[int] | None = None) -> Iterator[list[Sample]]:
        count = self.count if wanted is None else len(wanted)
        share = count if workers == 1 else math.ceil(count / (_CHUNKS_PER_WORKER * workers))
        chunk, size = [], 0
        for sample in self.samples(wanted):
            chunk.append(sample)
            size += sample.nbytes
            if len(chunk) == min(share, _CHUNK_SAMPLES) or size >= _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk


def open_data(data: Data, inputs: Container[str], labels: Sequence[str] = ()) -> DataSet:
    """`inputs` are the names that the models take. `labels` number the subfolders of a folder."""
    found: DataSet
    if isinstance(data, Mapping):
        found = _Arrays("data", {k: _Loaded(np.asarray(x)) for k, x in data.items()}, inputs)
    elif not isinstance(data, str | os.PathLike):
        raise InputError(f"data is a path or a dict of arrays, not {type(data).__name__}")
    elif Path(data).is_dir():
        found = _Folder(Path(data), labels)
    else:
        found = _Arrays(str(data), _stored_arrays(Path(data)), inputs)
        found.files = [Path(data)]
    if not found.count:
        name = "the data" if isinstance(data, Mapping) else data
        raise InputError(f"{name} holds no samples. Pass an .npz, or a folder of images or .npy.")
    return found


class _Folder(DataSet):
    def __init__(self, root: Path, labels: Sequence[str]):
        def refuse(error: OSError) -> None:
            raise InputError(f"cannot list {error.filename}: {error.strerror}. Check the folder.")

        def visible(names: Sequence[str]) -> list[str]:
            return sorted(name for name in names if not name.startswith((".", "__MACOSX")))

        _, subfolders, loose = next(os.walk(root, onerror=refuse))
        subfolders = visible(subfolders)
        entries: list[tuple[str, int | None]] = [(str(root / x), None) for x in visible(loose)]
        for name, label in zip(subfolders, self._numbered(subfolders, labels)):
            for folder, deeper, names in os.walk(root / name, onerror=refuse):
                deeper[:] = visible(deeper)
                entries += ((str(Path(folder, x)), label) for x in visible(names))
        self._entries = [x for x in entries if Path(x[0]).suffix.lower() in _SUFFIXES]
        self.count = len(self._entries)
        if strays := [path for path, _ in entries if Path(path).suffix.lower() not in _SUFFIXES]:
            more = f" and {len(strays) - 1} more" if strays[1:] else ""
            self.notices = [f"left out, as neither an image nor an array: {strays[0]}{more}."]

    def _numbered(self, subfolders: list[str], labels: Sequence[str]) -> Sequence[int]:
        if labels:
            return [_label_number(name, labels) for name in subfolders]
        if all(name.isdecimal() for name in subfolders):
            return list(map(int, subfolders))
        self.classes = subfolders
        return range(len(subfolders))

    def samples(self, wanted: Container[int] | None = None) -> Iterator[Sample]:
        for index, (path, label) in enumerate(self._entries):
            if wanted is None or index in wanted:
                content: bytes | OSError
                try:
                    content = Path(path).read_bytes()
                except OSError as error:
                    content = error
                yield Sample(index, path, label, content)


def _label_number(folder: str, labels: Sequence[str]) -> int:
    """A line may list synonyms, or start with a code: `n01440764 tench, Tinca tinca`."""
    # macOS stores an accented letter in a file's name as two characters.
    folder, *labels = (unicodedata.normalize("NFC", text) for text in (folder, *labels))
    found = [at for at, line in enumerate(labels) if line == folder] or [
        at for at, line in enumerate(labels) if folder in (*line.split(", "), *line.split()[:1])
    ]
    if len(found) != 1:
        raise InputError(
            f"{len(found) or 'no'} labels fit the folder {folder!r}. Give it one line's whole text."
        )
    return found[0]


class _Column(ABC):
    """An array whose first axis counts samples."""

    @property
    @abstractmethod
    def count(self) -> int | None:
        """None if it has no axis."""

    @abstractmethod
    def rows(self) -> Iterator[Array]: ...


@dataclass(frozen=True)
class _Loaded(_Column):
    array: Array

    @property
    def count(self) -> int | None:
        return len(self.array) if self.array.ndim else None

    def rows(self) -> Iterator[Array]:
        return map(np.asarray, self.array)


@dataclass(frozen=True)
class _Stored(_Column):
    """An .npy file, or a member of an archive, which `np.load` could only read whole."""

    path: Path
    member: str | None

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _reading(self.path):
            if self.member is None:
                with self.path.open("rb") as file:
                    yield file
            else:
                with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                    yield member

    @staticmethod
    def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)
        return np.lib.format.read_array_header_2_0(file)

    @property
    def count(self) -> int | None:
        with self._opened() as file:
            return next(iter(self._header(file)[0]), None)

    def rows(self) -> Iterator[Array]:
        with self._opened() as file:
            (count, *shape), by_columns, dtype = self._header(file)
            if by_columns or dtype.hasobject:  # NumPy refuses the second
                file.seek(0)
                yield from _Loaded(np.lib.format.read_array(file)).rows()
                return
            for _ in range(count):
                row = file.read(math.prod(shape) * dtype.itemsize)
                yield np.frombuffer(row, dtype).reshape(shape)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGED_ARRAYS as error:
        raise InputError(
            f"cannot read the arrays in {path}: {error}. "
            "Pass an .npz, or a folder of images or .npy."
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def _stored_arrays(path: Path) -> Mapping[str, _Column]:
    if path.suffix.lower() == ".npy":
        return {"x": _Stored(path, None)}
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = (x for x in archive.namelist() if x.endswith(".npy") and "__MACOSX/" not in x)
        return {name.removesuffix(".npy"): _Stored(path, name) for name in members}


class _Arrays(DataSet):
    def __init__(self, name: str, columns: Mapping[str, _Column], inputs: Container[str]):
        self._name, self._labelled = name, "y" in columns and "y" not in inputs
        others = [key for key in columns if key != "y"]
        used = [key for key in columns if key in inputs or key == "x"] or others
        if not used or (used is others and others[1:]):
            held = ", ".join(map(repr, columns)) or "nothing"
            raise InputError(
                f"{name} holds {held}. Name each array after its input, or call them x and y."
            )
        self._columns = {key: columns[key] for key in used + ["y"] * self._labelled}
        counts = {key: column.count for key, column in self._columns.items()}
        count = counts[used[0]]
        if count is None or set(counts.values()) != {count}:
            lengths = ", ".join(f"{key!r} has {n or 'none'}" for key, n in counts.items())
            raise InputError(f"each array in {name} needs one row for each sample, but {lengths}.")
        self.count = count
        if unused := [key for key in columns if key not in self._columns]:
            self.notices = [f"no input is called {' or '.join(map(repr, unused))}, in {name}."]

    def samples(self, wanted: Container[int] | None = None) -> Iterator[Sample]:
        for index, rows in enumerate(zip(*(x.rows() for x in self._columns.values()))):
            if wanted is None or index in wanted:
                arrays = dict(zip(self._columns, rows))
                label = self._label(arrays.pop("y")) if self._labelled else None
                yield Sample(index, f"{self._name}[{index}]", label, arrays)

    @staticmethod
    def _label(y: Array) -> int | None:
        """The class that `y` names, by number or one-hot. Any other target is no class."""
        if y.dtype.kind not in "biuf":
            return None
        if y.size == 1:
            return int(y.item()) if float(y.item()).is_integer() else None
        is_one_hot = y.ndim == 1 and np.count_nonzero(y) == 1 == y.max()
        return int(y.argmax()) if is_one_hot else None
