"""Trying other sizes, where both files leave them free.

A converter that traces a model at one size may build that size into a reshape or a constant, and
still declare the axis free. The file is then right at that size alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from samebits.errors import InputError, InvalidModelError
from samebits.ir import Shape
from samebits.progress import activity
from samebits.tools.diagnose.capture.inputs import InputSource
from samebits.tools.diagnose.capture.sizes import spelled_shapes
from samebits.tools.diagnose.compare.investigation import Investigation
from samebits.tools.diagnose.measures import CLEARLY
from samebits.tools.diagnose.outputs.number_formats import NumberFormat
from samebits.tools.diagnose.outputs.screening import Screening
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import Finding
from samebits.tools.diagnose.verdict.blind_outputs import blind_outputs

_FIX = (
    "If the converter built the size that it traced into a constant, such as a reshape's, convert "
    "again with this axis free."
)


def with_other_sizes(report: DiffReport, first: Screening) -> DiffReport:
    """The report on the size that shows a fault, if one does. Otherwise `report`, with notes."""
    if report.faults or first.sides.is_stateful:
        return report
    notes, sound = [], []
    for source in first.source.at_other_sizes():
        changed = {
            k: x.shape for k, x in source.feed.items() if x.shape != first.source.feed[k].shape
        }
        sizes = spelled_shapes(changed)
        try:
            first.sides.mapping_for(source.feed)
        except InputError:
            notes.append(f"B has fixed a size that A leaves free, and does not take {sizes}.")
            continue
        with activity(f"trying {sizes}"):
            screening = _screened(first, source)
        if screening is None:
            notes.append(f"A itself fails at {sizes}, so that size was not compared.")
            continue
        if not _is_worse(screening, first):
            lacking = tuple(blind_outputs(screening.ordinary, None))
        elif (other := Investigation(screening).report()).faults:
            return _with_sizes_named(other, changed, first)
        else:
            lacking = other.lacking
        if lacking:
            notes.append(f"Nothing can be concluded at {sizes}. {lacking[0]}")
        else:
            sound.append(sizes)
    if sound:
        notes.append(f"No fault shows at {' or at '.join(sound)} either.")
    return replace(report, notes=(*report.notes, *notes))


def _screened(first: Screening, source: InputSource) -> Screening | None:
    """None if A does not run at these sizes."""
    try:
        sides = first.sides.resized(source.feed)
    except InvalidModelError:  # only our own runners raise this, since they need the graph
        return None
    sides.pairing = first.sides.pairing
    screening = Screening(sides, source)
    return None if sides.a in sides.failures else screening


def _is_worse(screening: Screening, first: Screening) -> bool:
    """Whether the layers are worth examining again."""
    if screening.sides.failures:
        return True
    limit = max(CLEARLY * first.median.nrmse, NumberFormat.FLOAT32.limits.outputs)
    return screening.median.nrmse > limit


def _with_sizes_named(
    report: DiffReport, changed: Mapping[str, Shape], first: Screening
) -> DiffReport:
    before = spelled_shapes({name: first.source.feed[name].shape for name in changed})
    where = f"This shows at {spelled_shapes(changed)}, and not at {before}."

    def named(x: Finding) -> Finding:
        return replace(x, explanation=f"{x.explanation} {where}", fix=f"{x.fix} {_FIX}".lstrip())

    findings = tuple(named(x) if x.fault else x for x in report.findings)
    return replace(report, findings=findings, next_round=None)
