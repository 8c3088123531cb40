"""Events keep their ids unless their file changes, and have clock times only where the source or its name gives one."""

import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import av
import pandas as pd
import pytest
from PIL import ExifTags, Image

import dask_sbc as sbc
from dask_sbc.media.source import Source
from dask_sbc.media.start_times import NameTime, video_start
from dask_sbc.store.event_ids import match_events
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import writing
from tests.support import inspected, stores, synthetic
from tests.support.inspected import run


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, session_client):
    with session_client.as_current():
        return inspected.fit_parts(tmp_path_factory.mktemp("parts")).url


@pytest.fixture
def first(fitted, tmp_path, client, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(fitted, "ref")
    results = sbc.score(inspected.write_parts(tmp_path / "new", "ab"), "ref", "out")
    assert results.summary.flagged.all() and results.events.id.is_unique
    return results


def test_events_outlast_a_reference_that_explains_them(first, caplog):
    grown = sbc.fit("new", "ref", append=True)
    left = sbc.score("new", "ref", "out", only_new=True)
    assert left.events.equals(first.events) and left.summary.equals(first.summary)
    for again in False, True:
        now = sbc.score("new", "ref", "out", again=again, threshold=first["a.png"].score / 2)
        assert not now.summary.flagged.any() and now["a.png"].events.empty and not now.events.current.any()
        assert pd.read_csv("out/events.csv").id.tolist() == first.events.id.tolist()
    assert set(zip(now.summary.reference, now.summary.reference_state, strict=True)) == {(grown.url, grown.state)}
    assert "results of its own" not in caplog.text


def test_a_reference_that_has_grown_and_been_renamed_is_not_taken_for_another(first, tmp_path, caplog):
    sbc.fit("new", "ref", append=True)
    (tmp_path / "ref").rename("renamed")
    sbc.score("new", "renamed", "out", only_new=True)
    assert "results of its own" not in caplog.text


def test_only_new_scores_a_changed_file_and_its_events_get_new_ids(first, tmp_path):
    synthetic.write_image(tmp_path / "new/a.png", inspected.part(7, True))
    events = sbc.score("new", "ref", "out", only_new=True).events
    assert (events.id.isin(first.events.id) == (events.item != "a.png")).all() and len(set(events.item)) == 3
    assert set(first.events.id) < set(events.id)


def test_ids_follow_a_threshold_and_only_the_accepted_outlast_it(first):
    chosen = first.events.id[0]
    with writing(Folder.at("out"), ResultsManifest()) as writer:
        writer.manifest.set_accepted(chosen, True)
        with pytest.raises(sbc.SbcError, match="no event has the id"):
            writer.manifest.find_event("absent")
        writer.commit()
    higher = sbc.score("new", "ref", "out", threshold=0.9 * first.summary.score.min()).events
    assert higher.id.tolist() == first.events.id.tolist() and higher.x0.tolist() != first.events.x0.tolist()
    assert sbc.score("new", "ref", "out", threshold=1e9).events.id.tolist() == [chosen]
    back = sbc.score("new", "ref", "out", again=True, reset=True).events
    assert back[back.accepted & back.current].id.tolist() == [chosen] and len(back) == len(first.events)


def test_an_event_matches_neither_one_elsewhere_nor_a_camera_fault():
    known = Event(9, 10, 20, 1, 2, 0, 0, 10, 10, 15, 1.5, id="known", accepted=True)
    same = known._replace(id="", accepted=False, end_frame=30)
    others = [same._replace(x0=8, x1=18), same._replace(start_frame=21), same._replace(fault="covered")]
    assert match_events(others, [known]) == (others, [known])
    assert match_events([*others, same], [known]) == ([*others, known._replace(end_frame=30)], [])


def test_another_cameras_reference_is_a_warning(first, tmp_path):
    sbc.fit(inspected.write_parts(tmp_path / "good", "xyz", False), "other")
    status, _, lines = run("score", "new", "--reference", "other", "-o", "out")
    assert status == 0 and any(f"2 items scored against {tmp_path}/ref" in line for line in lines)


def test_a_picture_is_dated_only_with_its_zone(first, tmp_path):
    for name, offset in ("zoned", "+02:00"), ("local", None):
        exif = Image.Exif()
        tags = exif.get_ifd(ExifTags.IFD.Exif)
        tags[ExifTags.Base.DateTimeOriginal] = "2026:03:01 22:15:07"
        tags.update({ExifTags.Base.OffsetTimeOriginal: offset} if offset else {})
        Image.fromarray(inspected.part(3, True)).save(tmp_path / f"new/{name}.jpg", exif=exif)
    events = sbc.score("new", "ref", "out").events
    times = dict(zip(events.item, events.start_time, strict=True))
    assert times == {"a.png": "", "b.png": "", "local.jpg": "", "zoned.jpg": "2026-03-01T20:15:07.000Z"}


def test_a_clip_is_dated_by_its_metadata_and_then_by_its_name_without_a_search(tmp_path, client):
    plain, source = inspected.write_clips(tmp_path) / "gate/intruder.mp4", tmp_path / "cams/gate/20260701-120000.mp4"
    source.parent.mkdir(parents=True)
    with av.open(str(plain)) as old, av.open(str(source), "w") as new:
        new.metadata["creation_time"] = "2026-03-01T22:15:07Z"
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in (packet for packet in old.demux() if packet.size):
            packet.stream = stream
            new.mux(packet)
    shutil.copytree(inspected.fit_walkers(tmp_path).url, tmp_path / "refs/gate")
    call = tmp_path / "cams", tmp_path / "refs", tmp_path / "out"
    stated = sbc.score(*call, per_folder=True)["gate"].events
    named = sbc.score(*call, per_folder=True, name_time="%Y%m%d-%H%M%S", time_zone="Europe/Berlin")["gate"].events
    assert stores.last_run(tmp_path / "out/gate")["outcome"] == "nothing to do" and named.id.equals(stated.id)
    for events, start in (stated, datetime(2026, 3, 1, 22, 15, 7)), (named, datetime(2026, 7, 1, 10)):
        wanted = start.replace(tzinfo=UTC) + timedelta(seconds=events.start_seconds[0])
        assert events.start_seconds[0] > 1 and datetime.fromisoformat(events.start_time[0]) == wanted
    names = [Path(path).name for path in sbc.export(tmp_path / "out", tmp_path / "clips").path]
    assert f"gate_{wanted:%Y%m%dT%H%M%SZ}_{named.kind[0]}_{named.id[0]}.mp4" in names
    shutil.copy(plain, source.with_name("20260702-120000.mp4"))
    next_night = sbc.score(*call, per_folder=True)["gate"].events  # the output remembers the pattern
    assert sorted(set(next_night.start_time.str[:13])) == ["2026-07-01T10", "2026-07-02T10"]


@pytest.mark.parametrize(
    ("pattern", "name", "wanted"),
    [
        ("%Y-%m-%d/%H.%M", "cam2/2026-01-05/07.30.mp4", "2026-01-05T06:30Z"),
        ("%y%m%d%H%M%S", "ch1_260105073000.ts", "2026-01-05T06:30Z"),
        ("%Y%m%dT%H%M%S%z", "20260105T073000+0300.mp4", "2026-01-05T04:30Z"),
        ("%s", "1767598200.mp4", "2026-01-05T07:30Z"),
        ("%Y%m%d%H%M%S", "ch1_20260105073000_20260105074500.mp4", "2026-01-05T06:30Z"),
        ("%Y%m%d/%Y%m%d-%H%M", "20260104/20260105-0730.mp4", "2026-01-05T06:30Z"),
        ("%Y%m%d%H", "92026010507.mp4", None),
        ("%Y%m%d%H", "2026130507.mp4", None),
        ("%Y%m%d-%H%M", "20261025-0230 comes twice.mp4", "2026-10-25T00:30Z"),
        ("%Y%m%d-%H%M", "20260329-0230 never comes.mp4", None),
    ],
)
def test_times_in_names(pattern, name, wanted, tmp_path):
    source = Source(name, "video", str(tmp_path / name), "")
    assert NameTime(pattern, "Europe/Berlin").read(source) == (wanted and datetime.fromisoformat(wanted))


@pytest.mark.parametrize(("written", "wanted"), [("00:31", "00:30"), ("01:31", "01:30"), ("09:00", "00:30")])
def test_a_files_last_change_tells_which_of_a_repeated_hour_it_is_of(written, wanted, tmp_path):
    (path := tmp_path / "20261025-0230.mp4").touch()
    os.utime(path, (0, datetime.fromisoformat(f"2026-10-25T{written}Z").timestamp()))
    time = NameTime("%Y%m%d-%H%M", "Europe/Berlin").read(Source(path.name, "video", str(path), ""))
    assert time == datetime.fromisoformat(f"2026-10-25T{wanted}Z")


@pytest.mark.parametrize("text", ["2026-03-01 22:15:07", "1970-01-01T00:00:00Z", "9999-12-31T23:59:59Z", "Monday"])
def test_an_implausible_or_zoneless_creation_time_is_ignored(text):
    assert video_start({"creation_time": text}) is None


@pytest.mark.parametrize(
    "options",
    [
        "--name-time %H%M --time-zone UTC",
        "--name-time %Y%m%d%H%Q --time-zone UTC",
        "--name-time %Y%m%d%H",
        "--name-time %Y%m%d%H --time-zone Mars/Olympus",
        "--time-zone Mars/Olympus",
        "--again --only-new",
    ],
)
def test_wrong_options_change_nothing(tmp_path, options):
    Image.new("L", (32, 32)).save(tmp_path / "part.png")
    status, _, (line,) = run("score", tmp_path, "--self", "-o", tmp_path / "out", *options.split())
    assert status == 2 and "--" in line and not (tmp_path / "out").exists()
