"""`convert` from start to end: read the model, export and verify it, and report."""

from __future__ import annotations

import pkgutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from numpy.typing import ArrayLike

from samebits.errors import InputError, SamebitsError, support
from samebits.files import StrPath, check_not_an_input
from samebits.formats import write_model
from samebits.formats.model import Model
from samebits.formats.ops.random import without_randomness
from samebits.formats.writing.state import with_state_as_pairs
from samebits.inputs.checking import check_choice, checked_suffix
from samebits.ir import TensorInfo
from samebits.loader import ModelSource, Source
from samebits.passes.approximations import Approximation, recording
from samebits.progress import Progress
from samebits.tools.convert.exporting import Exporter, ExportRequest, ExportResult
from samebits.tools.convert.free_sizes import FreeSizes, keeping_sizes_free
from samebits.tools.convert.interface import LAYOUTS, change_interface
from samebits.tools.convert.report import ConversionReport, VerificationError
from samebits.tools.convert.samples import Samples
from samebits.tools.public import public_function

_Converted = tuple[ExportResult, Collection[Approximation]]


@dataclass(frozen=True)
class OutputFormat:
    """What the driver must know about a format that it writes.

    Attributes:
        exporter: the name of its `Exporter`, which is imported on first use.
        targets: the values that `--for` may have.
        spells_numerics: whether the file decides its own rounding, and not its runtime.
    """

    title: str
    exporter: str
    targets: tuple[str, ...] = ()
    has_free_sizes: bool = False
    has_signatures: bool = False
    spells_numerics: bool = False

    def check_options(self, target: str | None, numerics: str | None) -> None:
        if target and not self.targets:
            raise InputError(f"--for is about TFLite files. Leave it out for {self.title}.")
        check_choice("--for", target, *self.targets)
        if numerics and not self.spells_numerics:
            raise InputError(
                f"in {self.title}, arithmetic is up to the runtime. Leave --numerics out."
            )


OUTPUT_FORMATS = {
    ".tflite": OutputFormat(
        "TFLite", "tflite:export", targets=("micro",), has_free_sizes=True, has_signatures=True
    ),
    ".onnx": OutputFormat("ONNX", "onnx:export", has_free_sizes=True),
    ".tosa": OutputFormat("TOSA", "tosa:export_tosa", spells_numerics=True),
    ".mlir": OutputFormat("TOSA", "tosa:export_mlir", spells_numerics=True),
}


@public_function("converting")
def convert(
    model: ModelSource | Source,
    output: StrPath,
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    io_layout: str | None = None,
    io_type: str | None = None,
    target: str | None = None,
    numerics: str | None = None,
    floats: str | None = None,
    signature: str | None = None,
    keep_failed: bool = False,
    progress: Progress | None = None,
) -> ConversionReport:
    """Convert `model` to the format that the suffix of `output` names, and verify the result.

    Args:
        model: a path, or the contents of a model file.
        output: a path that ends in .tflite, .onnx, .tosa or .mlir.
        inputs: what to verify on, as the source takes it. By default, seeded random data.
        shapes: fixed sizes for symbolic dimensions, which otherwise stay free if they can.
        constants: values for inputs, which then stop being inputs.
        io_layout: "nhwc" puts the channels of NCHW inputs and outputs last, and "nchw" does the
            opposite.
        io_type: "int8" leaves out the quantising of inputs and the dequantising of outputs.
        target: "micro" refuses whatever TFLite Micro cannot run, and verifies there too.
        numerics: the profile to spell out in a TOSA file.
        floats: the contract under which constants fold, and samebits' own back ends verify.
        signature: the only TFLite signature to convert.
        keep_failed: write the file even if verification fails.
        progress: called as `progress(activity, done, total)` while the work goes on.

    Raises:
        VerificationError: if the result does not agree with the source. It holds the report.
    """
    path = Path(output)
    format = OUTPUT_FORMATS[checked_suffix(path, OUTPUT_FORMATS)]
    check_choice("--io-layout", io_layout, *LAYOUTS)
    check_choice("--io-type", io_type, "int8")
    format.check_options(target, numerics)
    source = Source.of(model, numerics, floats)
    check_not_an_input(path, source.files)
    others = {} if signature else {at: key for key, at in source.model.other_signatures.items()}
    left_out = _left_out(source.model, format) if others and not format.has_signatures else []
    whole, changes = source, (io_layout, io_type is not None)
    if signature or others:  # a variable that another signature assigns must stay one
        source = whole.for_signature(signature, shares_variables=True)
    samples = Samples(source.model, inputs, shapes or {}, constants or {})
    parts = [_converted(source, format, samples, changes, target)]
    for key in () if left_out else others.values():
        with _in_signature(key):
            other = whole.for_signature(key, shares_variables=True)
            part = _converted(other, format, Samples(other.model, None, {}, {}), changes, target)
        alone = f"--input and --shape reach it only with --signature {key}."
        notes = [f"in the signature {key!r}: {notice} {alone}" for notice in part.notices]
        parts.append(replace(part, notices=notes))
    graph, exported = parts[0].request.graph, parts[0].exported
    if parts[1:]:
        from samebits.tools.convert.signatures import joined

        exported = joined([(part.request, part.exported) for part in parts])
    notices = [*(x for part in parts for x in part.notices), *exported.notices, *left_out]
    if exported.state:
        graph, _ = with_state_as_pairs(graph)
    report = ConversionReport(
        path,
        written=exported.verification.passed or keep_failed,
        size=len(exported.content),
        inputs=tuple(TensorInfo.of(name, x.type) for name, x in graph.inputs.items()),
        outputs=tuple(TensorInfo.of(name, y.type) for name, y in graph.outputs.items()),
        operators=exported.operators,
        approximations=tuple(x for part in parts for x in part.approximations),
        float_parts=exported.float_parts,
        notices=tuple(dict.fromkeys(notices)),
        verification=exported.verification,
        state=exported.state,
    )
    if report.written:
        write_model(path, exported.content, source.files)
    if not report.verification.passed:
        raise VerificationError(report)
    return report


@dataclass(frozen=True)
class _Part:
    """The conversion of one graph."""

    request: ExportRequest
    exported: ExportResult
    approximations: Collection[Approximation]
    notices: Sequence[str]


def _converted(
    source: Source,
    format: OutputFormat,
    samples: Samples,
    changes: tuple[str | None, bool],
    target: str | None,
) -> _Part:
    export: Exporter = pkgutil.resolve_name(f"{__package__}.{format.exporter}")

    def verified(request: ExportRequest) -> ExportResult:
        exported = export(request)
        if exported.verification.met_nan and samples.are_random:  # as from the log of a spectrum
            return export(replace(request, samples=samples.arrays(original, positive=True)))
        return exported

    def with_free_sizes(free: FreeSizes) -> _Converted:
        with recording() as approximations:
            graph, _ = change_interface(without_randomness(free.read()), *changes, interface)
            exported = verified(replace(request, graph=graph, free=free))
        support(exported.verification.passed, str(exported.verification.failure))
        return exported, approximations

    with recording() as approximations:
        original = without_randomness(source.model.read(samples.shapes, samples.constants))
        graph, interface = change_interface(original, *changes)
        request = ExportRequest(source, graph, interface, samples.arrays(original), target)
        found, notices = None, samples.notices_if_fixed
        if format.has_free_sizes and target is None and not original.states:
            sizes = samples.constants, samples.shapes, samples.free_dimensions
            found, notices = keeping_sizes_free(source.model, *sizes, with_free_sizes)
        exported, approximations = found or (verified(request), approximations)
    notices += graph.notices
    notices += [
        f"the source lists output {name!r} more than once. The file has it at its first position."
        for name in source.model.repeated_outputs
    ]
    if exported.verification.met_nan:
        data = "real data with --input" if samples.are_random else "other data too"
        notices.append(f"the source gives NaN, which hides errors. Verify on {data}.")
    return _Part(request, exported, approximations, notices)


@contextmanager
def _in_signature(key: str) -> Iterator[None]:
    try:
        yield
    except SamebitsError as error:
        step = "--signature converts one signature alone."
        error.args = (f"in the signature {key!r}: {error}\n{step}",)
        raise


def _left_out(model: Model, format: OutputFormat) -> list[str]:
    return [
        f"the signature {key!r} was left out, since a file in {format.title} has one graph. "
        "`convert --signature` gives it a file of its own."
        for key in model.other_signatures
    ]
