"""Results are bit-identical however the work is cut up and wherever it runs."""

import dask.config
import numpy as np
import pytest
from distributed import get_task_stream

import dask_sbc as sbc
from tests.conftest import worker_processes
from tests.support import synthetic

SMALL = {"sbc.block": [4, 5, 7], "sbc.shard-bytes": "50 kB"}  # many windows, blocks and shards


def fingerprint(result):
    maps = [np.asarray(values.compute(scheduler="sync")) for values in (result.pes, result.irregularity, result.pieces)]
    return {
        "totals": (result.ges_lower, result.ges_upper, result.score, result.threshold),
        "maps": [values.tobytes() for values in (*maps, result.frame_scores)],
        "regions": result.regions().to_dict("list"),
    }


def fit_and_score(sources, output):
    with dask.config.set(SMALL):
        reference = sbc.fit(sources / "normal", output / "ref.zarr")
    return fingerprints(sbc.score(sources / "new", reference, output / "results"))


def fingerprints(results):
    assert not results.failed
    return {name: fingerprint(result) for name, result in results.items()}


@pytest.fixture(scope="module")
def expected(tmp_path_factory, session_client):
    """For a folder of videos and one of images, the fingerprints with default tiles and spans."""
    videos, images = tmp_path_factory.mktemp("videos"), tmp_path_factory.mktemp("images")
    clips = [synthetic.clip(seed, 75, 34, 50) for seed in range(3)]
    for i in range(2):
        synthetic.write_video(videos / f"normal/{i}.mp4", clips[i])
        synthetic.write_video(videos / f"new/{i}.mp4", np.concatenate([clips[i][12:], clips[2][: 4 + i]]))
    for i in range(6):
        synthetic.write_image(images / f"normal/{i}.png", synthetic.image(i, 50, 62))
    for i in range(2):
        halves = synthetic.image(i, 50, 62)[:, 8:], synthetic.image(9, 50, 17)
        synthetic.write_image(images / f"new/{i}.png", np.hstack(halves))
    with session_client.as_current():
        return {"videos": (videos, fit_and_score(videos, videos)), "images": (images, fit_and_score(images, images))}


@pytest.fixture(params=["videos", "images"])
def case(request, expected, client):
    folder, prints = expected[request.param]
    assert all(one["regions"]["les"] for one in prints.values())
    return folder, prints


@pytest.mark.parametrize("workers", [1, 2])
def test_any_number_of_worker_processes(expected, tmp_path, workers):
    with (
        worker_processes(workers) as client,
        dask.config.set({"sbc.tile-cells": 500}),
        get_task_stream(client) as stream,
    ):
        for kind, (folder, prints) in expected.items():
            assert fit_and_score(folder, tmp_path / kind) == prints

    assert len({task["worker"] for task in stream.data if "sbc-search" in str(task["key"])}) == workers


@pytest.mark.parametrize(("tile", "span"), [(1, 1), (333, 1100), (10**9, 1), (1, 10**9)])
def test_any_tiles_and_spans(case, tmp_path, tile, span):
    folder, prints = case
    with dask.config.set({"sbc.tile-cells": tile, "sbc.span-cells": span}):
        assert fingerprints(sbc.score(folder / "new", folder / "ref.zarr", tmp_path)) == prints


def test_any_other_items_in_the_batch(case, tmp_path):
    folder, prints = case
    name = max(prints)
    alone = sbc.score(folder / "new" / name, folder / "ref.zarr", tmp_path / "alone")
    among = sbc.score({"a": folder / "normal", "z": folder / "new" / name}, folder / "ref.zarr", tmp_path / "among")
    assert fingerprint(alone[name]) == fingerprint(among["z"]) == prints[name]


def test_a_corpus_gives_the_same_as_its_sources(case, tmp_path):
    folder, prints = case
    for part in "normal", "new":
        sbc.ingest(folder / part, tmp_path / part)
    assert fit_and_score(tmp_path, tmp_path) == prints


def test_composing_from_itself_follows_the_clients_settings_and_not_the_workers(tmp_path, client):
    query, found = {"q": synthetic.image(0, 96, 128)}, []
    with worker_processes(1), dask.config.set({"sbc.size": 48, "sbc.block": [4, 5, 7]}):
        found.append(sbc.score(query, None, tmp_path / "there")["q"])
    with dask.config.set({"sbc.size": 48, "sbc.block": [4, 5, 7]}):
        found.append(sbc.score(query, None, tmp_path / "here")["q"])
    assert (found[0].score, found[0].ges_lower) == (found[1].score, found[1].ges_lower)
