"""`diff` and `check`: where and why two runtimes disagree, and where they might."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from numpy.typing import ArrayLike

from samebits.compiler import ModelSource
from samebits.diagnose.driver import Diff, Progress
from samebits.diagnose.hazards import check
from samebits.diagnose.hazards.hazard import CheckReport, Hazard
from samebits.diagnose.report import Finding, Report
from samebits.diagnose.sides import Subject
from samebits.errors import InputError
from samebits.runners import runner_named
from samebits.runners.isolation import TIMEOUT

__all__ = ["CheckReport", "Finding", "Hazard", "Report", "Subject", "check", "diff"]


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
    work = Diff(inputs, shapes or {}, constants or {}, timeout, progress or (lambda *_: None))
    first = Subject.parse(a)
    if b is not None:
        return work.two(first, Subject.parse(b, first.source))
    if not first.chosen:
        return work.one(first)
    reference = runner_named("reference", first.source.model.format)
    return work.two(replace(first, runner=reference, dump=None), first)
