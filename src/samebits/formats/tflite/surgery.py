"""Small changes to a TFLite file that leave its operators as they are."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from samebits.formats.tflite.schema import schema

_OUTPUTS_FIELD = 8  # where a SubGraph's vtable has the offset of `outputs`


def tensor_names(content: bytes) -> list[str]:
    """The main graph's tensors by index, named as the reader names them."""
    graph, names, taken = schema.Model.GetRootAs(content).Subgraphs(0), [], {""}
    for index in range(graph.TensorsLength()):
        name = (graph.Tensors(index).Name() or b"").decode(errors="replace")
        names.append(f"{name or 'tensor'}#{index}" if name in taken else name)
        taken.add(name)
    return names


def output_indices(content: bytes) -> list[int]:
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    return [graph.Outputs(position) for position in range(graph.OutputsLength())]


def with_outputs(content: bytes, outputs: Sequence[int]) -> bytes:
    """The file with these tensors as its outputs.

    The new list is appended and pointed to, so every other byte stays where it was.
    """
    table = schema.Model.GetRootAs(content).Subgraphs(0)._tab
    pointer = table.Pos + table.Offset(_OUTPUTS_FIELD)
    patched = bytearray(content) + bytes(-len(content) % 4)
    struct.pack_into("<I", patched, pointer, len(patched) - pointer)
    return bytes(patched + struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs))
