"""Comparing the outputs of two ordinary runs. This works even if samebits cannot read a model."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from samebits.ir import Array
from samebits.tools.diagnose.capture.sides import ModelRun
from samebits.tools.diagnose.causes.replay import FLOAT_AGREEMENT
from samebits.tools.diagnose.compare.differences import measure
from samebits.tools.diagnose.graph.dequantized import dequantize, scale_of
from samebits.tools.diagnose.graph.input_mapping import tensor_type
from samebits.tools.diagnose.graph.layouts import LayoutMap, interface_layouts
from samebits.tools.diagnose.report.records import ErrorStats, Finding, OutputError

Partners = Mapping[str, tuple[str, LayoutMap | None]]
"""For each output of A, the name of B's output and the map between their layouts."""


def floats_agree(error: ErrorStats) -> bool:
    return error.relative <= FLOAT_AGREEMENT or error.largest <= 1e-6


def _outputs(side: ModelRun) -> dict[str, tuple[Array, float]]:
    """Each output, dequantised and stacked over all runs, with its scale."""
    found = {}
    for info in side.spec.source.model.outputs:
        if side.outputs and info.name in side.outputs[0]:
            runs = [np.asarray(outputs[info.name]) for outputs in side.outputs]
            scale = max(info.quantization.scales) if info.quantization else 0.0
            if side.network:
                scale = scale_of(side.network.graph.outputs[info.name])
            if info.quantization:
                runs = [dequantize(y, tensor_type(info, y.shape)) for y in runs]
            found[info.name] = np.stack(runs), scale
    return found


def _partners(a: ModelRun, b: ModelRun) -> Partners:
    """Pairs the outputs without an alignment: by name, or else the next whose size fits."""
    mine, theirs = ({name: y.shape[1:] for name, (y, _) in _outputs(x).items()} for x in (a, b))
    partners = {}
    for name in sorted(mine, key=lambda name: name not in theirs):
        for other in sorted(theirs, key=lambda other: other != name):
            if layouts := interface_layouts(mine[name], theirs[other]):
                partners[name] = other, layouts[0]
                del theirs[other]
                break
    return partners


def compare_outputs(
    a: ModelRun, b: ModelRun, partners: Partners | None
) -> tuple[list[OutputError], list[Finding]]:
    """The error of each pair of outputs, and a finding for each output that has no partner."""
    mine, theirs = _outputs(a), _outputs(b)
    declared = [[info.name for info in side.spec.source.model.outputs] for side in (a, b)]
    if partners is None and a.spec.source.content == b.spec.source.content:
        partners = {name: (name, None) for name in declared[0]}
    partners = _partners(a, b) if partners is None else partners
    errors = []
    for name in declared[0]:
        if name in mine and name in partners and partners[name][0] in theirs:
            other, layout = partners[name]
            (x, a_scale), (y, b_scale) = mine[name], theirs[other]
            runs = min(len(x), len(y))
            if layout and x[0].size == y[0].size == np.prod(layout.a_shape):
                y = np.stack([layout.inverse(run) for run in y])
            x, y = (z[:runs].reshape(runs, -1) for z in (x, y))
            errors.append(OutputError(name, other, measure(x, y, max(a_scale, b_scale))))
    if a.failure or b.failure:
        return errors, []
    paired = partners.keys(), {other for other, _ in partners.values()}
    lone, fix = [], "Compare the interfaces with `samebits inspect`."
    for letter, names, taken in zip("AB", declared, paired):
        for name in (name for name in names if name not in taken):
            text = f"Output {name} of {letter} has no counterpart of its size in the other model."
            a_name, b_name = (name, None) if letter == "A" else (None, name)
            lone.append(Finding("unknown", False, text, fix, a_tensor=a_name, b_tensor=b_name))
    return errors, lone
