"""A second implementation gives the same bytes, and sees no race, stray access or split barrier."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.gpu.devices import CANDIDATES
from tests.support import corpus
from tests.support.marks import slow_except
from tests.support.paths import ROOT

DRIVER = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
SMALL_MODELS = [
    *("micro_speech_int8", "mnist_opset8", "mnist_dynamic_uint8", "mnist_lstm_int8", "ad_int8"),
    *("mnist_lstm_float", "kws_int8"),
]


def assert_clean(what, folder, candidate=0):
    if not DRIVER.exists():
        pytest.skip("Oclgrind is not installed")
    (folder / "oclgrind.icd").write_text(str(DRIVER))
    root = ROOT
    settings = {
        "OCL_ICD_VENDORS": str(folder),
        "SAMEBITS_GPU": "Oclgrind",
        "OCLGRIND_LOCAL_MEM_SIZE": "65536",
        "PYTHONPATH": str(root / "src"),
    }
    checks = dict.fromkeys(
        ["OCLGRIND_DATA_RACES", "OCLGRIND_UNIFORM_WRITES", "OCLGRIND_CHECK_API"], "1"
    )
    # Its optimiser makes instructions that its interpreter lacks, and would drop unused loads.
    checks["OCLGRIND_BUILD_OPTIONS"] = "-cl-opt-disable"
    command = [sys.executable, "-m", "tests.backends.gpu.oclgrind", str(what), str(candidate)]
    done = subprocess.run(
        command, cwd=root, env=os.environ | settings | checks, capture_output=True, text=True
    )
    assert done.stderr == ""
    assert done.stdout.splitlines() == ["Oclgrind Simulator gpu"] * 2


@pytest.mark.parametrize("seed", slow_except([0], range(12)))
def test_random_graphs(seed, tmp_path):
    assert_clean(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("candidate", CANDIDATES)
@pytest.mark.parametrize("case", ["products", "attention", "long attention"])
def test_candidates(case, candidate, tmp_path):
    assert_clean(case, tmp_path, candidate)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_MODELS)
def test_small_models(name, tmp_path):
    assert_clean(corpus.model(name), tmp_path)
