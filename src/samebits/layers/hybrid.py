"""TFLite's hybrid layers: 8-bit weights, and a float input that is quantised at run time."""

from __future__ import annotations

from typing import NamedTuple

from samebits import tosa
from samebits.ir import Array, DType, Shape, Value


class DynamicQuantization(NamedTuple):
    """Parameters that a run computes, as floats that broadcast against the tensor."""

    scale: Value
    inverse: Value
    zero_point: Value | None

    @staticmethod
    def over(x: Value, axes: Shape, asymmetric: bool) -> DynamicQuantization:
        """Parameters for the range of `x`, taken over `axes`."""
        if not asymmetric:
            largest = tosa.reduce("MAX", tosa.absolute(x), axes)
            largest = tosa.select(tosa.equal(largest, 0), 127, largest)
            return DynamicQuantization(tosa.divide(largest, 127), tosa.divide(127, largest), None)
        low = tosa.minimum(tosa.reduce("MIN", x, axes), 0)
        span = tosa.sub(tosa.maximum(tosa.reduce("MAX", x, axes), 0), low)
        span = tosa.select(tosa.equal(span, 0), 255, span)
        scale, offset = tosa.divide(span, 255), tosa.mul(tosa.divide(low, span), 255)
        return DynamicQuantization(
            scale, tosa.reciprocal(scale), tosa.round_away(tosa.sub(-128, offset))
        )

    def quantize(self, x: Value) -> Value:
        steps = tosa.mul(x, self.inverse)
        if self.zero_point is not None:
            steps = tosa.add(steps, self.zero_point)
        return tosa.cast(tosa.round_away(steps), DType.INT8)

    def dequantize(self, total: Value, weight_sums: Value, weight_scales: Array) -> Value:
        """The real value of dot products with the result of `quantize`."""
        if self.zero_point is not None:
            total = tosa.sub(total, tosa.mul(tosa.cast(self.zero_point, DType.INT32), weight_sums))
        return tosa.mul(tosa.cast(total, DType.FLOAT32), tosa.mul(self.scale, weight_scales))
