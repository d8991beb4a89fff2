"""`compile --gpu`, as apps in C use it."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from samebits import Session
from samebits.tools.compile.platforms import platform_named
from samebits.tools.compile.sources import library_sources
from tests.backends.gpu import models
from tests.backends.gpu.devices import faulty_driver
from tests.support.command import samebits
from tests.support.fed_back_models import CASES, STRIDED
from tests.support.requests import requested_models
from tests.support.stateful_models import running_total
from tests.tools.compile import test_state
from tests.tools.compile.machines import PROGRAMS

WARNINGS = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]


@pytest.fixture(scope="module")
def library(pocl, tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no cc")
    folder = tmp_path_factory.mktemp("library")
    paths = [folder / f"{name}.tflite" for name in ("integer", "mixed", "float")]
    for path in paths:
        path.write_bytes(getattr(models, f"{path.stem}_model")())
    done = samebits("compile", *paths, "--gpu", "--isa", "generic", "--name", "net", "-o", folder)
    assert done.status == 0, done.stderr
    return folder


def built(library, name, *flags, kind="so"):
    source, program = PROGRAMS / f"{name}.c", library / name
    inputs = [source, library / f"lib/libnet.{kind}", f"-Wl,-rpath,{library}/lib", "-lm", "-ldl"]
    subprocess.run(
        ["cc", *WARNINGS, f"-I{library}/include", *inputs, *flags, "-o", program], check=True
    )
    return program


def test_the_tflite_sequence_needs_the_device_and_gives_the_cpus_bytes(library, tmp_path):
    command = [built(library, "gpu_tflite_app"), library / "mixed.tflite"]
    session, x = Session(command[1]), np.random.default_rng(1).integers(-9, 9, (2, 16), "i1")
    (expected,) = session.run({session.inputs[0].name: x}).values()
    done = subprocess.run(command, input=x.tobytes(), capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, expected.tobytes(), b"")

    no_drivers = os.environ | {"OCL_ICD_VENDORS": str(tmp_path)}
    done = subprocess.run(command, input=x.tobytes(), capture_output=True, env=no_drivers)
    assert done.returncode == 3
    assert b"there is no OpenCL device" in done.stderr


def test_foreign_and_deleted_delegates_are_reported(library):
    subprocess.run([built(library, "gpu_delegates"), library / "integer.tflite"], check=True)


def test_state_on_the_device_outlasts_a_resize(pocl, tmp_path):
    (model := tmp_path / "total.tflite").write_bytes(running_total())
    options = "--shape", "x=1..2", "--shape", "x=3", "--gpu", "--isa", "generic", "--name", "net"
    assert samebits("compile", model, *options, "-o", tmp_path).status == 0
    app = built(tmp_path, "tflite_resizing", "-DWITH_GPU")
    said = subprocess.check_output([app, model, "2", "3", "2", "1"], text=True)
    assert said.splitlines() == ["1 1", "3 3 3", "6 6", "8"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["concat", *test_state.SHAPES])
def test_ranges_and_a_state_that_grows(name, pocl, tmp_path):
    case, shapes = CASES[name], test_state.SHAPES.get(name, test_state.TOKENS)
    options = [f"--state={x}" for x in test_state.pairs(case)] + [f"--shape={x}" for x in shapes]
    options += "--gpu", "--isa", "generic", "--name", "net"
    done = samebits("compile", test_state.saved(case, tmp_path), *options, "-o", tmp_path)
    assert done.status == 0, done.stderr
    test_state.check_batches(case, [built(tmp_path, "steps", "-DWITH_GPU")], tmp_path)


STRIDED_SHAPES = ["x=1..6x16", "past=0..8x16"]


def test_kernels_are_tuned_at_sizes_that_fit_the_state(tmp_path):
    path = test_state.saved(STRIDED, tmp_path)
    found = requested_models([path], STRIDED_SHAPES, state=test_state.pairs(STRIDED))
    files = library_sources(found, platform_named("host").up_to("generic"), "net", gpu=True).files
    sizes = re.findall(r"int64_t\[\]\)\{(\d+), (\d+)\}", files["src/gpu_models.c"])
    assert {int(past) + (int(new) + 1) // 2 for new, past in sizes} == {8}


@pytest.mark.slow
def test_a_state_that_grows_by_a_quotient(pocl, tmp_path):
    options = "--state=past=present", *(f"--shape={x}" for x in STRIDED_SHAPES), "--gpu"
    path = test_state.saved(STRIDED, tmp_path)
    done = samebits("compile", path, *options, "--isa", "generic", "--name", "net", "-o", tmp_path)
    assert done.status == 0, done.stderr
    app, lines = [built(tmp_path, "steps", "-DWITH_GPU")], STRIDED.runs(1, test_state.COUNTS)
    found = test_state.answers(app, map(test_state.line, lines), tmp_path)
    assert found == test_state.expected(STRIDED, 1)


def test_the_c_api_explains_a_device_that_flushes(library, flushing_driver, tmp_path):
    command = [built(library, "gpu_explain"), flushing_driver, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    flushes = 'the device flushes denormals to zero (try floats="portable", or --floats portable)'
    assert done.stdout.splitlines() == [
        "integer: 1 parts, self-test 0",
        "gpu, 32 to, 24 from: the device gives the exact result",
        "mixed: 2 parts, self-test 0",
        "gpu, 32 to, 0 from: the device gives the exact result",
        f"cpu, 0 to, 64 from: {flushes}",
        "float: 1 parts, self-test 0",
        f"cpu, 0 to, 0 from: {flushes}",
    ]
    assert "1 of 1 kernels run on the CPU" in done.stderr


def test_a_library_loads_without_opencl(library, tmp_path):
    command = [built(library, "gpu_explain"), tmp_path / "absent.so", tmp_path]
    assert "cannot load the OpenCL library" in subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_every_failure_is_an_error_and_leaks_nothing(library, tmp_path):
    wraps = (f"-Wl,--wrap={name}" for name in ("malloc", "calloc", "posix_memalign", "free"))
    command = [built(library, "gpu_faults", *wraps, kind="a"), faulty_driver(tmp_path), tmp_path]
    heap_errors, opencl_errors = map(int, subprocess.check_output(command).split())
    assert heap_errors >= 15
    assert opencl_errors >= 25


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_host_has_no_warnings(library, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    sources = [*library.glob("src/gpu_*.c"), library / "src/opencl.c"]
    subprocess.run(
        [compiler, *WARNINGS, "-fsyntax-only", f"-I{library}/include", *sources], check=True
    )


@pytest.mark.slow
def test_android_gets_its_manifest_lines(tmp_path):
    (model := tmp_path / "net.tflite").write_bytes(models.mixed_model())
    assert (
        samebits("compile", model, "--gpu", "--target", "android-arm64", "-o", tmp_path).status == 0
    )
    assert (
        'name="libOpenCL.so" android:required="false"'
        in (tmp_path / "AndroidManifest.xml").read_text()
    )
    assert b"TfLiteGpuDelegateV2Create" in (tmp_path / "lib/libnet.so").read_bytes()


def test_the_delegate_gets_no_traced_tensors(tmp_path):
    """They overlap in the arena, which is safe only in the order of the CPU's own steps."""
    (model := tmp_path / "net.tflite").write_bytes(models.mixed_model())
    plain, traced = (requested_models([model], trace=trace) for trace in (False, True))
    assert traced[0].inner
    android = platform_named("android-arm64").up_to("neon")
    files = [library_sources(x, android, "net", gpu=True).files for x in (traced, plain)]
    assert files[0]["src/gpu_model0.c"] == files[1]["src/gpu_model0.c"]


def test_a_target_without_opencl_is_refused(tmp_path):
    (model := tmp_path / "net.tflite").write_bytes(models.integer_model())
    done = samebits("compile", model, "--gpu", "--target", "cortex-m4", "-o", tmp_path / "out")
    assert done.status == 2
    assert "--gpu does not work with --target cortex-m4" in done.stderr
