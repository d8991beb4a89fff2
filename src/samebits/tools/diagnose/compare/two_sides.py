"""`diff` of two subjects: give them one input, run them, and align their layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samebits.inputs.checking import listed
from samebits.runners import RUNNERS, execute
from samebits.tools.diagnose.capture.inputs import Stimulus
from samebits.tools.diagnose.capture.sides import Feed, Progress, Side, Subject, same_bits
from samebits.tools.diagnose.compare.failures import with_failures
from samebits.tools.diagnose.compare.layer_by_layer import compare
from samebits.tools.diagnose.graph.alignment import Alignment, Link
from samebits.tools.diagnose.graph.input_mapping import Wiring, through, wirings
from samebits.tools.diagnose.report.diff_report import Finding, Report


def compare_pair(
    first: Subject, second: Subject, stimulus: Stimulus, timeout: float, progress: Progress
) -> Report:
    a, alignment = Side(first, stimulus.feed, stimulus.frozen), None
    if first.source.content == second.source.content:
        b = Side(second, stimulus.feed, stimulus.frozen, like=a)
        runs = stimulus.runs(a, b, ())
        for side, share in ((a, 0.1), (b, 0.3)):
            progress(f"running {side.subject.runner_name}", share)
            side.run(runs, timeout)
    else:
        ways = wirings(first.source.model, second.source.model, stimulus.feed, stimulus.frozen)
        if not ways:
            return _unwired(first, second)
        b, wiring = _wired(second, ways[0], stimulus), ways[0]
        runs = stimulus.runs(a, b, wiring)
        progress(f"running {first.runner_name}", 0.1)
        _run_exactly(a, runs, timeout)
        if a.network and b.network:
            progress("aligning the layers", 0.2)
            alignment, wiring, b = _align(a, b, ways, stimulus)
        progress(f"running {second.runner_name}", 0.3)
        _run_exactly(b, [through(wiring, feed) for feed in runs], timeout)

    def tell(share: float) -> None:
        progress("judging each layer", 0.4 + 0.6 * share)

    report = compare(a, b, alignment, stimulus.is_random, tell)
    if a.failure or b.failure:
        return replace(report, verdict="diverged", findings=with_failures(report, a, b, timeout))
    return report


def _wired(subject: Subject, wiring: Wiring, stimulus: Stimulus) -> Side:
    frozen = [wire.b.name for wire in wiring if wire.a.name in stimulus.frozen]
    return Side(subject, through(wiring, stimulus.feed), frozen)


def _unwired(a: Subject, b: Subject) -> Report:
    mine, theirs = (listed(subject.source.model.inputs) for subject in (a, b))
    text = f"The inputs cannot be matched: A takes {mine}, and B takes {theirs}."
    fix = "Check that these are the same model. --shape and --const can make A's inputs fit."
    findings = (Finding("unknown", False, text, fix),)
    return Report("diverged", str(a), str(b), findings, unaligned=("every layer",))


def _run_exactly(side: Side, runs: Sequence[Feed], timeout: float) -> None:
    """Between two files, this processor's pair saturation would bury the answer."""
    subject = side.subject
    if subject.runner_name == "onnxruntime" and not subject.chosen and _has_int8(side):
        plain, exact = (
            execute(RUNNERS[name], side.job(), runs[:1], timeout)
            for name in ("onnxruntime", "onnxruntime-exact")
        )
        if isinstance(plain, list) and isinstance(exact, list):
            side.subject = replace(subject, runner=RUNNERS["onnxruntime-exact"])
            if not same_bits(plain[0].outputs, exact[0].outputs):
                side.notes.append(
                    "With its default options, ONNX Runtime gives other outputs on this "
                    "processor, where it clips pairs of int8 products. That was switched off "
                    "here. A diff of that model alone shows it."
                )
    side.run(runs, timeout)


def _has_int8(side: Side) -> bool:
    nodes = side.network.graph.nodes if side.network else []
    return side.network is None or any(x.dtype.bits == 8 for node in nodes for x in node.inputs)


def _align(
    a: Side, b: Side, ways: Sequence[Wiring], stimulus: Stimulus
) -> tuple[Alignment, Wiring, Side]:
    """Of the ways to match the inputs, the one under which most layers agree."""
    found: list[tuple[Alignment, Wiring, Side]] = []
    for wiring in ways:
        shapes = [[wire.layout.b_shape for wire in x] for x in (wiring, ways[0])]
        side = b if shapes[0] == shapes[1] else _wired(b.subject, wiring, stimulus)
        if not (a.network and side.network):
            continue
        mine, theirs = a.network.graph.inputs, side.network.graph.inputs
        links = [
            Link(mine[wire.a.name], theirs[wire.b.name], wire.layout)
            for wire in wiring
            if wire.a.name in mine and wire.b.name in theirs
        ]
        alignment = Alignment(a.network, side.network, links, a.traces[0].real)
        found.append((alignment, wiring, side))
        if not alignment.misfit:
            break
    alignment, wiring, side = min(found, key=lambda entry: entry[0].misfit)
    if wiring is not ways[0]:
        wires = (f"{x.a.name} as {x.b.name}{', transposed' * x.layout.reorders}" for x in wiring)
        side.notes.append(
            f"The inputs were matched by what is computed from them: {'; '.join(wires)}."
        )
    return alignment, wiring, side
