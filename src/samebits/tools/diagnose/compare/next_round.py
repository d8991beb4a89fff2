"""What to capture next, when a side shows too few tensors to narrow a fault to one layer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from samebits.ir import Array, Value
from samebits.tools.diagnose.capture.dumps.files import RAW_SUFFIXES, DumpFile
from samebits.tools.diagnose.capture.dumps.recognition import TELLING_LEVELS
from samebits.tools.diagnose.capture.sides import RunTrace, Side
from samebits.tools.diagnose.capture.spread import capturable, spread
from samebits.tools.diagnose.graph.subgraphs import Subgraph, tensor_name
from samebits.tools.diagnose.layerwise.conformance import observed_subgraphs
from samebits.tools.diagnose.report.diff_report import DiffReport
from samebits.tools.diagnose.report.next_round import NextRound, Purpose
from samebits.tools.diagnose.report.records import Finding

_LONGEST_NAME = 60  # in a command. A longer one is given by its index
_ROUND = re.compile(r"\.round\d+$")


def next_round(report: DiffReport, a: Side, b: Side) -> NextRound | None:
    for side in (b, a):
        if side.traces and side.spec.source.model.can_add_outputs and not side.failure:
            findings = [x for x in report.faults if x.runner == side.spec.runner_name]
            is_identical = report.verdict == "identical"
            for purpose, subgraphs in _worth_capturing(side, findings, side is b, is_identical):
                if found := _next_round(side, subgraphs, purpose):
                    return replace(found, is_a=side.spec.has_file_of(a.spec))
    return None


def _worth_capturing(
    side: Side, findings: Sequence[Finding], is_b: bool, is_identical: bool
) -> Iterator[tuple[Purpose, list[Subgraph]]]:
    """Subgraphs between captured tensors that deserve a closer look, the most urgent first."""

    def containing(some: Iterable[Finding]) -> list[Subgraph]:
        tensors = {x.b_tensor if is_b else x.a_tensor for x in some}
        return (
            [x for x in _uncaptured_subgraphs(side.traces[0]) if _names(x) & tensors]
            if tensors
            else []
        )

    yield "narrow", containing(x for x in findings if not x.proved)
    if side.spec.dump and findings:
        yield "confirm", [x for x in containing(findings) if len(x.anchors) > 1]
    elif side.spec.dump:
        yield "rule out", _unverified(side.traces[0], is_identical)


def _uncaptured_subgraphs(trace: RunTrace) -> list[Subgraph]:
    return [x for x in observed_subgraphs(trace) if len(x.nodes) > 1]


def _names(subgraph: Subgraph) -> set[str | None]:
    return {tensor_name(node.output, subgraph) for node in subgraph.nodes}


def _unverified(trace: RunTrace, is_identical: bool) -> list[Subgraph]:
    """The subgraphs in which coarse rounding adds up, so that a small fault could pass for it."""

    def is_verified(output: Value) -> bool:
        """One of the many rounding rules may give a few saturated scores by chance."""
        is_telling = is_identical or len(np.unique(trace.stored(output))) >= TELLING_LEVELS
        return output in trace.reproduced and is_telling

    inexact = (x for x in _uncaptured_subgraphs(trace) if not is_verified(x.output))
    coarse = (
        x
        for x in inexact
        if x.output in trace.precision or any(y.dtype.bits in (8, 16) for y in x.results)
    )
    return [subgraph for subgraph in coarse if len(subgraph.anchors) > 1]


def _next_round(side: Side, subgraphs: Sequence[Subgraph], purpose: Purpose) -> NextRound | None:
    if not subgraphs:
        return None
    model, trace = side.spec.source.model, side.traces[0]
    every = model.tensor_names(None)
    names = capturable(trace.network, {*every})
    seen = {x.label.name for x in trace.observed if x.label}
    inside = {y for subgraph in subgraphs for y in subgraph.results}
    candidates = [x for x in names if x in inside and names[x] not in seen]
    if not (chosen := [names[x] for x in spread(trace.network, candidates, trace.observed.keys())]):
        return None
    # The next dump is read alone, so it needs the ends of each subgraph as well.
    ends = (
        x.label for subgraph in subgraphs for x in (*subgraph.inputs, subgraph.output) if x.node
    )
    known = {*every} - {info.name for info in (*model.inputs, *model.outputs)}
    tensors = [*dict.fromkeys([*chosen, *(x.name for x in ends if x and x.name in known)])]
    typed = [x if _is_easy_to_type(x) else f"#{every.index(x)}" for x in tensors]
    given = side.spec.source.path or Path(f"model.{model.format}")
    written, folder = _new_paths(given, side.spec.dump, model.format)
    inputs = _input_options(side) if side.spec.dump else None
    return NextRound(
        model=str(given),
        tensors=tuple(typed),
        written=str(written),
        runner=f"dump:{folder}" if side.spec.dump else side.spec.runner_name,
        purpose=purpose,
        input_options=inputs,
        dump_form=side.spec.dump_form,
    )


def _is_easy_to_type(name: str) -> bool:
    return name.isprintable() and len(name) <= _LONGEST_NAME


def _new_paths(model: Path, dump: Path | None, format: str) -> tuple[Path, Path]:
    """A file and a folder that do not exist, beside the dump or else in the current folder."""
    stem, parent = _ROUND.sub("", model.stem), dump.parent if dump else Path()
    folders = (parent / f"{stem}.round{number}" for number in count(2))
    pairs = ((Path(f"{folder}.{format}"), folder) for folder in folders)
    return next(pair for pair in pairs if not any(x.exists() or x.is_symlink() for x in pair))


def _input_options(side: Side) -> tuple[str, ...] | None:
    """The options that read the inputs from this dump again. None if `--input` cannot."""
    trace = side.traces[0]
    files = side.spec.open_dump(trace.network.graph).files

    def options() -> Iterator[str | None]:
        for info in side.spec.source.model.inputs:
            if (value := trace.network.graph.inputs.get(info.name)) is not None:
                file = files.get(info.name)
                is_plain = file and _is_plain(file, trace.stored(value), info.static_shape)
                yield f"{info.name}={file.path}" if file and is_plain else None

    found = list(options())
    return None if None in found else tuple(word for x in found if x for word in ("--input", x))


def _is_plain(file: DumpFile, x: Array, static_shape: object) -> bool:
    if isinstance(content := file.content(), bytes):
        is_raw = file.path.suffix.lower() in RAW_SUFFIXES
        return is_raw and static_shape == x.shape and content == x.tobytes()
    return file.member is None and content.dtype == x.dtype and np.array_equal(content, x)
