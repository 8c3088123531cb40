"""Processes that die, join and leave. A rerun gives the same bytes as an undisturbed run."""

import os
import shutil
import signal
import socket

import pytest

import dask_sbc as sbc
from tests.support import stores, synthetic
from tests.support.processes import Cluster, Tripwire, wait_until

MIDWAY = {"score": 5, "fit": 22, "ingest": 4}
MARKERS = {"score": "parts/*/*.npz", "fit": "[!d]*/*/done", "ingest": "items/*/*.done"}  # a fit removes decoded/


@pytest.fixture(scope="module")
def tripwire(tmp_path_factory):
    return Tripwire(tmp_path_factory.mktemp("tripwire"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tripwire):
    with Cluster(tmp_path_factory.mktemp("cluster"), stores.SMALL_TASKS, prepare=tripwire.install) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def material(tmp_path_factory, cluster):
    """With each command's undisturbed output under its name."""
    folder = stores.make_material(tmp_path_factory.mktemp("material"))
    cluster.run(*stores.arguments("fit", folder, folder / "reference"))
    (folder / "fit").symlink_to("reference")
    for command in "score", "ingest":
        cluster.run(*stores.arguments(command, folder, folder / command))
    return folder


@pytest.fixture
def held(cluster, material, tripwire, tmp_path):
    """Start a command, and return its process once the worker is held midway."""

    def start(command):
        tripwire.arm(MIDWAY[command])
        client = cluster.command(*stores.arguments(command, material, tmp_path))
        tripwire.wait(client)
        return client

    yield start
    tripwire.release()


@pytest.mark.parametrize("victim", ["worker", "client", "scheduler"])
@pytest.mark.parametrize("command", stores.COMMANDS)
def test_a_rerun_after_a_kill_resumes_and_is_bit_identical(
    cluster, material, tripwire, held, tmp_path, command, victim
):
    client = held(command)
    finished = stores.stamps(tmp_path, MARKERS[command])
    assert 0 < len(finished) < (9 if command == "score" else len(stores.stamps(material / command, MARKERS[command])))
    cluster.strike(victim, client)
    tripwire.release()
    status, log = client.wait(), client.log.read_text()
    assert status == {"worker": 0, "client": -signal.SIGKILL, "scheduler": 2}[victim], log
    if victim == "scheduler":
        assert "run the command again" in log.splitlines()[-1]
    cluster.run(*stores.arguments(command, material, tmp_path))
    assert stores.content(tmp_path) == stores.content(material / command)
    if victim != "worker" and command == "score":  # its parts are gone in the end
        assert stores.last_run(tmp_path)["frames"] < stores.last_run(material / "score")["frames"]
    elif victim != "worker":  # a worker's finished tasks are done again if their results were lost with it
        assert finished.items() <= stores.stamps(tmp_path).items()


def test_a_second_writer_is_refused_and_told_who_holds_the_store(cluster, material, tripwire, held, tmp_path):
    first = held("score")
    second = cluster.command(*stores.arguments("score", material, tmp_path))
    assert second.wait() == 2
    assert f"process {first.pid} on {socket.gethostname()}" in second.log.read_text()
    tripwire.release()
    assert first.wait() == 0
    assert stores.content(tmp_path) == stores.content(material / "score")


def test_workers_join_and_leave_during_a_run(cluster, material, tripwire, held, tmp_path):
    client, first = held("score"), cluster.workers.pop()
    cluster.add_worker()
    first.terminate()
    assert client.wait() == 0, client.log.read_text()  # the first is still held, so the second did the rest
    tripwire.release()
    first.wait()
    shutil.rmtree(tmp_path / "parts", ignore_errors=True)  # where the first may have left its span, too late
    assert stores.content(tmp_path) == stores.content(material / "score")


def test_the_scheduler_keeps_no_record_for_each_task(cluster, material, tmp_path):
    def counts(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans.values()
        return dask_scheduler.n_tasks, sum(len(span.groups) for span in spans)

    with cluster.client() as client:
        before = client.run_on_scheduler(counts)
        cluster.run(*stores.arguments("score", material, tmp_path))
        tasks, groups = (now - then for now, then in zip(client.run_on_scheduler(counts), before, strict=True))
    assert 0 < groups < tasks / 3


def _die_on_poison():
    from dask_sbc.media import videos

    read = videos.read
    videos.read = lambda source, *rest: os.kill(os.getpid(), 9) if "poison" in source.name else read(source, *rest)


def test_an_item_that_kills_its_worker_fails_alone(material, tmp_path):
    poison = synthetic.write_video(tmp_path / "a-poison.mp4", synthetic.clip(7, 96, 24, 48))
    impatient = stores.SMALL_TASKS | {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}
    with Cluster(tmp_path / "cluster", impatient, prepare=_die_on_poison) as cluster:
        client = cluster.command(*stores.arguments("score", material, tmp_path / "results"), poison)
        while wait_until(lambda: not client.is_alive() or not cluster.workers[-1].is_alive()) and client.is_alive():
            cluster.add_worker()
    assert client.wait() == 1, client.log.read_text()
    results = sbc.open_results(tmp_path / "results")
    assert "killed its worker" in results.failed.pop(poison.name)
    assert stores.findings(results) == stores.findings(sbc.open_results(material / "score"))
    assert len(cluster.workers) < 8  # not a death for each of its twelve windows
