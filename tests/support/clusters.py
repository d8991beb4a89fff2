"""A Dask cluster that only this machine can reach."""

import pytest


def loopback_cluster(workers):
    """Even without a dashboard, a scheduler serves HTTP on every interface unless told not to."""
    return pytest.importorskip("distributed").LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
