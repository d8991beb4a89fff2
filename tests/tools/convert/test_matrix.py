"""Every model of the corpus to every format, and the integer ones to ONNX and back.

`make conversions` runs it.
"""

import numpy as np
import pytest

from samebits import SamebitsError, convert
from samebits.inputs.files import random_inputs
from samebits.runners import RUNNERS, Job, RunFailure, execute, tosa_tools
from tests.support import corpus
from tests.support.checks import assert_same_bits

pytestmark = pytest.mark.slow

MODELS = {path.stem: path for path in sorted(corpus.SHARED.glob("models/[ot]*/*"))}
CASES = {path.parent.name: path for path in sorted(corpus.SHARED.glob("cases/*/model.*"))}
SOURCES = MODELS | CASES or {"absent": None}
FROZEN = {"gqa-shared-cache": "total"}  # an input whose value decides a shape
REFUSED = {
    ("gqa-shared-cache", ".tosa"): "an empty input, which TOSA does not allow",
    ("int64-divide", ".tosa"): "beyond int32",
    ("integer-divisor-input", ".tosa"): "may not fit TOSA's int32",
    ("masked-assignment", ".tosa"): "shape depends on the data",
    # These two formats could hold it, but the model has no single graph.
    ("masked-assignment", ".onnx"): "shape depends on the data",
    ("masked-assignment", ".tflite"): "shape depends on the data",
}


def options(name):
    if name in MODELS:
        return {"shapes": corpus.SHAPES.get(name), "constants": corpus.CONSTANTS.get(name)}
    inputs = dict(np.load(corpus.shared("cases") / name / "input.npz"))
    constants = {FROZEN[name]: inputs.pop(FROZEN[name])} if name in FROZEN else None
    return {"inputs": inputs, "constants": constants}


@pytest.mark.parametrize("suffix", [".onnx", ".tflite", ".tosa"])
@pytest.mark.parametrize("name", SOURCES)
def test_it_converts_and_is_verified_in_an_outside_runtime(name, suffix, tmp_path):
    given, path = options(name), tmp_path / f"out{suffix}"
    if suffix == ".tosa" and not tosa_tools.is_installed():
        pytest.skip("Arm's reference model is not installed")
    if reason := REFUSED.get((name, suffix)):
        with pytest.raises(SamebitsError, match=reason):
            convert(SOURCES[name], path, **given)
    else:
        assert convert(SOURCES[name], path, **given).verification.comparisons


INTEGER = [x for x, path in MODELS.items() if path.suffix == ".tflite" and "int" in x]


@pytest.mark.parametrize("name", INTEGER or ["absent"])
def test_an_integer_model_comes_back_from_onnx_with_the_same_bytes(name, tmp_path):
    """With state, the first run is compared, since the state comes back as inputs and outputs."""
    original = corpus.model(name)
    there = convert(original, tmp_path / "there.onnx")
    convert(tmp_path / "there.onnx", back := tmp_path / "back.tflite")
    state = {pair.input: pair.initial for pair in there.state}
    own = [info for info in there.inputs if info.name not in state]
    runs, compared = [random_inputs(own, seed) for seed in range(1 if state else 3)], 0
    for runner in (RUNNERS[each] for each in ("litert", "litert-ref", "micro")):
        if runner.name == "micro" and compared:  # one model runs only there
            break
        if isinstance(expected := execute(runner, Job(original.read_bytes()), runs), RunFailure):
            continue
        found = execute(runner, Job(back.read_bytes()), [inputs | state for inputs in runs])
        for a, b in zip(found, expected, strict=True):
            assert_same_bits(a.outputs[: len(b.outputs)], b.outputs)
            compared += 1
    assert compared
