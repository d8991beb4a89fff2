"""The `diff` function, which chooses the comparison that its arguments ask for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from numpy.typing import ArrayLike

from samebits.backends import BACKENDS
from samebits.errors import InputError, SamebitsError
from samebits.errors.advice import advice
from samebits.inputs.datasets import Data
from samebits.inputs.images import Preprocessing
from samebits.ir.floats import PORTABLE
from samebits.loader import ModelSource
from samebits.progress import Progress
from samebits.runners import RunFailure, execute, runner_named
from samebits.runners.isolation import TIMEOUT
from samebits.tools.diagnose.capture.feedback import with_state_kept
from samebits.tools.diagnose.capture.inputs import InputRequest, InputSource
from samebits.tools.diagnose.capture.sides import RunSpec
from samebits.tools.diagnose.capture.sizes import guess_note, wrong_guess
from samebits.tools.diagnose.compare import signatures
from samebits.tools.diagnose.compare.all_runners import compare_all_runners
from samebits.tools.diagnose.compare.two_sides import compare_two_sides
from samebits.tools.diagnose.report.diff_report import DiffReport, merged
from samebits.tools.public import public_function


@public_function("comparing")
def diff(
    a: ModelSource | RunSpec,
    b: ModelSource | RunSpec | None = None,
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    data: Data | None = None,
    preprocessing: Preprocessing | None = None,
    steps: int | None = None,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    numerics: str | None = None,
    floats: str | None = None,
    dump_form: str | None = None,
    timeout: float = TIMEOUT,
    progress: Progress | None = None,
) -> DiffReport:
    """Find where two models, or two runners of one model, disagree, and why.

    Args:
        a, b: a path, `"PATH@RUNNER"`, or the contents of a model. Without `b`, every installed
            runner is compared, or the one that `a` names is compared with the reference back end.
        inputs: as `a` takes them. By default, a dump's own, or else seeded generated data.
        data: a data set, as `evaluate` takes it. Its worst samples are diagnosed.
        preprocessing: how the images and pixels in `data` become inputs.
        steps: how many calls a stateful model gets. By default 32, or fewer for a slow one.
        signature: the one signature to compare. By default, all are.
        shapes: sizes for the symbolic dimensions of the inputs of `a`. By default a few are tried.
        constants: values for inputs of `a`, which then stop being inputs.
        numerics, floats: as for `Session`, for samebits' own runners.
        dump_form: how the device's tools write tensors, if a dump does not show that.
        timeout: the seconds after which an outside runtime counts as hanging.
        progress: called as `progress(activity, done, total)` while the work goes on.
    """
    if not timeout > 0:
        raise InputError(f"the timeout is {timeout}. Pass a positive number of seconds.")
    if steps is not None and not (isinstance(steps, Integral) and steps > 0):
        raise InputError(f"the number of steps is {steps}. Pass a whole number above zero.")
    if data is not None and inputs is not None:
        raise InputError("both an input and a data set were given. Leave one out.")
    if data is None and preprocessing not in (None, Preprocessing()):
        raise InputError("preprocessing applies only to a data set. Pass one, or leave it out.")
    specs = [first := RunSpec.parse(a, None, numerics, floats)]
    if b is not None:
        specs.append(RunSpec.parse(b, first.source))
    elif first.explicit_runner:
        reference = runner_named("reference", first.source.model.format)
        specs.insert(0, replace(first, runner=reference, dump=None))
    specs = [replace(spec, dump_form=dump_form) for spec in specs]
    if not specs[0].has_file_of(specs[-1]):
        specs = [replace(spec, in_normal_form=spec.dump is None) for spec in specs]
    for spec in specs:
        if spec.runner and len(specs) > 1:
            spec.runner.check_installed()
    if data is not None and any(spec.dump for spec in specs):
        raise InputError("a dump holds one run, and cannot go with a data set. Leave one out.")
    request = InputRequest(
        inputs, data, preprocessing or Preprocessing(), shapes or {}, constants or {}, steps
    )
    if signature is not None:
        signatures.check_signature(specs, signature)
    keys, unpaired = ([signature], []) if signature else signatures.signatures_to_compare(specs)
    reports = [] if keys else [_compare(specs, request, timeout)]
    for key in keys:
        sides = [signatures.for_signature(spec, key) for spec in specs]
        try:
            own = InputRequest(steps=steps) if reports else request
            report = _compare(sides, own, timeout)
        except SamebitsError as error:
            if not reports:
                raise
            step = advice("compare it alone with --signature KEY")
            report = DiffReport("inconclusive", "", "", lacking=(f"{error} {step}",))
        reports.append(signatures.labelled(report, key) if keys[1:] else report)
    report = merged([*reports, *unpaired]) if reports[1:] or unpaired else reports[0]
    files = (path for spec in specs for path in spec.files)
    return replace(report, _sources=(*reports[0]._sources, *files))


def _compare(specs: Sequence[RunSpec], request: InputRequest, timeout: float) -> DiffReport:
    if specs[1:]:
        a, b = specs
        specs = [with_state_kept(a, b, request), with_state_kept(b, a, InputRequest())]
    source = InputSource(specs, request)
    if source.guessed:
        _check_guess(specs[0], source, timeout)
    with source.advising_image_size():
        if specs[1:]:
            report = compare_two_sides(specs[0], specs[1], source, timeout)
        else:
            report = compare_all_runners(specs[0], source, timeout)
    kept = (
        f"{letter}'s output {x.output} was fed back to its input {x.input}, starting from zero."
        for letter, spec in zip("AB", specs)
        for x in spec.feedback
    )
    contracts = _unlike_contracts(specs) if report.verdict == "diverged" else []
    return replace(
        report,
        notes=tuple(dict.fromkeys([*report.notes, *kept, *contracts, *source.notes])),
        _sources=tuple(source.dataset.files if source.dataset else ()),
    )


def _check_guess(spec: RunSpec, source: InputSource, timeout: float) -> None:
    """Sizes may depend on each other in ways that a file does not declare. That is no fault."""
    assert spec.runner is not None
    outcome = execute(spec.runner, spec.job(source.frozen), [source.feed], timeout)
    if isinstance(outcome, RunFailure) and outcome.kind == "refused":
        raise wrong_guess(source.guessed, outcome.message)
    source.notes.append(guess_note(source.guessed))


def _unlike_contracts(specs: Sequence[RunSpec]) -> list[str]:
    """No cause stands for what portable floats drop, so a reader has to be told of it."""
    ours = [x for x, spec in zip("AB", specs) if spec.runner and spec.runner.name in BACKENDS]
    outside = [spec for spec in specs if spec.runner and spec.runner.name not in BACKENDS]
    if not (ours and outside and specs[0].source.floats == PORTABLE):
        return []
    return [
        f"Only {ours[0]} follows portable floats, where -0 is +0 and a dot product's operand "
        "below 2^-50 is zero. If the sides agree under the default floats, that is the cause."
    ]
