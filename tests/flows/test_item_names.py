"""Each of the user's files is one item, and no file that this package wrote is."""

import shutil

import numpy as np
import pytest
import zarr

import dask_sbc as sbc
from dask_sbc.flows.inputs import Reading, find_inputs
from dask_sbc.flows.masks.ingest import ingest_masks
from dask_sbc.store.folder import Folder
from tests.support import synthetic

NORMAL = {str(seed): synthetic.image(seed) for seed in range(2)}
RUNS = {
    "score": lambda sources, **options: sbc.score(sources, NORMAL, "out", **options),
    "ingest": lambda sources, **options: sbc.ingest(sources, "out", **options),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    for seed, day in enumerate(["monday", "tuesday"], 5):
        synthetic.write_image(tmp_path / f"in/{day}/a.jpg", synthetic.image(seed))


def names(*sources):
    return [source.name for source in find_inputs(sources, Reading(), Folder.at("unused")).sources]


def test_what_this_package_wrote_is_a_source_only_when_it_is_named(tmp_path):
    theirs = ["monday/a.jpg", "tuesday/a.jpg"]
    results = sbc.score("in", NORMAL, "in/results", threshold=0.01)
    sbc.write_report(results)
    sbc.export(results, "in/tuesday")
    assert list(tmp_path.glob("in/results/report/*.jpg")) and list(tmp_path.glob("in/tuesday/*/*.png"))
    shutil.copytree("in/results/report", "in/ranks_files")
    for sources in "in", "in/*", "in/**", "in/**/*", "in/**/*.*g":
        assert names(sources) == theirs, sources
    assert names("in/tuesday/monday/a_mask.png") == ["a_mask.png"]


def test_a_glob_may_reach_into_another_tools_zarr_store():
    zarr.open_group("in/slide.zarr", mode="w").create_array("0", data=synthetic.image(0))
    assert names("in/*.zarr/0") == ["slide.zarr/0"]


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_following_the_advice_on_root_lists_each_file_once(tmp_path, run):
    (tmp_path / "in/monday/broken.jpg").write_text("No picture.")
    run("in/monday")
    with pytest.raises(sbc.SbcError, match="--root"):
        run("in/tuesday")
    assert list(run("in/tuesday", root="in")) == ["a.jpg", "tuesday/a.jpg"]
    made = run("in/monday", root="in")
    assert (list(made), list(made.failed)) == (["monday/a.jpg", "tuesday/a.jpg"], ["monday/broken.jpg"])


def test_sources_that_overlap_list_each_file_once(tmp_path):
    assert names("in/monday", "in", "in/tuesday/a.jpg") == ["monday/a.jpg", "tuesday/a.jpg"]
    synthetic.write_image(tmp_path / "shapes/discs/a.png", np.eye(8, dtype=bool))
    assert len(ingest_masks(["shapes/discs", "shapes"], "masks")) == 1


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_names_that_the_user_gives_to_one_file_all_stay(run):
    run({"first": "in/monday/a.jpg", "second": "in/monday/a.jpg"})
    assert list(run("in/monday")) == ["a.jpg", "first", "second"]


@pytest.mark.parametrize(
    "sources", ["in/monday", "in/monday/*.jpg", "in/m*/**/*.jpg", ["in/monday/a.jpg", "in/monday/z.jpg"]]
)
def test_a_link_that_loops_fails_alone_on_a_cluster_of_the_users(tmp_path, sources):
    (tmp_path / "in/monday/z.jpg").symlink_to("z.jpg")  # the last source is one that the workers are asked to see
    corpus = sbc.ingest(sources, "out", root="in")
    assert (list(corpus), list(corpus.failed)) == (["monday/a.jpg"], ["monday/z.jpg"])
