"""From the quantised graph to the contents of a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from samebits.backends.executable import GraphSignature
from samebits.content import Content
from samebits.formats.model import SignatureKeys
from samebits.formats.tflite.writer import write_tflite
from samebits.formats.writing.sizes import FreeShapes
from samebits.ir import Array, DType, Graph
from samebits.loader import Source
from samebits.numerics.profiles import TOSA
from samebits.passes.legalize import legalize
from samebits.progress import activity
from samebits.runners import RUNNERS
from samebits.tools.convert.driver import ConversionOptions, convert_in_memory
from samebits.tools.convert.free_sizes import FreeSizes
from samebits.tools.convert.interface import InterfaceChange, change_interface
from samebits.tools.convert.report import VerificationError
from samebits.tools.quantize.settings import Settings


@dataclass(frozen=True)
class QuantizedFile:
    """`runner` is the one to measure the file in."""

    content: Content
    runner: str
    interface: InterfaceChange
    signature: GraphSignature
    notices: tuple[str, ...]


@activity("writing the file")
def write(
    graph: Graph,
    settings: Settings,
    signatures: Sequence[SignatureKeys],
    sample: Mapping[str, Array],
    known: InterfaceChange | None = None,
    free: FreeSizes | None = None,
) -> QuantizedFile:
    """`known` is as for `change_interface`. `free` is needed if sizes vary."""
    changes = settings.io_layout, bool(settings.io_type)
    graph, interface = change_interface(graph, *changes, known)
    shapes = free.in_file(interface) if free else None
    request = _Writing(graph, settings, signatures, interface.feeds(sample)[1], shapes)
    content, runner, notices = _WRITERS[settings.format.name](request)
    signature = GraphSignature.of(graph)
    return QuantizedFile(content, runner, interface, signature, (*graph.notices, *notices))


class _Writing(NamedTuple):
    graph: Graph
    settings: Settings
    signatures: Sequence[SignatureKeys]
    sample: Mapping[str, Array]
    free: FreeShapes | None


_Written = tuple[Content, str, Sequence[str]]  # with the runner, and notices


def _as_onnx(request: _Writing) -> _Written:
    from samebits.formats.onnx.writer import onnx_file
    from samebits.tools.convert.onnx import PAIR_SATURATION

    content = onnx_file(request.graph, request.free, may_use_uint8=True).content
    notices = [PAIR_SATURATION] if request.settings.dtype is DType.INT8 else []
    # Without its optimisations ONNX Runtime follows the specification on every processor.
    return content, "onnxruntime-plain", notices


def _as_tflite(request: _Writing) -> _Written:
    graph, for_micro = request.graph, request.settings.target == "micro"
    if request.settings.dtype is DType.INT8:
        graph = legalize(graph, all_integer=True)
    file = write_tflite(
        graph, for_micro=for_micro, signatures=request.signatures, free=request.free
    )
    return file.content, "micro" if for_micro and RUNNERS["micro"].installed else "litert", ()


def _as_tosa(request: _Writing) -> _Written:
    """By way of TFLite, whose integer layers TOSA's are made for."""
    source = Source(_as_tflite(request)[0], TOSA.name)
    options = ConversionOptions(request.settings.format.conversion, None, False, None)
    report, content = convert_in_memory(source, Path(), options, request.sample, {}, {}, None)
    if not report.verification.passed:
        raise VerificationError(report)
    return content, "cpu", ()


_WRITERS = {"onnx": _as_onnx, "tflite": _as_tflite, "tosa": _as_tosa}
