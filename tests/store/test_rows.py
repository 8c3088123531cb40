"""Tables of rows against a dict, the CSV files against a full rewrite, and kills in compaction and migration."""

import json
import random
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.store import result_tables, rows
from dask_sbc.store.arrays import StoredArray
from dask_sbc.store.corpus import Corpus
from dask_sbc.store.folder import Folder
from dask_sbc.store.formatting import csv_bytes
from dask_sbc.store.manifest import _checksum, read_manifest, version_of
from dask_sbc.store.reclaim import reclaim
from dask_sbc.store.results_manifest import EVENT_COLUMNS, SUMMARY_COLUMNS, EventHistory, ResultsManifest
from dask_sbc.store.writer import writing
from tests.support import stores, synthetic

RELEASED = Path(__file__).parents[1] / "released/1"
ODD_NAMES = ["=sum", 'two\r\nlines,"', "caf\udce9", "\U0001f600", "null"]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(rows, "TAIL_ROWS", 4)
    monkeypatch.setattr(rows, "CHUNK_ROWS", 8)
    monkeypatch.setattr(rows, "_CHUNKS_PER_SHARD", 4)
    monkeypatch.setattr(result_tables, "BLOCK_NAMES", 8)


@pytest.fixture
def store(tmp_path):
    return Folder.at(shutil.copytree(RELEASED / "results-video", tmp_path / "results"))


def named(row, name, **changes):
    item = msgspec.structs.replace(row.item, source=replace(row.item.source, name=name))
    return msgspec.structs.replace(row, item=item, **changes)


def fill(store, count, batch=25):
    with writing(store, ResultsManifest()) as writer:
        model = writer.manifest.scored["a"]
        for number in range(count):
            writer.manifest.scored[f"{number:04}"] = named(model, f"{number:04}")
            if number % batch == batch - 1:
                writer.commit()
        writer.commit()
        result_tables.write_tables(store, writer.manifest)


def assert_tables_are_whole(store):
    manifest = read_manifest(store, ResultsManifest)
    assert store.read("summary.csv") == csv_bytes([SUMMARY_COLUMNS, *manifest.summary_rows(manifest.names())])
    assert store.read("events.csv") == csv_bytes([EVENT_COLUMNS, *manifest.event_rows(manifest.names())])


@pytest.mark.parametrize("seed", range(2))
def test_a_table_is_a_dict_and_its_csv_files_are_current(store, seed):
    rng, expected = random.Random(seed), dict(read_manifest(store, ResultsManifest).scored)
    model, names = expected["a"], [*ODD_NAMES, *map(str, range(60))]
    for _ in range(25):
        with writing(store, ResultsManifest()) as writer:
            manifest = writer.manifest
            for name in rng.choices(names, k=rng.choice([1, 1, 12])):
                if (way := rng.random()) < 0.25:
                    assert manifest.scored.pop(name, None) == expected.pop(name, None)
                elif way < 0.35:
                    manifest.failed[name] = str(way)
                elif way < 0.45:
                    manifest.histories[name] = EventHistory([model.events[0]._replace(peak_score=way)])
                else:
                    manifest.scored[name] = expected[name] = named(model, name, threshold=rng.choice([1.0, 2.0]))
            writer.commit()
            result_tables.write_tables(store, manifest)
        table = read_manifest(store, ResultsManifest).scored
        assert list(table.items()) == sorted(expected.items()) and len(table) == len(expected)
        assert [table.get(name) for name in names] == [expected.get(name) for name in names]
        assert table.tally == Counter(row.tag for row in expected.values())
        low = [row.item.name for row in table.having(lambda tag: tag[1] == 1)]
        assert sorted(low) == sorted(name for name, row in expected.items() if row.threshold == 1)
        assert_tables_are_whole(store)
    assert 0 < len(table.segment_keys) < 8 and reclaim(store) > 0
    assert dict(read_manifest(store, ResultsManifest).scored.items()) == expected


def test_opening_reading_and_adding_one_read_few_rows(store, client, monkeypatch):
    fill(store, 600)
    chunks, read = [], StoredArray.__getitem__
    monkeypatch.setattr(StoredArray, "__getitem__", lambda a, rows: chunks.append(a.folder.url) or read(a, rows))
    results = sbc.open_results(store.url)
    assert len(results) == 602 and not chunks and len(store.read("zarr.json")) < 10_000
    assert results["0300"].score == results["a"].score and 1 <= len(chunks) <= 3
    sbc.score({"0300+": synthetic.clip(3, 8, 16, 24)}, RELEASED / "reference-video", store.url, source_fps=10)
    chunks.clear()  # that named another reference, which every row's signature depends on
    sbc.score({"0400+": synthetic.clip(4, 8, 16, 24)}, RELEASED / "reference-video", store.url, source_fps=10)
    assert sum("/rows/" in url for url in chunks) < 12 < 600 / rows.CHUNK_ROWS
    assert_tables_are_whole(store)


def test_a_further_scoring_by_the_same_reference_leaves_the_tables_alone(store, monkeypatch):
    fill(store, 100)
    manifest = read_manifest(store, ResultsManifest)
    usual = manifest.scorings["0" * 24] = next(iter(manifest.scorings.values()))
    manifest.scorings["1" * 24] = msgspec.structs.replace(usual, reference="/another")
    result_tables.write_tables(store, manifest)
    manifest.scorings["2" * 24] = usual
    with monkeypatch.context() as patch:
        patch.setattr(ResultsManifest, "summary_rows", None)
        result_tables.write_tables(store, manifest)
    for key, scoring in manifest.scorings.items():
        manifest.scorings[key] = msgspec.structs.replace(scoring, reference="/moved")
    result_tables.write_tables(store, manifest)
    assert store.read("summary.csv").count(b"/moved") == len(manifest.scored)


def test_look_ups_in_any_order_read_each_chunk_only_a_few_times(store, monkeypatch):
    fill(store, 600, batch=600)
    table, reads, read = read_manifest(store, ResultsManifest).scored, [], StoredArray.__getitem__
    monkeypatch.setattr(StoredArray, "__getitem__", lambda a, rows: reads.append(rows.start) or read(a, rows))
    for name in random.Random(0).choices([f"{number:04}" for number in range(600)], k=3000):
        assert table[name].item.name == name
    assert max(map(reads.count, reads)) <= 4


@pytest.mark.parametrize("file", ["summary.csv", "events.csv", "tables.json"])
def test_a_table_that_was_edited_or_lost_is_written_again(store, file):
    fill(store, 40)
    for damage in lambda data: data[:200] + b"x" + data[201:], lambda data: data + b"more", None:
        store.write(file, damage(store.read(file))) if damage else store.remove(file)
        result_tables.write_tables(store, read_manifest(store, ResultsManifest))
        assert_tables_are_whole(store)


@pytest.mark.parametrize("file", ["zarr.json", "c.0.0"])
def test_a_damaged_segment_is_an_error_that_names_it(store, file):
    fill(store, 40, batch=40)
    (path,) = Path(store.url).glob(f"rows/*/table/{file}")
    path.write_bytes(path.read_bytes().replace(b"0008", b"0009")[:-1] + b"}")
    with pytest.raises(sbc.SbcError, match=str(path.parent)):
        sbc.open_results(store.url)["0008"]


def test_a_kill_at_any_write_of_a_migration_or_a_compaction_loses_nothing(tmp_path, monkeypatch):
    first = Path(shutil.copytree(RELEASED / "results-video", tmp_path / "first"))
    document = json.loads((first / "zarr.json").read_text())
    envelope = document["attributes"]["dask_sbc"]
    for number in range(6):
        row = envelope["content"]["scored"][f"old{number}"] = json.loads(json.dumps(envelope["content"]["scored"]["a"]))
        row["item"]["source"]["name"] = f"old{number}"
    envelope["checksum"] = _checksum(envelope["content"])
    (first / "zarr.json").write_text(json.dumps(document))
    before, writes, write = stores.findings(sbc.open_results(first)), [], Folder.write

    def attempt(folder, fatal):
        def dying(*arguments):
            if len(writes) == fatal:
                raise KeyboardInterrupt
            writes.append(write(*arguments))

        writes.clear()
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Folder, "write", dying)
            fill(Folder.at(folder), 30, batch=5)

    attempt(whole := shutil.copytree(first, tmp_path / "whole"), None)
    expected = dict(read_manifest(Folder.at(whole), ResultsManifest).scored.items())
    assert version_of(Folder.at(whole)) == 3 and stores.findings(sbc.open_results(whole)).items() >= before.items()
    for fatal in random.Random(0).sample(range(len(writes)), 20):
        attempt(folder := shutil.copytree(first, tmp_path / str(fatal)), fatal)
        survivors = dict(read_manifest(Folder.at(folder), ResultsManifest).scored.items())
        assert survivors.keys() >= before.keys() and all(row == expected[name] for name, row in survivors.items())
        attempt(folder, None)
        assert dict(read_manifest(Folder.at(folder), ResultsManifest).scored.items()) == expected
        assert (folder / "summary.csv").read_bytes() == (whole / "summary.csv").read_bytes()


def test_a_corpus_of_format_1_grows_into_segments(tmp_path, client):
    folder = shutil.copytree(RELEASED / "corpus", tmp_path / "corpus")
    old, pictures = np.asarray(Corpus(folder)["b"]), {f"p{seed}": synthetic.image(seed, 8, 8) for seed in range(9)}
    sbc.ingest(pictures, folder)
    reclaim(Folder.at(folder))
    corpus = Corpus(folder)
    assert list(corpus) == ["a", "b", *pictures] and list(folder.glob("rows/*/table"))
    np.testing.assert_array_equal(corpus["b"], old)
    np.testing.assert_array_equal(corpus["p7"][0], pictures["p7"])
