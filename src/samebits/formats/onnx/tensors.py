"""Converting ONNX's tensors and types to those of the IR."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from samebits.content import Content
from samebits.errors import (
    InputError,
    InvalidModelError,
    SamebitsError,
    UnsupportedError,
    require,
    support,
)
from samebits.formats.onnx.embedded import OWN_FILE, entries_of
from samebits.formats.onnx.operands import Narrow
from samebits.formats.onnx.protos import SparseTensorProto, TensorProto, TypeProto, ValueInfoProto
from samebits.ir import Array, DType, TensorInfo, TensorType, Value, constant
from samebits.snapshot import Snapshot

_CODE_NAMES = {DType.FLOAT32: "FLOAT", DType.FLOAT64: "DOUBLE"}
_NATIVE: dict[int, DType] = {
    TensorProto.DataType.Value(_CODE_NAMES.get(dtype, dtype.name)): dtype
    for dtype in DType
    if dtype.storage is dtype
}
_USUAL_FIELDS = {
    DType.FLOAT32: "float_data",
    DType.INT64: "int64_data",
    **dict.fromkeys((DType.INT8, DType.UINT8, DType.INT32), "int32_data"),
}
_MIN_MAPPED = 1 << 14  # bytes; a small tensor should not keep gigabytes mapped
SUB_BYTE_RANGES = {"int2": (-2, 1), "int4": (-8, 7), "uint2": (0, 3), "uint4": (0, 15)}


def _type_name(code: int) -> str:
    if code not in TensorProto.DataType.values():
        return f"unknown ({code})"
    return str(TensorProto.DataType.Name(code)).lower()


def dtype_of(code: int) -> DType:
    if code not in _NATIVE:
        raise UnsupportedError(f"tensors of type {_type_name(code)}")
    return _NATIVE[code]


def _holding_dtype(code: int) -> DType:
    """The type itself, or one that holds every value of a narrow type exactly."""
    name = _type_name(code)
    if name.startswith(("float4", "float8")):
        return DType.FLOAT32
    if name in SUB_BYTE_RANGES:
        return DType.UINT8 if name.startswith("u") else DType.INT8
    return dtype_of(code)


def converted(numbers: Array, code: int) -> Value | Narrow:
    """A constant of one of ONNX's types."""
    value = constant(numbers, _holding_dtype(code))
    return value if code in _NATIVE else Narrow(value, _type_name(code))


def _stored_array(tensor: TensorProto) -> Array:
    """`numpy_helper.to_array`. The usual types do without importing it: see `protos`."""
    if (dtype := _NATIVE.get(tensor.data_type)) and not tensor.HasField("segment"):
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, dtype.numpy).reshape(tensor.dims)
        if field := _USUAL_FIELDS.get(dtype):
            numbers = np.asarray(
                getattr(tensor, field), dtype.numpy if dtype.size > 1 else np.int32
            )
            return numbers.astype(dtype.numpy).reshape(tensor.dims)
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def _numpy_type(code: int) -> np.dtype[Any]:
    if code in _NATIVE:
        return _NATIVE[code].numpy
    from onnx import helper

    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        return np.dtype(object)


class Tensors:
    """Reads a model's tensors. Those of `tensors` that are in other files come from a snapshot.

    `content` is the model's own file, if that was parsed in place.
    """

    def __init__(
        self,
        model_path: Path | None = None,
        tensors: Iterable[TensorProto] = (),
        content: Content = b"",
    ):
        self._model_path, self._content = model_path, content
        self._files: dict[str, Path] = {}
        external = (x for x in tensors if x.data_location == x.EXTERNAL and not self._is_own(x))
        self.snapshot = Snapshot(dict.fromkeys(map(self.file_of, external)))
        self.locations = list(self._files)

    def operand(self, tensor: TensorProto | SparseTensorProto) -> Value | Narrow:
        if isinstance(tensor, SparseTensorProto):
            return converted(self._densified(tensor), tensor.values.data_type)
        return converted(self.array(tensor), tensor.data_type)

    def array(self, tensor: TensorProto) -> Array:
        code = tensor.data_type
        declared = TensorType(_holding_dtype(code), tuple(tensor.dims))
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                return _stored_array(tensor)
            content = self.external_data(tensor)
            if code in _NATIVE:
                count = -1 if self._is_own(tensor) else declared.size  # a file may hold more
                flat = np.frombuffer(content, declared.dtype.numpy, count)
                return flat.reshape(declared.shape)
            inside = TensorProto(data_type=code, dims=declared.shape, raw_data=bytes(content))
            return _stored_array(inside)
        except (ValueError, TypeError, OverflowError):
            raise InvalidModelError(
                f"tensor {tensor.name!r} does not hold what its shape needs"
            ) from None

    def _densified(self, sparse: SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        declared = TensorType(_holding_dtype(sparse.values.data_type), tuple(sparse.dims))
        dense = np.zeros(declared.size, declared.dtype.numpy)
        try:
            if indices.ndim == 2:
                indices = np.asarray(np.ravel_multi_index(tuple(indices.T), declared.shape))
            dense[indices] = values
        except (ValueError, TypeError, IndexError):
            raise InvalidModelError(
                f"the indices of sparse tensor {sparse.values.name!r} do not fit it"
            ) from None
        return dense.reshape(declared.shape)

    def file_of(self, tensor: TensorProto) -> Path:
        """The file that holds an external tensor. A model may not reach outside its folder."""
        location = entries_of(tensor).get("location", "")
        if location in self._files:
            return self._files[location]
        if self._model_path is None:
            raise InputError(
                f"tensor {tensor.name!r} is in the file {location!r}. "
                "Pass the model's path, so that the file can be found."
            )
        require(isinstance(location, str) and "\0" not in location, "a file's name is damaged")
        folder = self._model_path.parent
        path = Path(os.path.realpath(folder / location))  # unlike `resolve`, it survives a loop
        # A download cache links both the model and its data into one other folder.
        roots = folder.resolve(), self._model_path.resolve().parent
        require(
            not Path(location).is_absolute() and any(map(path.is_relative_to, roots)),
            f"tensor {tensor.name!r} is in {location!r}, outside the model's folder. "
            "Save the model again with its data beside it.",
        )
        if not os.path.isfile(path):  # noqa: PTH113  (`is_file` raises if the name is too long)
            raise InvalidModelError(
                f"the model keeps tensors in {location!r}, which is missing. Put it in {roots[0]}."
            )
        return self._files.setdefault(location, path)

    def file_hashes(self) -> dict[str, bytes]:
        """By each external file's location."""
        return {location: self.snapshot.digest_of(path) for location, path in self._files.items()}

    def _is_own(self, tensor: TensorProto) -> bool:
        return bool(self._content) and entries_of(tensor).get("location") == OWN_FILE

    def external_data(self, tensor: TensorProto) -> memoryview | bytes:
        path, entries = None if self._is_own(tensor) else self.file_of(tensor), entries_of(tensor)
        whole = self.snapshot.contents(path) if path else memoryview(self._content)
        try:
            start = int(entries.get("offset", 0))
            end = start + int(entries["length"]) if "length" in entries else len(whole)
        except ValueError:
            raise InvalidModelError(f"the place of tensor {tensor.name!r} is damaged") from None
        require(
            0 <= start <= end <= len(whole),
            f"tensor {tensor.name!r} lies beyond the end of {path}. Copy that file again.",
        )
        return bytes(whole[start:end]) if path and end - start < _MIN_MAPPED else whole[start:end]


def parse_tensor(content: bytes, name: str) -> Array:
    """A serialised TensorProto, as ONNX's test data sets hold."""
    try:
        tensor = TensorProto.FromString(content)
        dtype_of(tensor.data_type)
        return Tensors().array(tensor)
    except (DecodeError, SamebitsError):
        raise InputError(f"{name} is not a tensor in ONNX's format. Save it as .npy.") from None


def check_type(declared: TypeProto) -> None:
    """Refuse an input or output that the back ends cannot hold. An output may have no type."""
    kind = (declared.WhichOneof("value") or "tensor").removesuffix("_type")
    support(kind == "tensor", f"the type {kind}")
    if declared.tensor_type.elem_type:
        dtype_of(declared.tensor_type.elem_type)


def tensor_info(declared: ValueInfoProto) -> TensorInfo:
    """Strings, sequences, maps and whatever has no declared type get the dtype `object`."""
    tensor = declared.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    dtype = _numpy_type(tensor.elem_type)
    return TensorInfo(declared.name, shape if tensor.HasField("shape") else None, dtype)
