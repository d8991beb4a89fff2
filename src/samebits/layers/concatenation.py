"""The change of scale that TFLite's CONCATENATION makes to an operand."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from samebits import tosa
from samebits.ir import DType, Quantization, TensorType, Value
from samebits.layers.layer import quantization_of
from samebits.layers.quantize import QuantizationChange, quantize
from samebits.layers.scaling import uint8_offset
from samebits.numerics.profiles import MICRO, Profile


@dataclass(frozen=True)
class ConcatenationOperand(QuantizationChange):
    """`Requantize` as a float32 multiply and add on the stored value, with ties away from zero."""

    def infer(self, x: TensorType) -> TensorType:
        return self.result(x.shape, x)

    def lower(self, profile: Profile, x: Value) -> Value:
        assert self.output is not None
        before, lift = quantization_of(x), uint8_offset(self.output)
        ratio = np.float32(before.scale) * (np.float32(1) / np.float32(self.output.scale))
        offset = np.float32(-before.zero_point - lift) * ratio
        unit = Quantization.of(self.stored.dtype, 1, self.stored.zero_point)

        def convert(q: Value) -> Value:
            raw = tosa.add(tosa.cast(q, DType.FLOAT32), lift)
            return quantize(tosa.add(tosa.mul(raw, ratio), offset), unit, MICRO)

        return tosa.tabulated(convert, x)
