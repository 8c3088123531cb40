import gc
import os

os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"  # for these three, see cluster/connect.py
os.environ["DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL"] = "500ms"
os.environ["DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED"] = "False"
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # the tests run on every core
os.environ["DASK_SBC__SETTLE"] = "0s"
os.environ["DASK_SBC__DASHBOARD_ADDRESS"] = "127.0.0.1:0"

# The environment above must be set before Dask is imported.
from contextlib import contextmanager

import pytest


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all that was imported


@contextmanager
def _loopback_client(workers, threads, processes):
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            processes=processes,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def worker_processes(count):
    """A current client of `count` real worker processes."""
    with _loopback_client(count, 1, processes=True) as client, client.as_current():
        yield client


@pytest.fixture(scope="session")
def session_client():
    """Threads of this process. Fixtures that outlive a test use it `as_current()`."""
    with _loopback_client(1, 2, processes=False) as client:
        yield client


@pytest.fixture
def client(session_client):
    """The session's client, current for one test."""
    with session_client.as_current():
        yield session_client
