"""TFLite's SVDF: a filter over the features, then one over the past time steps in its state."""

from __future__ import annotations

from dataclasses import dataclass

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import DType, Quantization, TensorType, Value
from samebits.layers.layer import Activated, quantization_of
from samebits.layers.linear import FullyConnected, convolve, zero_bias
from samebits.layers.quantize import dequantize
from samebits.layers.scaling import activate, centred, scale_ratio, scaled
from samebits.numerics.profiles import Profile
from samebits.tosa import Window


@dataclass(frozen=True)
class Svdf(Activated):
    """Takes `x[B, I]`, `features[F, I]`, `times[F, M]`, `bias[F / rank]` and `state[B, F * M]`.

    Gives `y[B, F / rank]` and the next state. The integer kernels ignore `activation`.
    """

    rank: int
    asymmetric: bool = False

    def infer(
        self,
        x: TensorType,
        features: TensorType,
        times: TensorType,
        bias: TensorType,
        state: TensorType,
    ) -> list[TensorType]:
        require(x.rank == times.rank == 2, "the input and the time weights must be matrices")
        require(times.size and self.rank > 0, "it must have a filter and a memory")
        require(
            features.shape == (times.shape[0], x.shape[1])
            and (bias.rank, bias.size * self.rank) == (1, times.shape[0])
            and state.shape == (x.shape[0], times.size),
            "the shapes do not match",
        )
        if self.output:
            support(x.dtype is DType.INT8, f"{x.dtype} input")
        weights = (features, times) if self.output else ()
        return [self.result((x.shape[0], bias.size), x, state, *weights), state]

    def lower(
        self, profile: Profile, x: Value, features: Value, times: Value, bias: Value, state: Value
    ) -> list[Value]:
        batch, (filters, memory) = x.shape[0], times.shape
        zeros = zero_bias(x, filters)
        if self.output:
            rows, kernel = (tosa.reshape(v, (-1, 1, 1, x.shape[1])) for v in (x, features))
            total, q = convolve(rows, kernel, zeros, Window()), quantization_of(state)
            # The kernel saturates before it adds the zero point, and then wraps.
            newest = _scaled(profile, total, x, features, Quantization.of(q.dtype, q.scale))
            newest = tosa.add(newest, q.zero_point) if q.zero_point else newest
        else:
            newest = FullyConnected(self.asymmetric).lower(profile, x, features, zeros)
        older = tosa.slice_axis(tosa.reshape(state, (batch, filters, memory)), 2, 1, memory)
        newest = tosa.annotate(tosa.reshape(newest, (batch, filters, 1)), state.quantization)
        history = tosa.concat([older, newest], 2)

        if self.output:
            products = tosa.mul(centred(history), tosa.cast(times, DType.INT32))
        else:
            products = tosa.mul(history, dequantize(times) if times.quantization else times)
        total = tosa.Reduce("SUM", 2)(tosa.reshape(products, (batch, -1, self.rank * memory)))
        y = tosa.add(tosa.reshape(total, (batch, -1)), tosa.annotate(bias, None))
        if self.output:
            y = _scaled(profile, y, state, times, self.stored)
        else:
            y = activate(y, self.activation, None, profile)
        return [y, tosa.reshape(history, state.shape)]


def _scaled(profile: Profile, total: Value, a: Value, b: Value, output: Quantization) -> Value:
    scales = quantization_of(a).scale, quantization_of(b).scale, output.scale
    return scaled(total, profile.rescale, scale_ratio(profile.rescale, *scales), output)
