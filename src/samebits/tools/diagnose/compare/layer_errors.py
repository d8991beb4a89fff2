"""The error of each pair of layers, and the rounding rules behind one that is no fault."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samebits.tools.diagnose.capture.sides import Trace
from samebits.tools.diagnose.causes.rounding_rules import Rule, presumed_rule
from samebits.tools.diagnose.compare.differences import measure
from samebits.tools.diagnose.compare.faults import Conformance, carried
from samebits.tools.diagnose.compare.findings import located
from samebits.tools.diagnose.graph.alignment import Pair
from samebits.tools.diagnose.graph.dequantized import step_of, to_real, to_stored
from samebits.tools.diagnose.report.diff_report import Error, Finding, LayerError

_NO_ROUNDING = 32  # steps
FLOAT_ORDER = "float results differ from here on, by what another order of operations gives."


def layer_error(
    pair: Pair, a: Trace, b: Trace, checked: Sequence[Conformance], who: Sequence[str]
) -> tuple[LayerError, Finding | None]:
    link, blank = pair.output, located(Finding("rounding", False, "", fault=False), pair)
    row = LayerError(blank.operator or "input", blank.a_tensor, blank.b_tensor, None, None)
    if link.layout is None or link.b not in b.observed:
        return row, None
    step = max(step_of(link.a), step_of(link.b))
    theirs = link.layout.inverse(b.real(link.b))
    alone = accumulated = measure(a.real(link.a), theirs, step)
    given = [to_stored(x, value.type) for x, value in zip(carried(pair, a, b), pair.a.inputs)]
    first, second = (
        found.rules.get(segment.main.node) if segment.main else None
        for found, segment in zip(checked, (pair.a, pair.b))
    )
    if link.a is link.b and first and first.exact and first == second:
        alone = Error()
    elif a.is_replayed and not pair.a.is_float:
        mine, first = presumed_rule(pair.a, given)
        alone = measure(to_real(mine, link.a.type), theirs, step)
    elif not all(np.array_equal(x, a.stored(value)) for x, value in zip(given, pair.a.inputs)):
        alone = measure(to_real(a.run(pair.a, given), link.a.type), theirs, step)
    row = replace(row, alone=alone, accumulated=accumulated)
    if not alone.differing or not accumulated.differing:
        return row, None
    if link.a is link.b and (alone.steps or 0) > _NO_ROUNDING and _is_one_product(pair):
        text = "The runners are too far apart for rounding, as when only one sum overflows."
        fix = "`samebits check` shows whether its accumulator can overflow."
        return replace(row, faulty=True), located(
            Finding("unknown", False, text, fix, error=alone), pair
        )
    explanation, proved = _explanation(pair, first, second, who)
    return row, replace(blank, explanation=explanation, proved=proved, error=alone)


def _is_one_product(pair: Pair) -> bool:
    return [step.is_linear for step in pair.a.anchors] == [True]


def _explanation(
    pair: Pair, first: Rule | None, second: Rule | None, who: Sequence[str]
) -> tuple[str, bool]:
    steps = step_of(pair.a.output), step_of(pair.b.output)
    if not any(steps):
        return FLOAT_ORDER, False
    if first and second and math.isclose(*steps, rel_tol=1e-5):
        mine, theirs = first.named_against(second), second.named_against(first)
        if mine != theirs:
            return f"{who[0]} follows {mine}, and {who[1]} {theirs}.", first.exact and second.exact
    if pair.a.output is pair.b.output:
        return "the runners round differently, by rules that could not be named.", False
    return "the files round the same real numbers at other scales or in other places.", False
