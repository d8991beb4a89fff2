"""Data sets: arrays in an archive or files in a folder, read one sample at a time."""

from __future__ import annotations

import math
import os
import zipfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.files import StrPath, reading
from samebits.inputs.files import DAMAGED_ARRAYS
from samebits.inputs.labels import ClassNames
from samebits.inputs.samples import Sample
from samebits.ir import Array, kind_of

Data = StrPath | Mapping[str, ArrayLike]

_SUFFIXES = {".npy", ".npz", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_SUFFIXES |= {".avif", ".jfif", ".pbm", ".pgm", ".ppm"}
_CHUNK_SAMPLES, _CHUNK_BYTES = 32, 4 << 20
_CHUNKS_PER_WORKER = 4  # so that no worker is idle for long at the end


class DataSet(ABC):
    """`classes` names the subfolders, if they were numbered as classes only by sorted order."""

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
    """`inputs` are the names that the models take. `labels` number the classes that have names."""
    found: DataSet
    if isinstance(data, Mapping):
        found = _Arrays("data", {key: _column(key, x) for key, x in data.items()}, inputs, labels)
    elif not isinstance(data, str | os.PathLike):
        raise InputError(f"the data is a {type(data).__name__}. Pass a path, or a dict of arrays.")
    elif Path(data).is_dir():
        found = _Folder(Path(data), labels)
    else:
        found = _Arrays(str(data), _stored_arrays(Path(data)), inputs, labels)
        found.files = [Path(data)]
    if not found.count:
        name = "the data" if isinstance(data, Mapping) else data
        raise InputError(f"{name} holds no samples. Pass an .npz, or a folder of images or .npy.")
    return found


def _column(key: str, rows: ArrayLike) -> Array:
    try:
        return np.asarray(rows)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{key!r} in the data is not an array: {error}. "
            "For samples of several shapes, pass a folder of .npy or .npz files."
        ) from None


class _Folder(DataSet):
    def __init__(self, root: Path, labels: Sequence[str]):
        self._root = root
        self._left_out = defaultdict[str, list[Path]](list)  # by the reason
        self._entries: list[tuple[Path, int | None]] = []
        subfolders, loose = _list_folder(root)
        self._add(loose, None)
        names = [folder.name for folder in subfolders if self._is_new_folder(folder, set())]
        for name, label in zip(names, self._numbered(names, labels)):
            self._add(self._files_under(root / name), label)
        self.count, self.files = len(self._entries), [path for path, _ in self._entries]
        self.notices = [
            f"left out, as {reason}: {first}{f' and {len(more)} more' if more else ''}."
            for reason, (first, *more) in self._left_out.items()
        ]
        if labels and not names:
            self.notices.append(f"the labels were not used, since {root} has no subfolders.")

    def _add(self, paths: Iterable[Path], label: int | None) -> None:
        for path in paths:
            if path.suffix.lower() in _SUFFIXES:
                self._entries.append((path, label))
            elif path.is_symlink() and not os.access(path, os.F_OK):
                self._left_out["a broken link"].append(path)
            else:
                self._left_out["neither an image nor an array"].append(path)

    def _files_under(self, top: Path) -> Iterator[Path]:
        """Links are followed, and each folder is read once."""
        waiting, seen = [top], {top.resolve()}
        while waiting:
            deeper, files = _list_folder(waiting.pop())
            yield from files
            waiting += reversed([folder for folder in deeper if self._is_new_folder(folder, seen)])

    def _is_new_folder(self, folder: Path, seen: set[Path]) -> bool:
        """Whether `folder` is neither in `seen` nor a link to a parent. If so, it joins `seen`."""
        real = folder.resolve()
        above = (self._root / x for x in folder.relative_to(self._root).parents)
        if real in seen or (
            folder.is_symlink() and any(x.resolve().is_relative_to(real) for x in above)
        ):
            self._left_out["a second way to the same files"].append(folder)
            return False
        seen.add(real)
        return True

    def _numbered(self, subfolders: list[str], labels: Sequence[str]) -> Sequence[int]:
        classes = ClassNames(labels)
        if all(name.isdecimal() for name in subfolders) and not any(
            x in classes for x in subfolders
        ):
            return list(map(int, subfolders))
        if labels:
            return list(map(classes.number_of, subfolders))
        self.classes = subfolders
        return range(len(subfolders))

    def samples(self, wanted: Container[int] | None = None) -> Iterator[Sample]:
        for index, (path, label) in enumerate(self._entries):
            if wanted is None or index in wanted:
                content: bytes | OSError
                try:
                    content = path.read_bytes()
                except OSError as error:
                    content = error
                yield Sample(index, str(path), label, content)


def _list_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """The subfolders and the files that are not hidden, each in sorted order."""

    def visible(names: Sequence[str]) -> list[Path]:
        return [folder / x for x in sorted(names) if not x.startswith((".", "__MACOSX"))]

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot list {folder}: {error.strerror}. Check the folder.")

    _, subfolders, files = next(os.walk(folder, onerror=refuse))
    return visible(subfolders), visible(files)


@dataclass(frozen=True)
class _ArrayFile:
    """An .npy file or a member of an .npz, read row by row. `np.load` would read it whole."""

    path: Path
    member: str | None

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _reading_arrays(self.path) as file:
            if self.member is None:
                yield file
            else:
                with zipfile.ZipFile(file) as archive, archive.open(self.member) as member:
                    yield member

    @staticmethod
    def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)
        return np.lib.format.read_array_header_2_0(file)

    @property
    def shape(self) -> tuple[int, ...]:
        with self._opened() as file:
            return self._header(file)[0]

    def __iter__(self) -> Iterator[Array]:
        with self._opened() as file:
            (count, *shape), fortran_order, dtype = self._header(file)
            if fortran_order or dtype.hasobject:  # read whole; NumPy then refuses objects
                file.seek(0)
                yield from np.lib.format.read_array(file)
                return
            for _ in range(count):
                row = file.read(math.prod(shape) * dtype.itemsize)
                yield np.frombuffer(row, dtype).reshape(shape)


@contextmanager
def _reading_arrays(path: Path) -> Iterator[IO[bytes]]:
    try:
        with reading(path) as file:
            yield file
    except DAMAGED_ARRAYS as error:
        raise InputError(
            f"cannot read the arrays in {path}: {error}. "
            "Pass an .npz, or a folder of images or .npy."
        ) from None


def _stored_arrays(path: Path) -> Mapping[str, _ArrayFile]:
    if path.suffix.lower() == ".npy":
        return {"x": _ArrayFile(path, None)}
    with _reading_arrays(path) as file, zipfile.ZipFile(file) as archive:
        members = (x for x in archive.namelist() if x.endswith(".npy") and "__MACOSX/" not in x)
        return {name.removesuffix(".npy"): _ArrayFile(path, name) for name in members}


class _Arrays(DataSet):
    def __init__(
        self,
        name: str,
        columns: Mapping[str, Array | _ArrayFile],
        inputs: Container[str],
        labels: Sequence[str],
    ):
        self._classes = ClassNames(labels) if labels else None
        self._name, self._labelled = name, "y" in columns and "y" not in inputs
        others = [key for key in columns if key != "y"]
        used = [key for key in columns if key in inputs or key == "x"] or others
        if not used or (used is others and others[1:]):
            held = ", ".join(map(repr, columns)) or "nothing"
            raise InputError(
                f"{name} holds {held}. Name each array after its input, or call them x and y."
            )
        self._columns = {key: columns[key] for key in used + ["y"] * self._labelled}
        counts = {key: next(iter(column.shape), None) for key, column in self._columns.items()}
        count = counts[used[0]]
        if count is None or set(counts.values()) != {count}:
            lengths = ", ".join(f"{key!r} has {n or 'none'}" for key, n in counts.items())
            raise InputError(
                f"the arrays in {name} differ in their rows: {lengths}. "
                "Give each one row for each sample."
            )
        self.count = count
        self.notices = []
        if unused := [key for key in columns if key not in self._columns]:
            self.notices.append(f"no input is called {' or '.join(map(repr, unused))}, in {name}.")
        if labels and not self._labelled:
            self.notices.append(f"the labels were not used, since {name} has no array y.")

    def samples(self, wanted: Container[int] | None = None) -> Iterator[Sample]:
        for index, rows in enumerate(zip(*self._columns.values())):
            if wanted is None or index in wanted:
                arrays = dict(zip(self._columns, map(np.asarray, rows)))
                label = self._label(arrays.pop("y")) if self._labelled else None
                yield Sample(index, f"{self._name}[{index}]", label, arrays)

    def _label(self, y: Array) -> int | None:
        """The class that `y` gives, by name, by number or one-hot. Any other target is no class."""
        if y.dtype.kind in "SU" and y.size == 1 and self._classes:
            name = y.item()
            return self._classes.number_of(name if isinstance(name, str) else os.fsdecode(name))
        if kind_of(y.dtype) not in "biuf":
            return None
        if y.size == 1:
            return int(y.item()) if float(y.item()).is_integer() else None
        is_one_hot = y.ndim == 1 and np.count_nonzero(y) == 1 == y.max()
        return int(y.argmax()) if is_one_hot else None
