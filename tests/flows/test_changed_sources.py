"""Sources that change, move, share a size and time, or are broken: each is identified by its content."""

import json
import os
import shutil
import subprocess
import sys

import dask.array as da
import dask.config
import numpy as np
import pytest
import zarr

import dask_sbc as sbc
from dask_sbc.flows import fit as fitting
from dask_sbc.flows.masks.extract import extract_masks
from dask_sbc.media.source import Source, content_digest
from dask_sbc.store.reference import fitted_of
from tests.conftest import worker_processes
from tests.support import synthetic

pytestmark = pytest.mark.usefixtures("client")


def pictures(folder, seeds, suffix="png"):
    return [synthetic.write_image(folder / f"{seed}.{suffix}", synthetic.image(seed)) for seed in seeds]


@pytest.mark.parametrize("lazy", [da.from_zarr, lambda path: da.from_array(zarr.open_array(path))])
def test_a_lazy_array_is_scored_anew_when_the_data_behind_it_changes(tmp_path, lazy):
    reference, path = sbc.fit({"a": synthetic.image(0)}, tmp_path / "ref"), str(tmp_path / "query.zarr")
    stored, scores = zarr.create_array(path, data=synthetic.image(0)), []
    for seed in 0, 1:
        stored[:] = synthetic.image(seed)
        scores.append(sbc.score({"q": lazy(path)}, reference, tmp_path / "results")["q"].score)
    assert scores[0] < scores[1] == sbc.score({"q": synthetic.image(1)}, reference, tmp_path / "fresh")["q"].score


def write_frames(path, pixels):
    return tuple(str(synthetic.write_image(path / f"{number}.bmp", pixels)) for number in range(3))


@pytest.mark.parametrize(
    ("kind", "name", "write"),
    [
        ("image", "a.bmp", synthetic.write_image),
        ("array", "a.npy", np.save),
        ("array", "a.zarr", lambda path, pixels: zarr.create_array(path, data=pixels[100:300], compressors=None)),
        ("frames", "a", lambda path, pixels: write_frames(path, pixels[100:300])),
    ],
)
def test_files_of_one_size_and_time_are_told_apart_by_their_content(tmp_path, kind, name, write):
    digests = []
    for folder, shade in ("first", 1), ("same", 1), ("other", 2):
        pixels = np.full((1024, 1024, 3), 9, np.uint8)
        pixels[200:300] = shade
        (tmp_path / folder).mkdir()
        parts = write(path := tmp_path / folder / name, pixels)
        digests.append(content_digest(Source(name, kind, str(path), "1 1", parts=parts if kind == "frames" else ())))
    assert digests[0] == digests[1] != digests[2]


def test_overwriting_learns_again_and_follows_sources_that_moved(tmp_path):
    paths = pictures(tmp_path / "normal", range(4))
    sbc.fit(paths[:2], tmp_path / "ref")
    grown = sbc.fit(paths, tmp_path / "ref", append=True)
    fresh = sbc.fit(paths, tmp_path / "fresh")
    assert grown.state != sbc.fit(paths, tmp_path / "ref", overwrite=True).state == fresh.state
    moved = sbc.fit(shutil.move(tmp_path / "normal", tmp_path / "moved"), tmp_path / "ref", overwrite=True)
    assert moved.threshold == fresh.threshold
    assert all(os.path.exists(item.source.url) for item in fitted_of(moved).contents.items)


@pytest.mark.parametrize("length", [0, 700])
def test_appending_again_beside_a_broken_file_fails_that_file_alone(tmp_path, length):
    *good, broken = pictures(tmp_path / "normal", range(4))
    broken.write_bytes(broken.read_bytes()[:length])
    sbc.fit(good[:2], tmp_path / "ref")
    for _ in range(2):
        grown = sbc.fit(tmp_path / "normal", tmp_path / "ref", append=True)
        assert (len(grown.items), list(grown.failed)) == (3, ["3.png"])


def test_a_fit_starts_over_once_however_many_files_break_late(tmp_path, monkeypatch):
    paths, starts, learn = pictures(tmp_path / "normal", range(10, 22)), [], fitting.fit_reference
    for path in paths[::3]:
        path.write_bytes(path.read_bytes()[:700])
    monkeypatch.setattr("dask_sbc.engine.fit._DESCRIBED_CELLS", 1)
    monkeypatch.setattr(fitting, "fit_reference", lambda *a, **k: starts.append(1) or learn(*a, **k))
    reference = sbc.fit(paths, tmp_path / "ref")
    assert len(starts) == 2 and list(reference.failed) == [path.name for path in paths[::3]]
    assert reference.state == sbc.fit([path for path in paths if path not in paths[::3]], tmp_path / "clean").state


def test_a_fit_with_nothing_to_do_leaves_a_record(tmp_path):
    paths = pictures(tmp_path / "normal", range(2))
    for options in {}, {}, {"append": True}:
        sbc.fit(paths, tmp_path / "ref", **options)
    outcomes = sorted(json.loads(path.read_text())["outcome"] for path in tmp_path.glob("ref/runs/*"))
    assert outcomes == ["done", "nothing to do", "nothing to do"]


def test_a_query_that_is_still_being_written_is_not_taken_for_one_without_a_match(tmp_path):
    old, new = pictures(tmp_path / "queries", range(2))
    reference = sbc.fit(old, tmp_path / "ref")
    os.utime(old, (0, 0))
    with dask.config.set({"sbc.settle": "1h"}):
        ranks = sbc.rank([old, new], reference)
        assert list(ranks["query"]) == ["0.png"] and "still being written" in ranks.attrs["failed"]["1.png"]
        for call in (lambda: sbc.rank(new, reference), lambda: extract_masks(new, tmp_path / "masks")):
            with pytest.raises(sbc.SbcError, match="still being written"):
                call()


def test_a_small_corpus_sets_the_scale_of_its_reference_and_is_doubted_under_a_larger(tmp_path, caplog):
    paths = pictures(tmp_path / "normal", range(2))
    corpus = sbc.ingest(paths, tmp_path / "corpus", size=24)
    assert fitted_of(sbc.fit(corpus, tmp_path / "small")).contents.settings.side == 24
    assert len(sbc.score(corpus, paths, tmp_path / "results")) == 2
    assert sum("ingest it at that size" in message for message in caplog.messages) == 1


def test_a_corpus_without_a_clock_takes_a_rate(tmp_path):
    corpus = sbc.ingest({"a": synthetic.clip(0)}, tmp_path / "corpus")
    assert fitted_of(sbc.fit(corpus, tmp_path / "ref", source_fps=10)).contents.settings.fps == 10


def test_the_defaults_outlast_a_first_use_inside_a_change_of_settings():
    script = """
import dask.config
with dask.config.set({"sbc.size": 64}):
    from dask_sbc.config import setting
    print(setting("size"))
print(setting("size"))
"""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("DASK_SBC")}
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=clean).stdout == "64\n256\n"
    )


def test_masks_opened_by_a_relative_path_reach_a_worker_in_another_folder(tmp_path, monkeypatch):
    masks = np.random.default_rng(0).random((40, 6, 6)) < 0.5
    model = sbc.WeightedBernoulliMixture(2).fit(masks)
    expected = model.code_length(masks)
    with worker_processes(1):
        monkeypatch.chdir(tmp_path)
        np.testing.assert_array_equal(model.code_length(zarr.create_array("masks.zarr", data=masks)), expected)


def test_an_append_warns_once_the_reference_has_outgrown_its_model(tmp_path, caplog):
    paths, warned = pictures(tmp_path / "normal", range(6)), []
    for count, options in (1, {}), (6, {"append": True}), (5, {"overwrite": True}), (6, {"append": True}):
        caplog.clear()
        sbc.fit(paths[:count], tmp_path / "ref", **options)
        warned.append("--overwrite" in caplog.text)
    assert warned == [False, True, False, False]
