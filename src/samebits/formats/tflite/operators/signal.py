"""The Fourier transform of audio front ends, and the operators that make complex numbers real."""

from __future__ import annotations

from samebits import tosa
from samebits.errors import require
from samebits.formats.ops.operands import constant_integers
from samebits.formats.tflite.call import Call, Complex, reads
from samebits.ir import Value


@reads("RFFT2D")
def rfft_2d(call: Call, x: Value, lengths: Value) -> Complex:
    """The last two axes are first cut, or padded with zeros, to `lengths`."""
    require(x.rank >= 2 and lengths.shape == (2,), "it needs two axes and two lengths")
    sizes = constant_integers(lengths, "a transform's length")
    require(min(sizes) > 0, "the lengths must be positive")
    kept = tuple(map(min, sizes, x.shape[-2:]))
    planes = tosa.reshape(x, (-1, *x.shape[-2:]))
    planes = tosa.Slice((0, 0, 0), (planes.shape[0], *kept))(planes)
    planes = tosa.pad(planes, [(0, 0), *((0, size - n) for size, n in zip(sizes, kept))])
    return Complex(*(tosa.reshape(y, x.shape[:-2] + y.shape[1:]) for y in tosa.real_fft(planes)))


@reads("REAL")
def real(call: Call, z: Complex) -> Value:
    return z.real


@reads("IMAG")
def imaginary(call: Call, z: Complex) -> Value:
    return z.imaginary


@reads("COMPLEX_ABS")
def magnitude(call: Call, z: Complex) -> Value:
    return tosa.sqrt(tosa.fma(z.real, z.real, tosa.mul(z.imaginary, z.imaginary)))
