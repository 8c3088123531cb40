"""A fit finds the rest in long footage from its key frames, and learns the same as if it had read it all."""

from datetime import UTC, datetime

import numpy as np
import pytest

from dask_sbc.detection.schedule import PERIOD_STEPS
from dask_sbc.engine import camera_fit
from dask_sbc.engine.executor import Executor
from dask_sbc.engine.fit import fit_reference
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.options import FitOptions
from dask_sbc.engine.sources import hints_of, probe, probe_arrays
from dask_sbc.engine.survey import changing_periods
from dask_sbc.media import videos
from dask_sbc.media.source import Source
from dask_sbc.store.reference import ReferenceManifest
from dask_sbc.store.reference_arrays import MemoryStore
from tests.support import synthetic

FPS, PERIOD_SECONDS = 10, PERIOD_STEPS / 5


def yard(seconds, *visits, dimming=0.0):
    """A figure crosses in the three seconds from each of the `visits`."""
    rng, ground = np.random.default_rng(0), synthetic.image(0, 32, 48) / 2 + 100
    frames = ground * np.linspace(1, 1 - dimming, seconds * FPS)[:, None, None, None]
    for start in visits:
        for step in range(3 * FPS):
            frames[start * FPS + step, 10:22, step : step + 6] = 10
    return (frames + rng.normal(0, 1, (len(frames), 32, 48, 1))).astype(np.uint8)


def surveyed(path, frames, codec="libx264", **options):
    synthetic.write_video(path, frames, FPS, codec, {"g": "20", "crf": "16", "sc_threshold": "0"} | options)
    probed = probe(Source(path.name, "video", str(path), ""))
    found = changing_periods(Executor(), {0: CellGrid(probed, FitOptions().settings_for([probed]))})
    return set(found[0].tolist()) if found else None


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_only_the_periods_around_a_visit_change(suffix, tmp_path):
    periods = surveyed(tmp_path / f"a.{suffix}", yard(120, 33, 90))
    assert {int(at / PERIOD_SECONDS) for at in (33, 36, 90, 93)} <= periods <= {0, 4, 5, 13, 14, 15}


def test_a_slow_drift_is_a_change_now_and_then(tmp_path):
    frames = yard(240)
    frames[:, :, :16] = yard(240, dimming=0.5)[:, :, :16]
    assert 4 < len(surveyed(tmp_path / "a.mp4", frames)) < 240 / PERIOD_SECONDS / 2


def test_footage_whose_key_frames_lie_far_apart_is_read_whole(tmp_path):
    assert surveyed(tmp_path / "a.mp4", yard(120, 33), g="50") is None


def test_a_visit_is_not_missed_where_no_frame_decodes_alone(tmp_path):
    periods = surveyed(tmp_path / "a.mp4", yard(120, 33), **{"intra-refresh": "1", "bf": "0"})
    assert periods is None or int(33 / PERIOD_SECONDS) in periods


def test_the_time_that_is_skipped_counts_as_watched(monkeypatch):
    (probed,) = probe_arrays({"day": yard(900, 100, 400, 700)}, hints_of(source_fps=FPS))
    items, read, learn = [probed.starting_at(datetime(2026, 3, 1, 9, 50, tzinfo=UTC))], [], camera_fit._learn
    monkeypatch.setattr("dask_sbc.detection.folds._FITTED_FOLDS", 8)
    monkeypatch.setattr(camera_fit, "_learn", lambda span, *rest: read.append(len(span.steps)) or learn(span, *rest))

    def learned():
        contents, _ = fit_reference(items, FitOptions().settings_for(items), Executor(), store := MemoryStore())
        return store.load_channels(contents.channels)

    skimmed = learned()
    assert sum(read) < 900 * FPS / 2 / 4
    monkeypatch.setattr(camera_fit, "changing_periods", lambda *_: {})
    whole = learned()
    np.testing.assert_allclose(skimmed["hour"].rows["watched"].sum(axis=0)[9:11], [600, 300], atol=PERIOD_SECONDS)
    for channel, name in ("scene", "seen"), ("place", "passed"), ("speed", "moved"):
        ours, theirs = (states[channel].rows[name].sum(axis=0) for states in (skimmed, whole))
        assert theirs.any()
        np.testing.assert_allclose(ours, theirs, rtol=0.05)
    assert set(skimmed["still"].rows["fold"]) == set(whole["still"].rows["fold"])


class Watched(MemoryStore):
    """Keeps the bytes that were cached when the fit ended."""

    def remove_decoded(self):
        cached = (group for name, group in self.held.items() if name.startswith("decoded"))
        self.held["cached"] = sum(array.nbytes for group in cached for array in group.values())
        super().remove_decoded()


@pytest.fixture(scope="module")
def long_day(tmp_path_factory):
    """Eleven minutes, with eight visits in a row."""
    path = tmp_path_factory.mktemp("day") / "a.mp4"
    surveyed(path, yard(660, *range(210, 250, 5)))
    return [probe(Source(path.name, "video", str(path), ""))]


def fitted(items, max_size=None):
    settings, manifest = FitOptions().settings_for(items), ReferenceManifest(max_size=max_size)
    _, manifest = fit_reference(items, settings, Executor(), store := Watched(), manifest=manifest)
    return manifest, store.held["cached"]


def test_what_changes_in_long_footage_is_decoded_once_and_the_cache_changes_no_result(long_day, monkeypatch):
    read, hold_out, held_out = videos.read, camera_fit._hold_out, []

    def counting(span, *rest):
        with monkeypatch.context() as patch:
            if span.steps.stop >= 210 * 5 and span.steps.start < 250 * 5:
                patch.setattr(videos, "read", lambda *given: (held_out.append(1) or one for one in read(*given)))
            yield from hold_out(span, *rest)

    monkeypatch.setattr(camera_fit, "_hold_out", counting)
    cached, _ = fitted(long_day)
    assert not held_out
    monkeypatch.setattr(Watched, "save_decoded", lambda *_, **__: None)
    assert fitted(long_day) == (cached, 0) and len(held_out) >= 40 * FPS


def test_the_cache_takes_at_most_half_of_the_bound(long_day):
    assert 0 < fitted(long_day, 6_000_000)[1] <= 3_000_000 and fitted(long_day, 1_000_000)[1] <= 500_000
