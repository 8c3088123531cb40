"""Tracks from made-up detections, and their zones and crossings."""

import numpy as np

from dask_sbc.counting.detection import DETECTION
from dask_sbc.counting.tracking import POSITION, FigureTracker
from dask_sbc.counting.zones import FRAME, ZoneCounter


def detections(paths, hidden=()):
    rows = [
        (frame, 0, place, 30, 60, [colour] * 6)
        for frame in range(100)
        for number, (path, colour) in enumerate(paths)
        if (number, frame) not in hidden and (place := path(frame)) is not None
    ]
    return np.array(rows, DETECTION)


def followed(found, step=100):
    tracker, parts, done = FigureTracker(240), [], 0
    for start in range(0, 100, step):
        frames = np.arange(start, min(start + step, 100))
        tracker.update(found[np.isin(found["frame"], frames)], frames, frames / 4)
        stop = 100 if frames[-1] == 99 else tracker.final_before()
        parts.append(tracker.positions(done, stop, 1))
        done = max(done, stop)
    return np.concatenate(parts)


def test_tracks_keep_their_numbers_through_an_occlusion_however_the_frames_are_cut():
    paths = [(lambda t: (5 * t, 50), 40), (lambda t: (500 - 5 * t, 52), 200)]
    found = detections(paths, {(1, frame) for frame in range(46, 54)})
    positions = followed(found)
    for track, (path, _) in enumerate(paths, 1):
        own = positions[positions["track"] == track]
        np.testing.assert_allclose(own["place"], [path(frame) for frame in range(100)], atol=0.5)
    assert len(positions) == 200
    cut = followed(found, 13)
    np.testing.assert_array_equal(cut[["frame", "track"]], positions[["frame", "track"]])
    np.testing.assert_allclose(cut["place"], positions["place"], atol=1e-3)


def test_what_appears_and_never_moves_is_no_figure_but_one_who_stops_is():
    def door(frame):
        return (400, 50) if frame > 20 else None

    def walker(frame):
        return (5 * min(frame, 30) - 100, 90) if frame > 20 else None

    positions = followed(detections([(door, 40), (walker, 200)]))
    assert positions["frame"].tolist() == list(range(21, 100)) and positions["place"][:, 0].max() < 60


def test_a_piece_that_jumps_about_for_a_moment_is_no_figure():
    frames, tracker = np.arange(100), FigureTracker(240)
    paths = [(lambda t: (t, 50), 40), (lambda t: (300 + 9 * (t - 50), 150) if 50 <= t < 58 else None, 200)]
    tracker.update(detections(paths), frames, frames / 25)
    assert set(tracker.positions(0, 100, 1)["track"]) == {1}


def test_a_line_counts_real_crossings_within_its_ends_and_a_zone_the_time_in_it():
    xs = [10, 20, 29, 31, 29, 31, 40, 50, 20, 20]
    positions = np.array([(t, n, 0, (x, y), 20) for t, x in enumerate(xs) for n, y in [(1, 20), (2, 55)]], POSITION)
    frames = np.array([(t, t / 2, t / 2 + 0.5, True) for t in range(10)], FRAME)
    zone = np.zeros((60, 60), bool)
    zone[:30, 35:] = True
    counter = ZoneCounter([zone], [(30, 0, 30, 40)], 60)
    (first, early), (second, late) = (
        counter.update(frames[:5], positions[:10]),
        counter.update(frames[5:], positions[10:]),
    )
    assert [(one.track, one.frame, one.direction) for one in early + late] == [(1, 5, "right"), (1, 8, "left")]
    assert np.r_[first, second].T.tolist() == [[2] * 10, [0] * 6 + [1, 1, 0, 0]]
    assert counter.pop_ended(9, 9) == ([], [])
    assert [visit.seconds.tolist() for visit in counter.pop_ended(10, 9)[0]] == [[5, 1], [5, 0]]
