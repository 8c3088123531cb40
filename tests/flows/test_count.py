"""`count` on made-up walkers: its tables, later runs, bad input, clusters and its page."""

import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import dask_sbc as sbc
from dask_sbc.cli.main import main
from dask_sbc.store.counts import CountTables
from tests.conftest import worker_processes
from tests.support import browser as chromium
from tests.support import plaza, stores, synthetic
from tests.support.kill_points import kill_points

browser, page = chromium.browser, chromium.page
LINE = 96, 0, 96, 96
TABLES = "summary", "counts", "detections", "tracks", "crossings"


def write(path, frames):
    return synthetic.write_video(path, frames, fps=plaza.FPS)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("count")
    write(folder / "footage/=crowd.mp4", plaza.footage(plaza.CROWD, shadows=True))
    synthetic.write_image(folder / "left.png", np.tile(np.uint8(255) * (np.arange(96) < 24), (48, 1)))
    with session_client.as_current():
        sbc.count(folder / "footage", folder / "counts", zones=folder / "left.png", lines=[LINE])
    return folder


@pytest.fixture
def counts(folder, tmp_path, client):
    """A copy of the finished folder."""
    return shutil.copytree(folder / "counts", tmp_path / "counts")


def again(folder, output, **options):
    return sbc.count(folder / "footage", output, **{"zones": [folder / "left.png"], "lines": [LINE]} | options)


def test_a_file_is_counted_once_under_any_name_and_not_after_it_is_forgotten(folder, tmp_path, client):
    shutil.copytree(folder / "footage", tmp_path / "cam/today")
    synthetic.write_image(tmp_path / "cam/thumbnail.jpg", np.zeros((12, 24, 3), np.uint8))
    first = sbc.count(tmp_path / "cam", tmp_path / "out", model=folder / "counts/model.zarr", lines=[LINE]).crossings
    (tmp_path / "cam/today").rename(tmp_path / "cam/0302")
    (tmp_path / "cam/latest").symlink_to("0302")
    assert sbc.count(tmp_path / "cam", tmp_path / "out").crossings.equals(first.assign(item="0302/=crowd.mp4"))
    assert len(first) == 6 and len(list((tmp_path / "out/mot").rglob("*.txt"))) == 1
    (tmp_path / "cam/latest").unlink()
    sbc.count((tmp_path / "cam").rename(tmp_path / "moved"), tmp_path / "out")
    assert len(list((tmp_path / "out/mot").rglob("*.txt"))) == 1
    assert sbc.forget(tmp_path / "out", older_than="1d").empty and len(sbc.forget(tmp_path / "out", older_than="0s"))
    assert sbc.count(tmp_path / "moved", tmp_path / "out").crossings.empty
    assert len(sbc.count(tmp_path / "moved", tmp_path / "out", again=True, view=False).crossings) == 6


def test_the_walkers_are_counted_followed_and_timed(folder, counts):
    found = again(folder, counts)
    assert list(found.counts) == ["item", "frame", "seconds", "count", "count_in_left"]
    assert set(found.counts["item"]) == {"=crowd.mp4"} and found.counts.frame.tolist() == list(range(160))
    assert np.abs(found.counts["count"] - plaza.true_counts(plaza.CROWD)).mean() < 0.15
    assert np.bincount(found.detections.frame, minlength=160).tolist() == found.counts["count"].tolist()
    assert len(found.tracks) == 6 and found.crossings.direction.tolist() == ["right", "left"] * 3
    whole = found.tracks[(found.tracks.first_frame > 0) & (found.tracks.last_frame < 159)]
    np.testing.assert_allclose(whole[["seconds", "seconds_in_left"]], [[6.2, 1.5]] * len(whole), atol=0.35)
    for track, boxes in found.detections.groupby("track"):
        walker = plaza.CROWD[track - 1]
        assert np.abs((boxes.x0 + boxes.x1) / 2 - boxes.frame.map(walker.x)).mean() < 2
        assert np.abs(boxes[["y0", "y1"]] - [walker.foot - walker.height, walker.foot]).mean().max() < 3


def test_lines_at_the_pictures_sides_count_everyone_who_enters_or_leaves(tmp_path, client):
    walkers = [plaza.crossing(one.foot, 5 + 16 * n, n % 2 == 0) for n, one in enumerate(plaza.CROWD)]
    lines = [(x, 0, x, 96) for x in (3, 96, 188)]
    crossings = sbc.count(
        plaza.footage(walkers, 170), tmp_path, lines=lines, source_fps=plaza.FPS, view=False
    ).crossings
    assert crossings.groupby(["line", "direction"]).size().tolist() == [3] * 6


def test_a_camera_that_shakes_counts_as_a_steady_one(tmp_path, client):
    shifts = np.random.default_rng(0).integers(-3, 4, (160, 2))
    shaken = np.stack([np.roll(*pair, (0, 1)) for pair in zip(plaza.footage(plaza.CROWD), shifts, strict=True)])
    found = sbc.count(shaken, tmp_path, lines=[LINE], source_fps=plaza.FPS, view=False)
    assert np.abs(found.counts["count"] - plaza.true_counts(plaza.CROWD)).mean() < 0.25
    assert found.crossings.direction.tolist() == ["right", "left"] * 3


def test_at_another_resolution_zones_and_lines_are_rescaled(folder, counts):
    large = plaza.footage(plaza.CROWD, shadows=True).repeat(2, axis=1).repeat(2, axis=2)
    found = sbc.count({"large": large}, counts, lines=[LINE, (120, 0, 120, 192)], source_fps=plaza.FPS, view=False)
    in_zone = found.counts.groupby("item").count_in_left.sum()
    assert in_zone["large"] == pytest.approx(in_zone["=crowd.mp4"], rel=0.1)
    seconds = found.crossings.groupby(["item", "line"]).seconds.agg(sorted)
    for line in 1, 2:
        assert seconds["large", line] == pytest.approx(seconds["=crowd.mp4", line], abs=0.3)
    assert seconds["=crowd.mp4", 1] == sorted(CountTables(folder / "counts").crossings.seconds)


def test_the_motchallenge_file_counts_from_one(folder):
    ours, mot = (
        pd.read_csv(folder / "counts/detections.csv"),
        np.loadtxt(folder / "counts/mot/=crowd.txt", delimiter=","),
    )
    expected = np.c_[ours.frame + 1, ours.track, ours.x0 + 1, ours.y0 + 1, ours.x1 - ours.x0, ours.y1 - ours.y0]
    np.testing.assert_array_equal(mot[:, :6], expected)
    assert ours["item"][0] == "'=crowd.mp4"


def test_a_second_run_does_nothing_and_other_lines_reuse_the_detections(folder, counts):
    before = stores.stamps(counts, "**/*.csv") | (placed := stores.stamps(counts, "work/*/0.npz"))
    again(folder, counts)
    assert before.items() <= stores.stamps(counts).items()
    found = again(folder, counts, zones=[], lines=[(0, 30, 192, 30)], view=False)
    assert found.crossings.empty and list(found.counts)[-1] == "count" and not (counts / "report.html").exists()
    assert placed == stores.stamps(counts, "work/*/0.npz")


def tables_in(output):
    return {path.name: path.read_text() for path in output.glob("*.csv")}


def test_zones_and_lines_are_remembered_until_they_are_replaced_or_reset(folder, counts):
    before = tables_in(counts)
    assert run("count", folder / "footage", "-o", counts, "--no-view").exit_code == 0
    assert tables_in(counts) == before and "96,0,96,96" in run("info", counts).output
    found = sbc.count(folder / "footage", counts, lines=[LINE, (60, 0, 60, 96)], view=False)
    assert set(found.crossings.line) == {1, 2} and "count_in_left" in found.counts
    assert run("count", folder / "footage", "-o", counts, "--no-view", "--reset").exit_code == 0
    found = sbc.count(folder / "footage", counts, view=False)
    assert found.crossings.empty and "count_in_left" not in found.counts


def test_a_run_that_is_killed_at_any_point_leaves_no_table_of_another_run(folder, counts):
    old = tables_in(counts)
    with kill_points(counts) as copies:
        again(folder, counts, zones=[], lines=[(60, 0, 60, 96)], view=False)
    new = tables_in(counts)
    assert old["crossings.csv"] != new["crossings.csv"] and len(copies) > 2 * len(TABLES)
    for number, copy in enumerate(copies):
        left = tables_in(copy).items()
        assert left <= old.items() or left <= new.items()
        if len(left) < len(TABLES) or number % 4 == 0:
            again(folder, copy, view=False)
            assert tables_in(copy) == old


def test_new_files_are_added_with_the_same_model_and_bad_ones_fail_alone(folder, counts, tmp_path):
    model = stores.stamps(counts / "model.zarr")
    write(tmp_path / "new/=crowd.mkv", plaza.footage([plaza.Walker(60, [(0, -8), (20, 60), (70, 60), (90, 200)])], 110))
    write(tmp_path / "new/empty.mp4", plaza.footage([], 20))
    write(tmp_path / "new/tall.mp4", plaza.footage([], 20)[:, :, :60])
    write(tmp_path / "new/panning.mp4", np.stack([np.roll(plaza.ground(), 3 * n, 1) for n in range(40)]))
    (tmp_path / "new/broken.mp4").write_bytes(b"no video")
    outcome = run("count", tmp_path / "new", "-o", counts)
    assert outcome.exit_code == 1 and "3 items, 7 tracks" in outcome.output
    assert "panning.mp4: the camera moves" in outcome.output and "tall.mp4 (60x96)" in outcome.output
    table = pd.read_csv(counts / "counts.csv").groupby("item")["count"]
    assert table.get_group("'=crowd.mkv")[5:85].eq(1).all() and table.get_group("empty.mp4").tolist() == [0] * 20
    assert sorted(path.name for path in (counts / "mot").iterdir()) == ["=crowd.txt", "=crowd~2.txt", "empty.txt"]
    assert stores.stamps(counts / "model.zarr") == model
    assert (
        "failed:         3" in run("info", counts).output and "prototypes" in run("info", counts / "model.zarr").output
    )


def test_nobody_gives_zeros_and_too_few_figures_a_clear_error_unless_a_model_is_given(folder, tmp_path, client):
    empty = sbc.count(plaza.footage([], 30), tmp_path / "empty", source_fps=10)
    assert empty.counts["count"].tolist() == [0] * 30 and empty.detections.empty and empty.tracks.empty
    brief = plaza.footage([plaza.crossing(70, 5, frames=20)], 40)
    with pytest.raises(sbc.SbcError, match=r"on its own only \d+ times, and 30 are needed.*--model"):
        sbc.count(brief, tmp_path / "brief", source_fps=10)
    assert len(sbc.count(brief, tmp_path / "brief", model=folder / "counts/model.zarr", source_fps=3).tracks) == 1


def test_frames_of_a_covered_lens_have_no_count(folder, tmp_path, client):
    frames = plaza.footage(plaza.CROWD)
    frames[60:70] = np.random.default_rng(0).choice([0, 255], frames[60:70].shape)
    found = sbc.count(frames, tmp_path, model=folder / "counts/model.zarr", source_fps=10, view=False)
    assert found.counts.frame[found.counts["count"].isna()].tolist() == list(range(60, 70))
    assert found.summary.uncounted_frames.item() == 10 and len(found.tracks) == 6


def test_a_fast_camera_has_a_row_and_boxes_for_each_frame(folder, tmp_path, client):
    walker = plaza.crossing(70, 10, frames=180)
    found = sbc.count(plaza.footage([walker], 200), tmp_path, model=folder / "counts/model.zarr", source_fps=37.5)
    assert len(found.counts) == 200 and (found.detections.frame.diff()[1:] == 1).all() and len(found.detections) > 150
    assert np.abs(found.detections[["x0", "x1"]].mean(axis=1) - found.detections.frame.map(walker.x)).max() < 3


def test_short_spans_on_worker_processes_give_the_same_and_resume(folder, tmp_path, monkeypatch, client):
    monkeypatch.setattr("dask_sbc.flows.count.SPAN_FRAMES", 25)
    expected = again(folder, folder / "short", view=False)
    pd.testing.assert_frame_equal(expected.tracks, again(folder, folder / "counts").tracks)
    with worker_processes(2):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("dask_sbc.flows.count._with_mot_paths", interrupt)  # as tracking begins
            again(folder, tmp_path, view=False)
        spans = sorted(tmp_path.glob("work/*/[1-9].npz"))
        assert len(spans) == 6
        spans.pop().unlink()
        kept = stores.stamps(tmp_path, "work/*/*.npz")
        again(folder, tmp_path, view=False)
    assert kept.items() <= stores.stamps(tmp_path).items()
    for table in TABLES:
        assert (tmp_path / f"{table}.csv").read_text() == (folder / f"short/{table}.csv").read_text()


def test_batches_of_any_size_give_the_same_after_one_in_which_nothing_moves(folder, tmp_path, monkeypatch, client):
    clips = {"a": plaza.footage([], 20), "b": plaza.footage(plaza.CROWD), "c": plaza.footage([], 4)}
    together = sbc.count(clips, tmp_path / "together", source_fps=10, view=False)
    monkeypatch.setattr("dask_sbc.flows.count._BATCH", 1)
    apart = sbc.count(clips, tmp_path / "apart", source_fps=10, view=False)
    assert apart.summary.tracks.tolist() == [0, 6] and list(apart.failed) == list(together.failed) == ["c"]
    pd.testing.assert_frame_equal(apart.detections, together.detections)


def test_lines_change_without_any_source(folder, counts, tmp_path):
    assert CliRunner().invoke(main, ["count", "-o", str(counts), "--line", "60,0,60,96", "--no-view"]).exit_code == 0
    expected = again(
        folder, shutil.copytree(folder / "counts", tmp_path / "other"), lines=[(60, 0, 60, 96)], view=False
    )
    pd.testing.assert_frame_equal(sbc.count([], counts, view=False).crossings, expected.crossings)
    with pytest.raises(sbc.SbcError, match="no sources"):
        sbc.count([], tmp_path / "new")


def test_reclaim_removes_only_what_counts_do_not_use(counts):
    before = sorted(counts.rglob("*"))
    for stray in "work/old/0.npz", "mot/gone/clip.txt":
        (counts / stray).parent.mkdir()
        (counts / stray).write_bytes(b"12345")
    assert "10 B freed" in CliRunner().invoke(main, ["reclaim", str(counts)]).output
    assert sorted(counts.rglob("*")) == before


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--line", "1,2,3"], "four numbers"),
        (["--line", "5,5,5,5"], "two different points"),
        (["--line", "0.5,0,0.5,1"], "not fractions"),
        (["--line", "500,0,500,90"], "lies outside =crowd.mp4 (192x96)"),
        (["--zone", "square.png"], "the zone square has another aspect"),
        (["--model", "counts"], "a counting model store is needed"),
        (["--size", "48"], "the model works at a --size of 96"),
    ],
)
def test_a_wrong_call_is_refused_and_changes_nothing(folder, counts, monkeypatch, options, message):
    monkeypatch.chdir(counts.parent)
    synthetic.write_image(counts.parent / "square.png", np.eye(20, dtype=np.uint8) * 255)
    before = stores.stamps(counts)
    outcome = run("count", folder / "footage", "-o", counts, *options)
    assert outcome.exit_code == 2 and message in outcome.output
    assert stores.stamps(counts) == before


def test_the_page_has_the_curve_the_clip_the_map_and_the_totals(folder, page):
    page.goto((folder / "counts/report.html").as_uri())
    page.wait_for_selector("path.curve", state="attached")
    assert page.locator("video").count() == 1 and page.locator("figure img").count() == 2
    text = page.inner_text("main")
    assert "6 tracks in 0:16" in text and "3 left, 3 right" in text and "left\t5" in text
