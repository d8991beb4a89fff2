"""ONNX's tensors and types as ours."""

from __future__ import annotations

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from samebits.errors import InputError, InvalidModelError, SamebitsError, UnsupportedError, support
from samebits.ir import Array, DType, TensorInfo, Value, constant


def dtype_of(code: int) -> DType:
    try:
        return DType.of(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise UnsupportedError(f"tensors of the unknown type {code}") from None


def tensor_value(tensor: onnx.TensorProto, folder: Path | None) -> Value:
    dtype = dtype_of(tensor.data_type)
    support(tensor.data_location != onnx.TensorProto.EXTERNAL, "external data")
    try:
        return constant(numpy_helper.to_array(tensor), dtype)
    except (ValueError, TypeError):
        raise InvalidModelError(
            f"tensor {tensor.name!r} does not hold what its shape needs"
        ) from None


def parse_tensor(content: bytes, name: str) -> Array:
    """A serialised TensorProto, as ONNX's test data sets hold."""
    try:
        data = tensor_value(onnx.TensorProto.FromString(content), None).data
    except (DecodeError, SamebitsError):
        raise InputError(f"{name} is not a tensor in ONNX's format. Save it as .npy.") from None
    assert data is not None
    return data


def tensor_info(declared: onnx.ValueInfoProto) -> TensorInfo:
    support(declared.type.HasField("tensor_type"), f"{declared.name!r}, which is not a tensor")
    tensor = declared.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    dtype = dtype_of(tensor.elem_type).numpy
    return TensorInfo(declared.name, shape if tensor.HasField("shape") else None, dtype)
