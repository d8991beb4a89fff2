"""`diff` from start to end: choose the input, run the sides, and compare them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from samebits.diagnose import feeds
from samebits.diagnose.alignment import Alignment, Link
from samebits.diagnose.comparison import Comparison
from samebits.diagnose.feeds import Wiring, tensor_type
from samebits.diagnose.outputs import compare_outputs, floats_agree
from samebits.diagnose.refusals import with_failures
from samebits.diagnose.report import Finding, Report, RunnerOutcome, Verdict
from samebits.diagnose.sides import Feed, Side, Subject
from samebits.errors import BackendError, InputError
from samebits.inputs.checking import by_input_name, checked_shape, checked_type, listed, open_inputs
from samebits.inputs.files import default_shape, random_inputs
from samebits.ir import Array
from samebits.layers import UNBOUNDED
from samebits.layers.lstm import Lstm
from samebits.runners import RUNNERS, Result, execute, runners_for

Progress = Callable[[str, float], None]
"""Is told what is being done, and the share of the work that is finished."""

_STATEFUL_STEPS = 8
_LARGE_FOR_NUMPY = 50_000_000  # float multiply-adds that the reference back end takes seconds over
ON_REQUEST = ("onnxruntime-plain",)


@dataclass
class Diff:
    inputs: Mapping[str, ArrayLike] | None
    shapes: Mapping[str, Sequence[int]]
    constants: Mapping[str, ArrayLike]
    timeout: float
    progress: Progress
    _notes: list[str] = field(default_factory=list)
    _frozen: dict[str, Array] = field(default_factory=dict)
    _random: bool = False

    def _feed(self, subjects: Sequence[Subject], seed: int = 0) -> dict[str, Array]:
        """A value for every input of the first subject, in its order."""
        model = subjects[0].source.model
        declared = {info.name: info for info in model.inputs}
        frozen = by_input_name(model, self.constants)
        self._frozen = {name: checked_type(declared[name], x) for name, x in frozen.items()}
        free = open_inputs(model, self.shapes, self._frozen)
        if self.inputs is not None:
            given = by_input_name(model, self.inputs)
        elif dumps := [subject for subject in subjects if subject.dump]:
            given = dict(self._dumped_inputs(dumps[0], subjects[0]))
        else:
            given, self._random = dict(random_inputs(free, seed)), True
        if missing := [info for info in free if info.name not in given]:
            raise InputError(f"no value was given for {listed(missing)}. Pass every input.")
        arrays = {info.name: checked_type(info, given[info.name]) for info in free}
        for info in free:
            checked_shape(model, info, arrays[info.name].shape)
        return {name: (arrays | self._frozen)[name] for name in declared}

    def _dumped_inputs(self, dumped: Subject, first: Subject) -> Feed:
        dump, model = dumped.open_dump(), dumped.source.model
        assert dump is not None
        free = open_inputs(
            model, self.shapes if dumped.source is first.source else {}, self._frozen
        )
        if missing := [info for info in free if info.name not in dump.files]:
            raise InputError(
                f"{dumped.dump} lacks {listed(missing)}. Add what the device was given to the "
                "dump, or pass it with --input."
            )
        types = {info.name: tensor_type(info, default_shape(info)) for info in free}
        feed = {name: x.reshape(types[name].shape) for name, x in dump.read(types).items()}
        if dumped.source.content == first.source.content:
            return feed
        wirings = feeds.wirings(model, first.source.model, feed, ())
        return feeds.through(wirings[0], feed) if wirings else {}

    def _feeds(self, a: Side, b: Side, wiring: Wiring, first: Feed) -> list[Feed]:
        """The input of each run. Random data is made to fit the scales of both sides."""
        count = 1 if a.subject.dump or b.subject.dump else max(map(_runs_needed, (a, b)))
        if not self._random:
            return [first] * count
        self._notes.append("No input was given, so this used seeded random data.")
        wires = {wire.a.name: wire for wire in wiring}
        runs: list[Feed] = []
        for seed in range(count):
            feed = self._feed([a.subject], seed)
            for position, info in enumerate(a.subject.source.model.inputs):
                if info.name in self._frozen:
                    continue
                wire = wires.get(info.name)
                theirs = feeds.input_range(b.network, wire.b.name) if wire else UNBOUNDED
                bounds = feeds.input_range(a.network, info.name).then(theirs)
                x = feeds.within(feed[info.name], info, bounds, 1000 * seed + position)
                feed[info.name] = wire.reversed(wire(x)) if wire and wire.b.quantization else x
            runs.append(feed)
        return runs

    def _counter(self, activity: str, start: float, end: float, total: int) -> Callable[[], None]:
        done = 0

        def advance() -> None:
            nonlocal done
            done += 1
            self.progress(activity, start + (end - start) * min(done / max(total, 1), 1))

        return advance

    def two(self, first: Subject, second: Subject) -> Report:
        for runner in filter(None, (first.runner, second.runner)):
            runner.check_installed()
        self.progress("reading the models", 0)
        feed = self._feed([first, second])
        a = Side(first, feed, self._frozen)
        if one_file := first.source.content == second.source.content:
            wirings: list[Wiring] = [()]
            b = Side(second, feed, self._frozen, like=a)
        elif wirings := feeds.wirings(first.source.model, second.source.model, feed, self._frozen):
            b = self._wired(second, wirings[0], feed)
        else:
            return self._unwired(first, second)
        runs = self._feeds(a, b, wirings[0], feed)

        self.progress(f"running {first.runner_name}", 0.1)
        self._run(a, runs, one_file)
        alignment, wiring = None, wirings[0]
        if a.network and b.network and not one_file:
            self.progress("aligning the layers", 0.2)
            alignment, wiring, b = self._align(a, b, wirings, runs[0])
        self.progress(f"running {second.runner_name}", 0.3)
        self._run(b, runs if one_file else [feeds.through(wiring, x) for x in runs], one_file)
        size = sum(len(trace.observed) for side in (a, b) for trace in side.traces)
        size += len(alignment.links) * 2 if alignment else len(a.traces and a.traces[0].observed)
        report = self._compare(a, b, alignment, self._counter("judging each layer", 0.4, 1, size))
        if a.failure or b.failure:
            findings = with_failures(report, a, b, self.timeout)
            report = replace(report, verdict="diverged", findings=findings)
        return self._finished(report, first, second)

    def _wired(self, subject: Subject, wiring: Wiring, feed: Feed) -> Side:
        frozen = [wire.b.name for wire in wiring if wire.a.name in self._frozen]
        return Side(subject, feeds.through(wiring, feed), frozen)

    def _unwired(self, *subjects: Subject) -> Report:
        mine, theirs = (listed(subject.source.model.inputs) for subject in subjects)
        text = f"The inputs cannot be matched: A takes {mine}, and B takes {theirs}."
        fix = "Check that these are the same model. --shape and --const can make A's inputs fit."
        findings = (Finding("unknown", False, text, fix),)
        a, b = map(str, subjects)
        report = Report("diverged", a, b, findings, unaligned=("every layer",))
        return self._finished(report, *subjects)

    def _finished(self, report: Report, *subjects: Subject) -> Report:
        paths = tuple(path for subject in subjects for path in subject.source.files)
        notes = tuple(dict.fromkeys([*report.notes, *self._notes]))
        return replace(report, notes=notes, _sources=paths)

    def _run(self, side: Side, runs: Sequence[Feed], one_file: bool) -> None:
        """Between two files, this processor's pair saturation would bury the answer."""
        subject = side.subject
        by_default = subject.runner_name == "onnxruntime" and not subject.chosen
        if by_default and not one_file and _has_int8(side):
            plain, exact = (
                execute(RUNNERS[name], side.job(), runs[:1], self.timeout)
                for name in ("onnxruntime", "onnxruntime-exact")
            )
            if isinstance(plain, list) and isinstance(exact, list):
                side.subject = replace(subject, runner=RUNNERS["onnxruntime-exact"])
                if not _same_bits(plain, exact):
                    self._notes.append(
                        "With its default options, ONNX Runtime gives other outputs on this "
                        "processor, where it clips pairs of int8 products. That was switched off "
                        f"here. `samebits diff {subject.file}` shows it."
                    )
        side.run(runs, self.timeout)

    def _align(
        self, a: Side, b: Side, wirings: Sequence[Wiring], feed: Feed
    ) -> tuple[Alignment, Wiring, Side]:
        """Of the ways to match the inputs, the one under which most layers agree."""
        best: tuple[Alignment, Wiring, Side] | None = None
        for wiring in wirings:
            shapes = [[wire.layout.b_shape for wire in x] for x in (wiring, wirings[0])]
            side = b if shapes[0] == shapes[1] else self._wired(b.subject, wiring, feed)
            if not (a.network and side.network):
                continue
            mine, theirs = a.network.graph.inputs, side.network.graph.inputs
            links = [
                Link(mine[wire.a.name], theirs[wire.b.name], wire.layout)
                for wire in wiring
                if wire.a.name in mine and wire.b.name in theirs
            ]
            alignment = Alignment(a.network, side.network, links, a.traces[0].real)
            if best is None or alignment.misfit < best[0].misfit:
                best = alignment, wiring, side
            if not alignment.misfit:
                break
        assert best is not None
        if best[1] is not wirings[0]:
            wires = (
                f"{x.a.name} as {x.b.name}{', transposed' * x.layout.reorders}" for x in best[1]
            )
            self._notes.append(
                f"The inputs were matched by what is computed from them: {'; '.join(wires)}."
            )
        return best

    def _compare(
        self, a: Side, b: Side, alignment: Alignment | None, advance: Callable[[], None]
    ) -> Report:
        if a.network and b.network:
            return Comparison(a, b, alignment, advance).report()
        outputs, findings = compare_outputs(a, b, None)
        for output in outputs:
            if not floats_agree(output.error) and (output.error.steps or math.inf) > 1.01:
                text = "The outputs differ, and without the layers there is no telling why."
                names = output.a_tensor, output.b_tensor
                findings.append(
                    Finding("unknown", False, text, "", True, *names, error=output.error)
                )
        verdict: Verdict = "rounding" if any(x.error.differing for x in outputs) else "identical"
        unread = next(side.unread for side in (a, b) if side.unread)
        return Report(
            "diverged" if findings else verdict,
            str(a.subject),
            str(b.subject),
            tuple(findings),
            tuple(outputs),
            unaligned=(f"every layer, since samebits cannot read the model: {unread}",),
        )

    def one(self, subject: Subject) -> Report:
        """Every runner of the format, each judged against what the file says."""
        self.progress("reading the model", 0)
        feed = self._feed([subject])
        base = Side(subject, feed, self._frozen)
        runs = self._feeds(base, base, (), feed)
        runners = [x for x in runners_for(subject.source.model.format) if x.name not in ON_REQUEST]
        if _float_products(base) > _LARGE_FOR_NUMPY:
            runners.remove(RUNNERS["reference"])
            self._notes.append("The reference back end is slow on this model, and was left out.")
        groups: list[Side] = []
        outcomes, reports = [], []
        for position, runner in enumerate(runners):
            start, end = position / len(runners), (position + 1) / len(runners)
            self.progress(f"running {runner.name}", start)
            side = Side(replace(subject, runner=runner), feed, self._frozen, like=base)
            side.run(runs, self.timeout, watch=runner.package is not None)
            if side.failure:
                why = f"{side.failure.kind}: {side.failure.message.splitlines()[0]}"
                outcomes.append(RunnerOutcome(runner.name, failure=why))
                continue
            results = [[Result(list(x.values())) for x in y.outputs] for y in (*groups, side)]
            group = next(at for at, x in enumerate(results) if _same_bits(x, results[-1]))
            groups += [side] * (group == len(groups))
            if runner.package is None and not group:
                side.traces = []  # its bits are the file's meaning, which any layer can replay
                side.record(runs, [Result([])] * len(runs))
                outcomes.append(RunnerOutcome(runner.name, group, "identical"))
                continue
            size = 2 * sum(len(trace.observed) for trace in side.traces)
            advance = self._counter(f"judging {runner.name}", start, end, size)
            reports.append(report := self._compare(groups[0], side, None, advance))
            errors = [output.error for output in report.outputs]
            worst = max(errors, key=lambda error: error.relative, default=None)
            outcomes.append(RunnerOutcome(runner.name, group, report.verdict, worst))
        if len(ran := [x for x in outcomes if not x.failure]) < 2:
            reasons = "".join(f"\n  {x.runner}: {x.failure}" for x in outcomes if x.failure)
            raise BackendError(
                f"{len(ran)} runner(s) ran {subject.file}, too few to compare.{reasons}"
            )
        return self._finished(_merged(reports, subject.file, outcomes), subject)


def _merged(reports: Sequence[Report], name: str, outcomes: Sequence[RunnerOutcome]) -> Report:
    order = ["identical", "rounding", "diverged"]
    worst = max(reports, key=lambda x: order.index(x.verdict), default=Report("identical", "", ""))
    places = {row.a_tensor: at for report in reports for at, row in enumerate(report.layers)}
    findings = dict.fromkeys(finding for report in reports for finding in report.findings)
    return replace(
        worst,
        a=name,
        b=worst.b or name,
        findings=tuple(
            sorted(findings, key=lambda x: (not x.fault, places.get(x.a_tensor, 0) * x.fault))
        ),
        outputs=(),
        notes=tuple(note for report in reports for note in report.notes),
        runners=tuple(outcomes),
    )


def _same_bits(a: Sequence[Result], b: Sequence[Result]) -> bool:
    pairs = (pair for x, y in zip(a, b) for pair in zip(x.outputs, y.outputs))
    return all(np.array_equal(x, y, equal_nan=np.asarray(x).dtype.kind == "f") for x, y in pairs)


def _runs_needed(side: Side) -> int:
    """A fault in how state is used cannot show in the first step, which a long sequence is past."""
    states = side.network.graph.states if side.network else ()
    steps = [x.update.operands[0].shape[0] if isinstance(x.update.op, Lstm) else 1 for x in states]
    return math.ceil(_STATEFUL_STEPS / min(steps)) if steps else 1


def _has_int8(side: Side) -> bool:
    nodes = side.network.graph.nodes if side.network else []
    return side.network is None or any(x.dtype.bits == 8 for node in nodes for x in node.inputs)


def _float_products(side: Side) -> int:
    steps = side.network.steps.values() if side.network else ()
    return sum(
        step.node.output.type.size * step.constants[1].real[0].size
        for step in steps
        if step.is_linear and step.node.inputs[1].dtype.is_float
    )
