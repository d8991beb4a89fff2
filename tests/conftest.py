import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.backends.gpu.fixtures"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    from tests.support.caches import keep_caches_in

    keep_caches_in(tmp_path_factory.mktemp("cache"))
