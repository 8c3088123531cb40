"""Few files for many pictures and for long videos, `--keep events`, and stores that zarr and xarray can browse."""

import os
import shutil
from pathlib import Path

import dask.config
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

import dask_sbc as sbc
from dask_sbc.store import packs
from dask_sbc.store.arrays import StoredArray
from dask_sbc.store.folder import Folder
from tests.support import browser as chromium
from tests.support import inspected, stores, street, synthetic

browser, page = chromium.browser, chromium.page
RELEASED = Path(__file__).parents[1] / "released"
other_files = pytest.mark.filterwarnings("ignore:Object at .* is not recognized")


def files_in(folder):
    return sum(path.is_file() for path in folder.rglob("*"))


@pytest.fixture(scope="module")
def camera(tmp_path_factory, session_client):
    """`whole` has all of a clip in which somebody runs for a few seconds, and of a quiet one."""
    folder = tmp_path_factory.mktemp("camera")
    for name, seed, seconds, things in (
        ("normal/a", 0, 20, []),
        ("normal/b", 1, 20, []),
        ("new/quiet", 2, 8, []),
        ("new/runner", 3, 24, [street.walker(12, speed=70)]),
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        clip = street.street(seed, seconds, *things)
        np.save(folder / f"{name}.npy", street.filmed(clip, seed))
    with session_client.as_current(), dask.config.set({"sbc.block": [8, 128, 128]}):
        sbc.fit(folder / "normal", folder / "reference", source_fps=street.FPS)
        score(folder, folder / "whole")
    return folder


def score(camera, output, sources="new", **options):
    return sbc.score(camera / sources, camera / "reference", output, source_fps=street.FPS, **options)


@pytest.mark.parametrize("keep", ["all", "events"])
def test_parts_and_shards_change_no_result(camera, tmp_path, client, monkeypatch, keep):
    at_once = score(camera, tmp_path / "at once", keep=keep)["runner.npy"]
    monkeypatch.setattr(packs, "SHARD_CELLS", 4 * 8 * 24 * 32)
    monkeypatch.setattr(packs, "_CHUNK_CELLS", packs.SHARD_CELLS)
    with dask.config.set({"sbc.span-cells": 3 * 8 * 24 * 32}):
        found = score(camera, tmp_path / "out", "new/runner.npy", keep=keep)["runner.npy"]
    assert len(list(tmp_path.glob("out/items/*/steps/c.*"))) == 4 and not list(tmp_path.glob("out/parts/*"))
    (kept,) = found.kept
    assert [kept] == at_once.kept and found.events.equals(at_once.events)
    for name in "pes", "irregularity", "pieces":
        np.testing.assert_array_equal(getattr(found, name)[kept], getattr(at_once, name)[kept])
    seconds = kept.start / 5, kept.stop / 5
    pd.testing.assert_frame_equal(found.regions(*seconds), at_once.regions(*seconds))


def test_keeping_events_keeps_every_score_and_says_what_is_missing(camera, tmp_path, client, page):
    whole, results = sbc.open_results(camera / "whole"), score(camera, tmp_path, keep="events")
    assert results.summary.equals(whole.summary) and results.events.equals(whole.events) and len(whole.events)
    runner, quiet, event = results["runner.npy"], results["quiet.npy"], results.events.iloc[0]
    (kept,) = runner.kept
    assert 0 < kept.start < event.start_frame / 2 < event.end_frame / 2 < kept.stop < 120 and quiet.kept == []
    np.testing.assert_array_equal(runner.pes[kept], whole["runner.npy"].pes[kept])
    np.testing.assert_array_equal(quiet.frame_scores, whole["quiet.npy"].frame_scores)
    during = event.start_seconds, event.end_seconds
    pd.testing.assert_frame_equal(runner.regions(*during), whole["runner.npy"].regions(*during))
    for asking in runner.regions, runner.pes.compute, quiet.regions, lambda: quiet.irregularity:
        with pytest.raises(sbc.SbcError, match=r"\.npy: its maps and regions .*--keep all"):
            asking()
    assert "<table" in quiet._repr_html_() and len(sbc.export(results, tmp_path / "exported"))
    page.goto(Path(sbc.write_report(results)).as_uri())
    page.locator(".row", has_text="quiet.npy").click()
    page.get_by_text("Its maps and pieces were not kept").wait_for()


def test_what_was_not_kept_is_scored_again_only_when_it_is_needed(camera, tmp_path, client, caplog):
    threshold = score(camera, tmp_path, keep="events")["quiet.npy"].threshold
    for options, done in ({}, 0), ({"threshold": threshold + 1}, 0), ({"threshold": threshold - 1}, 2):
        events = score(camera, tmp_path, **options).events.drop(columns="id")
        assert stores.last_run(tmp_path)["items_done"] == done
        expected = score(camera, shutil.copytree(camera / "whole", tmp_path / "whole", dirs_exist_ok=True), **options)
        pd.testing.assert_frame_equal(events, expected.events.drop(columns="id"))
    score(camera, tmp_path, threshold=1000)
    assert score(camera, tmp_path, "new/quiet.npy", threshold=3)["runner.npy"].threshold == threshold - 1
    assert "a higher threshold stays for 1 item" in caplog.text
    whole = score(camera, tmp_path, keep="all", reset=True)
    assert stores.findings(whole) == stores.findings(sbc.open_results(camera / "whole"))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.dtypes.StringDType()])
@pytest.mark.parametrize("rows_per_shard", [None, 8])
def test_zarr_reads_what_is_stored_and_a_shard_holds_a_repeated_chunk_once(tmp_path, dtype, rows_per_shard):
    noise = np.random.default_rng(0).integers(256, size=(19, 500)).astype(dtype)
    for name, rows in ("new", noise), ("repeated", noise[np.arange(19) % 2]):
        array = StoredArray(Folder.at(tmp_path / name), rows.shape, rows.dtype, 2, rows_per_shard=rows_per_shard)
        array.write_rows(0, rows)
        array.write_metadata()
        np.testing.assert_array_equal(zarr.open_array(tmp_path / name, mode="r")[:], rows)
        np.testing.assert_array_equal(array[3:7], rows[3:7])
    new, repeated = (sum(path.stat().st_size for path in (tmp_path / name).glob("c.*")) for name in ("new", "repeated"))
    assert (repeated < 0.5 * new) == bool(rows_per_shard)


def test_wrong_calls_of_keep(tmp_path, client):
    with pytest.raises(sbc.SbcError, match="--keep must be all or events"):
        sbc.score(synthetic.image(0), None, tmp_path, keep="some")
    with pytest.raises(sbc.SbcError, match="--keep events needs a threshold"):
        sbc.score(synthetic.image(0), None, tmp_path, keep="events")


def test_many_pictures_of_several_shapes_share_few_files(tmp_path, client):
    reference = sbc.fit({str(seed): synthetic.image(seed, 16, 24) for seed in range(4)}, tmp_path / "reference")
    sizes = (16, 24), (28, 16), (16, 16)
    for seed in range(200):
        synthetic.write_image(tmp_path / f"new/{seed}.png", synthetic.image(seed % 9, *sizes[seed % 3]))
    results = sbc.score(tmp_path / "new", reference, tmp_path / "out")
    assert files_in(tmp_path / "out/items") <= 1 + 13 * 2
    for seed in range(3):
        result, alone = results[f"{seed}.png"], sbc.Detector(reference).predict(synthetic.image(seed, *sizes[seed]))
        np.testing.assert_array_equal(np.asarray(result.irregularity).squeeze(), alone.irregularity.squeeze())
        assert float(result.pes.sum()) == pytest.approx(result.ges_upper, rel=1e-5)


def test_a_forgotten_picture_is_erased_from_its_pack_and_the_others_stay_in_place(tmp_path, client):
    inspected.write_parts(tmp_path / "new", "abc")
    results = sbc.score(tmp_path / "new", inspected.fit_parts(tmp_path), tmp_path / "out")
    before = stores.findings(results)
    sbc.forget(results, "b.png")
    (pes,) = (zarr.open_array(path)[:] for path in tmp_path.glob("out/items/*/pes"))
    assert np.isnan(pes).all(axis=(1, 2)).tolist() == [False, True, False]
    assert np.asarray(results["c.png"].pes).tobytes() == before["c.png"][1][0]
    assert stores.findings(sbc.open_results(tmp_path / "out")) == {name: before[name] for name in ("a.png", "c.png")}
    with pytest.raises(sbc.SbcError, match="forgotten"):
        _ = results["b.png"].pes.compute()


def test_a_damaged_pack_does_not_stop_forgetting(tmp_path, client, caplog):
    inspected.write_parts(tmp_path / "new", "abc")
    results = sbc.score(tmp_path / "new", inspected.fit_parts(tmp_path), tmp_path / "out")
    next(tmp_path.glob("out/items/*/pes/c.*")).write_bytes(b"damaged")
    assert len(sbc.forget(results, "b.png")) == 1 and "--again: a.png, c.png" in caplog.text


def test_scoring_again_keeps_the_result_of_a_source_that_fails(tmp_path, client):
    inspected.write_parts(tmp_path / "new", "ab")
    call, path = (tmp_path / "new", inspected.fit_parts(tmp_path), tmp_path / "out"), tmp_path / "new/a.png"
    before, was = sbc.score(*call).events, path.stat()
    path.write_bytes(bytes(was.st_size))
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
    results = sbc.score(*call, again=True)
    assert list(results.failed) == ["a.png"] and results.events.equals(before) and results["a.png"].pes.sum() > 0


@pytest.mark.parametrize("frames", [1, 4])
def test_clips_shorter_than_a_window_are_scored(camera, frames):
    detector, clip = sbc.Detector(camera / "reference"), np.load(camera / "new/quiet.npy")[:frames]
    assert [detector.predict(one, source_fps=street.FPS).flagged for one in (clip, 0 * clip)] == [False, True]


def test_of_pictures_only_the_flagged_are_kept(tmp_path, client):
    reference = inspected.fit_parts(tmp_path)
    pictures = {"good": synthetic.weave(50), "bad": synthetic.weave(51, defect=True)}
    whole = sbc.score(pictures, reference, tmp_path / "whole")
    between = whole.summary.score.mean()
    results = sbc.score(pictures, reference, tmp_path / "out", keep="events", threshold=between)
    assert (results["good"].kept, results["bad"].kept) == ([], [slice(0, 1)])
    np.testing.assert_array_equal(results["bad"].irregularity, whole["bad"].irregularity)
    assert results["good"].frame_scores == whole["good"].frame_scores


def arrays_in(store):
    found = {name for name, node in zarr.open_group(store, mode="r").members(None) if isinstance(node, zarr.Array)}
    on_disk = {str(path.parent.relative_to(store)) for path in store.rglob("c.*")}
    assert found >= {name for name in on_disk if "arrays/" not in name and not name.startswith("reference/")} != set()
    return found


@other_files
def test_zarr_and_xarray_browse_every_kind_of_store(camera):
    for store in camera / "whole", camera / "reference", *filter(Path.is_dir, (RELEASED / "2").iterdir()):
        if store.name == "counts":
            store = store / "model.zarr"
        tree = xarray.open_datatree(store, engine="zarr", consolidated=False)
        assert {f"{node.path}/{name}".lstrip("/") for node in tree.subtree for name in node.data_vars} == arrays_in(
            store
        )
    tree = xarray.open_datatree(camera / "whole", engine="zarr", consolidated=False)
    (pack,) = (node for node in tree["items"].children.values() if node.sizes["t"] == 120)
    assert pack.pes.dims == ("t", "y", "x")
    np.testing.assert_array_equal(pack.pes, sbc.open_results(camera / "whole")["runner.npy"].pes)


@other_files
def test_a_store_of_format_1_gets_its_groups_when_it_is_added_to(tmp_path, client):
    old = shutil.copytree(RELEASED / "1", tmp_path / "old")
    sbc.score({"c": synthetic.clip(2, 8, 16, 24)}, old / "reference-video", old / "results-video", source_fps=10)
    assert sum(name.endswith("/pes") for name in arrays_in(old / "results-video")) == 3
