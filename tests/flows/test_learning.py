"""A camera that is learned from days of unsorted footage, and goes on learning."""

import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.engine import camera_fit, fit
from dask_sbc.engine.executor import Executor
from dask_sbc.engine.fit import fit_reference
from dask_sbc.engine.options import FitOptions
from dask_sbc.engine.sources import hints_of, probe_arrays
from dask_sbc.imaging.resampling import resize
from dask_sbc.store.folder import Folder
from dask_sbc.store.info import describe
from dask_sbc.store.reclaim import reclaim
from dask_sbc.store.reference import FittedReference
from dask_sbc.store.reference_arrays import MemoryStore, ReferenceStore
from dask_sbc.store.writer import Writer
from tests.support import street, synthetic
from tests.support.inspected import run
from tests.support.receiver import Receiver
from tests.support.stores import content
from tests.support.yard import READING, TENT, VAN, day, days, name

pytestmark = pytest.mark.usefixtures("client")
WEEK = days(range(9)) | days([4], (TENT, 9, 15))


@pytest.fixture(scope="module")
def week(tmp_path_factory, session_client):
    with session_client.as_current():
        return sbc.fit(WEEK, tmp_path_factory.mktemp("week") / "ref", **READING)


@pytest.fixture
def reference(week, tmp_path):
    return shutil.copytree(week.url, tmp_path / "ref")


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_an_incident_in_the_reference_is_named_and_does_not_blind_it(week, tmp_path):
    assert list(week.outliers) == [name(4)]
    results = sbc.score(days([9, 10]) | days([11], (TENT, 10, 14)), week, tmp_path / "out", **READING)
    (event,) = results.events.itertuples()
    assert event.item == name(11) and event.x0 <= 22 <= event.x1 <= 48 and event.y1 <= 40
    assert (event.start_seconds / 3600, event.end_seconds / 3600) == pytest.approx((10, 14), abs=1)


def test_several_incidents_neither_hide_their_like_nor_others(tmp_path):
    def clip(seed, *things):
        return street.filmed(street.street(seed, 60, *things, wind=False), seed, noise=1)[::5]

    left, lying = street.Thing(8, 20, start=20, size=(12, 12)), street.Thing(10, 70, start=9, size=(8, 20), look=5)
    clips = {f"{n:02}": clip(n + 10) for n in range(11)} | {"03": clip(3, left), "08": clip(0, lying)}
    reference = sbc.fit(clips, tmp_path / "ref", source_fps=street.FPS / 5)
    assert {"03", "08"} <= set(reference.outliers)
    queries = {"left": clip(5, left), "lying": clip(6, lying), "quiet": clip(7)}
    summary = sbc.score(queries, reference, tmp_path / "out", source_fps=street.FPS / 5).summary
    assert summary.flagged.tolist() == [True, True, False] and summary.score[1] > 2 * reference.threshold


def test_a_short_reference_takes_no_pieces_from_a_learned_clip_that_adds_nothing_normal(tmp_path):
    def clip(seed, seconds, *things):
        return street.filmed(street.street(seed, seconds, *things), seed)

    reference = sbc.fit({str(n): clip(20 + n, 20) for n in range(2)}, tmp_path / "ref", source_fps=street.FPS)
    query = {"wrong way": clip(1, 10, street.walker(2, speed=-street.PACE))}
    before = sbc.score(query, reference, tmp_path / "before", source_fps=street.FPS, learn=True)["wrong way"]
    after = sbc.score(query, reference.url, tmp_path / "after", source_fps=street.FPS)["wrong way"]
    assert after.reference_state != before.reference_state
    assert set(after.regions().reference) == {"0", "1"}


def test_a_piece_that_shows_what_happened_once_is_not_kept_however_much_else_it_adds(tmp_path, monkeypatch):
    def clip(seed, seconds, *things):
        return street.filmed(street.street(seed, seconds, *things), seed)

    monkeypatch.setattr("dask_sbc.detection.folds._SHORT_UNITS", 0)
    monkeypatch.setattr("dask_sbc.engine.fit._LEAST_NOVELTY", -1)
    monkeypatch.setattr("dask_sbc.engine.fit._COVERED", 2)
    odd = clip(1, 10, street.walker(2, speed=-street.PACE, look=4)._replace(size=(20, 16)))
    clips = {"a": clip(20, 50), "b": odd, "c": clip(21, 50)}
    reference = sbc.fit(clips, tmp_path / "ref", source_fps=street.FPS)
    result = sbc.score({"again": odd}, reference, tmp_path / "out", source_fps=street.FPS)["again"]
    assert set(result.regions().reference) == {"a", "c"}
    assert len(list((tmp_path / "ref/shards").glob("*/done"))) == 1
    longer = sbc.fit({"d": clip(22, 10)}, reference.url, append=True, source_fps=street.FPS)
    assert "b" in longer.outliers  # so its held-out peaks were kept too


def test_a_day_that_is_learned_late_is_one_occasion_with_its_neighbour(reference, tmp_path):
    for clip in days([9], (VAN, 20, 24)), days([12]), days([11]), days([10], (VAN, 0, 4)):
        sbc.score(clip, reference, tmp_path / "out", learn=True, **READING)
    assert len(sbc.score(days([13], (VAN, 0, 24)), reference, tmp_path / "later", **READING).events)


def test_learned_items_keep_their_events_and_their_closest_footage_when_learn_is_left_out(reference, tmp_path, caplog):
    clips, out = days([9, 11], (VAN, 8, 16)) | days([10, 12]), tmp_path / "out"
    for one in sorted(clips):
        before = sbc.score({one: clips[one]}, reference, out, learn=True, **READING)
    after = sbc.score(clips, reference, out, threshold=12, **READING)
    assert after.summary.score.equals(before.summary.score) and after.summary.flagged.sum() == 2
    assert after.events.current.all()
    sbc.write_report(out)
    views = "".join(path.read_text() for path in (out / "report").glob("*.js"))
    assert '"searched":true' in views.replace(" ", "") and "Cannot search" not in views + caplog.text
    again = sbc.score(clips, reference, out, again=True, **READING)  # each van is held out, and has one other occasion
    assert again.summary.flagged.tolist() == [True, False, True, False]


def test_learned_footage_does_not_explain_itself(tmp_path):
    def clip(seed, *things):
        return street.filmed(street.street(seed, 8, *things), seed)

    reading = {"source_fps": street.FPS, "name_time": "%Y%m%d-%H", "time_zone": "UTC"}
    reference, days = sbc.fit({str(n): clip(n) for n in range(3)}, tmp_path / "ref", **reading).url, {}
    for number, things in enumerate([(), (street.Thing(30, 10, 12.0, 0, size=(18, 30), look=7),), ()], 1):
        days[f"2026030{number}-12"] = clip(10 + number, *things)
    first = sbc.score(days, reference, tmp_path / "out", learn=True, **reading).summary
    again = sbc.score(days, reference, tmp_path / "out", again=True, **reading).summary
    assert again.flagged.tolist() == first.flagged.tolist() == [False, True, False]
    assert again.score[1] == pytest.approx(first.score[1], rel=0.1)  # quiet days may fall, as they explain each other


def test_learned_footage_is_not_composed_from_other_files_of_its_day(tmp_path, monkeypatch):
    def clip(seed):
        return street.filmed(street.street(seed, 4), seed)

    monkeypatch.setattr(fit, "_choose_pieces", lambda *_: None)  # so that the composition keeps all
    reading = {"source_fps": street.FPS, "name_time": "%Y%m%d-%H", "time_zone": "UTC"}
    reference = sbc.fit({"first": clip(0)}, tmp_path / "ref", **reading).url
    clips = {"20260301-10": clip(1), "20260301-11": clip(1)[1:], "20260302-10": clip(1)[2:]}
    sbc.score(clips, reference, tmp_path / "out", learn=True, **reading)
    again = sbc.score(clips, reference, tmp_path / "out", again=True, **reading)
    assert {*again["20260301-10"].regions().reference} - {"first"} == {"20260302-10"}


def test_learning_says_once_that_it_has_made_a_camera_blind(reference, tmp_path, caplog):
    def rebuilt(number):
        rng, frames = np.random.default_rng(number), day(number)
        for frame in frames:
            y, x = rng.integers((34, 66))
            frame[y : y + 30, x : x + 30] = resize(rng.choice(np.uint8([0, 255]), (6, 6, 3)), (30, 30))
        return {name(number): frames}

    sbc.score(days([9]), reference, tmp_path / "out", learn=True, **READING)
    assert "blind" not in caplog.text
    for numbers in range(10, 18), [18]:
        sbc.score([*map(rebuilt, numbers)], reference, tmp_path / "out", learn=True, **READING)
    assert caplog.text.count("it is blind in") == 1


def test_a_project_that_has_learned_can_be_moved_piece_by_piece(tmp_path):
    def write(name, seed, *things):
        synthetic.write_video(tmp_path / name, street.filmed(street.street(seed, 6, *things), seed), street.FPS)

    write("normal/a.mp4", 0)
    sbc.fit(tmp_path / "normal", tmp_path / "refs/yard")
    for number in 1, 2:
        write(f"new/{number}.mp4", number, street.walker(0, y=8 * number))
        sbc.score(tmp_path / "new", tmp_path / "refs/yard", tmp_path / "out", learn=True)
    normal, new, refs = ((tmp_path / name).rename(tmp_path / f"{name}-moved") for name in ("normal", "new", "refs"))
    summary = sbc.score(new, refs / "yard", tmp_path / "out", learn=True, threshold=5).summary
    assert {*summary.threshold} == {5} and {*summary.reference} == {str(refs / "yard")}
    assert sbc.fit(normal, refs / "yard").items == ["a.mp4", "1.mp4", "2.mp4"]
    assert all("-moved/" in item.source.url for item in FittedReference.read(Folder.at(refs / "yard")).contents.items)
    page = Path(sbc.write_report(tmp_path / "out")).read_text()
    views = "".join(path.read_text() for path in (tmp_path / "out/report").glob("*.js"))
    assert '"acceptable":true' in page.replace(" ", "") and "Cannot" not in views
    assert run("reclaim", refs)[0] == 0
    with pytest.raises(sbc.SbcError, match=r"such as .*/yard"):
        describe(str(refs))


def test_a_lens_that_was_covered_twice_is_still_a_fault_and_makes_no_view(reference, tmp_path):
    def covered(number):
        clip = day(number)
        clip[20:23] = np.random.default_rng(number).normal(12, 3, clip[20:23].shape).clip(0)
        return {name(number): clip}

    def views():
        fitted = FittedReference.read(Folder.at(reference))
        return len(ReferenceStore(fitted.state.folder).channel_states(fitted.state.key)["scene"].parameters["views"])

    before = views()
    for learned in covered(9), days([10, 11]), covered(12):
        sbc.score(learned, reference, tmp_path / "out", learn=True, **READING)
    assert sbc.score(covered(13), reference, tmp_path / "after", **READING).events.fault.tolist() == ["covered"]
    assert views() == before


def test_footage_of_another_aspect_is_watched_as_closely(week, tmp_path):
    squeezed = days([9]) | days([11], (TENT, 10, 14))
    squeezed = {name: np.array([resize(frame, (64, 72)) for frame in clip]) for name, clip in squeezed.items()}
    (event,) = sbc.score(squeezed, week, tmp_path / "out", **READING).events.itertuples()
    assert (event.item, event.fault) == (name(11), "") and event.x0 <= 16 <= event.x1 <= 40


def test_a_little_appended_footage_makes_a_lasting_change_normal_for_good(reference, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("dask_sbc.detection.folds.MAX_FOLDS", 16)
    sbc.score(days(range(9, 15)), reference, tmp_path / "out", learn=True, **READING)
    with caplog.at_level(logging.INFO, "dask_sbc"):
        sbc.fit(days([14]), reference, append=True, **READING)
    assert "skips 1 source that it holds already" in caplog.text
    for appended in days([15], (VAN, 0, 24)), days([16]):
        sbc.fit(appended, reference, append=True, **READING)
    after = sbc.score(days([17], (VAN, 0, 24)) | days([18], (TENT, 10, 14)), reference, tmp_path / "after", **READING)
    assert after.summary.flagged.tolist() == [False, True]


def test_one_covering_in_a_little_appended_footage_hides_no_later_one(tmp_path, monkeypatch):
    def covered(seed, seconds):
        clip = street.street(seed, seconds)
        clip[4 * street.FPS : 13 * street.FPS] = 20
        return street.filmed(clip, seed)

    sbc.fit({"first": street.filmed(street.street(1, 20), 1)}, tmp_path / "ref", source_fps=street.FPS)
    monkeypatch.setattr("dask_sbc.detection.folds._SHORT_UNITS", 0)
    monkeypatch.setattr("dask_sbc.detection.folds._FITTED_FOLDS", 4)  # folds as long as a long reference has
    reference = sbc.fit({"more": covered(2, 42)}, tmp_path / "ref", append=True, source_fps=street.FPS)
    assert sbc.Detector(reference).predict(covered(3, 14)).events.fault.tolist() == ["covered"]


def test_a_copy_of_a_recording_is_no_second_occasion(week, tmp_path):
    twice = sbc.fit(WEEK | {f"backup/{name(4)}": WEEK[name(4)]}, tmp_path / "ref", **READING)
    assert len(twice.items) == 10 and list(twice.outliers) == [name(4)]
    results = sbc.score(days([11], (TENT, 10, 14)), twice, tmp_path / "out", **READING)
    assert results[name(11)].score > 2 * week.threshold


def test_numbered_files_of_one_length_are_no_copies(tmp_path):
    clips = [street.filmed(street.street(seed, 4), seed) for seed in (1, 2)]
    videos = [synthetic.write_video(tmp_path / f"{n}.mp4", clip, street.FPS) for n, clip in enumerate(clips)]
    sbc.fit([video.rename(tmp_path / f"cam.00{n}") for n, video in enumerate(videos)], tmp_path / "ref")
    state, contents, _ = FittedReference.read(Folder.at(tmp_path / "ref"))
    learned = ReferenceStore(state.folder).channel_states(state.key)["scene"].parameters["steps"]
    assert not contents.twins(0) and learned.sum() == 2 * contents.member(0).grid[0]


@pytest.mark.parametrize("bound", [np.int64(10**6), None])
def test_a_bound_that_cannot_be_kept_is_warned_of(bound, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(sys.modules[sbc.fit.__module__], "DEFAULT_MAX_SIZE", 10**9 if bound else 10**6)
    sbc.fit(days(range(7)), tmp_path / "ref", max_size=bound, **READING)
    assert "over its bound" in caplog.text


def test_a_mistyped_reference_is_named_and_not_to_be_overwritten(tmp_path):
    with pytest.raises(sbc.SbcError, match="gat: is no fitted reference") as raised:
        sbc.score(days([1]), tmp_path / "gat", tmp_path / "out", learn=True, **READING)
    assert "overwrite" not in str(raised.value)


def test_what_fit_says_it_would_catch_is_caught(week, tmp_path):
    said = " ".join(map(str, describe(week.url).values()))
    share = int(said.split("a square that stays is found from ")[1].split("%")[0]) / 100
    side, clips = round(64 * share), {}
    for number, x in enumerate([8, 30, 52, 74]):
        clips[name(20 + number)] = clip = day(20 + number)
        clip[20:30, 16 : 16 + side, x : x + side] = clip[20:30, 16 : 16 + side, x : x + side].mean() / 2
    assert share < 0.2 and sbc.score(clips, week, tmp_path / "out", **READING).summary.flagged.sum() >= 2


def test_a_lasting_change_is_one_event_across_files_until_it_is_learned(reference, tmp_path):
    with Receiver() as receiver:
        for number in range(9, 15):
            clip = days([number], (VAN, 12 * (number == 9), 24))
            results = sbc.score(clip, reference, tmp_path / "out", learn=True, notify=receiver.url, **READING)
    assert results.summary.flagged.tolist() == [True] * 3 + [False] * 3
    (event,) = results.events.itertuples()
    assert receiver.ids == [event.id] and event.item == name(9) and event.end_seconds > 2.9 * 86400
    assert (
        sbc.score(days([15], (TENT, 10, 14), (VAN, 0, 24)), reference, tmp_path / "other", **READING).events.x1.max()
        < 48
    )


def test_a_long_rest_is_held_out_by_a_sample_and_what_happens_in_it_is_named(tmp_path, monkeypatch):
    def empty(seed, *things):
        return street.filmed(street.street(seed, 52, *things, wind=False)[:, :32, :48], seed, noise=1)[::4]

    visit = empty(1, street.Thing(4, 8, 2.0, 20, 36, (14, 10)))
    clip, read, hold_out = np.concatenate([*[empty(0)] * 70, visit, *[empty(2)] * 30]), [], camera_fit._hold_out
    monkeypatch.setattr("dask_sbc.detection.folds._FITTED_FOLDS", 5)
    monkeypatch.setattr(camera_fit, "_hold_out", lambda span, *rest: read.append(span) or hold_out(span, *rest))
    probed = probe_arrays({"day": clip}, hints_of(source_fps=street.FPS / 4))
    contents, manifest = fit_reference(probed, FitOptions().settings_for(probed), Executor(), MemoryStore(), rate=0.02)
    assert sum(len(span.steps) for span in read) < 0.1 * contents.steps
    assert sum(block.steps for block in manifest.combined) == contents.steps
    # The steps that are skipped after the visit repeat the rest, and not the visit.
    high = [one for one in manifest.rare if one.peak > manifest.rare[0].peak / 2]
    seconds = contents.settings.step_seconds * np.array([(one.start, one.start + one.steps) for one in high])
    assert high and (abs(seconds - (70 * 52 + 28)) < 20).all()


def test_what_is_no_longer_seen_fades(reference, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sbc.detection.folds.MAX_FOLDS", 6)
    flagged = []
    for learned in days(range(9, 13), (VAN, 9, 15)), days(range(13, 19)):
        sbc.score(learned, reference, tmp_path / "out", learn=True, **READING)
        again = sbc.score(days([30], (VAN, 9, 15)), reference, tmp_path / "probe", **READING)
        flagged.append(again[name(30)].flagged)
    assert flagged == [False, True]


def test_a_rerun_learns_nothing_twice_and_finishes_what_a_kill_left(reference, tmp_path, monkeypatch):
    twin, clips, commit = shutil.copytree(reference, tmp_path / "twin"), tmp_path / "clips", Writer.commit
    for number in 9, 10:
        np.save(clips.mkdir(exist_ok=True) or clips / name(number), day(number))

    def dying(writer):
        if writer.folder == Folder.at(reference):
            raise KeyboardInterrupt
        commit(writer)

    def learn(reference, output):
        sbc.score(sorted(clips.iterdir()), reference, tmp_path / output, learn=True, **READING)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writer, "commit", dying)
        learn(reference, "out")
    for _ in range(2):
        learn(reference, "out")
    learn(twin, "twin_out")
    for store in reference, twin:
        reclaim(Folder.at(store))
    assert content(reference) == content(twin) and describe(reference)["items"] == describe(twin)["items"]
    assert str(describe(reference)["items"]).startswith("11")


def test_a_reference_grows_with_novelty_and_keeps_its_bound(tmp_path):
    files = [tmp_path / f"{name(number)}.npy" for number in range(15)]
    for number, file in enumerate(files):
        np.save(file, day(number))
    for count in 7, 15:
        bounded = sbc.fit(files[:count], tmp_path / str(count), max_size="3MB", **READING)
    assert size_of(tmp_path / "15") < min(3e6, 1.5 * size_of(tmp_path / "7"))
    assert sbc.score(days([40], (TENT, 10, 14)), bounded, tmp_path / "out", **READING)[name(40)].flagged


def test_the_archive_commands_search_all_footage_of_a_bounded_reference(tmp_path, caplog):
    clips = [synthetic.write_video(tmp_path / f"in/{n}.mp4", synthetic.clip(n, 100, 32, 48)) for n in range(4)]
    reference = sbc.fit(tmp_path / "in", tmp_path / "ref", max_size="1MB")
    with caplog.at_level(logging.WARNING):
        ranks = sbc.rank(tmp_path / "in", reference, top=1)
    assert ranks["query"].tolist() == ranks.reference.tolist() and "keeps only part of its frames" in caplog.text
    clips[0].unlink()
    with pytest.raises(sbc.SbcError, match="--max-size none"):
        sbc.rank(clips[1], reference)


def test_one_black_or_turned_frame_of_a_time_lapse_is_a_fault(week, tmp_path):
    clip = day(9)
    clip[20], clip[30] = 0, clip[30, ::-1, ::-1]
    events = sbc.score({name(9): clip}, week, tmp_path / "out", **READING).events
    assert events[["fault", "start_frame", "end_frame"]].to_numpy().tolist() == [["covered", 20, 20], ["moved", 30, 30]]


def test_a_walker_at_an_hour_when_the_lane_is_always_empty_is_an_event(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sbc.detection.channels.hour._WATCHED_SECONDS", 5)

    def clip(seed, walkers):
        with monkeypatch.context() as patch:
            if not walkers:
                patch.setattr(street, "walkers", lambda *_: [])
            return street.filmed(street.street(seed, 8), seed)

    reading = {"source_fps": street.FPS, "name_time": "%Y%m%d-%H", "time_zone": "UTC"}
    hours = {f"20260301-{hour:02}": clip(hour, hour > 10) for hour in (1, 2, 3, 4, 5, 11, 12, 13)}
    reference = sbc.fit(hours, tmp_path / "ref", **reading)
    queries = {"20260302-03": clip(20, True), "20260302-12": clip(20, True), "20260302-20": clip(20, True)}
    events = sbc.score(queries | {"20260303-03": clip(21, False)}, reference, tmp_path / "out", **reading).events
    assert {*zip(events["item"], events.kind, strict=True)} == {("20260302-03", "hour")}


def test_a_camera_that_is_nearly_always_empty_learns_its_few_walkers(tmp_path, monkeypatch):
    """The limits are lowered so that half an hour is as thinly sampled, and its lane as little used, as days are."""
    monkeypatch.setattr(camera_fit, "enough_steps", lambda *_: 1200)
    monkeypatch.setattr("dask_sbc.detection.channels.place._MIN_SHARE", 0.01)
    monkeypatch.setattr(street, "walkers", lambda *_: [])
    windows, sample = [], fit.sample_windows
    monkeypatch.setattr(fit, "sample_windows", lambda *given: windows.extend(found := sample(*given)) or found)

    def clip(seed, *things):
        return street.filmed(street.street(seed, 10, *things, wind=False), seed, noise=1)[::4]

    rest = np.tile(clip(0), (9, 1, 1, 1))
    clips = {f"{n:02}-rest": np.roll(rest, n, axis=0) for n in range(21)}
    clips |= {f"{n:02}-walker": clip(n, street.walker(0, look=2 * n)) for n in range(1, 21, 3)}
    reference = sbc.fit(clips, tmp_path / "ref", source_fps=street.FPS / 4)
    assert sum("walker" in reference.items[item] for item, *_ in windows) >= len(windows) / 4
    queries = {"lane": clip(30, street.walker(0, look=30)), "lawn": clip(31, street.walker(0, y=8, look=30))}
    events = sbc.score(queries, reference, tmp_path / "out", source_fps=street.FPS / 4).events
    assert events[["item", "kind"]].to_numpy().tolist() == [["lawn", "place"]]
    assert 0.3 < FittedReference.read(Folder(reference.url)).manifest.empty_share < 1


def test_fit_warns_of_names_that_hold_no_time(tmp_path, caplog):
    reference = sbc.fit({"monday": day(0)}, tmp_path / "ref", **READING)
    assert reference.items == ["monday"]
    assert "--name-time gives no clear time for 1 name, such as monday" in caplog.text
