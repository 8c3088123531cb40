"""A reference's items in tables: against plain lists, what an append reads, and kills while they are migrated."""

import random
import shutil
from collections import Counter
from contextlib import suppress
from itertools import accumulate

import msgspec
import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.detection.calibration import HeldOutScore
from dask_sbc.engine.holdout import thinned
from dask_sbc.media.source import Source
from dask_sbc.store import rows
from dask_sbc.store.arrays import StoredArray
from dask_sbc.store.contents import Contents, PlacedSegment, ReferenceState, SegmentRecord, ShardRecord
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, write_manifest
from dask_sbc.store.reclaim import reclaim
from dask_sbc.store.records import Item, Settings
from dask_sbc.store.reference import fitted_of
from dask_sbc.store.reference_arrays import ReferenceStore
from tests.support import synthetic
from tests.support.reading import open_reference
from tests.support.street import FPS, PACE, filmed, street, walker

MIRRORED = Settings(True, 16, 10.0, True, (8, 8, 8), "video", ("composition",))
Version2 = msgspec.defstruct(
    "Version2", ["settings", "model", "items", "shards"], namespace={"KIND": Contents.KIND, "FORMAT_VERSION": 2}
)


def shorten_tables(monkeypatch):
    monkeypatch.setattr(rows, "TAIL_ROWS", 4)
    monkeypatch.setattr(rows, "CHUNK_ROWS", 8)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shorten_tables(monkeypatch)


def made_up(rng, first, count):
    """Items, of which some are copies, and their segments."""
    items, pieces = [], []
    for number in range(first, first + count):
        source = Source(f"{rng.random()}\udce9", "video", "a.mp4", "")
        items.append(Item(source, str(rng.randrange(30)), (16, 16), 10, 1.0))
        shape = rng.randint(1, 3), rng.randint(1, 2), 4
        pieces += [
            SegmentRecord(number, m, n * shape[0], shape) for n in range(rng.randint(1, 3)) for m in (False, True)
        ]
    return items, pieces


def in_shards(rng, pieces):
    shards = []
    while pieces:
        size = rng.randint(1, 9)
        shards.append(ShardRecord(key_of(rng.random()), pieces[:size]))
        pieces = pieces[size:]
    return shards


def assert_holds(contents, items, shards):
    placed = [
        PlacedSegment(segment, shard.key, offset)
        for shard in shards
        for segment, offset in zip(shard.segments, accumulate([0, *(s.cells for s in shard.segments)]), strict=False)
    ]
    assert list(contents.items) == contents.items[:] == items and list(contents.placed()) == placed
    assert [contents.record_of(entry) for entry in contents.shards] == shards
    assert contents.names() == [item.name for item in items]
    assert contents.named([items[-1].name, "other"]) == {items[-1].name: items[-1]}
    digests = [item.digest for item in items]
    assert dict(contents.digests.items()) == {one: (digests.index(one), digests.count(one)) for one in digests}
    grids = {one.segment.item: (one.segment.stop, *one.segment.shape[1:]) for one in placed}
    assert contents.grids == Counter(grids.values())


@pytest.mark.parametrize("seed", range(2))
def test_tables_hold_what_lists_would_and_earlier_states_do_not_change(seed, tmp_path):
    rng, folder, contents, items, shards, history = random.Random(seed), Folder.at(tmp_path), None, [], [], []
    for _ in range(10):
        added, pieces = made_up(rng, len(items), rng.choice([1, 2, 9]))
        new, kept = in_shards(rng, pieces), max(0, len(shards) - rng.randrange(3))
        new[0] = ShardRecord(new[0].key, [piece for shard in (*shards[kept:], new[0]) for piece in shard.segments])
        items, shards = items + added, shards[:kept] + new
        contents = (contents or Contents(MIRRORED, key_of())).extended([(item, None) for item in added], new)
        ReferenceState(folder, contents.new_key()).write(contents)
        history.append((contents := ReferenceState(folder, contents.new_key()).read(), items, shards))
    for then in history:
        assert_holds(*then)
    assert contents.members.segment_keys


def test_a_kill_while_a_list_becomes_tables_loses_nothing(tmp_path, monkeypatch):
    rng, writes, write = random.Random(0), [], Folder.write
    items, pieces = made_up(rng, 0, 20)
    shards = in_shards(rng, pieces)

    def migrate(fatal):
        def dying(*arguments):
            if len(writes) == fatal:
                raise KeyboardInterrupt
            writes.append(write(*arguments))

        state = ReferenceState(Folder.at(tmp_path / str(fatal)), key_of())
        write_manifest(state.folder, Version2(MIRRORED, key_of(), items, shards), f"states/{state.key}.json")
        writes.clear()
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Folder, "write", dying)
            state.write(state.read())
        return state

    assert migrate(None).read().members.segment_keys
    for fatal in range(len(writes)):
        state = migrate(fatal)
        assert_holds(state.read(), items, shards)
        state.write(state.read())
        assert_holds(state.read(), items, shards)


def learned(fitted, channel):
    return ReferenceStore(fitted.state.folder).channel_states(fitted.state.key)[channel].rows


def pictures(seeds):
    return {f"{seed:03}": synthetic.image(seed, 16, 16) for seed in seeds}


def lower_limits(monkeypatch):
    shorten_tables(monkeypatch)
    monkeypatch.setattr("dask_sbc.engine.holdout._LEAST_IMAGES", 3)
    for module in "detection.folds", "engine.channel_fit":
        monkeypatch.setattr(f"dask_sbc.{module}.MAX_PICTURES", 239)
    monkeypatch.setattr("dask_sbc.engine.fit._MAX_SEGMENTS", 200)
    monkeypatch.setattr("dask_sbc.flows.fit._LATEST", 4)


@pytest.fixture(scope="module")
def fitted_once(tmp_path_factory, session_client):
    with session_client.as_current(), pytest.MonkeyPatch.context() as patch:
        lower_limits(patch)
        return sbc.fit(pictures(range(240)), tmp_path_factory.mktemp("many"), false_alarm_rate=0.1).url


@pytest.fixture
def many(fitted_once, tmp_path, client, monkeypatch):
    lower_limits(monkeypatch)
    return open_reference(shutil.copytree(fitted_once, tmp_path / "ref", ignore=shutil.ignore_patterns("arrays")))


def test_items_that_are_held_are_recognised_without_the_table_of_digests(many, monkeypatch):
    contents = fitted_of(many).contents
    first, replace = contents.items[0], msgspec.structs.replace
    renamed = replace(first, source=Source("new", "image", "new.png", ""))
    assert contents.number_of(renamed) == 0 and contents.number_of(replace(first, digest="other", sampled="")) is None
    monkeypatch.setattr(contents.digests, "among", None)
    assert list(map(contents.number_of, contents.items)) == list(range(len(contents.items)))


def test_opening_scoring_and_appending_read_few_items(many, tmp_path, monkeypatch):
    sbc.fit(pictures([240]), many.url, append=True)
    chunks, read = [], StoredArray.__getitem__
    monkeypatch.setattr(StoredArray, "__getitem__", lambda a, at: chunks.append(a.folder.url) or read(a, at))

    def rows_read():
        count = sum("/rows/" in url for url in chunks)
        chunks.clear()
        return count

    assert repr(open_reference(many.url)).startswith("<Reference of 241 items") and rows_read() <= 1
    result = sbc.score({"q": pictures([77])["077"]}, many.url, tmp_path / "results")["q"]
    assert result.regions().reference[0] == "077" and rows_read() <= 4
    grown = sbc.fit(pictures([5, 241]) | {"twin": pictures([9])["009"]}, many.url, append=True)
    assert rows_read() < 240 / rows.CHUNK_ROWS and grown.items == [*many.items, "240", "241"]
    assert max(path.stat().st_size for path in (tmp_path / "ref/states").iterdir()) < 5000
    with pytest.raises(sbc.SbcError, match="its name 005 is taken"):
        sbc.fit({"005": synthetic.image(999, 16, 16)}, many.url, append=True)


def test_a_few_more_pictures_leave_the_places_as_they_are_unless_they_are_unusual_or_many(many):
    def append(added):
        return fitted_of(sbc.fit(added, many.url, append=True))

    first = fitted_of(many).manifest
    highest = max(first.held_out, key=lambda window: window.peak).item
    grown = append({"like it": pictures([highest])[f"{highest:03}"] ^ 1})
    assert grown.manifest.appended == 1 and grown.manifest.fusion == first.fusion
    lowered, new = sorted(set(grown.manifest.combined) - set(first.combined))
    assert (lowered.item, new.item) == (highest, 240) and 240 not in learned(grown, "place")["fold"]
    assert lowered.peak < next(window.peak for window in first.combined if window.item == highest)

    anew = append({"odd": np.uint8(255) * (np.indices((16, 16)).sum(axis=0) % 6 < 3)})
    assert anew.manifest.appended == 0 and {240, 241} < set(learned(anew, "place")["fold"])
    assert 247 in learned(append(pictures(range(300, 306))), "place")["fold"]


def test_results_keep_the_items_without_their_reference_and_reclaim_frees_only_what_is_unused(many, tmp_path):
    query, results = {"q": pictures([77])["077"]}, Folder.at(tmp_path / "results")
    names = many.items  # before they are reclaimed
    sbc.score(query, many, results.url)
    first = set((results / "rows").names())
    sbc.score(query, sbc.fit(pictures(range(70, 80)), many.url, overwrite=True), results.url)
    assert reclaim(Folder.at(many.url)) and open_reference(many.url).items == names[70:80]
    shutil.rmtree(many.url)
    assert reclaim(results) and first & set((results / "rows").names()) == {"zarr.json"}
    assert sbc.open_results(results.url)["q"].regions().reference[0] == "077" and len(many.items) == 240


def test_held_out_windows_do_not_pile_up_and_are_not_dropped_by_their_score():
    settings, known = (
        Settings(False, 16, 1.0, False, (1, 8, 8), "image", ("composition",)),
        [HeldOutScore(n, 0, 1, float(n)) for n in range(6000)],
    )
    kept = thinned(known, settings, 0.02)
    assert len(kept) == 2000 and np.mean([window.peak for window in kept]) == pytest.approx(3000, rel=0.05)
    assert thinned(kept, settings, 0.02) == kept and thinned(known, settings, 0.0002) == known


def test_more_video_is_learned_without_the_earlier_footage(tmp_path, client):
    first = synthetic.write_video(tmp_path / "a.mp4", filmed(street(1, 30), 1), FPS)
    runners = filmed(street(5, 4, *(walker(n, speed=3 * PACE, look=n) for n in range(3))))
    assert sbc.Detector(sbc.fit(first, tmp_path / "ref")).predict(runners).flagged
    first.unlink()
    assert (
        not sbc.Detector(sbc.fit({"b": runners}, tmp_path / "ref", append=True, source_fps=FPS))
        .predict(runners)
        .flagged
    )
