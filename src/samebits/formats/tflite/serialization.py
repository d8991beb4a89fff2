"""From the bytes of a TFLite file to a `ModelT` that can be changed, and back."""

from __future__ import annotations

import copy
import struct
from collections.abc import Container
from typing import Any

import flatbuffers
import numpy as np

from samebits.content import Content, joined
from samebits.errors import UnsupportedError
from samebits.formats.model import fits_one_message
from samebits.formats.tflite.schema import (
    buffer_content,
    schema,
    unpack,
)
from samebits.formats.writing.vectors import ALIGNMENT, LARGE_BYTES, appended, point_at

_BUFFER_FIELDS = 4, 6, 8  # where a Buffer's vtable has the offsets of `data`, `offset` and `size`
# Placeholders with the fields to fill in, for data within and beyond the reach of an offset.
_NEAR, _FAR = schema.BufferT([]), schema.BufferT(None, 1, 1)


class AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    """Its `data` may be any array."""

    def Pack(self, builder: flatbuffers.Builder) -> Any:
        builder.Prep(ALIGNMENT, self.data.nbytes)
        return schema.BufferT(np.frombuffer(self.data.tobytes(), np.uint8)).Pack(builder)


def opened(content: Content) -> Any:
    """The file as a `ModelT` that can be changed and packed again."""
    model = unpack(content, "the model")
    for position, buffer in enumerate(model.buffers or ()):
        data = np.frombuffer(buffer_content(buffer, content), np.uint8)
        model.buffers[position] = AlignedBuffer(data) if len(data) else schema.BufferT()
    return model


def pack(model: Any) -> Content:
    """Large buffers follow the FlatBuffer, as vectors that their tables point to.

    If an offset could not reach the last, they are all given by `Buffer.offset` and `size` instead,
    which LiteRT reads and TFLite Micro does not.
    """
    held = {at: x.data for at, x in enumerate(model.buffers) if isinstance(x, AlignedBuffer)}
    large = {at: data for at, data in held.items() if data.nbytes >= LARGE_BYTES}
    size = sum(data.nbytes + 2 * ALIGNMENT for data in large.values())
    if not (is_near := fits_one_message(len(head := _head(model, large, _NEAR)) + size)):
        head = _head(model, large, _FAR)
    starts, pieces = appended(len(head), large.values())
    for (at, data), start in zip(large.items(), starts):
        table = schema.Model.GetRootAs(head).Buffers(at)._tab
        pointer, offset, length = (table.Pos + table.Offset(x) for x in _BUFFER_FIELDS)
        if is_near:
            point_at(head, pointer, start)
        else:
            struct.pack_into("<Q", head, offset, start)
            struct.pack_into("<Q", head, length, data.nbytes)
    return joined([memoryview(head), *pieces])


def _head(model: Any, large: Container[int], placeholder: Any) -> bytearray:
    outline, builder = copy.copy(model), flatbuffers.Builder()
    outline.buffers = [placeholder if at in large else x for at, x in enumerate(model.buffers)]
    try:
        builder.Finish(outline.Pack(builder), b"TFL3")
    except flatbuffers.builder.BuilderSizeError:
        raise UnsupportedError("a TFLite file with 2 GB besides its large tensors") from None
    return bytearray(builder.Output())
