"""FlatBuffer tables by field name, so that a schema is a few lines and no generated code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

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


def decode(content: bytes, layout: Layout) -> dict[str, Any]:
    """The root table. What is absent reads as its default, or as empty."""
    root: dict[str, Any] = _read(Table(content, 0), 0, layout)
    return root


def _read(file: Table, at: int, kind: Kind) -> Any:
    """The field whose value, or offset, lies at `at`."""
    if isinstance(kind, Scalar):
        return file.Get(kind.flags, at)
    if kind == STRING:
        return file.String(at).decode(errors="replace")
    start = file.Indirect(at)
    if isinstance(kind, Mapping):
        table, fields = Table(file.Bytes, start), dict[str, Any]()
        for slot, (name, inner) in enumerate(kind.items()):
            inner = inner.layouts.get(fields[inner.tag], {}) if isinstance(inner, Union) else inner
            offset = table.Offset(4 + 2 * slot)
            fields[name] = _read(file, start + offset, inner) if offset else _absent(inner)
        return fields
    count = file.Get(UINT32.flags, start)
    if isinstance(kind, Vector):
        return [_read(file, start + 4 + 4 * n, kind.item) for n in range(count)]
    numbers = np.frombuffer(file.Bytes, np.uint8 if kind == BYTES else "<i4", count, start + 4)
    return numbers if kind == BYTES else tuple(numbers.tolist())


def _absent(kind: Kind) -> Any:
    if isinstance(kind, Scalar):
        return kind.flags.py_type(kind.default)
    if isinstance(kind, Mapping):
        return {name: _absent(inner) for name, inner in kind.items()}
    return np.zeros(0, np.uint8) if kind == BYTES else "" if kind == STRING else ()


def encode(root: Mapping[str, Any], layout: Layout, identifier: bytes) -> bytes:
    builder = flatbuffers.Builder(1 << 16)
    builder.Finish(_write(builder, root, layout), identifier)
    return bytes(builder.Output())


def _write(builder: flatbuffers.Builder, value: Any, kind: Kind) -> Any:
    """A scalar itself, or the offset of anything else."""
    if isinstance(kind, Scalar):
        return value
    if kind == STRING:
        return builder.CreateSharedString(value, errors="replace")
    if kind == INT32S:
        return builder.CreateNumpyVector(np.array(value, np.int32))
    if kind == BYTES:
        builder.Prep(_DATA_ALIGNMENT, len(value))
        return builder.CreateByteVector(value)
    if isinstance(kind, Vector):
        return _write_offsets(builder, [_write(builder, item, kind.item) for item in value])
    fields = []
    for slot, (name, inner) in enumerate(kind.items()):
        if name in value:
            inner = inner.layouts[value[inner.tag]] if isinstance(inner, Union) else inner
            fields.append((slot, inner, _write(builder, value[name], inner)))
    builder.StartObject(len(kind))
    for slot, inner, written in fields:
        if isinstance(inner, Scalar):
            builder.PrependSlot(inner.flags, slot, written, inner.default)
        else:
            builder.PrependUOffsetTRelativeSlot(slot, written, 0)
    return builder.EndObject()


def _write_offsets(builder: flatbuffers.Builder, offsets: Sequence[int]) -> Any:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()
