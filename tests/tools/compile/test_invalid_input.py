"""Inputs that fail one of the model's checks, in a compiled library."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from samebits import tosa
from samebits.formats.ops import checks
from samebits.ir import DType, Graph, TensorType, Value
from samebits.tools.compile.package import write_package
from samebits.tools.compile.platforms import platform_named
from tests.support.checked_models import accumulator, i32, i64
from tests.support.checks import assert_same_bits
from tests.support.marks import skip_if_missing
from tests.support.requests import requested_models
from tests.support.tflite_models import op, tensor, tflite_model
from tests.tools.compile import table
from tests.tools.compile.building import (
    MEMORY_SANITIZERS,
    STRICT,
    compile_sources,
    tool,
    write_sources,
)
from tests.tools.compile.machines import MACHINES, PROGRAMS, execute
from tests.tools.compile.samples import Sample


@pytest.fixture(scope="module")
def sample():
    return Sample.of_graph("accumulator", accumulator(), [i64(1), i32(2)])


def built(program, folder, work, *flags):
    sources = f"-I{folder}/include", program
    execute(tool("cc"), "-std=c99", *STRICT, *sources, *flags, "-lm", "-ldl", "-o", work / "app")
    return work / "app"


def test_the_c_api_gives_a_status_the_node_and_the_value(sample, tmp_path):
    folder = write_sources(
        [sample.model], platform_named("host").up_to("generic"), tmp_path / "sources"
    )
    objects = compile_sources("cc", folder, tmp_path, *MEMORY_SANITIZERS)
    execute(built(PROGRAMS / "invalid_input.c", folder, tmp_path, *objects, *MEMORY_SANITIZERS))


def test_cortex_m_refuses_tensors_that_were_overwritten(sample, tmp_path):
    """Its memory plan, with the portable kernels so that the sanitisers can watch."""
    platform = replace(platform_named("cortex-m4"), isas=platform_named("c").isas)
    folder = write_sources([sample.model], platform, tmp_path / "sources")
    objects = compile_sources("cc", folder, tmp_path, *MEMORY_SANITIZERS)
    execute(built(PROGRAMS / "overwritten.c", folder, tmp_path, *objects, *MEMORY_SANITIZERS))


@pytest.mark.usefixtures("device")
def test_so_does_the_gpu_delegate(sample, tmp_path):
    write_package(
        [sample.model], platform_named("host").up_to("generic"), "net", tmp_path, gpu=True
    )
    flags = "-DWITH_GPU", tmp_path / "lib/libnet.a"
    execute(built(PROGRAMS / "invalid_input.c", tmp_path, tmp_path, *flags))


def test_the_tflite_api_and_the_example_report_it(tmp_path):
    ids, y = tensor("int32", [1]), tensor("float32", [1], name="%s row")
    (model := tmp_path / "model.tflite").write_bytes(
        tflite_model(op("GATHER", [[1.0, 2.0], ids], y))
    )
    folder = write_sources(requested_models([model]), platform_named("c"), tmp_path / "sources")
    objects, files = compile_sources("cc", folder, tmp_path), (tmp_path / "in", tmp_path / "out")
    files[0].write_bytes(i32(-7).tobytes())
    for program, first in ((PROGRAMS / "tflite_app.c", [model]), (folder / "examples/main.c", [])):
        command = built(program, folder, tmp_path, *objects), *first, *files
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 1
        assert "node '%s row' got -7, but an index must be from 0 to 1" in done.stderr


_SCRIPT = """
import { readFileSync } from "node:fs";
import { load } from "./lib/samebits.mjs";
const net = (await load(readFileSync("lib/net.wasm")))[0].create();
net.selfTest();
console.log(JSON.stringify([[1n, 2], [2n ** 32n + 1n, 2], [2n, 60]].map(([index, divisor]) => {
  try {
    return net.run({ index: BigInt64Array.of(index), divisor: Int32Array.of(divisor) }).total[0];
  } catch (error) {
    return [error.name, error.node, `${error.value}`];
  }
})));
"""


def test_javascript_throws(sample, tmp_path):
    node = tool("node")
    write_package([sample.model], platform_named("wasm"), "net", tmp_path)
    (tmp_path / "app.mjs").write_text(_SCRIPT)
    said = json.loads(execute(node, "app.mjs", cwd=tmp_path))
    assert said == [41, ["RangeError", '100% "odd"\\', "4294967297"], 62]


@pytest.mark.parametrize(
    "name",
    ["cortex-m4", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cortex-m55", "i8mm"))],
)
def test_the_self_test_passes_with_or_without_valid_inputs(name, sample):
    """No generated input suits the second model, so its test is of the value that fails."""
    skip_if_missing(MACHINES[name].missing)
    x = Value(TensorType(DType.INT64, (2000,)))
    graph = Graph.of([x], [checks.within(tosa.sub(x, 2**40), 77, 77, "a password")])
    locked = Sample.of_graph("locked", graph, [np.full(2000, 2**40 + 77)])
    assert sample.model.self_test.ranges.keys() == {"divisor"} and not locked.model.self_test.ranges
    platform = platform_named(MACHINES[name].target)
    for _, each, result, _ in table.run([MACHINES[name]], platform, [sample, locked]):
        assert_same_bits(result.outputs, each.expected)
        assert result.passed_self_test
