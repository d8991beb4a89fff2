"""What commands do to the files that are there, and what happens when they cannot print."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from samebits import files
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.tools.quantize.models import identity

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and Unix modes")

PRODUCT = "(float[1,3] x) => (float[1,3] y) {y = MatMul(x, w)}"
WRITERS = {
    "out.npz": "run model.onnx --backend reference -o",
    "out.tflite": "convert model.onnx -o",
    "out.onnx": "check model.onnx --fix -o",
    "out.html": "diff model.onnx@reference model.onnx@reference --html",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(onnx_model(PRODUCT, w=np.eye(3, dtype="f4") * 2))
    np.savez("data.npz", x=np.eye(3, dtype="f4"))
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("name", WRITERS)
def test_a_replaced_file_keeps_its_mode_and_its_link(name):
    Path("real").touch(0o600)
    Path(name).symlink_to("real")
    assert samebits(*WRITERS[name].split(), name).status == 0
    assert Path(name).is_symlink() and Path("real").read_bytes() and mode("real") == 0o600


def test_a_new_file_follows_the_umask_and_a_shared_one_stays_shared():
    files.write_file("new", b"1")
    assert mode("new") == 0o644
    Path("new").chmod(0o775)
    os.utime("new", (0, 0))
    files.write_file("new", b"2")
    assert mode("new") == 0o775 and Path("new").stat().st_mtime > 0


def test_nobody_else_can_read_a_replacement_while_it_is_written(monkeypatch):
    modes = []
    monkeypatch.setattr(files, "move_into_place", lambda new, _: modes.append(mode(new)))
    files.write_file("model.onnx", b"secret")
    assert modes == [0o600] and not list(Path().glob(".*"))


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="gives a file away")
def test_the_owner_is_kept_and_another_group_gains_nothing(monkeypatch):
    Path("theirs").touch(0o640)
    os.chown("theirs", 1234, 5678)
    files.write_file("theirs", b"1")
    status = Path("theirs").stat()
    assert (status.st_uid, status.st_gid, mode("theirs")) == (1234, 5678, 0o640)

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    files.write_file("theirs", b"2")
    assert mode("theirs") == 0o600


def test_a_rebuilt_library_keeps_the_modes_of_its_files():
    command = "compile", "model.onnx", "--target", "c", "-o", "lib"
    written = [Path("lib", name) for name in samebits(*command, "--json").json["files"]]
    for path in written:
        path.chmod(0o600)
    assert samebits(*command).status == 0
    assert set(map(mode, written)) == {0o600}


@pytest.mark.parametrize("name", ["keywords.onnx", "careless.tflite"])
def test_the_demo_leaves_a_users_model_alone(name):
    Path(name).write_bytes(b"mine")
    before = sorted(Path().iterdir())
    done = samebits("demo", "-o", ".")
    assert done.status == 2 and f"{name} exists" in done.stderr
    assert Path(name).read_bytes() == b"mine" and sorted(Path().iterdir()) == before


@pytest.mark.parametrize(
    "command", ["check model.onnx --fix", "quantize model.onnx --data data.npz"]
)
def test_a_plugin_is_an_input_too(command):
    Path("plugin.onnx").write_text("pass")
    done = samebits(*command.split(), "--plugin", "plugin.onnx", "-o", "plugin.onnx")
    assert "would overwrite an input" in done.stderr and Path("plugin.onnx").read_text() == "pass"


def test_a_dump_is_an_input_too():
    Path("dump").mkdir()
    np.save("dump/x.npy", np.float32([[1, 2, 3]]))
    np.save("dump/y.npy", np.float32([[2, 4, 6]]))
    command = "diff", "model.onnx@reference", "model.onnx@dump:dump", "--html"
    assert "would overwrite an input" in samebits(*command, "dump/y.npy").stderr
    assert [samebits(*command, "dump/page.html").status for _ in range(2)] == [0, 0]


def test_a_repro_replaces_an_earlier_one_and_nothing_else():
    def repro(factor):
        Path("other.onnx").write_bytes(onnx_model(PRODUCT, w=np.eye(3, dtype="f4") * factor))
        return samebits("diff", "model.onnx@reference", "other.onnx@reference", "--repro", "out")

    assert repro(3).status == 1
    first = Path("out/b.onnx").read_bytes()
    assert repro(4).status == 1 and Path("out/b.onnx").read_bytes() != first
    for name in ("a.onnx", "input.npz"):
        ours = Path("out", name).read_bytes()
        Path("out", name).write_bytes(b"mine")
        assert repro(4).status == 2 and Path("out", name).read_bytes() == b"mine"
        Path("out", name).write_bytes(ours)


def evaluate_two(*options):
    Path("other.onnx").write_bytes(identity(3))
    models = "model.onnx@reference", "other.onnx@reference"
    done = samebits("eval", *models, "--data", "data.npz", "--json", *options)
    return done.json["results"][1]["agreement"]["worst"]


@pytest.mark.parametrize("options", [[], ["--save-worst", "worst"]])
def test_saved_samples_are_private(options, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE", "cache")
    Path("cache/samples").mkdir(parents=True)
    paths = [Path(sample["input"]) for sample in evaluate_two(*options)]
    assert {(mode(path.parent), mode(path)) for path in paths} == {(0o700, 0o600)}


def test_eval_gives_its_figures_without_a_cache(monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE", "model.onnx")
    assert [sample["input"] for sample in evaluate_two()] == [None] * 3


def in_shell(line, **streams):
    command = ["sh", "-c", f'exec "$0" -m samebits {line}', sys.executable]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.run(command, text=True, check=False, **pipes | streams)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run model.onnx --backend reference --json >/dev/full", "No space left"),
        ("run absent.onnx --json >/dev/full", "cannot read absent.onnx"),
        ("run --help >/dev/full", "No space left"),
        ("run model.onnx --backend reference >&-", "cannot write to standard output"),
    ],
)
def test_a_result_that_cannot_be_printed_is_one_error(line, cause):
    done = in_shell(line)
    assert done.returncode == 2 and cause in done.stderr.splitlines()[-1]
    assert done.stderr.count("error: ") == 1 and "Traceback" not in done.stderr


def test_a_broken_pipe_is_quiet_and_is_not_the_answer_no():
    reader, writer = os.pipe()
    os.close(reader)
    done = in_shell("check model.onnx", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (2, "")


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_the_result_does_not_need_standard_error(redirection):
    done = in_shell(f"run model.onnx --backend reference {redirection}")
    assert done.returncode == 0 and done.stdout.startswith("output")
