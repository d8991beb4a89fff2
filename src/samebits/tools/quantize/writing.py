"""From the quantised graph to the contents of a file."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from samebits.backends.executable import GraphSignature
from samebits.content import Content
from samebits.formats.model import SignatureKeys
from samebits.formats.tflite.writer import write_tflite
from samebits.ir import Array, DType, Graph
from samebits.numerics.profiles import MICRO, ONNX, TOSA, Profile
from samebits.passes.legalize import legalize
from samebits.runners import RUNNERS
from samebits.tools.convert import convert
from samebits.tools.convert.free_sizes import FreeSizes
from samebits.tools.convert.interface import InterfaceChange, change_interface
from samebits.tools.quantize.settings import Settings


@dataclass(frozen=True)
class QuantizedFile:
    """`runner` is the one to measure the file in."""

    content: Content
    runner: str
    interface: InterfaceChange
    signature: GraphSignature
    notices: tuple[str, ...]


def profile_for(settings: Settings) -> Profile:
    """The arithmetic in which the error of each layer is measured."""
    if settings.format == "onnx" and settings.dtype is DType.INT8:
        return ONNX
    return TOSA if settings.format == "tosa" else MICRO


def write(
    graph: Graph,
    settings: Settings,
    signatures: Sequence[SignatureKeys],
    sample: Mapping[str, Array],
    known: InterfaceChange | None = None,
    free: FreeSizes | None = None,
) -> QuantizedFile:
    """`known` is as for `change_interface`. `free` is needed if sizes vary."""
    for_micro = settings.target == "micro"
    changes = settings.io_layout, bool(settings.io_type)
    graph, interface = change_interface(graph, *changes, known)
    signature, shapes = GraphSignature.of(graph), free.in_file(interface) if free else None
    if settings.format == "onnx":
        from samebits.formats.onnx.writer import onnx_file
        from samebits.tools.convert.onnx import PAIR_SATURATION

        # Without its optimisations ONNX Runtime follows the specification on every processor.
        notices = (*graph.notices, *[PAIR_SATURATION] * (settings.dtype is DType.INT8))
        content = onnx_file(graph, shapes, may_use_uint8=True).content
        return QuantizedFile(content, "onnxruntime-plain", interface, signature, notices)
    legal = legalize(graph, all_integer=True) if settings.dtype is DType.INT8 else graph
    file = write_tflite(legal, for_micro=for_micro, signatures=signatures, free=shapes)
    content, runner = file.content, "litert"
    if for_micro and RUNNERS["micro"].installed:
        runner = "micro"
    if settings.format == "tosa":
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.tosa")
            convert(content, path, inputs=interface.feeds(sample)[1], numerics=TOSA.name)
            content, runner = path.read_bytes(), "cpu"
    return QuantizedFile(content, runner, interface, signature, graph.notices)
