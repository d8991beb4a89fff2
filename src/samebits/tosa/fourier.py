"""FFT2D and RFFT2D, as radix-2 stages along the rows and then along the columns."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from samebits.errors import require
from samebits.ir import Array, DType, Op, Shape, TensorType, Value, constant
from samebits.numerics import functions
from samebits.numerics.evaluate import compute
from samebits.numerics.scalar import Expr
from samebits.tosa.movement import slice_axis


class FftStage(NamedTuple):
    """Joins pairs of transforms of `length` into ones twice as long, in Stockham's order.

    It reads `[outer, length, 2, inner]` and writes `[outer, 2, length, inner]`.
    """

    outer: int
    length: int
    inner: int


def butterfly(
    even: Expr, first: Expr, first_weight: Expr, second: Expr, second_weight: Expr
) -> Expr:
    """The real or the imaginary part of `even + odd * twiddle`."""
    return second.muladd(second_weight, first.muladd(first_weight, even))


@functools.cache
def _half_turn(length: int) -> Array:
    """The cosines and sines of `length` evenly spaced angles in [0, pi)."""
    quarters = np.arange(length) * 2 / length
    # Both are computed as sines of at most pi / 2, so that the zeros are exact.
    angles = np.array([1 - quarters, 1 - abs(1 - quarters)]) * (math.pi / 2)
    return compute(functions.sin, angles).astype(np.float32)


@dataclass(frozen=True)
class Fft(Op):
    """The transform of `real[N, H, W]` and `imaginary[N, H, W]`. It is never normalised."""

    NAME: ClassVar = "FFT2D"
    inverse: bool = False

    def stages(self, shape: Shape) -> Iterator[FftStage]:
        for axis in (2, 1):
            outer = math.prod(shape[:axis])
            for level in range(shape[axis].bit_length() - 1):
                yield FftStage(outer, 1 << level, math.prod(shape[axis:]) >> level + 1)

    def twiddles(self, length: int) -> tuple[Array, Array]:
        """The real and imaginary parts of the roots of unity, as `[2, length]`."""
        cos, sin = _half_turn(length)
        sin = sin if self.inverse else -sin
        return np.array([cos, -cos], np.float32), np.array([sin, -sin], np.float32)

    def infer(self, real: TensorType, imaginary: TensorType) -> list[TensorType]:
        require(real == imaginary, "the real and the imaginary part must have one type")
        require(real.rank == 3 and real.dtype is DType.FLOAT32, "they must be float32 of rank 3")
        require(all(n.bit_count() == 1 for n in real.shape[1:]), "the sizes must be powers of two")
        return [real, imaginary]

    def evaluate(self, real: Array, imaginary: Array) -> list[Array]:
        shape = real.shape
        for outer, length, inner in self.stages(shape):
            cos, sin = (part[..., None] for part in self.twiddles(length))
            re, im = (
                np.moveaxis(x.reshape(outer, 1, length, 2, inner), 3, 0) for x in (real, imaginary)
            )
            real = compute(butterfly, re[0], re[1], cos, im[1], -sin)
            imaginary = compute(butterfly, im[0], re[1], sin, im[1], cos)
        return [real.reshape(shape), imaginary.reshape(shape)]


def real_fft(x: Value) -> list[Value]:
    """RFFT2D: the real and imaginary parts of the first `W / 2 + 1` columns of the transform."""
    parts = Fft().apply(x, constant(np.zeros(x.shape, x.dtype.numpy)))
    return [slice_axis(part, 2, 0, x.shape[2] // 2 + 1) for part in parts]
