"""A quick, seeded slice of `make generated-sizes`."""

import pytest

from samebits.backends.native import host_isas
from tests.generated.sizes import check_model

SLOW = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 30))


@pytest.mark.parametrize("seed", [1, 10, *SLOW])
def test_a_few_programs_give_the_same_bytes_at_many_sizes(seed):
    isas = host_isas()
    tally = check_model(seed, isas[seed % len(isas)], count=12)
    assert tally["sizes"] + tally["refused"] == 12
    assert seed >= 20 or tally["sizes"] >= 3 * tally["programs"] > 0
