"""Exporting to TFLite."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from samebits.formats.tflite.merging import merged
from samebits.formats.tflite.writer import write_tflite
from samebits.progress import activity
from samebits.runners import RUNNERS
from samebits.runners.runtime import how_to_install
from samebits.tools.convert.exporting import ExportRequest, ExportResult
from samebits.tools.convert.verification.runtimes import oracle_notices
from samebits.tools.convert.verification.signatures import verify_together
from samebits.tools.convert.verification.tflite import verify

_CONVERSIONS = "CAST", "DEQUANTIZE", "RESHAPE"  # their float results are no float arithmetic


@activity("writing TFLite")
def export(request: ExportRequest) -> ExportResult:
    model, graph = request.source.model, request.source.legalized(request.graph)
    for_micro = request.target == "micro"
    file = write_tflite(
        graph,
        for_micro=for_micro,
        signatures=model.signatures,
        free=request.free_shapes,
        float16_weights=model.stores_float16,
    )
    content, left_out = model.copy_metadata_to(file.content)
    notices = [
        f"the metadata entry {name!r} fits only the source, and was left out." for name in left_out
    ]
    runners = ["litert"]
    if for_micro and RUNNERS["micro"].installed:
        runners.append("micro")
    elif for_micro:
        notices.append(f"TFLite Micro did not verify it. {how_to_install('tflite_micro')}")
    floats = (x for x in file.nodes if x.outputs[0].dtype.is_float)
    return ExportResult(
        content,
        request.declared(graph.inputs),
        request.declared(graph.outputs),
        file.operator_counts,
        verify(request.at_all_sizes(graph.results), replace(file, content=content), runners),
        [source for node in floats if node.op.name not in _CONVERSIONS for source in node.sources],
        [*notices, *oracle_notices(model)],
    )


def join(requests: Sequence[ExportRequest], results: Sequence[ExportResult]) -> ExportResult:
    """One file from the conversion of each signature, starting with the source's first graph."""
    model = requests[0].source.model
    content, _ = model.copy_metadata_to(merged(model.content, [x.content for x in results]))
    keys = ", ".join(map(repr, model.signature_graphs))
    notice = f"the file has the signatures {keys}. Its inputs and outputs here are the first's."
    return ExportResult(
        content,
        results[0].inputs,
        results[0].outputs,
        dict(sum((Counter(x.operators) for x in results), Counter[str]()).most_common()),
        verify_together(requests, [x.verification for x in results], content),
        [name for x in results for name in x.float_parts],
        [notice, *(notice for x in results for notice in x.notices)],
    )
