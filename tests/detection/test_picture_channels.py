"""What is flagged in pictures, and what is not: place, turns, the fitted threshold and large pictures."""

import logging
import re
import shutil

import numpy as np
import pytest
from scipy.stats import binom
from threadpoolctl import threadpool_info, threadpool_limits

import dask_sbc as sbc
from dask_sbc.composition.features import DESCRIPTORS, image
from dask_sbc.detection.base import ChannelState
from dask_sbc.detection.calibration import Calibration, HeldOutScore
from dask_sbc.detection.channels.layout import Layout, layout_of
from dask_sbc.store.folder import Folder
from dask_sbc.store.reclaim import reclaim
from tests.support import synthetic
from tests.support.parts import HOLE, SIDE, STUD, good_parts, part


@pytest.fixture(scope="module")
def detector():
    return sbc.Detector.fit(good_parts(30))


@pytest.fixture(scope="module")
def clean(tmp_path_factory, session_client):
    with session_client.as_current():
        return sbc.fit(good_parts(30), tmp_path_factory.mktemp("clean") / "ref")


def layout_channel(layouts, items):
    rows = {"layouts": layouts, "fold": items}
    return Layout(ChannelState(rows, Layout.fit_parameters(rows)))


def fitted_threshold(scores, rate):
    return Calibration([HeldOutScore(n, 0, 1, score) for n, score in enumerate(scores)], None).threshold(rate)


def test_good_parts_pass_also_when_they_sit_a_little_off(detector):
    for offset in (0, 0), (0, 1):
        assert sum(detector.predict(part(seed, offset=offset)).flagged for seed in range(100, 140)) <= 2


def test_a_picture_that_sits_a_cell_off_is_put_back_in_its_place():
    rng, shape = np.random.default_rng(0), (16, 16)
    scene = np.pad(rng.integers(20, 230, (56, 56, 16)), [(4, 4), (4, 4), (0, 0)])
    good = [(scene + rng.integers(0, 20, scene.shape)).astype(np.uint8) for _ in range(9)]
    places = layout_channel(np.stack([layout_of(cells, shape)[0] for cells in good[1:]]), np.arange(8))
    moved = np.roll(good[0], (1, -2), (0, 1))
    inside = np.s_[0, 1:-1, 1:-1]
    np.testing.assert_allclose(places.aligned_layout(moved)[inside], layout_of(good[0], shape)[inside], rtol=1e-5)


@pytest.mark.parametrize(
    ("picture", "where"),
    [
        (part(100, stud=None), STUD),
        (part(100, hole=STUD, stud=HOLE), HOLE),
        (part(100, plate=False), STUD),
        (np.zeros((SIDE, SIDE), np.uint8), STUD),
    ],
    ids=["missing", "swapped", "absent", "black"],
)
def test_what_is_missing_or_misplaced_is_flagged_there(picture, where, detector):
    prediction = detector.predict(picture)
    assert prediction.flagged and prediction.mask[where] and len(prediction.events)


def test_an_event_says_whether_it_is_the_look_or_the_place(detector):
    assert set(detector.predict(part(100, hole=STUD, stud=HOLE)).events.kind) == {"place"}
    (event,) = detector.predict(part(100, scratch=True)).events.itertuples()
    assert event.kind == "composition" and event.y0 <= 36 < event.y1 and event.y1 - event.y0 <= 24


def test_parts_that_lie_anywhere_pass_anywhere_but_not_when_absent():
    def anywhere(seed, plate=True):
        offset = np.random.default_rng(seed).uniform(-1, 1, 2) * (26, 12)
        return part(seed, plate=plate, offset=offset)

    detector = sbc.Detector.fit([anywhere(seed) for seed in range(60)])
    assert sum(detector.predict(anywhere(seed)).flagged for seed in range(100, 130)) <= 3
    assert detector.predict(anywhere(100, plate=False)).flagged


def test_the_score_is_the_peak_of_the_map_and_what_is_ignored_has_none(tmp_path):
    mask = np.zeros((SIDE, SIDE), np.uint8)
    mask[36:60, 52:76] = 255
    synthetic.write_image(tmp_path / "mask.png", mask)
    detector = sbc.Detector.fit(good_parts(10), ignore=tmp_path / "mask.png")
    assert not detector.predict(part(100, stud=None)).flagged
    absent = detector.predict(part(100, plate=False))
    assert absent.flagged and not absent.irregularity[0, 9:15, 13:19].any()


@pytest.mark.parametrize("count", [2, 5, 10])
def test_few_good_pictures_err_towards_passing_and_say_how_sure_that_is(count, caplog):
    detector = sbc.Detector.fit(good_parts(count))
    assert sum(detector.predict(part(seed)).flagged for seed in range(100, 120)) <= 1
    assert detector.predict(part(100, plate=False)).flagged
    most = int(re.search(r"90% sure to be under (\d+)%", caplog.text)[1]) / 100
    assert 0.1 * 0.8 < binom.cdf(0, count, most) <= 0.1  # so high a rate would hardly have left all held-out ones under


def test_one_picture_gives_the_scores_of_its_composition_alone():
    alone = sbc.Detector.fit([part(0)]).predict(part(1))
    assert alone.threshold is None
    assert alone.score == pytest.approx(sbc.compose(part(1), [part(0)]).irregularity.max(), abs=0.02)


def test_a_defect_in_the_reference_is_named_and_does_not_blind_it(clean, tmp_path, client, caplog):
    spoilt = sbc.fit(good_parts(30) | {"empty": part(50, plate=False)}, tmp_path / "spoilt")
    assert not clean.outliers and list(spoilt.outliers) == ["empty"]
    assert "stand out from the rest: empty" in caplog.text
    assert sbc.Detector(spoilt).predict(part(100, scratch=True)).flagged


@pytest.mark.parametrize(("count", "rate"), [(20, 0.05), (100, 0.02), (2000, 0.002)])
def test_the_fitted_threshold_keeps_its_rate(count, rate):
    rng = np.random.default_rng(0)
    thresholds = np.array([fitted_threshold(50 + 8 * rng.exponential(size=count), rate) for _ in range(300)])
    assert np.exp((50 - thresholds) / 8).mean() == pytest.approx(rate, rel=0.35)


@pytest.mark.parametrize("count", [49, 200])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, size: rng.uniform(40, 60, size),
        lambda rng, size: rng.normal(50, 5, size),
        lambda rng, size: rng.lognormal(4, 0.4, size),
        lambda rng, size: 50 + 10 * rng.pareto(3, size),
        lambda rng, size: rng.normal(50, 4, size) + 30 * (rng.random(size) < 0.08),
    ],
    ids=["light", "normal", "skewed", "heavy", "two kinds"],
)
def test_the_threshold_keeps_its_rate_and_is_no_higher_than_that_needs_whatever_the_good_parts(draw, count):
    rng = np.random.default_rng(0)
    thresholds = [fitted_threshold(draw(rng, count), 0.02) for _ in range(400)]
    assert 0.015 < 1 - np.searchsorted(np.sort(draw(rng, 200_000)), thresholds).mean() / 200_000 < 0.028


@pytest.mark.parametrize("count", [48, 70])
def test_one_defect_among_the_good_parts_does_not_set_the_threshold_whatever_its_score(count):
    good = np.random.default_rng(0).normal(50, 4, count)
    assert max(fitted_threshold([*good, defect], 0.02) for defect in np.geomspace(60, 900, 50)) < 65


def test_good_parts_pass_in_other_light_and_with_play_in_the_fixture(detector):
    for seed in range(100, 110):
        usual = detector.predict(part(seed)).flagged
        for changed in np.uint8(0.9 * part(seed) + 0.5), part(seed, offset=(0, 0.03 * SIDE)):
            assert detector.predict(changed).flagged <= usual


def test_a_lower_rate_never_gives_a_lower_threshold():
    for seed, count in enumerate([1, 7, 150, 4000]):
        scores = np.random.default_rng(seed).lognormal(3, 0.5, count)
        thresholds = [fitted_threshold(scores, rate) for rate in np.geomspace(0.99, 1e-9, 60)]
        assert thresholds[0] > 0 and (np.diff(thresholds) >= 0).all() and np.isfinite(thresholds[-1])


def test_places_against_a_plain_search():
    rng = np.random.default_rng(0)
    cells = rng.integers(0, 256, (9, 12, 18, 16), np.uint8)
    layouts = np.stack([layout_of(one, (4, 6)) for one in cells])
    np.testing.assert_allclose(layouts[:, 0], cells.reshape(9, 4, 3, 6, 3, 16).mean(axis=(2, 4)), rtol=1e-5)
    places, query = (
        layout_channel(layouts[:, 0], np.arange(9) // 2),
        layouts[0] * np.float32([1, 8, 8])[:, None, None, None],
    )
    whitener = places.state.parameters["whiteners"][0]
    whitened, changes = layouts[:, 0] @ whitener, query[1:] @ whitener
    for (y, x), distance in np.ndenumerate(places.without((0,)).distances(query)[0]):
        # Least squares over the shift, whose own two squares count as well.
        design, wanted = np.vstack([changes[:, y, x].T, np.eye(2)]), whitened[2:, y, x] - whitened[0, y, x]
        squares = np.linalg.lstsq(design, np.pad(wanted, [(0, 0), (0, 2)]).T)[1]
        assert distance == pytest.approx(squares.min() ** 0.5, rel=1e-3)
    assert places.distances(query)[0].max() < 1e-2


def test_turned_parts_pass_within_the_range_and_pay_for_it(tmp_path, client, detector):
    queries = {str(degrees): part(100, degrees=degrees) for degrees in (-20, 13, 20, 60)}
    assert detector.predict(queries["20"]).flagged
    queries |= {"scratched": part(100, degrees=20, scratch=True), "copy": part(0)}
    results = sbc.score(queries, sbc.fit(good_parts(12), tmp_path / "turned", turn=20), tmp_path / "results")
    assert {name for name in queries if results[name].flagged} == {"60", "scratched"}
    for degrees in -20, 20:
        on_the_plate = results[str(degrees)].regions().query("x0 < 48 < x1 and y0 < 48 < y1")
        assert on_the_plate.turn[on_the_plate.les.idxmax()] == degrees
    # The copy is one piece, whose shift is one of nine times as many.
    (piece,) = results["copy"].regions().itertuples()
    index = sbc.Detector(tmp_path / "turned")._composer.index
    cells = index.shard(0).volumes()[0].cells
    null_bits, components = index.model.null.evaluate(cells)
    evidence = (null_bits - index.model.match_bits[components, 0]).sum(dtype=np.float64)
    assert evidence - piece.les == pytest.approx(np.log2(9 * 12 * (2 * SIDE // 4 - 1) ** 2), abs=0.05)
    assert sbc.rank({"query": part(3)}, tmp_path / "turned", top=1).reference.tolist() == ["good3"]
    sbc.write_report(results)
    assert not any("Cannot" in view.read_text() for view in (tmp_path / "results/report").glob("*.js"))


@pytest.mark.parametrize(
    ("sources", "options", "cause"),
    [
        ([part(0)], {"turn": 200}, "--turn must be a whole number of degrees from 0 to 180"),
        ([synthetic.clip(0)], {"turn": 10}, "--turn is for images"),
        ([synthetic.clip(0)], {"features": "dinov2-small"}, "--features is for images"),
    ],
)
def test_wrong_options(sources, options, cause):
    with pytest.raises(sbc.SbcError, match=cause):
        sbc.Detector.fit(sources, **options)


def test_a_stored_reference_equals_one_in_memory_and_can_grow(clean, tmp_path, client, detector):
    mirrored = part(100, hole=STUD, stud=HOLE)
    result = sbc.score({"mirrored": mirrored}, clean, tmp_path / "results")["mirrored"]
    assert clean.threshold == detector.threshold
    np.testing.assert_array_equal(result.irregularity, detector.predict(mirrored).irregularity)
    shutil.copytree(clean.url, tmp_path / "ref")
    sbc.fit({f"left{n}": part(n, hole=STUD, stud=HOLE) for n in range(40, 50)}, tmp_path / "ref", append=True)
    reclaim(Folder.at(tmp_path / "ref"))
    grown = sbc.Detector(tmp_path / "ref")
    assert not grown.predict(mirrored).flagged and grown.predict(part(100, stud=None)).flagged
    with pytest.raises(sbc.SbcError, match="was not fitted with this --turn"):
        sbc.fit({"more": part(60)}, tmp_path / "ref", append=True, turn=10)


def test_places_are_compared_on_one_thread_whatever_the_worker_has(tmp_path, client, monkeypatch):
    reference, threads, distances = sbc.fit(good_parts(3), tmp_path / "ref"), set(), Layout.distances

    def counting(*arguments):
        threads.update(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")
        return distances(*arguments)

    monkeypatch.setattr(Layout, "distances", counting)
    with threadpool_limits(2):
        sbc.score({"q": part(100)}, reference, tmp_path / "results")
    assert threads == {1}


def test_fit_says_what_it_scales_away(tmp_path, client, caplog):
    with caplog.at_level(logging.WARNING):
        sbc.fit(good_parts(2), tmp_path / "whole")
        assert "scaled" not in caplog.text
        sbc.fit(good_parts(2), tmp_path / "small", size=24)
    assert "scaled from 96 to 24 pixels" in caplog.text and "12 pixels across may pass; --size 96" in caplog.text


def test_a_large_picture_in_strips_has_the_features_of_the_whole(monkeypatch):
    picture = synthetic.image(0, 403, 50)
    (whole,) = DESCRIPTORS["image"].describe([picture], 0, 1)
    monkeypatch.setattr(image, "STRIP_PIXELS", 1)
    np.testing.assert_array_equal(next(DESCRIPTORS["image"].describe([picture], 0, 1)), whole)
