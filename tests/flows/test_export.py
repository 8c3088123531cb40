"""`export`: masks and overlays of pictures, clips and stills of events."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

import dask_sbc as sbc
from dask_sbc.media.drawing import write_clip
from tests.conftest import worker_processes
from tests.support import inspected, synthetic
from tests.support.inspected import run


@pytest.fixture(scope="module")
def reference(tmp_path_factory, session_client):
    with session_client.as_current():
        return inspected.fit_parts(tmp_path_factory.mktemp("parts"))


@pytest.fixture
def scored(reference, tmp_path, client):
    """Flawed parts a and b, and a good one."""
    for seed, name in enumerate(["a", "b", "good"]):
        synthetic.write_image(tmp_path / f"new/{name}.png", inspected.part(seed, name != "good"))
    scores = sbc.score(tmp_path / "new", reference, tmp_path / "results").summary.score
    return sbc.score(tmp_path / "new", reference, tmp_path / "results", threshold=(scores[:2].min() + scores[2]) / 2)


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def written(folder):
    return {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in folder.rglob("*.png")}


def decoded(path):
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    return np.array([frame.time for frame in frames]), np.stack([frame.to_ndarray(format="rgb24") for frame in frames])


def test_a_turned_photograph_is_exported_upright_at_its_own_size(reference, tmp_path, client):
    upright = np.asarray(Image.fromarray(inspected.part(0, True)).resize((161, 120)))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "photo.png", exif=exif)
    detector = sbc.Detector(reference)
    detector.threshold = 0.9 * detector.predict(upright).score
    results = sbc.score(tmp_path / "photo.png", reference, tmp_path / "results", threshold=detector.threshold)
    sbc.export(results, tmp_path / "out")
    mask, overlay = (pixels(tmp_path / f"out/photo_{content}.png") for content in ("mask", "overlay"))
    np.testing.assert_array_equal(mask, 255 * detector.predict(upright).mask)
    assert mask[20:60, 100:140].any() and not mask[80:, :60].any()
    np.testing.assert_array_equal(overlay[mask == 0], upright[mask == 0])
    assert overlay[mask > 0, 0].mean() > upright[mask > 0, 0].mean()


def contents(folder):
    return {name: (folder / name).read_bytes() for name in written(folder)}


def test_a_second_run_writes_only_what_is_missing(scored, reference, tmp_path):
    out = tmp_path / "out"
    assert run("export", scored.url, "-o", out) == (0, f"{out}: 4 files of 2 items\n", [])
    first = written(out)
    assert sorted(first) == ["a_mask.png", "a_overlay.png", "b_mask.png", "b_overlay.png"]
    (out / "a_mask.png").unlink()
    sbc.score(tmp_path / "new", reference, scored.url, threshold=scored["a.png"].threshold + 1e-6, again=True)
    assert run("export", scored.url, "-o", out)[0] == 0
    assert {name for name, time in written(out).items() if time != first.get(name)} == {"a_mask.png"}


def test_a_picture_is_exported_once_though_it_is_overwritten_or_moved(scored, reference, tmp_path):
    first = sorted(sbc.export(scored, out := tmp_path / "out").path)
    synthetic.write_image(tmp_path / "new/a.png", inspected.part(2, False)[..., :3])
    (tmp_path / "new/done").mkdir()
    (tmp_path / "new/b.png").rename(tmp_path / "new/done/b.png")
    results = sbc.score(tmp_path / "new", reference, scored.url)
    assert len(results) == 4 and "done/b.png" in results
    assert run("export", results.url, "-o", out) == (0, f"{out}: 4 files of 2 items\n", [])
    assert sorted(map(str, out.rglob("*.png"))) == first


def test_an_edited_mask_outlasts_a_change_of_threshold(scored, reference, tmp_path):
    sbc.export(scored, out := tmp_path / "out")
    weaker, stronger = sorted("ab", key=lambda name: scored[f"{name}.png"].score)
    area = pixels(out / f"{stronger}_mask.png").sum()
    (out / f"{stronger}_mask.png").write_bytes(b"edited")
    before = contents(out)
    sbc.export(scored, out)
    assert contents(out) == before
    sbc.score(tmp_path / "new", reference, scored.url, threshold=scored[f"{weaker}.png"].score)
    mask, _ = sbc.export(scored.url, out).path
    assert mask == f"{out}/{stronger}~2_mask.png" and 0 < pixels(mask).sum() < area
    assert contents(out).items() > before.items()


def test_other_days_pictures_of_one_name_all_stay_even_if_their_exports_overlap(reference, tmp_path, client):
    def score_day(day, output):
        synthetic.write_image(tmp_path / "today/001.png", inspected.part(day, True))
        return sbc.score(tmp_path / "today", reference, tmp_path / output)

    files = [sbc.export(score_day(day, "results"), tmp_path / "out") for day in range(2)]
    days = [sbc.score({"001": inspected.part(day, True)}, reference, tmp_path / str(day)) for day in range(2, 6)]

    def export(results):
        with client.as_current():
            return sbc.export(results, tmp_path / "out")

    with ThreadPoolExecutor(len(days)) as pool:
        files += pool.map(export, days)
    for day, table in enumerate(files):
        np.testing.assert_array_equal(pixels(table.path[1])[-4:, :4], inspected.part(day)[-4:, :4])
    before = written(tmp_path / "out")
    assert all(export(results).equals(table) for results, table in zip(days, files[2:], strict=True))
    assert len(before) == 12 and written(tmp_path / "out") == before


@pytest.mark.parametrize("output", ["new", "new/evidence", "."])
def test_an_export_is_never_scored(scored, reference, tmp_path, output):
    sbc.export(scored, tmp_path / "site" / output)
    shutil.copytree(tmp_path / "new", tmp_path / "site/new", dirs_exist_ok=True)
    for number, sources in enumerate(["site", "site/new", "site/**/*.png"]):
        again = sbc.score(tmp_path / sources, reference, tmp_path / str(number))
        assert [Path(name).name for name in again] == ["a.png", "b.png", "good.png"]


def test_a_source_that_has_gone_gets_one_line(scored, tmp_path):
    (tmp_path / "new/a.png").unlink()
    status, _, (line,) = run("export", scored.url, "-o", tmp_path / "out")
    assert status == 1 and line.endswith("new/a.png: has gone")
    assert sorted(before := written(tmp_path / "out")) == ["b_mask.png", "b_overlay.png"]
    synthetic.write_image(tmp_path / "new/b.png", inspected.part(9))
    assert run("export", scored.url, "-o", tmp_path / "out")[::2] == (1, [line])
    assert written(tmp_path / "out") == before
    status, _, lines = run("export", scored.url, "-o", tmp_path / "other")
    assert status == 2 and len(lines) == 2 and "b.png: has changed" in "".join(lines)


def test_names_stay_in_the_folder_and_apart(reference, tmp_path, client):
    names = ["../up", "/top", "a\\..\\b", "a", "A", "a~2", "x?", "x*", "..", "é" * 300, "é" * 301, "line\nbreak"]
    results = sbc.score({n: inspected.part(s, True) for s, n in enumerate(names)}, reference, tmp_path / "results")
    out = tmp_path / "deep/out"
    theirs = synthetic.write_image(out / "top_mask.png", inspected.part(0))
    files = sbc.export(results, out)
    assert len({path.casefold() for path in files.path}) == 2 * len(names) == len(written(tmp_path)) - 1
    assert all(Path(path).resolve().is_relative_to(out) for path in files.path)
    np.testing.assert_array_equal(pixels(theirs), inspected.part(0))
    for name, path in files[files.content == "overlay"][["item", "path"]].itertuples(index=False):
        np.testing.assert_array_equal(pixels(path)[-4:, :4], inspected.part(names.index(name))[-4:, :4])
    assert sbc.export(results, out).equals(files)


def test_wrong_calls(scored, tmp_path):
    alone = sbc.score(tmp_path / "new/a.png", None, tmp_path / "alone")
    for words, message in [
        ((alone.url, "-o", tmp_path / "out"), "has no threshold"),
        ((scored.url, "-o", tmp_path / "new/a.png"), "is a file"),
        ((scored.url, "-o", tmp_path / "out", "--margin", "-1"), "0 or more"),
    ]:
        status, _, (line,) = run("export", *words)
        assert status == 2 and message in line
    assert not (tmp_path / "out").exists()


def test_an_event_gets_its_frames_from_the_source_and_a_still(tmp_path, client):
    source = inspected.write_clips(tmp_path / "new") / "gate/intruder.mp4"
    reference = inspected.fit_walkers(tmp_path)
    results = sbc.score(source, reference, tmp_path / "results", root=tmp_path / "new")
    events = results["gate/intruder.mp4"].events
    event, (_, whole) = events.loc[events.peak_score.idxmax()], decoded(source)
    stem = f"{tmp_path}/out/gate/intruder_{event.start_seconds:08.2f}s_{event.kind}_{event.id}"
    with worker_processes(1):
        assert len(sbc.export(results, tmp_path / "out", margin=0.4)) == 2 * len(events)
    (times, clip), wanted = decoded(f"{stem}.mp4"), whole[event.start_frame - 10 : event.end_frame + 11]
    np.testing.assert_allclose(times, np.arange(len(wanted)) / 25, atol=1e-4)
    assert np.abs(clip.astype(int) - wanted).mean(axis=(1, 2, 3)).max() < 3
    rows, columns = np.nonzero((pixels(f"{stem}.png") != whole[event.peak_frame]).any(axis=2))
    assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == (event.x0, event.y0, event.x1, event.y1)
    for margin in 60, 70:
        sbc.export(results, tmp_path / "out", margin=margin)
    lengths = [len(decoded(path)[0]) for path in sorted(Path(stem).parent.glob(f"*{event.id}*.mp4"))]
    assert lengths == [len(wanted), len(whole)]
    before = written(tmp_path / "out")
    source.parent.rename(tmp_path / "new/north gate")
    results = sbc.score(tmp_path / "new/north gate/intruder.mp4", reference, results.url, root=tmp_path / "new")
    assert list(results) == ["north gate/intruder.mp4"]
    assert f"{stem}.mp4" in set(sbc.export(results, tmp_path / "out", margin=0.4).path)
    assert written(tmp_path / "out") == before
    shutil.rmtree(tmp_path / "out/gate/.dask-sbc-export")
    assert f"{stem}.mp4" in set(sbc.export(results, tmp_path / "out", margin=0.4).path)


def test_a_margin_reaches_into_the_files_before_and_after(tmp_path, client):
    _, whole = decoded(inspected.write_clips(tmp_path / "whole") / "gate/intruder.mp4")
    seconds, quiet = len(whole) // 25, whole[:1].repeat(50, axis=0)
    for second, frames in (8, quiet), (10, whole[: 25 * seconds]), (10 + seconds, quiet[:25]), (50, quiet[:40]):
        synthetic.write_video(tmp_path / f"new/20260301-1200{second:02}.mp4", frames)
    clock = {"name_time": "%Y%m%d-%H%M%S", "time_zone": "UTC"}
    reference = inspected.fit_walkers(tmp_path)
    results = sbc.score(tmp_path / "new", reference, tmp_path / "results", **clock)

    def times(output):
        files = sbc.export(results.url, tmp_path / output, margin=20).query("content == 'clip'")
        return decoded(files.path[files.item.str.endswith("10.mp4")].iloc[0])[0]

    np.testing.assert_allclose(times("out"), np.arange(25 * (seconds + 3)) / 25, atol=1e-4)
    (tmp_path / "new/20260301-120008.mp4").unlink()
    assert len(times("out")) == 25 * (seconds + 3) and len(times("later")) == 25 * (seconds + 1)
    synthetic.write_video(tmp_path / "new/20260301-120025.mp4", quiet[:45])
    synthetic.write_video(tmp_path / "new/cam2 20260301-120002.mp4", quiet[:30])
    sbc.score(tmp_path / "new", reference, results.url)
    assert len(times("later")) == 25 * (seconds + 1) + 45


def test_a_clip_keeps_uneven_times(tmp_path):
    times = np.array([0, 0.04, 0.05, 0.3, 0.34, 2])
    write_clip(str(tmp_path / "clip.mp4"), synthetic.clip(0, 6, 33, 47), 25, 14, times)
    found, frames = decoded(tmp_path / "clip.mp4")
    np.testing.assert_allclose(found, times, atol=1e-4)
    assert frames.shape == (6, 34, 48, 3)
