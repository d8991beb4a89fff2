"""Leaving a file's large initialisers where they are, since Protobuf would copy each one twice.

They are cut out before parsing, and then declared as external data that lies in the file itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

OWN_FILE = "\0"  # a location that no other file can have
_LARGE_BYTES = 1 << 16
_VARINT, _DELIMITED = 0, 2  # Protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}
_PATH = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)


def parse_in_place(content: bytes) -> ModelProto:
    """The model, with each large `raw_data` of its main graph's initialisers in `OWN_FILE`."""
    with suppress(KeyError, DecodeError):  # Protobuf decides whether the file is damaged
        content = _without_data(content, range(len(content)), _PATH)
    return ModelProto.FromString(content)


def _without_data(content: bytes, message: range, path: tuple[int, ...]) -> bytes:
    parts, cut = [], None
    for number, field, payload in _fields(content, message):
        if number != path[0] or len(payload) < _LARGE_BYTES:
            parts.append(content[field.start : field.stop])
        elif path[1:]:
            inner = _without_data(content, payload, path[1:])
            parts += _encoded(number << 3 | _DELIMITED), _encoded(len(inner)), inner
        else:
            cut = payload
    if cut is None:
        return b"".join(parts)
    tensor = TensorProto.FromString(b"".join(parts))
    if tensor.data_location == tensor.EXTERNAL or tensor.HasField("raw_data"):
        return content[message.start : message.stop]
    tensor.data_location = tensor.EXTERNAL
    for key, value in (("location", OWN_FILE), ("offset", cut.start), ("length", len(cut))):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _fields(content: bytes, message: range) -> Iterator[tuple[int, range, range]]:
    """The number of each field, where the whole of it lies, and where its payload does."""
    start = message.start
    while start < message.stop:
        tag, at = _varint(content, start)
        if tag & 7 == _VARINT:
            size, at = 0, _varint(content, at)[1]
        elif tag & 7 == _DELIMITED:
            size, at = _varint(content, at)
        else:
            size = _FIXED_BYTES[tag & 7]
        if at + size > message.stop or not tag >> 3:
            raise DecodeError
        yield tag >> 3, range(start, at + size), range(at, at + size)
        start = at + size


def _varint(content: bytes, start: int) -> tuple[int, int]:
    """A number, and where it ends."""
    number = 0
    for count, byte in enumerate(content[start : start + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, start + count + 1
    raise DecodeError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)
