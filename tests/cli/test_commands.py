"""The command line: good calls, `info`, and bad input, which gets one line and costs nothing."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from dask_sbc.cli.main import main
from tests.support import synthetic


def run(command):
    return CliRunner().invoke(main, command.split(), catch_exceptions=False)


def errors(stderr):
    return [line for line in stderr.splitlines() if not line.startswith(("Warning:", "Dashboard:"))]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def material(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("material")
    for seed, name in enumerate("ab"):
        synthetic.write_video(folder / f"videos/{name}.mp4", synthetic.clip(seed))
        synthetic.write_image(folder / f"images/{name}.png", synthetic.image(seed))
    synthetic.write_video(folder / "namesake/a.mp4", synthetic.clip(5))
    (folder / "empty").mkdir()
    (folder / "theirs").mkdir()
    for name in "notes.txt", "text.mp4", "text.png", "text.npy", "theirs/summary.csv":
        (folder / name).write_text("Neither a video nor an image.\n")
    (folder / "nothing.mp4").touch()
    with session_client.as_current(), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command in "ingest videos -o corpus", "fit videos -o ref", "score videos --reference ref -o results":
            assert run(command).exit_code == 0
    for store in "corpus", "ref", "results":
        manifest = shutil.copytree(folder / store, folder / f"newer-{store}") / "zarr.json"
        document = json.loads(manifest.read_text())
        document["attributes"]["dask_sbc"]["format_version"] += 1
        manifest.write_text(json.dumps(document))
    (shutil.copytree(folder / "ref", folder / "damaged") / "zarr.json").write_text("{")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(material, tmp_path, monkeypatch, client):
    monkeypatch.chdir(shutil.copytree(material, tmp_path / "here"))


BAD_SOURCES = {
    "absent.mp4": "no such file",
    "empty": "holds no",
    "notes.txt": "not a video",
    "text.mp4": "not a video",
    "nothing.mp4": "not a video",
    "text.png": "not an image",
    "text.npy": "cannot be read",
    "results": "results store",
    "newer-corpus": "version",
}
BAD_CALLS = [
    *[
        (f"{command} {source} -o out", source, cause)
        for command in ("ingest", "fit", "score --reference ref")
        for source, cause in BAD_SOURCES.items()
    ],
    *[
        (f"{command} videos -o {output}", output, cause)
        for command, other in (("ingest", "ref"), ("fit", "results"), ("score --reference ref", "corpus"))
        for output, cause in (("theirs", "already holds"), (other, "store"), ("notes.txt", ""), ("notes.txt/out", ""))
    ],
    ("score videos --reference absent -o out", "absent", "no such file"),
    ("score videos --reference empty -o out", "empty", "holds no"),
    ("score videos --reference text.mp4 -o out", "text.mp4", "not a video"),
    ("score videos --reference results -o out", "results", "reference store"),
    ("score videos --reference newer-ref -o out", "newer-ref", "version"),
    ("score videos --reference damaged -o out", "damaged", "is damaged"),
    ("score videos --reference ref -o newer-results", "newer-results", "version"),
    ("score images/a.png --reference ref -o out", "a.png", "is an image"),
    ("score images --reference ref -o out", "a.png", "is an image"),
    ("score videos/a.mp4 --reference images -o out", "a.mp4", "is a clip"),
    ("score videos namesake --reference ref -o out", "a.mp4", "both named"),
    ("score namesake --reference ref -o results", "a.mp4", "is taken"),
    ("fit videos images -o out", "a.png", "one kind"),
    ("fit namesake -o ref", "ref", "--overwrite"),
    ("fit videos --mirror -o ref", "ref", "--overwrite"),
    ("fit videos --size 0 -o out", "--size", "at least"),
    ("fit videos --fps 0 -o out", "--fps", "above 0"),
    ("info absent", "absent", "no such file"),
    ("info theirs", "theirs", "no store"),
    ("info notes.txt", "notes.txt", "no store"),
    ("info newer-ref", "newer-ref", "version"),
]


@pytest.mark.parametrize(("command", "culprit", "cause"), BAD_CALLS, ids=[call[0] for call in BAD_CALLS])
def test_bad_input_gets_one_line_and_changes_nothing(command, culprit, cause):
    before = files()
    outcome = run(command)
    assert outcome.exit_code == 2
    (line,) = [line for line in errors(outcome.stderr) if "b.png" not in line and "none of the" not in line]
    assert culprit in line and cause in line
    assert {path: data for path, data in files().items() if path.parts[0] != "out"} == before


@pytest.mark.parametrize("command", ["ingest", "fit", "score --reference ref"])
def test_one_bad_file_fails_and_the_rest_are_done(command):
    outcome = run(f"{command} videos text.mp4 -o out")
    assert outcome.exit_code == 1
    (line,) = errors(outcome.stderr)
    assert "text.mp4" in line
    assert (info("out")["items"], info("out")["failed"]) == ("2", "1")


def test_a_failed_row_gives_the_cause_and_is_done_once_the_file_is_mended():
    shutil.copy("text.mp4", "videos/c.mp4")
    assert run("score videos --reference ref -o out").exit_code == 1
    summary = pd.read_csv("out/summary.csv", index_col="item")
    assert summary.status.to_dict() == {"a.mp4": "ok", "b.mp4": "ok", "c.mp4": "failed"}
    assert "not a video" in summary.message["c.mp4"]

    shutil.copy("namesake/a.mp4", "videos/c.mp4")
    os.remove("videos/a.mp4")
    assert run("score videos --reference ref -o out").exit_code == 0
    assert pd.read_csv("out/summary.csv").status.tolist() == ["ok"] * 3


@pytest.mark.parametrize("error", [KeyError("lost"), OSError("two\nlines"), EOFError(), asyncio.CancelledError()])
def test_an_unexpected_error_is_one_line_and_not_taken_for_failed_items(monkeypatch, error):
    def describe(_):
        raise error

    monkeypatch.setattr("dask_sbc.store.info.describe", describe)
    outcome = run("info ref")
    (line,) = errors(outcome.stderr)
    assert outcome.exit_code == 2 and type(error).__name__ in line and "DASK_SBC_TRACEBACK=1" in line
    assert ", in describe" in run("--traceback info ref").stderr
    monkeypatch.setenv("DASK_SBC_TRACEBACK", "1")
    outcome = run("info ref")
    assert outcome.exit_code == 2 and ", in describe" in outcome.stderr


def info(store):
    outcome = run(f"info {store}")
    assert outcome.exit_code == 0
    return {label: value.strip() for label, _, value in (line.partition(":") for line in outcome.stdout.splitlines())}


@pytest.mark.parametrize(("store", "kind"), [("corpus", "corpus"), ("ref", "reference"), ("results", "results")])
def test_info_describes_any_store(store, kind):
    assert info(store).items() >= {"kind": kind, "items": "2", "frames": "32"}.items()


def test_options_reach_the_reference():
    assert run("fit images --frames --source-fps 20 --fps 10 --size 24 --mirror -o out").exit_code == 0
    wanted = {"items": "1", "material": "video", "shorter side": "24 pixels", "mirrored": "yes"}
    wanted["rate"] = "10 frames/s, 2 to a time step"
    assert info("out").items() >= wanted.items()


def test_a_process_of_its_own_starts_a_cluster_on_loopback():
    command = [sys.executable, "-m", "dask_sbc", *"score videos text.mp4 --reference ref -o out".split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert "Dashboard: http://127.0.0.1:" in done.stderr
    assert "Traceback" not in done.stderr
    assert pd.read_csv("out/summary.csv").status.tolist() == ["ok", "ok", "failed"]
