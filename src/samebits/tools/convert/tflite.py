"""Exporting to TFLite."""

from __future__ import annotations

from dataclasses import replace

from samebits.formats.tflite.writer import TfliteFile, write_tflite
from samebits.formats.tflite.writer.micro import check_for_micro
from samebits.ir import Graph
from samebits.progress import activity
from samebits.runners import RUNNERS
from samebits.tools.convert.exporting import ExportRequest, ExportResult
from samebits.tools.convert.free_sizes import resized
from samebits.tools.convert.verification import verify
from samebits.tools.convert.verifier import oracle_notices


@activity("writing TFLite")
def export(request: ExportRequest) -> ExportResult:
    source = request.source
    graph = source.legalized(request.graph)
    free, is_small = request.free, request.target != "micro"
    shapes = free.in_file(request.interface) if free else None
    file = write_tflite(
        graph, is_small, source.model.signatures, shapes, source.model.stores_float16
    )
    if free:
        points = free.points_to_verify(graph.results)
        others = (resized(request.samples[0], free.shapes_at(point)) for point in points)
        request = replace(request, samples=[*request.samples, *others])
    content, left_out = source.model.copy_metadata_to(file.content)
    file, runners = replace(file, content=content), ["litert"]
    notices = [
        f"the metadata entry {name!r} fits only the source, and was left out." for name in left_out
    ]
    if request.target == "micro":
        check_for_micro(file.nodes)
        if RUNNERS["micro"].installed:
            runners.append("micro")
        else:
            notices.append('to verify in TFLite Micro too, run `pip install "samebits[micro]"`.')
    notices += oracle_notices(source.model)
    with activity("verifying"):
        verification = verify(request, file, runners)
    float_parts = _float_parts(request.graph, file)
    return ExportResult(content, file.operator_counts, verification, float_parts, tuple(notices))


def _float_parts(graph: Graph, file: TfliteFile) -> tuple[str, ...]:
    if not any(x.quantization for node in graph.nodes for x in node.inputs + node.outputs):
        return ()
    floats = (
        node
        for node in file.nodes
        if node.outputs[0].dtype.is_float and node.op.name not in ("DEQUANTIZE", "RESHAPE", "CAST")
    )
    return tuple(dict.fromkeys(source for node in floats for source in node.sources))
