"""Tensors that were captured on a device: a folder of .npy or raw files."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from samebits.errors import InputError
from samebits.files import read_file
from samebits.inputs.files import load_numpy
from samebits.ir import Array, TensorType
from samebits.tools.diagnose.graph.dequantized import quantize

TENSOR_SUFFIXES = (".npy", ".bin", ".raw", ".dat")
_INDEX = re.compile(r"(?:t|tensor)?[_-]?(\d+)")
_HASHED = re.compile(r"~([0-9a-f]{16})$")  # a traced library shortens long names with this hash


def _sanitized(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", name)


class Dump:
    """Matches files to the tensor `names`. If `indexed`, a file may be named by its index there."""

    def __init__(self, folder: Path, names: Sequence[str], indexed: bool):
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Write the runner as dump:FOLDER.")
        self.files: dict[str, Path] = {}
        self.unmatched: list[str] = []
        exact, loose = set(names), dict[str, list[str]]()
        for name in exact:
            loose.setdefault(_sanitized(name), []).append(name)
        hashes = {hashlib.sha256(name.encode()).hexdigest()[:16]: name for name in names}

        paths = sorted(filter(Path.is_file, folder.rglob("*")))
        # A tensor's name may be a number too. Numbers are names only if all of them are.
        numbers = {path.stem for path in paths if path.stem.isdecimal()}
        by_index = indexed and not numbers <= exact

        def tensor_for(stem: str) -> str | None:
            if by_index and stem.isdecimal():
                return names[int(stem)] if int(stem) < len(names) else None
            if found := exact & {stem, unquote(stem)}:
                return min(found)
            if (match := _HASHED.search(stem)) and match[1] in hashes:
                return hashes[match[1]]
            if len(alike := loose.get(_sanitized(stem), [])) == 1:
                return alike[0]
            match = _INDEX.fullmatch(stem) if indexed else None
            return names[int(match[1])] if match and int(match[1]) < len(names) else None

        for path in paths:
            relative = path.relative_to(folder).as_posix()
            suffix = path.suffix if path.suffix.lower() in TENSOR_SUFFIXES else ""
            if (tensor := tensor_for(relative.removesuffix(suffix))) is None:
                self.unmatched.append(relative)
            elif self.files.setdefault(tensor, path) != path:
                raise InputError(f"{path} and {self.files[tensor]} hold one tensor. Remove one.")
        if not self.files:
            raise InputError(
                f"no file in {folder} is named after a tensor of the model. Name each like "
                f"{_sanitized(names[-1])}.npy{', or by its index in the file' * indexed}."
            )

    def read(self, types: Mapping[str, TensorType]) -> dict[str, Array]:
        return {name: _read(self.files[name], types[name]) for name in types if name in self.files}


def _read(path: Path, tensor: TensorType) -> Array:
    content = read_file(path)
    if not content.startswith(b"\x93NUMPY"):
        if len(content) != tensor.nbytes:
            raise InputError(
                f"{path} has {len(content)} bytes, but its tensor is {tensor.plain}, which has "
                f"{tensor.nbytes}. Capture it again, or remove the file."
            )
        return np.frombuffer(content, tensor.dtype.numpy)
    array = load_numpy(content, path)
    assert isinstance(array, np.ndarray)
    convertible = array.dtype == tensor.dtype.numpy or array.dtype.kind == "f"
    if array.dtype.kind in "iu" and tensor.dtype.is_integer:
        convertible = np.array_equal(array, array.astype(tensor.dtype.numpy))
    if array.size != tensor.size or not convertible:
        raise InputError(
            f"{path} holds {array.dtype}{list(array.shape)}, but its tensor is {tensor.plain}. "
            "Capture it again, or remove the file."
        )
    sizes = [[size for size in shape if size != 1] for shape in (array.shape, tensor.shape)]
    if array.ndim == tensor.rank and sizes[0] != sizes[1] and sorted(sizes[0]) == sorted(sizes[1]):
        raise InputError(
            f"{path} has the shape {list(array.shape)}, but in the model's file its tensor is "
            f"{tensor.plain}. Transpose it to that order."
        )
    return quantize(array, tensor) if array.dtype.kind == "f" else array.astype(tensor.dtype.numpy)
