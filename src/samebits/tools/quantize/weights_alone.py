"""`quantize --weights`: the file keeps its operators, and gets integer weights."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from samebits.content import Content
from samebits.errors import BackendError, InputError, InvalidModelError
from samebits.formats.rounded_weights import BLOCK, Grid, Rounded
from samebits.inputs.checking import sharing_sizes
from samebits.inputs.datasets import DataSet
from samebits.inputs.files import random_inputs
from samebits.inputs.samples import Unreadable
from samebits.ir import Array
from samebits.loader import Source
from samebits.progress import activity
from samebits.runners import Job, RunFailure, Runner, execute, runner_named
from samebits.tools.convert.driver import convert_in_memory
from samebits.tools.convert.free_sizes import free_dimensions, trial_shapes
from samebits.tools.convert.report import VerificationError
from samebits.tools.evaluate.driver import evaluated_model, tallied
from samebits.tools.evaluate.tally import EvaluationTask
from samebits.tools.quantize.blocks import round_rows
from samebits.tools.quantize.report import OutputReport, QuantizationReport, WeightReport
from samebits.tools.quantize.request import QuantizeRequest
from samebits.tools.workers import open_workers

BITS = {"int4": 4, "int8": 8}
_NO_KERNEL = re.compile("unresolved custom op|not a registered function/op|NOT_IMPLEMENTED")
_FEWEST = 1024  # weights. Rounding fewer saves less than the further nodes cost
_FEWEST_IN_A_VECTOR = 1 << 16  # to be reported. A shorter one is a bias or the like


class _Rounder:
    """With `by_layer`, the report names each weight after the first layer that reads it."""

    def __init__(self, keep_float: Sequence[str], by_layer: bool):
        self._by_layer, self._shown = by_layer, dict[str, str]()
        self.patterns, self.matched = keep_float, set[str]()
        self.reports: list[WeightReport] = []
        self._reasons: dict[str, str] = {}

    def keeps(self, name: str, reader: Sequence[str]) -> bool:
        if self._by_layer:
            self._shown.setdefault(name, reader[0])
        names = name, *reader
        matches = {
            x for x in self.patterns if any(x == y or fnmatch.fnmatchcase(y, x) for y in names)
        }
        self.matched |= matches
        if matches:
            self._reasons[name] = "it was named"
        return bool(matches)

    def round(self, name: str, rows: Array, grid: Grid) -> Rounded | None:
        if rows.size < _FEWEST or rows.shape[1] < BLOCK:
            self._reasons.setdefault(name, f"a channel has fewer than {BLOCK} weights")
        elif found := round_rows(rows, grid):
            self._report(name, rows.size, str(grid), found[1].sqnr)
            return found[0]
        else:
            self._reasons[name] = "its weights are not finite, or too large"
        return None

    def remains(self, name: str, shape: Sequence[int], reason: str) -> None:
        count = math.prod(shape)
        if count >= (_FEWEST_IN_A_VECTOR if count in shape else _FEWEST):
            self._report(name, count, f"float: {self._reasons.get(name, reason)}", None)

    def _report(self, name: str, count: int, form: str, sqnr: float | None) -> None:
        self.reports.append(WeightReport(self._shown.get(name, name), count, form, sqnr))


def quantize_weights(
    request: QuantizeRequest, dataset: DataSet | None, bits: int
) -> tuple[QuantizationReport, Content]:
    """The data only measures the result."""
    source, format, io_layout = request.source, request.settings.format, request.settings.io_layout
    if not format.has_weights_in_blocks:
        raise InputError(
            f"{format.conversion.title} has no weights in blocks. Write an .onnx or a .tflite file."
        )
    if io_layout and dataset:
        raise InputError("the data would not fit the new layout. Leave it out, and use `eval`.")
    is_changed = io_layout or request.shapes or request.constants or request.signature is not None
    floats, notices = source, list[str]()
    if source.model.format != format.name or is_changed:
        floats, notices = _converted(request, dataset)
    content, reports = _rounded(floats, bits, _Rounder(request.keep_float, floats is not source))
    del floats
    runner, file = runner_named(None, format.name), Source(content)
    if isinstance(failure := execute(runner, Job(content), []), RunFailure):
        if failure.kind != "missing" and not _needs_more_kernels(source, runner):
            raise BackendError(f"{runner.title} cannot load the file: {failure.message}")
        notices.append(f"the file was not loaded in {runner.title}: {failure.message}")

    errors, unreadable = list[OutputReport](), list[Unreadable]()
    if dataset:
        sides = (
            evaluated_model(source, "cpu", request.shapes, request.constants),
            evaluated_model(file, None, {}, {}),
        )
        task = EvaluationTask(sides, request.preprocessing, request.shapes)
        builder = task.builders()[0]
        with open_workers(request.jobs, request.scheduler) as workers:
            (_, tally), unreadable = tallied(task, builder, dataset, workers)
        errors = [OutputReport(name, x.sqnr, x.largest) for name, x in tally.deviations.items()]
        notices += dataset.notices
    report = QuantizationReport(
        path=request.path,
        size=len(content),
        inputs=tuple(file.model.inputs),
        outputs=tuple(file.model.outputs),
        samples=dataset.count - len(unreadable) if dataset else 0,
        unreadable=tuple(sorted(unreadable)),
        layers=(),
        runner=runner.name,
        errors=tuple(errors),
        warnings=(),
        notices=tuple(notices),
        weights=tuple(reports),
    )
    return report, content


def _converted(request: QuantizeRequest, dataset: DataSet | None) -> tuple[Source, list[str]]:
    """The float model in the output's format, with the conversion's notices."""
    report, content = convert_in_memory(
        request.source,
        request.path,
        request.settings.conversion,
        request.first_inputs(dataset) if dataset else _made_up_inputs(request),
        request.shapes,
        request.constants,
        request.signature,
    )
    if not report.verification.passed:
        raise VerificationError(report)
    if report.state and dataset:
        raise InputError("the data lacks the state, which ONNX takes as inputs. Leave it out.")
    return Source(content), list(report.notices)


def _made_up_inputs(request: QuantizeRequest) -> dict[str, Array] | None:
    """To verify the conversion at some sizes that the model takes. None leaves it to `convert`."""
    model, inputs = request.source.model, sharing_sizes(request.source.model, request.inputs)
    if not any(isinstance(size, str) for info in inputs for size in (info.shape or ())[1:]):
        return None
    for shapes in trial_shapes(inputs, free_dimensions(model, inputs, request.shapes)):
        with suppress(InputError, InvalidModelError):  # it does not take these
            model.read(shapes, request.frozen)
            return random_inputs([replace(info, shape=shapes[info.name]) for info in inputs])
    return None


def _needs_more_kernels(source: Source, runner: Runner) -> bool:
    """Whether the runtime lacks an operator of the source itself, such as a custom one."""
    outcome = execute(runner, Job.of(source), []) if runner.reads(source.model) else None
    return isinstance(outcome, RunFailure) and bool(_NO_KERNEL.search(outcome.message))


@activity("rounding weights")
def _rounded(source: Source, bits: int, rounder: _Rounder) -> tuple[Content, list[WeightReport]]:
    content = source.model.with_rounded_weights(bits, rounder)
    if unknown := [x for x in rounder.patterns if x not in rounder.matched]:
        raise InputError(
            f"no weight or layer with weights is called {unknown[0]!r}. "
            "Run without --keep-float to see their names."
        )
    if all(x.sqnr is None for x in rounder.reports):
        step = "Pass a float model, or use `convert`."
        if largest := max(rounder.reports, key=lambda x: x.count, default=None):
            step = (
                f"{largest.name!r} stays in {largest.form}. For float32 weights in a function or "
                "in another operator, `convert` the model first, which makes plain layers of them."
            )
        raise InputError(
            f"the model has no float layer with {_FEWEST:,} weights or more that may be "
            f"quantised. {step}"
        )
    return content, list(dict.fromkeys(rounder.reports))
