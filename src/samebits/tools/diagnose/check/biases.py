"""Biases that integer kernels will misread, and their repair."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from samebits.content import Content
from samebits.formats.stored import StoredBias
from samebits.ir import Array, kind_of
from samebits.loader import Source
from samebits.tools.diagnose.check.hazard import Hazard

_SAME_SCALE = 1e-3  # converters compute a bias's scale in several precisions
_NOTICEABLE = 0.1  # of a quantisation step of the output
_FLOAT_BITS = 1 << 28  # any float32 larger than 1e-28, read as an int32, is larger than this
_PLAUSIBLE_STEPS = 1 << 16  # no real bias is larger than this many quantisation steps of the output

_WRONG_TYPE = (
    "A quantised layer has a bias that is not int32. LiteRT refuses the model, and TFLite Micro "
    "runs it and reads the bias's bytes as integers."
)
_FLOAT_BYTES = "The int32 bias holds the bits of float32 numbers, which swamp every output."
_WRONG_SCALE = (
    "The bias declares a scale other than input scale × weight scale. Integer kernels ignore what "
    "it declares: all of TFLite's, and those of ONNX Runtime that it fuses."
)


@dataclass(frozen=True)
class BiasHazard:
    """`integers` is the bias as it should be stored, or None if that does not fit its type."""

    hazard: Hazard
    bias: StoredBias
    integers: Array | None


def _holds_floats(bias: StoredBias) -> bool:
    nonzero = bias.stored[(bias.stored != 0) & (bias.stored != np.iinfo(np.int32).min)]
    if not nonzero.size or np.any(abs(nonzero.astype(np.int64)) < _FLOAT_BITS):
        return False
    floats = abs(nonzero.view(np.float32))
    return bool(
        np.all(floats < _PLAUSIBLE_STEPS * bias.output_scale)
        and floats.max() > bias.accumulator_scales.min()
    )


def _diagnose(bias: StoredBias) -> tuple[str, str, str, Array] | None:
    """The cause, its explanation and detail, and the dequantised bias that was intended."""
    stored = bias.stored
    if kind_of(stored.dtype) == "f":
        return "bias-type", _WRONG_TYPE, f"{stored.dtype}", stored.astype(np.float64)
    intended = stored * (bias.accumulator_scales if bias.declared is None else bias.declared)
    if stored.dtype != np.int32 and not (bias.wide and stored.dtype == np.int64):
        return "bias-type", _WRONG_TYPE, f"{stored.dtype}", intended
    if stored.dtype == np.int32 and _holds_floats(bias):
        return "bias-type", _FLOAT_BYTES, "", stored.view(np.float32).astype(np.float64)
    error = abs(intended - stored * bias.accumulator_scales)
    wrong = (error > _SAME_SCALE * abs(intended)) & (error > _NOTICEABLE * bias.output_scale)
    if not wrong.any():
        return None
    worst = int(np.argmax(error * wrong))
    ratio = intended[worst] / (stored * bias.accumulator_scales)[worst]
    size = (
        f", up to {error[worst] / bias.output_scale:.2g} output steps" if bias.output_scale else ""
    )
    return "bias-scale", _WRONG_SCALE, f"{ratio:.3g} times the product{size}", intended


def bias_hazards(source: Source) -> list[BiasHazard]:
    found = []
    for bias in source.model.stored_biases():
        if (diagnosis := _diagnose(bias)) is None:
            continue
        cause, explanation, detail, intended = diagnosis
        dtype = np.int64 if bias.wide and bias.stored.dtype != np.int32 else np.int32
        with np.errstate(all="ignore"):
            integers = np.rint(intended / bias.accumulator_scales)
        fits = bool(np.all(abs(integers) < np.iinfo(dtype).max))
        fix = (
            "`--fix -o OUT` stores it in steps of input scale × weight scale."
            if fits
            else "In the right steps it does not fit. Quantise again with larger weight scales."
        )
        hazard = Hazard(cause, bias.tensor, explanation, fix, detail, repairable=fits)
        found.append(BiasHazard(hazard, bias, integers.astype(dtype) if fits else None))
    return found


def repaired(source: Source, hazards: list[BiasHazard]) -> Content:
    integers = {found.bias: found.integers for found in hazards if found.integers is not None}
    return source.model.with_biases(integers)
