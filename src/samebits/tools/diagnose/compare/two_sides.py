"""`diff` of A and B: give both the same input, run them, and align their layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samebits.inputs.checking import listed
from samebits.runners import RUNNERS, execute
from samebits.tools.diagnose.capture.inputs import TestInput
from samebits.tools.diagnose.capture.sides import Feed, ModelRun, Progress, RunSpec, same_bits
from samebits.tools.diagnose.compare.context import with_context
from samebits.tools.diagnose.compare.failures import with_failures
from samebits.tools.diagnose.compare.layer_by_layer import compare
from samebits.tools.diagnose.graph.alignment import Alignment, Link
from samebits.tools.diagnose.graph.input_mapping import InputMapping, input_mappings, map_inputs
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.records import Finding


def compare_two_sides(
    first: RunSpec, second: RunSpec, test_input: TestInput, timeout: float, progress: Progress
) -> DiffReport:
    a, alignment = ModelRun(first, test_input.feed, test_input.frozen), None
    if first.source.content == second.source.content:
        b = ModelRun(second, test_input.feed, test_input.frozen, like=a)
        feeds = test_input.feeds(a, b, ())
        for side, share in ((a, 0.1), (b, 0.3)):
            progress(f"running {side.spec.runner_name}", share)
            side.run(feeds, timeout)
    else:
        models = first.source.model, second.source.model
        if not (mappings := input_mappings(*models, test_input.feed, test_input.frozen)):
            return _unmatched_inputs(first, second)
        b, mapping = _read_with(second, mappings[0], test_input), mappings[0]
        feeds = test_input.feeds(a, b, mapping)
        progress(f"running {first.runner_name}", 0.1)
        _run_exactly(a, feeds, timeout)
        if a.network and b.network:
            progress("aligning the layers", 0.2)
            alignment, mapping, b = _align(a, b, mappings, test_input)
        progress(f"running {second.runner_name}", 0.3)
        _run_exactly(b, [map_inputs(mapping, feed) for feed in feeds], timeout)

    def tell(share: float) -> None:
        progress("judging each layer", 0.4 + 0.6 * share)

    report = compare(a, b, alignment, test_input.is_random, tell)
    report = with_failures(report, a, b, timeout) if a.failure or b.failure else report
    return with_context(report, a, b)


def _read_with(spec: RunSpec, mapping: InputMapping, test_input: TestInput) -> ModelRun:
    frozen = [match.b.name for match in mapping if match.a.name in test_input.frozen]
    return ModelRun(spec, map_inputs(mapping, test_input.feed), frozen)


def _unmatched_inputs(a: RunSpec, b: RunSpec) -> DiffReport:
    mine, theirs = (listed(spec.source.model.inputs) for spec in (a, b))
    text = f"The inputs cannot be matched: A takes {mine}, and B takes {theirs}."
    fix = "Check that these are the same model. --shape and --const can make A's inputs fit."
    findings = (Finding("unknown", False, text, fix),)
    return DiffReport("diverged", str(a), str(b), findings, unaligned=("every layer",))


def _run_exactly(side: ModelRun, feeds: Sequence[Feed], timeout: float) -> None:
    """Runs without ONNX Runtime's pair saturation, which would hide how two files differ."""
    spec = side.spec
    if spec.runner_name == "onnxruntime" and not spec.explicit_runner and _has_int8(side):
        plain, exact = (
            execute(RUNNERS[name], side.job(), feeds[:1], timeout)
            for name in ("onnxruntime", "onnxruntime-exact")
        )
        if isinstance(plain, list) and isinstance(exact, list):
            side.spec = replace(spec, runner=RUNNERS["onnxruntime-exact"])
            if not same_bits(plain[0].outputs, exact[0].outputs):
                side.notes.append(
                    "With its default options, ONNX Runtime gives other outputs on this "
                    "processor, where it clips pairs of int8 products. That was switched off "
                    "here. A diff of that model alone shows it."
                )
    side.run(feeds, timeout)


def _has_int8(side: ModelRun) -> bool:
    nodes = side.network.graph.nodes if side.network else []
    return side.network is None or any(x.dtype.bits == 8 for node in nodes for x in node.inputs)


def _align(
    a: ModelRun, b: ModelRun, mappings: Sequence[InputMapping], test_input: TestInput
) -> tuple[Alignment, InputMapping, ModelRun]:
    """Tries each way to match the inputs, and keeps the alignment with the fewest mismatches."""
    found: list[tuple[Alignment, InputMapping, ModelRun]] = []
    for mapping in mappings:
        shapes = [[match.layout.b_shape for match in x] for x in (mapping, mappings[0])]
        side = b if shapes[0] == shapes[1] else _read_with(b.spec, mapping, test_input)
        if not (a.network and side.network):
            continue
        mine, theirs = a.network.graph.inputs, side.network.graph.inputs
        links = [
            Link(mine[match.a.name], theirs[match.b.name], match.layout)
            for match in mapping
            if match.a.name in mine and match.b.name in theirs
        ]
        alignment = Alignment(a.network, side.network, links, a.traces[0].dequantized)
        found.append((alignment, mapping, side))
        if not alignment.mismatches:
            break
    alignment, mapping, side = min(found, key=lambda entry: entry[0].mismatches)
    if mapping is not mappings[0]:
        matches = (f"{x.a.name} as {x.b.name}{', transposed' * x.layout.reorders}" for x in mapping)
        side.notes.append(
            f"The inputs were matched by what is computed from them: {'; '.join(matches)}."
        )
    return alignment, mapping, side
