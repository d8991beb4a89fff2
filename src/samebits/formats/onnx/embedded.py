"""Keeping a file's large tensors out of Protobuf, which copies each twice and stops at 2 GB.

They are cut out before parsing, and declared as external data that lies in the file itself.
Serialising puts them back. So in memory a model is one piece, whatever its size, and only on its
way to a disk does a large one get a second file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError, EncodeError

from samebits.content import Content, Piece, joined, size_of, using
from samebits.errors import UnsupportedError
from samebits.formats.onnx.protos import ModelProto, TensorProto
from samebits.formats.onnx.structure import all_tensors

OWN_FILE = "\0"  # a location that no other file can have
LARGE_BYTES = 1 << 16
_PAGE = 4096  # ONNX recommends offsets that are multiples of this, so that runtimes can map them
_VARINT, _DELIMITED = 0, 2  # Protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}
_RAW, _FLOATS = TensorProto.RAW_DATA_FIELD_NUMBER, TensorProto.FLOAT_DATA_FIELD_NUMBER


def entries_of(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def place(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Declare where the tensor's data lies."""
    tensor.data_location = tensor.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def parse_in_place(content: Content) -> ModelProto:
    """The model, with the data of each large tensor in `OWN_FILE`."""

    def without_data(message: range) -> list[Piece]:
        fields = list(_fields(content, message))
        data = [x for x in fields if x[0] in (_RAW, _FLOATS)]
        if len(data) == 1 and len(payload := data[0][2]) >= LARGE_BYTES:
            others = (content[x[1].start : x[1].stop] for x in fields if x is not data[0])
            tensor = TensorProto.FromString(b"".join(others))
            is_raw = data[0][0] == _RAW or tensor.data_type == tensor.FLOAT  # packed floats are raw
            if is_raw and tensor.data_location != tensor.EXTERNAL:
                place(tensor, OWN_FILE, payload.start, len(payload))
                return [tensor.SerializeToString()]
        return [content[message.start : message.stop]]

    with suppress(KeyError, DecodeError, RecursionError):  # Protobuf decides if it is damaged
        pieces = _rewritten(content, lambda x: len(x) >= LARGE_BYTES, without_data)
        return ModelProto.FromString(b"".join(map(bytes, pieces)))
    return ModelProto.FromString(content[:])


def serialized(model: ModelProto, data_of: Callable[[TensorProto], Piece]) -> Content:
    """The model with the data of its external tensors inside it."""
    try:
        outline = model.SerializeToString(deterministic=True)
    except (EncodeError, ValueError):
        raise UnsupportedError("an ONNX model with 2 GB besides its large tensors") from None

    def with_data(message: range) -> list[Piece]:
        tensor = TensorProto.FromString(stored := outline[message.start : message.stop])
        if tensor.data_location != tensor.EXTERNAL:
            return [stored]
        data = data_of(tensor)
        for name in ("data_location", "external_data", "raw_data"):
            tensor.ClearField(name)
        return [tensor.SerializeToString(), *_field(_RAW, [data])]

    def may_be_external(message: range) -> bool:
        return outline.find(b"location", message.start, message.stop) >= 0

    return joined(_rewritten(outline, may_be_external, with_data))


def with_external_data(content: Content, location: str) -> tuple[bytes, list[Piece]]:
    """The model without its large tensors, and the pieces of the file `location` that has them."""
    model, pieces, size = parse_in_place(content), list[Piece](), 0
    for tensor in all_tensors(model):
        if (entries := entries_of(tensor)).get("location") == OWN_FILE:
            start, length, padding = int(entries["offset"]), int(entries["length"]), -size % _PAGE
            pieces += bytes(padding), memoryview(content)[start : start + length]
            place(tensor, location, size + padding, length)
            size += padding + length
    return model.SerializeToString(deterministic=True), pieces


def _rewritten(
    content: Content, is_wanted: Callable[[range], bool], change: Callable[[range], list[Piece]]
) -> list[Piece]:
    """A model with its tensors changed. A message is opened only if it `is_wanted`."""

    def rewritten(message: range, kind: Any) -> list[Piece]:
        if kind is TensorProto.DESCRIPTOR:
            return change(message)
        pieces, copied = list[Piece](), message.start
        for number, field, payload in _fields(content, message):
            known = payload and is_wanted(payload) and kind.fields_by_number.get(number)
            if known and known.message_type:
                pieces.append(content[copied : field.start])
                pieces += _field(number, rewritten(payload, known.message_type))
                copied = field.stop
        return [*pieces, content[copied : message.stop]]

    return rewritten(range(len(content)), ModelProto.DESCRIPTOR)


def _field(number: int, payload: list[Piece]) -> list[Piece]:
    return [_encoded(number << 3 | _DELIMITED) + _encoded(sum(map(size_of, payload))), *payload]


def _fields(content: Content, message: range) -> Iterator[tuple[int, range, range]]:
    """The number of each field, where the whole of it lies, and where a delimited payload does."""
    start = message.start
    while start < message.stop:
        tag, at = _varint(content, start)
        if tag & 7 == _VARINT:
            size, at = 0, _varint(content, at)[1]
        elif tag & 7 == _DELIMITED:
            size, at = _varint(content, at)
        else:
            size, at = 0, at + _FIXED_BYTES[tag & 7]
        if at + size > message.stop or not tag >> 3:
            raise DecodeError
        yield tag >> 3, range(start, at + size), range(at, at + size)
        start = at + size
        using(size)  # reading a header maps the pages around it


def _varint(content: Content, start: int) -> tuple[int, int]:
    """A number, and where it ends."""
    number = 0
    for count, byte in enumerate(content[start : start + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, start + count + 1
    raise DecodeError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)
