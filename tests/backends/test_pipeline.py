"""Kernels are compiled side by side, against a header that is parsed once."""

import ctypes
import os
import tempfile

import numpy as np
import pytest

from samebits import BackendError, InputError, Session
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

    def recorded(self, arguments, *rest, **keywords):
        start(self, arguments, *rest, **keywords)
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


def test_a_compiler_in_a_folder_with_a_double_quote(tmp_path, monkeypatch):
    (folder := tmp_path / 'a "b').symlink_to(zig.zig_directory())
    monkeypatch.setattr(zig, "zig_directory", lambda: folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMEBITS_CACHE", 'relative "cache')
    session = Session(onnx_model("(float[1] x) => (float[1] y) { y = Neg(x) }"))
    assert session.run({"x": np.ones(1, np.float32)})["y"] == -1


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_compiler_that_hangs_is_stopped(processes, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "silent.h")  # reading it never ends
    build(tmp_path / "first", ["int f;"])  # so that the header is in the cache
    monkeypatch.setenv("SAMEBITS_COMPILER_TIMEOUT", "0.2")
    with pytest.raises(BackendError, match=r"did not finish in 0.2 s.*SAMEBITS_COMPILER_TIMEOUT"):
        build(tmp_path / "hanging", [f'#include "{tmp_path}/silent.h"'])
    assert all(process.has_ended() for process, _ in processes)
    monkeypatch.setenv("SAMEBITS_COMPILER_TIMEOUT", "soon")
    with pytest.raises(InputError, match="is 'soon'"):
        build(tmp_path / "unstarted", ["int f;"])


def test_without_a_cache_the_runtime_is_compiled_once(processes, tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("SAMEBITS_CACHE", str(file))
    native.runtime_library.cache_clear()
    with native.building_runtime():
        pass
    native.runtime_library()
    assert sum("-c" in arguments for _, arguments in processes) == 1


def test_a_first_start_without_any_folder_says_so(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("SAMEBITS_CACHE", str(file))
    monkeypatch.setattr(tempfile, "tempdir", str(file))
    native.runtime_library.cache_clear()
    with pytest.raises(BackendError, match="TMPDIR"):
        Session(onnx_model("(float[2] x) => (float[2] y) { y = Neg(x) }"))
