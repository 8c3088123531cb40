"""Thresholds, events, ignored areas, and items composed from themselves."""

import logging

import dask.config
import numpy as np
import pandas as pd
import pytest

import dask_sbc as sbc
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.search import UNLIMITED
from dask_sbc.detection.calibration import (
    Calibration,
    HeldOutScore,
    counted_threshold,
    held_out_reach,
    unit_scores,
    units_needed,
)
from dask_sbc.detection.channels import causes_named
from dask_sbc.detection.events import find_events
from tests.support import synthetic
from tests.support.synthetic import walking, weave

pytestmark = pytest.mark.usefixtures("client")


def test_the_rate_holds_among_the_minutes_in_which_something_happens():
    peaks = np.zeros(10_000)
    peaks[::50] = np.linspace(10, 20, 200)
    windows = [HeldOutScore(item, 0, 300, peak) for item, peak in enumerate(peaks)]
    threshold = Calibration(windows, 0.2, tails=9, empty_share=0.98).threshold(0.02)
    assert 0 < (peaks > threshold).sum() <= 0.02 * 200


@pytest.fixture(scope="module")
def scene(tmp_path_factory, session_client):
    with session_client.as_current():
        return sbc.fit({f"{i}": walking(i) for i in range(4)}, tmp_path_factory.mktemp("scene") / "ref")


@pytest.fixture(scope="module")
def cloth(tmp_path_factory, session_client):
    with session_client.as_current():
        folder = tmp_path_factory.mktemp("cloth") / "ref"
        return sbc.fit({f"{i}": weave(i) for i in range(20)}, folder, false_alarm_rate=0.05)


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.3])
def test_a_threshold_keeps_its_rate_on_exchangeable_scores(rate):
    draws = np.random.default_rng(0).normal(size=(4000, 100))
    alarms = np.mean([row[-1] > counted_threshold(row[:-1].tolist(), rate) for row in draws])
    assert alarms == pytest.approx(rate, abs=3 * np.sqrt(rate / 4000))


def test_too_few_scores_give_their_highest():
    assert units_needed(0.02) == 49
    assert [counted_threshold(range(1, count + 1), 0.02) for count in (0, 5, 49, 100)] == [0, 5, 49, 99]
    assert counted_threshold([3.0], 1 - 1e-12) == 3


def test_windows_are_pooled_by_the_minute():
    windows = [HeldOutScore(0, 30 * i, 30, float(i % 4)) for i in range(7)]
    assert unit_scores(windows, 90) == ([2.0, 3.0, 2.0], 2)


def test_neighbouring_frames_are_never_held_out_against_each_other():
    assert held_out_reach(100, 0.08, alone=False) == (UNLIMITED, UNLIMITED, UNLIMITED)
    assert held_out_reach(10_000, 0.08, alone=True)[0] * 0.08 == pytest.approx(30)
    assert held_out_reach(20, 0.08, alone=True) is None


def test_events_bridge_gaps_drop_flicker_and_keep_places_apart():
    maps = np.zeros((80, 12, 40), np.float32)
    maps[5:12, 2:4, 2:5] = maps[18:24, 2:4, 4:7] = maps[50:60, 2:4, 2:5] = maps[8:20, 8:10, 30:33] = 11
    maps[20, 3, 5] = 15
    maps[70, 5, 20] = 30
    events = find_events([(*step, None) for step in enumerate(maps)], 10, causes_named((), temporal=True), 0.1, 80)
    assert [event.box.tolist() for event in events] == [
        [[5, 24], [2, 4], [2, 7]],
        [[8, 20], [8, 10], [30, 33]],
        [[50, 60], [2, 4], [2, 5]],
    ]
    assert (events[0].peak, events[0].peak_cell) == (15, (20, 3, 5))


def test_a_defect_is_flagged_where_it_is(cloth, tmp_path):
    results = sbc.score({"bad": weave(50, True), **{f"good{i}": weave(60 + i) for i in range(8)}}, cloth, tmp_path)
    assert results["bad"].flagged
    assert results.summary.flagged.sum() <= 3
    event = results["bad"].events.sort_values("peak_score").iloc[-1]
    assert 30 <= event.x0 <= 60 and event.x1 >= 76 and event.y0 <= 20 and 28 <= event.y1 <= 56
    assert event.peak_score == results["bad"].score
    table = pd.read_csv(tmp_path / "events.csv")
    assert table[table.item == "bad"].x0.tolist() == results["bad"].events.x0.tolist()


def test_the_rate_changes_without_a_search(cloth, tmp_path, monkeypatch):
    queries = {f"{i}": weave(60 + i) for i in range(8)}
    strict = sbc.score(queries, cloth, tmp_path).summary
    monkeypatch.setattr(ReferenceIndex, "search", None)
    loose = sbc.score(queries, cloth, tmp_path, false_alarm_rate=0.9)
    assert (loose.summary.threshold < strict.threshold).all()
    assert loose.summary.flagged.sum() > strict.flagged.sum()
    assert all(len(result.events) > 0 for result in loose.values() if result.flagged)
    refit = sbc.fit({f"{i}": weave(i) for i in range(20)}, cloth.url, false_alarm_rate=0.9)
    assert (refit.state, refit.threshold) == (cloth.state, loose.summary.threshold[0])


def test_a_lone_image_gives_no_threshold_and_a_warning(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "dask_sbc"):
        result = sbc.score({"bad": weave(1, True)}, {"good": weave(0)}, tmp_path)["bad"]
    assert (result.threshold, result.flagged, len(result.events)) == (None, False, 0)
    assert "nothing could be held out" in caplog.text


def test_an_event_is_in_the_sources_seconds_and_pixels(tmp_path):
    query, *normal = (
        walking(i, intruder=None if i else (40, 70)).repeat(2, axis=1).repeat(2, axis=2) for i in range(4)
    )
    events = sbc.score({"q": query}, dict(zip("abc", normal, strict=True)), tmp_path, size=48)["q"].events
    event = events.loc[events.peak_score.idxmax()]
    assert event.start_frame == pytest.approx(40, abs=10) and event.end_frame == pytest.approx(70, abs=10)
    assert event.start_seconds == pytest.approx(event.start_frame / 30)
    assert 80 <= event.x0 <= 130 and event.x1 >= 150 and event.y0 <= 20


def test_cuts_flashes_and_exposure_are_no_events(scene, tmp_path):
    cut = np.concatenate([walking(5)[:45], walking(8)[45:]])
    cut[45:] = np.roll(cut[45:], 16, axis=2)
    exposure, flash = walking(6), walking(7)
    exposure[50:] = exposure[50:] * 0.7 + 10
    flash[50] = 250
    results = sbc.score({"exposure": exposure, "flash": flash, "cut": cut}, scene, tmp_path)
    assert len(results["exposure"].events) == len(results["flash"].events) == 0
    # The scene after the cut is a new one, but the cut itself is no worse than what follows it.
    assert results["cut"].frame_scores[40:50].max() < results["cut"].frame_scores[56:].max() + 3


def test_an_ignored_area_has_no_effect_at_all(tmp_path):
    mask = np.zeros((96, 192), np.uint8)
    mask[:50, 116:164] = 255
    ignore = synthetic.write_image(tmp_path / "mask.png", mask)
    reference = sbc.fit({f"{i}": walking(i, 40) for i in range(2)}, tmp_path / "ref", ignore=ignore)
    calm = walking(9, 40)
    busy = calm.copy()
    busy[:, :24, 60:80] = np.random.default_rng(0).integers(256, size=(40, 24, 20, 3))
    results = sbc.score({"calm": calm, "busy": busy}, reference, tmp_path / "results")
    np.testing.assert_array_equal(results["calm"].irregularity, results["busy"].irregularity)
    assert results["calm"].ges_upper == results["busy"].ges_upper > 0
    assert not np.asarray(results["busy"].pieces)[:, :6, 15:20].any()


@pytest.mark.parametrize(
    ("mask", "cause"),
    [(np.eye(64), "another aspect"), (np.ones((64, 96)), "covers everything"), (np.zeros((64, 96)), "covers nothing")],
)
def test_bad_ignore_masks(tmp_path, mask, cause):
    ignore = synthetic.write_image(tmp_path / "mask.png", (255 * mask).astype(np.uint8))
    with pytest.raises(sbc.SbcError, match=cause):
        sbc.fit({"a": weave(0)}, tmp_path / "ref", ignore=ignore)


@pytest.mark.parametrize("rate", [0, 1, -0.1, 5, float("nan")])
def test_a_rate_must_lie_between_0_and_1(tmp_path, rate):
    with pytest.raises(sbc.SbcError, match="between 0 and 1"):
        sbc.fit({"a": weave(0)}, tmp_path / "ref", false_alarm_rate=rate)


def test_an_image_composed_from_itself_shows_its_defect(tmp_path):
    result = sbc.score({"bad": weave(0, True)}, None, tmp_path)["bad"]
    _, y, x = np.unravel_index(np.argmax(np.asarray(result.irregularity)), result.irregularity.shape)
    assert 16 <= 4 * y <= 32 and 52 <= 4 * x <= 80
    regions = result.regions()
    assert len(regions) and (np.maximum(regions.shift_x.abs(), regions.shift_y.abs()) >= 32).all()
    assert result.threshold is None


def test_a_clip_composed_from_itself_shows_its_odd_moment(tmp_path):
    with dask.config.set({"sbc.shard-bytes": "712 kB"}):
        result = sbc.score({"q": walking(0, 200, intruder=(90, 110))}, None, tmp_path)["q"]
    assert 85 <= result.frame_scores.argmax() <= 115
    assert (result.regions().shift_t.abs() >= 60).all()


def test_a_slower_source_is_not_jerky(scene, tmp_path):
    slow = sbc.score({"q": walking(9)[::2]}, scene, tmp_path / "slow", source_fps=15)["q"]
    odd = sbc.score({"q": walking(9, intruder=(40, 70))}, scene, tmp_path / "odd")["q"]
    assert len(slow.frame_scores) == 50
    assert slow.score < odd.score


def test_names_stay_text_in_spreadsheets(cloth, tmp_path):
    names = ['=SUM(1,2)"x', "<b>,\n"]
    results = sbc.score({name: weave(50, True) for name in names}, cloth, tmp_path)
    assert sorted(results) == sorted(names)
    for table in "summary.csv", "events.csv":
        assert set(pd.read_csv(tmp_path / table).item) == {"'" + names[0], names[1]}


def test_an_items_own_reference_is_removed_as_soon_as_it_is_done(tmp_path, monkeypatch):
    left = []
    monkeypatch.setattr(
        "dask_sbc.flows.scoring.update.add_events", lambda *_, **__: left.append(list(tmp_path.glob("self/*")))
    )
    assert len(sbc.score({str(seed): synthetic.image(seed) for seed in range(2)}, None, tmp_path)) == 2
    assert left[-1] == []
