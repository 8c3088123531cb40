"""Placing prototypes against a naive description length, and the numerical steps before and after it."""

import numpy as np
import pytest

from dask_sbc.counting.background import background_of
from dask_sbc.counting.census import FRAME, Census
from dask_sbc.counting.detections import DETECTION
from dask_sbc.counting.foreground import foreground
from dask_sbc.counting.tracking import POSITION, Tracker
from dask_sbc.shapes.figures import BODY, MARGIN, Figures, single_figures
from dask_sbc.shapes.perspective import Perspective, fit_perspective
from dask_sbc.shapes.placing import OFF, ON, UNSURE, place
from dask_sbc.shapes.stamps import stamps_of
from tests.support import plaza

SIZE = 60, 120
MEANS = np.full((2, BODY + 2 * MARGIN, 16), 0.01)
MEANS[0, MARGIN:-MARGIN, 4:12] = MEANS[1, MARGIN:-MARGIN, 5:11] = MEANS[1, 24:-MARGIN, 2:14] = 0.9
STAMPS = stamps_of(Figures(SIZE, Perspective(14.0, 0.3), np.array([0.6, 0.4]), MEANS))


def drawn(figure):
    """Pixel by pixel, what one figure saves of foreground and of background. It is NaN outside its stamp."""
    foot, x, size, component = figure
    _, rows, columns, above = STAMPS.layout[size]
    planes = np.full((2, *SIZE), np.nan)
    for row, column in np.ndindex(rows, columns):
        y, across = foot - above + row, x - columns // 2 + column
        if 0 <= y < SIZE[0] and 0 <= across < SIZE[1]:
            at = STAMPS.starts[size, component] + row * columns + column
            planes[:, y, across] = STAMPS.on[at], STAMPS.off[at]
    return planes


def naive_saving(mask, figures):
    on, off = np.zeros((2, *SIZE))
    for theirs in map(drawn, figures):
        on, off = np.fmax(on, theirs[0]), np.fmin(off, theirs[1])
    pixels = np.select([mask >= ON, mask == OFF], [on, off]) * STAMPS.weights[:, None]
    return pixels.sum() - sum(STAMPS.prices[foot, size] + STAMPS.component_prices[k] for foot, _, size, k in figures)


def mask_of(figures):
    return (ON * np.any([drawn(figure)[0] > 250 for figure in figures], axis=0)).astype(np.uint8)


def usual(foot, x, component=0):
    return foot, x, STAMPS.usual[foot], component


@pytest.mark.parametrize("seed", range(6))
def test_each_figure_saves_what_the_naive_code_says_and_more_than_it_costs(seed):
    rng = np.random.default_rng(seed)
    truth = [usual(rng.integers(15, 66), rng.integers(120), rng.integers(2)) for _ in range(2 + 2 * seed)]
    mask = np.where(rng.random(SIZE) < 0.06, rng.choice([OFF, UNSURE, ON], SIZE), mask_of(truth)).astype(np.uint8)
    figures, gains = place(mask, STAMPS)
    whole = naive_saving(mask, figures)
    assert [whole - naive_saving(mask, np.delete(figures, n, 0)) for n in range(len(figures))] == gains.tolist()
    assert gains.min() > 0 and whole >= 0.9 * naive_saving(mask, truth)
    np.testing.assert_array_equal(place(mask, STAMPS)[0], figures)


def test_figures_that_touch_or_hide_each_other_are_told_apart():
    truth = [usual(40, 20), usual(40, 27), usual(36, 80), usual(50, 83, 1)]
    figures = sorted(place(mask_of(truth), STAMPS)[0].tolist(), key=lambda figure: figure[1])
    np.testing.assert_allclose(np.array(figures)[:, :2], np.array(truth)[:, :2], atol=2)


@pytest.mark.parametrize("level", [OFF, UNSURE])
def test_specks_and_shadows_hold_no_figure(level):
    specks = np.random.default_rng(0).random(SIZE) < 0.03
    assert not len(place(np.where(specks, ON, level).astype(np.uint8), STAMPS)[0])


def test_the_perspective_is_that_of_the_lone_figures_among_groups_and_fragments():
    rng = np.random.default_rng(0)
    foot, x = rng.uniform(50, 300, (2, 600))
    kind = rng.choice(3, 600, p=[0.4, 0.3, 0.3])
    height = (
        (10 + 0.2 * foot)
        * rng.normal(1, 0.04, 600)
        * np.choose(kind, [1, *rng.uniform([1, 0.3], [1.8, 0.8], (600, 2)).T])
    )
    area = height**2 * np.choose(kind, [0.22, rng.uniform(0.35, 0.9, 600), rng.uniform(0.3, 0.8, 600)])
    perspective, is_lone = fit_perspective(np.c_[foot, x, height, height / 3, area])
    np.testing.assert_allclose(perspective.height(np.array([50, 300])), [20, 70], rtol=0.03)
    assert (is_lone == (kind == 0)).mean() > 0.97


def test_prototypes_of_pairs_and_fragments_are_not_single_figures():
    means = np.array([1, 1.1, 1.9, 0.4])[:, None, None] * MEANS[0] / 2
    assert single_figures(np.array([0.4, 0.3, 0.2, 0.1]), means).tolist() == [True, True, False, False]


def test_one_who_stands_for_most_of_the_time_is_not_background_in_any_light():
    frames = plaza.footage([plaza.Walker(70, [(0, 96), (28, 96), (34, 200)])], 41)
    lit = (frames * np.linspace(0.6, 1, 41)[:, None, None, None]).astype(np.uint8)
    background = background_of(list(lit))
    assert (foreground(lit[5], background)[48:58, 94:99] >= ON).all()
    assert (foreground(lit[40], background) >= ON).mean() < 0.002


def detections(paths, hidden=()):
    rows = [
        (frame, 0, place, 30, 60, [colour] * 6)
        for frame in range(100)
        for number, (path, colour) in enumerate(paths)
        if (number, frame) not in hidden and (place := path(frame)) is not None
    ]
    return np.array(rows, DETECTION)


def followed(found, step=100):
    tracker, parts, done = Tracker(), [], 0
    for start in range(0, 100, step):
        frames = np.arange(start, min(start + step, 100))
        tracker.follow(found[np.isin(found["frame"], frames)], frames, frames / 4)
        stop = 100 if frames[-1] == 99 else tracker.settled()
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


def test_a_line_counts_real_crossings_within_its_ends_and_a_zone_the_time_in_it():
    xs = [10, 20, 29, 31, 29, 31, 40, 50, 20, 20]
    positions = np.array([(t, n, 0, (x, y), 20) for t, x in enumerate(xs) for n, y in [(1, 20), (2, 55)]], POSITION)
    frames = np.array([(t, t / 2, t / 2 + 0.5, True) for t in range(10)], FRAME)
    zone = np.zeros((60, 60), bool)
    zone[:30, 35:] = True
    census = Census([zone], [(30, 0, 30, 40)])
    (first, early), (second, late) = census.take(frames[:5], positions[:10]), census.take(frames[5:], positions[10:])
    assert [(one.track, one.frame, one.direction) for one in early + late] == [(1, 6, "right"), (1, 8, "left")]
    assert np.r_[first, second].T.tolist() == [[2] * 10, [0] * 6 + [1, 1, 0, 0]]
    assert not census.ended(9)
    assert [visit.seconds.tolist() for visit in census.ended(10)] == [[5, 1], [5, 0]]
