import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from samebits import InputError, Session
from samebits.backends import native
from samebits.backends.toolchain import cache
from samebits.loader import Source
from tests.support.onnx_models import onnx_model
from tests.support.paths import ROOT

SUM = "(float[n] x, float[1] k) => (float[n] y) {a = Add(x, w) y = Add(a, k)}"
# Another process. It prints what it finds under one key, and may die while it builds that.
OTHER_PROCESS = """
import os, sys
from samebits.backends.toolchain.cache import cached
def write(folder):
    (folder / "data").write_text("half")
    if sys.argv[1:]:
        os.kill(os.getpid(), 9)
    print(flush=True)
    input()
    (folder / "data").write_text("whole")
print(cached("a", write, lambda folder: (folder / "data").read_text()))
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path / "my кэш 缓存"))
    monkeypatch.setattr(cache, "SWEEP_INTERVAL", 0)
    return cache.directory()


def fetch(key, content):
    """What the cache holds for `key`, which is `content` only if it had to be built now."""
    write = lambda folder: (folder / "data").write_text(content)  # noqa: E731
    return cache.cached(key, write, lambda folder: (folder / "data").read_text())


def test_an_entry_is_built_once_for_each_key(root):
    assert [fetch("a", "1"), fetch("a", "2"), fetch("b", "3")] == ["1", "1", "3"]
    assert root.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", ["data", "checksums.json"])
@pytest.mark.parametrize("damage", [lambda path: path.write_text("x"), lambda path: path.unlink()])
def test_a_damaged_entry_is_rebuilt(root, name, damage):
    fetch("a", "1")
    damage(*root.glob(f"*/{name}"))
    assert [fetch("a", "2"), fetch("a", "3")] == ["2", "2"]


def test_a_large_file_is_read_again_only_if_it_was_touched(root, monkeypatch):
    monkeypatch.setattr(cache, "_REREAD_BYTES", 0)
    fetch("a", "1")
    with monkeypatch.context() as patches:
        patches.delattr(cache, "_checksum")
        assert fetch("a", "2") == "1"
    (data,) = root.glob("*/data")
    data.touch()
    assert fetch("a", "2") == "1"
    data.write_text("x")
    assert fetch("a", "2") == "2"


def test_an_entry_that_a_file_has_replaced_is_rebuilt(root):
    fetch("a", "1")
    (entry,) = root.glob("*/")
    shutil.rmtree(entry)
    entry.write_text("x")
    assert [fetch("a", "2"), fetch("a", "3")] == ["2", "2"]


def test_an_interrupted_build_leaves_nothing(root):
    def write(folder):
        (folder / "data").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("a", write, str)
    assert not list(root.glob("*/"))


def test_what_a_killed_process_left_is_ignored_and_later_removed(root):
    assert subprocess.run([sys.executable, "-c", OTHER_PROCESS, "die"], check=False).returncode
    (left,) = root.glob("*/")
    assert fetch("a", "1") == "1"
    assert left.exists()  # its process might still be working
    os.utime(left, (0, 0))
    fetch("b", "2")
    assert not left.exists()


def test_processes_may_build_one_entry_at_once(root):
    command, pipe = [sys.executable, "-c", OTHER_PROCESS], subprocess.PIPE
    builders = [subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) for _ in range(3)]
    for builder in builders:
        builder.stdout.readline()  # it is half way
    assert [builder.communicate("\n")[0] for builder in builders] == ["whole\n"] * 3
    assert fetch("a", "again") == "whole" and len(list(root.glob("*/"))) == 1


def test_racing_builders_all_get_a_whole_entry():
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(fetch, "abcd" * 30, ["whole"] * 120)) == {"whole"}


@pytest.mark.parametrize("limit", [("MAX_BYTES", 2500), ("MAX_ENTRIES", 2)])
def test_the_least_recently_used_entries_make_room(root, monkeypatch, limit):
    monkeypatch.setattr(cache, *limit)
    for key in "ab":
        fetch(key, key * 1000)
    for entry in root.iterdir():
        os.utime(entry, (0, 0))
    fetch("a", "")
    fetch("c", "c" * 1000)
    assert (len(fetch("a", "")), len(fetch("b", ""))) == (1000, 0)


def test_what_else_is_in_the_folder_stays_and_stops_no_sweep(root, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    fetch("a", "1")
    (root / "project").mkdir()
    for name in ("project/notes", ".DS_Store"):
        (root / name).write_text("mine")
    fetch("b", "2")
    assert (root / "project/notes").exists() and fetch("a", "3") == "3"


def test_a_full_disk_costs_only_time(root, caplog):
    def write(folder):
        if folder.parent == root:
            raise OSError(errno.ENOSPC, "No space left on device")

    assert cache.cached("a", write, lambda folder: "loaded") == "loaded"
    assert "No space left" in caplog.text and "SAMEBITS_CACHE" in caplog.text


def test_so_does_a_cache_that_cannot_be_made(root, caplog):
    root.parent.write_text("a file is in the way")
    assert [fetch("a", "1"), fetch("a", "2")] == ["1", "2"]
    assert caplog.text.count("cannot use the cache") == 1


def test_a_folder_that_others_can_write_to_is_not_trusted(root, caplog):
    fetch("a", "1")
    root.chmod(0o777)
    assert fetch("a", "2") == "2"
    assert "other users" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("mount", ["size=4k", "size=32k", "size=64k", "ro", "noexec"])
def test_a_model_runs_whatever_disk_the_cache_is_on(mount, tmp_path):
    """Real file systems, in a namespace of their own, since permissions do not bind root."""
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o {mount} none "$0" && "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("needs to mount a file system")
    (path := tmp_path / "sum.onnx").write_bytes(onnx_model(SUM, w=np.arange(20000, dtype="f4")))
    command = [*mounted, sys.executable, "-m", "samebits", "run", path, "--shape", "x=20000"]
    environment = os.environ | {"SAMEBITS_CACHE": str(disk)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    usable = mount == "noexec"  # since code is loaded from a copy
    assert ("cannot use the cache" not in done.stderr) == usable, done.stderr


def test_so_does_one_whose_compiled_files_are_damaged(root):
    model, inputs = onnx_model(SUM, w=np.float32(2)), {"x": [1.0], "k": [4.0]}
    assert Session(model).run(inputs)["y"] == 7
    (weights,) = root.glob("*/weights")
    for path in (weights, weights.with_name("program.so")):
        content = path.read_bytes()
        path.unlink()  # and not overwritten, since it may still be loaded
        path.write_bytes(bytes(byte ^ 1 for byte in content))
        assert Session(model).run(inputs)["y"] == 7


def save_with_external_data(path, weight):
    model = onnx.load_from_string(onnx_model(SUM, w=np.float32(weight)))
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)


def test_the_key_covers_all_that_decides_the_graph(tmp_path):
    def key(numerics=None, length=1, k=1):
        return Source(path, numerics).recipe({"x": (length,)}, {"k": np.full(1, k, "f4")}).key

    save_with_external_data(path := tmp_path / "sum.onnx", 1)
    keys = [key(), key("micro"), key(length=2), key(k=2)]
    assert key() == keys[0]
    save_with_external_data(path, 2)
    keys.append(key())
    path.write_bytes(onnx_model(SUM, w=np.float32(2)))
    assert len({*keys, key()}) == 6


def test_and_the_instruction_set(root, monkeypatch):
    isas = {native.host_isas()[at].name for at in (0, -1)}
    for isa in isas:
        monkeypatch.setenv("SAMEBITS_ISA", isa)
        Session(onnx_model(SUM, w=np.float32(2)), shapes={"x": [1]})
    assert len(list(root.glob("*/program.so"))) == len(isas)


EDIT_EVERY_FILE = """
import pathlib
from samebits.backends.toolchain.cache import _compiler_digest

digest = _compiler_digest.__wrapped__
files = [path for path in pathlib.Path("samebits").rglob("*") if path.is_file()]
for path in files:
    path.write_bytes(b"")  # so that hashing them all hundreds of times is quick
keys = {digest()}
for path in files:
    path.write_bytes(b" ")
    keys.add(digest())
print(len(files), len(keys))
"""


@pytest.mark.slow  # it hashes the package once for each of its files
def test_and_every_file_of_the_package(tmp_path):
    """In a copy that is imported from its own place, so that finding the package is tested too."""
    source, ignored = ROOT / "src/samebits", shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, tmp_path / "samebits", ignore=ignored)
    command = sys.executable, "-B", "-c", EDIT_EVERY_FILE
    files, keys = map(int, subprocess.check_output(command, cwd=tmp_path).split())
    assert keys == files + 1 > 300


def test_and_the_versions_of_the_tools(monkeypatch):
    assert f"onnx-{onnx.__version__}.dist-info" in cache._tool_versions()
    monkeypatch.setattr(cache, "_compiler_digest", cache._compiler_digest.__wrapped__)
    fetch("a", "1")
    monkeypatch.setattr(cache, "_tool_versions", lambda: ["ziglang-99.dist-info"])
    assert fetch("a", "2") == "2"


def test_data_that_changes_under_a_session_is_not_compiled(tmp_path):
    save_with_external_data(path := tmp_path / "sum.onnx", 1)
    session = Session(path, backend="reference")
    assert session.run({"x": [1.0], "k": [0.0]})["y"] == 2
    save_with_external_data(path, 2)
    os.utime(path.with_name("data"), (0, 0))
    with pytest.raises(InputError, match="data has changed"):
        session.run({"x": [1.0, 1.0], "k": [0.0]})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux loads a copy")
def test_truncating_the_cache_does_not_reach_an_open_session(root):
    session = Session(onnx_model(SUM, w=np.float32(2)), shapes={"x": [1]})
    assert list(root.glob("*/program.so"))
    for path in root.glob("*/*"):
        os.truncate(path, 0)
    assert session.run({"x": [1.0], "k": [0.0]})["y"] == 3
