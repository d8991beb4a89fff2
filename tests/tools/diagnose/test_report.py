"""The figures in a report, and its text, JSON and page."""

import numpy as np
import pytest

from samebits.tools.diagnose.compare.differences import measure

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("a", "b", "snr", "cosine"),
    [
        ([3, 4], [3, 4.5], 20, 27 / 5 / 29.25**0.5),
        ([3, 4], [-3, -4], -6.0206, -1),
        ([3, 4], [3, 4], None, 1),
        ([3, 4], [0, 0], 0, None),
        ([0, 0], [3, 4], None, None),
        ([3, 4, NAN, -INF], [3, 4.5, NAN, -INF], 20, 27 / 5 / 29.25**0.5),
        ([3, 4, 1], [3, 4, NAN], None, None),
        ([3e30, 4e30], [3e30, 4.5e30], 20, 27 / 5 / 29.25**0.5),
        ([3, 4] * 50_000, [3, 4.5] * 50_000, 20, 27 / 5 / 29.25**0.5),
        ([], [], None, None),
    ],
)
def test_signal_to_noise_ratio_and_cosine(a, b, snr, cosine):
    error = measure(np.float32(a), np.float32(b))
    assert (error.snr, error.cosine) == pytest.approx((snr, cosine), abs=1e-4)


def test_the_last_bits_of_floats_are_not_counted():
    x = np.float32([1, 1.25, 1.5, 1.75])
    assert str(measure(x, np.nextafter(x, 2))) == "the values are up to 1.19e-07 apart"
    assert str(measure(x, x * [1, 1, 1, 0])) == "25% of the values differ, by up to 1.75"
