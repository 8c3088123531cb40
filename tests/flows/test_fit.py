"""A stored reference with channels: one result on every path, its threshold, and appending to it."""

import dataclasses
import logging
import shutil

import dask.config
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import dask_sbc as sbc
from dask_sbc.cli.main import main
from tests.conftest import worker_processes
from tests.engine.test_detector import assert_same
from tests.support.stores import findings
from tests.support.street import FPS, PACE, Thing, filmed, raining, street, walker

pytestmark = pytest.mark.usefixtures("client")


@pytest.fixture(scope="module")
def dry():
    return {"dry": filmed(street(1, 30), 1)}


@pytest.fixture(scope="module")
def reference(dry, tmp_path_factory, session_client):
    with session_client.as_current():
        return sbc.fit(dry, tmp_path_factory.mktemp("street") / "ref", source_fps=FPS)


@pytest.fixture(scope="module")
def eventful():
    """A runner, a bag that is left, a trespasser, and at last a covered lens."""
    scene = street(2, 32.3, walker(1, speed=3 * PACE), Thing(38, 24, start=8, stop=20, size=(10, 10)), walker(13, y=8))
    scene[270:] = 12
    return {"q": filmed(scene)}


@pytest.fixture(scope="module")
def results(eventful, reference, tmp_path_factory, session_client):
    with session_client.as_current():
        return sbc.score(eventful, reference, tmp_path_factory.mktemp("results"), source_fps=FPS)


def test_each_event_is_stored_with_its_kind(results):
    table = pd.read_csv(f"{results.url}/events.csv", keep_default_na=False)
    for events in results["q"].events, table.sort_values("start_frame"):
        assert events.kind.tolist() == ["speed", "still", "place", "camera"]
        assert events.fault.tolist() == ["", "", "", "covered"]


def test_predict_equals_score_whether_fitted_in_memory_or_stored(results, eventful, reference, dry):
    for detector in sbc.Detector(reference), sbc.Detector.fit(dry, source_fps=FPS):
        assert_same(detector.predict(eventful["q"]), results["q"])


@pytest.mark.parametrize(("frames", "fps"), [(None, FPS), (163, FPS), (None, 12.5), (200, 7)])
def test_stream_equals_predict_wherever_it_ends_and_at_any_rate(frames, fps, eventful, reference):
    detector, clip = sbc.Detector(reference), eventful["q"][:frames]
    streamed = [dataclasses.astuple(event) for event in list(detector.stream(iter(clip), fps=fps))]
    predicted = detector.predict(clip, source_fps=fps).events
    assert {"speed", "still"} <= set(predicted.kind)
    assert sorted(row[:-1] for row in streamed if row[-1] != "merged") == sorted(predicted.itertuples(index=False))


@pytest.mark.parametrize(("tile", "span"), [(1, 1), (10**9, 30_000)])
def test_any_tiles_and_spans(tile, span, results, eventful, reference, tmp_path):
    with dask.config.set({"sbc.tile-cells": tile, "sbc.span-cells": span}):
        assert findings(sbc.score(eventful, reference, tmp_path, source_fps=FPS)) == findings(results)


def test_worker_processes_fit_and_score_the_same(results, eventful, dry, tmp_path):
    with worker_processes(2), dask.config.set({"sbc.span-cells": 1}):
        reference = sbc.fit(dry, tmp_path / "ref", source_fps=FPS)
        assert findings(sbc.score(eventful, reference, tmp_path / "results", source_fps=FPS)) == findings(results)


def test_a_short_reference_gives_each_rate_its_own_threshold_with_a_warning(reference, caplog):
    with caplog.at_level(logging.WARNING, "dask_sbc"):
        strict, usual, loose = (sbc.Detector(reference, false_alarm_rate=rate).threshold for rate in (0.001, 0.05, 0.4))
    assert strict > usual > loose > sbc.Detector(reference, false_alarm_rate=0.9).threshold > 0
    assert caplog.text.count("an estimate from a fitted tail") >= 3


def test_a_threshold_is_set_outright_and_without_a_warning(reference, tmp_path, caplog):
    np.save(query := tmp_path / "q.npy", filmed(street(2, 8, walker(2, speed=3 * PACE))))
    command = ["score", str(query), "--reference", reference.url, "-o", str(tmp_path / "results"), "--source-fps", "10"]
    for threshold, events in (20.5, 1), (500, 0):
        done = CliRunner().invoke(main, [*command, "--threshold", str(threshold)], catch_exceptions=False)
        assert done.exit_code == 0 and "false-alarm" not in done.stderr + caplog.text
        result = sbc.open_results(tmp_path / "results")["q.npy"]
        assert (result.threshold, result.flagged, len(result.events)) == (threshold, bool(events), events)
    again = sbc.score(query, reference, tmp_path / "results", source_fps=FPS, reset=True)
    assert again["q.npy"].threshold == reference.threshold


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"threshold": value}, "must be a number above 0") for value in (0, -1, np.nan, np.inf, "9")),
        ({"threshold": 9, "false_alarm_rate": 0.1}, "choose one"),
    ],
)
def test_a_wrong_threshold_names_its_cause(options, cause, eventful, reference, tmp_path):
    with pytest.raises(sbc.SbcError, match=cause):
        sbc.score(eventful, reference, tmp_path / "results", **options)
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("heavy", [False, True], ids=["drizzle", "downpour"])
def test_appending_rain_teaches_it_rain_and_does_not_blind_it(heavy, reference, tmp_path, caplog):
    rain = {"rain": filmed(raining(street(5, 12), 1, heavy), 1)}
    with caplog.at_level(logging.INFO, "dask_sbc"):
        wetter = sbc.fit(rain, shutil.copytree(reference.url, tmp_path / "ref"), append=True, source_fps=FPS)
    assert f"the threshold was {reference.threshold:.2f}, and is now {wetter.threshold:.2f}" in caplog.text

    before, after = sbc.Detector(reference), sbc.Detector(wetter)
    shower = filmed(raining(street(2, 8), 2, heavy))
    assert after.predict(shower).score <= min(before.predict(shower).score / 2, after.threshold)

    passer_by, flashing = street(2, 8, walker(2, speed=3 * PACE)), street(2, 8)
    flashing[20:60, 66:82, 40:56] = np.random.default_rng(0).choice([0, 255], (40, 1, 1, 1))
    assert after.predict(filmed(raining(passer_by, 2, heavy))).flagged
    # The threshold is in bits of surprise, so it is the scores that a blinded reference would lower.
    for scene in passer_by, flashing:
        known, now = (detector.predict(filmed(scene)) for detector in (before, after))
        assert now.score / now.threshold > 0.8 * known.score / known.threshold
        assert len(now.events) == 1 and now.events.kind[0] == known.events.kind[0]
