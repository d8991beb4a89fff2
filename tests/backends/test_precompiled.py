"""The precompiled headers that speed up the other tests do not change what those test."""

import pytest

from samebits.backends.toolchain import zig as toolchain
from samebits.tools.compile import binaries
from samebits.tools.compile.platforms import platform_named
from tests.support.precompiled import plain_zig, precompile_intrinsics_in
from tests.support.requests import requested_models
from tests.tools.compile.building import write_sources
from tests.tools.compile.samples import classifier


@pytest.mark.parametrize(("target", "isa"), [("linux-x86_64", "avx2"), ("linux-arm64", "dotprod")])
def test_the_object_file_is_the_same(target, isa, tmp_path, monkeypatch):
    (path := tmp_path / "classifier.tflite").write_bytes(classifier())
    platform = platform_named(target).up_to(isa)
    folder = write_sources(requested_models([path]), platform, tmp_path / "library")

    def compiled():
        tools = binaries.Toolchain(platform, folder, tmp_path)
        return tools.compile([folder / f"src/{isa}/model0.c"])[0].read_bytes()

    for module in (toolchain, binaries):
        monkeypatch.setattr(module, "zig", plain_zig)
    expected = compiled()
    precompile_intrinsics_in(tmp_path)
    assert compiled() == expected
    assert len(list(tmp_path.glob("*.pch"))) == 1
