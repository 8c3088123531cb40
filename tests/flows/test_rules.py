"""`--rules`: what each kind of rule does to the events of a street, and how a wrong one is refused."""

import base64
import dataclasses
import shutil

import av
import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from PIL import Image

import dask_sbc as sbc
from dask_sbc.media.drawing import box_overlay, picture_bytes
from dask_sbc.store.continuations import join_events
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import writing
from tests.support import inspected, stores, synthetic
from tests.support.inspected import run
from tests.support.receiver import Receiver
from tests.support.street import FPS, HEIGHT, PACE, WIDTH, Thing, filmed, street, walker

CLOCK = {"name_time": "%Y%m%d-%H%M%S", "time_zone": "Europe/Berlin"}
NIGHT, NOON = "20260307-013000.mp4", "20260307-120000.mp4"  # a Saturday
LAWN, LANE = "box = [0, 0, 128, 40]", "polygon = [[0, 50], [128, 50], [128, 96], [0, 96]]"


@pytest.fixture(scope="module")
def site(tmp_path_factory, session_client):
    """By night and at noon, somebody walks over the lawn for 8 s, and somebody runs along the lane for 3 s."""
    folder = tmp_path_factory.mktemp("site")
    for seed, name in enumerate([NIGHT, NOON], 2):
        scene = street(seed, 17, walker(1, y=8), walker(12.5, speed=3 * PACE))
        synthetic.write_video(folder / "new" / name, filmed(scene), FPS)
    synthetic.write_image(folder / "lawn.png", np.uint8(255) * (np.indices((2 * HEIGHT, 2 * WIDTH))[0] < 80))
    with session_client.as_current():
        sbc.fit(synthetic.write_video(folder / "normal.mp4", filmed(street(1, 30), 1), FPS), folder / "ref")
        sbc.score(folder / "new", folder / "ref", folder / "out", **CLOCK)
    return folder


def ruled(site, *rules, sources="new", output="out", **options):
    (site / "rules.toml").write_text("".join(f"[[rule]]\nname = 'r{n}'\n{rule}\n" for n, rule in enumerate(rules)))
    return sbc.score(site / sources, site / "ref", site / output, rules=site / "rules.toml", **CLOCK, **options)


def found(results):
    return sorted(
        f"{'night' if one.item == NIGHT else 'noon'} {one.kind} {one.rule}".strip()
        for one in results.events.itertuples()
    )


@pytest.mark.parametrize(
    ("rules", "events"),
    [
        ([f"{LAWN}\nmute = true"], ["night speed", "noon speed"]),
        (["mask = 'lawn.png'\nmute = true\nhours = '08:00-18:00'"], ["night place", "night speed", "noon speed"]),
        (["mute = true\nhours = '22:00-06:00'\ndays = 'fri'"], ["noon place", "noon speed"]),
        (["mute = true\ndays = ['sat', 'sun']"], []),
        ([f"{LAWN}\nthreshold = 20", "threshold = 900"], ["night place r0", "noon place r0"]),
        (["min_seconds = 5"], ["night place r0", "noon place r0"]),
        ([f"{LANE}\nmin_size = 200"], ["night place", "noon place"]),
        ([f"{LANE}\nhours = '18:00-06:00'\nmovement = true\nthreshold = 900", "mute = true"], ["night movement r0"]),
        (["box = [50, 30, 80, 50]\nmovement = true", "mute = true"], []),  # the bush in the wind
    ],
)
def test_a_rule_changes_the_events_and_nothing_is_scored_again(rules, events, site, client):
    before = sbc.score(site / "new", site / "ref", site / "out", reset=True, **CLOCK)
    assert found(before) == ["night place", "night speed", "noon place", "noon speed"]
    results = ruled(site, *rules)
    assert sorted(set(found(results))) == events and stores.last_run(site / "out")["items_skipped"] == 2
    assert set(results.summary.query("flagged").item) == set(results.events.item)
    assert sbc.score(site / "new", site / "ref", site / "out").events.equals(results.events)


def test_a_rule_keeps_its_place_and_size_when_the_resolution_changes(site, client, caplog):
    rules, where = (f"{LAWN}\nmute = true", "min_size = 200"), {"sources": "sharper", "output": "sharper_out"}
    clip = filmed(street(2, 17, walker(1, y=8), walker(12.5, speed=3 * PACE)))
    synthetic.write_video(site / "sharper" / NIGHT, clip, FPS)
    assert found(ruled(site, *rules, **where)) == []
    synthetic.write_video(site / "sharper" / NOON, clip.repeat(4, axis=1).repeat(4, axis=2), FPS)
    assert found(ruled(site, *rules, **where)) == [] and "is scaled from 128x96 to 512x384" in caplog.text
    for redrawn in "box = [0, 0, 512, 160]", "box = [0, 0, 256, 80]\nresolution = [256, 192]":
        assert found(ruled(site, f"{redrawn}\nmute = true", **where)) == ["night speed", "noon speed"]


def test_evaluate_counts_what_the_rules_leave_flagged(site, client):
    results = ruled(site, "mute = true\nhours = '08:00-18:00'")
    table = sbc.evaluate(results, labels={NIGHT: "good", NOON: "bad"}).items.current
    assert (table.threshold, table.recall) == (None, 0)


def test_a_duration_counts_across_files_and_kept_maps_follow_the_rules(site, client):
    clip = filmed(street(4, 12, walker(1.5, y=8)))
    for second in 0, 4, 8:
        synthetic.write_video(site / f"parts/20260307-1200{second:02}.mp4", clip[second * FPS :][: 4 * FPS], FPS)
    for seconds, count in (6, 1), (11, 0):
        rule = f"{LAWN}\nmovement = true\nthreshold = 900\nmin_seconds = {seconds}"
        assert (
            len(ruled(site, rule, "mute = true", sources="parts", output=f"{seconds}", keep="events").events) == count
        )


def test_a_thing_in_a_muted_area_raises_nothing_beside_it(site, client):
    clip = filmed(street(5, 12))
    clip[30:, 8:24, 40:64] = 255
    synthetic.write_video(site / "left" / NOON, clip, FPS)
    assert len(ruled(site, "box = [0, 0, 30, 24]\nmute = true", sources="left", output="left_out").events)
    assert ruled(site, "box = [40, 8, 64, 24]\nmute = true", sources="left", output="left_out").events.empty


def test_a_thing_in_a_muted_area_hides_no_movement_beside_it(site, client):
    clip = filmed(street(6, 12, walker(1, y=26)))
    clip[10:, :20] = clip[10:, :20] // 4 + np.uint8(180) * (np.arange(WIDTH) // 16 % 2)[:, None].astype(np.uint8)
    synthetic.write_video(site / "beside" / NOON, clip, FPS)
    zone, seconds = "box = [0, 24, 128, 44]\nmovement = true\nthreshold = 900", []
    for rules in [zone], ["box = [0, 0, 128, 24]\nmute = true", zone]:
        events = ruled(site, *rules, "mute = true", sources="beside", output="beside_out").events
        seconds.append((events.end_seconds - events.start_seconds).sum())
    assert seconds[0] == seconds[1] > 4


def test_no_rule_hides_a_camera_fault(site, client):
    synthetic.write_video(site / "dark" / NOON, np.zeros((40, HEIGHT, WIDTH, 3), np.uint8), FPS)
    assert ruled(site, "mute = true", sources="dark", output="dark_out").events.fault.tolist() == ["covered"]


def test_rules_hold_for_pictures_and_their_masks(tmp_path, client):
    picture = inspected.part(0, flawed=True)
    picture[30:44, 4:18] = picture[8:22, 40:54]
    (tmp_path / "rules.toml").write_text("[[rule]]\nname = 'label'\nbox = [28, 0, 64, 48]\nmute = true")
    results = sbc.score({"a": picture}, inspected.fit_parts(tmp_path), tmp_path / "out", rules=tmp_path / "rules.toml")
    mask = np.asarray(Image.open(sbc.export(results, tmp_path / "flagged").path[0]))
    assert results.events.x1.max() <= 28 and mask[36, 10] and not mask[:, 28:].any()


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("mutes = true", "unknown field `mutes`"),
        ("box = [0, 0, 9, 9]", "needs either mute"),
        ("mute = true\nthreshold = 3", "needs either mute"),
        ("mute = 'yes'", "Expected `bool`"),
        ("mute = true\nbox = [0.1, 0.1, 0.5, 0.5]", "not in fractions"),
        ("mute = true\nbox = [9, 9, 2, 20]", "left, top, right, bottom"),
        (f"mute = true\n{LAWN}\n{LANE}", "more than one area"),
        ("mute = true\nmask = 'absent.png'", "absent.png"),
        ("mute = true\nhours = '6pm-6am'", "such as"),
        ("mute = true\nhours = '18:00-06:00'", "need a zone"),
        ("mute = true\ndays = 'monday'", "monday"),
        ("threshold = -1", "threshold"),
        ("mute = true\ncamera = 'gate'", "names a camera"),
    ],
)
def test_a_wrong_rule_is_refused_with_its_name_and_cause(rule, cause, site, tmp_path, client):
    (tmp_path / "rules.toml").write_text(f"[[rule]]\nname = 'the yard'\n{rule}")
    status, _, lines = run(
        "score", site / "new", "--reference", site / "ref", "-o", tmp_path / "out", "--rules", tmp_path / "rules.toml"
    )
    assert status == 2 and "'the yard'" in lines[-1] and cause in lines[-1]


def test_an_event_that_is_missed_at_the_edges_of_its_files_still_lasts_long_enough(site, client):
    for second, thing in (0, walker(0, y=8)._replace(stop=3.3)), (4, walker(-4, y=8)._replace(x=46, start=0.7)):
        synthetic.write_video(site / f"edges/20260307-1200{second:02}.mp4", filmed(street(4, 4, thing)), FPS)
    assert len(ruled(site, "min_seconds = 6", sources="edges", output="edges-out").events) == 1


def test_what_stays_is_one_event_across_pauses_of_the_recorder_until_it_is_seen_gone(site, tmp_path, client):
    there, gone = (filmed(street(4, 8, *things)) for things in ([Thing(30, 30, size=(10, 10))], []))
    parts = {"120000": there, "120500": there, "121000": gone, "121500": there, "140000": there}
    parts = {f"20260307-{time}": clip for time, clip in parts.items()}
    events = sbc.score(parts, site / "ref", tmp_path, source_fps=FPS, **CLOCK).events
    assert events.item.str[-6:].tolist() == ["120000", "121500", "140000"] and events.end_seconds[0] == 308


def test_a_main_and_a_sub_stream_are_not_learned_together(tmp_path, client):
    clip = filmed(street(4, 4))
    streams = {"20260307-120000 main": clip, "20260307-120001 sub": clip[:, ::2, ::2]}
    with pytest.raises(sbc.SbcError, match="the same seconds in two sizes"):
        sbc.fit(streams, tmp_path / "ref", source_fps=FPS, **CLOCK)


def test_a_thing_that_lies_there_hides_no_passer_by_in_a_later_file(site, client):
    clip = filmed(street(4, 24, Thing(14, 60, start=1, size=(10, 10)), walker(16.5, y=8)))
    parts = {f"20260307-1200{at:02}": clip[at * FPS :][: 8 * FPS] for at in (0, 8, 16)}
    events = sbc.score(parts, site / "ref", site / "passed", source_fps=FPS, **CLOCK).events
    assert events.query("item == '20260307-120016'").kind.tolist() == ["place"]


def test_an_event_in_several_files_is_pictured_where_it_is_strongest(site, tmp_path, client):
    clip = filmed(street(4, 8, walker(0, y=8)))
    parts = {f"20260307-12000{at}": clip[at * FPS :][: 4 * FPS] for at in (0, 4)}
    sbc.score(parts, site / "ref", tmp_path / "out", source_fps=FPS, **CLOCK)
    with writing(Folder.at(tmp_path / "out"), ResultsManifest()) as writer:
        (later,) = writer.manifest.scored["20260307-120004"].events
        writer.manifest.set_events("20260307-120004", [later._replace(peak_score=500.0)])
        writer.commit()
    with Receiver() as receiver:
        notify = f"json://127.0.0.1:{receiver.port}"
        results = sbc.score(parts, site / "ref", tmp_path / "out", source_fps=FPS, notify=notify)
    (message,), (_, exported) = receiver.taken, sbc.export(results, tmp_path / "evidence").path
    wanted = box_overlay(clip[4 * FPS + later.peak_frame], later.x0, later.y0, later.x1, later.y1)
    assert results.events.peak_score.tolist() == [500] and np.array_equal(Image.open(exported), wanted)
    assert base64.b64decode(message["attachments"][0]["base64"]) == picture_bytes(wanted, "JPEG")


def test_an_event_in_several_files_is_exported_as_one_clip(site, tmp_path, client):
    clip = filmed(street(4, 9, walker(0, y=8)))
    files = [
        synthetic.write_video(tmp_path / f"in/20260307-12000{at}.mp4", clip[at * FPS :][: 3 * FPS], FPS)
        for at in (0, 3, 6)
    ]
    results = sbc.score(tmp_path / "in", site / "ref", tmp_path / "out", **CLOCK)
    (path,) = sbc.export(results, tmp_path / "whole", margin=1).query("content == 'clip'").path
    with av.open(path) as video:
        assert video.streams.video[0].frames == len(clip)
    for lost in files:
        lost.rename(tmp_path / "away")
        assert set(sbc.export(results, tmp_path / lost.stem).item) == {file.name for file in files} - {lost.name}
        assert sbc.export(results, tmp_path / "whole", margin=1).path[0] == path
        (tmp_path / "away").rename(lost)
    with av.open(sbc.export(results, tmp_path / files[1].stem).path[0]) as video:
        assert video.streams.video[0].frames == len(clip)


def test_two_events_some_seconds_apart_stay_two_when_a_file_ends_between_them(site, client):
    clip = filmed(street(4, 16, walker(1, y=8)._replace(stop=5), walker(11, y=8, look=4)))
    parts = {"20260307-120000": clip[: 8 * FPS], "20260307-120008": clip[8 * FPS :]}
    assert list(sbc.score(parts, site / "ref", site / "apart", source_fps=FPS, **CLOCK).events.item) == list(parts)


@pytest.mark.parametrize("is_delivered", [False, True])
def test_the_rest_of_an_event_is_sent_only_if_its_beginning_was_not(is_delivered, site, tmp_path, client):
    clip, out = filmed(street(4, 10, walker(1, y=8))), tmp_path / "out"
    first, rest = {"20260307-120000": clip[: 5 * FPS]}, {"20260307-120005": clip[5 * FPS :]}
    with Receiver() as receiver:
        sbc.score(first | rest, site / "ref", out, source_fps=FPS, notify=receiver.url * is_delivered or None, **CLOCK)
        sbc.forget(out, list(first))
        assert list(sbc.score(rest, site / "ref", out, notify=receiver.url, source_fps=FPS).events.item) == list(rest)
    assert len(receiver.ids) == 1


def test_the_parts_of_an_event_that_has_split_are_not_sent_again(site, tmp_path, client):
    arguments = {"walk": filmed(street(4, 10, walker(1, y=8)))}, site / "ref", tmp_path
    with Receiver() as receiver:
        (whole,) = sbc.score(*arguments, source_fps=FPS, notify=receiver.url).events.id
        with writing(Folder.at(tmp_path), ResultsManifest()) as writer:
            (event,) = (row := writer.manifest.scored["walk"]).events
            writer.manifest.enter(replace(row, events=None))
            parts = event._replace(id="", end_frame=40), event._replace(id="", start_frame=60)
            writer.manifest.set_events("walk", [*parts, event._replace(id="", y0=60, y1=80)])
            writer.commit()
        events = sbc.score(*arguments, source_fps=FPS, notify=receiver.url).events
    assert len(events) == 3 and receiver.ids == [whole, events.query("y0 == 60").id.item()]


def test_an_event_is_not_sent_again_when_its_first_file_arrives_late(site, tmp_path, client):
    clip = filmed(street(4, 10, walker(1, y=8)))
    first, rest = {"20260307-120000": clip[: 5 * FPS]}, {"20260307-120005": clip[5 * FPS :]}
    with Receiver() as receiver:
        for sources in rest, first:
            results = sbc.score(sources, site / "ref", tmp_path, source_fps=FPS, notify=receiver.url, **CLOCK)
        assert list(results.events.item) == list(first)
        reference = shutil.copytree(site / "ref", tmp_path.with_suffix(".ref"))
        assert sbc.accept(tmp_path, receiver.ids, reference=reference).accepted == list(results.events.id)
        assert sbc.open_results(tmp_path).events.accepted.all()
        assert not sbc.accept(tmp_path, receiver.ids, reference=reference, undo=True).accepted
        sbc.forget(tmp_path, list(rest))
        sbc.score(first, site / "ref", tmp_path, source_fps=FPS, notify=receiver.url)
    assert len(receiver.ids) == 1


@pytest.mark.parametrize("changed", range(3))
def test_an_event_is_not_sent_again_when_one_of_its_files_is_scored_anew(changed, site, tmp_path, client):
    clip, out = filmed(street(4, 9, walker(0, y=8))), tmp_path / "out"
    parts = {f"20260307-12000{at}": clip[at * FPS :][: 3 * FPS] for at in (0, 3, 6)}
    used_to_it = sbc.fit({"walker": clip}, shutil.copytree(site / "ref", tmp_path / "ref"), append=True, source_fps=FPS)
    with Receiver() as receiver:
        (event,) = sbc.score(parts, site / "ref", out, source_fps=FPS, notify=receiver.url, **CLOCK).events.id
        one = dict([list(parts.items())[changed]])
        assert len(sbc.score(one, used_to_it, out, source_fps=FPS, notify=receiver.url, **CLOCK).events) > 1
    assert receiver.ids == [event]


def test_the_rows_are_searched_once_for_the_later_parts_of_all_events(site, tmp_path, client, monkeypatch):
    clip = filmed(street(4, 10, walker(1, y=8)))
    parts = {f"20260307-{hour}000{at}": clip[at * FPS :][: 5 * FPS] for hour in (12, 13, 14) for at in (0, 5)}
    events = sbc.score(parts, site / "ref", tmp_path, source_fps=FPS, **CLOCK).events
    manifest, scans, scan = read_manifest(Folder.at(tmp_path), ResultsManifest), [], ResultsManifest.with_events
    monkeypatch.setattr(ResultsManifest, "with_events", lambda self: scans.append(1) or scan(self))
    later = [row.item for one in events.id for row, _ in manifest.parts_after(one)]
    assert [item.name for item in later] == list(parts)[1::2] and len(scans) == 1
    manifest.rename(later[0].name, renamed := replace(later[0], source=dataclasses.replace(later[0].source, name="b")))
    assert [row.item for row, _ in manifest.parts_after(events.id[0])] == [renamed]


def test_a_remembered_file_that_has_gone_names_the_remedy(site, tmp_path, client):
    (rules := tmp_path / "rules.toml").write_text("[[rule]]\nname = 'all'\nmute = true")
    sbc.score(site / "new" / NOON, site / "ref", tmp_path / "out", rules=rules)
    rules.unlink()
    with pytest.raises(sbc.SbcError, match=r"rules\.toml: has gone; give --rules again"):
        sbc.score(site / "new" / NOON, site / "ref", tmp_path / "out")


def test_a_rule_for_a_camera_whose_folder_has_gone_does_not_stop_the_others(site, tmp_path, client):
    (rules := tmp_path / "rules.toml").write_text("[[rule]]\nname = 'gate'\ncamera = 'gate'\nmute = true")
    for camera in "gate", "yard":
        shutil.copytree(site / "ref", tmp_path / "refs" / camera)
        (tmp_path / "cameras" / camera).mkdir(parents=True)
        shutil.copy2(site / "new" / NOON, tmp_path / "cameras" / camera)
    arguments = tmp_path / "cameras", tmp_path / "refs", tmp_path / "out"
    sbc.score(*arguments, per_folder=True, rules=rules)
    shutil.rmtree(tmp_path / "cameras/gate")
    assert len(sbc.score(*arguments, per_folder=True)["yard"].events) == 2


def test_a_chosen_threshold_and_an_undo_reach_what_was_scored_before_the_reference_learned(site, tmp_path, client):
    reference, out = shutil.copytree(site / "ref", tmp_path / "ref"), tmp_path / "out"

    def learn(name, *things, **options):
        clips = {name: filmed(street(len(name), 10, *things))}
        return sbc.score(clips, reference, out, source_fps=FPS, learn=True, **options).events

    assert learn("first", walker(1, y=8), threshold=900).empty
    (event,) = learn("second", threshold=20).id
    sbc.accept(out, event, reference=reference)
    video = synthetic.write_video(tmp_path / "hidden.mp4", filmed(street(7, 10, walker(1, y=8))), FPS)
    assert sbc.score(video, reference, out, learn=True).events.id.tolist() == [event]
    sbc.accept(out, event, reference=reference.rename(tmp_path / "moved"), undo=True)
    assert "hidden.mp4" in set(sbc.open_results(out).events.item)


def test_a_chosen_threshold_does_not_reach_what_an_overwritten_reference_scored(site, tmp_path, client):
    reference, out = shutil.copytree(site / "ref", tmp_path / "ref"), tmp_path / "out"
    before = sbc.score(site / "new" / NOON, reference, out).events
    sbc.fit({"other": filmed(street(5, 8))}, reference, source_fps=FPS, overwrite=True)
    assert len(before) == 2 and sbc.score(site / "new" / NIGHT, reference, out, threshold=900).events.equals(before)


def test_what_cannot_be_found_again_after_learning_is_warned_of(site, tmp_path, client, caplog):
    reference, out = shutil.copytree(site / "ref", tmp_path / "ref"), tmp_path / "out"
    for threshold in 900, 20:
        assert sbc.score(site / "new", reference, out, learn=True, keep="events", threshold=threshold).events.empty
    assert "a higher threshold stays for 2 items" in caplog.text
    (rules := tmp_path / "rules.toml").write_text("[[rule]]\nname = 'all'\nthreshold = 10")
    sbc.score(site / "new", reference, out, learn=True, rules=rules)
    assert "new rules find others only by `score --again`" in caplog.text


@pytest.mark.parametrize("rule", ["mute = true", "min_seconds = 60"])
def test_an_event_that_a_rule_drops_is_not_sent_and_returns_as_it_was(rule, site, tmp_path, client):
    def score(*rules):
        return ruled(site, *rules, sources=folder, output=tmp_path / "out", notify=receiver.url)

    (folder := tmp_path / "cam").mkdir()
    shutil.copy(site / "new" / NOON, folder)
    with Receiver() as receiver:
        answer, receiver.answer = receiver.answer, lambda _: 400
        assert score().undelivered and not score(rule).undelivered
        receiver.answer = answer
        ids = score().events.id.tolist()
        (folder / NOON).rename(folder / f"moved {NOON}")  # so that an event which is taken for new gets another id
        sent = list(receiver.ids)
        assert score(rule).events.empty and score().events.id.tolist() == ids and receiver.ids == sent


def test_events_that_were_too_brief_go_with_their_rule(site, client):
    clip = filmed(street(4, 8, walker(0, y=8)))
    parts = {"20260307-120000": clip[: 4 * FPS], "20260307-120004": clip[4 * FPS :]}
    (rules := site / "brief.toml").write_text("[[rule]]\nname = 'long'\nmovement = true\nmin_seconds = 60")
    call, options = (parts, site / "ref", site / "brief"), {"source_fps": FPS, "threshold": 900, **CLOCK}
    assert sbc.score(*call, rules=rules, **options).events.empty
    assert sbc.score(*call, reset=True, **options).events.empty
    manifest = read_manifest(Folder.at(site / "brief"), ResultsManifest)
    manifest.is_joined = False  # as after any later event
    join_events(manifest)
    assert not list(manifest.event_rows(manifest.names()))


def test_the_clock_of_a_fit_serves_names_rules_and_messages(site, tmp_path, client):
    (rules := tmp_path / "rules.toml").write_text("[[rule]]\nname = 'day'\nmute = true\nhours = '11:30-12:30'")
    shutil.copytree(site / "ref", tmp_path / "ref")
    more = synthetic.write_video(tmp_path / "20260301-120000.mp4", filmed(street(5, 10), 1), FPS)
    sbc.fit(more, tmp_path / "ref", append=True, name_time=CLOCK["name_time"], time_zone="Asia/Tokyo")
    with Receiver() as receiver:
        results = sbc.score(site / "new", tmp_path / "ref", tmp_path / "out", rules=rules, notify=receiver.url)
    assert set(results.events.item) == {NIGHT}
    assert {("Sat 7 Mar at 01:30:" in one["text"], "JST" in one["text"]) for one in receiver.taken} == {(True, True)}
    for given, time in ({"time_zone": "UTC"}, "T01:30"), ({"name_time": "%Y%m%d-%H%S%M"}, "T16:00"):
        summary = sbc.score(site / "new", tmp_path / "ref", tmp_path / "out", reset=True, **given).summary
        assert time in pd.Timestamp(summary.start_time[0]).isoformat()
