"""Stores of earlier formats open without being written to, and can be scored into, forgotten from and reported on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from msgspec.structs import replace

import dask_sbc as sbc
from dask_sbc.store import migrate
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.corpus import Corpus
from dask_sbc.store.folder import Folder
from dask_sbc.store.info import describe
from dask_sbc.store.manifest import _checksum, read_manifest
from dask_sbc.store.reclaim import reclaim
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import writing
from tests.support import stores, synthetic
from tests.support.reading import open_reference

RELEASED = Path(__file__).parents[1] / "released"


def copy_of(name, tmp_path):
    return shutil.copytree(RELEASED / name, tmp_path / name)


def read_result(result):
    """All that is stored of an item, but for its maps and regions if they were not kept."""
    values = [result.ges_lower, result.score, result.frame_scores.tolist(), result.events.to_dict("list")]
    if result.kept:
        values += [m.compute(scheduler="sync").tobytes() for m in (result.pes, result.irregularity, result.pieces)]
        values += [result.regions().to_dict("list")]
    return values


def read_results(store):
    results = sbc.open_results(store)
    return results.summary.to_csv(), results.events.to_csv(), [read_result(results[name]) for name in list(results)[:3]]


READERS = {
    "corpus": lambda store: [np.asarray(pixels) for pixels in Corpus(store).values()],
    "reference": lambda store: open_reference(store).items,
    "results": read_results,
}


@pytest.mark.parametrize("release", ["1", "2"])
def test_reading_an_old_store_writes_nothing(tmp_path, release):
    """Permissions do not bind root, so the modification times of all files and folders are compared instead."""
    folder = copy_of(release, tmp_path)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    for store in filter(Path.is_dir, folder.iterdir()):
        kind = describe(str(store))["kind"]
        assert kind not in READERS or READERS[kind](store)
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


@pytest.mark.parametrize(("release", "name"), [("1", "results-video"), ("2", "results-events")])
def test_old_results_can_be_reported_on_scored_into_and_forgotten_from(tmp_path, client, release, name):
    store, reference = copy_of(f"{release}/{name}", tmp_path), copy_of(f"{release}/reference-video", tmp_path)
    old = sbc.open_results(store)
    before, events = {item: read_result(result) for item, result in old.items()}, old.events
    assert len(events) and events.id.str.fullmatch("e[a-z2-7]{9}").all() and events.id.is_unique
    assert events.id[0] in Path(sbc.write_report(store)).read_text()

    sbc.score({"new": synthetic.clip(2, 8, 16, 24)}, reference, store, source_fps=10)
    assert describe(str(store))["format version"] == ResultsManifest.FORMAT_VERSION
    first, *others = before
    assert sbc.forget(store, first).bytes.item() > 0 and len(list(store.glob("items/*/pes"))) == len(before)
    now = sbc.open_results(store)
    assert set(now) == {*others, "new"} and all(read_result(now[item]) == before[item] for item in others)
    assert now.events.query("item != 'new'").to_dict("list") == events[events.item != first].to_dict("list")


def test_rows_in_an_old_segment_are_upgraded_when_read_and_when_merged(tmp_path, monkeypatch):
    store = copy_of("2/results-many", tmp_path)
    (segment,), before = store.glob("rows/*/table"), sbc.open_results(store).summary
    files = stores.stamps(segment)
    sbc.forget(store, "000")
    assert stores.stamps(segment) == files and sbc.open_results(store)["299"].frame_scores.item() == before.score[299]

    monkeypatch.setattr("dask_sbc.store.rows._MERGED_AT_ONCE", 2)
    sbc.forget(store, before.item[1:280])
    assert not segment.exists() and "schema" not in (store / "zarr.json").read_text()
    assert sbc.open_results(store).summary.equals(before[280:].reset_index(drop=True))


def test_the_causes_of_format_2_keep_their_names():
    folder = Folder.at(RELEASED / "2/results-events")
    manifest = read_manifest(folder, ResultsManifest)
    for name, cause, kind in ("covered.npy", "covered", ("camera", "covered")), ("runner.npy", "speed", ("speed", "")):
        row = manifest.scored[name]
        files = row.files(folder, ReferenceState(folder, row.state).read().settings)
        assert files.causes == migrate.FORMAT_2_CAUSES and len(files.causes) == 12
        assert files.causes[files.map("causes")[:].flat[files.map("irregularity")[:].argmax()]] == cause
        assert [(event.kind, event.fault) for event in row.find_events(files, manifest.rules)] == [kind]


def test_new_results_store_the_names_of_their_causes(tmp_path, client):
    clips = {str(seed): synthetic.clip(seed, 8, 16, 24) for seed in range(2)}
    sbc.score({"new": synthetic.clip(2, 8, 16, 24)}, clips, tmp_path, source_fps=10)
    (causes,) = map(zarr.open_array, tmp_path.glob("items/*/causes"))
    row = read_manifest(Folder.at(tmp_path), ResultsManifest).scored["new"]
    assert tuple(causes.attrs["names"]) == row.packed.pack.causes and "frozen" in row.packed.pack.causes


def test_acceptances_failures_and_forgotten_files_of_format_2(tmp_path):
    store, reference = (copy_of(f"2/{name}", tmp_path) for name in ("results-events", "reference-accepted"))
    reclaim(Folder.at(store))
    results = sbc.open_results(store)
    accepted = results.events.query("accepted and not current")
    assert accepted.item.tolist() == ["other.npy"] and list(open_reference(reference).accepted) == accepted.id.tolist()
    assert list(results.failed) == ["broken.npy"]
    assert read_manifest(Folder.at(store), ResultsManifest).forgotten_names() == ["forgotten.npy"]


def test_a_failure_of_format_1_is_forgotten_once_its_file_has_gone(tmp_path):
    store, source = copy_of("1/results-video", tmp_path), tmp_path / "broken.mp4"
    document = json.loads((store / "zarr.json").read_text())
    envelope = document["attributes"]["dask_sbc"]
    envelope["content"]["failed"] = {"broken.mp4": f"{source}: cannot be decoded"}
    envelope["checksum"] = _checksum(envelope["content"])
    (store / "zarr.json").write_text(json.dumps(document))
    source.touch()
    assert "broken.mp4" not in sbc.forget(store, missing=True, dry_run=True).item.tolist()
    source.unlink()
    assert "broken.mp4" in sbc.forget(store, missing=True).item.tolist() and not sbc.open_results(store).failed


def test_a_chosen_threshold_reaches_the_items_of_format_2(tmp_path, client):
    store, reference = copy_of("2/results-video", tmp_path), copy_of("2/reference-video", tmp_path)
    with writing(Folder.at(store), ResultsManifest()) as writer:  # as if the reference had always lain here
        scorings = writer.manifest.scorings
        scorings.update({key: replace(one, reference=str(reference)) for key, one in scorings.items()})
        writer.commit()
    results = sbc.score({"new": synthetic.clip(2, 8, 16, 24)}, reference, store, only_new=True, threshold=300)
    assert results.summary.threshold.tolist() == [300] * 3


def test_a_refused_fit_leaves_an_old_reference_in_its_format(tmp_path, client):
    reference = copy_of("2/reference-video", tmp_path)
    before = describe(str(reference))
    with pytest.raises(sbc.SbcError, match="is a reference of other items"):
        sbc.fit({"new": synthetic.clip(2, 8, 16, 24)}, reference)
    assert describe(str(reference)) == before
