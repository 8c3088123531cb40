"""`fit` and `score` from end to end, on material whose composition is known."""

import dask.config
import numpy as np
import pandas as pd
import pytest

import dask_sbc as sbc
from dask_sbc.composition.growth import MAX_SHARDS
from dask_sbc.store.info import describe
from tests.support import synthetic

pytestmark = pytest.mark.usefixtures("client")
PICTURE, CLIP = synthetic.image(0, 96, 128), synthetic.clip(0, 48, 48, 64)


def largest(result):
    return result.regions().sort_values("cells").iloc[-1]


def check_sums(result, frames=1):
    regions, pes, irregularity = result.regions(), np.asarray(result.pes), np.asarray(result.irregularity)
    assert result.ges_lower <= result.ges_upper
    assert result.ges_upper == pytest.approx(pes.sum(dtype=np.float64))
    assert result.ges_lower == pytest.approx((regions.les - regions.length).sum() - result.log_n)
    assert regions.cells.sum() == np.count_nonzero(np.asarray(result.pieces))
    assert pes.shape == irregularity.shape
    assert pes.min() >= 0
    assert np.isfinite(irregularity).all()
    assert len(result.frame_scores) == frames
    assert result.score == result.frame_scores.max()


@pytest.fixture(scope="module")
def pictures(tmp_path_factory, session_client):
    with session_client.as_current():
        normal = {"a": PICTURE, "b": synthetic.image(1, 96, 128)}
        return sbc.fit(normal, tmp_path_factory.mktemp("pictures"), mirror=True)


@pytest.fixture(scope="module")
def clips(tmp_path_factory, session_client):
    with session_client.as_current(), dask.config.set({"sbc.block": [8, 7, 9]}):
        return sbc.fit({"a": CLIP}, tmp_path_factory.mktemp("clips"), mirror=True, source_fps=20, max_size="none")


def test_a_copy_is_one_region_and_the_summary_repeats_the_results(pictures, tmp_path):
    results = sbc.score({"copy": PICTURE, "other": synthetic.image(7, 96, 128)}, pictures, tmp_path)
    copy, other = results["copy"], sbc.open_results(tmp_path)["other"]
    region = largest(copy)
    assert (region.reference, region.mirrored, region.shift_y, region.shift_x) == ("a", False, 0, 0)
    assert region.cells > 0.8 * copy.pes.size
    assert copy.ges_lower > max(other.ges_upper, 0)
    summary = pd.read_csv(tmp_path / "summary.csv", index_col="item")
    assert summary.status.tolist() == results.summary.status.tolist() == ["ok", "ok"]
    for name, result in results.items():
        check_sums(result)
        row = summary.loc[name]
        assert [row.ges_lower, row.ges_upper, row.score] == pytest.approx(
            [result.ges_lower, result.ges_upper, result.score]
        )


def test_irregularity_peaks_at_what_the_reference_lacks(pictures, tmp_path):
    spoilt = PICTURE.copy()
    spoilt[40:56, 80:96] = 255 * (np.arange(16) // 2 % 2)[:, None, None]
    results = sbc.score({"copy": PICTURE, "spoilt": spoilt}, pictures, tmp_path)
    irregularity = np.asarray(results["spoilt"].irregularity)[0]
    y, x = np.unravel_index(irregularity.argmax(), irregularity.shape)
    assert 9 <= y <= 14 and 19 <= x <= 24
    assert results["spoilt"].score > results["copy"].score


def test_mirrored_pieces_need_mirror(pictures, tmp_path):
    query = {"query": PICTURE[:, :96][:, ::-1]}
    mirrored = sbc.score(query, pictures, tmp_path / "mirrored")["query"]
    plain = sbc.score(query, {"a": PICTURE}, tmp_path / "plain")["query"]
    region = largest(mirrored)
    assert (region.reference, region.mirrored, region.shift_x) == ("a", True, 32)
    assert (region.reference_x0, region.reference_x1) == (96 - region.x1, 96 - region.x0)
    assert not plain.regions().mirrored.any()
    assert mirrored.ges_lower > plain.ges_lower


def test_positions_are_in_the_sources_pixels(tmp_path):
    large = PICTURE.repeat(2, axis=0).repeat(2, axis=1)
    reference = sbc.fit({"a": large}, tmp_path / "ref.zarr", size=96)
    result = sbc.score({"query": np.roll(large, (16, 40), (0, 1))}, reference, tmp_path / "results")["query"]
    region = largest(result)
    assert result.pes.shape == (1, 24, 32)
    assert (region.shift_y, region.shift_x) == (-16, -40)
    assert (region.x1, region.y1) == (256, 192)
    assert 40 <= region.x0 <= 64 and 16 <= region.y0 <= 40
    assert (region.reference_x0, region.reference_y0) == (region.x0 - 40, region.y0 - 16)


def test_positions_are_in_the_sources_frames_and_seconds(tmp_path):
    normal = synthetic.write_video(tmp_path / "normal.mkv", CLIP, 20, "ffv1")
    new = synthetic.write_video(tmp_path / "new.mkv", CLIP[12:44].repeat(2, axis=0), 40, "ffv1")
    with dask.config.set({"sbc.block": [4, 64, 64]}):
        reference = sbc.fit(normal, tmp_path / "ref.zarr", fps=10)
    result = sbc.score(new, reference, tmp_path / "results")["new.mkv"]
    check_sums(result, 64)
    assert result.pes.shape == (8, 12, 16)
    regions = result.regions()
    np.testing.assert_allclose(regions.start_seconds, regions.start_frame / 40)
    np.testing.assert_allclose(regions.end_seconds, (regions.end_frame + 1) / 40)
    assert (regions.start_frame.min(), regions.end_frame.max()) == (0, 63)
    region = largest(result)
    assert (region.reference, region.shift_t, region.shift_y, region.shift_x) == ("normal.mkv", 24, 0, 0)
    assert region.reference_start_seconds == pytest.approx(region.start_seconds + 0.6)
    for start, end in (0, 0.5), (1.0, 1.1), (5, 6):
        overlapping = regions[(regions.start_seconds < end) & (regions.end_seconds > start)]
        assert result.regions(start, end).les.tolist() == overlapping.les.tolist()


def test_a_clip_is_composed_window_by_window_across_blocks(clips, tmp_path):
    result = sbc.score({"copy": CLIP}, clips, tmp_path, source_fps=20)["copy"]
    check_sums(result, 48)
    assert result.regions().cells.tolist() == [8 * 12 * 16] * 3


@pytest.mark.parametrize(("fps", "frames"), [(5, 2), (15, 2), (20, 3), (25, 4), (30, 5)])
def test_a_time_step_lasts_about_a_sixth_of_a_second_and_each_frame_knows_its_own(fps, frames, tmp_path):
    clip = synthetic.walking(0, 60)
    result = sbc.score({"copy": clip[frames:]}, {"a": clip}, tmp_path, source_fps=fps)["copy"]
    np.testing.assert_array_equal(result.frame_steps, np.arange(60 - frames) // frames)
    peaks = np.asarray(result.irregularity).max(axis=(1, 2))
    np.testing.assert_array_equal(result.frame_scores, peaks[result.frame_steps])
    assert (largest(result).shift_t, largest(result).shift_y, largest(result).shift_x) == (frames, 0, 0)


def test_a_folder_of_frames_is_the_same_as_its_clip(clips, tmp_path):
    for number, frame in enumerate(CLIP[:12]):
        synthetic.write_image(tmp_path / f"walk/{number}.png", frame)
    results = sbc.score([tmp_path / "walk", {"array": CLIP[:12]}], clips, tmp_path / "results", frames=True)
    assert list(results) == ["array", "walk"]
    assert results["walk"].ges_lower == results["array"].ges_lower > 0


def test_odd_clips_against_a_reference(clips, tmp_path):
    queries = {
        "one frame": CLIP[:1],
        "odd": CLIP[:19, :47, :61],
        "black": np.zeros((9, 48, 64, 3), np.uint8),
        "larger": synthetic.clip(1, 5, 101, 203),
        "smaller": CLIP[:5, :7, :9],
        "upright": CLIP[:5, :, :20],
        "grey": CLIP[:6, ..., 0],
    }
    results = sbc.score(queries, clips, tmp_path)
    for name, query in queries.items():
        result = results[name]
        check_sums(result, len(query))
        assert min(result.pes.shape[1:]) == 12
        assert (result.regions()[["y1", "x1"]].to_numpy() <= query.shape[1:3]).all()


def test_odd_images_against_a_reference(pictures, tmp_path):
    queries = {"pixel": PICTURE[:1, :1], "odd": PICTURE[:95, :61], "larger": synthetic.image(3, 201, 150)}
    results = sbc.score(queries | {"grey": PICTURE[..., 0]}, pictures, tmp_path)
    assert len(results) == 4
    for result in results.values():
        check_sums(result)
        assert min(result.pes.shape[1:]) == 24


@pytest.mark.parametrize(
    ("normal", "query"),
    [
        pytest.param(np.zeros((9, 16, 24, 3), np.uint8), CLIP[:5], id="black clip"),
        pytest.param(np.zeros((16, 24), np.uint8), PICTURE, id="black image"),
        pytest.param(CLIP[:1], CLIP[:9], id="one frame"),
        pytest.param(CLIP[:7, :13, :18, 0], CLIP[:9], id="grey clip"),
        pytest.param(PICTURE[:33, :45, 0], PICTURE, id="grey image"),
        pytest.param(PICTURE[:4, :4], PICTURE, id="one cell"),
        pytest.param(PICTURE[:1, :1], PICTURE, id="one pixel"),
    ],
)
def test_odd_references(tmp_path, normal, query):
    results = sbc.score({"itself": normal, "query": query}, {"normal": normal}, tmp_path)
    is_clip = query.ndim == 4
    check_sums(results["itself"], len(normal) if is_clip else 1)
    check_sums(results["query"], len(query) if is_clip else 1)


def test_routing_finds_the_right_item_among_many_shards(tmp_path):
    normal = {str(seed): synthetic.image(seed) for seed in range(12)}
    with dask.config.set({"sbc.shard-bytes": "18 kB"}):
        reference = sbc.fit(normal, tmp_path / "ref.zarr")
    assert describe(reference.url)["shards"] > 2 * MAX_SHARDS
    results = sbc.score(normal, reference, tmp_path / "results")
    assert [largest(results[name]).reference for name in normal] == list(normal)


def test_a_region_runs_on_across_the_shards_of_one_clip(tmp_path):
    with dask.config.set({"sbc.shard-bytes": "107 kB"}):
        reference = sbc.fit({"a": CLIP}, tmp_path / "ref.zarr")
    assert 1 < describe(reference.url)["shards"] <= MAX_SHARDS
    result = sbc.score({"copy": CLIP}, reference, tmp_path / "results")["copy"]
    assert largest(result).cells > 0.8 * result.pes.size


def test_a_corpus_keeps_pixels_timestamps_and_source_sizes(tmp_path):
    path = synthetic.write_video(tmp_path / "clip.mkv", CLIP, 20, "ffv1")
    whole, small = sbc.ingest(path, tmp_path / "whole.zarr"), sbc.ingest(path, tmp_path / "small.zarr", size=24)
    np.testing.assert_array_equal(whole["clip.mkv"], CLIP)
    assert small["clip.mkv"].shape == (48, 24, 32, 3)
    assert small.source_size("clip.mkv") == (48, 64)
    np.testing.assert_allclose(small.timestamps("clip.mkv"), np.arange(48) / 20)


@pytest.mark.parametrize("make", [synthetic.image, synthetic.clip])
def test_what_is_unlike_the_whole_reference_has_next_to_no_evidence(tmp_path, make):
    held, rng = make(0) // 4 + 96, np.random.default_rng(0)
    queries = {
        "copy": held,
        "noise": rng.integers(256, size=held.shape, dtype=np.uint8),
        "green": np.zeros_like(held) + np.uint8([0, 255, 0]),
    }
    reference = sbc.fit({"a": held, "b": make(1) // 4 + 96}, tmp_path / "ref.zarr")
    results, similarities = sbc.score(queries, reference, tmp_path / "results"), sbc.rank(queries, reference)
    best = similarities.groupby("query").similarity.max()
    for name in "noise", "green":
        assert results[name].ges_lower < 0.1 * results["copy"].ges_lower
        assert best.get(name, 0) < 0.1 * best["copy"]
