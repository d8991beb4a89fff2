"""Kernels are compiled side by side, against a header that is parsed once."""

import ctypes
import tempfile

import numpy as np
import pytest

from samebits import BackendError, Session
from samebits.backends import native
from samebits.backends.toolchain import pipeline, zig
from tests.support.onnx_models import onnx_model


def build(folder, functions):
    folder.mkdir()
    with pipeline.pipeline(zig.kernel_compiler([], ""), "arithmetic.h", folder) as compilers:
        for function in functions[:-1]:
            compilers.add(function)
        compilers.link(functions[-1], folder / "library.so")
    return native.load_library(folder / "library.so")


@pytest.fixture
def processes(monkeypatch):
    started, start = [], zig.Process.__init__

    def recorded(self, arguments, *rest):
        start(self, arguments, *rest)
        started.append((self, arguments))

    monkeypatch.setattr(zig.Process, "__init__", recorded)
    monkeypatch.setattr(pipeline, "_UNIT_CHARACTERS", 1)
    return started


@pytest.mark.parametrize("cores", [1, 3])
def test_every_function_is_linked_and_the_header_is_parsed_once(
    cores, processes, tmp_path, monkeypatch
):
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(zig, "usable_cores", lambda: cores)
    functions = [f"int f{n}(int x) {{ return sb_max_i32(x, {n}); }}" for n in range(3)]
    for name in ("first", "second"):
        library = build(tmp_path / name, functions)
        assert [library[f"f{n}"](ctypes.c_int(1)) for n in range(3)] == [1, 1, 2]
    assert sum("c-header" in arguments for _, arguments in processes) == 1


def test_a_failure_is_reported_and_stops_the_other_compilers(processes, tmp_path):
    with pytest.raises(BackendError, match="no_such_name"):
        build(tmp_path / "failing", ["int f(void) { return no_such_name; }", "int g;", "int h;"])
    assert processes and all(process.has_ended() for process, _ in processes)


def test_the_headers_of_another_compiler_are_not_read(tmp_path, monkeypatch):
    (tmp_path / "stdint.h").write_text("#error this needs a C library")
    monkeypatch.setenv("CPATH", str(tmp_path))
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path / "cache"))
    assert build(tmp_path / "built", ["int32_t f(void) { return 7; }"]).f() == 7


def test_nor_are_those_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "xmmintrin.h").write_text("#error this is not the compiler's")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path / "cache"))
    session = Session(onnx_model("(float[1] x) => (float[1] y) { y = Neg(x) }"))
    assert session.run({"x": np.ones(1, np.float32)})["y"] == -1


def test_a_first_start_without_any_folder_says_so(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("SAMEBITS_CACHE", str(file))
    monkeypatch.setattr(tempfile, "tempdir", str(file))
    native.runtime_library.cache_clear()
    with pytest.raises(BackendError, match="TMPDIR"):
        Session(onnx_model("(float[2] x) => (float[2] y) { y = Neg(x) }"))
