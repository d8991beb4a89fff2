"""Folders that the release compiled, and the programs that were written for them."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from samebits.tools.compile.binaries import Toolchain
from samebits.tools.compile.platforms import platform_named
from tests.release.checkout import RELEASE, python, unpack_release
from tests.support.command import samebits
from tests.tools.compile import samples
from tests.tools.compile.building import STRICT, tool
from tests.tools.compile.machines import MACHINES, execute

pytestmark = pytest.mark.slow

OWN_FILES = "notes.txt", "src/app.c", "include/app.h", "lib/libapp.a", "examples/mine/main.c"
SHAPES = "--shape", "image=1x12x12x3", "--shape", "image=3x12x12x3"
IMAGE = np.random.default_rng(0).bytes(12 * 12 * 3)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    try:
        return unpack_release(tmp_path_factory.mktemp("release"))
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"the history does not have {RELEASE}")


class Upgrade:
    """A folder that the release has written, in which a user has put files of their own."""

    def __init__(self, release, work, *options):
        self.folder, self.model = work / "out", work / "net.tflite"
        self.model.write_bytes(samples.classifier())
        self._command = "compile", self.model, *SHAPES, *options, "-o", self.folder
        python("-m", "samebits", *self._command, folder=work, path=[release / "src"])
        self.examples = shutil.copytree(self.folder / "examples", work / "old examples")
        for name in OWN_FILES:
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text(f"/* {name} */")

    def compile_again(self):
        done = samebits(*self._command)
        assert done.status == 0, done.stderr
        sizes = json.loads((self.folder / "samebits.json").read_bytes())["files"]
        files = (x.relative_to(self.folder) for x in self.folder.rglob("*") if x.is_file())
        assert {x.as_posix() for x in files} == {"samebits.json", *sizes, *OWN_FILES}
        assert {name: (self.folder / name).stat().st_size for name in sizes} == sizes
        assert all((self.folder / name).read_text() == f"/* {name} */" for name in OWN_FILES)

    def keeps(self, results):
        before = results()
        self.compile_again()
        assert results() == before
        return before


def built(upgrade, source, app, *inputs):
    execute(tool("cc"), *STRICT, f"-I{upgrade.folder}/include", source, *inputs, "-o", app)
    return app


def output_of(work, *command):
    """Of a program that takes the files of an input and an output."""
    (work / "x").write_bytes(IMAGE)
    execute(*command, work / "x", work / "y")
    return (work / "y").read_bytes()


def test_apps_on_the_host(release, pocl, tmp_path):
    upgrade = Upgrade(release, tmp_path, "--gpu", "--isa", "generic")
    shared = upgrade.folder / "lib/libnet.so", f"-Wl,-rpath,{upgrade.folder}/lib"
    static = upgrade.folder / "lib/libnet.a", "-lm", "-ldl", "-lpthread"
    programs, app = release / "tests/library/programs", tmp_path / "app"
    old_binary = built(upgrade, upgrade.examples / "main.c", tmp_path / "old", *shared)

    def results():
        assert execute(old_binary).count("same bits") == 2
        execute(built(upgrade, programs / "tflite_edges.c", app, *shared), upgrade.model)
        on_gpu = built(upgrade, release / "tests/gpu/tflite_app.c", app, *shared), upgrade.model
        return {
            subprocess.run(on_gpu, input=IMAGE, capture_output=True, check=True).stdout,
            output_of(tmp_path, old_binary),
            output_of(tmp_path, built(upgrade, upgrade.examples / "main.c", app, *static)),
            output_of(
                tmp_path, built(upgrade, programs / "tflite_app.c", app, *shared), upgrade.model
            ),
        }

    (scores,) = upgrade.keeps(results)
    assert len(set(scores)) > 1


def test_sources_with_a_trace(release, tmp_path):
    upgrade = Upgrade(release, tmp_path, "--target", "c", "--trace")

    def results():
        flags = "-ffp-contract=off", *upgrade.folder.glob("src/*.c"), "-lm", "-Wno-pedantic"
        app = built(upgrade, upgrade.examples / "main.c", tmp_path / "app", *flags)
        shutil.rmtree(dump := tmp_path / "dump", ignore_errors=True)
        dump.mkdir()
        output_of(tmp_path, app, "--dump", dump)
        return {path.name: path.read_bytes() for path in dump.iterdir()}

    assert len(upgrade.keeps(results)) > 2


def test_javascript(release, tmp_path):
    upgrade = Upgrade(release, tmp_path, "--target", "wasm")
    script = upgrade.examples / "main.mjs"  # which imports ../lib/samebits.mjs
    (tmp_path / "lib").symlink_to(upgrade.folder / "lib")
    assert "starts with" in upgrade.keeps(
        lambda: execute(tool("node"), script, upgrade.folder / "lib/net.wasm")
    )


def test_firmware(release, tmp_path):
    board = MACHINES["cortex-m4"].command
    upgrade = Upgrade(release, tmp_path, "--target", "cortex-m4")

    def results():
        tools = Toolchain(platform_named("cortex-m4"), upgrade.folder, tmp_path)
        objects = tools.compile(sorted(upgrade.examples.glob("*.c")))
        script = f"-Wl,-T,{upgrade.examples}/mps2.ld", "-Wl,-e,reset"
        tools.link([*objects, upgrade.folder / "lib/libnet.a", *script], tmp_path / "app.elf")
        return execute(tool(board[0]), *board[1:], tmp_path / "app.elf")

    assert upgrade.keeps(results).count("same bits") == 2


def test_a_folder_for_android(release, tmp_path):
    Upgrade(release, tmp_path, "--target", "android-arm64", "--isa", "dotprod").compile_again()
