"""Which file of a dump holds which tensor."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from samebits.errors import InputError
from samebits.files import read_file
from samebits.formats.model import Model
from samebits.inputs.files import is_numpy, load_numpy
from samebits.ir import Array, Graph

RAW_SUFFIXES = (".bin", ".raw")
TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
TENSOR_SUFFIXES = (".npy", ".npz", ".pb", ".dat", *RAW_SUFFIXES, *TEXT_SUFFIXES)

_INDEX = re.compile(r"(?:t|tensor)?[_-]?(\d+)", re.IGNORECASE)
_HASHED = re.compile(r"~([0-9a-f]{16})$")  # a traced library shortens long names with this hash
_OUTPUT = re.compile(r"(?:.*[_-])?(?:out|output|result)s?(?:[ _-]?(\d+))?", re.IGNORECASE)
_INPUT = re.compile(r"(?:.*[_-])?(?:in|input)s?(?:[ _-]?(\d+))?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class DumpFile:
    """A file, or an array of an .npz. `stem` is its path in the dump, without the suffix."""

    path: Path
    stem: str
    member: Array | None = field(default=None, repr=False)

    @property
    def last_part(self) -> str:
        return self.stem.rpartition("/")[2]

    def content(self) -> Array | bytes:
        """An array, if the file says what it holds."""
        if self.member is not None:
            return self.member
        content = read_file(self.path)
        if content.startswith(b"\x93NUMPY"):
            loaded = load_numpy(content, self.path)
            assert not isinstance(loaded, dict)
            return loaded
        if self.path.suffix.lower() == ".pb":
            from samebits.formats.onnx.tensors import parse_tensor

            return parse_tensor(content, str(self.path))
        return content

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.stem} in {self.path}"


def _files_in(folder: Path) -> Iterator[DumpFile]:
    for path in [folder] if folder.is_file() else sorted(filter(Path.is_file, folder.rglob("*"))):
        suffix = path.suffix if path.suffix.lower() in TENSOR_SUFFIXES else ""
        if suffix.lower() != ".npz":
            yield DumpFile(path, path.relative_to(folder).as_posix().removesuffix(suffix))
        elif is_numpy(content := read_file(path)):
            arrays = load_numpy(content, path)
            members = arrays.items() if isinstance(arrays, dict) else [(path.stem, arrays)]
            yield from (DumpFile(path, name, array) for name, array in members)


def _sanitized(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", name)


class _TensorNames:
    """The model's tensors, by each way in which a file's name may spell one."""

    def __init__(self, model: Model, names: Sequence[str]):
        self.exact = {**model.aliases, **{name: name for name in names}}
        self._hashes = {hashlib.sha256(name.encode()).hexdigest()[:16]: name for name in names}
        self._loose: dict[str, set[str]] = {}
        for spelling, name in self.exact.items():
            for key in self._keys(spelling):
                self._loose.setdefault(key, set()).add(name)

    @staticmethod
    def _keys(spelling: str) -> tuple[str, str]:
        return _sanitized(spelling), "~" + _sanitized(spelling).strip("_").lower()

    def find(self, stem: str) -> str | None:
        if found := self.exact.keys() & {stem, unquote(stem)}:
            return self.exact[min(found)]
        if (match := _HASHED.search(stem)) and match[1] in self._hashes:
            return self._hashes[match[1]]
        alike = (self._loose.get(key, ()) for key in self._keys(stem))
        return next((min(names) for names in alike if len(names) == 1), None)


class Dump:
    """`files` has the file of each tensor. `graph` is None if the model is not yet read."""

    def __init__(self, folder: Path, model: Model, graph: Graph | None):
        if not folder.is_dir() and not (folder.is_file() and folder.suffix.lower() == ".npz"):
            raise InputError(f"{folder} is not a folder. Write the runner as dump:FOLDER.")
        self.files: dict[str, DumpFile] = {}
        self._left = list(_files_in(folder))
        names = model.tensor_names(graph)
        self._names = known = _TensorNames(model, names)
        inputs, outputs = ([info.name for info in side] for side in (model.inputs, model.outputs))

        def by_index(stem: str) -> str | None:
            match = _INDEX.fullmatch(stem) if model.has_tensor_indices else None
            return names[int(match[1])] if match and int(match[1]) < len(names) else None

        # A name may be a number too, or look like a position. It is a name only if all such are.
        numbered = [file for file in self._left if file.stem.isdecimal()]
        indexed = model.has_tensor_indices and not self._are_names(numbered)
        positional = [*self._positional(_INPUT), *self._positional(_OUTPUT)]
        later = {*positional, *(numbered if indexed else ())}
        self._match(lambda file: None if file in later else known.find(file.stem))
        if self._are_positions(numbered, inputs, outputs, {by_index(x.stem) for x in numbered}):
            self._match(lambda file: outputs[int(file.stem)] if file in numbered else None)
        self._match(lambda file: by_index(file.stem))
        # Qualcomm's tools write Result_0/NAME.raw, or NAME_native.raw.
        self._match(lambda x: None if x in later else known.find(_without_folder(x.stem)), False)
        self._match_positions(_INPUT, inputs, positional)
        self._match_positions(_OUTPUT, outputs, positional)
        self._match(lambda file: known.find(file.stem) or by_index(file.last_part), False)
        self.unmatched = [str(file) for file in self._left]
        if not self.files:
            raise InputError(
                f"no file in {folder} is named after a tensor of the model. Name each like "
                f"{_sanitized(outputs[-1])}.npy, or by its position, like output_0.bin."
            )

    def _are_names(self, files: Sequence[DumpFile]) -> bool:
        return all(self._names.find(x.stem) or self._names.find(x.last_part) for x in files)

    def _positional(self, pattern: re.Pattern[str]) -> list[DumpFile]:
        """The files like output_0, unless all of them are named after tensors."""
        files = [x for x in self._left if pattern.fullmatch(x.last_part)]
        if self._are_names(files):
            return []
        # A tensor such as conv_output_0 keeps its file, beside a stray output.txt.
        prefix = _prefix(next(x for x in files if not self._are_names([x])))
        return [x for x in files if _prefix(x) == prefix or not self._are_names([x])]

    def _are_positions(
        self,
        numbered: Sequence[DumpFile],
        inputs: Collection[str],
        outputs: Collection[str],
        indexed: set[str | None],
    ) -> bool:
        """Whether 0.bin, 1.bin and so on are the outputs in order, and not tensors by index."""
        numbers = sorted(int(file.stem) for file in numbered if file in self._left)
        is_alone = self.files.keys() <= {*inputs}
        return is_alone and numbers == [*range(len(outputs))] and not indexed >= {*outputs}

    def _match_positions(
        self, pattern: re.Pattern[str], tensors: Sequence[str], files: Collection[DumpFile]
    ) -> None:
        matches = ((x, pattern.fullmatch(x.last_part)) for x in self._left if x in files)
        numbers = {x: int(m[1] or 0) for x, m in matches if m and (m[1] or len(tensors) == 1)}
        from_one = sorted(numbers.values()) == [*range(1, len(tensors) + 1)]
        positions = dict(enumerate(tensors, start=from_one))
        self._match(lambda file: positions.get(numbers.get(file, -1)), False)

    def _match(self, tensor_for: Callable[[DumpFile], str | None], is_sure: bool = True) -> None:
        """Unless it `is_sure`, a way of naming gives way to those that were tried before it."""
        taken, left = set() if is_sure else {*self.files}, []
        for file in self._left:
            if (tensor := tensor_for(file)) is None or tensor in taken:
                left.append(file)
            elif (other := self.files.setdefault(tensor, file)) is file:
                continue
            elif file.member is not None:  # an array in an archive gives way to any other
                left.append(file)
            elif other.member is not None:
                self.files[tensor] = file
                left.append(other)
            else:
                raise InputError(f"{file} and {other} hold one tensor. Remove one.")
        self._left = left


def _without_folder(stem: str) -> str:
    return (stem.partition("/")[2] or stem).removesuffix("_native")


def _prefix(file: DumpFile) -> str:
    return file.last_part.rstrip("0123456789")
