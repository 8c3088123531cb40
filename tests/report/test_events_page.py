"""Events in the report: playing them, the timeline, what is new, accepting, and the page of several cameras."""

import shlex
import shutil
import string
from datetime import UTC, datetime
from pathlib import Path

import av
import msgspec
import pytest
from playwright.sync_api import expect

import dask_sbc as sbc
from dask_sbc.media.timeline import Pause
from dask_sbc.report.site import read_rows
from dask_sbc.store.continuations import join_events
from dask_sbc.store.event_ids import with_times
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest, write_manifest
from dask_sbc.store.results_manifest import EventHistory, ResultsManifest
from dask_sbc.store.writer import writing
from tests.support import browser as chromium
from tests.support import inspected, synthetic

browser, page = chromium.browser, chromium.page

CAMERAS = "gate", "it's $(a) #yard"


def event(number, first, last, kind="speed"):
    seconds = first / 25, (last + 1) / 25
    name = "eaaaaaaaa" + string.ascii_lowercase[number]
    return Event(20.0 + number, first, last, *seconds, 8, 8, 24, 24, first, seconds[0], id=name, kind=kind)


EVENTS = [event(7, 0, 159, "still"), *(event(6 - n, 20 + 20 * n, 29 + 20 * n) for n in range(7))]


def edit(results, history=None, **changes):
    manifest = read_manifest(Folder.at(results), ResultsManifest)
    scored = manifest.scored["day.mkv"] = msgspec.structs.replace(manifest.scored["day.mkv"], **changes)
    if history:
        manifest.histories["day.mkv"] = EventHistory(history)
    write_manifest(Folder.at(results), manifest)
    return scored


@pytest.fixture(scope="module")
def material(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("video")
    synthetic.write_video(folder / "normal.mkv", synthetic.clip(0, frames=200), codec="ffv1")
    synthetic.write_video(folder / "day.mkv", synthetic.clip(1, frames=200), codec="ffv1")
    with session_client.as_current():
        reference = sbc.fit(folder / "normal.mkv", folder / "the 'ref'; $HOME")
        sbc.score(folder / "day.mkv", reference, folder / "results", threshold=1e6)
    return folder


@pytest.fixture
def results(material, tmp_path, client):
    return shutil.copytree(material / "results", tmp_path / CAMERAS[1])


def test_every_event_plays_whole_in_the_order_of_time(results, page):
    edit(results, events=EVENTS[::-1])
    sbc.write_report(results)
    page.goto((results / "report.html").as_uri())
    cards = page.locator(".card[id]")
    expect(cards).to_have_count(8)
    assert [card.get_attribute("id") for card in cards.all()] == [one.id for one in EVENTS]
    for card, one in zip(cards.all(), EVENTS, strict=True):
        with av.open(results / card.locator("video").nth(1).get_attribute("src")) as clip:
            assert 0 < clip.streams.video[0].frames - (one.end_frame + 1 - one.start_frame) <= 28
    cards.first.get_by_label("Time").fill("5.5")
    cards.first.get_by_role("button", name="Play").click()
    page.wait_for_function("[0, 1].every(n => document.querySelectorAll('video')[n].currentTime > 5.6)")
    expect(cards.first.locator("video").nth(2)).to_have_class("waiting")

    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.querySelector('.timeline').clientWidth < 390")
    expect(page.locator(".timeline text", has_text="0:01")).to_have_count(0)
    assert page.locator(".timeline text").first.bounding_box()["height"] >= 12
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator(".timeline").scroll_into_view_if_needed()
    box = page.locator(".timeline .event").nth(3).bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + 20)
    expect(cards.nth(3).get_by_role("button", name="Play")).to_be_in_viewport(ratio=1)
    expect(cards.nth(3).locator("video").nth(1)).to_be_in_viewport(ratio=0.99)


def test_of_very_many_events_all_get_clips_and_the_strongest_twenty_are_compared(results, page):
    edit(results, events=[event(number, 8 * number, 8 * number + 3) for number in range(22)])
    sbc.write_report(results)
    page.goto((results / "report.html").as_uri())
    cards = page.locator(".card[id]")
    expect(cards).to_have_count(22)
    # A clip's poster is the frame of its peak.
    assert [card.locator("video[poster]").count() for card in cards.all()] == [2, 2] + [3] * 20


def test_an_event_of_an_unknown_kind_is_shown_under_its_name(results, page):
    titled = {
        "sound": EVENTS[1]._replace(kind="sound"),
        "constructor": EVENTS[2]._replace(kind="constructor"),
        "Camera fault: dazzled": EVENTS[3]._replace(kind="camera", fault="dazzled"),
    }
    edit(results, events=[*titled.values(), EVENTS[4]])
    sbc.write_report(results.parent)
    page.goto((results.parent / "report.html").as_uri())
    for title in titled:
        page.get_by_label("Kind").select_option(title)
        expect(page.locator(".row")).to_contain_text([title])
    for title, one in titled.items():
        page.goto(f"{(results / 'report.html').as_uri()}#{one.id}")
        expect(page.locator(f"#{one.id} h3")).to_contain_text(title)
        expect(page.locator(f"#{one.id} video")).to_have_count(3)


def test_a_pause_takes_no_room_on_the_timeline(results, page):
    item = edit(results).item
    late = event(1, 150, 199)._replace(start_seconds=3006.0, end_seconds=3008.0)
    edit(results, item=msgspec.structs.replace(item, seconds=3008.0, pauses=(Pause(4.0, 3000.0),)), events=[late])
    sbc.write_report(results)
    page.goto((results / "report.html").as_uri())
    expect(page.locator(".timeline text", has_text="paused 50:00")).to_have_count(1)
    axis, pause, shown = (page.locator(f".timeline .{kind}").first for kind in ("axis", "pause", "event"))
    left, right = (float(axis.get_attribute(end)) for end in ("x1", "x2"))
    assert float(pause.get_attribute("x1")) == pytest.approx((left + right) / 2)
    assert float(shown.get_attribute("width")) == pytest.approx((right - left) / 4)


def test_all_cameras_events_are_listed_filtered_and_ticked(material, results, page, caplog):
    parent = results.parent
    gate = shutil.copytree(results, parent / "gate")
    (parent / "broken").mkdir()
    (parent / "broken/zarr.json").write_text("{")
    (parent / "notes.txt").write_text("No camera.")
    first, second, third = (
        with_times([one], datetime(2026, 3, day, tzinfo=UTC))[0] for day, one in enumerate(EVENTS[1:4], 1)
    )
    edit(gate, events=[second])
    edit(results, events=[first._replace(kind="place")])
    sbc.write_report(parent)
    edit(results, events=[first._replace(kind="place"), third], history=[EVENTS[4]._replace(accepted=True)])
    for _ in range(2):  # a run that adds nothing keeps the news
        assert sbc.write_report(parent) == str(parent / "report.html")
    assert "broken/zarr.json" in caplog.text

    page.goto((parent / "report.html").as_uri())
    rows = page.locator(".row")
    expect(rows).to_contain_text(["2026-03-03", "2026-03-02", "2026-03-01", "into the file", "failed"])
    page.wait_for_function("document.querySelector('.rebuilt img')?.naturalWidth > 0")
    for one in third, second, first, EVENTS[4]:
        page.locator(f"#{one.id} .tick input").check()
        page.get_by_role("button", name="Next").click()
    ending = ["--reference", str(material / "the 'ref'; $HOME")]
    assert [shlex.split(line) for line in page.get_by_label("Command").input_value().splitlines()] == [
        ["dask-sbc", "accept", str(results), third.id, first.id, *ending],
        ["dask-sbc", "accept", str(gate), second.id, *ending],
        ["dask-sbc", "accept", str(results), EVENTS[4].id, *ending, "--undo"],
    ]
    page.get_by_role("button", name="Copy").click()
    page.focus("#search")
    page.keyboard.press("ControlOrMeta+v")
    assert third.id in page.input_value("#search")
    page.fill("#search", "")

    page.get_by_role("button", name="New 2").click()
    expect(rows).to_contain_text(["2026-03-03", "accepted"])
    page.get_by_role("button", name="All 5").click()
    page.get_by_label("Camera").select_option(CAMERAS[1])
    expect(rows).to_have_count(3)
    page.get_by_label("Kind").select_option("Out of place")
    rows.click()
    page.locator(f"#{first.id}").wait_for()
    page.get_by_role("link", name="Open in the report of").click()
    expect(page.locator("h2")).to_have_text("day.mkv")
    expect(page.locator(f"#{first.id} h3")).to_be_in_viewport()


def test_the_report_of_a_copy_offers_to_change_only_the_copy(tmp_path, client, page):
    reference = inspected.fit_parts(tmp_path / "site")
    sbc.write_report(results := sbc.score({"a": inspected.part(0, True)}, reference, tmp_path / "site/out"))
    copies = [shutil.copytree(tmp_path / "site", tmp_path / f"the café's {name}") for name in ("copy", "rewritten")]
    sbc.write_report(copies[1] / "out")
    for copy in copies:
        page.goto((copy / "out/report.html").as_uri())
        page.locator(".tick input").check()
        _, _, store, event_id, _, named = shlex.split(page.get_by_label("Command").input_value())
        assert (store, event_id) == (str(copy / "out"), results.events.id[0])
        assert Path(named).resolve() == copy / "parts.zarr"


def test_the_days_show_gaps_and_thumbnails_and_outlast_a_report_of_one_camera(results, page):
    gate, began = shutil.copytree(results, results.parent / "gate"), datetime(2026, 3, 1, 6, tzinfo=UTC)
    edit(results, events=with_times(EVENTS[1:3], began), start_time=began)
    edit(gate, start_time=began.replace(day=4))
    sbc.write_report(results.parent)
    edit(results, events=[])
    sbc.write_report(results)
    page.goto((results.parent / "report.html").as_uri())
    expect(page.locator("main h3")).to_have_text(["Wednesday, 2026-03-04", "Sunday, 2026-03-01"])
    expect(page.locator(".camera-day p")).to_contain_text(
        ["8 s scored, 0 events", "no footage", "no footage", "2 events"]
    )
    expect(page.locator(".note")).to_contain_text("2 days between")
    page.wait_for_function(
        "[...document.querySelectorAll('.thumbnails img')].filter(one => one.naturalWidth).length == 2"
    )
    lane, mark = (page.locator(part).last.bounding_box() for part in (".day", ".day a"))
    assert (mark["x"] - lane["x"]) / lane["width"] == pytest.approx(0.25, abs=0.01)
    for words, count in ("03-01 06:00", 2), (EVENTS[2].id, 1), ("03-02", 0), ("", 2):
        page.fill("#search", words)
        expect(page.locator(".row")).to_have_count(count)
    page.locator(".thumbnails a").first.click()
    expect(page.locator(f"#{EVENTS[1].id} .heading")).to_contain_text(
        f"{CAMERAS[1]} · day.mkv · 2026-03-01 06:00:00 UTC"
    )
    page.locator("h2").click()
    page.keyboard.press("ArrowUp")
    expect(page.locator(f"#{EVENTS[2].id}")).to_be_visible()


def test_an_event_in_several_files_is_shown_whole_and_on_each_of_its_days(material, tmp_path, client, page):
    for seed, name in enumerate(["20260301-235958", "20260302-000000"]):
        synthetic.write_video(tmp_path / f"new/{name}.mkv", synthetic.clip(seed, frames=50), codec="ffv1")
    clock, out = {"name_time": "%Y%m%d-%H%M%S", "time_zone": "UTC"}, tmp_path / "all/gate"
    sbc.score(tmp_path / "new", material / "the 'ref'; $HOME", out, threshold=1e6, **clock)
    with writing(Folder.at(out), ResultsManifest()) as writer:
        for name, part in zip(list(writer.manifest.scored), [event(0, 25, 49), event(9, 0, 24)], strict=True):
            writer.manifest.set_events(name, [part])
            writer.manifest.scored[name] = msgspec.structs.replace(writer.manifest.scored[name], is_ruled=True)
        join_events(writer.manifest)
        writer.commit()
    assert sbc.open_results(out).events[["peak_score", "end_seconds"]].to_numpy().tolist() == [[29, 3]]
    sbc.write_report(out.parent)
    page.goto((out.parent / "report.html").as_uri())
    expect(page.locator(".camera-day p")).to_contain_text(["1 event", "1 event"])
    expect(page.locator(".row")).to_contain_text(["29.0"])
    page.locator(".row").click()
    expect(page.locator(".card[id] h3")).to_contain_text(["0:01.0 to 0:03.0", "0:00.0 to 0:01.0"])
    expect(page.locator(".card[id]").last.locator("video")).to_have_count(3)
    page.get_by_role("link", name="Open in the report of").click()
    page.get_by_role("link", name="eaaaaaaaaj").click()
    expect(page.locator("h2")).to_have_text("20260302-000000.mkv")


def test_nothing_is_new_after_a_quiet_night(material, results):
    sbc.write_report(results.parent)
    edit(results, events=EVENTS[1:2])
    for is_new in True, False:
        (row,) = read_rows(Folder.at(sbc.write_report(results.parent)))
        assert bool(row["events"][0]["new"]) == is_new
        sbc.score({"quiet": synthetic.clip(2, frames=20)}, material / "the 'ref'; $HOME", results)


def test_new_goes_by_the_last_page_of_all_cameras_and_back_keeps_choices_and_ticks(results, page):
    edit(results, events=EVENTS[1:2])
    sbc.write_report(results.parent)
    edit(results, events=EVENTS[1:3])
    sbc.write_report(results.parent)
    gate = shutil.copytree(results, results.parent / "gate", ignore=shutil.ignore_patterns("report*"))
    edit(gate, events=[EVENTS[3], EVENTS[4]._replace(kind="camera", fault="frozen")])
    sbc.write_report(results.parent)
    page.goto((results.parent / "report.html").as_uri())
    page.get_by_role("button", name="New 2").click()
    page.get_by_label("Camera").select_option("gate")
    page.locator(".row").last.click()
    expect(page.locator(f"#{EVENTS[4].id}")).to_be_visible()
    expect(page.locator(".tick")).to_have_count(0)  # `accept` would refuse it
    page.locator(".row").first.click()
    page.locator(f"#{EVENTS[3].id} .tick input").check()
    page.get_by_role("link", name="Open in the report of").click()
    expect(page.locator("h2")).to_have_text("day.mkv")
    page.go_back()
    expect(page.get_by_label("Camera")).to_have_value("gate")
    expect(page.locator(".row")).to_contain_text(["gate/", "gate/"])
    expect(page.locator(".row")).to_have_count(2)
    expect(page.locator(".tick input")).to_be_checked()
    assert EVENTS[3].id in page.get_by_label("Command").input_value()


def test_no_frame_of_a_forgotten_clip_stays(material, tmp_path, client):
    def pictures():
        sbc.write_report(tmp_path / "out")
        return {path.name for path in (tmp_path / "out/report").glob("*.jpg")}

    shown = []
    for seed in 2, 3:
        synthetic.write_video(tmp_path / f"new/{seed}.mkv", synthetic.clip(seed, frames=20), codec="ffv1")
        sbc.score(tmp_path / "new", material / "the 'ref'; $HOME", tmp_path / "out", threshold=1e6)
        shown.append(pictures())
    shutil.rmtree(tmp_path / "new")
    sbc.forget(tmp_path / "out", "3.mkv")
    assert shown[1] - shown[0] and pictures() <= shown[0]


def test_accepting_draws_nothing_again(results):
    edit(results, events=EVENTS[1:2])
    sbc.write_report(results)
    runs = len(list((results / "runs").iterdir()))
    edit(results, events=[EVENTS[1]._replace(accepted=True)])
    sbc.write_report(results)
    assert len(list((results / "runs").iterdir())) == runs
    assert '"accepted": true' in (results / "report.html").read_text()
