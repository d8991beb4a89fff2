"""Input tensors from files, or from a seed."""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from samebits.errors import InputError
from samebits.errors.advice import advice
from samebits.files import StrPath, read_file
from samebits.formats.interface import ModelInterface, open_shape_error
from samebits.inputs.checking import by_input_name, listed
from samebits.inputs.decoding import ImageFile
from samebits.ir import Array, Shape, TensorInfo, kind_of

DAMAGED_ARRAYS = (
    *(ValueError, EOFError, tokenize.TokenError, SyntaxError),  # NumPy's, for an .npy
    *(zipfile.BadZipFile, zlib.error, RuntimeError),  # the last for passwords and rare compression
)


def read_inputs(
    arguments: Sequence[str], model: ModelInterface, inputs: Sequence[TensorInfo]
) -> dict[str, Array | ImageFile]:
    """Each argument is `FILE` or `NAME=FILE`. `inputs` are those of `model` that need a value."""

    def read(name: str | None, path: str) -> Mapping[str, Array | ImageFile]:
        content = read_file(path)
        loaded = load_numpy(content, path) if is_numpy(content) else None
        if isinstance(loaded, dict) and name is None and (len(loaded), len(inputs)) != (1, 1):
            return by_input_name(model, loaded)
        if name is None and len(inputs) != 1:
            raise InputError(
                f"{path} does not say which of {listed(inputs)} it is. "
                + advice("write it as --input NAME=FILE")
            )
        (name,) = by_input_name(model, {name or inputs[0].name: path})
        if (info := next((x for x in inputs if x.name == name), None)) is None:
            raise InputError(f"input {name!r} is given twice, once as a constant. Leave one out.")
        if loaded is not None:
            return {name: _select(name, loaded, model, path)}
        return {name: _decoded(content, path, info)}

    arrays: dict[str, Array | ImageFile] = {}
    for argument in arguments:
        found = read(*_split(argument, model))
        if repeated := found.keys() & arrays.keys():
            raise InputError(f"input {repeated.pop()!r} is given twice. Leave one out.")
        arrays |= found
    return arrays


def _split(argument: str, model: ModelInterface) -> tuple[str | None, str]:
    """Both names and paths may contain an equals sign."""
    for name in sorted(model.input_names, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, argument[len(name) + 1 :]
    name, equals, path = argument.partition("=")
    return (name, path) if equals and not Path(argument).exists() else (None, argument)


def is_numpy(content: bytes) -> bool:
    return content.startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06"))


def load_numpy(content: bytes, path: StrPath) -> Array | dict[str, Array]:
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        arrays = {name: x for name, x in loaded.items() if isinstance(x, np.ndarray)}
    except (*DAMAGED_ARRAYS, OSError, MemoryError) as error:
        raise InputError(f"cannot read the arrays in {path}: {error}. Save them again.") from None
    if not arrays:
        raise InputError(f"{path} is an archive with no NumPy array. Save it with np.savez.")
    return arrays


def npz_bytes(arrays: Mapping[str, Array], comment: bytes = b"") -> bytes:
    """As `np.savez`, which cannot take a tensor called `file`."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array)
    return content.getvalue()


def names_of(name: str, model: ModelInterface) -> list[str]:
    """What an array for this input may be called."""
    return [name, *(key for key, tensor in model.aliases.items() if tensor == name)]


def _select(name: str, loaded: Array | dict[str, Array], model: ModelInterface, path: str) -> Array:
    if isinstance(loaded, np.ndarray):
        return loaded
    unnamed = ["arr_0"] if len(loaded) == 1 else []  # what np.savez calls an array with no name
    for key in names_of(name, model) + unnamed:
        if key in loaded:
            return loaded[key]
    held = ", ".join(map(repr, loaded))
    raise InputError(f"{path} holds {held}, but the input is called {name!r}. Rename the array.")


def _decoded(content: bytes, path: str, info: TensorInfo) -> Array | ImageFile:
    """Raw bytes and protobuf have no magic number, so they are recognised by the suffix."""
    suffix = Path(path).suffix.lower()
    if suffix in (".bin", ".raw"):
        if (
            info.static_shape is None
            or len(content) != math.prod(info.static_shape) * info.dtype.itemsize
        ):
            raise InputError(
                f"{path} has {len(content)} bytes, which is not input {info.name!r} {info}. "
                + advice("check the file", "give the input's open sizes with --shape")
            )
        return np.frombuffer(content, info.dtype).reshape(info.static_shape)
    if suffix == ".pb":
        from samebits.formats.onnx.tensors import parse_tensor

        return parse_tensor(content, path)
    return ImageFile(content, path)


def default_shape(info: TensorInfo) -> Shape:
    """The declared shape, with a free batch size taken as one."""
    sizes = [1 if at == 0 and isinstance(n, str) else n for at, n in enumerate(info.shape or ())]
    if info.shape is None or any(isinstance(size, str) for size in sizes):
        raise open_shape_error(info)
    return tuple(map(int, sizes))


def random_inputs(inputs: Sequence[TensorInfo], seed: int = 0) -> dict[str, Array]:
    """Floats are Gaussian, and narrow integers uniform. Wide ones may be indices, so are 0 or 1."""
    generator, arrays = np.random.default_rng(seed), {}
    for info in inputs:
        shape = default_shape(info)
        if kind_of(info.dtype) == "f":
            values: Array = generator.standard_normal(shape)
        elif info.dtype.kind in "iu" and info.dtype.itemsize <= 2:
            limits = np.iinfo(info.dtype)
            values = generator.integers(limits.min, limits.max, shape, endpoint=True)
        else:
            values = generator.integers(0, 2, shape)
        arrays[info.name] = np.asarray(values).astype(info.dtype)
    return arrays
