"""Copied spans, whatever was done to them and whatever else the archive holds."""

import shutil

import dask.config
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

import dask_sbc as sbc
from dask_sbc.composition.index import NOT_FOUND
from dask_sbc.retrieval.copies.keys import SourceKeys
from dask_sbc.retrieval.copies.shards import ShardedKeys, index_rows, rows_by_shard, shard_centres
from tests.conftest import worker_processes
from tests.support import synthetic
from tests.support.synthetic import take

pytestmark = pytest.mark.usefixtures("client")
FPS = 25
TIMES = ["query_start", "query_end", "reference_start", "reference_end"]


@pytest.fixture(scope="module")
def takes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("takes")
    for seed in range(3):
        synthetic.write_video(folder / f"{seed}.mp4", take(seed), FPS)
    return folder


def barred(frames):
    return np.stack([np.asarray(ImageOps.pad(Image.fromarray(frame), (160, 80))) for frame in frames])


def spliced(copy):
    """Two seconds of another take on either side."""
    return np.concatenate([take(10, 50), copy, take(11, 50)])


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
def test_a_copy_is_found_whole_between_other_takes(takes, tmp_path, edit, fps):
    frames = spliced(take(1)[17:92])
    frames = frames[(np.arange(7 * fps) * FPS / fps).round().astype(int).clip(0, len(frames) - 1)]
    query = synthetic.write_video(tmp_path / "q.mp4", EDITS[edit](frames), fps, options={"crf": "28"})
    (span,) = sbc.reuse(query, takes, mirror=True).itertuples()
    assert (span.reference, span.mirrored) == ("1.mp4", edit == "mirrored")
    assert (span.query_start, span.query_end) == pytest.approx((2, 5), abs=0.3)
    assert span.reference_start - span.query_start == pytest.approx(17 / FPS - 2, abs=0.1)
    assert (span.speed, span.x0, span.y0, span.x1, span.y1) == pytest.approx((1, 0, 0, 96, 64), abs=0.03)


@pytest.mark.parametrize("box", [(0, 0, 68, 46), (24, 4, 92, 60), (4, 18, 96, 64)])
def test_a_crop_is_one_span_with_its_box(takes, box):
    x0, y0, x1, y1 = box
    (span,) = sbc.reuse({"q": spliced(take(2)[10:90])[:, y0:y1, x0:x1]}, takes, source_fps=FPS).itertuples()
    assert span.reference == "2.mp4" and (span.x0, span.y0, span.x1, span.y1) == pytest.approx(box, abs=2)
    assert (span.query_start, span.query_end) == pytest.approx((2, 5.2), abs=0.3)


@pytest.mark.parametrize("speed", [0.5, 1.05, 1.25, 2])
def test_another_speed_is_one_span_with_that_speed(takes, speed):
    copy = take(0)[np.arange(10, 90, speed).astype(int)]
    (span,) = sbc.reuse({"q": spliced(copy)}, takes, source_fps=FPS).itertuples()
    assert (span.reference, span.speed) == ("0.mp4", pytest.approx(speed, rel=0.03))
    assert (span.reference_start, span.reference_end) == pytest.approx((0.4, 3.6), abs=0.3)


def test_a_source_between_bars_is_found_with_the_box_inside_them():
    held = {"barred": barred(take(0)), "other": take(1)}
    (span,) = sbc.reuse({"q": take(0)[20:80]}, held).itertuples()
    assert (span.reference, span.query_end) == ("barred", pytest.approx(2, abs=0.2))
    assert (span.x0, span.y0, span.x1, span.y1) == pytest.approx((20, 0, 140, 80), abs=2)


def test_every_source_of_a_span_is_listed_however_often_it_is_held():
    intro = take(0, 45)
    episodes = {f"{seed:02}": np.concatenate([intro, take(seed, 45)]) for seed in range(1, 13)}
    spans = sbc.reuse({"q": episodes["03"]}, episodes)
    assert sorted(spans.reference) == list(episodes)
    np.testing.assert_allclose(spans.query_end, np.where(spans.reference == "03", 3, 1.5), atol=0.3)


def test_a_span_ends_at_the_cut_where_both_clips_cut_from_it_to_other_takes():
    def episode(seed):
        return np.concatenate([take(seed, 30), 255 - take(0, 60), take(seed + 10, 30)])

    (span,) = sbc.reuse({"q": episode(1)}, {"other": episode(2)}).itertuples()
    assert (span.query_start, span.query_end) == pytest.approx((1, 3), abs=0.1)


def test_footage_that_one_source_holds_twice_is_found_at_both_places():
    film = np.concatenate([take(0, 60), take(1, 60), take(0, 60)])
    spans = sbc.reuse({"q": take(0, 60)}, {"film": film})
    assert sorted(spans.reference_start - spans.query_start) == pytest.approx([0, 4], abs=0.1)


def test_a_long_copy_is_one_span_also_through_a_stretch_in_which_nothing_moves():
    long = take(0, 800)
    long = np.concatenate([long[:300], long[300:301].repeat(700, axis=0), long[300:]])
    (span,) = sbc.reuse({"q": long[33:1440]}, {"long": long, "other": take(1)}).itertuples()
    assert (span.query_start, span.query_end, span.reference_start) == pytest.approx((0, 1407 / 30, 1.1), abs=0.2)


def test_footage_of_two_frames_a_second():
    held = {str(seed): take(seed, 240)[::6] for seed in range(2)}
    (span,) = sbc.reuse({"q": held["1"][9:35]}, held, source_fps=2).itertuples()
    assert (span.reference, span.reference_start - span.query_start) == ("1", pytest.approx(4.5, abs=0.2))


@pytest.mark.parametrize("start", [20, 21])
def test_a_small_fast_figure_is_found_from_any_frame(start):
    def runner(seed):
        clip, figure = np.repeat(synthetic.image(0, 64, 240)[None], 56, axis=0), synthetic.clip(seed, 56, 12, 8)
        for t in range(56):
            clip[t, 26:38, 4 * t : 4 * t + 8] = figure[t]
        return clip

    spans = sbc.reuse({"q": runner(1)[start:]}, {str(seed): runner(seed) for seed in (1, 2)})
    assert spans.reference.tolist() == ["1"]
    assert (spans.reference_start - spans.query_start)[0] == pytest.approx(start / 30, abs=0.02)


def test_another_take_and_a_frozen_picture_are_no_copies(takes):
    queries = {"other": take(20), "frozen": take(0, 1).repeat(60, axis=0), "black": np.zeros_like(take(0, 30))}
    spans = sbc.reuse(queries, takes, mirror=True, source_fps=FPS)
    assert len(spans) == 0 and spans.attrs["failed"] == {}


def test_an_archive_against_itself_can_leave_out_each_file_itself(tmp_path):
    archive = tmp_path / "archive"
    for name, frames in {"0": take(0, 40), "1": take(1, 50), "2": take(2, 40), "cut": take(1, 50)[15:]}.items():
        synthetic.write_video(archive / f"{name}.mp4", frames, FPS)
    assert len(sbc.reuse(archive, archive)) == 6
    pairs = sbc.reuse(archive, archive, skip_self=True)[["query", "reference"]]
    assert pairs.values.tolist() == [["1.mp4", "cut.mp4"], ["cut.mp4", "1.mp4"]]


def test_a_fitted_reference_is_searched_with_its_files_or_without(takes, tmp_path, caplog):
    archive = shutil.copytree(takes, tmp_path / "takes", ignore=shutil.ignore_patterns("2.mp4"))
    reference = sbc.fit(archive, tmp_path / "ref", mirror=True)
    query = {"q": spliced(take(1)[17:92])[:, :, ::-1]}
    with_files = sbc.reuse(query, reference, source_fps=FPS)
    assert "has gone" not in caplog.text
    (tmp_path / "takes/1.mp4").unlink()
    without = sbc.reuse(query, reference, source_fps=FPS)
    assert "has gone" in caplog.text and "1.mp4" in caplog.text and "ERROR" not in caplog.text
    for spans in with_files, without:
        assert spans[["reference", "mirrored"]].values.tolist() == [["1.mp4", True]]
        np.testing.assert_allclose(spans[TIMES], [[2, 5, 0.68, 3.68]], atol=0.3)


def test_a_cache_spares_the_thumbnails_until_a_file_changes(takes, tmp_path):
    archive, query = shutil.copytree(takes, tmp_path / "archive"), {"q": take(5)}
    assert len(sbc.reuse(query, archive, cache=tmp_path / "cache", source_fps=FPS)) == 0
    parts = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/**/*.npz")}
    synthetic.write_video(archive / "2.mp4", take(5), FPS)
    assert sbc.reuse(query, archive, cache=tmp_path / "cache", source_fps=FPS).reference.tolist() == ["2.mp4"]
    now = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/**/*.npz")}
    assert len(parts) == 3 and len(now) == 4 and parts.items() < now.items()


def test_spans_depend_on_neither_the_workers_nor_the_shards(takes):
    queries = {"q": np.concatenate([take(0)[30:], take(10, 30), take(2)[5:75]])}
    here = sbc.reuse(queries, takes, source_fps=FPS)
    with worker_processes(2), dask.config.set({"sbc.shard-bytes": "6 kB"}):
        there = sbc.reuse(queries, takes, source_fps=FPS)
    assert here.reference.tolist() == ["0.mp4", "2.mp4"]
    pd.testing.assert_frame_equal(here, there, check_exact=True)


def test_a_key_is_looked_up_in_a_few_shards_however_many_there_are_and_finds_its_like():
    rng = np.random.default_rng(0)
    kinds = rng.integers(48, 208, (200, 64))
    keys = np.uint8(kinds.repeat(50, axis=0) + rng.integers(-40, 41, (10_000, 64)))
    centres = shard_centres(keys[::5], 100)
    rows, starts = rows_by_shard([(70_000, SourceKeys(keys, 9 * np.arange(10_000), np.zeros(10_000, int)))], centres)
    shards, visited = [index_rows(part) for part in np.split(rows, starts[1:-1])], []
    index = ShardedKeys(70_001, centres, lambda number: visited.append(number) or shards[number])
    for row in range(0, 10_000, 97):
        visited.clear()
        found = index.neighbours(np.uint8(keys[row] + rng.integers(-8, 9, (1, 64))), [])
        assert len(visited) == 8 and found.entries[0, 0].tolist() == [70_000, 0, 9 * row, 0]
    assert (index.neighbours(keys[:3], [70_000]).distances == NOT_FOUND).all()


def test_pictures_and_a_bad_threshold_are_refused(takes):
    with pytest.raises(sbc.SbcError, match="the reference is images"):
        sbc.reuse(takes, {"a": synthetic.image(0)})
    with pytest.raises(sbc.SbcError, match="--min-evidence"):
        sbc.reuse(takes, takes, min_evidence=0)
    spans = sbc.reuse({"picture": take(0, 1)[0], "clip": take(0, 30)}, takes, source_fps=FPS)
    assert spans["query"].tolist() == ["clip"] and "is an image" in spans.attrs["failed"]["picture"]


def test_an_unreadable_file_of_the_archive_is_reported_and_the_rest_are_searched(takes, tmp_path, caplog):
    archive = synthetic.write_video(tmp_path / "archive/1.mp4", take(1, 30), FPS).parent
    (archive / "0.mp4").write_text("no video")
    spans = sbc.reuse(archive / "1.mp4", archive)
    assert spans.reference.tolist() == ["1.mp4"] and "0.mp4" in caplog.text
    assert list(spans.attrs["failed"]) == ["0.mp4 (reference)"]
    spans = sbc.reuse(takes / "0.mp4", sbc.fit(archive, tmp_path / "ref"))
    assert spans.empty and list(spans.attrs["failed"]) == ["0.mp4 (reference)"]
    with pytest.raises(sbc.SbcError, match=r"0\.mp4"):
        sbc.reuse(takes / "1.mp4", archive / "0.mp4")
