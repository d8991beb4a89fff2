import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless SAMEBITS_CACHE says where to keep theirs."""
    os.environ.setdefault("SAMEBITS_CACHE", str(tmp_path_factory.mktemp("cache")))
