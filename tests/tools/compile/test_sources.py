"""The C that a library ships, under other compilers and the sanitizers."""

import re
import subprocess

import pytest

from samebits import runtime
from samebits.codegen.loop_ir import loops
from samebits.ir import DType
from samebits.tools.compile import text
from samebits.tools.compile.binaries import Toolchain
from samebits.tools.compile.platforms import platform_named
from tests.support.requests import requested_models
from tests.tools.compile import samples
from tests.tools.compile.building import (
    MEMORY_SANITIZERS,
    STRICT,
    compile_sources,
    tool,
    write_sources,
)
from tests.tools.compile.machines import PROGRAMS, execute

WRAP = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=posix_memalign"
slow = pytest.mark.slow


def layers(seeds):
    dtypes = DType.INT8, DType.FLOAT32, DType.INT8, DType.UINT8, DType.FLOAT16
    return [samples.random_layers(seed, dtypes[seed % len(dtypes)]).model for seed in seeds]


def run_api_test(compiler, flags, platform, models, classifier, tmp_path):
    models = [*requested_models([classifier]), samples.counter().model, *models]
    folder = write_sources(models, platform, tmp_path / "library")
    (work := tmp_path / "work").mkdir()
    objects = compile_sources(compiler, folder, work, *flags)
    threads = (
        f'-DBASELINE="{platform.isas[0].name}"' if platform.has_threads else "-DSINGLE_THREADED"
    )
    inputs = f"-I{folder}/include", threads, PROGRAMS / "api.c", *objects
    execute(compiler, *STRICT, *flags, *inputs, WRAP, "-pthread", "-lm", "-o", work / "api")
    # The thread sanitizer cannot cope with how far recent kernels randomise addresses.
    execute(*([tool("setarch"), "-R"] if "-fsanitize=thread" in flags else []), work / "api")


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr(loops, "PARALLEL_COST", 0)  # or these small kernels would use one thread
    host = platform_named("host")
    return host.up_to(host.isas[:2][-1].name)


@pytest.mark.parametrize(
    "flags", [MEMORY_SANITIZERS, ["-fsanitize=thread"]], ids=["memory", "thread"]
)
def test_the_api_under_sanitizers(flags, small_host, classifier, tmp_path):
    run_api_test("gcc", ["-O1", *flags], small_host, [], classifier, tmp_path)


@pytest.mark.parametrize("target", ["c", "cortex-m4", "cortex-m55"])
def test_sources_for_small_devices_run_on_a_desk(target, classifier, tmp_path):
    models = [samples.arithmetic().model] if target == "c" else layers([0])
    run_api_test("clang", ["-O1"], platform_named(target), models, classifier, tmp_path)


@slow
@pytest.mark.parametrize("target", ["host", "cortex-m4", "cortex-m55"])
@pytest.mark.parametrize(
    ("compiler", "flags"),
    [("gcc", ["-O1", *MEMORY_SANITIZERS]), ("gcc", ["-O2"]), ("clang", ["-O2"])],
    ids=["sanitized", "gcc", "clang"],
)
def test_many_kernels(compiler, flags, target, classifier, tmp_path):
    models = [samples.arithmetic().model, *layers(range(5))]
    run_api_test(compiler, flags, platform_named(target), models, classifier, tmp_path)


def build_example(folder, *flags):
    command = tool("gcc"), *flags, f"-I{folder}/include", folder / "examples/main.c"
    execute(*command, *folder.glob("src/*.c"), "-lm", "-o", folder / "example")
    return folder / "example"


def test_large_weights_are_a_binary_file(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_MAX_AS_TEXT", 100)
    write_sources(requested_models([classifier]), platform_named("c"), tmp_path)
    assert "same bits" in execute(build_example(tmp_path, *STRICT))

    weights = tmp_path / "src/weights.c.bin"
    weights.write_bytes(bytes(byte ^ 0x10 for byte in weights.read_bytes()))
    done = subprocess.run([build_example(tmp_path)], capture_output=True, text=True)
    assert done.returncode == 1 and "other bits" in done.stderr


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("cortex-m55", ["--target=thumbv8.1m.main-none-eabihf", "-mcpu=cortex-m55"]),
        ("c", ["--target=armv7a-none-eabihf", "-mfpu=neon-vfpv4"]),
    ],
)
def test_no_float_goes_to_a_vector_unit_that_flushes(target, flags, tmp_path):
    write_sources([samples.arithmetic().model], platform_named(target), tmp_path)
    command = tool("clang"), *flags, *STRICT, "-ffreestanding", "-O3", "-S", "-o", "-"
    assembly = execute(*command, tmp_path / "src/model0.c")
    assert set(re.findall(r"v(?:add|mul|fma)\.f32\s+([sdq])", assembly)) == {"s"}


@pytest.mark.parametrize("flag", ["-ffast-math", "-funsafe-math-optimizations"])
def test_fast_math_is_refused(flag, classifier, tmp_path):
    write_sources(requested_models([classifier]), platform_named("c"), tmp_path)
    with pytest.raises(AssertionError, match="change the bits"):
        build_example(tmp_path, flag, "-fsyntax-only")


def test_names_stay_text(tmp_path):
    names = '"); int x; /* \\ ??/\n#error é%n', "*/ #error\\\n{{ 1 }}\x017"
    path = tmp_path / '9 "*\\\n#error ??).tflite'
    path.write_bytes(samples.classifier(names))
    models = requested_models([path, path], trace=True)
    folder = write_sources(models, platform_named("c"), tmp_path / "library")
    (folder / "examples/main.c").write_text("""
        #include <stdio.h>
        #include "samebits_models.h"
        int main(void) {
          const samebits_model *model = samebits_model_at(SAMEBITS_MODEL_9_ERROR_2);
          printf("%s|%s", samebits_input(model, 0)->name, samebits_output(model, 0)->name);
          printf("|%s", samebits_model_name(model));
        }
    """)
    said = execute(build_example(folder, "-std=c99", *STRICT))
    assert said.split("|") == [*names, f"{path.stem}_2"]


@pytest.mark.parametrize(
    "target", ["macos-arm64", "windows-x86_64", "cortex-m4", "hexagon", "wasm"]
)
def test_each_object_format_takes_weights_from_a_binary_file(target, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_MAX_AS_TEXT", 0)
    (folder := tmp_path / "my папка").mkdir()
    data = bytes(range(256))
    (folder / "weights.c.bin").write_bytes(data)
    source = text.embedded("sb_weights", [memoryview(data)])["src/weights.c"]
    (folder / "weights.c").write_text(source)
    tools = Toolchain(platform_named(target), tmp_path, tmp_path)
    tools.flags += runtime.INCLUDE_FLAGS
    assert data in tools.compile([folder / "weights.c"])[0].read_bytes()
