import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from samebits.deploy import cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path))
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


def test_an_interrupted_build_leaves_nothing(root):
    def write(folder):
        (folder / "data").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("a", write, str)
    assert not list(root.glob("*/"))


def test_what_a_killed_process_left_is_ignored_and_later_removed(root):
    fetch("a", "1")
    (left := root / "samebits-unfinished-x").mkdir()
    fetch("b", "2")
    assert left.exists()  # its process might still be working
    os.utime(left, (0, 0))
    fetch("c", "3")
    assert not left.exists()


def test_racing_builders_all_get_a_whole_entry():
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(fetch, "abcd" * 30, ["whole"] * 120)) == {"whole"}


def test_the_least_recently_used_entries_make_room(root, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for key in "ab":
        fetch(key, key * 1000)
    for entry in root.iterdir():
        os.utime(entry, (0, 0))
    fetch("a", "")
    fetch("c", "c" * 1000)
    assert (len(fetch("a", "")), len(fetch("b", ""))) == (1000, 0)


def test_a_full_disk_costs_only_time(root, caplog):
    def write(folder):
        if folder.parent == root:
            raise OSError(errno.ENOSPC, "No space left on device")

    assert cache.cached("a", write, lambda folder: "loaded") == "loaded"
    assert "No space left" in caplog.text and "SAMEBITS_CACHE" in caplog.text


def test_so_does_a_cache_that_cannot_be_made(root, caplog):
    root.write_text("a file is in the way")
    assert [fetch("a", "1"), fetch("a", "2")] == ["1", "2"]
    assert "cannot use the cache" in caplog.text


def test_a_folder_that_others_can_write_to_is_not_trusted(root, caplog):
    fetch("a", "1")
    root.chmod(0o777)
    assert fetch("a", "2") == "2"
    assert "other users" in caplog.text
