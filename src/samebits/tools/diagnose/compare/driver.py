"""`diff`: which comparison its arguments ask for."""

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
from samebits.tools.diagnose.capture.inputs import Stimulus
from samebits.tools.diagnose.capture.sides import Progress, Subject
from samebits.tools.diagnose.compare.all_runners import survey
from samebits.tools.diagnose.compare.two_sides import compare_pair
from samebits.tools.diagnose.report.diff_report import Report


@ieee_mode()
@offers_its_keywords
def diff(
    a: ModelSource | Subject,
    b: ModelSource | Subject | None = None,
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    timeout: float = TIMEOUT,
    progress: Progress | None = None,
) -> Report:
    """Find where two models, or two runners of one model, disagree, and why.

    Args:
        a, b: a path, `"PATH@RUNNER"`, or the contents of a model. Without `b`, every installed
            runner is compared, or the one that `a` names is compared with the reference back end.
        inputs: as `a` takes them. By default, a dump's own, or else seeded random data.
        shapes: sizes for the inputs of `a` that have symbolic dimensions.
        constants: values for inputs of `a`, which then stop being inputs.
        timeout: the seconds after which an outside runtime counts as hanging.
        progress: is called with an activity and the share of the work that is done.
    """
    if not timeout > 0:
        raise InputError(f"the timeout is {timeout}. Pass a positive number of seconds.")
    progress = progress or (lambda *_: None)
    progress("reading", 0)
    subjects = [first := Subject.parse(a)]
    if b is not None:
        subjects.append(Subject.parse(b, first.source))
    elif first.chosen:
        reference = runner_named("reference", first.source.model.format)
        subjects.insert(0, replace(first, runner=reference, dump=None))
    for subject in subjects:
        if subject.runner and len(subjects) > 1:
            subject.runner.check_installed()
    stimulus = Stimulus(subjects, inputs, shapes or {}, constants or {})
    if len(subjects) == 1:
        report = survey(first, stimulus, timeout, progress)
    else:
        report = compare_pair(subjects[0], subjects[1], stimulus, timeout, progress)
    return replace(
        report,
        notes=tuple(dict.fromkeys([*report.notes, *stimulus.notes])),
        _sources=tuple(path for subject in subjects for path in subject.files),
    )
