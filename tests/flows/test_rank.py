"""`rank`: the order of matches, where they lie, stills as queries, and the matches that it leaves out."""

import json
import shutil

import dask.config
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import dask_sbc as sbc
from dask_sbc.cli.main import main
from tests.conftest import worker_processes
from tests.support import synthetic
from tests.support.synthetic import take

pytestmark = pytest.mark.usefixtures("client")
FPS = 25
BOX = ["x0", "y0", "x1", "y1"]


def scene(figure, frames, top=8, left=16, background=0):
    """A fixed camera, and a patch of 32 × 32 pixels in which something moves."""
    clip = np.repeat(synthetic.image(background, 64, 128)[None], frames, axis=0)
    clip[:, top : top + 32, left : left + 32] = synthetic.clip(figure, frames, 32, 32)
    return clip


@pytest.fixture(scope="module")
def archive(tmp_path_factory, session_client):
    """The figure 2 shows from 4 s to 5.6 s of the long clip, at the lower right."""
    folder = tmp_path_factory.mktemp("ranked")
    clips = {
        "long": np.concatenate([scene(1, 100), scene(2, 40, 24, 80), scene(3, 20)]),
        "other": scene(4, 40, background=1),
        "frozen": scene(2, 40)[20:21].repeat(40, axis=0),
    }
    for name, clip in clips.items():
        synthetic.write_video(folder / f"clips/{name}.mp4", clip, FPS, options={"crf": "12"})
    with session_client.as_current():
        return folder / "clips", sbc.fit(folder / "clips", folder / "ref", mirror=True)


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_match_has_its_time_and_box_and_no_frozen_clip_outscores_it(archive, mirrored):
    query = scene(2, 40)[:, :, :: -1 if mirrored else 1]
    ranks = sbc.rank({"q": query}, archive[1], source_fps=FPS)
    best = ranks.iloc[0]
    assert (best.reference, best.mirrored) == ("long.mp4", mirrored)
    assert (best.reference_start, best.reference_end) == pytest.approx((4, 5.6), abs=0.25)
    assert best[BOX].tolist() == pytest.approx([80, 24, 112, 56], abs=8)
    assert "frozen.mp4" not in set(ranks.reference)
    assert list(ranks)[-7:] == ["query_class", "reference_start", "reference_end", *BOX]


def test_a_picture_finds_its_frame_and_so_does_a_frozen_clip(archive):
    frame = scene(2, 40, 24, 80)[30]
    queries = {"picture": frame, "frozen": frame[None].repeat(20, axis=0)}
    best = sbc.rank(queries, archive[1], top=1, source_fps=FPS)
    assert best.reference.tolist() == ["long.mp4"] * 2
    assert best.reference_start.tolist() == pytest.approx([5.2, 5.2], abs=0.1)


def test_the_box_in_an_image_is_in_its_source_pixels(tmp_path):
    held = {str(seed): synthetic.image(seed, 96, 128) for seed in range(3)}
    reference = sbc.fit({name: one.repeat(2, 0).repeat(2, 1) for name, one in held.items()}, tmp_path / "ref", size=96)
    query = synthetic.image(9, 96, 128)
    query[:48, :64] = held["1"][40:88, 56:120]
    best = sbc.rank({"q": query}, reference).iloc[0]
    assert best.reference == "1" and np.isnan([best.reference_start, best.reference_end]).all()
    assert best[BOX].tolist() == pytest.approx([112, 80, 240, 176], abs=20)


def test_skip_self_leaves_out_the_same_file_and_not_a_copy_of_its_name(tmp_path):
    for seed in range(3):
        synthetic.write_image(tmp_path / f"held/{seed}.png", synthetic.image(0, 64, 96)[:, 8 * seed : 8 * seed + 64])
    reference = sbc.fit(tmp_path / "held", tmp_path / "ref")
    own = sbc.rank(tmp_path / "held", reference, top=2, shortlist=2, skip_self=True)
    assert len(own) == 6 and (own["query"] != own.reference).all()
    copies = sbc.rank(shutil.copytree(tmp_path / "held", tmp_path / "copies"), reference, top=1, skip_self=True)
    assert copies.reference.tolist() == copies["query"].tolist() == ["0.png", "1.png", "2.png"]


def test_an_only_item_that_skips_itself_has_no_match():
    items = {"only": synthetic.image(0)}
    assert len(sbc.rank(items, items)) == 1 and sbc.rank(items, items, skip_self=True).empty


@pytest.fixture(scope="module")
def takes(tmp_path_factory, session_client):
    folder = tmp_path_factory.mktemp("takes")
    for seed in range(3):
        synthetic.write_video(folder / f"takes/{seed}.mp4", take(seed), FPS)
    with session_client.as_current():
        return sbc.fit(folder / "takes", folder / "ref", mirror=True, max_size="none")


def test_rank_finds_the_source_its_class_and_its_side_through_a_shortlist(tmp_path):
    images = {f"{'ab'[seed % 2]}/{seed}": synthetic.image(seed) for seed in range(30)}
    with dask.config.set({"sbc.shard-bytes": "137 kB"}):
        reference = sbc.fit(images, tmp_path / "ref", mirror=True)
    queries = {"plain": synthetic.image(7) // 8 * 8, "flipped": synthetic.image(12)[:, ::-1]}
    ranks = sbc.rank(queries, reference, top=2, shortlist=2)
    best = ranks[ranks["rank"] == 1]
    assert best[["query", "reference", "mirrored", "query_class"]].values.tolist() == [
        ["flipped", "a/12", True, "a"],
        ["plain", "b/7", False, "b"],
    ]
    assert (best.ges_lower > 0).all() and (ranks.ges_lower <= ranks.ges_upper).all()
    assert ranks.groupby("query").similarity.is_monotonic_decreasing.all()


def test_similarity_needs_both_directions_and_does_not_favour_length():
    part = take(0, 40)
    held = {"same": part, "contains it": np.concatenate([take(1, 60), part, take(2, 60)]), "other": take(3, 160)}
    assert sbc.rank({"q": part}, held).reference.tolist()[:2] == ["same", "contains it"]


def test_the_command_reports_a_broken_query_and_does_the_rest(takes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    synthetic.write_video(tmp_path / "q/other.mp4", take(20), FPS)
    synthetic.write_video(tmp_path / "q/still.mp4", take(0, 1).repeat(60, axis=0), FPS)
    (tmp_path / "q/broken.mp4").write_text("no video")
    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")

    def run(output):
        return CliRunner().invoke(main, ["rank", "q", "--reference", takes.url, "-o", output], catch_exceptions=False)

    ran = run("ranks.csv")
    assert ran.exit_code == 1 and "broken.mp4" in ran.stderr
    assert set(pd.read_csv("ranks.csv")["query"]) == {"other.mp4", "still.mp4"}
    record = json.loads((tmp_path / "ranks.csv.run.json").read_text())
    assert (record["outcome"], record["items_done"], record["settings"]["state"]) == ("items failed", 2, takes.state)
    assert run("mine.csv").exit_code == 2
    files = {path.name for path in tmp_path.iterdir() if path.is_file()}
    assert files == {"mine.csv", "ranks.csv", "ranks.csv.run.json", "ranks.html"}


def test_a_cameras_long_time_steps_serve_only_once_its_sources_have_gone(tmp_path):
    for seed in range(2):
        synthetic.write_video(tmp_path / f"takes/{seed}.mp4", take(seed)[:40], FPS)
    camera, query = sbc.fit(tmp_path / "takes", tmp_path / "ref"), {"q": take(1)[8:32]}
    exact = sbc.rank(query, tmp_path / "takes")
    pd.testing.assert_frame_equal(sbc.rank(query, camera), exact)
    shutil.rmtree(tmp_path / "takes")
    coarse = sbc.rank(query, camera)
    assert coarse.reference[0] == exact.reference[0] == "1.mp4" and not coarse.equals(exact)


def test_ranks_do_not_depend_on_the_workers(takes):
    queries = {"q": np.concatenate([take(10, 30), take(2)[5:75]])}
    here = sbc.rank(queries, takes, source_fps=FPS)
    with worker_processes(2):
        there = sbc.rank(queries, takes, source_fps=FPS)
    assert len(here)
    pd.testing.assert_frame_equal(here, there, check_exact=True)


def test_more_matches_than_one_task_takes_all_have_their_bounds(monkeypatch):
    monkeypatch.setattr("dask_sbc.flows.archive.rank._ITEMS_PER_TASK", 4)
    items = {str(n): synthetic.image(0, 32, 96)[:, n : n + 48] for n in range(4, 14)}
    few, many = (sbc.rank({"q": items["9"]}, items, top=top, shortlist=10) for top in (3, 10))
    assert len(many) == 10 and (many.ges_lower <= many.ges_upper).all()
    pd.testing.assert_frame_equal(few, many[:3], check_exact=True)
    monkeypatch.undo()
    pd.testing.assert_frame_equal(sbc.rank({"q": items["9"]}, items, top=10), many, check_exact=True)
