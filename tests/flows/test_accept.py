"""`accept` makes one thing normal at one place, and nothing else."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import dask
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

import dask_sbc as sbc
from dask_sbc.cli.main import main
from dask_sbc.detection.suppression import SuppressionMask
from dask_sbc.store.folder import Folder
from dask_sbc.store.reclaim import reclaim
from dask_sbc.store.reference import FittedReference
from dask_sbc.store.writer import writing
from tests.support import synthetic
from tests.support.parts import HOLE, STUD, good_parts, part
from tests.support.processes import wait_until
from tests.support.street import FPS, PACE, Thing, filmed, street, walker

THINGS = {
    "bag": Thing(30, 30, start=2, size=(10, 10)),
    "bag elsewhere": Thing(8, 60, start=2, size=(10, 10)),
    "runner": walker(4, speed=3 * PACE),
    "cart": walker(4, speed=4.5 * PACE, look=5)._replace(size=(16, 22)),
    "trespasser": walker(2, y=8),
}


@cache
def clip(name, seed=2, later=0.0, light=1.0):
    thing = THINGS[name]
    return filmed(light * street(seed, 14, thing._replace(start=thing.start + later)), seed)


@pytest.fixture(scope="module")
def camera(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("camera")
    with session_client.as_current():
        sbc.fit({"normal": filmed(street(1, 30), 1)}, folder / "ref", source_fps=FPS)
        sbc.score({name: clip(name) for name in THINGS}, folder / "ref", folder / "results", source_fps=FPS)
    return folder


@pytest.mark.parametrize("name", ["bag", "runner", "trespasser"])
def test_an_accepted_event_does_not_recur_and_the_others_do(name, camera, client):
    results, before = sbc.open_results(camera / "results"), sbc.Detector(camera / "ref")
    (event_id,) = results[name].events.id
    reference = sbc.accept(results, event_id, reference=camera / "ref")
    detector = pickle.loads(pickle.dumps(sbc.Detector(camera / "ref")))
    try:
        assert reference.accepted == [event_id] and detector.threshold == before.threshold
        assert pd.read_csv(camera / "results/events.csv").query("accepted").id.tolist() == [event_id]
        another_day = {other: clip(other, seed=3, later=0.7, light=0.8) for other in THINGS}
        assert {other for other, frames in another_day.items() if detector.predict(frames).events.empty} == {name}
    finally:
        undone = sbc.accept(results, [event_id], reference=reference, undo=True)
    assert not undone.accepted and not pd.read_csv(camera / "results/events.csv").accepted.any()
    np.testing.assert_array_equal(*(d.predict(clip(name)).irregularity for d in (before, sbc.Detector(undone))))


@pytest.mark.parametrize("pace", [1, 2])
def test_accepting_a_path_hides_nobody_who_is_twice_as_fast_on_it(pace, camera, tmp_path, client):
    def on_lawn(seed, times):
        return filmed(street(seed, 14, walker(3, y=6, speed=times * PACE)), seed)

    reference = shutil.copytree(camera / "ref", tmp_path / "ref")
    results = sbc.score({"usual": on_lawn(2, pace)}, reference, tmp_path / "out", source_fps=FPS)
    detector = sbc.Detector(sbc.accept(results, results.events.id, reference=reference))
    assert [detector.predict(on_lawn(3, times * pace)).events.kind.tolist() for times in (1, 2)] == [[], ["speed"]]


@pytest.mark.parametrize("name", ["cart", "trespasser"])
def test_an_acceptance_holds_when_the_event_and_its_repetitions_are_learned(name, camera, tmp_path, client):
    reference, out = shutil.copytree(camera / "ref", tmp_path / "ref"), tmp_path / "out"

    def learn(seed, *how):
        video = synthetic.write_video(tmp_path / f"{seed}.mp4", clip(name, seed, *how), FPS)
        return sbc.score(video, reference, out, learn=True).events.id.tolist()

    sbc.accept(out, events := learn(2), reference=reference)
    assert len(events) == 1 and learn(3, 0.7, 0.8) == learn(5, 1.1, 0.9) == events
    detector = sbc.Detector(reference)
    assert {other for other in THINGS if detector.predict(clip(other, 6, 0.5)).events.empty} == {name}


@pytest.mark.parametrize("seed", [200, 500])
def test_an_accepted_runner_stays_quiet_while_his_speed_is_half_learned(seed, tmp_path, client):
    def record(name, seed, seconds, *things):
        return synthetic.write_video(tmp_path / f"{name}.mp4", filmed(street(seed, seconds, *things), seed), FPS)

    def day(number, pace=3):
        things = walker(0.5 + number / 10, speed=pace * PACE), walker(7, y=8 if number < 3 else 44)
        return record(f"2026030{number + 1}-120000", seed + 10 + number, 14, *things)

    reference, out, learned = tmp_path / "ref", tmp_path / "out", [day(number) for number in range(3)]
    sbc.fit(record("normal", seed + 1, 24), reference, name_time="%Y%m%d-%H%M%S", time_zone="UTC")
    sbc.accept(out, sbc.score(learned[0], reference, out).events.query("kind == 'speed'").id, reference=reference)
    sbc.score(learned, reference, out, learn=True)
    later = sbc.score([day(3), day(5), day(6, pace=6)], reference, tmp_path / "later")
    assert ["speed" in set(one.events.kind) for one in later.values()] == [False, False, True]


def test_what_is_too_faint_for_an_events_box_is_accepted_with_it(camera, tmp_path, client):
    frames = filmed(street(2, 14, THINGS["trespasser"], Thing(20, 20, start=2, size=(10, 90), look=4)), 2)
    reference = shutil.copytree(camera / "ref", tmp_path / "ref")
    results = sbc.score({"beside a plank": frames}, reference, tmp_path / "out", source_fps=FPS)
    assert sbc.Detector(sbc.accept(results, results.events.id, reference=reference)).predict(frames).events.empty


@pytest.mark.parametrize(("is_explained", "is_hidden"), [(slice(0, 7), False), (slice(5, 12), True)])
def test_a_thing_stays_if_the_accepted_event_does_not_explain_its_strongest_moment(is_explained, is_hidden):
    irregularity, causes = np.zeros((12, 8, 8), np.float32), np.zeros((12, 8, 8), np.int64)
    irregularity[:, 4, 4], causes[is_explained] = np.arange(20, 32), 1
    peaks = np.full((1, 8, 8), 31)
    mask = SuppressionMask(causes, ["composition"], np.ones((8, 8), bool), peaks, 0 * peaks, np.zeros(0), 5.0)
    assert mask.apply(irregularity, None, None)[0].any() != is_hidden


def test_accept_waits_for_the_learning_that_is_under_way(camera, tmp_path, client):
    reference, out = shutil.copytree(camera / "ref", tmp_path / "ref"), tmp_path / "out"
    video = synthetic.write_video(tmp_path / "bag.mp4", clip("bag"), FPS)
    events = sbc.score(video, reference, out).events.id.tolist()

    def learn():
        with client.as_current():
            sbc.score(video, reference, out, learn=True)

    with ThreadPoolExecutor(1) as thread:
        learning = thread.submit(learn)
        wait_until(lambda: any(reference.glob("leases/*")))
        assert sbc.accept(out, events, reference=reference).accepted == events
        learning.result()


def test_an_undo_withdraws_no_event_of_footage_that_was_learned_meanwhile(camera, tmp_path, client):
    reference, out = shutil.copytree(camera / "ref", tmp_path / "ref"), tmp_path / "out"
    videos = [synthetic.write_video(tmp_path / f"{n}.mp4", clip("bag", n), FPS) for n in (2, 3)]
    runner = sbc.score({"runner": clip("runner")}, reference, out, source_fps=FPS).events.id
    sbc.accept(out, runner, reference=reference)
    before = sbc.score(videos, reference, out, learn=True).events.id.tolist()
    sbc.accept(out, runner, reference=reference, undo=True)
    after = sbc.open_results(out)
    assert after.summary.flagged.all() and after.events.query("current").id.tolist() == before


def test_an_acceptance_tells_two_speeds_apart_when_the_tails_have_changed(camera, tmp_path, client):
    reference = shutil.copytree(camera / "ref", tmp_path / "ref")
    results = sbc.score({"cart": clip("cart")}, reference, tmp_path / "out", source_fps=FPS)
    sbc.accept(results, results.events.id, reference=reference)
    folder = Folder.at(reference)
    with writing(folder, FittedReference.read(folder).manifest) as writer:  # as weeks of calm footage do
        fusion = writer.manifest.fusion
        tails = tuple(tail._replace(scale=tail.scale / 1.6) for tail in fusion.tails)
        writer.manifest.fusion = replace(fusion, tails=tails)
        writer.commit()
    detector = sbc.Detector(reference)
    assert ["speed" in set(detector.predict(clip(name, 3)).events.kind) for name in ("cart", "runner")] == [False, True]


def test_an_acceptance_outlasts_a_fall_of_the_threshold(camera, tmp_path, client):
    reference, scratched = sbc.fit(good_parts(60), tmp_path / "parts"), {"scratched": part(500, scratch=True)}
    sbc.accept(results := sbc.score(scratched, reference, tmp_path / "a"), results.events.id, reference=reference)
    assert sbc.score(scratched, reference.url, tmp_path / "b", threshold=0.75 * reference.threshold).events.empty

    reference, lawn = shutil.copytree(camera / "ref", tmp_path / "ref"), {"lawn": clip("trespasser")}
    results = sbc.score(lawn, reference, tmp_path / "c", threshold=60, source_fps=FPS)
    sbc.accept(results, results.events.id, reference=reference)
    assert sbc.Detector(reference).predict(clip("trespasser", 3, 0.7)).events.empty


def test_an_event_that_goes_on_in_the_next_file_is_accepted_whole_and_stays_one(camera, tmp_path, client):
    whole, reference = clip("trespasser"), shutil.copytree(camera / "ref", tmp_path / "ref")
    parts = {"20260301-120000": whole[: 6 * FPS], "20260301-120006": whole[6 * FPS :]}
    clock = {"source_fps": FPS, "name_time": "%Y%m%d-%H%M%S", "time_zone": "UTC"}
    (event,) = sbc.score(parts, reference, tmp_path / "out", **clock).events.id
    assert [event in path for path in sbc.export(tmp_path / "out", tmp_path / "evidence").path] == [True] * 2
    assert sbc.accept(tmp_path / "out", event, reference=reference).accepted == [event]
    events = sbc.score(parts, reference, tmp_path / "out", **clock).events
    assert events[["id", "accepted", "current"]].to_numpy().tolist() == [[event, True, False]]
    assert not sbc.accept(tmp_path / "out", event, reference=reference, undo=True).accepted
    results = sbc.open_results(tmp_path / "out")
    assert results.events.id.tolist() == [event] and not any(one.events.accepted.any() for one in results.values())
    assert results.summary.flagged.all()

    sbc.accept(results, event, reference=reference)
    sbc.forget(tmp_path / "out", "20260301-120000")
    (rest,) = sbc.score({"20260301-120006": whole[6 * FPS :]}, reference, tmp_path / "out", **clock).events.id
    assert rest != event and not sbc.accept(tmp_path / "out", rest, reference=reference, undo=True).accepted


def test_a_forgotten_event_is_undone_by_the_id_of_any_part(camera, tmp_path, client):
    whole, reference = clip("trespasser"), shutil.copytree(camera / "ref", tmp_path / "ref")
    parts = {"20260301-120000": whole[: 6 * FPS], "20260301-120006": whole[6 * FPS :]}
    results = sbc.score(parts, reference, tmp_path / "out", source_fps=FPS, name_time="%Y%m%d-%H%M%S", time_zone="UTC")
    later = results["20260301-120006"].events.id
    sbc.accept(results, results.events.id, reference=reference)
    assert sbc.forget(results, list(parts)).events.sum() == 1
    assert not sbc.accept(results, later, reference=reference, undo=True).accepted


def test_the_cluster_excuses_the_same_as_a_detector_for_any_blocks(tmp_path, client):
    with dask.config.set({"sbc.block": [32, 16, 16], "sbc.tile-cells": 1}):
        reference = sbc.fit({"normal": filmed(street(1, 20), 1)}, tmp_path / "ref", source_fps=FPS)
        results = sbc.score({"runner": clip("runner")}, reference, tmp_path / "results")
        reference = sbc.accept(results, results["runner"].events.id, reference=reference)
        results = sbc.score(
            {"runner": clip("runner"), "again": clip("runner", 3, 0.7)}, reference, tmp_path / "results"
        )
    assert results["again"].events.empty and results["runner"].events.empty
    assert pd.read_csv(tmp_path / "results/events.csv")[["item", "accepted"]].values.tolist() == [["runner", True]]
    np.testing.assert_array_equal(
        results["again"].irregularity, sbc.Detector(reference).predict(clip("runner", 3, 0.7)).irregularity
    )


FLAWS = {"scratch": {"scratch": True}, "missing": {"stud": None}, "swapped": {"hole": STUD, "stud": HOLE}}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, session_client):
    with session_client.as_current():
        return sbc.fit(good_parts(20), tmp_path_factory.mktemp("parts")).url


@pytest.fixture
def line(fitted, tmp_path, client):
    for name, flaw in FLAWS.items():
        synthetic.write_image(tmp_path / f"new/{name}.png", part(100, **flaw))
    results = sbc.score(tmp_path / "new", shutil.copytree(fitted, tmp_path / "ref"), tmp_path / "results")
    return {name: results[f"{name}.png"].events.id.tolist() for name in FLAWS}


@pytest.mark.parametrize("name", ["scratch", "missing"])
def test_pictures_too_and_it_outlasts_appending_and_the_source(name, line, tmp_path):
    arguments = ["accept", str(tmp_path / "results"), *line[name], "--reference", str(tmp_path / "ref")]
    for _ in range(2):
        assert CliRunner().invoke(main, arguments).output.endswith("1 accepted event\n")
        (tmp_path / f"new/{name}.png").unlink(missing_ok=True)
    sbc.fit({"more": part(50)}, tmp_path / "ref", append=True)
    reclaim(Folder.at(tmp_path / "ref"))
    detector = sbc.Detector(tmp_path / "ref")
    assert {other for other, flaw in FLAWS.items() if not detector.predict(part(101, **flaw)).flagged} == {name}
    assert CliRunner().invoke(main, [*arguments, "--undo"]).exit_code == 0
    reclaim(Folder.at(tmp_path / "ref"))
    assert not list((tmp_path / "ref").glob("accepted/*"))


def test_a_faint_mark_on_a_part_hides_no_defect_at_its_place(fitted, tmp_path, client):
    def marked(seed, level):
        picture = part(seed)
        picture[34:38, 42:54] = level
        return picture

    reference, defects = shutil.copytree(fitted, tmp_path / "ref"), [marked(101, 0), part(102, hole=(38, 48))]
    before = [sbc.Detector(reference).predict(one).score for one in defects]
    results = sbc.score({"faint": marked(100, 125)}, reference, tmp_path / "results")
    detector = sbc.Detector(sbc.accept(results, results.events.id, reference=reference))
    assert not detector.predict(marked(103, 125)).flagged
    assert [detector.predict(one).score for one in defects] == before


def test_pictures_stay_accepted_when_an_append_raises_the_scores(tmp_path, client):
    reference = sbc.fit(good_parts(8), tmp_path / "ref").url
    flawed = {name: part(100, **flaw) for name, flaw in FLAWS.items()}
    results = sbc.score(flawed, reference, tmp_path / "results")
    sbc.accept(results, results.events.id, reference=reference)
    detector = sbc.Detector(sbc.fit({f"more{seed}": part(seed) for seed in range(8, 38)}, reference, append=True))
    assert not any(detector.predict(one).flagged for one in flawed.values())


def test_what_cannot_be_accepted_changes_nothing(line, tmp_path):
    sbc.fit({"other": part(30), "good": part(31)}, tmp_path / "other")
    (tmp_path / "new/missing.png").unlink()
    stores = [tmp_path / name / "zarr.json" for name in ("ref", "other", "results")]
    before = [store.read_bytes() for store in stores]
    for ids, reference, cause in [
        ([*line["scratch"], "enosuchone"], "ref", "no event has the id 'enosuchone'"),
        (line["scratch"], "other", "other: did not raise the event .* which came from .*ref"),
        (line["scratch"] + line["missing"], "ref", "missing.png: has gone"),
        (line["scratch"], "nowhere", "nowhere"),
        ([], "ref", "no event was named"),
    ]:
        with pytest.raises(sbc.SbcError, match=cause):
            sbc.accept(tmp_path / "results", ids, reference=tmp_path / reference)
    assert [store.read_bytes() for store in stores] == before and not (tmp_path / "nowhere").exists()


def test_a_fault_of_the_camera_is_not_accepted(camera, tmp_path, client):
    results = sbc.score({"covered": filmed(np.full((60, 96, 128, 3), 12.0))}, camera / "ref", tmp_path / "results")
    with pytest.raises(sbc.SbcError, match=r"the camera is covered.*fit --append"):
        sbc.accept(results, results["covered"].events.id, reference=camera / "ref")


@pytest.mark.parametrize("is_unmounted", [False, True])
def test_undoing_raises_what_the_acceptance_hid(line, tmp_path, caplog, is_unmounted):
    reference, output = tmp_path / "ref", tmp_path / "results"
    sbc.accept(output, line["scratch"], reference=reference)
    thursday = synthetic.write_image(tmp_path / "thursday/again.png", part(101, scratch=True)).parent
    assert not sbc.score(thursday, reference, output, only_new=True)["again.png"].flagged
    if is_unmounted:
        thursday.rename(tmp_path / "away")
    sbc.accept(output, line["scratch"], reference=reference, undo=True)
    assert ("may still hide events in 1 item" in caplog.text) == is_unmounted
    if is_unmounted:
        (tmp_path / "away").rename(thursday)
        sbc.score(tmp_path / "new", reference, output, only_new=True)
    raised, fresh = sbc.open_results(output), sbc.score(thursday, reference, tmp_path / "fresh")
    assert raised["again.png"].score == fresh["again.png"].score and len(raised["again.png"].events)
    assert raised["scratch.png"].events.id.tolist() == line["scratch"]
