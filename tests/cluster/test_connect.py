"""Which local cluster a command or a function starts when none is named."""

import pytest

import dask_sbc as sbc
from dask_sbc.cluster import connect
from tests.support import synthetic
from tests.support.inspected import run


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The processes that each cluster was to have, on a machine of eight cores and 7 GB where a kilobyte is much."""
    started, start = [], connect._start
    monkeypatch.setattr(connect, "_start", lambda workers: started.append(workers) or start(None))
    for name, value in ("CPU_COUNT", 8), ("MEMORY_LIMIT", 7 * 10**9), ("_MUCH_VIDEO_BYTES", 1000):
        monkeypatch.setattr(connect, name, value)
    monkeypatch.chdir(tmp_path)
    synthetic.write_video(tmp_path / "a.mp4", synthetic.clip(0, 12, 32, 48))
    return started


def test_a_command_with_much_video_starts_as_many_processes_as_fit_in_memory(started):
    assert run("ingest", "a.mp4", "-o", "corpus")[0] == run("fit", "a.mp4", "-o", "ref")[0] == 0
    assert started == [3, 3]


def test_watching_several_cameras_starts_a_process_for_each(started, monkeypatch):
    monkeypatch.setattr("dask_sbc.flows.watch.in_threads", lambda *_: [])
    run("watch", "a=rtsp://127.0.0.1:1/a", "b=rtsp://127.0.0.1:1/b", "-o", "two")
    run("watch", "rtsp://127.0.0.1:1/a", "-o", "one")
    assert started == [2, None]


def test_a_function_a_small_job_and_a_chosen_number_are_left_alone(started, monkeypatch):
    sbc.ingest("a.mp4", "function")
    run("ingest", "a.mp4", "-o", "chosen", "--workers", 1)
    monkeypatch.setattr(connect, "_MUCH_VIDEO_BYTES", 10**6)
    run("ingest", "a.mp4", "-o", "small")
    assert started == [None, 1, None]
