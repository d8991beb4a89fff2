"""ONNX's tensors and types as ours."""

from __future__ import annotations

import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import SparseTensorProto, TensorProto, numpy_helper

from samebits.errors import (
    InputError,
    InvalidModelError,
    SamebitsError,
    UnsupportedError,
    require,
    support,
)
from samebits.ir import Array, DType, TensorInfo, TensorType, Value, constant

_NATIVE: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype
    for dtype in DType
    if dtype.storage is dtype
}
_SUB_BYTE_INTEGERS = {
    "int2": DType.INT8,
    "int4": DType.INT8,
    "uint2": DType.UINT8,
    "uint4": DType.UINT8,
}


def _type_name(code: int) -> str:
    if code not in TensorProto.DataType.values():
        return f"unknown ({code})"
    return str(TensorProto.DataType.Name(code)).lower()


def dtype_of(code: int) -> DType:
    if code not in _NATIVE:
        raise UnsupportedError(f"tensors of type {_type_name(code)}")
    return _NATIVE[code]


def _widened_dtype(code: int) -> DType:
    """A type that holds every value of a narrow one exactly."""
    name = _type_name(code)
    if name.startswith(("float4", "float8", "bfloat16")):
        return DType.FLOAT32
    return _SUB_BYTE_INTEGERS.get(name) or dtype_of(code)


class Tensors:
    """Reads a model's tensors. Those in other files are mapped, not copied."""

    def __init__(self, model_path: Path | None = None):
        self._model_path = model_path
        self._mapped: dict[Path, memoryview] = {}

    def value(self, tensor: TensorProto | SparseTensorProto, widen: bool = False) -> Value:
        """`widen` admits the narrow types that no back end has, as wider ones."""
        if isinstance(tensor, SparseTensorProto):
            return self._densified(tensor, widen)
        dtype = (_widened_dtype if widen else dtype_of)(tensor.data_type)
        shape = TensorType(dtype, tuple(tensor.dims)).shape
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                return constant(numpy_helper.to_array(tensor).astype(dtype.numpy, copy=False))
            if tensor.data_type in _NATIVE:
                data = np.frombuffer(self._external(tensor), dtype.numpy, math.prod(shape))
                return constant(data.reshape(shape))
            content = bytes(self._external(tensor))
            inside = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=content)
            return self.value(inside, widen)
        except (ValueError, TypeError, OverflowError):
            raise InvalidModelError(
                f"tensor {tensor.name!r} does not hold what its shape needs"
            ) from None

    def _densified(self, sparse: SparseTensorProto, widen: bool) -> Value:
        values, indices = self.value(sparse.values, widen), self.value(sparse.indices).data
        assert indices is not None and values.data is not None
        declared = TensorType(values.dtype, tuple(sparse.dims))
        dense = np.zeros(declared.size, values.dtype.numpy)
        try:
            if indices.ndim == 2:
                indices = np.asarray(np.ravel_multi_index(tuple(indices.T), declared.shape))
            dense[indices] = values.data
        except (ValueError, TypeError, IndexError):
            raise InvalidModelError(
                f"the indices of sparse tensor {sparse.values.name!r} do not fit it"
            ) from None
        return constant(dense.reshape(declared.shape))

    def file_of(self, tensor: TensorProto) -> Path:
        """The file that holds an external tensor. A model may not reach outside its folder."""
        location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        if self._model_path is None:
            raise InputError(
                f"tensor {tensor.name!r} is in the file {location!r}. "
                "Pass the model's path, so that the file can be found."
            )
        require(isinstance(location, str) and "\0" not in location, "a file's name is damaged")
        folder = self._model_path.parent
        path = (folder / location).resolve()
        # A download cache links both the model and its data into one other folder.
        homes = folder.resolve(), self._model_path.resolve().parent
        require(
            not Path(location).is_absolute() and any(map(path.is_relative_to, homes)),
            f"tensor {tensor.name!r} is in {location!r}, outside the model's folder. "
            "Save the model again with its data beside it.",
        )
        if not path.is_file():
            raise InvalidModelError(
                f"the model keeps tensors in {location!r}, which is missing. Put it in {homes[0]}."
            )
        return path

    def internalize(self, tensor: TensorProto) -> None:
        """Move an external tensor's data into it."""
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data, tensor.data_location = bytes(self._external(tensor)), tensor.DEFAULT
            tensor.ClearField("external_data")

    def _external(self, tensor: TensorProto) -> memoryview:
        if (path := self.file_of(tensor)) not in self._mapped:
            try:
                with path.open("rb") as file:
                    empty = not path.stat().st_size  # which cannot be mapped
                    content = b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise InputError(f"cannot read {path}: {error.strerror}.") from None
            self._mapped[path] = memoryview(content)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        whole, start = self._mapped[path], int(entries.get("offset", 0))
        end = start + int(entries["length"]) if "length" in entries else len(whole)
        require(
            0 <= start <= end <= len(whole),
            f"tensor {tensor.name!r} lies beyond the end of {path}. Copy that file again.",
        )
        return whole[start:end]


def parse_tensor(content: bytes, name: str) -> Array:
    """A serialised TensorProto, as ONNX's test data sets hold."""
    try:
        data = Tensors().value(TensorProto.FromString(content)).data
    except (DecodeError, SamebitsError):
        raise InputError(f"{name} is not a tensor in ONNX's format. Save it as .npy.") from None
    assert data is not None
    return data


def check_type(declared: onnx.TypeProto) -> None:
    """Refuse an input or output that the back ends cannot hold. An output may have no type."""
    kind = (declared.WhichOneof("value") or "tensor").removesuffix("_type")
    support(kind == "tensor", f"the type {kind}")
    if declared.tensor_type.elem_type:
        dtype_of(declared.tensor_type.elem_type)


def tensor_info(declared: onnx.ValueInfoProto) -> TensorInfo:
    """Strings, sequences, maps and whatever has no declared type get the dtype `object`."""
    tensor = declared.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    try:
        dtype: np.dtype[Any] = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    except KeyError:
        dtype = np.dtype(object)
    return TensorInfo(declared.name, shape if tensor.HasField("shape") else None, dtype)
