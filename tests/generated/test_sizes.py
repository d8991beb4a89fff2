"""A quick, seeded slice of `make generated-sizes`."""

import pytest

from samebits.backends.native import host_isas
from tests.generated.sizes import check_model

SLOW = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 40))


@pytest.mark.parametrize("seed", [16, 17, 19, *SLOW])
def test_one_program_gives_the_same_bytes_at_many_sizes(seed):
    isas = host_isas()
    tally = check_model(seed, isas[seed % len(isas)], count=14, most_programs=1)
    assert seed >= 20 or tally["sizes"] >= 6
