"""The `diff` function, which chooses the comparison that its arguments ask for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.errors.advice import offers_its_keywords
from samebits.loader import ModelSource
from samebits.numerics.float_mode import ieee_mode
from samebits.runners import runner_named
from samebits.runners.isolation import TIMEOUT
from samebits.tools.diagnose.capture.inputs import TestInput
from samebits.tools.diagnose.capture.sides import Progress, RunSpec
from samebits.tools.diagnose.compare.all_runners import compare_all_runners
from samebits.tools.diagnose.compare.two_sides import compare_two_sides
from samebits.tools.diagnose.report.diff_report import DiffReport


@ieee_mode()
@offers_its_keywords
def diff(
    a: ModelSource | RunSpec,
    b: ModelSource | RunSpec | None = None,
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    dump_form: str | None = None,
    timeout: float = TIMEOUT,
    progress: Progress | None = None,
) -> DiffReport:
    """Find where two models, or two runners of one model, disagree, and why.

    Args:
        a, b: a path, `"PATH@RUNNER"`, or the contents of a model. Without `b`, every installed
            runner is compared, or the one that `a` names is compared with the reference back end.
        inputs: as `a` takes them. By default, a dump's own, or else seeded random data.
        shapes: sizes for the inputs of `a` that have symbolic dimensions.
        constants: values for inputs of `a`, which then stop being inputs.
        dump_form: how the device's tools write tensors, if a dump does not show that.
        timeout: the seconds after which an outside runtime counts as hanging.
        progress: is called with an activity and the share of the work that is done.
    """
    if not timeout > 0:
        raise InputError(f"the timeout is {timeout}. Pass a positive number of seconds.")
    progress = progress or (lambda *_: None)
    progress("reading", 0)
    specs = [first := RunSpec.parse(a)]
    if b is not None:
        specs.append(RunSpec.parse(b, first.source))
    elif first.explicit_runner:
        reference = runner_named("reference", first.source.model.format)
        specs.insert(0, replace(first, runner=reference, dump=None))
    specs = [replace(spec, dump_form=dump_form) for spec in specs]
    for spec in specs:
        if spec.runner and len(specs) > 1:
            spec.runner.check_installed()
    test_input = TestInput(specs, inputs, shapes or {}, constants or {})
    if len(specs) == 1:
        report = compare_all_runners(first, test_input, timeout, progress)
    else:
        report = compare_two_sides(specs[0], specs[1], test_input, timeout, progress)
    return replace(
        report,
        notes=tuple(dict.fromkeys([*report.notes, *test_input.notes])),
        _sources=tuple(path for spec in specs for path in spec.files),
    )
