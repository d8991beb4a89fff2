"""Libraries from the formats that no other test here compiles."""

import pytest

from samebits import Session
from tests.formats.stablehlo.exports import jax_modules, normal, run, serialized
from tests.support.requests import requested_models
from tests.tools.compile.test_ranges import built
from tests.tools.compile.test_state import answers, line

pytestmark = pytest.mark.slow


def check_library(content, shapes, lengths, folder):
    (path := folder / "model").write_bytes(content)
    app, session = built(requested_models([path], shapes), "steps.c", folder), Session(path)
    inputs = [normal(n, 8) for n in lengths]
    expected = [run(session, x)[0].tobytes().hex() for x in inputs]
    assert answers([app], ["test", *(line({"x": x}) for x in inputs)], folder) == expected


@pytest.mark.parametrize(("shapes", "lengths"), [([], [3]), (["input=2..9x8"], [2, 9, 5])])
def test_a_pt2(shapes, lengths, tmp_path):
    from tests.formats.pytorch.programs import exported, randn, torch

    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Softmax(0))
    free = ({0: torch.export.Dim("length")},) if shapes else None
    check_library(exported(layers, randn(3, 8), dynamic_shapes=free), shapes, lengths, tmp_path)


def test_stablehlo(tmp_path):
    jax, *_ = jax_modules()
    content = serialized(lambda x: jax.nn.softmax(x @ normal(8, 5)), normal(3, 8))
    check_library(content, [], [3], tmp_path)
