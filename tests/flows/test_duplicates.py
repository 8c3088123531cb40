"""Groups of videos and of pictures that are copies of each other."""

import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image, ImageDraw

import dask_sbc as sbc
from dask_sbc.cli.main import main
from dask_sbc.flows.archive import copies
from tests.support import synthetic
from tests.support.processes import Cluster, wait_until
from tests.support.synthetic import take

pytestmark = pytest.mark.usefixtures("client")


def members(groups):
    return [names.tolist() for _, names in groups.groupby("group").item]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    for seed in range(4):
        synthetic.write_video(folder / f"{seed}.mp4", take(seed, 60))
    synthetic.write_video(folder / "0 cropped.mp4", take(0, 60)[:, 8:60, 4:80], options={"crf": "28"})
    synthetic.write_video(folder / "1 mirrored.mp4", take(1, 60)[:, :, ::-1], fps=30)
    synthetic.write_video(folder / "1 trimmed.mp4", take(1, 60)[15:])
    shutil.copy(folder / "2.mp4", folder / "2 again.mp4")
    return folder


GROUPS = [["0.mp4", "0 cropped.mp4"], ["1 mirrored.mp4", "1.mp4", "1 trimmed.mp4"], ["2 again.mp4", "2.mp4"]]


def test_altered_twins_are_grouped_and_other_takes_are_not(archive):
    groups, pairs = sbc.duplicates(archive, return_pairs=True)
    assert members(groups) == GROUPS and pairs.duplicate.all()
    (cropped,) = pairs[pairs.item == "0 cropped.mp4"].itertuples()
    assert (cropped.x0, cropped.y0, cropped.x1, cropped.y1) == pytest.approx((4, 8, 80, 60), abs=2)
    (trimmed,) = pairs[[{*pair} == {"1.mp4", "1 trimmed.mp4"} for pair in pairs[["item", "other"]].values]].itertuples()
    assert sorted([trimmed.share, trimmed.other_share]) == pytest.approx([0.75, 1], abs=0.08)


def test_a_shared_intro_joins_no_episodes_even_if_it_is_a_file_of_its_own():
    intro = take(0, 60)
    items = {f"episode {seed}": np.concatenate([intro, take(seed, 45)]) for seed in (1, 2)}
    groups, pairs = sbc.duplicates({"intro": intro, **items}, return_pairs=True)
    assert len(groups) == 0 and len(pairs) == 3 and not pairs.duplicate.any()


def test_altered_pictures_are_grouped_and_one_with_a_defect_is_not():
    pictures = {str(seed): synthetic.image(seed, 192, 256) for seed in range(5)}
    stamped, flawed = Image.fromarray(pictures["2"]), pictures["4"].copy()
    ImageDraw.Draw(stamped).rectangle((200, 10, 245, 35), "white")
    flawed[90:104, 120:134] = 0
    altered = {
        "0 cropped": pictures["0"][30:, :200],
        "1 darker and small": (255 * (np.array(Image.fromarray(pictures["1"]).reduce(2)) / 255) ** 1.4).astype("u1"),
        "2 stamped": np.array(stamped),
        "3 mirrored": pictures["3"][:, ::-1],
        "4 flawed": flawed,
        "clip": take(0, 20),
    }
    assert members(sbc.duplicates(pictures | altered)) == [[name[0], name] for name in list(altered)[:4]]


def test_a_fitted_reference_stands_for_its_files(archive, tmp_path):
    shutil.copytree(archive, tmp_path / "archive", ignore=shutil.ignore_patterns("[12]*"))
    reference = sbc.fit(tmp_path / "archive", tmp_path / "ref")
    (tmp_path / "archive/3.mp4").unlink()
    groups = sbc.duplicates(reference)
    assert members(groups) == GROUPS[:1] and list(groups.attrs["failed"]) == ["3.mp4"]


def test_the_command_gives_a_plain_answer_for_one_item_and_names_a_broken_one(archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = CliRunner().invoke(main, ["duplicates", str(archive / "0.mp4"), "-o", "one.csv"], catch_exceptions=False)
    assert ran.exit_code == 0 and "no duplicates" in ran.stdout.lower()
    assert list(pd.read_csv("one.csv"))[:2] == ["item", "group"]
    (tmp_path / "broken.mp4").write_text("no video")
    sources = [str(path) for path in archive.glob("0*")]
    ran = CliRunner().invoke(main, ["duplicates", *sources, "broken.mp4", "-o", "two.csv"], catch_exceptions=False)
    assert ran.exit_code == 1 and "broken.mp4" in ran.stderr
    assert len(pd.read_csv("two.csv")) == 2 and len(pd.read_csv("two_pairs.csv")) == 1
    assert not list(tmp_path.glob("dask-sbc-*"))


def test_identical_files_that_cannot_be_decoded_all_fail(tmp_path):
    whole = synthetic.write_image(tmp_path / "good.png", synthetic.image(0)).read_bytes()
    for name in "a.png", "b.png":
        (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    groups = sbc.duplicates(tmp_path)
    assert groups.empty and sorted(groups.attrs["failed"]) == ["a.png", "b.png"]


def hold_the_fourth_search():
    calls, find = [], copies.find_copies
    copies.find_copies = lambda *a: calls.append(1) or (wait_until(lambda: len(calls) < 4) and find(*a))


def test_a_killed_run_resumes_with_what_it_had_searched(archive, tmp_path, monkeypatch):
    command = "duplicates", str(archive), "-o", str(tmp_path / "groups.csv"), "--no-view"
    with Cluster(tmp_path / "cluster", {}, prepare=hold_the_fourth_search) as cluster:
        cluster.command(*command)
        wait_until(lambda: len(list(tmp_path.glob("dask-sbc-*/indexes/*/findings/*/*.json"))) == 3)
    calls, find = [], copies.find_copies
    monkeypatch.setattr(copies, "find_copies", lambda *a: calls.append(1) or find(*a))
    assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
    assert members(pd.read_csv(tmp_path / "groups.csv")) == GROUPS and len(calls) == 7 - 3
