"""A rerun does only what is due, a growing file waits, and superseded data can be reclaimed."""

import os
import shutil
import time

import dask.config
import pytest

import dask_sbc as sbc
from dask_sbc import SbcError
from dask_sbc.media import videos
from dask_sbc.store.folder import Folder
from dask_sbc.store.reclaim import reclaim
from tests.support import stores, synthetic


@pytest.fixture(scope="module")
def material(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("material")
    for seed in range(3):
        synthetic.write_video(folder / f"new/{seed}.mp4", synthetic.clip(seed, 16, 24, 32))
    with session_client.as_current(), dask.config.set(stores.SMALL):
        sbc.fit(folder / "new/0.mp4", folder / "reference")
        sbc.fit(folder / "new/1.mp4", folder / "other")
    return folder


@pytest.fixture(autouse=True)
def here(material, tmp_path, monkeypatch, client):
    monkeypatch.chdir(shutil.copytree(material, tmp_path, dirs_exist_ok=True))


def run(command, reference="reference", **options):
    return sbc.score("new", reference, "out", **options) if command == "score" else sbc.ingest("new", "out")


def counts(folder):
    record = stores.last_run(folder / "out")
    return record["items_done"], record["items_skipped"], record["items_failed"]


@pytest.mark.parametrize("command", ["score", "ingest"])
def test_a_rerun_with_nothing_new_runs_no_task_and_writes_only_its_record(client, tmp_path, command):
    run(command)
    before, tasks = stores.stamps(tmp_path / "out"), client.cluster.scheduler.n_tasks
    run(command)
    assert client.cluster.scheduler.n_tasks == tasks
    assert [path.parent.name for path, _ in stores.stamps(tmp_path / "out").items() - before.items()] == ["runs"]


@pytest.mark.parametrize("command", ["score", "ingest"])
def test_a_rerun_does_what_is_new_changed_or_failed(tmp_path, command):
    (tmp_path / "new/broken.mp4").write_text("not a video")
    assert list(run(command).failed) == ["broken.mp4"]
    before = stores.stamps(tmp_path / "out/items")
    run(command)
    assert counts(tmp_path) == (0, 3, 1)
    for name in "1", "added", "broken":
        synthetic.write_video(tmp_path / f"new/{name}.mp4", synthetic.clip(9, 16, 24, 32))
    assert not run(command).failed
    assert counts(tmp_path) == (3, 2, 0)
    assert before.items() < stores.stamps(tmp_path / "out/items").items()


def test_another_reference_scores_anew_and_reclaiming_leaves_what_a_fresh_run_would(tmp_path):
    run("score")
    results = run("score", "other")
    assert counts(tmp_path) == (3, 0, 0)

    def size():
        return sum((tmp_path / "out" / name).stat().st_size for name in stores.content(tmp_path / "out"))

    before = size()
    freed = reclaim(Folder.at("out"))
    assert freed == before - size() > 0
    assert stores.findings(results) == stores.findings(sbc.score("new", "other", "fresh"))
    assert stores.stamps(tmp_path / "out/items").keys() == {
        tmp_path / "out" / path.relative_to(tmp_path / "fresh") for path in stores.stamps(tmp_path / "fresh/items")
    }


def test_reclaiming_a_reference_and_a_corpus_leaves_what_a_fresh_run_would(tmp_path):
    with dask.config.set(stores.SMALL):
        for output in "reference", "fresh-reference":
            sbc.fit("new/2.mp4", output, overwrite=True)
    sbc.ingest("new", "corpus")
    synthetic.write_video(tmp_path / "new/1.mp4", synthetic.clip(9))
    for output in "corpus", "fresh-corpus":
        sbc.ingest("new", output)
    for store in "reference", "corpus":
        assert reclaim(Folder.at(store)) > 0
        assert stores.content(tmp_path / store) == stores.content(tmp_path / f"fresh-{store}")


def test_a_removal_that_is_cut_short_is_not_resumed_from(tmp_path, monkeypatch):
    def die_midway(path):
        next(path.glob("pes/c.*")).unlink()
        raise OSError("killed")

    expected = stores.findings(run("score"))
    run("score", "other")
    with monkeypatch.context() as patch, pytest.raises(SbcError, match="killed"):
        patch.setattr(shutil, "rmtree", die_midway)
        reclaim(Folder.at("out"))
    assert stores.findings(run("score")) == expected


@pytest.mark.parametrize("command", ["score", "ingest"])
def test_a_file_that_was_just_written_is_left_for_the_next_run(tmp_path, command):
    for path in tmp_path.glob("new/*"):
        os.utime(path, (0, time.time() - (0 if path.stem == "1" else 7200)))
    with dask.config.set({"sbc.settle": "1h"}):
        made = run(command)
    assert (list(made), made.failed) == (["0.mp4", "2.mp4"], {})
    assert len(run(command)) == 3


@pytest.mark.parametrize("command", ["score", "ingest"])
@pytest.mark.parametrize("readable", [True, False])
def test_a_file_that_grows_while_it_is_read_is_left_for_the_next_run(tmp_path, monkeypatch, command, readable):
    growing, probe = tmp_path / "new/1.mp4", videos.probe
    whole = growing.read_bytes()
    growing.write_bytes(whole if readable else whole[:500])

    def probe_as_it_grows(source):
        try:
            return probe(source)
        finally:
            if source.name == growing.name:
                growing.write_bytes(whole + b"\0\0\0\x08free")

    with monkeypatch.context() as patch:
        patch.setattr(videos, "probe", probe_as_it_grows)
        made = run(command)
    assert (list(made), made.failed) == (["0.mp4", "2.mp4"], {})
    assert len(run(command)) == 3
