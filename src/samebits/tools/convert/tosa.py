"""Exporting to TOSA, as a `.tosa` file or as MLIR."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from samebits.content import Content
from samebits.formats.mlir.writer import write_mlir
from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.export import export_module
from samebits.formats.tosa.module import Module, TosaTensor
from samebits.formats.tosa.validator import validate
from samebits.ir import TensorInfo
from samebits.progress import activity
from samebits.runners import tosa_tools
from samebits.runners.runtime import how_to_install
from samebits.tools.convert.exporting import ExportRequest, ExportResult
from samebits.tools.convert.verification.tosa import label_rounded_floats, rounds_floats, verify


def export_tosa(request: ExportRequest) -> ExportResult:
    return _export(request, flatbuffer.encode, lambda content: content)


def export_mlir(request: ExportRequest) -> ExportResult:
    return _export(request, lambda module: write_mlir(module).encode(), tosa_tools.serialize)


def _as_stored(info: TensorInfo, tensor: TosaTensor) -> TensorInfo:
    """TOSA lacks some types, such as uint8 and int64."""
    is_same = info.dtype == tensor.type.dtype.numpy
    return info if is_same else TensorInfo.of(info.name, tensor.type)


@activity("writing TOSA")
def _export(
    request: ExportRequest,
    render: Callable[[Module], Content],
    to_flatbuffer: Callable[[Content], Content],
) -> ExportResult:
    lowered = request.source.to_tosa(request.graph)
    rounded = label_rounded_floats(lowered)
    module = export_module(lowered)
    content, operators = render(module), [operator for operator, _ in module.main.walk()]
    notices = [*module.notices, f"it needs {validate(module)}."]
    if floats := list(filter(rounds_floats, operators)):
        notices.append(
            "TOSA only bounds float error, so float results depend on the implementation."
        )
    if not tosa_tools.is_installed():
        notices.append(f"Arm's reference model did not verify it. {how_to_install('tosa_tools')}")

    def for_arms_model(changed: Module) -> Content:
        return to_flatbuffer(content if changed is module else render(changed))

    return ExportResult(
        content,
        tuple(map(_as_stored, request.declared(request.graph.inputs), module.main.inputs)),
        tuple(map(_as_stored, request.declared(request.graph.outputs), module.main.outputs)),
        dict(Counter(op.name for op in operators if not op.name.startswith("CONST")).most_common()),
        verify(request, lowered, rounded, module, for_arms_model),
        [source for op in floats for source in op.sources],
        notices,
    )
