"""`cluster`: the function, the command, and its page."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import get_task_stream
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import dask_sbc as sbc
from dask_sbc.cli.main import main
from tests.support import browser as chromium
from tests.support import synthetic

browser, page = chromium.browser, chromium.page


def views(scenes=3, each=3):
    """Overlapping views of some scenes."""
    wholes = [synthetic.image(scene, 64, 96) for scene in range(scenes)]
    return {f"{s}-{i}.png": whole[:, 8 * i : 8 * i + 64] for s, whole in enumerate(wholes) for i in range(each)}


def scenes_of(table):
    return table.item.str.partition("-")[0]


@pytest.fixture
def folder(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, picture in views().items():
        synthetic.write_image(tmp_path / "in" / name, picture)
    return tmp_path / "in"


def run(*arguments):
    return CliRunner().invoke(main, ["cluster", *arguments], catch_exceptions=False)


def test_videos_are_grouped_by_what_moves_and_not_by_their_background(client):
    def clip(background, figure, start):
        frames = np.repeat(synthetic.image(background, 48, 96)[None], 24, axis=0)
        for t in range(24):
            frames[t, 12:36, start + 2 * t : start + 2 * t + 24] = synthetic.clip(figure, 24, 24, 24)[t]
        return frames

    clips = {f"{figure}-{ground}": clip(ground, 10 + figure, 8 * ground) for figure in (0, 1) for ground in (0, 1, 2)}
    clips["1-2"] = clips["1-2"][:, :, ::-1]
    table = sbc.cluster_items(clips, k=2, mirror=True)
    assert list(table) == ["item", "cluster", "typicality"]
    assert adjusted_rand_score(scenes_of(table), table.cluster) == 1


def test_one_item_is_one_cluster_and_a_wrong_k_is_refused(client):
    assert sbc.cluster_items(views(1, 1)).to_numpy().tolist() == [["0-0.png", 0, 1]]
    for k, cause in (3, "3 clusters of 2 items"), (0, "at least 1"), (1.5, "whole number"):
        with pytest.raises(sbc.SbcError, match=cause):
            sbc.cluster_items(views(1, 2), k=k)


def test_the_page_shows_the_typical_members_and_what_failed(folder, page):
    (folder / "<b>broken.png").write_text("no picture")
    ran = run("in", "-o", "clusters.csv")
    assert ran.exit_code == 1 and "9 items in 3 clusters" in ran.stdout and "<b>broken.png" in ran.stdout
    table = pd.read_csv("clusters.csv")
    assert adjusted_rand_score(scenes_of(table), table.cluster) == 1 and not [*Path().glob("dask-sbc-*")]
    page.goto((folder.parent / "clusters.html").as_uri())
    page.get_by_role("link", name="Cluster 1").click()
    page.get_by_role("heading", name="Cluster 1: 3 items").wait_for()
    assert page.locator("figcaption strong").all_inner_texts() == table.item[table.cluster == 1].tolist()
    page.wait_for_function("[...document.images].filter(image => image.naturalWidth === 64).length === 3")
    page.locator(".row", has_text="<b>broken.png").click()
    page.get_by_text("It is in no cluster.").wait_for()
    page.get_by_role("searchbox").fill("2-1.png")
    assert page.locator(".row").count() == 1


def test_a_fitted_reference_is_clustered_without_its_sources(folder):
    sbc.fit(folder, "ref.zarr")
    for file in folder.iterdir():
        file.unlink()
    assert run("ref.zarr", "-o", "clusters.csv", "-k", "3", "--no-view").exit_code == 0
    table = pd.read_csv("clusters.csv")
    assert adjusted_rand_score(scenes_of(table), table.cluster) == 1
    assert run("ref.zarr", "-o", "clusters.csv", "-k", "10").exit_code == 2
    pd.testing.assert_frame_equal(pd.read_csv("clusters.csv"), table)


def test_an_interrupted_run_compares_only_the_items_without_a_usable_checkpoint(folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(KMeans, "fit_predict", interrupt)
        assert run("in", "-o", "in/clusters.csv", "-k", "4", "--no-view").exit_code != 0
    checkpoints = sorted(folder.glob("dask-sbc-*/*/[0-9].json"))
    assert len(checkpoints) == 9
    checkpoints[0].unlink()
    checkpoints[1].write_text("[false, [")
    with get_task_stream() as stream:
        assert run("in", "-o", "in/clusters.csv", "-k", "4", "--no-view").exit_code == 0
    assert sum("sbc-link" in str(task["key"]) for task in stream.data) == 2
    record = json.loads(Path("in/clusters.csv.run.json").read_text())
    assert record["items_done"] == 9 and not [*folder.glob("dask-sbc-*")]
    pd.testing.assert_frame_equal(pd.read_csv("in/clusters.csv"), sbc.cluster_items(folder, k=4), check_dtype=False)
