"""Clustering: the graph's partition, the command, and its page."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import adjusted_rand_score

import dask_sbc as sbc
from dask_sbc.cli.main import main
from dask_sbc.flows.archive import clustering
from dask_sbc.retrieval.clusters import Link, find_clusters
from tests.support import browser as chromium
from tests.support import synthetic

browser, page = chromium.browser, chromium.page


def planted(sizes, seed=0, strays=2):
    """Links within groups of these sizes, and weaker ones to any item. Some items match everything twice as well."""
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    ease, links = rng.uniform(1, 2, len(truth)), {}
    for item, group in enumerate(truth):
        for other in [*rng.permutation(np.flatnonzero(truth == group))[:15], *rng.choice(len(truth), strays)]:
            strength = rng.uniform(4, 6) if truth[other] == group else rng.uniform(0.5, 2)
            links[item, other] = strength * ease[item] * ease[other]
    return truth, [Link(*pair, value) for pair, value in links.items() if pair[0] != pair[1]]


@pytest.mark.parametrize("strays", [0, 2])
@pytest.mark.parametrize("dense_items", [1000, 10])
def test_planted_groups_are_found_with_and_without_k(monkeypatch, strays, dense_items):
    monkeypatch.setattr("dask_sbc.retrieval.clusters._DENSE_ITEMS", dense_items)
    truth, links = planted([40, 30, 20, 15, 12], strays=strays)
    for k in 5, None:
        labels, typicality = find_clusters(len(truth), links, k)
        np.testing.assert_array_equal(labels, truth)
        assert pd.Series(typicality).groupby(labels).max().eq(1).all() and typicality.min() > 0


def test_copies_of_items_do_not_become_clusters_of_their_own():
    truth, links = planted([20, 20, 20])
    links = [link for link in links if link.item // 2 != link.other // 2]
    links += [Link(item, item + 1, 200.0) for item in range(0, 60, 2)]
    np.testing.assert_array_equal(find_clusters(60, links)[0], truth)


@pytest.mark.parametrize("seed", range(5))
def test_any_k_up_to_the_number_of_items_gives_that_many_clusters(seed):
    rng = np.random.default_rng(seed)
    links = [Link(*pair, rng.choice([1.0, 2.0])) for pair in np.argwhere(rng.random((12, 12)) < 0.04 * seed)]
    for k in range(1, 13):
        labels, _ = find_clusters(12, [link for link in links if link.item != link.other], k)
        sizes = np.bincount(labels[labels >= 0])
        assert len(sizes) == k and sizes.min() > 0 and (np.diff(sizes) <= 0).all()


def test_the_hub_of_a_cluster_is_its_most_typical_member():
    labels, typicality = find_clusters(6, [Link(2, other, 3.0) for other in (0, 1, 3, 4)], 1)
    assert labels.tolist() == [0, 0, 0, 0, 0, -1] and typicality.argmax() == 2 and typicality[5] == 0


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


def test_an_interrupted_run_is_taken_up_where_it_stopped(folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(clustering, "_ITEMS_PER_CHECKPOINT", 4)
    with monkeypatch.context() as patch:
        patch.setattr(clustering, "find_clusters", interrupt)
        assert run("in", "-o", "in/clusters.csv", "--no-view").exit_code != 0
    assert run("in", "-o", "in/clusters.csv", "--no-view").exit_code == 0
    record = json.loads(Path("in/clusters.csv.run.json").read_text())
    assert (record["items_skipped"], record["items_done"]) == (8, 1) and not [*folder.glob("dask-sbc-*")]
    pd.testing.assert_frame_equal(pd.read_csv("in/clusters.csv"), sbc.cluster_items(folder), check_dtype=False)
