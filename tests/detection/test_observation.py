"""The kernels under the channels, against naive versions and against known motion."""

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.detection.alignment import AlignedFrames, View, matching_gains, range_excess
from dask_sbc.detection.observation import UNKNOWN, Observer, log_planes, observed_size
from dask_sbc.detection.schedule import SamplingSchedule
from dask_sbc.frame_buffer import FrameBuffer
from tests.support import naive
from tests.support.street import FPS, HEIGHT, Thing, filmed, shaking, street, walker

SHAPES = [(1, 1), (2, 7), (5, 3), (16, 24), (21, 35)]


def planes(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def observed(clip, fps=FPS, steps=None, step_frames=2):
    """That of the whole clip, or of what some time steps need, from no other frames."""
    schedule = SamplingSchedule(fps, len(clip), (), step_frames)
    needed = schedule.needs(*steps) if steps else (range(schedule.steps), range(schedule.snapshots))
    numbers = schedule.frames_for(*needed)
    observer = Observer(
        schedule, FrameBuffer(lambda rows: iter(clip[numbers[rows]]), numbers), clip.shape[1:3], *needed
    )
    observer.advance(schedule.steps)
    return observer.observation


@pytest.mark.parametrize(("last", "is_measured"), [(24, False), (28, True)])
def test_a_lone_jolt_in_a_scene_at_rest_is_not_followed_and_a_longer_movement_is(last, is_measured):
    """Snapshots are taken at the frames 20, 24 and 28."""
    clip = street(0, 4, wind=False)[np.arange(40).clip(20, last)]
    assert (observed(filmed(clip)).velocities != UNKNOWN).any() == is_measured


def learned(clip, fps):
    return sbc.Detector.fit([clip], source_fps=fps)._composer.channels.models


def read(observation, steps, models):
    return next(models.score_video(observation, [steps]))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("size", "factor"), [((1, 1), 1), ((13, 22), 1), ((164, 168), 2), ((161, 175), 2)])
def test_a_snapshot_is_the_frame_reduced_to_whole_cells(size, factor, dtype):
    top = np.iinfo(dtype).max
    frame = np.random.default_rng(0).integers(top + 1, size=(*size, 3), dtype=dtype)
    padded = np.pad(frame / top * 255, [(0, -size[0] % 4), (0, -size[1] % 4), (0, 0)], "edge")
    (snapshot,) = observed(frame[None]).snapshots
    assert snapshot.shape[1:] == observed_size(size)
    np.testing.assert_allclose(snapshot, [naive.shrunk(padded[..., k], factor) for k in range(3)], atol=0.501)


@pytest.mark.parametrize("shape", SHAPES)
def test_range_excess_equals_the_oracle(shape):
    ours, known = (np.sort(planes(2, 3, *shape, seed=seed), axis=0) for seed in (0, 1))
    ours, gains = 4 * ours - 1.5, 0.5 + planes(2, 3) / 2
    ours[..., planes(*shape, seed=2) < 0.1], known[..., planes(*shape, seed=3) < 0.03] = np.nan, np.nan
    np.testing.assert_allclose(range_excess(ours, known, gains), naive.excess(*ours, *known, gains), atol=1e-5)


@pytest.mark.parametrize(("weaker", "gains"), [((0.8, 0.5, 0.5), (0.8, 0.5, 0.5)), ((0.1, 0, 0), (0.5, 0, 0))])
def test_gains_scale_the_stronger_side_down_where_both_have_values(weaker, gains):
    picture = planes(3, 21, 35) - 0.5
    known = picture * np.float32(weaker)[:, None, None]
    picture[:, :8], known[:, :, :8] = np.nan, np.nan
    np.testing.assert_allclose(matching_gains(picture, known), [gains, (1, 1, 1)], atol=1e-3)
    np.testing.assert_allclose(matching_gains(known, picture), [(1, 1, 1), gains], atol=1e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_logarithms_equal_their_formula(shape):
    rgb = 255 * planes(3, *shape)
    luma = np.tensordot((0.299, 0.587, 0.114), rgb, 1)
    light, red, blue = np.log(np.array([luma, rgb[0], rgb[2]]) + luma[::2, ::2].mean() / 4 + 2)
    np.testing.assert_allclose(log_planes(rgb, colour=True), [light, red - light, blue - light], atol=1e-5)


@pytest.mark.parametrize("count", [1, 2, 5, 8, 13])
def test_a_median_holds_the_ranks_of_its_snapshots_also_where_some_do_not_reach(count):
    clip = filmed(street(0, 0.4 * count, offset=shaking(0, 2)))[:, 40:80, :48]
    observation = observed(clip)
    assert observation.schedule.snapshots == count
    aligned = AlignedFrames(observation, [View.of(observation.snapshots[0])], min_correlation=-1.0)
    true = np.apply_along_axis(naive.ranked, 0, np.stack([aligned.aligned(n, 0) for n in range(count)]))
    assert np.isnan(true).any() or count == 1
    still = aligned.median(count // 2, 0)
    np.testing.assert_array_equal(still.middle, true[count // 2])
    np.testing.assert_array_equal(still.quartiles, true[[count // 4, -1 - count // 4]])
    np.testing.assert_array_equal(still.outer, true[[count // 8, -1 - count // 8]])


@pytest.mark.parametrize("step_frames", [2, 3, 4, 5])
@pytest.mark.parametrize("frames", [56, 57, 58])
def test_velocities_do_not_depend_on_where_the_observation_begins(step_frames, frames):
    clip = filmed(street(0, 6, Thing(8, 10, 8.0, start=0, size=(16, 16)), offset=shaking(0, 1)))[:frames, :40, :72]
    whole = observed(clip, 30, step_frames=step_frames)
    for step in range(whole.schedule.steps):
        part = observed(clip, 30, (step, step + 1), step_frames)
        np.testing.assert_array_equal(part.velocities, whole.velocities[part.first_step :][: len(part.velocities)])


@pytest.mark.parametrize(
    ("fps", "step_frames", "shake"), [(10, 2, 0), (10, 2, 1.5), (30, 2, 0), (5, 2, 0), (20, 3, 0), (30, 5, 1.5)]
)
def test_a_lasting_velocity_is_in_shorter_sides_a_second_at_any_rate_and_in_shake(fps, step_frames, shake):
    cart = Thing(8, 10, 24 * FPS / fps, start=0, size=(16, 16))  # 24 pixels a second when shown at `fps`
    observation = observed(filmed(street(0, 3 * fps / FPS, cart, offset=shaking(0, shake))), fps, None, step_frames)
    middle = observation.schedule.steps // 2
    (lasting,) = observation.lasting_velocities(middle, middle + 1)
    found = lasting[:, 5:9, 24:30].reshape(2, -1)
    assert np.median(found[:, found.any(axis=0)], axis=1) == pytest.approx((0, 24 / HEIGHT), abs=0.025)
    assert not lasting[:, :14, 38:].any()


@pytest.mark.parametrize("fps", [4, 10, 30])
def test_passing_over_snapshots_and_periods_at_rest_changes_the_maps_by_no_more_than_noise(fps, monkeypatch):
    frames = 16 * fps
    things = Thing(40, 0, 30 * FPS / fps, start=0.3 * frames / FPS), Thing(12, 20, start=0.5 * frames / FPS)
    clip = filmed(street(1, frames / FPS, *things, wind=False)[:, :60, :64], noise=1)
    models = learned(clip[: frames // 4], fps)
    observation = observed(clip, fps)
    aligned, steps = (
        AlignedFrames(observation, models.scene.views, models.scene.min_correlation),
        range(observation.schedule.steps),
    )
    assert len({aligned.representative(n) for n in range(len(observation.snapshots))}) < 0.6 * len(
        observation.snapshots
    )
    quick = read(observation, steps, models).values.max(axis=(2, 3))
    for module in "observation", "alignment":
        monkeypatch.setattr(f"dask_sbc.detection.{module}.changed_sites", lambda change: np.isfinite(change[0]))
    thorough = read(observed(clip, fps), steps, models).values.max(axis=(2, 3))
    assert thorough[:, [0, 2, 3]].max(axis=0).all()
    assert (abs(quick - thorough) <= 0.15 * thorough.max(axis=0)).all()


def test_a_period_at_rest_is_one_clip_and_still_shows_what_stays():
    things = Thing(30, 30, size=(10, 10), start=20), walker(50, y=8)
    clip = filmed(street(1, 60, *things, wind=False)[:, :44, :64], noise=2)
    models, observation = learned(clip[: 15 * FPS], FPS), observed(clip)
    steps = range(observation.schedule.steps)
    resting = [
        step for one in next(models.scene.clips(observation, [steps])) if len(one.steps) > 8 for step in one.steps
    ]
    seconds = 2 * np.array(resting) / FPS
    assert len(resting) > len(steps) / 3 and not ((abs(seconds - 20) < 4) | ((seconds > 46) & (seconds < 52))).any()
    peaks = read(observation, steps, models).values.max(axis=(2, 3))
    assert peaks[resting[-1]].max() > 0 and np.allclose(peaks[resting[-1]], peaks[resting[-1] + 1], rtol=0.2, atol=0.1)


@pytest.mark.parametrize("shake", [0, 0.5])
@pytest.mark.parametrize("fps", [1, 2, 7.5, 16, 30])
def test_any_run_of_time_steps_reads_as_in_the_whole_item_from_the_frames_that_it_needs(fps, shake):
    frames, rng = round(14 * fps) | 1, np.random.default_rng(0)
    scene = street(1, frames / FPS, walker(0, y=50), Thing(50, 20, start=0.4 * frames / FPS), offset=shaking(0, shake))
    clip = filmed(scene[:, 46:86, :48] if shake else scene[:, 34:64, :48], noise=1)
    clip[-frames // 5 :] = 0
    whole = observed(clip, fps)
    schedule, models = whole.schedule, learned(clip[: frames // 3], fps)
    true = read(whole, range(schedule.steps), models)
    assert true.values.any() and true.faults.max() > 1
    runs = models.score_video(whole, [range(schedule.steps)[n : n + 7] for n in range(0, schedule.steps, 7)])
    for parts, of_whole in zip(zip(*runs, strict=True), true, strict=True):
        np.testing.assert_array_equal(np.concatenate(parts), of_whole)
    for start in 0, *rng.integers(schedule.steps, size=4), schedule.steps - 1:
        stop = min(schedule.steps, start + rng.integers(1, 5))
        for part, of_whole in zip(
            read(observed(clip, fps, (start, stop)), range(start, stop), models), true, strict=True
        ):
            np.testing.assert_array_equal(part, of_whole[start:stop])
