"""Numerics profiles: which rule each quantised operator follows. `layers` spells the rules out."""

from dataclasses import dataclass
from typing import Literal

from samebits.errors import InputError

Scaling = Literal["double", "single", "fp32"]
"""How an accumulator is brought to the output's scale. docs/numerics.md gives the formulas."""

Family = Literal["tflite", "onnx"]
"""Whose algorithm an operator follows, where runtimes differ by more than one rounding."""


@dataclass(frozen=True)
class Profile:
    name: str
    legalize: bool  # whether a model first takes the form that the TFLite writer would give it
    convolution: Scaling
    fully_connected: Scaling
    mul: Scaling
    add: Family
    average_pool: Family
    mean: Family
    softmax: Family
    activation: Family
    quantize: Family
    requantize: Family
    resize: Family


MICRO = Profile(
    name="micro",
    legalize=True,
    convolution="double",
    fully_connected="double",
    mul="double",
    add="tflite",
    average_pool="tflite",
    mean="tflite",
    softmax="tflite",
    activation="tflite",
    quantize="tflite",
    requantize="tflite",
    resize="tflite",
)
ONNX = Profile(
    name="onnx",
    legalize=False,
    convolution="fp32",
    fully_connected="fp32",
    mul="fp32",
    add="onnx",
    average_pool="onnx",
    mean="onnx",
    softmax="onnx",
    activation="onnx",
    quantize="onnx",
    requantize="onnx",
    resize="onnx",
)
PROFILES = {profile.name: profile for profile in (MICRO, ONNX)}


def profile_named(name: str) -> Profile:
    if name not in PROFILES:
        raise InputError(
            f"there is no numerics profile {name!r}. Use one of {', '.join(PROFILES)}."
        )
    return PROFILES[name]
