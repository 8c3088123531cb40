"""`forget`: what goes, what stays, and that it stays gone."""

import os
import shutil
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import zarr

import dask_sbc as sbc
from dask_sbc.flows import forgetting
from tests.support import inspected, stores, synthetic
from tests.support.inspected import run


@pytest.fixture(scope="module")
def reference(tmp_path_factory, session_client):
    with session_client.as_current():
        return inspected.fit_parts(tmp_path_factory.mktemp("parts")).url


@pytest.fixture
def score(reference, tmp_path, client, monkeypatch):
    """Scores `new` into `out`, and gives the items there. It has run once, on a, b and c."""
    monkeypatch.chdir(tmp_path)
    inspected.write_parts(tmp_path / "new", "abc")

    def score(**options):
        return list(sbc.score("new", reference, "out", **options))

    score()
    return score


def test_a_named_item_goes_with_its_files_and_returns_only_when_changed_or_asked_for(score, tmp_path):
    sources, before = stores.stamps(tmp_path / "new"), stores.content(tmp_path / "out")
    assert "would forget 2 items" in run("forget", "out", "a.png", "b.png", "--dry-run")[1]
    assert stores.content(tmp_path / "out") == before
    gone = sbc.forget("out", ["a.png", "b.png"])
    after = stores.content(tmp_path / "out")
    held, left = (sum(len(data) for name, data in files.items() if "items/" in name) for files in (before, after))
    assert gone.bytes.sum() == pytest.approx(held * 2 / 3, rel=0.02) and left < held
    assert b"a.png" not in after["events.csv"] + after["summary.csv"] and stores.stamps(tmp_path / "new") == sources
    os.utime("new/a.png", (1e9, 1e9))
    assert score() == ["c.png"] and score(root=".") == ["new/c.png"]
    synthetic.write_image(tmp_path / "new/b.png", inspected.part(9))
    assert score() == ["b.png", "c.png"]
    assert score(again=True) == score() == ["a.png", "b.png", "c.png"]


def test_age_counts_from_the_first_scoring_unless_the_cameras_clock_is_trusted(score, tmp_path):
    today, long_ago = f"{datetime.now(UTC):%Y%m%d%H}", (time.time() - 31 * 86400,) * 2
    inspected.write_parts(tmp_path / "new", ["2000010100", today])
    (tmp_path / "new/broken.png").write_text("No picture.")
    for name in "a", "broken", today:
        os.utime(f"new/{name}.png", long_ago)
    score(name_time="%Y%m%d%H", time_zone="UTC")
    os.remove("new/b.png")
    (tmp_path / "out/runs/20200101T000000Z-0.json").write_text("{}")
    assert sbc.forget("out", older_than="30d").empty and len(os.listdir("out/runs")) == 2
    gone = sbc.forget("out", older_than="30d", by_recording=True)
    assert gone.item.tolist() == ["2000010100.png", "a.png", "broken.png"]
    assert score() == [f"{today}.png", "b.png", "c.png"] and not sbc.open_results("out").failed
    assert sbc.forget("out", missing=True)[["item", "reason"]].to_numpy().tolist() == [["b.png", "missing"]]


def test_scoring_an_item_again_does_not_make_it_younger(score, tmp_path):
    for path in tmp_path.glob("out/items/**/*"):
        os.utime(path, (time.time() - 31 * 86400,) * 2)
    synthetic.write_image(tmp_path / "new/a.png", inspected.part(9))
    sbc.score("new", {"other": inspected.part(50), "good": inspected.part(51)}, "out")
    old = sbc.forget("out", older_than="30d").item
    assert [name.split()[0] for name in old] == ["a.png", "b.png", "c.png"] and list(sbc.open_results("out")) == [
        "a.png"
    ]


@pytest.mark.parametrize("in_its_place", [None, "", "z"])
def test_missing_keeps_what_may_have_moved_or_be_unmounted(score, tmp_path, in_its_place):
    os.rename("new", "elsewhere")
    if in_its_place is not None:
        os.mkdir("new")
        inspected.write_parts(tmp_path / "new", in_its_place)
    status, output, (warning,) = run("forget", "out", "--missing")
    assert status == 0 and "forgot 0 items" in output and "keeps 3 items" in warning


def test_missing_keeps_a_renamed_file_and_a_folder_can_be_named(score):
    os.rename("new/a.png", "new/z.png")
    assert sbc.forget("out", missing=True).empty
    assert score(root=".") == ["new/b.png", "new/c.png", "new/z.png"]
    assert len(sbc.forget("out", "new/")) == 3


def test_what_is_forgotten_while_unmounted_stays_so_until_it_has_long_been_gone(score, tmp_path, monkeypatch):
    shutil.move("new", "unmounted")
    assert [len(sbc.forget("out", older_than="0s")) for _ in range(3)] == [3, 0, 0]
    shutil.move("unmounted", "new")
    assert score() == []
    os.remove("new/a.png")
    monkeypatch.setattr("dask_sbc.store.identity._ABSENCE", timedelta(0))
    for _ in range(2):
        assert "a.png" in (tmp_path / "out/zarr.json").read_text()
        sbc.forget("out", older_than="30d")
    assert "a.png" not in (tmp_path / "out/zarr.json").read_text() and score() == []


def test_an_item_is_named_as_the_summary_spells_it(score):
    os.rename("new/a.png", "new/=a.png")
    score()
    assert "'=a.png" in Path("out/summary.csv").read_text()
    assert sbc.forget("out", "'=a.png").item.tolist() == ["=a.png"]


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_second_run_finishes_what_an_interrupted_one_left(score, monkeypatch, is_deleted):
    if is_deleted:
        os.remove("new/a.png")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(forgetting, "write_tables", interrupt)
        sbc.forget("out", "a.png")
    assert list(sbc.open_results("out")) == ["b.png", "c.png"]
    (pes,) = map(zarr.open_array, Path("out").glob("items/*/pes"))
    assert not np.isnan(pes[:]).any()
    assert run("forget", "out", "a.png")[0] == 0
    assert np.isnan(pes[0]).all() and "a.png" not in Path("out/summary.csv").read_text()


def test_wrong_calls_get_one_line_and_change_nothing(score, tmp_path, reference):
    before = stores.content(tmp_path / "out")
    calls = {("out",): "say what", ("out", "a.png", "z.png"): "no item 'z.png'", ("absent", "--missing"): "no such"}
    calls |= {("new", "--missing"): "not a results store", (reference, "--missing"): "is a reference store"}
    calls |= {
        ("out", f"--older-than={age}"): "a time with a unit" for age in ("30", "-1d", "d", "3 moons", "1M", "", "9e99d")
    }
    for words, message in calls.items():
        status, _, (line,) = run("forget", *words)
        assert status == 2 and message in line
    assert stores.content(tmp_path / "out") == before and not (tmp_path / "absent").exists()
