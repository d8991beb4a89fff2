"""The Fourier transform in real arithmetic, for formats that lack it or limit its size."""

from __future__ import annotations

from samebits import tosa
from samebits.ir import Value
from samebits.tosa.fourier import FftStage


def _even_and_odd(x: Value, stage: FftStage) -> list[Value]:
    outer, length, inner = stage
    pairs = tosa.reshape(x, (outer, length, 2, inner))
    halves = (tosa.slice_axis(pairs, 2, at, at + 1) for at in (0, 1))
    return [tosa.reshape(half, (outer, 1, length, inner)) for half in halves]


def fft_in_stages(op: tosa.Fft, real: Value, imaginary: Value) -> list[Value]:
    shape = real.shape
    for stage in op.stages(shape):
        cos, sin = (part[None, ..., None] for part in op.twiddles(stage.length))
        re, im = _even_and_odd(real, stage), _even_and_odd(imaginary, stage)
        real = tosa.fma(im[1], -sin, tosa.fma(re[1], cos, re[0]))
        imaginary = tosa.fma(im[1], cos, tosa.fma(re[1], sin, im[0]))
    return [tosa.reshape(part, shape) for part in (real, imaginary)]
