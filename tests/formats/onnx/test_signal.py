"""Long Fourier transforms, against NumPy's in float64."""

import tracemalloc

import numpy as np
import pytest

from samebits import Session, convert
from tests.formats.onnx.nodes import fixed, floats, node
from tests.support.checks import assert_same_bits


def run(case, backend="reference"):
    (y,) = Session(case.model, backend=backend).run(case.inputs).values()
    return y


def as_complex(x):
    return x.astype(float) @ np.array([1, 1j] if x.shape[-1] == 2 else [1])


def assert_close(found, expected):
    """Three FFTs of up to 17 stages each lose a few units in the last place of the largest bin."""
    assert found.shape[:-1] == expected.shape
    assert abs(as_complex(found) - expected).max() <= 2e-6 * abs(expected).max()


@pytest.mark.parametrize("length", [2049, 2731, 4099])  # the last two are prime
def test_a_long_transform_of_any_length(length):
    z, x = floats(2, length, 2), floats(2, length, 1)
    assert_close(run(node("DFT", z)), np.fft.fft(as_complex(z)))
    assert_close(run(node("DFT", z, inverse=1)), np.fft.ifft(as_complex(z)))
    assert_close(run(node("DFT", x, onesided=1)), np.fft.rfft(as_complex(x)))
    half = z[:, : length // 2 + 1]
    back = run(node("DFT", half, fixed(length), inverse=1, onesided=1))
    assert_close(back, np.fft.irfft(as_complex(half), length))


def test_long_frames():
    x, window = floats(1, 6000, 1), floats(2400)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), 2400, 1)[:, ::1200]
    assert_close(run(node("STFT", x, fixed(1200), fixed(window))), np.fft.rfft(frames * window))


def test_a_second_of_audio_needs_no_matrix():
    x = floats(1, 48_000, 1)
    tracemalloc.start()
    try:
        found = run(node("DFT", x, onesided=1))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_close(found, np.fft.rfft(as_complex(x)))
    assert peak < 100e6  # one matrix would take 4.6 GB


def test_a_transform_too_long_for_fft2d_is_exported_in_stages(tmp_path):
    x = floats(1, 5003, 1)
    case = node("DFT", x)
    report = convert(case.model, path := tmp_path / "dft.tosa")
    assert "FFT2D" not in report.operators
    (y,) = Session(path, backend="reference").run(case.inputs).values()
    assert_close(y, np.fft.fft(as_complex(x)))


@pytest.mark.slow
def test_compiled_code_gives_the_same_bits():
    case = node("DFT", floats(2, 2731, 2))
    assert_same_bits([run(case, "cpu")], [run(case)])
