"""`--per-folder`: a reference and results for each camera."""

import os
import shutil

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import FittedReference
from tests.support import inspected, stores, synthetic
from tests.support.inspected import run

SCORE = "score", "new", "--reference", "refs", "-o", "new/out", "--per-folder"


@pytest.fixture(scope="module")
def site(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("site")
    for camera in "gate", "yard":
        inspected.write_parts(folder / "normal" / camera, "stuvwxyz", flawed=False)
        inspected.write_parts(folder / "new" / camera, ["monday/a"])
    synthetic.write_image(folder / "masks/yard.png", np.pad(np.full((8, 8), 255, np.uint8), [(40, 0), (0, 56)]))
    with session_client.as_current():
        assert (
            run("fit", folder / "normal", "-o", folder / "refs", "--per-folder", "--ignore", folder / "masks")[0] == 0
        )
    return folder


@pytest.fixture(autouse=True)
def here(site, tmp_path, monkeypatch, client):
    monkeypatch.chdir(shutil.copytree(site, tmp_path, dirs_exist_ok=True))


def test_each_camera_is_scored_as_it_would_be_alone():
    assert [
        FittedReference.read(Folder.at(f"refs/{c}")).contents.settings.ignore is None for c in ("gate", "yard")
    ] == [1, 0]
    assert run(*SCORE)[0] == run(*SCORE)[0] == 0 and sorted(os.listdir("new/out")) == ["gate", "yard"]
    gate, yard = (sbc.open_results(f"new/out/{camera}") for camera in ("gate", "yard"))
    assert yard.summary.equals(sbc.score("new/yard", "refs/yard", "alone").summary)
    assert set(gate.events.camera) == {"gate"} and not set(gate.events.id) & set(yard.events.id)
    assert set(sbc.export("new/out", "flagged").item) == {"gate/monday/a.png", "yard/monday/a.png"}
    assert sbc.forget("new/out", "yard/monday/a.png").item.tolist() == ["yard/monday/a.png"]
    assert [len(sbc.open_results(f"new/out/{camera}")) for camera in ("gate", "yard")] == [1, 0]


def test_a_camera_that_cannot_learn_is_still_scored(caplog):
    shutil.copytree("new/gate", "new/attic")
    cameras = sbc.score("new", "refs", "new/out", per_folder=True, learn=True)
    assert [len(results) for results in cameras.values()] == [1, 1] and list(cameras.failed) == ["attic"]
    assert caplog.text.count("is scored, and not learned") == 2


def test_reclaim_serves_every_camera_even_if_one_is_damaged(tmp_path):
    run(*SCORE)
    stray = tmp_path / "new/out/yard/states/stray.json"
    stray.write_text("x" * 100)
    assert run("reclaim", "new/out")[0] == 0 and not stray.exists()
    stray.write_text("x")
    (tmp_path / "new/out/gate/zarr.json").write_text("{")
    status, _, (line,) = run("reclaim", "new/out")
    assert status == 1 and "camera gate" in line and not stray.exists()


def test_a_camera_that_fails_stops_no_other(tmp_path):
    inspected.write_parts(tmp_path / "new", ["attic/a", "loose"])
    (tmp_path / "new/lost").symlink_to("unmounted")
    status, output, lines = run(*SCORE)
    assert status == 1 and len(output.splitlines()) == 2 and any("loose.png" in line for line in lines)
    assert sorted(line.split(":")[1] for line in lines if line.startswith("Failed")) == [
        " camera attic",
        " camera lost",
    ]
    cameras = sbc.score("new", "refs", "new/out", per_folder=True)
    assert list(cameras) == ["gate", "yard"] and "refs/attic: no such" in cameras.failed["attic"]
    assert "if the camera was renamed" in cameras.failed["attic"]
    assert stores.last_run(tmp_path / "new/out/yard")["outcome"] == "nothing to do"
    (tmp_path / "new/out/gate/zarr.json").write_text("{")
    status, output, (line,) = run("forget", "new/out", "--older-than", "0s")
    assert status == 1 and "forgot 1 item" in output and "camera gate" in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("score new --reference refs/gate -o out", "is one reference store"),
        ("score new --reference absent -o out", "no such"),
        ("score new normal --self -o out", "one folder"),
        ("score new --self --root . -o out", "--root"),
        ("fit normal/gate -o out", "holds no folders"),
        ("fit normal -o normal", "another folder"),
        ("fit normal -o out --size 1", "--size"),
    ],
)
def test_a_wrong_call_is_one_line(tmp_path, words, message):
    status, _, (line,) = run(*words.split(), "--per-folder")
    assert status == 2 and message in line and not (tmp_path / "out").exists()
