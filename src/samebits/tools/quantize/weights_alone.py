"""`quantize --weights`: the file keeps its operators, and gets integer weights."""

from __future__ import annotations

import fnmatch
import math
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from samebits.content import Content
from samebits.errors import BackendError, InputError
from samebits.files import check_not_an_input
from samebits.formats import write_model
from samebits.formats.rounded_weights import BLOCK, Grid, Rounded
from samebits.inputs.checking import check_choice, checked_constants, unfrozen_inputs
from samebits.inputs.datasets import Data, open_data
from samebits.inputs.images import Preprocessing
from samebits.inputs.samples import InputBuilder, Unreadable
from samebits.ir import Array
from samebits.loader import Source
from samebits.runners import Job, RunFailure, Runner, execute, runner_named
from samebits.tools.convert import convert
from samebits.tools.evaluate.driver import evaluated_model, tallied
from samebits.tools.evaluate.tally import EvaluationTask
from samebits.tools.quantize.blocks import round_rows
from samebits.tools.quantize.data_passes import first_inputs
from samebits.tools.quantize.report import OutputReport, QuantizationReport, WeightReport
from samebits.tools.quantize.settings import format_for
from samebits.tools.workers import open_workers

_BITS = {"int4": 4, "int8": 8}
_NO_KERNEL = re.compile("unresolved custom op|not a registered function/op|NOT_IMPLEMENTED")
_FEWEST = 1024  # weights. Rounding fewer saves less than the further nodes cost
_FEWEST_IN_A_VECTOR = 1 << 16  # to be reported. A shorter one is a bias or the like


class _Rounder:
    def __init__(self, keep_float: Sequence[str]):
        self.patterns, self.matched = keep_float, set[str]()
        self.reports: list[WeightReport] = []
        self._reasons: dict[str, str] = {}

    def keeps(self, name: str, reader: Sequence[str]) -> bool:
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
            self.reports.append(WeightReport(name, rows.size, str(grid), found[1].sqnr))
            return found[0]
        else:
            self._reasons[name] = "its weights are not finite, or too large"
        return None

    def remains(self, name: str, shape: Sequence[int], reason: str) -> None:
        count = math.prod(shape)
        if count >= (_FEWEST_IN_A_VECTOR if count in shape else _FEWEST):
            form = f"float: {self._reasons.get(name, reason)}"
            self.reports.append(WeightReport(name, count, form, None))


def quantize_weights(
    source: Source,
    path: Path,
    data: Data | None,
    *,
    weights: str,
    keep_float: Sequence[str],
    io_layout: str | None,
    preprocessing: Preprocessing | None,
    shapes: Mapping[str, Sequence[int]],
    constants: Mapping[str, ArrayLike],
    jobs: int,
    scheduler: str | None,
) -> QuantizationReport:
    """The arguments are those of `quantize`. The data only measures the result."""
    check_choice("--weights", weights, *_BITS)
    if (format := format_for(path)) == "tosa":
        raise InputError("TOSA has no weights in blocks. Write an .onnx or a .tflite file.")
    if io_layout and data is not None:
        raise InputError("the data would not fit the new layout. Leave it out, and use `eval`.")
    dataset = None if data is None else open_data(data, source.model.input_names)
    check_not_an_input(path, files := [*source.files, *(dataset.files if dataset else ())])

    notices = list[str]()
    if source.model.format != format or io_layout or shapes or constants:
        inputs = unfrozen_inputs(source.model, shapes, checked_constants(source.model, constants))
        builder = InputBuilder(source.model, inputs, preprocessing or Preprocessing())
        options: dict[str, Any] = {"shapes": shapes, "constants": constants, "io_layout": io_layout}
        first = first_inputs(dataset, builder) if dataset else None
        with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
            floats = Path(folder, f"floats.{format}")
            converted = convert(source, floats, inputs=first, **options)
            if converted.state and dataset:
                raise InputError(
                    "the data lacks the state, which ONNX takes as inputs. Leave it out."
                )
            notices += converted.notices
            content, reports = _rounded(Source(floats), _BITS[weights], keep_float)
    else:
        content, reports = _rounded(source, _BITS[weights], keep_float)
    runner, file = runner_named(None, format), Source(content)
    if isinstance(failure := execute(runner, Job(content), []), RunFailure):
        if failure.kind != "missing" and not _needs_more_kernels(source, runner):
            raise BackendError(f"{runner.title} cannot load the file: {failure.message}")
        notices.append(f"the file was not loaded in {runner.title}: {failure.message}")

    errors, unreadable = list[OutputReport](), list[Unreadable]()
    if dataset:
        sides = (
            evaluated_model(source, "cpu", shapes, constants),
            evaluated_model(file, None, {}, {}),
        )
        task = EvaluationTask(sides, preprocessing or Preprocessing())
        with open_workers(jobs, scheduler) as workers:
            (_, tally), unreadable = tallied(task, dataset, workers)
        errors = [OutputReport(name, x.sqnr, x.largest) for name, x in tally.deviations.items()]
        notices += dataset.notices
    write_model(path, content, files)
    return QuantizationReport(
        path=path,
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


def _needs_more_kernels(source: Source, runner: Runner) -> bool:
    """Whether the runtime lacks an operator of the source itself, such as a custom one."""
    outcome = execute(runner, Job.of(source), []) if runner.reads(source.model) else None
    return isinstance(outcome, RunFailure) and bool(_NO_KERNEL.search(outcome.message))


def _rounded(
    source: Source, bits: int, keep_float: Sequence[str]
) -> tuple[Content, list[WeightReport]]:
    content = source.model.with_rounded_weights(bits, rounder := _Rounder(keep_float))
    if unknown := [x for x in keep_float if x not in rounder.matched]:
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
