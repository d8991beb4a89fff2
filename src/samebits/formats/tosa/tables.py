"""FlatBuffer tables by field name, so that a schema is a few lines and no generated code."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from samebits.content import Content, Piece, joined, size_of
from samebits.formats.writing.vectors import LARGE_BYTES, appended, point_at

BYTES = "bytes"
STRING = "string"
INT32S = "int32s"


class Scalar(NamedTuple):
    flags: Any
    default: int = 0


class Vector(NamedTuple):
    item: Kind


class Union(NamedTuple):
    """A table whose layout depends on the number in the field `tag`."""

    tag: str
    layouts: Mapping[int, Layout]


Kind = Any
"""A `Scalar`, `Vector`, `Union` or `Layout`, or else `BYTES`, `STRING` or `INT32S`."""
Layout = Mapping[str, Kind]
"""A table's fields, in order."""

BOOL, UINT8 = Scalar(number_types.BoolFlags), Scalar(number_types.Uint8Flags)
INT32, UINT32 = Scalar(number_types.Int32Flags), Scalar(number_types.Uint32Flags)
UINT64 = Scalar(number_types.Uint64Flags)
_DATA_ALIGNMENT = 8


def decode(content: Content, layout: Layout) -> dict[str, Any]:
    """The root table. What is absent reads as its default, or as empty."""
    root: dict[str, Any] = _Reader(content).read(0, layout)
    return root


class _Reader:
    """Offsets may point anywhere, so the work is capped at what a file of this size can hold."""

    def __init__(self, content: Content):
        self.file, self.budget = Table(content, 0), len(content)
        self.strings: dict[int, str] = {}  # writers share them

    def length(self, start: int) -> int:
        count: int = self.file.Get(UINT32.flags, start)
        self.budget -= count
        if self.budget < 0:
            raise ValueError("the vectors overlap")
        return count

    def read(self, at: int, kind: Kind) -> Any:
        """The field whose value, or offset, lies at `at`."""
        file = self.file
        if isinstance(kind, Scalar):
            return file.Get(kind.flags, at)
        start = file.Indirect(at)
        if isinstance(kind, Mapping):
            return self.table(Table(file.Bytes, start), kind)
        if isinstance(kind, Vector):
            return [self.read(start + 4 + 4 * n, kind.item) for n in range(self.length(start))]
        if kind == BYTES:
            return np.frombuffer(file.Bytes, np.uint8, file.Get(UINT32.flags, start), start + 4)
        if kind == INT32S:
            return struct.unpack_from(f"<{self.length(start)}i", file.Bytes, start + 4)
        if start not in self.strings:
            (raw,) = struct.unpack_from(f"{self.length(start)}s", file.Bytes, start + 4)
            self.strings[start] = raw.decode(errors="replace")
        return self.strings[start]

    def table(self, table: Table, layout: Layout) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for slot, (name, kind) in enumerate(layout.items()):
            kind = kind.layouts.get(fields[kind.tag], {}) if isinstance(kind, Union) else kind
            offset = table.Offset(4 + 2 * slot)
            fields[name] = self.read(table.Pos + offset, kind) if offset else _absent(kind)
        return fields


def _absent(kind: Kind) -> Any:
    if isinstance(kind, Scalar):
        return kind.flags.py_type(kind.default)
    if isinstance(kind, Mapping):
        return {name: _absent(inner) for name, inner in kind.items()}
    return np.zeros(0, np.uint8) if kind == BYTES else "" if kind == STRING else ()


class _Builder(flatbuffers.Builder):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(1 << 16)
        self.large: dict[int, Piece] = {}  # by the distance from the end of the field for each


def encode(root: Mapping[str, Any], layout: Layout, identifier: bytes) -> Content:
    builder = _Builder()
    builder.Finish(_write(builder, root, layout), identifier)
    head = bytearray(builder.Output())
    starts, pieces = appended(len(head), builder.large.values())
    for distance, start in zip(builder.large, starts):
        point_at(head, len(head) - distance, start)
    return joined([memoryview(head), *pieces])


def _write(builder: _Builder, value: Any, kind: Kind) -> Any:
    """A scalar itself, or the offset of anything else."""
    if isinstance(kind, Scalar):
        return value
    if kind == STRING:
        return builder.CreateSharedString(value, errors="replace")
    if kind == INT32S:
        return builder.CreateNumpyVector(np.array(value, np.int32))
    if kind == BYTES:
        data = joined([value]) if size_of(value) < LARGE_BYTES else b""
        builder.Prep(_DATA_ALIGNMENT, len(data))
        return builder.CreateByteVector(data[:])
    if isinstance(kind, Vector):
        return _write_offsets(builder, [_write(builder, item, kind.item) for item in value])
    fields = []
    for slot, (name, inner) in enumerate(kind.items()):
        if name in value:
            inner = inner.layouts[value[inner.tag]] if isinstance(inner, Union) else inner
            fields.append((slot, name, inner, _write(builder, value[name], inner)))
    builder.StartObject(len(kind))
    for slot, name, inner, written in fields:
        if isinstance(inner, Scalar):
            builder.PrependSlot(inner.flags, slot, written, inner.default)
        else:
            builder.PrependUOffsetTRelativeSlot(slot, written, 0)
            if inner == BYTES and size_of(value[name]) >= LARGE_BYTES:
                builder.large[builder.Offset()] = value[name]
    return builder.EndObject()


def _write_offsets(builder: flatbuffers.Builder, offsets: Sequence[int]) -> Any:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()
