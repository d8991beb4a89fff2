"""`convert` from start to end: read the model, export and verify it, and report."""

from __future__ import annotations

import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from samebits.content import Content
from samebits.errors import InputError, SamebitsError, support
from samebits.errors.advice import advice
from samebits.files import StrPath, check_not_an_input
from samebits.formats import write_model
from samebits.formats.ops.random import without_randomness
from samebits.inputs.checking import check_choice, checked_suffix
from samebits.loader import ModelSource, Source
from samebits.passes.approximations import Approximation, recording
from samebits.progress import Progress
from samebits.tools.convert.exporting import Exporter, ExportRequest, ExportResult
from samebits.tools.convert.free_sizes import FreeSizes, keeping_sizes_free, notices_of_fixed
from samebits.tools.convert.interface import LAYOUTS, change_interface
from samebits.tools.convert.report import ConversionReport, VerificationError
from samebits.tools.convert.samples import Samples
from samebits.tools.public import public_function


@dataclass(frozen=True)
class OutputFormat:
    """What the driver must know about a format that it writes.

    Attributes:
        exporter: the name of its `Exporter`, which is imported on first use.
        joiner: likewise for the function that joins signatures, if a file can hold several.
        targets: the values that `--for` may have.
        spells_numerics: whether the file decides its own rounding, and not its runtime.
    """

    title: str
    exporter: str
    joiner: str | None = None
    targets: tuple[str, ...] = ()
    has_free_sizes: bool = False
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
        "TFLite", "tflite:export", "tflite:join", targets=("micro",), has_free_sizes=True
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
    options = ConversionOptions(format, io_layout, io_type is not None, target)
    report, content = convert_in_memory(
        source, path, options, inputs, shapes or {}, constants or {}, signature
    )
    report = replace(report, written=report.verification.passed or keep_failed)
    if report.written:
        write_model(path, content, source.files)
    if not report.verification.passed:
        raise VerificationError(report)
    return report


@dataclass(frozen=True)
class ConversionOptions:
    format: OutputFormat
    io_layout: str | None
    io_int8: bool
    target: str | None

    @property
    def why_sizes_are_fixed(self) -> str | None:
        if not self.format.has_free_sizes:
            return f"{self.format.title} has static shapes"
        return "TFLite Micro has static shapes" if self.target else None


def convert_in_memory(
    source: Source,
    path: Path,
    options: ConversionOptions,
    inputs: Mapping[str, ArrayLike] | None,
    shapes: Mapping[str, Sequence[int]],
    constants: Mapping[str, ArrayLike],
    signature: str | None,
) -> tuple[ConversionReport, Content]:
    """The file for `path`, which is not written, whether or not it passed its verification."""
    # One key for each other graph, since several signatures may run the same one.
    others = {} if signature else {at: key for key, at in source.model.other_signatures.items()}
    first = source
    if signature or others:  # a variable that another signature assigns must stay one
        first = source.for_signature(signature, shares_variables=True)
    part = _converted(first, Samples(first.model, inputs, shapes, constants), options)
    parts, exported, left_out = [part], part.exported, []
    if others and options.format.joiner:
        parts += (_converted_signature(source, key, options) for key in others.values())
        exported = _resolve(options.format.joiner)(
            [x.request for x in parts], [x.exported for x in parts]
        )
    elif others:
        left_out = [
            f"the signature {key!r} was left out, since a file in {options.format.title} has one "
            "graph. " + advice("give it a file of its own with --signature")
            for key in source.model.other_signatures
        ]
    notices = [*(x for part in parts for x in part.notices), *exported.notices, *left_out]
    if exported.verification.passed and not exported.verification.comparisons:
        notices.append("the source has no outputs, so verification shows only that the file runs.")
    is_quantized = any(x.request.is_quantized for x in parts)
    report = ConversionReport(
        path,
        written=False,
        size=len(exported.content),
        inputs=exported.inputs,
        outputs=exported.outputs,
        operators=exported.operators,
        approximations=tuple(x for part in parts for x in part.approximations),
        float_parts=tuple(dict.fromkeys(exported.float_parts)) if is_quantized else (),
        notices=tuple(dict.fromkeys(notices)),
        verification=exported.verification,
        state=exported.state,
        on_random_data=inputs is None,
    )
    return report, exported.content


@dataclass(frozen=True)
class _Part:
    """The conversion of one graph. The `request` has fixed sizes, even if the file does not."""

    request: ExportRequest
    exported: ExportResult
    approximations: Collection[Approximation]
    notices: Sequence[str]


def _resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")


def _converted(source: Source, samples: Samples, options: ConversionOptions) -> _Part:
    export: Exporter = _resolve(options.format.exporter)
    changes, dimensions = (options.io_layout, options.io_int8), samples.free_dimensions

    def verified(request: ExportRequest) -> ExportResult:
        exported = export(request)
        if exported.verification.met_nan and samples.are_random:  # as from the log of a spectrum
            return export(replace(request, samples=samples.arrays(original, positive=True)))
        return exported

    def with_free_sizes(free: FreeSizes) -> tuple[ExportResult, Collection[Approximation]]:
        with recording() as approximations:
            graph, _ = change_interface(without_randomness(free.read()), *changes, interface)
            exported = verified(replace(request, graph=graph, free=free))
        support(exported.verification.passed, str(exported.verification.failure))
        return exported, approximations

    with recording() as approximations:
        original = without_randomness(source.model.read(samples.shapes, samples.constants))
        graph, interface = change_interface(original, *changes)
        request = ExportRequest(source, graph, interface, samples.arrays(original), options.target)
        found, reason = None, options.why_sizes_are_fixed
        if reason is None:
            found, notices = keeping_sizes_free(
                source.model, samples.constants, samples.shapes, dimensions, with_free_sizes
            )
        exported, approximations = found or (verified(request), approximations)
    if not exported.verification.passed:  # so the sizes were not the cause
        reason = reason or "the file could not be verified"
    if reason:
        notices = notices_of_fixed(dict.fromkeys(dimensions, reason), samples.shapes, dimensions)
    notices += graph.notices
    notices += [
        f"the source lists output {name!r} more than once. The file has it at its first position."
        for name in source.model.repeated_outputs
    ]
    if exported.verification.met_nan:
        step = advice("verify on data that gives none with --input")
        notices.append(f"the source gives NaN, which hides errors. {step}".strip())
    return _Part(request, exported, approximations, notices)


def _converted_signature(whole: Source, key: str, options: ConversionOptions) -> _Part:
    """A signature other than the first, which the options about inputs do not reach."""
    where = f"in the signature {key!r}"
    try:
        source = whole.for_signature(key, shares_variables=True)
        part = _converted(source, Samples(source.model, None, {}, {}), options)
    except SamebitsError as error:
        step = advice("convert one signature alone with --signature")
        error.args = (f"{where}: {error}\n{step}".strip(),)
        raise
    alone = advice("for such options to reach it, convert it alone with --signature")
    return replace(part, notices=[f"{where}: {x} {alone}".strip() for x in part.notices])
