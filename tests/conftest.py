import gc
import os

import pytest

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.backends.gpu.fixtures"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for the whole run, so that pytest-xdist's workers build nothing twice."""
    from tests.support.caches import keep_caches_in
    from tests.support.precompiled import precompile_intrinsics_in

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    folder.mkdir(exist_ok=True)
    keep_caches_in(folder)
    precompile_intrinsics_in(folder)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection makes lasts for the whole run, so the garbage collector need not scan it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
