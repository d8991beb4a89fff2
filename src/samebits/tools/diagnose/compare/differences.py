"""Measuring a difference, and setting two layers side by side."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from samebits.ir import Array, Graph
from samebits.layers import UNBOUNDED
from samebits.tools.diagnose.causes.replay import distance, reach
from samebits.tools.diagnose.graph.dequantized import Constant
from samebits.tools.diagnose.graph.node_matching import counterpart, same_numbers
from samebits.tools.diagnose.graph.subgraphs import Segment, Step
from samebits.tools.diagnose.report.diff_report import Error
from samebits.tosa import Window

_SHOWN = 4
_MAX_CHANNELS = 2048


def measure(found: Array, expected: Array, step: float = 0.0) -> Error:
    if found.shape != expected.shape:
        return Error(1.0, np.inf, np.inf)
    if found.dtype == bool or expected.dtype == bool:
        found, expected = found.astype(np.int8), expected.astype(np.int8)
    apart = distance(found, expected)
    largest = float(apart.max(initial=0))
    # Two scales that a converter computed separately may differ in the last bit.
    differing = float(np.mean(apart > step / 1000)) if apart.size else 0.0
    scale = reach(found) or reach(expected) or 1
    return Error(differing, largest, largest / scale, largest / step if step else None)


def channel_errors(found: Array, expected: Array) -> tuple[float, ...]:
    if found.shape != expected.shape or not found.ndim or found.shape[-1] > _MAX_CHANNELS:
        return ()
    apart = distance(found.astype(np.float32), expected.astype(np.float32))
    return tuple(apart.reshape(-1, found.shape[-1]).max(axis=0, initial=0).tolist())


def _first(numbers: Array) -> str:
    flat = np.ravel(numbers)
    shown = (f"{x:.4g}" if flat.dtype.kind == "f" else str(x) for x in flat[:_SHOWN])
    return ", ".join(shown) + ", ..." * (flat.size > _SHOWN)


def _constant_rows(name: str, constant: Constant) -> Iterator[tuple[str, str]]:
    origin = constant.origin
    yield name, f"{origin.dtype}{list(constant.real.shape)}"
    yield f"{name}: values", _first(constant.real)
    if origin.quantization:
        if origin.data is not None:
            yield f"{name}: stored", _first(origin.data)
        yield f"{name}: scales", _first(np.array(origin.quantization.scales))
        yield f"{name}: zero points", _first(np.unique(origin.quantization.zero_points))


def _rows(segment: Segment, step: Step) -> Iterator[tuple[str, str]]:
    yield "operators", ", ".join(other.op.name for other in segment.steps if not other.is_view)
    yield "input", str(step.node.inputs[0].type)
    yield "output", str(step.node.outputs[0].type)
    yield "clamp", "none" if (clamp := step.clamp(False)) == UNBOUNDED else str(clamp)
    for attribute in fields(step.op):
        value = getattr(step.op, attribute.name)
        if isinstance(value, Window):
            yield from ((part.name, str(getattr(value, part.name))) for part in fields(value))
        elif attribute.name not in ("output", "activation"):
            if not isinstance(value, Graph | np.ndarray):
                yield attribute.name.replace("_", " "), str(value)
    names = {1: "weights", 2: "bias"} if step.is_linear else {}
    for at, constant in step.constants.items():
        yield from _constant_rows(names.get(at, f"operand {at}"), constant)


def side_by_side(
    a: Segment, a_step: Step | None, b: Segment, b_step: Step | None
) -> tuple[tuple[str, str, str], ...]:
    mine, theirs = (dict(_rows(x, step)) if step else {} for x, step in ((a, a_step), (b, b_step)))
    return tuple((name, mine.get(name, ""), theirs.get(name, "")) for name in mine | theirs)


def _other_constants(mine: Step, theirs: Step) -> list[str]:
    names = {1: "the weights", 2: "the bias"} if mine.is_linear else {}
    return [
        names.get(at, f"constant operand {at}")
        for at, constant in mine.constants.items()
        if at not in theirs.constants or not same_numbers(constant, theirs.constants[at])
    ]


def _other_attributes(a: Segment, mine: Step, b: Segment, theirs: Step) -> list[str]:
    skipped = ("operators", "input", "output", "weights", "bias", "operand")
    return [
        f"the {name} ({x} against {y})"
        for name, x, y in side_by_side(a, mine, b, theirs)
        if x != y and not name.startswith(skipped)
    ]


def differences(a: Segment, b: Segment) -> tuple[Step | None, list[str]]:
    """The first step of `a` that differs from its counterpart, as far as reading shows, and how."""
    working = [[x for x in segment.steps if x.computes] for segment in (a, b)]
    names = [", ".join(step.op.name for step in steps) or "none" for steps in working]
    found = ["the operators ({} against {})".format(*names)] * (names[0] != names[1])
    for mine in working[0]:
        if (theirs := counterpart(mine, a, b)) is None:
            if mine.is_anchor:
                return mine, found
        elif own := _other_attributes(a, mine, b, theirs) + _other_constants(mine, theirs):
            return mine, found + own
    return a.main, found + ["the output's size"] * (a.output.type.size != b.output.type.size)
