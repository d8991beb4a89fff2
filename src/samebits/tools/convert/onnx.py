"""Exporting to ONNX."""

from __future__ import annotations

from samebits import layers, tosa
from samebits.formats.model import SOURCE_FORMAT
from samebits.formats.onnx.reader import OnnxModel
from samebits.formats.onnx.writer import onnx_file
from samebits.formats.onnx.writer.layout import ChannelsFirst
from samebits.formats.tflite.metadata import has_metadata
from samebits.formats.writing.state import WrittenState, with_state_as_pairs
from samebits.ir import DType, Node
from samebits.layers.linear import Product
from samebits.numerics.profiles import LITERT_REF
from samebits.passes.legalize.kernel_errors import report_kernel_errors
from samebits.progress import activity
from samebits.tools.convert.exporting import ExportRequest, ExportResult
from samebits.tools.convert.verification.onnx import verify
from samebits.tools.convert.verification.runtimes import (
    oracle_notices,
)

PAIR_SATURATION = (
    "on x86 without VNNI, ONNX Runtime clips sums of int8 products unless the session option "
    "session.x64quantprecision is 1. `samebits diff FILE@onnxruntime FILE@onnxruntime-exact` "
    "shows what that changes."
)
_CONVERSIONS = layers.Dequantize | tosa.Movement | tosa.Cast  # these are no float arithmetic


@activity("writing ONNX")
def export(request: ExportRequest) -> ExportResult:
    source, graph, model = request.source, request.graph, request.source.model
    profile = source.profile
    if request.source_is_tflite:
        report_kernel_errors(graph, profile := LITERT_REF)
    metadata = model.metadata if isinstance(model, OnnxModel) else {SOURCE_FORMAT: model.format}
    file = onnx_file(graph, request.free_shapes, profile, metadata, may_use_uint8=True)
    verification, notices = verify(request, file)
    notices += [*oracle_notices(model), *map(_state_notice, file.state)]
    if any(map(_multiplies_by_int8, file.graph.nodes)):
        notices.append(PAIR_SATURATION)
    if request.source_is_tflite and has_metadata(source.content):
        notices.append("ONNX has no place for TFLite's metadata and labels, so they were left out.")
    floats = (x for x in graph.nodes if x.outputs[0].dtype.is_float)
    float_parts = [name for x in floats if not isinstance(x.op, _CONVERSIONS) for name in x.sources]
    with_state, _ = with_state_as_pairs(graph)
    return ExportResult(
        file.content,
        request.declared(with_state.inputs),
        request.declared(with_state.outputs),
        file.operator_counts,
        verification,
        float_parts,
        notices,
        file.state,
    )


def _state_notice(pair: WrittenState) -> str:
    first = f"the output {pair.initial_output!r}" if pair.initial_output else pair.initial.flat[0]
    return f"input {pair.input!r} is state. Start it at {first}, then feed {pair.output!r} back."


def _multiplies_by_int8(node: Node) -> bool:
    op = node.op.layer if isinstance(node.op, ChannelsFirst) else node.op
    is_8_bit = isinstance(op, Product) and op.output is not None and op.output.dtype.bits == 8
    return is_8_bit and node.inputs[1].dtype is DType.INT8
