"""Layers made of dot products: convolution, fully connected and batched matrix product."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import DType, TensorType, Value, constant
from samebits.layers.layer import Activated, quantization_of
from samebits.layers.scaling import activate, centred, scale_accumulator, scale_ratio
from samebits.numerics.profiles import Profile, Scaling
from samebits.tosa import Window


def zero_bias(x: Value, channels: int) -> Value:
    return constant(np.zeros(channels), x.dtype if x.dtype.is_float else DType.INT32)


def _zero_point(x: Value) -> int:
    return x.quantization.zero_point if x.quantization else 0


def _with_one_zero_point(weights: Value) -> tuple[Value, int]:
    """TOSA has one zero point for all weights, so several are subtracted in advance."""
    if weights.quantization and len(set(weights.quantization.zero_points)) > 1:
        return tosa.cast(centred(weights), DType.INT16), 0
    return tosa.annotate(weights, None), _zero_point(weights)


def convolve(x: Value, weights: Value, bias: Value, window: Window, groups: int = 1) -> Value:
    """The accumulator of a convolution, with the operands' zero points removed."""
    weights, weight_zp = _with_one_zero_point(weights)
    window, x = window.fitted(x, weights.shape[1:-1])
    bias = tosa.annotate(bias, None)
    if x.rank == 4 and 1 < groups == x.shape[3]:
        filters = tosa.reshape(weights, (groups, -1, *weights.shape[1:3]))
        depthwise = tosa.DepthwiseConv(window, _zero_point(x), weight_zp)
        return depthwise(x, tosa.transpose(filters, (2, 3, 0, 1)), bias)
    return tosa.Conv(window, _zero_point(x), weight_zp, groups)(x, weights, bias)


@dataclass(frozen=True)
class Linear(Activated):
    """A layer whose operands are an input, weights with output channels first, and a bias.

    A quantised bias is added to the accumulator as it is stored, whatever scale it declares.
    """

    def check_parameters(self, weights: TensorType, bias: TensorType) -> None:
        require(bias.shape == weights.shape[:1], "the bias must have one value for each channel")
        support(
            weights.quantization is None or weights.quantization.axis in (None, 0),
            "weight scales along an axis other than the output channels",
        )

    def check_filters(
        self, x: TensorType, weights: TensorType, bias: TensorType, groups: int
    ) -> None:
        require(x.rank == weights.rank >= 4, "the input and the weights must have equal rank")
        require(
            groups > 0
            and weights.shape[-1] * groups == x.shape[-1]
            and weights.shape[0] % groups == 0,
            f"the weights do not fit {x.shape[-1]} channels in {groups} group(s)",
        )
        self.check_parameters(weights, bias)

    def finish(self, profile: Profile, rule: Scaling, total: Value, x: Value, w: Value) -> Value:
        """The layer's result from its accumulator."""
        if self.output:
            scales = quantization_of(x).scale, quantization_of(w).scales, self.output.scale
            total = scale_accumulator(total, rule, scale_ratio(rule, *scales), self.stored)
        return activate(total, self.activation, self.output, profile)


@dataclass(frozen=True)
class Convolution(Linear):
    """`x[N, *spatial, C]` with `weights[O, *kernel, C / groups]`, over two or three axes."""

    window: Window = field(default_factory=Window)
    groups: int = 1

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType) -> TensorType:
        self.check_filters(x, weights, bias, self.groups)
        outputs, *kernel, _ = weights.shape
        sizes = self.window.output_sizes(x.shape[1:-1], kernel)
        return self.result((x.shape[0], *sizes, outputs), x, weights)

    def lower(self, profile: Profile, x: Value, weights: Value, bias: Value) -> Value:
        total = convolve(x, weights, bias, self.window, self.groups)
        return self.finish(profile, profile.convolution, total, x, weights)


@dataclass(frozen=True)
class FullyConnected(Linear):
    """`x[..., K]` with `weights[O, K]`. `asymmetric` concerns the hybrid form alone."""

    asymmetric: bool = False

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType) -> TensorType:
        require(weights.rank == 2 and x.shape[-1:] == weights.shape[1:], "the inner sizes differ")
        self.check_parameters(weights, bias)
        return self.result((*x.shape[:-1], weights.shape[0]), x, weights)

    def lower(self, profile: Profile, x: Value, weights: Value, bias: Value) -> Value:
        outputs, inputs = weights.shape
        pixels = tosa.reshape(x, (1, 1, math.prod(x.shape[:-1]), inputs))
        total = convolve(pixels, tosa.reshape(weights, (outputs, 1, 1, inputs)), bias, Window())
        y = self.finish(profile, profile.fully_connected, total, x, weights)
        return tosa.reshape(y, (*x.shape[:-1], outputs))


@dataclass(frozen=True)
class BatchMatMul(Activated):
    """`a[..., M, K] @ b[..., K, N]`. The leading axes have equal rank, and broadcast."""

    asymmetric: bool = False

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-2], "the inner sizes differ")
        batch = tosa.broadcast_shape(a.shape[:-2], b.shape[:-2])
        return self.result((*batch, a.shape[-2], b.shape[-1]), a, b)

    def lower(self, profile: Profile, a: Value, b: Value) -> Value:
        batch = tosa.broadcast_shape(a.shape[:-2], b.shape[:-2])
        stacks = (
            tosa.reshape(
                tosa.broadcast_to(x, batch + x.shape[-2:]), (math.prod(batch), *x.shape[-2:])
            )
            for x in (a, b)
        )
        y = tosa.MatMul(_zero_point(a), _zero_point(b))(*stacks)
        if self.output:
            rule = profile.fully_connected
            scales = quantization_of(a).scale, quantization_of(b).scale, self.output.scale
            y = scale_accumulator(y, rule, scale_ratio(rule, *scales), self.stored)
        y = activate(y, self.activation, self.output, profile)
        return tosa.reshape(y, batch + y.shape[1:])
