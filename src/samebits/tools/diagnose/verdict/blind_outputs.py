"""What the outputs alone can say, and when their agreement says little or nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from samebits.ir import Value, kind_of
from samebits.runners import RunFailure
from samebits.tools.diagnose.layerwise.examination import Examination
from samebits.tools.diagnose.measures import MASKED, agree, floats_agree, same_bits
from samebits.tools.diagnose.outputs.number_formats import NumberFormat
from samebits.tools.diagnose.outputs.screening import Screening
from samebits.tools.diagnose.outputs.side_pair import PairedRun, output_errors
from samebits.tools.diagnose.report.records import Finding
from samebits.tools.diagnose.report.text import some_of
from samebits.tools.diagnose.verdict.evidence import COMPARE_SOURCES, Evidence, ask_for_data

# An output can hide a large difference if its values, to three digits, are fewer than eight.
_LEVELS, _RESOLUTION = 8, 1000


def are_coarse(runs: Sequence[PairedRun]) -> bool:
    """Whether some output could agree in spite of a fault: it holds integers, or is saturated."""
    for pair in runs[0].outputs:
        y = np.concatenate([np.ravel(run.outputs[pair][0]) for run in runs])
        if kind_of(y.dtype) != "f" or pair.step:
            return True
        y = y[np.isfinite(y) & (y > -MASKED)]
        levels = np.unique(np.rint(_RESOLUTION * (y / (abs(y).max(initial=0) or 1))))
        if len(levels) < min(_LEVELS, y.size):
            return True
    return False


def blind_outputs(runs: Sequence[PairedRun], exam: Examination | None) -> Iterator[str]:
    """Why the outputs' agreement is no evidence, if it is none."""
    step = ask_for_data() if runs and runs[0].test_input.generated else "Pass another input."
    pairs = runs[0].outputs if runs else ()
    seen = {pair.a: [run.outputs[pair][0] for run in runs] for pair in pairs}
    if not (seen := {name: ys for name, ys in seen.items() if any(y.size for y in ys)}):
        if not (exam and any(row.accumulated for row in exam.rows)):
            yield f"No tensor could be compared: no output holds any number. {step}"
        return
    if blank := [name for name, ys in seen.items() if all(np.isnan(y).all() for y in ys)]:
        yield f"Both sides give nothing but NaN for {some_of(blank)}. {step}"
        return
    if len(runs) > 1 and runs[0].test_input.generated:
        is_constant = all(agree(ys[0], y) for ys in seen.values() for y in ys[1:])
    else:
        is_constant = all(y.size > 1 and y.min() == y.max() for ys in seen.values() for y in ys)
    # Layers that all agree, on values that vary, are evidence too. A detector may find nothing.
    if is_constant and not (exam and not exam.unaligned and _layers_vary(exam)):
        yield f"The outputs are constant or saturated, so they would hide a fault. {step}"


def _layers_vary(exam: Examination) -> bool:
    """Whether the signal gets as far as each layer with weights, and through most of the others."""
    trace = exam.traces[0]

    def varies(value: Value) -> bool:
        x = trace.stored(value)
        return bool(x.size and np.isfinite(x).all() and x.min() < x.max())

    fed = (
        x
        for pair in exam.pairs
        if any(n.is_linear for n in pair.a.nodes)
        for x in pair.a.inputs[:1]
    )
    results = [varies(pair.a.output) for pair in exam.pairs]
    is_one_file = all(pair.a.output is pair.b.output for pair in exam.pairs)
    return all(map(varies, fed)) and sum(results) > (0 if is_one_file else len(results) / 2)


def weigh_outputs(screening: Screening) -> Evidence:
    """The evidence on a model whose layers samebits cannot read."""
    evidence = _differing_outputs(screening)
    roles = screening.plan.generator.roles.values() if screening.source.is_generated else ()
    if screening.sides.mapping and (ids := [x.info.name for x in roles if x.may_be_ids]):
        text = f"The range of {', '.join(ids)} is unknown, so only 0 and 1 were tried."
        evidence.lacking.append(f"{text} {ask_for_data()}")
    return evidence


def _differing_outputs(screening: Screening) -> Evidence:
    errors = output_errors(screening.ordinary)
    errors = tuple(x for x in errors if (x.error.steps or np.inf) > 1.01)
    if not (differing := [x for x in errors if not floats_agree(x.error)]):
        return Evidence()
    if not _is_repeatable(screening):
        text = "A gives other outputs each time that it runs on the same input."
        return Evidence(lacking=[f"{text} Make its random numbers an input."])
    text = "The outputs differ, and without the layers there is no telling why."
    if screening.median.nrmse < NumberFormat.INTEGERS.limits.outputs:
        step = "`samebits eval` measures whether it matters."
        return Evidence(lacking=[f"{text} It may be rounding. {step}"])
    return Evidence(
        [
            Finding(
                "unknown", False, text, COMPARE_SOURCES, True, x.a_tensor, x.b_tensor, error=x.error
            )
            for x in differing
        ]
    )


def _is_repeatable(screening: Screening) -> bool:
    a, feed = screening.sides.a, screening.ordinary[0].test_input.feed
    if a.is_stateful:
        return True
    twice = a.execute([feed, feed], screening.sides.timeout)
    return isinstance(twice, RunFailure) or same_bits(*(x.outputs for x in twice))
