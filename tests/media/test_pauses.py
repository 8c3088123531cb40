"""A pause is not footage, and a recorder's clock is not always right."""

from fractions import Fraction

import av
import dask
import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.detection.channels import causes_named
from dask_sbc.detection.events import find_events
from dask_sbc.detection.schedule import SamplingSchedule
from dask_sbc.engine.grid import CellGrid
from dask_sbc.media.timeline import Timeline, find_pauses, frame_rate, frame_times
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import fitted_of
from tests.support import synthetic
from tests.support.reading import footage_at, read

FPS, PAUSE = 25, 3000
SETTINGS = Settings(True, 16, FPS, False, (32, 128, 128), "video", ("composition",))


def stamped(path, frames, seconds):
    """A lossless video with these stamps. A muxer takes none that fall, so there a new file is joined on."""
    milliseconds, data = np.rint(1000 * np.asarray(seconds)).astype(int), b""
    for run in np.split(np.arange(len(frames)), np.flatnonzero(np.diff(milliseconds) <= -(path.suffix == ".mkv")) + 1):
        with av.open(str(path), "w", container_options={"live": "1"} if path.suffix == ".mkv" else {}) as container:
            stream = container.add_stream("libx264", FPS, options={"qp": "0", "g": "8", "preset": "ultrafast"})
            encoder = stream.codec_context
            encoder.height, encoder.width, encoder.pix_fmt = *frames.shape[1:3], "yuv444p"
            pictures = [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames[run]), None]
            packets = [packet for picture in pictures for packet in stream.encode(picture)]
            for packet, stamp in zip(packets, milliseconds[run].tolist(), strict=True):
                packet.time_base, packet.pts, packet.dts, packet.duration = Fraction(1, 1000), stamp, stamp, 0
                container.mux(packet)
        data += path.read_bytes()
    path.write_bytes(data)
    return path


def steady(frames, pauses_before=()):
    return np.arange(frames) / FPS + PAUSE * np.searchsorted(pauses_before, np.arange(frames), side="right")


def restamped(rng, frames):
    """Stamps with gaps, jitter, bursts, repeats and steps back, each kind in about half of the draws."""
    steps = np.full(frames, 1 / FPS)
    for choices in ([0.1, 0.4, 2, 60, 3000], [-0.1, -3, -100], [0.0]):
        count = rng.integers(2) * rng.integers(1, 12)
        steps[rng.integers(frames, size=count)] = rng.choice(choices, count)
    seconds, burst = np.cumsum(steps), rng.choice([1, 1, 3, 7])
    seconds = seconds[np.arange(frames) // burst * burst] + rng.integers(2) * rng.uniform(0, 0.03, frames)
    return seconds - seconds.min()


@pytest.mark.parametrize("seed", range(24))
def test_however_a_clip_is_stamped_its_cost_follows_its_frames_and_its_times_never_fall(tmp_path, seed):
    rng, clip = np.random.default_rng(seed), synthetic.clip(0, 60, 16, 16)
    path = stamped(tmp_path / f"a.{rng.choice(['ts', 'mkv'])}", clip, restamped(rng, len(clip)))
    np.testing.assert_allclose(read(path), clip / 255, atol=3 / 255)
    grid = CellGrid(footage_at(path), SETTINGS)
    times, steps = grid.probed.probe.times, grid.steps(0, grid.shape[0])
    assert times[0] == 0
    assert (np.diff(times) > 0).all()
    assert 2 * grid.shape[0] <= 5 * len(clip)
    assert (np.diff(steps["start_seconds"]) >= 0).all()
    assert (np.diff(steps["end_seconds"]) >= 0).all()
    assert (steps["end_seconds"] > steps["start_seconds"]).all()
    np.testing.assert_array_equal(steps["start_seconds"], times[steps["start_frame"]])
    assert {frame for first, last, *_ in steps.tolist() for frame in range(first, last + 1)} == set(range(len(clip)))


def shown(stamps):
    times = frame_times(stamps, 1.0)
    timeline = Timeline(times, FPS, pauses=find_pauses(times, FPS))
    return timeline.shown_at(np.arange(timeline.working_frames))


TICKS = np.arange(1503)
ARRIVALS = {
    "four at a time": TICKS // 4 * 4 / FPS + TICKS % 4 * 0.002,
    "eleven at once": TICKS // 11 * 11 / FPS,
    "in whole seconds": np.floor(TICKS / FPS),
    "after a stall": np.where((TICKS > 700) & (TICKS < 730), 730 / FPS + (TICKS - 730) * 0.001, TICKS / FPS),
    "late at random": TICKS / FPS + np.random.default_rng(0).uniform(0, 0.035, len(TICKS)),
    "with a stray stamp": np.where(TICKS == 700, 5000, TICKS / FPS),
    "with a stamp of zero": np.where(TICKS == 700, 0, TICKS / FPS),
}


@pytest.mark.parametrize("kind", ARRIVALS)
def test_frames_that_were_filmed_steadily_are_each_worked_on_once(kind):
    assert frame_rate(frame_times(ARRIVALS[kind], 1.0)) == FPS
    np.testing.assert_array_equal(shown(ARRIVALS[kind]), TICKS)


@pytest.mark.parametrize(
    "steps", [[1, 1, 1, 2] * 50, [2, 3] * 50, [1] * 50 + [25] * 20 + [1] * 50], ids=["dropped", "pulldown", "idling"]
)
def test_a_rate_that_truly_varies_is_left_alone(steps):
    stamps = np.cumsum([0, *steps]) / FPS
    np.testing.assert_allclose((times := frame_times(stamps, 1.0))[:-1], stamps, atol=1e-8)
    assert find_pauses(times, FPS) == ()


@pytest.mark.parametrize("apart", [1.2, 3, 19, 3600])
def test_snapshots_cost_half_a_second_each_however_far_apart(apart):
    assert len(shown(np.arange(10) * apart)) == 10 * FPS / 2


def test_a_slow_source_is_not_faded_across_a_pause(tmp_path):
    clip = np.repeat([40, 200], 6).astype(np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8)
    grid = CellGrid(footage_at(stamped(tmp_path / "a.mkv", clip, 5 * steady(12, [6]))), SETTINGS)
    assert len({frame[0, 0, 0] for frame in grid.chunk(0, grid.shape[0]).frames()}) == 2


def test_what_stays_through_a_long_pause_is_an_event_on_each_side():
    values, causes = np.pad(np.full((2, 2), 9.0), 3), np.zeros((8, 8), int)
    steps, still = [(step, values, causes) for step in range(90, 130)], causes_named(["still"], temporal=True)
    assert [track.box[0].tolist() for track in find_events(steps, 5, still, 0.1, 300, [])] == [[45, 160]]
    assert [track.box[0].tolist() for track in find_events(steps, 5, still, 0.1, 300, [110])] == [
        [45, 109],
        [110, 160],
    ]


@pytest.mark.parametrize("fps", [10, 30])
def test_snapshots_are_compared_only_within_their_take(fps):
    cadence = SamplingSchedule(fps, 800, (7, 100, 133))
    for take in map(range, (0, *cadence.cuts), (*cadence.cuts, cadence.steps)):
        for step in take:
            assert all(snapshot * cadence.snapshot_steps in take for snapshot in cadence.needs(step, step + 1)[1])


@pytest.fixture(scope="module")
def world(tmp_path_factory, session_client):
    """One normal clip, and one with an intruder in frames 30 to 80, each steady and with a pause."""
    folder = tmp_path_factory.mktemp("pauses")
    normal, query = synthetic.walking(0, 200), synthetic.walking(1, 110, intruder=(30, 80))
    takes = np.concatenate([synthetic.walking(seed, 40) // dimming for seed, dimming in enumerate([1, 2, 1, 2])])
    (folder / "new").mkdir()
    stamped(folder / "new/steady.mkv", query, steady(110))
    stamped(folder / "new/paused.mkv", query, steady(110, [55]))
    stamped(folder / "new/bursts.mkv", query, ARRIVALS["four at a time"][:110])
    stamped(folder / "new/takes.mkv", takes, steady(160, [40, 80, 120]))
    stamped(folder / "new/copy.mkv", normal[120:190], steady(70, [30]))
    with session_client.as_current():
        references = [
            sbc.fit(stamped(folder / f"{name}.mkv", normal, steady(200, pauses)), folder / f"{name}.zarr")
            for name, pauses in (("steady", []), ("paused", [100]))
        ]
        return folder, references, sbc.score(folder / "new", references[1], folder / "results")


@pytest.mark.parametrize("apart", [1, 1.5, 3, 19])
def test_a_slow_clip_is_no_frozen_camera_and_its_user_is_told_what_cannot_be_seen(
    apart, world, client, tmp_path, caplog
):
    slow = sbc.score({"slow": synthetic.walking(1, 8)}, world[1][0], tmp_path, source_fps=1 / apart)["slow"]
    assert "camera" not in set(slow.events.kind) and len(slow.irregularity) <= 8 * FPS / 2
    assert ("too far apart" in caplog.text) == (apart > 1)


def test_a_pause_is_not_held_out(world):
    _, references, _ = world
    assert [fitted_of(reference).calibration.amount() for reference in references] == ["0.13 minutes"] * 2
    assert references[1].threshold == pytest.approx(references[0].threshold)


def test_a_pause_costs_nothing_and_ends_an_event(world):
    _, _, results = world
    plain, paused = results["steady.mkv"], results["paused.mkv"]
    assert paused.irregularity.shape == plain.irregularity.shape
    assert ((plain.events.start_frame < 55) & (plain.events.end_frame >= 55)).any()
    assert set(zip(paused.events.start_frame >= 55, paused.events.end_frame >= 55, strict=True)) == {
        (False, False),
        (True, True),
    }
    np.testing.assert_allclose(paused.events.start_seconds, steady(110, [55])[paused.events.start_frame])
    np.testing.assert_allclose(paused.events.end_seconds, steady(110, [55])[paused.events.end_frame] + 1 / FPS)


def test_cuts_between_takes_raise_no_event(world):
    assert world[2]["takes.mkv"].events.empty


def test_takes_score_the_same_however_the_work_is_cut(world, client):
    folder, references, results = world
    with dask.config.set({"sbc.span-cells": 1}):
        again = sbc.score(folder / "new/takes.mkv", references[1], folder / "window by window")
    np.testing.assert_array_equal(again["takes.mkv"].irregularity, results["takes.mkv"].irregularity)


def test_bursts_change_no_score(world):
    np.testing.assert_array_equal(world[2]["bursts.mkv"].frame_scores, world[2]["steady.mkv"].frame_scores)


def test_regions_and_reused_spans_are_on_the_sources_clocks(world, client):
    folder, references, results = world
    everything = results["copy.mkv"].regions()
    largest = everything.loc[everything.cells.idxmax()]
    assert largest.reference_start_seconds == pytest.approx(PAUSE + (120 + largest.start_frame) / FPS)
    late = results["paused.mkv"].regions(start=PAUSE + 4)
    assert len(late) == (results["paused.mkv"].regions().end_seconds > PAUSE + 4).sum() > 0

    spans = sbc.reuse(folder / "new/copy.mkv", references[1])  # the square's earlier lap is a source too
    span = spans.loc[spans.evidence.idxmax()]
    found = [span.query_start, span.query_end, span.reference_start, span.reference_end]
    np.testing.assert_allclose(found, [0, PAUSE + 70 / FPS, PAUSE + 120 / FPS, PAUSE + 190 / FPS], atol=0.2)


def test_a_corpus_keeps_the_pause(world, client):
    folder, references, results = world
    corpus = sbc.ingest(folder / "new/paused.mkv", folder / "corpus.zarr")
    np.testing.assert_allclose(corpus.timestamps("paused.mkv"), steady(110, [55]))
    again = sbc.score(corpus, references[1], folder / "again")
    ours, theirs = (one["paused.mkv"].events.drop(columns="id") for one in (again, results))  # an id is a file's
    assert ours.equals(theirs)


def test_an_exported_clip_holds_no_pause(world, client):
    folder, _, results = world
    sbc.export(results, folder / "exported")
    clips = [clip for clip in (folder / "exported").rglob("*.mp4") if "paused" in str(clip.relative_to(folder))]
    assert len(clips) == len(results["paused.mkv"].events)
    assert all(footage_at(clip).probe.times[-1] < 55.5 / FPS for clip in clips)
