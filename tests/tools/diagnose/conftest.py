import pytest

from samebits.tools.diagnose.compare import all_runners


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


@pytest.fixture(autouse=True)
def without_compilers(monkeypatch):
    """The compiled back ends have their own tests, and take most of the time here."""
    monkeypatch.setattr(all_runners, "ON_REQUEST", (*all_runners.ON_REQUEST, "cpu", "gpu"))
