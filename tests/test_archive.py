"""Ranking, reused spans, and appending to a reference."""

import json
import math

import dask.config
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image, ImageOps

import dask_sbc as sbc
from dask_sbc.cli.main import main
from dask_sbc.composition.search import Block
from dask_sbc.composition.shape_codes import OutlineCode
from dask_sbc.flows.reference import shards as sharding
from dask_sbc.media.framing import Box, even_out, picture_box
from dask_sbc.retrieval.copies import MIN_STEPS, Alignment, find_spans, propose_alignments
from dask_sbc.retrieval.shortlist import SAMPLE_KEYS, SegmentIndex
from dask_sbc.store.reference import snapshot_of
from tests import naive, synthetic
from tests.conftest import worker_processes
from tests.reading import open_reference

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


def barred(frames):
    return np.stack([np.asarray(ImageOps.pad(Image.fromarray(frame), (160, 80))) for frame in frames])


EDITS = {
    "plain": lambda frames: frames,
    "brighter with a logo": lambda frames: np.maximum(
        frames * 0.8 + 45, np.pad(np.full((12, 20, 3), 255), [(4, 48), (70, 6), (0, 0)])
    ).astype(np.uint8),
    "between bars": barred,
    "stretched": lambda frames: frames.repeat(2, axis=1),
    "mirrored": lambda frames: frames[:, :, ::-1],
}


@pytest.mark.parametrize(("edit", "fps"), [*((edit, FPS) for edit in EDITS), ("plain", 15), ("plain", 50)])
def test_a_copy_is_found_whole_between_other_takes(archive, tmp_path, edit, fps):
    frames = np.concatenate([take(10, 50), take(1)[17:92], take(11, 50)])
    frames = frames[(np.arange(7 * fps) * FPS / fps).round().astype(int).clip(0, len(frames) - 1)]
    query = synthetic.write_video(tmp_path / "q.mp4", EDITS[edit](frames), fps, options={"crf": "28"})
    (span,) = sbc.reuse(query, archive).itertuples()
    assert (span.reference, span.mirrored) == ("1.mp4", edit == "mirrored")
    assert (span.query_start, span.query_end) == pytest.approx((2, 5), abs=0.3)
    assert span.reference_start - span.query_start == pytest.approx(17 / FPS - 2, abs=0.1)


def test_a_long_copy_is_one_span(tmp_path):
    long = take(0, 700)
    (span,) = sbc.reuse({"q": long[33:640]}, {"long": long, "other": take(1)}).itertuples()
    assert (span.query_start, span.query_end, span.reference_start) == pytest.approx((0, 607 / 30, 1.1), abs=0.2)


@pytest.mark.parametrize("phase", [0, 1])
def test_a_figure_too_thin_to_pay_for_its_outline_proposes_its_shift(phase):
    rng = np.random.default_rng(0)
    held = synthetic.descriptors(rng, 9, 8, 8)
    index, still = synthetic.index([held], True), np.ones((6, 8, 8), bool)
    still[:, 4, 4] = False
    block = Block(synthetic.noisy(rng, held[3:], 24), 0, tuple(slice(0, side) for side in still.shape), still)
    code = OutlineCode(temporal=True)
    assert len(index.gather([index.search(block, code)], 0, code).regions) == 0
    assert propose_alignments([index.grow(block)], 2, phase)[0] == Alignment(0, False, 6 - phase)


def test_a_single_pose_is_no_span():
    for steps, spans in (MIN_STEPS - 1, 0), (MIN_STEPS, 1):
        assert len(find_spans({Alignment(0, False, 0): dict.fromkeys(range(steps), 100)}, 20)) == spans


@pytest.mark.parametrize("start", [20, 21])
def test_a_small_fast_figure_is_found_from_either_frame_of_a_cell(start):
    def runner(seed):
        clip, figure = np.repeat(synthetic.image(0, 64, 240)[None], 56, axis=0), synthetic.clip(seed, 56, 12, 8)
        for t in range(56):
            clip[t, 26:38, 4 * t : 4 * t + 8] = figure[t]
        return clip

    spans = sbc.reuse({"q": runner(1)[start:]}, {str(seed): runner(seed) for seed in (1, 2)})
    assert spans.reference.tolist() == ["1"]
    assert (spans.reference_start - spans.query_start)[0] == pytest.approx(start / 30, abs=0.01)


def test_spans_are_disjoint_and_end_where_the_evidence_does(monkeypatch):
    monkeypatch.setattr("dask_sbc.retrieval.copies.MIN_STEPS", 1)
    first, second = Alignment(0, False, 0), Alignment(1, False, 8)
    evidence = {
        first: dict(enumerate([-9, 9, 9, -1, 9, 9, -50, 1, -9, -9])),
        second: dict(enumerate([0, 0, 0, 0, 2, 2, 8, 8, 8, -30])),
    }
    assert [span[:3] for span in find_spans(evidence, 20)] == [(first, 1, 6), (second, 6, 9)]


def test_bars_and_repeated_frames_are_undone():
    assert picture_box(barred(take(0, 1))[0]) == Box(0, 80, 20, 140)
    frames = take(0, 24)[::2]
    evened = even_out(list(frames.repeat(2, axis=0)))
    np.testing.assert_allclose(evened[9], frames[4:6].mean(axis=0), atol=0.5)
    np.testing.assert_array_equal(even_out(list(frames)), frames)


def test_the_commands_report_a_broken_query_and_do_the_rest(archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    synthetic.write_video(tmp_path / "q/other.mp4", take(20), FPS)
    synthetic.write_video(tmp_path / "q/still.mp4", take(0, 1).repeat(60, axis=0), FPS)

    def run(command, output):
        return CliRunner().invoke(
            main, [command, "q", "--reference", archive.url, "-o", output], catch_exceptions=False
        )

    assert run("reuse", "spans.csv").exit_code == 0
    spans = pd.read_csv("spans.csv")
    assert len(spans) == 0 and list(spans)[:3] == ["query", "query_start", "query_end"]
    (tmp_path / "q/broken.mp4").write_text("no video")
    ran = run("rank", "ranks.csv")
    assert ran.exit_code == 1 and "broken.mp4" in ran.stderr
    assert "other.mp4" in set(pd.read_csv("ranks.csv")["query"])
    record = json.loads((tmp_path / "ranks.csv.run.json").read_text())
    assert (record["outcome"], record["items_done"], record["settings"]["state"]) == ("items failed", 2, archive.state)
    assert run("rank", "spans.csv").exit_code == 2
    assert {path.name for path in tmp_path.iterdir() if path.is_file()} == {
        "spans.csv",
        "spans.csv.run.json",
        "ranks.csv.run.json",
        "spans.html",
        "ranks.csv",
        "ranks.html",
    }


def test_searches_do_not_depend_on_the_workers(archive):
    queries = {"q": np.concatenate([take(10, 30), take(2)[5:75]])}
    here = sbc.rank(queries, archive, source_fps=FPS), sbc.reuse(queries, archive, source_fps=FPS)
    with worker_processes(2):
        there = sbc.rank(queries, archive, source_fps=FPS), sbc.reuse(queries, archive, source_fps=FPS)
    for ours, theirs in zip(here, there, strict=True):
        assert len(ours)
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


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
    assert [len(shard.segments) for shard in snapshot_of(grown).contents.shards] == [9, 1]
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
