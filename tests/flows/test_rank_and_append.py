"""Ranking, and appending to a reference."""

import json
import math

import dask.config
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import dask_sbc as sbc
from dask_sbc.cli.main import main
from dask_sbc.flows.reference import shards as sharding
from dask_sbc.retrieval.shortlist import SAMPLE_KEYS, SegmentIndex
from dask_sbc.store.reference import snapshot_of
from tests.conftest import worker_processes
from tests.support import naive, synthetic
from tests.support.reading import open_reference

pytestmark = pytest.mark.usefixtures("client")
FPS = 25


def take(seed, frames=100):
    """One fixed camera, and blobs that wander before it."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:64, :96]
    clip = np.repeat(synthetic.image(0, 64, 96)[None] * 0.6 + 50, frames, axis=0)
    for _ in range(4):
        speed, phase, shade = rng.uniform(0.03, 0.09, 2), rng.uniform(0, 7, 2), rng.choice([10, 245])
        for t in range(frames):
            centre = np.array([32, 48]) + np.array([22, 38]) * np.sin(speed * t + phase)
            cover = np.clip(7 - np.hypot(y - centre[0], x - centre[1]), 0, 1)[..., None]
            clip[t] += cover * (shade - clip[t])
    return clip.astype(np.uint8)


def images(seeds):
    return {f"{'ab'[seed % 2]}/{seed}": synthetic.image(seed) for seed in seeds}


@pytest.fixture(scope="module")
def archive(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("archive")
    for seed in range(3):
        synthetic.write_video(folder / f"takes/{seed}.mp4", take(seed), FPS)
    with session_client.as_current():
        return sbc.fit(folder / "takes", folder / "ref", mirror=True)


def indexed(samples):
    return SegmentIndex.of(np.array_split(samples, 3), len(samples), samples.__getitem__)


@pytest.mark.parametrize("tree_keys", [2**21, 1000])
def test_closeness_equals_its_oracle_and_the_tree_finds_the_closest(monkeypatch, tree_keys):
    monkeypatch.setattr("dask_sbc.retrieval.shortlist._TREE_KEYS", tree_keys)
    samples = np.random.default_rng(0).integers(256, size=(40, SAMPLE_KEYS, 32), dtype=np.uint8)
    query, index = samples[17] ^ 1, indexed(samples)
    assert len(index.tree.keys) <= tree_keys
    segments = index.closest(query, 11)
    assert len(segments) == 11 and segments[0] == 17
    logs = np.log1p([naive.squared_distances(query, samples[segment]).min(axis=1) for segment in segments])
    second_best = np.sort(logs, axis=0)[1]
    np.testing.assert_allclose(index.closeness(query, segments), (second_best - logs).clip(0).mean(axis=1))


def test_a_segment_that_holds_part_of_the_query_beats_those_that_are_all_a_little_like_it():
    rng = np.random.default_rng(0)
    query = rng.integers(30, 226, size=(SAMPLE_KEYS, 32))
    samples = query + rng.integers(-20, 21, size=(40, *query.shape))
    samples[5, :64], samples[5, 64:] = query[:64] + 3, 0
    assert indexed(samples.astype(np.uint8)).closest(query.astype(np.uint8), 40)[0] == 5


def test_rank_finds_the_source_its_class_and_its_side_through_a_shortlist(tmp_path):
    with dask.config.set({"sbc.shard-bytes": "137 kB"}):
        reference = sbc.fit(images(range(30)), tmp_path / "ref", mirror=True)
    queries = {"plain": synthetic.image(7) // 8 * 8, "flipped": synthetic.image(12)[:, ::-1]}
    ranks = sbc.rank(queries, reference, top=2, shortlist=2)
    best = ranks[ranks["rank"] == 1]
    assert best[["query", "reference", "mirrored", "query_class"]].values.tolist() == [
        ["flipped", "a/12", True, "a"],
        ["plain", "b/7", False, "b"],
    ]
    assert (best.ges_lower > 0).all() and (ranks.ges_lower <= ranks.ges_upper).all()
    assert ranks.groupby("query").similarity.is_monotonic_decreasing.all()


def test_similarity_needs_both_directions_and_does_not_favour_length():
    part = take(0, 40)
    held = {"same": part, "contains it": np.concatenate([take(1, 60), part, take(2, 60)]), "other": take(3, 160)}
    assert sbc.rank({"q": part}, held).reference.tolist()[:2] == ["same", "contains it"]


def test_the_command_reports_a_broken_query_and_does_the_rest(archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    synthetic.write_video(tmp_path / "q/other.mp4", take(20), FPS)
    synthetic.write_video(tmp_path / "q/still.mp4", take(0, 1).repeat(60, axis=0), FPS)
    (tmp_path / "q/broken.mp4").write_text("no video")
    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")

    def run(output):
        return CliRunner().invoke(main, ["rank", "q", "--reference", archive.url, "-o", output], catch_exceptions=False)

    ran = run("ranks.csv")
    assert ran.exit_code == 1 and "broken.mp4" in ran.stderr
    assert set(pd.read_csv("ranks.csv")["query"]) == {"other.mp4", "still.mp4"}
    record = json.loads((tmp_path / "ranks.csv.run.json").read_text())
    assert (record["outcome"], record["items_done"], record["settings"]["state"]) == ("items failed", 2, archive.state)
    assert run("mine.csv").exit_code == 2
    files = {path.name for path in tmp_path.iterdir() if path.is_file()}
    assert files == {"mine.csv", "ranks.csv", "ranks.csv.run.json", "ranks.html"}


def test_ranks_do_not_depend_on_the_workers(archive):
    queries = {"q": np.concatenate([take(10, 30), take(2)[5:75]])}
    here = sbc.rank(queries, archive, source_fps=FPS)
    with worker_processes(2):
        there = sbc.rank(queries, archive, source_fps=FPS)
    assert len(here)
    pd.testing.assert_frame_equal(here, there, check_exact=True)


def test_appending_adds_only_the_new_items_and_keeps_the_old_state(tmp_path, monkeypatch):
    old = sbc.fit(images(range(6)), tmp_path / "ref")
    query = {"q": synthetic.image(6)}
    before = sbc.score(query, old, tmp_path / "results")["q"]
    described, describe = [], sharding.Chunk.features
    with monkeypatch.context() as patch:
        patch.setattr(
            sharding.Chunk, "features", lambda p, *a: described.append(p.selection.source.name) or describe(p, *a)
        )
        new = sbc.fit(images(range(8)), tmp_path / "ref", append=True)
    assert sorted(described) == ["a/6", "b/7"]
    assert new.items == [*old.items, "a/6", "b/7"] and snapshot_of(new).calibration.units()[1] == 8
    after = sbc.score(query, new, tmp_path / "results")["q"]
    assert (before.reference_state, after.reference_state) == (old.state, new.state)
    assert after.score < before.score and after.regions().sort_values("cells").reference.iloc[-1] == "a/6"
    assert sbc.score(query, old, tmp_path / "again")["q"].ges_lower == before.ges_lower
    assert sbc.fit(images([6]), tmp_path / "ref", append=True).state == new.state


def test_many_small_appends_leave_few_shards_and_every_item_in_reach(tmp_path):
    sbc.fit(images(range(2)), tmp_path / "ref")
    for seed in range(2, 10):
        grown = sbc.fit(images([seed]), tmp_path / "ref", append=True)
    assert [shard.items for shard in snapshot_of(grown).contents.shards] == [(0, 8), (9, 9)]
    mosaic = np.concatenate([synthetic.image(seed) for seed in range(10)], axis=1)
    assert set(sbc.score({"q": mosaic}, grown, tmp_path / "results")["q"].regions().reference) == set(grown.items)


@pytest.mark.parametrize(
    ("sources", "options", "cause"),
    [
        ({"clip": synthetic.clip(0)}, {}, "is a clip"),
        ({"a/0": synthetic.image(9)}, {}, "is taken"),
        (images([5]), {"mirror": True}, "--mirror"),
        (images([5]), {"size": 32}, "--size"),
    ],
)
def test_a_bad_append_leaves_the_reference_as_it_was(tmp_path, sources, options, cause):
    old = sbc.fit(images(range(3)), tmp_path / "ref")
    with pytest.raises(sbc.SbcError, match=cause):
        sbc.fit(sources, tmp_path / "ref", append=True, **options)
    now = open_reference(tmp_path / "ref")
    assert (now.state, now.items) == (old.state, old.items) and math.isclose(now.threshold, old.threshold)


def test_an_append_that_dies_before_its_commit_changes_nothing(tmp_path, monkeypatch):
    old = sbc.fit(images(range(3)), tmp_path / "ref")

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dask_sbc.flows.reference.fit.calibrate", die)
        sbc.fit(images([3]), tmp_path / "ref", append=True)
    assert open_reference(tmp_path / "ref").state == old.state
    assert len(sbc.fit(images([3]), tmp_path / "ref", append=True).items) == 4
