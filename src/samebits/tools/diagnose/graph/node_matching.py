"""The same step in two files, and whether its constants differ by more than their rounding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from samebits import layers
from samebits.ir import Array
from samebits.tools.diagnose.graph.dequantized import Constant, rms
from samebits.tools.diagnose.graph.subgraphs import Segment, Step

_ONE_ROUNDING = 0.004  # of the largest value: half a step of int8
_FEW_ROUNDINGS = 0.02  # as in the gain of a normalisation, which is made of several constants
_CORRECTION_SIGMAS = 4


def counterpart(step: Step, mine: Segment, theirs: Segment) -> Step | None:
    """The step of the other segment that does the same job."""

    def job(x: Step) -> object:
        return x.is_linear or (x.node.op.name, bool(x.constants))

    own = [x.node for x in mine.steps if job(x) == job(step)]
    others = [x for x in theirs.steps if job(x) == job(step)]
    return others[own.index(step.node)] if len(own) == len(others) else None


def same_numbers(a: Constant, b: Constant) -> bool:
    """Whether both could be roundings of the same real numbers."""
    if a.real.size != b.real.size or a.real.shape[:1] != b.real.shape[:1]:
        return False
    theirs, step = (
        np.broadcast_to(x, b.real.shape).reshape(a.real.shape) for x in (b.real, b.step)
    )
    slack = 0.501 * (a.step + step) + 1e-6 * (abs(a.real) + rms(a.real))
    if np.allclose(a.step, step, 1e-6, 0):
        slack = slack - a.step  # one grid gives one rounding
    return bool(np.all(abs(a.real - theirs) <= slack))


def equivalent_constants(
    mine: Segment, inputs: Sequence[Array], theirs: Segment
) -> Iterator[tuple[Step, int, Constant]]:
    """A step, an operand's position, and what quantising has made of it in the other segment."""
    rounds = not (mine.is_float and theirs.is_float)
    for step in mine.steps:
        if not step.constants or (twin := counterpart(step, mine, theirs)) is None:
            continue
        if step.is_linear:
            own, other = step.constants[1], twin.constants[1]
            if same_numbers(own, other) or (rounds and _are_near(own, other, _ONE_ROUNDING)):
                yield step, 1, other
                if _is_corrected_bias(step, twin, mine, inputs):
                    yield step, 2, twin.constants[2]
        elif rounds and isinstance(step.op, layers.Binary):
            ((at, own),), (other,) = step.constants.items(), twin.constants.values()
            if _are_near(own, other, _FEW_ROUNDINGS):
                yield step, at, other


def _is_corrected_bias(step: Step, twin: Step, segment: Segment, inputs: Sequence[Array]) -> bool:
    """Quantisers move a bias by what the rounding of the weights adds on average."""
    (weights, bias), (their_weights, their_bias) = (
        (x.constants[1], x.constants[2]) for x in (step, twin)
    )
    errors = weights.real - their_weights.real.reshape(weights.real.shape)
    if (
        not errors.any()
        or bias.real.shape != their_bias.real.shape
        or same_numbers(bias, their_bias)
    ):
        return False
    noise = np.linalg.norm(errors.reshape(len(errors), -1), axis=1)
    most = _CORRECTION_SIGMAS * noise * rms(segment.operand(step, inputs))
    return bool(np.all(abs(bias.real - their_bias.real) <= most + bias.step + their_bias.step))


def _are_near(a: Constant, b: Constant, share: float) -> bool:
    """Floats that were made from quantised numbers have been rounded, but declare no step."""
    if a.quantized or b.quantized or a.real.dtype.kind != "f" or a.real.size != b.real.size:
        return False
    apart = abs(a.real.ravel() - b.real.ravel())
    return bool(np.all(apart <= share * abs(a.real).max(initial=0)))
