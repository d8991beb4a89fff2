"""Random graphs on emulated processors. `make targets` does the same for real models."""

import pytest

from samebits.ir import DType
from samebits.tools.compile.platforms import platform_named
from tests.support.checks import assert_same_bits
from tests.support.marks import skip_if_missing
from tests.tools.compile import samples, table
from tests.tools.compile.machines import usual_machines

DTYPES = DType.INT8, DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT8, DType.FLOAT16


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, 48, 6))
@pytest.mark.parametrize("target", ["linux-arm64", "wasm", "cortex-m4", "cortex-m55"])
def test_random_layers(target, first_seed):
    machines = usual_machines(target)
    skip_if_missing(machines[0].missing)
    group = [samples.random_layers(*case, chains=2) for case in enumerate(DTYPES, first_seed)]
    groups = [[sample] for sample in group] if target == "cortex-m55" else [group]  # for room
    for part in groups:
        for _, sample, result, size in table.run(machines, platform_named(target), part):
            assert_same_bits(result.outputs, sample.expected)
            assert result.passed_self_test
            assert size is None or 0 < result.stack <= size.stack


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
def test_table_of_costs(target, tmp_path, capsys):
    """Nothing else builds portable C for a Cortex-M and runs it."""
    machines = usual_machines(target)
    skip_if_missing(machines[0].missing)
    sample = samples.random_layers(1, DType.INT8, chains=2)
    assert table.show_costs(machines, [sample], None, tmp_path)
    assert sample.model.name in capsys.readouterr().out
