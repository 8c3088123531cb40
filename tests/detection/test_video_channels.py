"""What raises an event in a street and what does not, in memory."""

import dataclasses

import numpy as np
import pytest
from scipy import ndimage

import dask_sbc as sbc
from tests.support.street import (
    CRATE,
    FPS,
    HEIGHT,
    LANE,
    PACE,
    WIDTH,
    Thing,
    clouded,
    filmed,
    ramp,
    shaking,
    street,
    walker,
)

RUNNER, TRESPASSER = walker(4, speed=3 * PACE), walker(2, y=8)
STAYING = "still", "appearance"
BAG = Thing(30, 30, start=8, size=(10, 10))


def fitted(*clips):
    return sbc.Detector.fit(list(clips), source_fps=FPS)


@pytest.fixture(scope="module")
def detector():
    return fitted(filmed(street(1, 30), 1))


@pytest.fixture(scope="module")
def usual():
    return street(2, 12)


def events_in(clip, detector):
    return list(detector.predict(clip).events.itertuples())


def assert_is_on(event, thing, slack=10):
    """The event's box holds the thing at its peak, and little beyond where the thing was while the event lasted."""
    y0, x0, y1, x1 = thing.box(event.peak_seconds)
    assert event.y0 <= (y0 + y1) / 2 <= event.y1 and event.x0 - 4 <= (x0 + x1) / 2 <= event.x1 + 4
    ends = np.array([thing.box(event.start_seconds), thing.box(event.end_seconds)])
    assert y0 - slack <= event.y0 and event.y1 <= y1 + slack
    assert ends[:, 1].min() - slack <= event.x0 and event.x1 <= ends[:, 3].max() + slack


@pytest.mark.parametrize("fps", [6, 15])
def test_a_runner_is_as_fast_in_footage_of_another_rate(fps, detector, monkeypatch):
    runner = walker(4, speed=4 * PACE)
    usual = detector.predict(filmed(street(2, 12, runner)))
    monkeypatch.setattr("tests.support.street.FPS", fps)
    found = detector.predict(filmed(street(2, 12, runner)), source_fps=fps)
    assert found.events.kind.tolist() == ["speed"] and found.score == pytest.approx(usual.score, rel=0.15)
    assert not detector.predict(filmed(street(2, 12)), source_fps=fps).flagged


NUISANCES = {
    "nothing": lambda clip: filmed(clip),
    "shake": lambda _: filmed(street(2, 12, offset=shaking(0, 1))),
    "bump": lambda _: filmed(street(2, 12, offset=lambda second: (2, -3) if second >= 5 else (0, 0))),
    "dimming": lambda clip: filmed(clip * (1 - 0.5 * ramp(clip, 2, 10))),
    "cloud": lambda clip: filmed(clouded(clip)),
    "noise": lambda clip: filmed(clip, noise=6),
    "turning grey": lambda clip: filmed(clip + ramp(clip, 5, 5.1) * (clip.mean(axis=3, keepdims=True) - clip)),
    "a walker one lane over": lambda _: filmed(street(2, 12, walker(2, y=LANE - 8))),
}


@pytest.mark.parametrize("nuisance", NUISANCES)
def test_a_nuisance_raises_nothing(nuisance, usual, detector):
    prediction = detector.predict(NUISANCES[nuisance](usual))
    assert prediction.score < prediction.threshold


def test_a_scene_where_nothing_else_stirs_is_no_more_easily_alarmed():
    detector, calm = fitted(filmed(street(1, 30, wind=False), 1)), street(2, 12, wind=False)
    shaken = [filmed(street(2, 12, wind=False, offset=shaking(0, pixels))) for pixels in (0.25, 1)]
    for clip in *shaken, filmed(calm, noise=6), filmed(clouded(calm)):
        assert not detector.predict(clip).flagged


@pytest.mark.parametrize(
    ("thing", "kind", "seconds"),
    [(RUNNER, "speed", (4, 7)), (TRESPASSER, "place", (2, 11))],
)
def test_an_odd_passer_by_is_one_event_of_its_kind(thing, kind, seconds, detector):
    (event,) = events_in(filmed(street(2, 12, thing)), detector)
    assert (event.kind, event.fault) == (kind, "")
    assert (event.start_seconds, event.end_seconds) == pytest.approx(seconds, abs=1)
    assert_is_on(event, thing)


def test_a_thing_left_is_one_event_for_as_long_as_it_stays(detector):
    (event,) = events_in(filmed(street(2, 36, BAG._replace(stop=28))), detector)
    assert event.kind in STAYING and (event.start_seconds, event.end_seconds) == pytest.approx((8, 28), abs=1.6)
    assert event.end_frame - event.start_frame > 2 * 2 * detector._composer.settings.block[0]  # two windows
    assert_is_on(event, BAG, slack=8)


def test_a_thing_taken_is_one_event_where_it_stood(detector):
    (event,) = events_in(filmed(street(2, 20, crate=CRATE._replace(stop=8))), detector)
    assert event.kind in STAYING and (event.start_seconds, event.end_seconds) == pytest.approx((8, 20), abs=2)
    assert_is_on(event, CRATE, slack=6)


def test_incidents_in_different_places_are_events_of_their_own(detector):
    events = events_in(filmed(street(2, 20, BAG, walker(12, speed=3 * PACE))), detector)
    assert [event.kind for event in events] in [[kind, "speed"] for kind in STAYING]


FAULTS = {
    "covered": lambda clip: filmed(np.full_like(clip, 12)),
    "frozen": lambda clip: filmed(clip)[[50] * len(clip)],
    "defocused": lambda clip: filmed(ndimage.gaussian_filter(clip, (0, 3, 3, 0))),
    "moved": lambda _: filmed(street(2, 16, walker(6, speed=3 * PACE), offset=lambda _: (10, 18))),
}


@pytest.mark.parametrize("end", [60, 120])
def test_a_picture_that_stands_for_about_a_second_is_no_fault_at_a_files_end_either(end, detector):
    clip = filmed(street(2, 12))
    clip[end - 12 : end] = clip[end - 12]
    assert not [event for event in events_in(clip, detector) if event.fault]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_camera_fault_is_one_event_and_hides_what_happens_meanwhile(fault, detector):
    scene = street(2, 16, walker(6, speed=3 * PACE))
    clip = filmed(scene)
    clip[50:110] = FAULTS[fault](scene)[50:110]
    (event,) = events_in(clip, detector)
    assert (event.kind, event.fault) == ("camera", fault)
    assert (event.start_seconds, event.end_seconds) == pytest.approx((5, 11), abs=0.7)
    assert (event.x0, event.y0, event.x1, event.y1) == (0, 0, WIDTH, HEIGHT)


def test_a_block_of_flashing_colours_is_an_event_even_where_people_pass(usual, detector):
    clip = usual.copy()
    clip[40:80, LANE : LANE + HEIGHT // 5, 50:70] = np.random.default_rng(0).uniform(0, 255, (40, 1, 1, 3))
    assert any(e.x0 <= 60 <= e.x1 and e.start_seconds < 6 < e.end_seconds for e in events_in(filmed(clip), detector))


def test_something_large_outscores_something_small(usual, detector):
    def score(side):
        clip = usual.copy()
        clip[40:, 4 : 4 + side, 8 : 8 + side] /= 3
        return detector.predict(filmed(clip)).score

    assert score(4) < score(12) < score(32)


@pytest.mark.parametrize("in_infrared", [False, True])
def test_a_figure_near_the_lens_is_an_event_and_no_fault(in_infrared, usual, detector):
    clip, (y, x) = usual.copy(), np.ogrid[:HEIGHT, :WIDTH]
    for frame in range(30, 90):
        body = ((x - 20 - frame / 2) / 36) ** 2 + ((y - 70) / 70) ** 2 < 1
        clip[frame] = np.where(body[..., None], 215 + 20 * np.sin((x - frame / 2 + y)[..., None] / 6), clip[frame] / 2)
    clip = clip.mean(axis=3, keepdims=True).repeat(3, axis=3) if in_infrared else clip
    events = events_in(filmed(clip), detector)
    assert events and not any(event.fault for event in events)


def test_a_floodlight_is_no_fault(usual, detector):
    y, x = np.ogrid[:HEIGHT, :WIDTH]
    beam = 4 * np.exp(-((y - 60) ** 2 + (x - 40) ** 2) / (2 * 30**2))[..., None]
    assert not any(event.fault for event in events_in(filmed(usual * (1 + ramp(usual, 5, 5.1) * beam)), detector))


def test_a_dark_room_whose_frames_repeat_is_no_fault(detector):
    room = street(1, 1 / FPS) / 10
    tonight = filmed(room, 2).repeat(8 * FPS, axis=0)
    assert not fitted(filmed(room, 1).repeat(12 * FPS, axis=0)).predict(tonight).flagged
    assert [event.kind for event in events_in(tonight, detector)] == ["camera"]


def test_a_still_night_in_the_reference_excuses_no_freeze_by_day():
    night = filmed(street(1, 1 / FPS) / 10, 1).repeat(12 * FPS, axis=0)
    clip = filmed(street(2, 16))
    clip[50:110] = clip[50]
    assert [event.fault for event in events_in(clip, fitted(filmed(street(1, 30), 1), night))] == ["frozen"]


@pytest.mark.parametrize(
    "camera",
    [lambda seed: shaking(seed, 1), lambda seed: lambda second: (0, 20 * np.sin(2 * np.pi * second / 10 + seed))],
    ids=["shakes", "pans"],
)
def test_a_camera_that_moves_in_the_reference_too_still_works(camera):
    detector = fitted(filmed(street(1, 30, offset=camera(1)), 1))
    assert not detector.predict(filmed(street(2, 12, offset=camera(2)))).flagged
    for thing, kind in (RUNNER, "speed"), (TRESPASSER, "place"):
        (event,) = events_in(filmed(street(2, 12, thing, offset=camera(2))), detector)
        assert event.kind == kind and event.y0 <= thing.y + 8 <= event.y1 <= event.y0 + 32


@pytest.mark.parametrize("level", [0, 255], ids=["black", "speckled"])
@pytest.mark.parametrize(
    "shape", [(1, 8, 8), (2, 1, 1), (3, 5, 7), (90, 1, 1), (90, 2, 9), (45, 33, 47), (5, 163, 171)]
)
def test_tiny_short_black_and_odd_items(shape, level, detector):
    clip = np.random.default_rng(0).integers(level + 1, size=(*shape, 3), dtype=np.uint8)
    own = fitted(clip)
    for prediction in detector.predict(clip), own.predict(clip):
        assert np.isfinite(prediction.irregularity).all() and prediction.mask.shape == shape
        events = prediction.events
        assert (events.end_frame < shape[0]).all() and (events.y1 <= shape[1]).all() and (events.x1 <= shape[2]).all()
    assert not own.predict(clip).flagged


@pytest.mark.parametrize("fps", [0.2, 1, 2])
def test_a_slow_camera_is_fitted_and_streams_as_it_predicts(fps):
    clip = filmed(street(1, 10)[:, 46:86, :48])
    slow = sbc.Detector.fit([clip[:20]], source_fps=fps)
    clip[60:80] = 0
    events = slow.predict(clip).events
    assert "camera" in set(events.kind)
    streamed = [dataclasses.astuple(event) for event in list(slow.stream(clip))]
    assert sorted(row[:-1] for row in streamed if row[-1] != "merged") == sorted(events.itertuples(index=False))


@pytest.mark.parametrize("level", [0, 255], ids=["black", "speckled"])
def test_a_featureless_reference_takes_items_of_other_shapes(level):
    rng = np.random.default_rng(0)
    wide, square, upright = (
        rng.integers(level + 1, size=(frames, *size, 3), dtype=np.uint8)
        for frames, size in [(90, (16, 32)), (50, (16, 16)), (50, (24, 16))]
    )
    assert np.isfinite(fitted(wide, square).predict(upright).irregularity).all()
