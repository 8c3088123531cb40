"""A failure lasts as long as its cause, and never takes the place of a result."""

import os
import shutil

import dask.config
import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.flows.masks.ingest import ingest_masks
from dask_sbc.flows.mixture.models import fit_shapes
from dask_sbc.store.shapes import MixtureOptions
from tests.support import stores, synthetic

RUNS = {
    "score": lambda sources: sbc.score(sources, "reference", "out", threshold=0.01),
    "ingest": lambda sources: sbc.ingest(sources, "out"),
    "fit": lambda sources: sbc.fit(sources, "out", append=True),
}


@pytest.fixture(scope="module")
def material(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("material")
    for seed, name in enumerate(["normal/a", "normal/b", "monday/c", "monday/d", "tuesday/e"]):
        synthetic.write_image(folder / f"{name}.png", synthetic.image(seed))
    for seed in range(2):
        synthetic.write_video(folder / f"clips/{seed}.mp4", synthetic.clip(seed, 24, 24))
    with session_client.as_current():
        sbc.fit(folder / "normal", folder / "reference")
        sbc.fit(folder / "clips", folder / "video")
    return folder


@pytest.fixture(autouse=True)
def here(material, tmp_path, monkeypatch, client):
    monkeypatch.chdir(shutil.copytree(material, tmp_path, dirs_exist_ok=True))


def tables(folder):
    return [(folder / "out" / name).read_text() for name in ("summary.csv", "events.csv")]


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_a_failure_outlasts_runs_on_other_sources_and_ends_with_its_file(tmp_path, run):
    (tmp_path / "monday/broken.png").write_text("No picture.")
    (tmp_path / "monday/link.png").symlink_to("absent")
    assert set(run("monday").failed) == set(run("tuesday").failed) == {"broken.png", "link.png"}
    os.remove("monday/broken.png")
    assert set(run("tuesday").failed) == {"link.png"}
    os.remove("monday/link.png")
    assert not run("monday").failed
    assert not any("failed" in path.read_text() for path in tmp_path.glob("out/summary.csv"))


@pytest.mark.parametrize("again", [False, True])
def test_a_call_with_the_wrong_kind_of_reference_changes_no_result(tmp_path, again):
    found, before = stores.findings(RUNS["score"]("monday")), tables(tmp_path)
    assert "c.png" in before[1]
    with pytest.raises(sbc.SbcError, match="is an image"):
        sbc.score("monday", "video", "out", again=again)
    assert tables(tmp_path) == before
    assert stores.findings(sbc.open_results("out")) == found


@pytest.mark.parametrize("again", [False, True])
def test_an_item_whose_link_loses_its_target_stays_flagged(tmp_path, again):
    (tmp_path / "monday/link.png").symlink_to(tmp_path / "tuesday/e.png")
    score, before = RUNS["score"]("monday")["link.png"].score, tables(tmp_path)
    os.rename("tuesday", "away")
    results = sbc.score("monday", "reference", "out", threshold=0.01, again=again)
    row = results.summary.set_index("item").loc["link.png"]
    assert (row.status, row.flagged, row.score) == ("ok", True, score) and results["link.png"].flagged
    assert results.failed["link.png"] in row.message and tables(tmp_path)[1] == before[1]
    assert stores.last_run(tmp_path / "out")["outcome"] == "items failed"
    sbc.write_report(results, top=0)
    page = (tmp_path / "out/report.html").read_text()
    assert page.count('"name": "link.png"') == 1 == page.count('"failure": "')
    os.rename("away", "tuesday")
    assert not RUNS["score"]("monday").failed
    assert tables(tmp_path) == before


def test_an_item_of_a_reference_whose_link_loses_its_target_is_kept(tmp_path):
    (tmp_path / "monday/link.png").symlink_to(tmp_path / "tuesday/e.png")
    sbc.fit("monday", "out")
    os.rename("tuesday", "away")
    assert len(sbc.fit(["monday", "normal"], "out", append=True).items) == 5


def test_trying_a_failed_source_again_drops_no_item_of_the_reference(tmp_path):
    (tmp_path / "monday/broken.png").write_text("No picture.")
    fitted, held = sbc.fit("monday", "out"), tmp_path / "monday/c.png"
    found = held.stat()
    held.write_bytes(bytes(found.st_size))
    os.utime(held, ns=(found.st_atime_ns, found.st_mtime_ns))
    with pytest.raises(sbc.SbcError, match=r"c\.png"):
        sbc.fit("monday", "out")
    assert sbc.score("tuesday", "out", "results")["e.png"].reference_state == fitted.state


@pytest.mark.parametrize(
    "part",
    ["shards/*/cells/c.*", "shards/*/routes/c.*", "models/*/matrix/c.*", "channels/*/*/c.*"],
)
def test_overwriting_mends_a_damaged_reference(tmp_path, part):
    sbc.fit("clips", "video", overwrite=True)  # the sources have been copied, so their URLs are new
    whole = stores.content(tmp_path / "video")
    min(tmp_path.glob(f"video/{part}")).write_bytes(b"")
    sbc.fit("clips", "video", overwrite=True)
    assert stores.content(tmp_path / "video") == whole


def test_overwriting_mends_masks_and_shape_models(tmp_path):
    np.save("masks.npy", masks := np.random.default_rng(0).random((20, 6, 6)) > 0.5)
    ingest_masks("masks.npy", "masks")
    fit_shapes("masks", "model", fitting := MixtureOptions(2, "uniform", 1, 2, 0.1, 0))
    means = sbc.WeightedBernoulliMixture.load("model").means_
    for chunk in *tmp_path.glob("masks/masks/c.*"), *tmp_path.glob("model/means/c.*"):
        chunk.unlink()
    np.testing.assert_array_equal(ingest_masks("masks.npy", "masks", overwrite=True)[:], masks)
    fit_shapes("masks", "model", fitting, overwrite=True)
    np.testing.assert_array_equal(sbc.WeightedBernoulliMixture.load("model").means_, means)


def test_overwriting_forgets_the_false_alarm_rate():
    strict = sbc.fit("normal", "out", false_alarm_rate=0.5)
    anew, fresh = sbc.fit("normal", "out", overwrite=True), sbc.fit("normal", "fresh")
    assert (anew.false_alarm_rate, anew.threshold) == (0.02, fresh.threshold) != (0.5, strict.threshold)
    assert sbc.fit("normal", "out", overwrite=True, false_alarm_rate=0.5).threshold == strict.threshold


def test_fit_takes_the_files_that_it_left_for_the_next_run(tmp_path):
    for path in tmp_path.glob("normal/*"):
        os.utime(path, (0, 0))
    with dask.config.set({"sbc.settle": "1h"}):
        for name in "monday/c.png", "monday/d.png":  # the second is left by a run that has nothing else to do
            shutil.copy(name, "normal")
            assert sbc.fit("normal", "out").items == ["a.png", "b.png"]
    assert sbc.fit("normal", "out").state == sbc.fit("normal", "fresh").state
    shutil.copy("tuesday/e.png", "normal")
    with pytest.raises(sbc.SbcError, match="other items"):
        sbc.fit("normal", "out")
