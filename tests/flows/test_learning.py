"""A camera that is learned from days of unsorted footage, and goes on learning."""

import logging
import shutil
import sys
from functools import partial

import numpy as np
import pytest

import dask_sbc as sbc
from dask_sbc.imaging.resampling import resize
from dask_sbc.store.folder import Folder
from dask_sbc.store.info import describe
from dask_sbc.store.reclaim import reclaim
from dask_sbc.store.reference import FittedReference
from dask_sbc.store.reference_arrays import ReferenceStore
from dask_sbc.store.writer import Writer
from tests.support import synthetic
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


def test_an_incident_that_lasts_through_a_ninth_of_the_footage_is_one_occasion(tmp_path):
    clips = WEEK | days([4], (TENT, 6, 24)) | days([5], (TENT, 0, 6))
    reference = sbc.fit(clips, tmp_path / "ref", **READING)
    results = sbc.score(days([10]) | days([11], (TENT, 10, 14)), reference, tmp_path / "out", **READING)
    assert results.summary.flagged.tolist() == [False, True] and name(4) in reference.outliers


def test_clock_times_are_not_silently_left_out_of_a_fit(reference, tmp_path):
    undated = {"source_fps": READING["source_fps"]}
    with pytest.raises(sbc.SbcError, match="other settings"):
        sbc.fit(WEEK, reference, **READING | {"time_zone": "Asia/Tokyo"})
    sbc.fit(days([0]), tmp_path / "undated", **undated)
    with pytest.raises(sbc.SbcError, match="other settings"):
        sbc.fit(days([0]), tmp_path / "undated", **READING)
    assert sbc.fit(WEEK, reference, **undated).state == sbc.fit(WEEK, reference, **READING).state
    twin = shutil.copytree(reference, tmp_path / "twin")
    left_out = sbc.fit(days([9]), reference, append=True, **undated)
    assert left_out.state == sbc.fit(days([9]), twin, append=True, **READING).state
    assert sbc.score(days([10]), reference, tmp_path / "out", **undated).summary.start_time[0].startswith("2026-03-11")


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


def test_learning_says_once_that_it_has_made_a_camera_blind(reference, tmp_path, caplog):
    def rebuilt(number):
        rng, frames = np.random.default_rng(number), day(number)
        for frame in frames:
            y, x = rng.integers((34, 66))
            frame[y : y + 30, x : x + 30] = resize(rng.choice(np.uint8([0, 255]), (6, 6, 3)), (30, 30))
        return {name(number): frames}

    sbc.score(days([7, 8]), reference, tmp_path / "out", learn=True, **READING)
    assert "it is blind in" not in caplog.text
    for numbers in range(9, 15), [15]:
        sbc.score([*map(rebuilt, numbers)], reference, tmp_path / "out", learn=True, **READING)
    assert caplog.text.count("it is blind in") == 1


def test_a_restless_part_of_the_picture_does_not_dull_appearance_in_the_calm_part(tmp_path):
    def site(number, *things):
        rng, frames = np.random.default_rng(number), day(number, *things)
        for frame in frames:
            y, x = rng.integers((8, 8))
            frame[30 + y :, 56 + x :][:26, :32] = resize(rng.choice(np.uint8([0, 255]), (6, 6, 3)), (26, 32))
        return {name(number): frames}

    reference = sbc.fit([*map(site, range(7))], tmp_path / "ref", **READING)
    crate = np.s_[8:20, 12:24], 10, 14
    (event,) = sbc.score(
        [site(8), site(9), site(10, crate)], reference, tmp_path / "out", **READING
    ).events.itertuples()
    assert (event.item, event.kind) == (name(10), "appearance") and event.x1 < 48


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
    assert FittedReference.read(Folder.at(reference)).manifest.fusion.fault_limits == (1, 1, 1, 1)


def tampered(number, change, frames=np.s_[20:28]):
    clip = day(number)
    clip[frames] = change(clip[frames])
    return {name(number): clip}


def knocked(frames):
    return np.roll(frames, 9, axis=2)


def turned_away(frames):
    return frames[:, ::-1, ::-1]


@pytest.mark.parametrize(
    ("past", "change", "faults"),
    [
        ({9: knocked}, knocked, ["moved"]),
        ({9: partial(np.flip, axis=1), 12: partial(np.flip, axis=2)}, turned_away, ["moved"]),
        (dict.fromkeys(range(9, 15), knocked), turned_away, ["moved"]),
        (dict.fromkeys(range(9, 15), knocked), knocked, []),
    ],
)
def test_tampering_is_a_fault_unless_the_same_is_routine(past, change, faults, reference, tmp_path):
    for number in range(9, 15):
        footage = tampered(number, past[number]) if number in past else days([number])
        sbc.score(footage, reference, tmp_path / "out", learn=True, **READING)
    events = sbc.score(tampered(15, change), reference, tmp_path / "after", **READING).events
    assert [fault for fault in events.fault if fault] == faults


def test_a_new_aim_is_learned_after_any_number_of_covers(reference, tmp_path):
    def covered(frames):
        return [frame[np.random.default_rng(n // 2).permutation(64)] for n, frame in enumerate(frames)]

    for footage in tampered(9, covered, np.s_[16:32]), days(range(10, 13)):
        sbc.score(footage, reference, tmp_path / "out", learn=True, **READING)
    for number in range(13, 18):
        sbc.score(tampered(number, turned_away, np.s_[:]), reference, tmp_path / "out", learn=True, **READING)
    queries = days([22]) | days([23], (TENT, 10, 14)) | tampered(24, partial(np.flip, axis=1))
    queries = {key: turned_away(clip) for key, clip in queries.items()} | days([25])
    events = sbc.score(queries, reference, tmp_path / "after", **READING).events
    assert events[["item", "fault"]].to_numpy().tolist() == [[name(23), ""], [name(24), "moved"]]


def test_a_learned_aim_hides_no_further_knock(reference, tmp_path):
    for number in range(9, 15):
        sbc.score(tampered(number, knocked, np.s_[:]), reference, tmp_path / "out", learn=True, **READING)
    clip = knocked(day(15))
    clip[20:28] = knocked(clip[20:28])
    events = sbc.score({name(15): clip}, reference, tmp_path / "after", **READING).events
    assert events[["fault", "start_frame", "end_frame"]].to_numpy().tolist() == [["moved", 20, 27]]


def test_long_dark_nights_hide_no_tampering_by_day(tmp_path):
    def with_nights(clips):
        for seed, clip in enumerate(clips.values()):
            for night in clip[:16], clip[32:]:
                night[:] = np.random.default_rng([seed, night.sum()]).normal(5, 3, night.shape).clip(0)
        return clips

    reference = sbc.fit(with_nights(days(range(4))), tmp_path / "ref", **READING)
    queries = with_nights(days([9]) | tampered(10, knocked) | tampered(11, turned_away))
    events = sbc.score(queries, reference, tmp_path / "out", **READING).events.query("fault != ''")
    assert events[["item", "fault"]].to_numpy().tolist() == [[name(10), "moved"], [name(11), "moved"]]


def test_a_camera_that_looks_at_ever_other_scenes_has_no_fault(tmp_path):
    def elsewhere(number):
        rows = np.random.default_rng(number).permutation(64)
        return tampered(number, lambda frames: frames[:, rows], np.s_[20:23])

    reference = sbc.fit(
        {key: clip for n in range(9) for key, clip in elsewhere(n).items()}, tmp_path / "ref", **READING
    )
    assert not any(sbc.score(elsewhere(9), reference, tmp_path / "out", **READING).events.fault)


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


def test_footage_of_an_earlier_view_is_neither_announced_nor_learned_after_a_new_fit(reference, tmp_path, caplog):
    def turned(numbers):
        return {name: clip[:, ::-1, ::-1] for name, clip in days(numbers).items()}

    with Receiver() as receiver:
        sbc.score(days([9, 10]), reference, tmp_path / "out", notify=receiver.url, **READING)
        sbc.fit(turned(range(11, 15)), reference, overwrite=True, source_fps=READING["source_fps"])
        results = sbc.score(days([10]), reference, tmp_path / "out", notify=receiver.url, **READING)
    assert "loses its --name-time" in caplog.text
    assert set(results.events.fault) == {"moved"} and receiver.ids == []
    sbc.score(days([9, 10]) | turned([15]), reference, tmp_path / "out", learn=True, **READING)
    assert FittedReference.read(Folder.at(reference)).contents.names() == list(map(name, range(11, 16)))


def test_a_copy_of_a_recording_is_no_second_occasion(week, tmp_path):
    twice = sbc.fit(WEEK | {f"backup/{name(4)}": WEEK[name(4)]}, tmp_path / "ref", **READING)
    assert len(twice.items) == 10 and list(twice.outliers) == [name(4)]
    results = sbc.score(days([11], (TENT, 10, 14)), twice, tmp_path / "out", **READING)
    assert results[name(11)].score > 2 * week.threshold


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


def test_what_is_no_longer_seen_fades(reference, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sbc.detection.folds.MAX_FOLDS", 6)
    flagged = []
    for learned in days(range(9, 13), (VAN, 9, 15)), days(range(13, 19)):
        sbc.score(learned, reference, tmp_path / "out", learn=True, **READING)
        again = sbc.score(days([30], (VAN, 9, 15)), reference, tmp_path / "probe", **READING)
        flagged.append(again[name(30)].flagged)
    assert flagged == [False, True]


@pytest.mark.parametrize(("change", "faults"), [(np.copy, ["moved"]), (knocked, [])])
def test_another_scene_is_no_fault_of_a_camera_that_moves_in_a_short_reference(change, faults, tmp_path):
    reference = sbc.fit(tampered(0, change), tmp_path / "ref", **READING)
    events = sbc.score(tampered(1, turned_away), reference, tmp_path / "out", **READING).events
    assert [fault for fault in events.fault if fault] == faults


def test_learning_goes_on_after_the_clock_is_set_far_back(reference, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sbc.detection.folds.MAX_FOLDS", 6)
    sbc.score(days(range(9, 15)), reference, tmp_path / "out", learn=True, **READING)
    for number in range(15, 20):
        reset = {name(number - 9000): day(number, (VAN, 9, 15))}
        sbc.score(reset, reference, tmp_path / "out", learn=True, **READING)
    assert sbc.score(days([30], (VAN, 9, 15)), reference, tmp_path / "probe", **READING).events.empty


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


def test_fit_warns_of_names_that_hold_no_time(tmp_path, caplog):
    reference = sbc.fit({"monday": day(0)}, tmp_path / "ref", **READING)
    assert reference.items == ["monday"]
    assert "--name-time gives no clear time for 1 name, such as monday" in caplog.text
