"""Networks and faults that were written apart from the rules that must find them."""

from collections import Counter

import pytest

from tests.tools.diagnose.twins.trial import judged


@pytest.mark.parametrize("seed", range(8))
def test_a_random_network(seed):
    mistakes, story = judged(seed)
    assert set(mistakes) <= ({"unnamed"} if "split convolutions" in story else set()), story


@pytest.mark.slow
def test_many_random_networks():
    """A split convolution, or a dump of a few values, may leave a cause unnamed."""
    tally = Counter(mistake for seed in range(8, 308) for mistake in judged(seed)[0])
    assert not tally["alarm"] and not tally["wrong"] and tally.total() <= 15
