"""The outputs of two undisturbed runs, which is all there is for a model that we cannot read."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from samebits.ir import Array
from samebits.tools.diagnose.capture.sides import Side
from samebits.tools.diagnose.causes.replay import FLOAT_AGREEMENT
from samebits.tools.diagnose.compare import differences as evidence
from samebits.tools.diagnose.graph.dequantized import step_of, to_real
from samebits.tools.diagnose.graph.input_mapping import tensor_type
from samebits.tools.diagnose.graph.layouts import Layout, interface_layouts
from samebits.tools.diagnose.report.diff_report import Error, Finding, OutputError

Partners = Mapping[str, tuple[str, Layout | None]]
"""For each output of A: B's, and how it is laid out."""


def floats_agree(error: Error) -> bool:
    return error.relative <= FLOAT_AGREEMENT or error.largest <= 1e-6


def _reals(side: Side) -> dict[str, tuple[Array, float]]:
    """Each output over all runs, with its step."""
    found = {}
    for info in side.subject.source.model.outputs:
        if side.outputs and info.name in side.outputs[0]:
            runs = [np.asarray(outputs[info.name]) for outputs in side.outputs]
            step = max(info.quantization.scales) if info.quantization else 0.0
            if side.network:
                step = step_of(side.network.graph.outputs[info.name])
            if info.quantization:
                runs = [to_real(y, tensor_type(info, y.shape)) for y in runs]
            found[info.name] = np.stack(runs), step
    return found


def _partners(a: Side, b: Side) -> Partners:
    """Without graphs to go by: the outputs of the same name, or else the next that fit."""
    mine, theirs = ({name: y.shape[1:] for name, (y, _) in _reals(x).items()} for x in (a, b))
    partners = {}
    for name in sorted(mine, key=lambda name: name not in theirs):
        for other in sorted(theirs, key=lambda other: other != name):
            if layouts := interface_layouts(mine[name], theirs[other]):
                partners[name] = other, layouts[0]
                del theirs[other]
                break
    return partners


def compare_outputs(
    a: Side, b: Side, partners: Partners | None
) -> tuple[list[OutputError], list[Finding]]:
    """The error of each pair of outputs, and a finding for each output that has no partner."""
    mine, theirs = _reals(a), _reals(b)
    declared = [[info.name for info in side.subject.source.model.outputs] for side in (a, b)]
    if partners is None and a.subject.source.content == b.subject.source.content:
        partners = {name: (name, None) for name in declared[0]}
    partners = _partners(a, b) if partners is None else partners
    errors = []
    for name in declared[0]:
        if name in mine and name in partners and partners[name][0] in theirs:
            other, layout = partners[name]
            (x, a_step), (y, b_step) = mine[name], theirs[other]
            runs = min(len(x), len(y))
            if layout and x[0].size == y[0].size == np.prod(layout.a_shape):
                y = np.stack([layout.inverse(run) for run in y])
            x, y = (z[:runs].reshape(runs, -1) for z in (x, y))
            errors.append(OutputError(name, other, evidence.measure(x, y, max(a_step, b_step))))
    if a.failure or b.failure:
        return errors, []
    paired = partners.keys(), {other for other, _ in partners.values()}
    lone = [
        Finding(
            "unknown",
            False,
            f"Output {name} of {letter} has no counterpart of its size in the other model.",
            "Compare the interfaces with `samebits inspect`.",
            a_tensor=name if letter == "A" else None,
            b_tensor=name if letter == "B" else None,
        )
        for letter, names, taken in zip("AB", declared, paired)
        for name in names
        if name not in taken
    ]
    return errors, lone
