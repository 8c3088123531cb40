"""Calls work from threads and from tasks, and leave the caller's process as they found it."""

import gc
import json
import logging
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import dask
import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from distributed import Client
from threadpoolctl import threadpool_info, threadpool_limits

import dask_sbc as sbc
from dask_sbc.cli.main import main
from dask_sbc.cluster.connect import connect
from dask_sbc.cluster.tasks import result_of, submit
from dask_sbc.config import setting
from dask_sbc.engine import cache
from dask_sbc.engine.executor import Call
from dask_sbc.engine.ignoring import ignored_pixels
from dask_sbc.flows import frames, worker_cache
from dask_sbc.media.images import open_image
from dask_sbc.process_state import _cache_clearers, keep_freed_arrays, one_blas_thread
from tests.conftest import worker_processes
from tests.support import synthetic
from tests.support.stores import findings

PATIENCE = 240  # seconds after which a deadlock fails its test


@pytest.fixture(scope="module")
def material(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("material")
    for seed in range(4):
        synthetic.write_image(folder / f"normal/{seed}.png", synthetic.image(seed))
    synthetic.write_image(folder / "new/a.png", np.hstack([synthetic.image(0)[:, :32], synthetic.image(9)[:, 32:]]))
    mask = np.zeros((48, 64), np.uint8)
    mask[:8, :8] = 255
    with session_client.as_current():
        sbc.fit(folder / "normal", folder / "reference", ignore=synthetic.write_image(folder / "mask.png", mask))
        score(folder, folder / "expected")
    return folder


def score(material, output):
    return findings(sbc.score(material / "new", material / "reference", output))


def expected(material):
    return findings(sbc.open_results(material / "expected"))


def thread_limits():
    return {library["filepath"]: library["num_threads"] for library in threadpool_info()}


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "asyncio", "distributed", "dask_sbc")]
    return {
        "warnings": list(warnings.filters),
        "logging": [(log.level, list(log.filters), [handler.level for handler in log.handlers]) for log in loggers],
        "threads": thread_limits(),
        "configuration": json.dumps(dask.config.config, default=str, sort_keys=True),
        "environment": {name: value for name, value in os.environ.items() if name != "__DASK_PARENT_PID"},  # Dask's own
    }


@pytest.fixture
def other():
    """Enters context managers in another thread. `other.leave()` leaves them there."""

    class Other:
        def enter(self, manager):
            return pool.submit(stack.enter_context, manager).result(PATIENCE)

        def leave(self):
            pool.submit(stack.close).result(PATIENCE)

    stack = ExitStack()
    with ThreadPoolExecutor(1) as pool:
        yield Other()
        Other().leave()


def test_a_call_outlasts_the_one_that_started_the_cluster(material, tmp_path, other):
    other.enter(connect())
    with connect() as client:
        cluster = client.cluster
        other.leave()
        assert client.status == "running"
        assert score(material, tmp_path) == expected(material)
    assert cluster.status.name == "closed"


@pytest.mark.parametrize("workers", [None, 1])
def test_calls_from_several_threads(material, tmp_path, workers):
    with dask.config.set({"sbc.workers": workers}), ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda name: score(material, tmp_path / name), "abcd", timeout=PATIENCE))
    assert found == [expected(material)] * 4


def test_the_temporary_client_is_not_the_users(other):
    other.enter(connect())
    with pytest.raises(ValueError, match="No clients found"):
        Client.current()
    assert dask.delayed(lambda: threading.current_thread().name)().compute().startswith("ThreadPoolExecutor")


def test_calls_inside_tasks_use_the_tasks_cluster(material, tmp_path):
    with worker_processes(1) as client:
        tasks = [client.submit(score, material, tmp_path / name) for name in "ab"]
        assert [task.result(PATIENCE) for task in tasks] == [expected(material)] * 2
        assert {event["command"] for _, event in client.get_events("sbc")} == {"score"}


def fit_mixture(seed):
    masks = np.random.default_rng(seed).random((40, 4, 4)) < 0.5
    return sbc.WeightedBernoulliMixture(2, random_state=0).fit(masks).means_.tolist()


def test_calls_that_fill_every_thread_of_the_users_default_cluster(material, tmp_path, session_client):
    wanted = [fit_mixture(seed) for seed in range(2)]
    with Client(session_client.scheduler.address) as client:
        tasks = [client.submit(score, material, tmp_path / name) for name in "ab"]
        assert [task.result(PATIENCE) for task in tasks] == [expected(material)] * 2
        assert [task.result(PATIENCE) for task in client.map(fit_mixture, range(2))] == wanted


def test_nothing_outlives_a_call(material, tmp_path):
    zarr.save_array(tmp_path / "a.zarr", synthetic.image(1))
    with connect():  # libraries add filters for their own warnings when they are first imported
        sbc.write_report(material / "expected")
    calls = [
        lambda: sbc.fit(material / "normal", tmp_path / "reference", ignore=material / "mask.png"),
        lambda: sbc.score([material / "new", tmp_path / "a.zarr"], material / "reference", tmp_path / "results"),
        lambda: sbc.write_report(tmp_path / "results"),
        lambda: sbc.rank(material / "new", material / "reference"),
        lambda: main(["ingest", f"{material}/new", "-o", f"{tmp_path}/corpus", "--workers=1"], standalone_mode=False),
    ]
    with threadpool_limits(2), dask.config.set({"sbc.tune-allocator": False}):
        before = process_state()
        for call in calls:
            call()
            assert process_state() == before
            caches = [getattr(clear, "__self__", None) for clear in _cache_clearers]
            assert not worker_cache._caches and not any(one._entries for one in caches if isinstance(one, cache.Cache))
            assert ignored_pixels.cache_info().currsize == frames._probed.cache_info().currsize == 0


def test_caches_last_until_the_last_call_ends(material, tmp_path, other):
    other.enter(connect())
    score(material, tmp_path)
    assert worker_cache._caches
    other.leave()
    assert not worker_cache._caches


def test_a_warning_filter_goes_although_another_thread_has_saved_it(material, other):
    before = list(warnings.filters)
    other.enter(open_image(str(material / "mask.png")))
    with warnings.catch_warnings():
        other.leave()
        assert warnings.filters == before
    assert warnings.filters == before


def test_overlapping_blas_limits(other):
    with threadpool_limits(2):
        before = thread_limits()
        other.enter(one_blas_thread())
        with one_blas_thread():
            other.leave()
            assert set(thread_limits().values()) == {1}
        assert thread_limits() == before and 2 in before.values()


def test_a_library_that_is_loaded_later_is_limited_too():
    script = """
import numpy, threadpoolctl
from dask_sbc.process_state import one_blas_thread
with one_blas_thread():
    import sklearn.cluster
    with one_blas_thread():
        print({library["num_threads"] for library in threadpoolctl.threadpool_info()})
"""
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "{1}\n"


def test_only_the_stray_timeouts_of_our_own_cluster_go_unreported(caplog):
    with connect() as client:
        loop = client.cluster.loop.asyncio_loop
    for error in TimeoutError("Timeout"), TimeoutError("a real one"):
        loop.create_future().set_exception(error)
    gc.collect()
    assert [str(record.exc_info[1]) for record in caplog.records if record.name == "asyncio"] == ["a real one"]


def is_tuned():
    return keep_freed_arrays.cache_info().currsize == 1


@pytest.mark.parametrize(
    ("workers", "configured", "tuned"), [(None, None, False), (None, True, True), (1, None, True), (1, False, False)]
)
def test_the_allocator_is_tuned_in_our_own_workers_or_on_request(workers, configured, tuned):
    keep_freed_arrays.cache_clear()
    settings = {"sbc.workers": workers, "sbc.tune-allocator": configured, "sbc.cache": "7 MB"}
    with dask.config.set(settings), connect() as client:
        assert result_of(submit(client, Call("ask", is_tuned))) == tuned
        assert result_of(submit(client, Call("ask", setting, "cache"))) == 7_000_000
    assert is_tuned() == (tuned and workers is None)


def test_the_users_worker_processes_are_tuned_only_as_deployed():
    deployed = dask.config.collect(paths=[Path(__file__).parents[2] / "deploy/dask.yaml"], env={})["sbc"]
    with worker_processes(1) as client:
        assert not result_of(submit(client, Call("ask", is_tuned)))
        client.run(lambda: bool(dask.config.set({"sbc": deployed})))
        assert result_of(submit(client, Call("ask", is_tuned)))


def test_the_command_line_tunes_its_own_process(material, tmp_path):
    keep_freed_arrays.cache_clear()
    assert CliRunner().invoke(main, ["ingest", str(material / "new"), "-o", str(tmp_path / "corpus")]).exit_code == 0
    assert is_tuned()
