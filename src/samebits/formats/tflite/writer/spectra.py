"""The Fourier transform, in real arithmetic that every runtime has."""

from __future__ import annotations

from samebits import tosa
from samebits.formats.tflite.writer.builtin import writes
from samebits.formats.writing.fft import fft_in_stages
from samebits.ir import Value


@writes(tosa.Fft)
def fft(op: tosa.Fft, y: Value, real: Value, imaginary: Value) -> list[Value]:
    return fft_in_stages(op, real, imaginary)
