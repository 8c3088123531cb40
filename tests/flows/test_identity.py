"""An item is its content: it keeps its result and its events' ids through moves, links, growth and reused names."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.flows.inputs import Reading, find_inputs
from dask_sbc.media.source import tail_digest
from dask_sbc.store.corpus import CorpusManifest, Volume
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.records import Item
from dask_sbc.store.results_manifest import ResultsManifest
from tests.support import inspected, stores, synthetic
from tests.support.receiver import Receiver


@pytest.fixture(scope="module")
def references(tmp_path_factory, session_client):
    with session_client.as_current():
        folder = tmp_path_factory.mktemp("references")
        return inspected.fit_parts(folder), inspected.fit_walkers(folder)


@pytest.fixture
def receiver(tmp_path, client, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def score(references, receiver, tmp_path):
    """Scores `cam` into `out`, and gives each item's event ids. It has run once, on today/a.bmp and today/b.bmp."""

    def score(**options):
        results = sbc.score("cam", references[0], "out", notify=receiver.url, **options)
        assert len(set(receiver.ids)) == len(receiver.ids) and set(results.events.id) <= set(receiver.ids)
        return {name: results.events.id[results.events.item == name].tolist() for name in results}

    for seed, name in enumerate("ab"):  # these files are all of one size
        synthetic.write_image(tmp_path / f"cam/today/{name}.bmp", inspected.part(seed, True))
    score()
    return score


def done():
    return stores.last_run(Path("out"))["items_done"]


def test_files_that_were_copied_without_their_times_are_not_scored_again(score):
    before = score()
    shutil.copytree(Path("cam").rename("old"), "cam", copy_function=shutil.copyfile)
    assert score() == before and done() == 0


def test_a_file_that_changes_while_its_root_moves_is_a_new_item(score, references):
    before = score()
    shutil.copytree("cam", "moved")
    synthetic.write_image(Path("moved/today/b.bmp"), inspected.part(7, False))
    with pytest.raises(sbc.SbcError, match="is taken"):  # while both exist
        sbc.score("moved", references[0], "out")
    shutil.rmtree("cam")
    results = sbc.score("moved", references[0], "out")
    assert done() == 1 and results["today/a.bmp"].events.id.tolist() == before["today/a.bmp"]
    assert len(results) == 3 and set(before["today/b.bmp"]) < set(results.events.id)


def test_a_renamed_folder_keeps_its_results_and_what_was_forgotten(score, receiver):
    before, posted = score(), list(receiver.ids)
    sbc.forget("out", "today/b.bmp")
    os.rename("cam/today", "cam/0302")
    assert score() == {"0302/a.bmp": before["today/a.bmp"]} and not done() and receiver.ids == posted
    assert len(sbc.export("out", "evidence"))


@pytest.mark.parametrize(
    "repeat", [lambda: os.symlink("today", "cam/latest"), lambda: shutil.copytree("cam/today", "cam/latest")]
)
def test_a_link_or_a_copy_adds_nothing(score, receiver, tmp_path, repeat):
    sbc.forget("out", "today/b.bmp")
    synthetic.write_image(tmp_path / "cam/today/c.bmp", inspected.part(5, True))
    repeat()
    listed = score()
    assert sorted(name[-5:] for name in listed) == ["a.bmp", "c.bmp"] and "today/a.bmp" in listed and done() == 1
    assert score() == listed and not done()


def test_a_copy_becomes_the_item_when_the_original_is_deleted(score):
    before = score()
    shutil.copytree("cam/today", "cam/0302")
    assert score() == before
    shutil.rmtree("cam/today")
    assert score() == {name.replace("today", "0302"): ids for name, ids in before.items()}


def test_equal_files_of_different_names_are_items_of_their_own(score):
    shutil.copy("cam/today/a.bmp", "cam/today/frozen.bmp")
    assert len(score()) == 3


def test_files_that_swap_their_names_keep_their_events(score):
    before = score()
    for old, new in "ac", "ba", "cb":
        os.rename(f"cam/today/{old}.bmp", f"cam/today/{new}.bmp")
    assert score() == {"today/a.bmp": before["today/b.bmp"], "today/b.bmp": before["today/a.bmp"]} and not done()


def test_a_reused_name_keeps_its_past_events(score, tmp_path):
    before, kept = score(), Path("cam/today/a.bmp").read_bytes()
    for seed in 7, 8:
        synthetic.write_image(tmp_path / "cam/today/a.bmp", inspected.part(seed))
        now = score()
    (replaced,) = now.keys() - before.keys()  # the first replacement had no event, and has gone
    assert replaced.startswith("today/a.bmp (replaced ") and now[replaced] == before["today/a.bmp"]
    assert now["today/a.bmp"] == [] and sbc.write_report("out")
    Path("cam/restored.bmp").write_bytes(kept)
    assert score() == {"restored.bmp": now.pop(replaced)} | now


@pytest.mark.parametrize(("suffix", "closed_as"), [("ts", "current"), ("ts", "0302"), ("mkv", "current")])
def test_a_growing_file_keeps_its_incidents_id(references, receiver, tmp_path, suffix, closed_as):
    frames = synthetic.walking(2, intruder=inspected.INTRUSION)
    frames, path = np.concatenate([frames, synthetic.walking(1)]), tmp_path / f"cam/current.{suffix}"
    whole = synthetic.write_video(path, frames, options={"crf": "8", "bf": "0"}).read_bytes()
    start = whole[: synthetic.frame_start(whole, 3 / 4) if suffix == "ts" else len(whole) * 3 // 4]
    path.write_bytes(start.replace(b"\x44\x89\x88", b"\xec\x40\x08", suffix == "mkv"))  # it has no duration yet
    first = sbc.score("cam", references[1], "out", notify=receiver.url)
    path.write_bytes(whole)
    name = path.rename(path.with_stem(closed_as)).name
    grown = sbc.score("cam", references[1], "out", notify=receiver.url)
    assert list(grown) == [name] and len(grown[name].frame_scores) > len(first[path.name].frame_scores)
    (incident,) = first.events.id[first.events.start_frame < inspected.INTRUSION[1]]
    assert grown.events.id[grown.events.start_frame < inspected.INTRUSION[1]].tolist() == [incident]
    assert sorted(receiver.ids) == sorted(grown.events.id)


def test_videos_that_have_left_are_compared_with_only_a_few_of_the_new_ones(references, client, tmp_path, monkeypatch):
    path = synthetic.write_video(tmp_path / "cam/old.ts", synthetic.walking(1), options={"crf": "8"})
    sbc.score(path.parent, references[1], tmp_path / "out")
    data, manifest = path.read_bytes(), read_manifest(Folder.at(tmp_path / "out"), ResultsManifest)
    path.unlink()
    for number in range(300):
        path.with_stem(str(number)).write_bytes(bytes(1 + number) + data)
    reads = []
    monkeypatch.setattr("dask_sbc.media.source.tail_digest", lambda *at: reads.append(at) or tail_digest(*at))
    manifest.recognise(find_inputs(path.parent, Reading(), Folder.at(tmp_path / "out")).sources, Folder("out"))
    assert 0 < len(reads) <= 64


def test_an_object_that_has_grown_is_found_under_any_name(tmp_path):
    data = synthetic.write_video(tmp_path / "a.ts", synthetic.walking(1), options={"crf": "8"}).read_bytes()
    bucket, manifest = Folder(f"memory:///{tmp_path.name}"), CorpusManifest(64, is_indexed=True)
    bucket.write("open.ts", data)
    (source,) = find_inputs(bucket.url, Reading(), bucket).sources
    manifest.admit(item := Item(source, "0" * 24, (8, 8), 1, 1.0, tail=tail_digest(source, source.revision)))
    manifest.volumes[item.name] = Volume(item, "0" * 24)
    bucket.remove("open.ts")
    for number in range(100):
        bucket.write(f"{number:03}.ts", data * 2 if number == 80 else bytes(1 + number) + data)
    manifest.recognise(find_inputs(bucket.url, Reading(), bucket).sources, bucket)
    assert list(manifest.volumes) == ["080.ts"]


def test_a_latin_1_name_is_an_item_of_every_command(score, references, tmp_path):
    name = "caf\\udce9.bmp"
    shutil.copy("cam/today/a.bmp", os.fsdecode(b"cam/caf\xe9.bmp"))
    assert score()[name] and sbc.write_report("out") and name in sbc.export("out", "evidence").item.tolist()
    assert name in sbc.duplicates("cam").item.tolist() and name in sbc.fit("cam", "ref").items
    for command in (
        ["masks", "ingest", "cam", "-o", "masks", "--threshold", "0.5"],
        ["duplicates", "cam", "-o", "groups.csv"],
    ):
        assert inspected.run(*command)[0] == 0
    assert sbc.forget("out", name).item.tolist() == [name]


def test_a_video_that_differs_only_between_its_start_middle_and_end_is_appended(client, tmp_path):
    frames, other = synthetic.take(0, 200), synthetic.take(0, 200)
    other[40:90] = synthetic.take(1, 50)
    sbc.fit(synthetic.write_video(tmp_path / "a.avi", frames, codec="rawvideo"), tmp_path / "ref")
    added = (
        synthetic.write_video(tmp_path / "b.avi", other, codec="rawvideo"),
        shutil.copy(tmp_path / "a.avi", tmp_path / "c.avi"),
    )
    assert sbc.fit(added, tmp_path / "ref", append=True).items == ["a.avi", "b.avi"]


def test_a_corpus_follows_a_renamed_folder_and_so_do_its_results(score, references):
    before = sbc.score(sbc.ingest("cam", "corpus"), references[0], "other").events
    os.rename("cam/today", "cam/0302")
    after = sbc.score(sbc.ingest("cam", "corpus"), references[0], "other").events
    assert set(after.item) == {"0302/a.bmp", "0302/b.bmp"} and after.id.equals(before.id)
