"""A camera at rest: its windows repeat, whatever the tasks, and nothing that happens is lost."""

import dataclasses

import dask.config
import numpy as np
import pandas as pd
import pytest

import dask_sbc as sbc
from dask_sbc.engine.composer import Composer
from dask_sbc.engine.grid import Chunk
from dask_sbc.frame_buffer import FrameBuffer
from tests.media.test_videos import record
from tests.support import synthetic
from tests.support.street import FPS, Thing, filmed, street, walker

pytestmark = pytest.mark.usefixtures("client")
WINDOW = 32  # time steps, of which a second has five


def verge(seed, seconds, *things):
    """The part of the street that its usual walkers never enter. A clock at the top ticks."""
    clip = filmed(street(seed, seconds, *things, wind=False)[:, :56, :64], seed, noise=2)
    clip[:, 1:4, 8:40] = np.tile(np.uint8([0, 255]).repeat(2), 8)[:, None]
    clip[np.arange(len(clip)) // FPS % 2 == 1, 2, 30:34] ^= 255
    return clip


@pytest.fixture(scope="module")
def reference(tmp_path_factory, session_client):
    clips = {str(seed): verge(seed, 20, walker(4, y=36)) for seed in range(2)}
    with session_client.as_current():
        return sbc.fit(clips, tmp_path_factory.mktemp("rest") / "reference", source_fps=FPS)


@pytest.fixture(scope="module")
def night():
    """Two stretches and a little. A bag appears in the second."""
    return verge(5, 110, Thing(24, 30, size=(12, 12), start=66))


@pytest.fixture(scope="module")
def scored(reference, night, tmp_path_factory, session_client):
    with session_client.as_current():
        return sbc.score({"night": night}, reference, tmp_path_factory.mktemp("results"), source_fps=FPS)["night"]


def test_windows_at_rest_repeat_until_something_changes_or_their_stretch_ends(scored):
    windows = np.asarray(scored.pes)[: 16 * WINDOW].reshape(16, -1)
    assert [n for n in range(1, 16) if not np.array_equal(windows[n], windows[n - 1])] == [8, 10, 11]
    (bag,) = scored.events.itertuples()
    assert abs(bag.start_seconds - 66) < 4 and bag.end_seconds > 105 and bag.x0 < 36 < bag.x1


def test_repeated_regions_lie_in_their_own_window_and_come_from_the_same_place(scored):
    regions = scored.regions()
    first, later = (regions[regions.window == number].reset_index(drop=True) for number in (0, 7))
    same = ["reference", "reference_start_seconds", "reference_end_seconds", "reference_x0", "cells", "les", "length"]
    assert len(first) and (later.start_frame - first.start_frame == 7 * 2 * WINDOW).all()
    pd.testing.assert_frame_equal(first[same], later[same])
    assert 0 < scored.ges_lower < scored.ges_upper == pytest.approx(np.asarray(scored.pes, np.float64).sum())


@pytest.mark.parametrize("windows", [1, 3])
def test_a_task_that_begins_within_a_stretch_gives_the_same(windows, scored, reference, night, tmp_path):
    with dask.config.set({"sbc.span-cells": windows * WINDOW * 14 * 16, "sbc.tile-cells": 1}):
        other = sbc.score({"night": night}, reference, tmp_path, source_fps=FPS)["night"]
    for name in "pes", "pieces", "irregularity":
        np.testing.assert_array_equal(getattr(other, name), getattr(scored, name))
    pd.testing.assert_frame_equal(other.regions(), scored.regions(), check_exact=True)


def test_what_still_cells_keep_across_windows_does_not_depend_on_the_tasks_at_any_rate(tmp_path, monkeypatch):
    searched, search = [], Composer.search
    monkeypatch.setattr(Composer, "search", lambda *given: searched.append(given[1]) or search(*given))
    clip = filmed(street(8, 150, wind=False)[:, :56, :64], 8, noise=1)
    clip[200:900:3, 30:33, 30:33] = clip[1203:1400:7, 40:43, 8:11] = 255  # lamps that blink
    reference = sbc.fit({"a": verge(1, 30, walker(4, y=36))}, tmp_path / "reference", source_fps=30)
    whole = sbc.score({"q": clip}, reference, tmp_path / "a", source_fps=30)
    with dask.config.set({"sbc.span-cells": 3 * WINDOW * 14 * 16, "sbc.tile-cells": 1}):
        apart = sbc.score({"q": clip}, reference, tmp_path / "b", source_fps=30)
    for name in "pes", "pieces", "irregularity":
        np.testing.assert_array_equal(getattr(apart["q"], name), getattr(whole["q"], name))
    pd.testing.assert_frame_equal(apart["q"].regions(), whole["q"].regions(), check_exact=True)
    assert 0 < whole["q"].ges_lower < whole["q"].ges_upper
    assert any(one.period and not one.is_still and one.period.steps.start < one.start for one in searched)


STRIPES = np.tile(np.uint8([30, 220]).repeat(4), 2)[:, None, None]


@pytest.mark.parametrize("looks", [(STRIPES, np.roll(STRIPES, 1, axis=0)), ((200, 20, 20), (20, 200, 20))])
def test_the_box_holds_a_change_that_leaves_the_mean_alone_and_little_else(looks, reference, monkeypatch):
    searched, search = [], Composer.search
    monkeypatch.setattr(Composer, "search", lambda *given: searched.append(given[1]) or search(*given))
    clip = verge(3, 6.4)
    clip[:40, 24:40, 32:48], clip[40:, 24:40, 32:48] = looks
    sbc.Detector(reference).predict(clip, source_fps=FPS)
    (window,) = searched
    box = np.zeros(window.cells.shape[1:3], np.bool_)
    box[window.box] = True
    assert box[6:10, 8:12].all() and not box[:, :3].any() and not box[0].any()


def test_a_pause_begins_a_new_stretch_for_any_task(reference, night, tmp_path):
    ticks = np.arange(600) + 3000 * (np.arange(600) >= 150)
    path = record(tmp_path / "paused.mkv", night[:600], ticks=ticks * 2.5)
    whole = sbc.score(path, reference, tmp_path / "whole")["paused.mkv"]
    with dask.config.set({"sbc.span-cells": 1}):
        apart = sbc.score(path, reference, tmp_path / "apart")["paused.mkv"]
    pes = np.asarray(whole.pes)
    np.testing.assert_array_equal(apart.pes, pes)
    assert [n for n in range(1, 8) if not np.array_equal(pes[n * WINDOW], pes[(n - 1) * WINDOW])] == [3]


@pytest.mark.parametrize(("name", "fps"), [("q.mp4", FPS), ("q.ts", FPS), ("slow.mp4", 0.8 * FPS)])
def test_frames_at_rest_are_skipped_and_that_changes_nothing(name, fps, reference, tmp_path, monkeypatch):
    clip = verge(7, 60, walker(44, y=36, speed=70))
    path, frames, read = synthetic.write_video(tmp_path / name, clip, fps, options={"crf": "12"}), Chunk.frames, []
    monkeypatch.setattr(Chunk, "frames", lambda *arguments: (read.append(1) or one for one in frames(*arguments)))
    skimmed, count = sbc.score(path, reference, tmp_path / "skimmed")[name], len(read)
    monkeypatch.setattr("dask_sbc.engine.grid.FrameBuffer", lambda read, numbers, *_: FrameBuffer(read, numbers))
    whole = sbc.score(path, reference, tmp_path / "whole")[name]
    assert count < 0.85 * (len(read) - count) and len(whole.events)
    for map_name in "pes", "pieces", "irregularity":
        np.testing.assert_array_equal(getattr(skimmed, map_name), getattr(whole, map_name))


@pytest.mark.parametrize("seed", range(20))
def test_a_frame_buffer_gives_any_frame_at_any_time(seed):
    rng = np.random.default_rng(seed)
    numbers = np.flatnonzero(rng.random(2000) < 0.9)
    certain, key_frames = rng.random((2, len(numbers))) < [[0.2], [0.05]]
    frames = FrameBuffer(lambda rows: iter(numbers[rows]), numbers, certain, key_frames)
    for row in np.flatnonzero(certain):
        assert frames[numbers[row]] == numbers[row]
        if rng.random() < 0.02:
            other = numbers[np.clip(row + rng.integers(-200, 200), 0, len(numbers) - 1)]
            assert frames[other] == other
        frames.drop_before(numbers[row] + rng.integers(-50, 5))


def test_a_stream_gives_the_same(scored, reference, night):
    events = map(dataclasses.asdict, list(sbc.Detector(reference).stream(iter(night), fps=FPS)))
    ended = pd.DataFrame(events).query("status == 'ended'").drop(columns="status")
    assert ended.to_numpy().tolist() == scored.events[ended.columns].to_numpy().tolist()


def test_a_change_too_slow_for_any_one_window_ends_the_repeats(reference, tmp_path):
    clip = verge(6, 51).astype(np.float32)
    clip[:, 24:40, 24:40] *= np.linspace(1, 0.8, len(clip), dtype=np.float32)[:, None, None, None]
    pes = np.asarray(sbc.score({"q": np.uint8(clip)}, reference, tmp_path, source_fps=FPS)["q"].pes)
    assert 2 <= len({pes[n * WINDOW].tobytes() for n in range(8)}) < 8
