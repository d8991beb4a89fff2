"""Arrays come through a pipe unchanged, whether they go to memory or to disk."""

import io
import tempfile

import numpy as np
import pytest

from samebits.content import release_pages
from samebits.errors import BackendError
from samebits.runners import transfer

LARGE = np.arange(5 << 20, dtype=np.float32).reshape(5, -1)
ARRAYS = [np.int8([1, 2, 3]), LARGE.T, LARGE[:, :9:2], np.zeros((0, 2)), np.array(["a"], object)]


def sent(item):
    transfer.send(item, pipe := io.BytesIO())
    return pipe.getvalue()


@pytest.mark.parametrize("may_spill", [False, True])
def test_arrays_arrive_and_survive_eviction(may_spill):
    found = transfer.receive(io.BytesIO(sent(ARRAYS)), may_spill)
    assert found[1].flags.writeable is not may_spill and found[1].flags.aligned
    for _ in range(2):
        assert all(x.dtype == y.dtype and np.array_equal(x, y) for x, y in zip(found, ARRAYS))
        release_pages()


@pytest.mark.parametrize("may_spill", [False, True])
def test_a_sender_that_died_half_way(may_spill):
    with pytest.raises(EOFError):
        transfer.receive(io.BytesIO(sent(LARGE)[:-1]), may_spill)


def test_a_folder_that_cannot_hold_them(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(BackendError, match=r"missing.*TMPDIR"):
        transfer.receive(io.BytesIO(sent(LARGE)), True)
