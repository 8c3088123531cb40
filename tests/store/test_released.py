"""Stores that a release wrote must open in every later one. Never regenerate one; add a folder.

`python -m tests.store.test_released FOLDER` writes a set in the present formats. Folder 2 also has `results-events`,
with a camera fault, a runner, an accepted event, a failure and a forgotten file, and its `reference-accepted`. Its
`-many` stores have enough rows to fill a segment.
"""

import json
import shutil
import sys
from pathlib import Path

import dask.config
import numpy as np
import pandas as pd
import pytest
from skimage import data

import dask_sbc as sbc
from dask_sbc.flows.masks.ingest import ingest_masks
from dask_sbc.flows.mixture.models import fit_shapes
from dask_sbc.store.corpus import Corpus
from dask_sbc.store.counts import CountTables
from dask_sbc.store.folder import Folder
from dask_sbc.store.info import describe
from dask_sbc.store.reclaim import reclaim
from dask_sbc.store.shapes import Masks, MixtureOptions
from tests.support import synthetic
from tests.support.reading import open_reference
from tests.support.receiver import Receiver

STORES = Path(__file__).parents[1] / "released"


def masks():
    return np.tril(np.ones((8, 6, 6), bool)) ^ (np.arange(8) % 2 == 0)[:, None, None]


def yard():
    video = np.stack([data.gravel()[:60, :160] // 64 + 90] * 60)
    for frame in range(60):
        video[frame, 10:30, 10 + 2 * frame : 18 + 2 * frame] = 250
        video[frame, 34:54, 140 - 2 * frame : 148 - 2 * frame] = 200
    return video


def tiles(numbers):
    return {f"{number:03}": synthetic.image(number, 8, 8) for number in numbers}


def write_camera(folder):
    """A reference that has learned a day, and its results with a rule, an event across two files and an outbox."""
    (rules := folder / "rules.toml").write_text('[[rule]]\nname = "yard"\nbox = [0, 0, 32, 24]\nthreshold = 12')
    reference = sbc.fit({str(n): synthetic.walking(n, 24)[:, :24, 56:88] for n in (0, 3)}, folder / "reference-learned")
    halves = np.split(synthetic.walking(1, 120, intruder=(30, 90))[:, :24, 56:88], 2)
    clips = {f"20260301-22000{2 * number}": half for number, half in enumerate(halves)}
    clock = {"name_time": "%Y%m%d-%H%M%S", "time_zone": "UTC"}
    with Receiver() as receiver:
        receiver.answer = lambda _: 400
        sbc.score(clips, reference, folder / "results-rules", learn=True, rules=rules, notify=receiver.url, **clock)
    reclaim(Folder.at(reference.url))
    rules.unlink()


def write(folder):
    folder.mkdir()
    clips = {name: synthetic.clip(seed, 8, 16, 24) for seed, name in enumerate("ab")}
    sbc.ingest(clips, folder / "corpus", source_fps=10)
    pictures = {name: synthetic.image(seed, 24, 32) for seed, name in enumerate("ab")}
    sbc.ingest(pictures, folder / "corpus-pictures")
    np.save(folder / "query.npy", np.hstack([pictures["a"][:, :16], pictures["b"][:, 16:]]))
    figures = {}
    for kind, held, query in ("video", clips, folder / "corpus"), ("images", pictures, folder / "query.npy"):
        reference = sbc.fit(held, folder / f"reference-{kind}", mirror=kind == "images")
        results = sbc.score(query, reference, folder / f"results-{kind}")
        figures[kind] = {name: observed(result) for name, result in results.items()}
    write_camera(folder)
    sbc.count({"yard": yard()}, folder / "counts", lines=[(80, 0, 80, 60)], source_fps=10, view=False)
    np.save(folder / "masks.npy", masks())
    ingest_masks(folder / "masks.npy", folder / "masks")
    fit_shapes(folder / "masks", folder / "model", MixtureOptions(2, "uniform", 1, 20, 1e-3, 0))
    (folder / "figures.json").write_text(json.dumps(figures, indent=1) + "\n")
    for unwanted in [*folder.glob("**/runs"), *folder.glob("**/leases"), *folder.glob("**/arrays")]:
        shutil.rmtree(unwanted)
    (folder / "masks.npy").unlink()


def observed(result):
    regions = result.regions()
    return [
        *(result.ges_lower, result.ges_upper, result.score, result.threshold, len(result.events)),
        *(float(np.sum(cells)) for cells in (result.pes, result.irregularity, result.pieces, result.frame_scores)),
        *(float(regions[column].sum()) for column in ("les", "length", "x1", "reference_x1", "end_seconds")),
    ]


@pytest.fixture(params=sorted(path.name for path in STORES.glob("[0-9]*")))
def stored(request, tmp_path, client):
    return shutil.copytree(STORES / request.param, tmp_path / "stored")


def test_each_release_has_a_store_of_each_kind(stored):
    kinds = {describe(str(path))["kind"] for path in stored.iterdir() if path.is_dir()}
    assert kinds - {"counts"} == {"corpus", "reference", "results", "masks", "shape model"}


def test_rows_in_a_segment_and_pictures_that_were_not_kept():
    results = sbc.open_results(STORES / "2/results-many")
    assert len(results.summary) == 300 and results["299"].kept == [] and list((STORES / "2").glob("*/rows/*/table"))
    assert results["299"].frame_scores.item() == results["000"].score


def test_a_reference_whose_items_are_rows(tmp_path, client):
    folder = shutil.copytree(STORES / "2/reference-many", tmp_path / "ref")
    then = sbc.open_results(STORES / "2/results-of-many")
    assert open_reference(folder).items == list(tiles(range(261))) and list(folder.glob("rows/*/table"))
    for name, result in sbc.score(tiles([7, 260]), folder, tmp_path / "results").items():
        assert result.regions().reference.tolist() == then[name].regions().reference.tolist() == [name]
        assert 0 < result.ges_lower <= result.ges_upper
    assert sbc.fit(tiles([3, 261]), folder, append=True).items[-2:] == ["260", "261"]


def test_a_learned_camera_with_its_rule_joined_event_and_outbox(tmp_path, client):
    stored = shutil.copytree(STORES / "3", tmp_path / "stored")
    results = sbc.open_results(stored / "results-rules")
    event, other = results.events.itertuples()
    assert (
        event.rule == "yard"
        and event.start_seconds < 2 < event.end_seconds
        and {*results.undelivered} == {event.id, other.id}
    )
    grown = sbc.fit({"more": synthetic.walking(2)[:, :24, 56:88]}, stored / "reference-learned", append=True)
    assert grown.items == ["0", "3", *results, "more"] and grown.threshold > 0


@pytest.mark.parametrize("release", "23")
def test_counts_and_their_model(release, tmp_path, client):
    then, model = CountTables(STORES / release / "counts"), STORES / release / "counts/model.zarr"
    now = sbc.count({"yard": yard()}, tmp_path, model=model, source_fps=10, view=False)
    assert sorted(then.crossings.direction) == ["left", "right"] and describe(then.url)["tracks"] == 2
    pd.testing.assert_frame_equal(now.counts, then.counts)


def test_a_corpus_holds_its_pixels_and_times(stored):
    corpus = Corpus(stored / "corpus")
    assert list(corpus) == ["a", "b"] and corpus.source_size("a") == (16, 24)
    np.testing.assert_allclose(corpus["b"], synthetic.clip(1, 8, 16, 24), atol=1)
    np.testing.assert_allclose(corpus.timestamps("b"), np.arange(8) / 10)


def test_a_corpus_holds_a_picture_in_one_file():
    corpus = Corpus(STORES / "3/corpus-pictures")
    assert [path.name for path in (STORES / "3").glob("corpus-pictures/items/*/*")] == ["source.npz"] * 2
    np.testing.assert_allclose(corpus["b"][0], synthetic.image(1, 24, 32), atol=1)


@pytest.mark.parametrize(("kind", "query"), [("video", "corpus"), ("images", "query.npy")])
def test_results_hold_their_values_and_the_reference_still_scores(stored, kind, query):
    figures = json.loads((stored / "figures.json").read_text())[kind]
    results, reference = sbc.open_results(stored / f"results-{kind}"), open_reference(stored / f"reference-{kind}")
    anew = sbc.score(stored / query, reference, stored / "anew")
    assert list(results) == list(anew) == list(figures) and reference.items == ["a", "b"]
    for name, values in figures.items():
        assert observed(results[name]) == pytest.approx(values, rel=1e-5)
        assert np.isfinite([anew[name].score, anew[name].threshold]).all()
        assert max(0, anew[name].ges_lower) < anew[name].ges_upper
    assert len(sbc.rank(stored / query, reference, top=1)) == len(figures)


def test_an_old_reference_of_pictures_tells_its_own_from_a_new_one(stored):
    detector = sbc.Detector(stored / "reference-images")
    own, new = (detector.predict(synthetic.image(seed, 24, 32)) for seed in (0, 5))
    assert own.score < new.score


def test_a_reference_of_format_1_can_be_appended_to(client, tmp_path):
    stored = shutil.copytree(STORES / "1", tmp_path / "stored")
    then, new = sbc.open_results(stored / "results-video"), synthetic.clip(2, 8, 16, 24)
    assert then.events[["kind", "fault"]].to_numpy().tolist() == [["composition", ""]] * 2
    before = sbc.Detector(stored / "reference-video").predict(new)
    grown = sbc.fit({"c": new}, stored / "reference-video", append=True, source_fps=10)
    assert grown.items == ["a", "b", "c"] and grown.threshold is not None
    assert sbc.Detector(grown).predict(new).score < before.score
    assert sbc.open_results(stored / "results-video")["a"].score == then["a"].score


def test_masks_and_their_model(stored):
    np.testing.assert_array_equal(Masks(stored / "masks")[:], masks())
    model = sbc.WeightedBernoulliMixture.load(stored / "model")
    np.testing.assert_allclose(model.weights_, 0.5)
    np.testing.assert_array_equal(model.means_[model.predict(masks())] > 0.5, masks())


if __name__ == "__main__":
    with dask.config.set({"sbc.settle": "0s"}):
        write(Path(sys.argv[1]))
