"""The values of MLIR's types and attributes, from their text."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from samebits.errors import UnsupportedError, require, support
from samebits.formats.tosa.module import ELEMENT_TYPES, SHAPE, TosaTensor, unpack
from samebits.formats.tosa.specification import ENUMERATIONS, INTEGER_ARRAYS
from samebits.ir import Array, DType, TensorType

SPELLINGS = {"NEAREST": "NEAREST_NEIGHBOR"}
"""Where MLIR differs from the specification."""

_ELEMENTS = {"i1": "bool", "index": SHAPE, "bf16": "bfloat16"}
_ELEMENTS |= {"f8E4M3FN": "float8e4m3", "f8E5M2": "float8e5m2"}
_QUANTIZED = r"(?:!quant\.uniform<\s*)?"
_STORAGE, _UNSIGNED = _QUANTIZED + r"(\w+)", _QUANTIZED + r"ui?(?:8|16|32)"
_FLAGS = {"true": True, "false": False}


def element_type(text: str) -> str:
    """Integers lose their sign, as in a `.tosa` file. A quantised type is its storage."""
    found = re.match(_STORAGE, text)
    name = found[1] if found else text
    if number := re.fullmatch(r"(f|[su]?i|u)(\d+)", name):
        return _ELEMENTS.get(name, f"{'float' if number[1] == 'f' else 'int'}{number[2]}")
    return _ELEMENTS.get(name, name)


def tensor_of(name: str, type_: str) -> TosaTensor:
    if sizes := re.fullmatch(r"!tosa\.shape<(\d+)>", type_):
        return TosaTensor(name, SHAPE, (_int32(sizes[1]),))
    found = re.fullmatch(r"tensor<((?:[\d?*]+x)*)(.+)>", type_, re.DOTALL)
    if found is None:
        raise UnsupportedError(f"the type {type_}")
    support(not {"?", "*"} & set(found[1]), f"{type_}, which is no static shape")
    shape, is_unsigned = tuple(map(_int32, found[1].split("x")[:-1])), re.match(_UNSIGNED, found[2])
    return TosaTensor(name, element_type(found[2]), shape, is_unsigned=bool(is_unsigned))


def elements_of(text: str, tensor: TosaTensor, resources: Mapping[str, str]) -> Array:
    """The contents of a `dense` or `dense_resource` attribute, in the tensor's shape and type."""
    kind, _, rest = text.partition("<")
    body = rest.partition(">")[0].strip()
    support(kind in ("dense", "dense_resource"), f"{kind[:30]} values")
    if tensor.dtype not in (SHAPE, *ELEMENT_TYPES):
        return np.zeros(0)  # the validator refuses its type
    dtype = DType.INT64 if tensor.dtype == SHAPE else DType(tensor.dtype)
    TensorType(dtype, tensor.shape)  # refuses a size past the limit, before a splat fills it
    if kind == "dense_resource":
        require(body in resources, f"the file lacks its weights, {body}. Print it without eliding.")
        values = _from_bytes(resources[body], dtype, tensor.size, skipped=4)  # the alignment
    elif body.startswith('"'):
        values = _from_bytes(body, dtype, tensor.size)
    else:
        values = np.array([_number(x, dtype) for x in re.findall(r"[^][,\s]+", body)], dtype.numpy)
    if values.size == 1 and not body.startswith("["):
        return np.full(tensor.shape, values[0])
    require(values.size == tensor.size, f"it has {values.size} values, and {tensor} needs others")
    return values.reshape(tensor.shape)


def _from_bytes(literal: str, dtype: DType, count: int, skipped: int = 0) -> Array:
    raw = np.frombuffer(bytes.fromhex(literal[3:-1]), np.uint8)[skipped:]
    if dtype is DType.BOOL and raw.size == math.ceil(count / 8):  # older releases pack the bits
        return np.unpackbits(raw, count=count, bitorder="little").astype(bool)
    if dtype is DType.INT4:  # a byte for each
        return (raw << 4).view(np.int8) >> 4
    width = math.ceil(dtype.bits / 8)
    require(raw.size % width == 0, f"{raw.size} bytes are no whole number of {dtype} values")
    return unpack(raw, dtype.value, (raw.size // width,))


def _number(text: str, dtype: DType) -> Any:
    if dtype is DType.BOOL:
        return _FLAGS[text] if text in _FLAGS else bool(int(text))
    if dtype.is_float and text.startswith("0x"):
        return np.array(int(text, 16), f"u{dtype.size}").view(dtype.numpy).item()
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return np.array(float(text)).astype(dtype.numpy).item()
    value, span = int(text, 16 if "x" in text else 10), 1 << dtype.bits
    require(dtype.min <= value < span, f"{value} does not fit {dtype}")
    return value - span * (value > dtype.max)


def _int32(text: str) -> int:
    """MLIR has 64 bits for sizes and most attributes, and the specification 32."""
    require(DType.INT32.min <= (value := int(text)) <= DType.INT32.max, f"{value} is beyond int32")
    return value


def attribute_of(name: str, text: str, dtype: str) -> Any:
    """As `TosaOperator` holds it. `dtype` is that of the operator's first input."""
    untyped = text.partition(":")[0].strip()
    if name in INTEGER_ARRAYS:
        return tuple(map(_int32, re.findall(r"(?<!\w)-?\d+", text)))
    if name in ENUMERATIONS:
        words = re.findall(r"\w+", text)[-1:]
        for member in ENUMERATIONS[name]:
            if words == [SPELLINGS.get(member, member)]:
                return member
        raise ValueError(text)
    if name in ("min_val", "max_val"):
        return _number(untyped, DType(dtype)) if dtype in ELEMENT_TYPES else 0
    if name == "acc_type":
        return element_type(text)
    if name in ("operator_name", "domain_name"):
        return text.strip('"')
    return _int32(untyped) if name == "axis" else _number(untyped, DType.BOOL)
