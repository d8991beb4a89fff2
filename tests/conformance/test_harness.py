"""A few official tests, and proof that the harness can fail."""

import numpy as np
import pytest

from samebits.errors import UnsupportedError
from tests.conformance import run
from tests.conformance.judge import conforms, describe


@pytest.fixture(scope="module")
def tests(tmp_path_factory):
    pytest.importorskip("tosa_tools")
    from tests.conformance.generate import generate

    root = tmp_path_factory.mktemp("conformance")
    generate(root, seed=1, per_op=1, ops=["clz", "sigmoid", "variable"])
    return sorted(file.parent for file in root.glob("*/*/desc.json"))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_sample_passes(tests, backend):
    assert {describe(test)["expected_failure"] for test in tests} == {False, True}
    assert run.failures(tests, backend) == {}


def test_wrong_outputs_fail(tests):
    for test in run.sample(tests, len(tests), seed=0):
        (outputs,) = run.run_together([run.load(test)], "reference")
        assert not conforms(
            test, {name: np.asarray(y + y.dtype.type(1)) for name, y in outputs.items()}
        )


def test_an_invalid_graph_fails_unless_it_is_refused_as_invalid(tests, monkeypatch):
    def unsupported(test):
        raise UnsupportedError("anything")

    monkeypatch.setattr(run, "load", unsupported)
    assert len(run.failures(tests, "reference")) == len(tests)
