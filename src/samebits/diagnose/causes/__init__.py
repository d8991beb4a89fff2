"""The table of causes, and the search for those that reproduce a trial's target."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass, replace

from samebits.diagnose.causes import arithmetic, bias, geometry, quantization
from samebits.diagnose.causes.suspect import Cause, Suspect
from samebits.diagnose.segments import Segment, Step
from samebits.diagnose.trials import MISFITS, Trial

# Of two causes that reproduce the values equally well, the earlier is the more specific.
CAUSES = (
    Cause("bias-missing", bias.missing, "Carry the bias over to this layer."),
    Cause(
        "bias-type",
        bias.wrong_type,
        "Store the bias as int32: round(bias / (input scale × weight scale)). "
        "`samebits check MODEL --fix -o OUT` does that.",
    ),
    Cause(
        "bias-after-requantize",
        bias.after_requantize,
        "Add the bias to the int32 accumulator, before the result is scaled and clamped.",
    ),
    Cause(
        "bias-scale",
        bias.wrong_scale,
        "Quantise the bias with input scale × weight scale. Where it declares its true scale, "
        "`samebits check MODEL --fix -o OUT` does that.",
    ),
    Cause("bias-permuted", bias.permuted, "Keep the bias in the order of the output channels."),
    Cause(
        "per-channel",
        quantization.per_channel,
        "Keep one weight scale for each output channel, or quantise the weights again for one.",
    ),
    Cause(
        "zero-point",
        quantization.zero_point,
        "Carry the zero point over, and subtract it once. TFLite's int8 kernels take the weights' "
        "to be 0, so such weights must be quantised again.",
    ),
    Cause(
        "flatten-order",
        geometry.flatten_order,
        "Transpose before flattening, or reorder the columns of the weights to match.",
    ),
    Cause("channel-order", geometry.channel_order, "Use one order of channels on both sides."),
    Cause("input-layout", geometry.input_layout, "Transpose the input: a reshape moves nothing."),
    Cause(
        "weight-layout",
        geometry.weight_layout,
        "Transpose the weights. ONNX has OIHW; TFLite has OHWI, and 1HWO for a depthwise layer.",
    ),
    Cause(
        "padding",
        geometry.padding,
        "Pad explicitly before the layer. TFLite's SAME puts the odd row and column last.",
    ),
    Cause(
        "activation", quantization.activation, "Give the layer the same activation on both sides."
    ),
    Cause("axis", geometry.axis, "Renumber the axis for the layout that the tensor has here."),
    Cause(
        "resize-mode",
        geometry.resize_mode,
        "Match the sampling, and align_corners and half_pixel_centers, to the original's mode.",
    ),
    Cause(
        "pair-saturation",
        arithmetic.pair_saturation,
        "Set ONNX Runtime's session option session.x64quantprecision to 1, or quantise the "
        "weights to 7 bits (reduce_range).",
    ),
    Cause(
        "gate-saturation",
        arithmetic.gate_saturation,
        "Validate the model on the device's runtime, or train it with smaller recurrent weights.",
    ),
    Cause("fp16", arithmetic.fp16, "Keep this layer in float32, or accept the precision."),
)
FIXES = {cause.name: cause.fix for cause in CAUSES}

MAX_FAULTS = 3  # in one segment
_LEADS = 3  # partial explanations that are followed up
_MAX_SUSPECTS = 12  # a longer segment needs more observed tensors, not more guesses
_AS_GOOD = 0.03  # of the tolerance: scores this close differ only by noise
_FITTING = 0.1  # of the tolerance: what a number that was fitted to the values gains from noise
_PROGRESS = 0.95  # of the score, which a partial explanation must get below


@dataclass(frozen=True)
class Charge:
    cause: Cause
    step: Step
    claim: str


@dataclass(frozen=True)
class Explanation:
    """`segment` has every charge applied, and misses the target by `score`."""

    charges: tuple[Charge, ...]
    segment: Segment
    score: float
    matches: bool = False
    fitted: bool = False


def _extensions(trial: Trial, lead: Explanation, causes: tuple[Cause, ...]) -> list[Explanation]:
    found = []
    used = {(charge.cause, charge.step.node) for charge in lead.charges}
    suspects = [Suspect(trial, lead.segment, step) for step in lead.segment.steps]
    for cause, suspect in itertools.product(causes, suspects):
        if (cause, suspect.step.node) in used:
            continue
        with contextlib.suppress(*MISFITS):
            for claim, segment, fitted in cause.rule(suspect):
                if fitted and lead.fitted:  # enough free numbers would fit anything
                    continue
                fitted = fitted or lead.fitted
                matches, score = trial.score(segment)
                charges = (*lead.charges, Charge(cause, suspect.step, claim))
                found.append(
                    Explanation(charges, segment, score + _FITTING * fitted, matches, fitted)
                )
    return found


def explain(trial: Trial, only: str | None = None, most: int = MAX_FAULTS) -> Explanation | None:
    """The fewest faults that make the segment reproduce its target, if any in the table do."""
    if sum(not step.is_view for step in trial.segment.steps) > _MAX_SUSPECTS:
        return None
    causes = tuple(cause for cause in CAUSES if only in (None, cause.name))
    start = Explanation((), trial.segment, trial.score()[1])
    leads = [start]
    for _ in range(most):
        found = [
            longer
            for lead in leads
            for longer in _extensions(trial, lead, causes)
            if longer.matches or longer.score < _PROGRESS * lead.score
        ]
        if matching := [explanation for explanation in found if explanation.matches]:
            best = min(explanation.score for explanation in matching)
            chosen = next(x for x in matching if x.score <= best + _AS_GOOD)
            charges = sorted(
                chosen.charges, key=lambda x: (x.step.node.serial, CAUSES.index(x.cause))
            )
            return replace(chosen, charges=tuple(charges))
        by_causes: dict[frozenset[Cause], Explanation] = {}
        for explanation in sorted(found, key=lambda x: x.score):
            by_causes.setdefault(frozenset(x.cause for x in explanation.charges), explanation)
        leads = list(by_causes.values())[:_LEADS]
    return None
