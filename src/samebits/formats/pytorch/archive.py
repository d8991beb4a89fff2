"""The zip archive that `torch.export.save` writes: a graph in JSON, and raw tensors.

`torch.export.load` also unpickles sample inputs and objects, and loads compiled libraries. Here no
such entry is ever opened.
"""

from __future__ import annotations

import json
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the names of bfloat16 and the 8-bit floats)
import numpy as np

from samebits.content import Content, as_file
from samebits.errors import InvalidModelError, UnsupportedError
from samebits.ir import Array

SCHEMA = 8  # the major version. Minor ones only add fields, and an unknown kind is refused by name
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of an entry's name and of its extra field
_SAVE = "torch.export.save(torch.export.export(model, example_inputs), 'model.pt2')"

# ScalarType, in torch/_export/serde/schema.py.
SCALAR_TYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64"), start=1)),
    **dict(enumerate(("float16", "float32", "float64", "complex32", "complex64"), start=6)),
    **dict(enumerate(("complex128", "bool", "bfloat16"), start=11)),
    **dict(enumerate(("uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"), start=28)),
    **dict(enumerate(("float8_e5m2fnuz", "float8_e8m0fnu", "uint32", "uint64"), start=32)),
}
STRIDED = 7  # the Layout of a dense tensor

_MALFORMED = (
    *(ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError),
    *(EOFError, NotImplementedError, RuntimeError, struct.error, zipfile.BadZipFile, zlib.error),
)


def numpy_type(name: str) -> np.dtype[Any]:
    """`object` for a type that NumPy lacks."""
    try:
        return np.dtype(name)
    except TypeError:
        return np.dtype(object)


class Archive:
    def __init__(self, content: Content, name: str):
        self._content, self.name = content, name
        with self.parsing():
            self._zip = zipfile.ZipFile(as_file(content))
            self._entries = {x.filename.partition("/")[2]: x for x in self._zip.infolist()}
            self._check_layout()
            self.program = self._json("models/model.json")
            self._check_version()
            self._payloads = {
                key: (folder, payload)
                for folder in ("constants", "weights")
                for key, payload in self._config(folder).items()
            }

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Inside, whatever goes wrong with the file's structure is reported as damage."""
        try:
            yield
        except _MALFORMED as error:
            raise InvalidModelError(
                f"{self.name} is damaged or truncated ({type(error).__name__}: {error!s:.200}). "
                "Copy it again, or export it again."
            ) from None

    def _check_layout(self) -> None:
        is_old = "serialized_exported_program.json" in self._zip.namelist()
        if is_old or "data/weights/model.pt" in self._entries:
            raise UnsupportedError(
                f"{self.name} is from an older PyTorch, which pickles the weights, and unpickling "
                f"can run any code. Export it with PyTorch 2.9 or later: {_SAVE}"
            )
        if "models/model.json" not in self._entries:
            is_compiled = any(name.startswith("data/aotinductor/") for name in self._entries)
            held = "only AOTInductor's machine code" if is_compiled else "no program called 'model'"
            raise InvalidModelError(f"{self.name} holds {held}. Save the program itself: {_SAVE}")

    def _check_version(self) -> None:
        schema = self.program["schema_version"]["major"], bytes(self._read("archive_version"))
        if schema != (SCHEMA, b"0"):
            raise UnsupportedError(
                f"{self.name} is from PyTorch {self.program.get('torch_version')!s:.40}, in a "
                "version of the format that samebits does not know. Upgrade samebits, or export "
                "with PyTorch 2.9 to 2.13."
            )
        if "byteorder" in self._entries and self._read("byteorder") != b"little":
            raise UnsupportedError(f"{self.name} is big-endian. Export it on x86 or Arm.")

    def _read(self, name: str) -> memoryview | bytes:
        """PyTorch stores entries uncompressed, so they need no copy."""
        entry = self._entries[name]
        if entry.compress_type == zipfile.ZIP_DEFLATED:  # the archive was zipped again
            return self._zip.read(entry)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} has a compression that PyTorch does not read")
        lengths = _LOCAL_HEADER.unpack_from(self._content, entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        stored = memoryview(self._content)[start : start + entry.file_size]
        if entry.CRC and zlib.crc32(stored) != entry.CRC:  # PyTorch can be told to leave it out
            raise ValueError(f"the checksum of {name} is wrong")
        return stored

    def _json(self, name: str) -> Any:
        return json.loads(bytes(self._read(name)))

    def _config(self, folder: str) -> Any:
        return self._json(f"data/{folder}/model_{folder}_config.json")["config"]

    def storage_of(self, key: str) -> str:
        """The entry that holds a weight. Tied weights share one."""
        with self.parsing():
            folder, payload = self._payloads[key]
            return f"data/{folder}/{payload['path_name']}"

    def weight(self, key: str) -> Array:
        """A parameter, buffer or constant by its name in the module, as a read-only view."""
        with self.parsing():
            payload = self._payloads[key][1]
            if payload["use_pickle"]:
                raise UnsupportedError("a pickled tensor subclass, whose loading could run code")
            meta = payload["tensor_meta"]
            dtype = numpy_type(name := SCALAR_TYPES.get(meta["dtype"], "unknown"))
            if dtype.hasobject or meta["layout"] != STRIDED:
                raise UnsupportedError(f"sparse tensors, or those of type {name}")
            shape = [size["as_int"] for size in meta["sizes"]]
            strides = [stride["as_int"] * dtype.itemsize for stride in meta["strides"]]
            if not math.prod(shape):
                return np.zeros(shape, dtype)
            if not (stored := self._read(self.storage_of(key))):
                raise InvalidModelError(
                    f"{self.name} has no values for {key!r}: the model was on the meta device. "
                    "Load its weights before exporting it."
                )
            offset = meta["storage_offset"]["as_int"] * dtype.itemsize
            if min([offset, *strides]) < 0:
                raise ValueError(f"{key} has a negative stride")
            return np.ndarray(shape, dtype, stored, offset, strides)  # which checks the bounds
