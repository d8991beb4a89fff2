"""Outputs that are far apart though no layer has a fault, and where the signal is lost."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import numpy as np

from samebits import layers
from samebits.ir import Value, kind_of
from samebits.tools.diagnose.capture.generated import QuantizedInput
from samebits.tools.diagnose.capture.sides import Side
from samebits.tools.diagnose.causes.table import FIXES
from samebits.tools.diagnose.graph.dequantized import dequantize, limits_of, quantize, scale_of
from samebits.tools.diagnose.graph.input_mapping import tensor_type
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.graph.nodes import PRODUCTS
from samebits.tools.diagnose.graph.pairs import LayerPair
from samebits.tools.diagnose.graph.subgraphs import tensor_name
from samebits.tools.diagnose.layerwise.examination import Examination
from samebits.tools.diagnose.layerwise.locating import located
from samebits.tools.diagnose.measures import agree, error_stats, nrmse
from samebits.tools.diagnose.outputs.number_formats import NumberFormat
from samebits.tools.diagnose.outputs.screening import Screening
from samebits.tools.diagnose.outputs.side_pair import PairedRun, SidePair
from samebits.tools.diagnose.report.records import ErrorStats, Finding, LayerError
from samebits.tools.diagnose.report.text import percent
from samebits.tools.diagnose.verdict.evidence import (
    COMPARE_SOURCES,
    Evidence,
    ask_for_data,
    place_of,
)

RECALIBRATE = (
    "Quantise again, on data that is prepared exactly as the model's real inputs are. If the range "
    "is right, give this tensor 16 bits or leave it in float."
)
_LOSES_MUCH = 0.25  # the share of its signal, for one layer alone. Most int8 layers lose about 0.02
_INPUT_LOSS = 0.1  # an input that loses this much is the first thing to mend
_ROUNDED_STEPS = 2
_FAR = 0.5  # an NRMSE of quantised outputs that is a fault even if no one layer is to blame


def _scores(network: EditableNetwork, output: Value, linked: set[Value], lossy: bool) -> set[Value]:
    """The linked tensors that an output is judged by: the results of its last layers with weights.

    What follows those, such as a softmax or a choice of boxes, can turn any rounding into a large
    difference. In float32, only a choice can.
    """
    found, chooses = set(), not output.dtype.is_float
    pending, seen = [(output, False)], set()
    while pending:
        value, is_past = entry = pending.pop()
        if entry in seen or value.node not in network.nodes:
            continue
        seen.add(entry)
        is_past |= isinstance(value.op, PRODUCTS)
        node = network.nodes[value.node]
        if value in linked and (is_past or _ends_a_product(network, value)):
            found.add(value)
        else:
            chooses |= not (is_past or value.dtype.is_float or value.quantization)
            pending += ((x, is_past) for x in node.inputs)
    return found if found and (lossy or chooses) else {output}


def _ends_a_product(network: EditableNetwork, value: Value) -> bool:
    anchor = network.anchor_of(value)
    return anchor is not None and isinstance(anchor.op, PRODUCTS)


def _output_and_score_errors(
    exam: Examination, run: PairedRun, lossy: bool
) -> Iterator[tuple[float, float]]:
    """For each output that differs, its NRMSE and that of its scores."""
    mine, theirs = exam.traces
    links = {x.output.a: x.output for x in exam.pairs if x.output.layout}
    for pair, apart in run.nrmse_by_output.items():
        # Scores that are all near zero can be far apart in proportion, and still agree.
        if apart and not agree(*run.outputs[pair]):
            output = mine.network.graph.outputs[pair.a]
            each = []
            for value in _scores(mine.network, output, {*links}, lossy) - {output}:
                link = links[value]
                assert link.layout is not None
                x, y = mine.dequantized(value), link.layout.inverse(theirs.dequantized(link.b))
                each.append(nrmse(x, y, max(scale_of(value), scale_of(link.b))))
            yield apart, float(np.median(each)) if each else apart


def score_nrmse(exam: Examination, run: PairedRun, lossy: bool) -> float:
    """The NRMSE of the outputs, or that of their scores where that is less."""
    return max((min(both) for both in _output_and_score_errors(exam, run, lossy)), default=0.0)


def _share(error: ErrorStats | None) -> float:
    if error is None or not error.differing:
        return 0.0
    return 1.0 if error.snr is None else min(float(10 ** (-error.snr / 20)), 1)


def _loses_much(error: ErrorStats | None) -> bool:
    return _share(error) >= _LOSES_MUCH


@dataclass(frozen=True)
class _Loss:
    """Where most of the signal is lost. `share` is what that layer alone loses of its own.

    `is_clipped` if that is because its values lie beyond its range, and not between its steps.
    """

    finding: Finding
    share: float = 0.0
    is_clipped: bool = False

    @property
    def is_sudden(self) -> bool:
        return self.share >= _LOSES_MUCH


def _too_coarse(exam: Examination, run: PairedRun, skipped: Container[LayerPair]) -> Finding | None:
    """A layer whose steps are so wide that the scores lose much of their signal.

    The outputs need only differ: a softmax that is nearly saturated, or anchors that are added to
    boxes, keep them near on most inputs whatever the scores are.
    """
    apart = max((scores for _, scores in _output_and_score_errors(exam, run, True)), default=0.0)
    if apart < _LOSES_MUCH:
        return None
    loss = _greatest_loss(exam, apart, "calibration", skipped, "results of the last layers")
    return loss.finding if loss.is_sudden and not loss.is_clipped else None


def _greatest_loss(
    exam: Examination,
    apart: float,
    cause: str,
    skipped: Container[LayerPair],
    ends: str = "outputs",
) -> _Loss:
    """`apart` is the NRMSE of the `ends`. The `skipped` layers were matched wrongly."""
    outcome = f"The {ends} are apart by {percent(min(apart, 1))} of their signal"
    rows = [
        (pair, row) for pair, row in zip(exam.pairs, exam.rows) if row.alone and pair not in skipped
    ]
    fix = {"calibration": RECALIBRATE, "fp16": FIXES["fp16"]}.get(cause, COMPARE_SOURCES)
    if not rows:
        return _Loss(Finding(cause, False, f"{outcome}, though no layer shows a fault.", fix))
    # A loss counts only if it lasts: a later layer may not need what a softmax's rounding lost.
    lasting = [
        (pair, row)
        for at, (pair, row) in enumerate(rows)
        if _loses_much(row.alone)
        and not any(_recovers(pair, *later, apart) for later in rows[at + 1 : at + 2])
    ]
    pair, row = lasting[0] if lasting else max(rows, key=lambda x: _share(x[1].alone))
    lost = percent(_share(row.alone))
    text = f"{outcome}, though each layer only rounds. This one loses the most: {lost} of its own."
    if lasting:
        text = f"{outcome}. It is lost here, where the error is {lost} of this layer's signal."
    finding = Finding(cause, False, text + ranges_of(pair), fix, error=row.alone)
    is_clipped = row.alone is not None and (row.alone.steps or np.inf) > _ROUNDED_STEPS
    return _Loss(located(finding, pair), _share(row.alone) if lasting else 0.0, is_clipped)


def run_with_lost_signal(
    exam: Examination, worst: PairedRun, screening: Screening
) -> PairedRun | None:
    """The run to judge by, if the results are far apart. `exam` has the layers of `worst`."""
    numbers, median = screening.numbers, screening.median
    if screening.sides.is_stateful and not numbers.is_lossy:
        median = worst  # the calls before the state is used say nothing
    limit = numbers.limits.outputs
    if median.nrmse >= limit and score_nrmse(exam, worst, numbers.is_lossy) >= limit:
        return median
    return median if numbers is NumberFormat.INTEGERS and _too_coarse(exam, worst, ()) else None


def add_signal_loss(
    exam: Examination, run: PairedRun, screening: Screening, evidence: Evidence
) -> None:
    """Adds what follows if no layer has a fault, but `run` has results that are far apart."""
    numbers, misaligned = screening.numbers, {x.pair for x in evidence.refuted}
    apart = score_nrmse(exam, run, numbers.is_lossy)
    if apart < numbers.limits.outputs:
        if numbers is NumberFormat.INTEGERS and (coarse := _too_coarse(exam, run, misaligned)):
            evidence.faults.append(coarse)
        return
    if overflow := next((x for x in evidence.harmless if _loses_much(x.error)), None):
        evidence.harmless.remove(overflow)
        evidence.faults.append(replace(overflow, fault=True))
        return
    loss = _greatest_loss(exam, apart, numbers.limits.cause, misaligned)
    if misaligned and not loss.is_sudden:
        text = "The outputs differ by more than rounding. From here on, the files spell the model "
        text += "so differently that their layers could not be tested."
        fault = Finding("unknown", False, text, COMPARE_SOURCES)
        loss = replace(loss, finding=located(fault, evidence.refuted[0].pair))
    if numbers is not NumberFormat.INTEGERS:
        is_fault = True
    elif not run.test_input.generated:
        is_fault = loss.is_sudden or apart >= _FAR
    else:
        # Generated data may pass a range that real data keeps to, though hardly by this much.
        is_fault = min(loss.share, apart) >= _FAR if loss.is_clipped else loss.is_sudden
    least = min(apart, *(x.nrmse for x in screening.ordinary))
    if is_fault:
        evidence.faults.append(loss.finding)
    elif run.test_input.generated and (loss.is_sudden or least >= _FAR):
        text = "The outputs are far apart on generated data, which may be unlike the calibration's."
        evidence.lacking.append(
            f"{text} Most is lost at {place_of(loss.finding)}. {ask_for_data()}"
        )


def _recovers(lossy: LayerPair, later: LayerPair, row: LayerError, apart: float) -> bool:
    return lossy.output.a in later.a.inputs and _share(row.accumulated) < min(apart, 1) / 8


def _range(value: Value) -> str | None:
    while value.quantization is None and scale_of(value):
        value = value.operands[0]
    low, high = limits_of(value.type)
    return f"{low:.3g} to {high:.3g} in steps of {scale_of(value):.3g}" if scale_of(value) else None


def ranges_of(pair: LayerPair) -> str:
    ranges = zip("AB", map(_range, (pair.output.a, pair.output.b)))
    return "".join(f" {letter} holds {text}." for letter, text in ranges if text)


def _rounded_to(side: Side, name: str) -> Value | None:
    """The tensor that holds an input's own values, with one scale."""
    found = QuantizedInput.of(side.network, name)
    if not found or any(node.computes for node in found.path.nodes):
        return None
    return found.tensor if limits_of(found.tensor.type) != layers.UNBOUNDED else None


def lost_inputs(sides: SidePair, run: PairedRun) -> Iterator[Finding]:
    """The inputs whose values do not survive one side's quantisation."""
    for match in sides.mapping or ():
        stored = run.test_input.feed[match.a.name]
        if kind_of(stored.dtype) != "f" and not match.a.quantization:
            continue
        x = dequantize(stored, tensor_type(match.a, stored.shape))
        values = [_rounded_to(sides.a, match.a.name), _rounded_to(sides.b, match.b.name)]
        kept = [dequantize(quantize(x, v.type), v.type) if v else x for v in values]
        if (lost := nrmse(kept[0], kept[1])) < _INPUT_LOSS or not np.isfinite(x).all():
            continue
        side = int(nrmse(x, kept[1]) > nrmse(x, kept[0]))
        value = values[side]
        assert value is not None
        text = (
            f"{'AB'[side]} quantises this input for {_range(value)}, but its values lie from "
            f"{x.min():.3g} to {x.max():.3g}. That loses {percent(min(lost, 1))} of the signal."
        )
        names = [match.a.name, match.b.name]
        names[side] = tensor_name(value) or names[side]
        finding = Finding("calibration", True, text, RECALIBRATE, True, names[0], names[1])
        yield replace(
            finding, operator="input", error=error_stats(kept[0], kept[1], scale_of(value))
        )
