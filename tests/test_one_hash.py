"""Each machine in the README's table gives the hashes that the table shows."""

import re

import pytest

from samebits.backends.native import host_isas
from samebits.cli.demo.model import keyword_model
from samebits.numerics.hashing import tensor_hash
from tests.support import corpus
from tests.support.command import samebits
from tests.support.paths import ROOT
from tests.tools.compile import table
from tests.tools.compile.machines import MACHINES, platform_for

ROW = re.compile(r"^\| (.*) \| `([0-9a-f]{16})` \| `([0-9a-f]{16})` \|$", re.M)
SHOWN = {row[0]: row[1:] for row in ROW.findall((ROOT / "README.md").read_text())}
# A back end, an instruction set of the host, or a machine that runs a compiled library.
RUNS_ON = {
    "NumPy": "reference",
    "x86 with AVX2": "avx2",
    "x86 with AVX-512": "avx512vnni",
    "OpenCL, on PoCL": "gpu",
    "Android on Arm64, emulated": "android-arm64",
    "Cortex-M4, emulated": "cortex-m4",
    "WebAssembly, in Node": "wasm",
}


def hash_of_run(model, *options):
    return samebits("run", model, *options, "--json").json["outputs"][0]["hash"]


def hash_of_library(model, machine):
    if machine.missing:
        pytest.skip(f"needs {machine.missing}")
    ((_, _, result, _),) = table.run([machine], platform_for([machine]), [table.from_file(model)])
    return tensor_hash(result.outputs[0])


def test_every_row_is_checked():
    assert SHOWN.keys() == RUNS_ON.keys()


@pytest.mark.parametrize("column", [0, 1], ids=["keywords", "resnet8_float"])
@pytest.mark.parametrize(
    "row", [pytest.param(x, marks=[pytest.mark.slow] * (x != "NumPy")) for x in RUNS_ON]
)
def test_hash(row, column, tmp_path, monkeypatch, request):
    (tmp_path / "keywords.onnx").write_bytes(keyword_model())
    model = corpus.model("resnet8_float") if column else tmp_path / "keywords.onnx"
    match RUNS_ON[row]:
        case "reference":
            found = hash_of_run(model, "--backend", "reference")
        case "gpu":
            request.getfixturevalue("pocl")
            found = hash_of_run(model, "--backend", "gpu")
        case name if name in MACHINES:
            found = hash_of_library(model, MACHINES[name])
        case isa:
            if isa not in [x.name for x in host_isas()]:
                pytest.skip(f"needs a processor with {isa}")
            monkeypatch.setenv("SAMEBITS_ISA", isa)
            found = hash_of_run(model)
    assert found == SHOWN[row][column]
