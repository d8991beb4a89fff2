"""Building for macOS and Windows, as a session or `compile` would there. Nothing here runs."""

import re
import struct

import pytest

from samebits.backends import native
from samebits.backends.cpu_programs import library_builder
from samebits.backends.toolchain import windows
from samebits.backends.toolchain import zig as toolchain
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.program import build_program
from samebits.errors import UnsupportedError
from samebits.tools.compile import platforms
from samebits.tools.compile.package import write_package
from tests.support.requests import requested_models
from tests.tools.compile import samples
from tests.tools.compile.building import declared_functions, tool
from tests.tools.compile.machines import execute

slow = pytest.mark.slow
HOSTS = [
    ("macos", "aarch64"),
    ("windows", "x86_64"),
    pytest.param("macos", "x86_64", marks=slow),
    pytest.param("windows", "aarch64", marks=slow),
]
_MACHINE_NUMBERS = {
    "macos": {0x0100000C: "aarch64", 0x01000007: "x86_64"},
    "windows": {0xAA64: "aarch64", 0x8664: "x86_64"},
}


def pretend(monkeypatch, system, architecture):
    for module in (toolchain, platforms):
        monkeypatch.setattr(module, "operating_system", lambda: system)
        monkeypatch.setattr(module, "architecture", lambda: architecture)


def machine_of(library, system):
    content = library.read_bytes()
    if system == "macos":
        magic, number = struct.unpack_from("<4sI", content)
    else:
        magic, number = struct.unpack_from("<4sH", content, *struct.unpack_from("<I", content, 60))
    assert magic == {"macos": b"\xcf\xfa\xed\xfe", "windows": b"PE\0\0"}[system]
    return _MACHINE_NUMBERS[system][number]


@pytest.mark.parametrize(("system", "architecture"), HOSTS)
def test_the_cpu_back_end_links(system, architecture, tmp_path, monkeypatch):
    graph = samples.arithmetic(448).model.graph
    pretend(monkeypatch, system, architecture)
    target = CpuTarget(platforms.platform_named("host").isas[0])
    with library_builder(target.isa, tmp_path) as library:
        library.finish(build_program(graph, target, watch=library.add))
    (folder := tmp_path / "runtime").mkdir()
    for name, text in native.runtime_files().items():
        (folder / name).write_text(text)
    toolchain.build_host_library(list(folder.glob("*.c")), [], tmp_path / "runtime.so")
    assert machine_of(tmp_path / "runtime.so", system) == architecture
    assert machine_of(tmp_path / "program.so", system) == architecture


@slow
@pytest.mark.parametrize(("system", "architecture"), HOSTS)
def test_a_library_for_the_host_exports_only_the_api(
    system, architecture, classifier, tmp_path, monkeypatch
):
    models = requested_models([classifier], trace=True)
    pretend(monkeypatch, system, architecture)
    host = platforms.platform_named("host")
    write_package(models, host, "net", tmp_path, gpu=True)
    library = tmp_path / "lib" / host.shared_library("net")
    assert machine_of(library, system) == architecture
    for named in re.findall(r'root}/(lib/.*)"', next(tmp_path.rglob("*.cmake")).read_text()):
        assert (tmp_path / named).exists()
    if system == "macos":
        listing = execute(tool("llvm-objdump"), "--macho", "--exports-trie", library)
        exported = set(re.findall(r"^0x\w+ +_([a-zA-Z]\w+)", listing, re.MULTILINE))
    else:
        listing = execute(tool("llvm-objdump"), "-p", library)
        exported = set(re.findall(r"^ +\d+ +0x\w+ +(\w+)$", listing, re.MULTILINE))
        assert set(re.findall(r"DLL Name: (\w+)", listing)) <= set(windows.IMPORTS)
    assert exported == declared_functions(tmp_path)


def test_an_unknown_host_is_told_what_to_do(monkeypatch):
    pretend(monkeypatch, "freebsd14", "x86_64")
    with pytest.raises(UnsupportedError, match=r"freebsd14 on x86_64\. Use --target c"):
        platforms.platform_named("host")


def test_a_session_needs_no_system_headers(tmp_path):
    """Many machines and container images have none."""
    (source := tmp_path / "empty.c").write_text("#include <stdlib.h>\nint nothing;\n")
    listing = tmp_path / "headers.txt"
    flags = [
        "-Xclang",
        "-header-include-file",
        "-Xclang",
        str(listing),
        "-Xclang",
        "-sys-header-deps",
    ]
    toolchain.build_host_library([source], flags, tmp_path / "empty.so")
    headers = listing.read_text().splitlines()
    assert headers and all("ziglang" in path for path in headers)
