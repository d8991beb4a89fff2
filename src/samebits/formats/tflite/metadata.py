"""What a TFLite file says about itself: its description, and an appended zip of labels."""

from __future__ import annotations

import io
import lzma
import shutil
import struct
import zipfile
import zlib

from samebits.content import Content, as_file, joined
from samebits.errors import InvalidModelError
from samebits.formats.tflite.schema import item, schema, text, unpack
from samebits.formats.tflite.serialization import opened, pack

_DESCRIPTION = "TFLITE_METADATA"
# What `zipfile` and its decompressors raise. An encrypted member gives a RuntimeError.
_DAMAGED = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)
_OF_THE_CONVERTER = (
    *("min_runtime_version", "CONVERSION_METADATA"),
    *("keep_stablehlo_constant", "buffer_location"),
)


def with_metadata_of(source: Content, content: Content) -> tuple[Content, list[str]]:
    """`content` with the metadata of `source`, and the names of the entries that were left out.

    Only the description is kept: other entries may refer to tensors by index, as a memory plan
    does. The description lists the inputs, so it too is left out if some of those are gone.
    """
    old = opened(source)
    entries = {text(entry.name): entry.buffer for entry in old.metadata or ()}
    if _DESCRIPTION in entries:
        new = opened(content)
        if len(new.subgraphs[0].inputs) == len(old.subgraphs[0].inputs):
            new.metadata = [schema.MetadataT(_DESCRIPTION, len(new.buffers))]
            new.buffers.append(item(old.buffers, entries.pop(_DESCRIPTION), "buffer"))
            content = pack(new)
    left_out = [name for name in entries if name not in _OF_THE_CONVERTER]
    return with_files_of(source, content), left_out


def has_metadata(content: Content) -> bool:
    names = {text(entry.name) for entry in unpack(content, "the model").metadata or ()}
    return _DESCRIPTION in names or zipfile.is_zipfile(as_file(content))


def with_files_of(source: Content, content: Content) -> Content:
    """The archive is written anew, because its offsets count from the start of the model."""
    if not zipfile.is_zipfile(as_file(source)):
        return content
    tail = _Tail(len(content))
    try:
        with zipfile.ZipFile(as_file(source)) as old, zipfile.ZipFile(tail, "w") as new:
            for member in old.infolist():
                copy = zipfile.ZipInfo(member.filename, member.date_time)
                copy.compress_type = member.compress_type
                with old.open(member) as given, new.open(copy, "w") as written:
                    shutil.copyfileobj(given, written)
    except _DAMAGED as error:
        raise InvalidModelError(
            f"the files appended to the model are damaged ({error}). Copy or download it again."
        ) from None
    return joined([content, tail.getbuffer()])


class _Tail(io.BytesIO):
    """The end of a file, whose positions count from `start` bytes earlier."""

    def __init__(self, start: int):
        self._start = start

    def tell(self) -> int:
        return super().tell() + self._start

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        return super().seek(position - self._start * (whence == io.SEEK_SET), whence) + self._start
